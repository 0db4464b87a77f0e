"""Tests of the adapter code that the ACP bridge and the model loop share."""

import subprocess
import sys

import pytest

from tests.backends.adapter_sessions import AdapterSession
from tests.backends.sessions import build_role_config
from watchbill.backends.adapter.parser import AdapterParser, render_line
from watchbill.backends.registry import BACKENDS
from watchbill.catalog.generation import Model
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec


async def echo_message(request, message, event_writer):
    event_writer.write_message(message)
    return message


@pytest.fixture
def session(tmp_path):
    return AdapterSession(tmp_path, echo_message, BackendSpec(type="model"), {})


def test_a_turn_whose_stdout_is_lost_uses_only_its_own_stored_end_event(session):
    result = AdapterParser(session.run_in_process("Done.").request).build_result(None, "", 0)
    assert (result.output, result.source) == (b"Done.", "transcript")
    later_parser = AdapterParser(session.build_request(resume=True))
    assert (later_parser.build_result(None, "", 0), later_parser.build_result(0, "", 0)) == (None, None)
    assert later_parser.build_result(1, "MemoryError", 0).failure is FailureCode.EXIT_STATUS


def test_newlines_and_lone_surrogates_are_serialized(session):
    assert session.run_in_process("one\ntwo \ud83d").result.output == b"one\ntwo ?"


def test_a_limit_notice_is_a_failure_with_a_reset_time(session):
    result = session.run_in_process("You've hit your usage limit. Try again in 2 hours").result
    assert (result.failure, bool(result.resets_at)) == (FailureCode.USAGE_LIMIT, True)


@pytest.mark.parametrize("line", [b"", b"\xff", b"[]", b'{"type": "end"}', b'{"type": "said", "te'])
def test_a_malformed_line_is_ignored(session, line):
    assert (list(AdapterParser(session.build_request()).parse_line(line)), render_line(line)) == ([], None)


@pytest.mark.parametrize(("kind", "module"), [("acp", "acp"), ("model", "pydantic_ai_harness")])
def test_a_missing_extra_is_rejected_with_install_instructions(monkeypatch, kind, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RequestError, match=rf"PROGRAM_MISSING: .*watchbill\[{kind}\] @ git\+URL"):
        BACKENDS[kind].check_prerequisites(kind, BackendSpec(type=kind, command=("true",)), {}, sandbox=False)


@pytest.mark.parametrize("kind", ["acp", "model"])
def test_a_missing_sandbox_is_rejected_before_the_run(tmp_path, kind):
    spec, env = BackendSpec(type=kind, command=("/bin/sh",)), {"PATH": str(tmp_path)}
    BACKENDS[kind].check_prerequisites(kind, spec, env, sandbox=False)
    with pytest.raises(RequestError, match="SANDBOX_MISSING"):
        BACKENDS[kind].check_prerequisites(kind, spec, env, sandbox=True)


def test_an_unsupported_role_config_or_effort_is_rejected_before_the_run():
    with pytest.raises(RequestError, match=r"SANDBOX_MISSING: explorer .*sandbox: on"):
        BACKENDS["acp"].validate_role_config("explorer", build_role_config("read"), Model(), sandbox=False)
    with pytest.raises(RequestError, match=r"BAD_MODEL: explorer.*'extreme'"):
        BACKENDS["model"].validate_role_config(
            "explorer", build_role_config("read"), Model(reasoning_effort="extreme"), sandbox=True
        )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"spec": BackendSpec(type="acp")}, "allowOwnTools"),
        (
            {"spec": BackendSpec(type="acp"), "role_config": build_role_config("read"), "sandbox": False},
            "may not run commands",
        ),
        ({"model": Model(model="bosun", reasoning_effort="extreme")}, "no reasoningEffort"),
    ],
)
def test_build_command_validates_again_because_live_settings_can_change(session, changes, words):
    request = session.build_request(**changes)
    with pytest.raises(RequestError, match=words):
        BACKENDS[request.spec.type].build_command(request)


def test_the_engine_imports_neither_extra():
    code = "import sys, watchbill.runtime.commit_loop, watchbill.backends.registry; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"acp", "pydantic_ai", "pydantic_ai_harness"}.isdisjoint(loaded)
