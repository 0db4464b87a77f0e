"""Tests of the classification of each failure of the real Claude Code."""

import time

import pytest

from tests.support.model_server import Call, Disconnect, Fail, TextReply
from watchbill.backends.registry import BACKENDS
from watchbill.core.model.outcome import FailureCode, Outcome
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec

BAD_KEY = Fail(401, "authentication_error", "invalid x-api-key")
NO_CREDIT = Fail(400, "invalid_request_error", "Your credit balance is too low to access the Anthropic API.")
SPEND_LIMIT = Fail(400, "invalid_request_error", "You have reached your specified API usage limits.")


@pytest.fixture
def no_retries(real_claude):
    return {**real_claude.env, "CLAUDE_CODE_MAX_RETRIES": "0"}


def check_prerequisites(env, *, sandbox=True):
    BACKENDS["claude"].check_prerequisites("claude", BackendSpec(type="claude"), env, sandbox=sandbox)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Fail(404, "not_found_error", "model: no such model"), FailureCode.BAD_MODEL),
        (Fail(529, "overloaded_error", "Overloaded"), FailureCode.SERVER_ERROR),
        (Fail(504), FailureCode.TIMEOUT),
        (Disconnect(), FailureCode.TRANSPORT),
        (TextReply(""), FailureCode.EMPTY_ANSWER),
        (NO_CREDIT, FailureCode.USAGE_LIMIT),
        (SPEND_LIMIT, FailureCode.USAGE_LIMIT),
        (TextReply("You've hit your limit · resets 10:20pm (America/Edmonton)"), FailureCode.USAGE_LIMIT),
        (TextReply("I will not.", stop_reason="refusal"), FailureCode.AGENT_ERROR),
    ],
)
def test_a_providers_failure_is_classified(claude, script, no_retries, reply, expected):
    script(reply)
    result = claude.run_turn("[task]", env=no_retries).result
    assert (result.outcome, result.failure, result.source) == (Outcome.FAILED, expected, "end event")


def test_an_unresponsive_server_is_a_timeout(claude, script, real_claude, no_retries):
    script(lambda request: real_claude.model.closing.wait() and Disconnect())
    assert (
        claude.run_turn("[task]", env={**no_retries, "API_TIMEOUT_MS": "100"}).result.failure
        is FailureCode.TIMEOUT
    )


def test_a_bad_key_fails_after_two_retries_with_a_remediation(claude, script):
    model = script(BAD_KEY)
    turn = claude.run_turn("[task]")
    assert turn.result.failure is FailureCode.BAD_KEY
    assert "claude auth login" in turn.result.detail
    assert len(model.requests) == 3


def test_a_missing_login_fails_with_bad_key(claude, real_claude):
    env = {name: value for name, value in real_claude.env.items() if name != "ANTHROPIC_API_KEY"}
    assert claude.run_turn("[task]", env=env).result.failure is FailureCode.BAD_KEY


def test_a_subscriptions_limit_gives_its_exact_reset_time(claude, script, real_claude):
    resets_at = int(time.time()) + 7200
    headers = {
        "anthropic-ratelimit-unified-status": "rejected",
        "anthropic-ratelimit-unified-reset": str(resets_at),
        "anthropic-ratelimit-unified-representative-claim": "five_hour",
    }
    script(Fail(429, "rate_limit_error", headers=headers))
    env = dict(real_claude.env)
    env["CLAUDE_CODE_OAUTH_TOKEN"] = env.pop("ANTHROPIC_API_KEY")
    turn = claude.run_turn("[task]", env=env)
    assert (turn.result.failure, turn.result.resets_at) == (FailureCode.USAGE_LIMIT, resets_at)

    turn.stdout.write_bytes(b"")
    result = turn.parse_output(None).result
    assert (result.failure, result.source) == (FailureCode.USAGE_LIMIT, "transcript")
    assert result.resets_at == resets_at - resets_at % 60


def test_max_steps_ends_a_looping_turn(claude, script):
    model = script(Call("Glob", pattern="*"))
    assert claude.run_turn("[task]", max_steps=2).result.failure is FailureCode.STEP_LIMIT
    assert len(model.requests) == 2


def test_a_session_id_in_use_cannot_start_a_session(claude, script):
    script(TextReply("Aye."))
    claude.run_turn("[task]")
    assert claude.run_turn("[task]").result.failure is FailureCode.RESUME_REFUSED


def test_a_missing_program_is_reported_before_and_after_a_launch(claude, real_claude):
    check_prerequisites(real_claude.env)
    (real_claude.bin / "claude").unlink()
    with pytest.raises(RequestError, match=r"PROGRAM_MISSING: .*npm install"):
        check_prerequisites(real_claude.env)
    assert claude.run_turn("[task]").result.failure is FailureCode.PROGRAM_MISSING


def test_a_missing_sandbox_fails_unless_the_sandbox_is_off(claude, script, real_claude):
    script(TextReply("Aye."))
    (real_claude.bin / "socat").unlink()
    with pytest.raises(RequestError, match=r"SANDBOX_MISSING: .*needs socat.*apt install.*sandbox: off"):
        check_prerequisites(real_claude.env)
    assert claude.run_turn("[task]").result.failure is FailureCode.SANDBOX_MISSING

    check_prerequisites(real_claude.env, sandbox=False)
    assert claude.run_turn("[task]", sandbox=False).result.outcome is Outcome.COMPLETED


def test_an_installed_sandbox_that_cannot_start_fails_with_sandbox_missing(real_claude):
    bwrap = real_claude.bin / "bwrap"
    bwrap.unlink()
    bwrap.write_text("#!/bin/sh\necho 'setting up uid map: Permission denied' >&2\nexit 1")
    bwrap.chmod(0o755)
    with pytest.raises(RequestError, match=r"SANDBOX_MISSING: .*uid map.*sandbox: off"):
        check_prerequisites(real_claude.env)


def test_invalid_user_settings_are_rejected_with_the_file_name(real_claude, tmp_path):
    (tmp_path / "settings.json").write_text('{"permissions": {"deny": "Bash"}}')
    with pytest.raises(RequestError, match=r"settings\.json: permissions: deny: "):
        check_prerequisites({**real_claude.env, "CLAUDE_CONFIG_DIR": str(tmp_path)})
