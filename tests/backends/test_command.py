import os
import time

import pytest

from tests.backends.sessions import BackendSession
from watchbill.backends.command import MAX_STDOUT_BYTES, build_exit_result
from watchbill.backends.protocol import Text
from watchbill.backends.registry import BACKENDS
from watchbill.core.model.outcome import FailureCode, Outcome, Usage
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec

ENV = {"PATH": os.defpath}


def build_spec(*command, **fields):
    return BackendSpec(type="command", command=command, **fields)


@pytest.fixture
def session(tmp_path):
    return BackendSession(tmp_path, "command", ENV)


@pytest.fixture
def shell(session):
    return lambda script, **fields: session.run_turn("hello", spec=build_spec("sh", "-c", script, **fields))


def test_the_result_is_stdout_byte_for_byte(shell):
    turn = shell(r"head -n 1; printf '\377\000$x\r\n\n'; echo noise >&2")
    assert turn.result.outcome is Outcome.COMPLETED
    assert turn.result.output == b"hello\n\xff\x00$x\r\n\n"
    assert turn.usage == Usage(tokens=None, cost=None)


def test_a_failure_reports_its_exit_status_and_stderr(shell):
    result = shell("echo half; echo 'no such table' >&2; exit 3").result
    assert (result.outcome, result.failure) == (Outcome.FAILED, FailureCode.EXIT_STATUS)
    assert result.detail == "exit status 3: no such table"
    assert result.output == b"half\n"


def test_output_without_an_exit_status_gives_no_result(shell):
    assert shell("echo all done").parse_output(None).result is None


def test_a_program_that_exceeds_the_stdout_limit_and_exits_has_no_output(tmp_path):
    stdout = tmp_path / "stdout"
    stdout.touch()
    os.truncate(stdout, MAX_STDOUT_BYTES + 1)
    result = build_exit_result(0, stdout, "")
    assert (result.failure, result.output) == (FailureCode.OUTPUT_LIMIT, b"")


def test_heartbeats_are_not_progress(shell):
    turn = shell(r"printf 'still alive \377\nstep 1\nstill alive\n'", heartbeat="^still alive")
    assert turn.signals == [Text(b"step 1")]


@pytest.mark.parametrize("stream", ["", ">&2"])
def test_a_quota_message_on_a_failed_turn_is_a_usage_limit(shell, stream):
    before = time.time()
    script = f"printf 'working\\nusage limit: try again in 2h\\n' {stream}; exit 1"
    result = shell(script, quota="^usage limit").result
    assert (result.failure, result.detail) == (FailureCode.USAGE_LIMIT, "usage limit: try again in 2h")
    assert before + 7200 <= result.resets_at <= time.time() + 7200


def test_a_quota_message_may_omit_the_reset_time(shell):
    result = shell("echo usage limit; exit 1", quota="usage limit").result
    assert (result.failure, result.resets_at) == (FailureCode.USAGE_LIMIT, None)


def test_a_completed_turn_may_mention_the_quota(shell):
    assert shell("echo usage limit", quota="usage limit").result.outcome is Outcome.COMPLETED


@pytest.mark.parametrize("program", ["no-such-worker", "./no-such-worker", "./not-executable"])
def test_an_absent_or_non_executable_program_is_reported_as_missing(session, program):
    (session.workspace / "not-executable").touch()
    assert session.run_turn("", spec=build_spec(program)).result.failure is FailureCode.PROGRAM_MISSING


def test_an_unknown_command_in_the_users_script_fails_with_exit_status(shell):
    result = shell("no-such-helper").result
    assert result.failure is FailureCode.EXIT_STATUS
    assert result.detail.startswith("exit status 127")


def test_preflight_names_the_missing_program_and_the_setting():
    with pytest.raises(RequestError, match=r"PROGRAM_MISSING: .*no-such-worker.*backends\.mine\.command"):
        BACKENDS["command"].check_prerequisites("mine", build_spec("no-such-worker"), ENV, sandbox=True)


def test_a_relative_program_is_found_from_the_workspace(session):
    worker = session.workspace / "worker"
    worker.write_text("#!/bin/sh\necho aye")
    worker.chmod(0o755)
    BACKENDS["command"].check_prerequisites("mine", build_spec("./worker"), ENV, sandbox=True)
    assert session.run_turn("", spec=build_spec("./worker")).result.output == b"aye\n"
