"""Tests of OpenClaude on events derived from the schemas and messages in its source.

The program is not run.
"""

import json
import os
import subprocess

import pytest

from tests.backends.sessions import BackendSession
from tests.support.sandbox import require_sandbox_support
from watchbill.backends.protocol import Ended
from watchbill.backends.registry import BACKENDS
from watchbill.catalog.generation import Model
from watchbill.core.model.outcome import FailureCode

OPENCLAUDE = BACKENDS["openclaude"]


@pytest.fixture
def openclaude(tmp_path):
    return BackendSession(
        tmp_path, "openclaude", {"HOME": str(tmp_path), "CLAUDE_CONFIG_DIR": "/not/its/own"}
    )


def parse_events(parser, *events):
    return [signal for event in events for signal in parser.parse_line(json.dumps(event).encode())]


def build_assistant_event(text, **fields):
    usage = {"input_tokens": 0, "output_tokens": 0}
    message = {"id": "m1", "model": "gpt-5.5", "content": [{"type": "text", "text": text}], "usage": usage}
    return {"type": "assistant", "message": {**message, "stop_reason": "end_turn"}, **fields}


def build_result_event(**fields):
    return {"type": "result", "subtype": "success", "is_error": False, "total_cost_usd": 9.0, **fields}


def test_the_command_has_openclaudes_options_and_settings(openclaude, tmp_path):
    (tmp_path / ".openclaude").mkdir()
    (tmp_path / ".openclaude/settings.json").write_text('{"env": {"CLAUDE_CODE_USE_OPENAI": "1"}}')
    process_command = OPENCLAUDE.build_command(
        openclaude.build_request(max_steps=7, model=Model(reasoning_effort="high"))
    )
    assert process_command.argv[0] == "openclaude"
    assert {"--heartbeat=30s", "--max-turns=7", "--effort=high", "--permission-mode=dontAsk"} <= {
        *process_command.argv
    }
    assert "--system-prompt-snapshot=off" not in process_command.argv  # It would exit on an unknown option.
    assert (process_command.env["CLAUDE_CODE_USE_OPENAI"], process_command.env["ENABLE_TOOL_SEARCH"]) == (
        "1",
        "false",
    )


@pytest.mark.parametrize("options", [("-c",), ("-c", "-l")])
def test_the_shell_runs_in_watchbills_sandbox_without_credentials(openclaude, tmp_path_factory, options):
    """Start the shell as OpenClaude's src/utils/Shell.ts and src/utils/shell/bashProvider.ts do, and verify
    that it is sandboxed.
    """
    require_sandbox_support()
    home, temporary = tmp_path_factory.mktemp("user"), tmp_path_factory.mktemp("tmp")
    (home / ".openclaude").mkdir()
    (home / ".openclaude/settings.json").write_text('{"env": {"GROQ_API_KEY": "planted"}}')
    (openclaude.secrets / "token").write_text("planted")
    env = {"HOME": str(home), "PATH": f"{os.defpath}:/kept", "TMPDIR": str(temporary), "GREETING": "a 'b' $c"}
    request = openclaude.build_request(env=env | {"OPENAI_API_KEY": "planted"})
    process_command = OPENCLAUDE.build_command(request)
    command = f"env; cat ~/.openclaude/settings.json {openclaude.secrets}/token /proc/*/environ; "
    command += (
        f"touch {openclaude.outputs}/escaped; mkdir made; cd made && pwd -P >| {temporary}/claude-0a1f-cwd"
    )

    result = subprocess.run(
        [process_command.env["CLAUDE_CODE_SHELL"], *options, command],
        env={**process_command.env, "FROM_SAVED_PROFILE": "planted"},
        cwd=openclaude.workspace,
        capture_output=True,
        text=True,
        check=True,
    )

    assert "planted" not in result.stdout
    assert {f"PATH={env['PATH']}", f"GREETING={env['GREETING']}"} <= {*result.stdout.splitlines()}
    assert (temporary / "claude-0a1f-cwd").read_text() == f"{openclaude.workspace}/made\n"
    assert not (openclaude.outputs / "escaped").exists()
    assert json.loads((request.turn_directory / "claude-settings.json").read_text())["sandbox"] == {
        "enabled": False
    }


def test_a_heartbeat_is_not_progress(openclaude):
    heartbeat = {"type": "system", "subtype": "heartbeat", "state": "running", "heartbeat_index": 1}
    assert parse_events(OPENCLAUDE.create_parser(openclaude.build_request()), heartbeat) == []


def test_usage_is_priced_by_the_responding_model(openclaude):
    parser = OPENCLAUDE.create_parser(openclaude.build_request())
    counts = {"type": "message_delta", "usage": {"input_tokens": 1000, "output_tokens": 200}}
    signals = parse_events(
        parser,
        build_assistant_event("Done."),
        {"type": "stream_event", "event": counts},
        build_result_event(result="Done."),
    )
    assert (signals[-1], parser.build_result(0, "", 0).output) == (Ended(), b"Done.")
    assert parser.get_usage().tokens == 1200
    assert 0 < parser.get_usage().cost < 1


@pytest.mark.parametrize(
    ("words", "label", "failure"),
    [
        ("Authentication failed for your provider.", "authentication_failed", FailureCode.BAD_KEY),
        ("Provider rate limit reached.", "rate_limit", FailureCode.RATE_LIMIT),
        ("Provider quota or usage allotment has run out.", "rate_limit", FailureCode.USAGE_LIMIT),
        ("Provider request timed out.", "unknown", FailureCode.TIMEOUT),
        ("529 overloaded", "unknown", FailureCode.SERVER_ERROR),
    ],
)
def test_each_error_is_classified(openclaude, words, label, failure):
    parser, words = OPENCLAUDE.create_parser(openclaude.build_request()), f"API Error: {words}"
    parse_events(
        parser, build_assistant_event(words, error=label), build_result_event(is_error=True, result=words)
    )
    assert parser.build_result(1, "", 0).failure is failure


@pytest.mark.parametrize(
    ("subtype", "error", "failure"),
    [
        ("error_max_turns", "Reached maximum number of turns (7)", FailureCode.STEP_LIMIT),
        ("error_during_execution", "No conversation found with session ID: 1", FailureCode.RESUME_REFUSED),
    ],
)
def test_an_error_subtype_is_classified(openclaude, subtype, error, failure):
    parser = OPENCLAUDE.create_parser(openclaude.build_request())
    parse_events(parser, build_result_event(subtype=subtype, is_error=True, errors=[error]))
    assert parser.build_result(1, "", 0).failure is failure


def test_the_transcript_gives_the_turn_result(openclaude, tmp_path):
    request = openclaude.build_request()
    records = (
        {"type": "user", "message": {"content": f"Turn {request.turn}."}},
        build_assistant_event("Done."),
    )
    transcript = tmp_path / f".openclaude/projects/workspace/{request.handle}.jsonl"
    transcript.parent.mkdir(parents=True)
    transcript.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    turn_result = OPENCLAUDE.create_parser(request).build_result(None, "", 0)
    assert (turn_result.source, turn_result.output) == ("transcript", b"Done.")
