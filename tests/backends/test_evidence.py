"""Tests of a turn's result when its end event is missing, and of the classification of provider errors."""

import pytest

from tests.support.cli_runner import wait_until
from tests.support.model_server import INPUT_TOKENS, OUTPUT_TOKENS, Disconnect, Fail, Hang, TextReply
from watchbill.core.model.outcome import FailureCode, Usage

pytestmark = pytest.mark.parametrize("program", ["codex", "dsh"], indirect=True)


def parse_first_line_only(turn):
    turn.stdout.write_bytes(turn.lines[0] + b"\n")
    return turn.parse_output(None)


def test_the_transcript_gives_each_turns_result_and_exit_zero_is_not_success(session, script, program):
    model = script(TextReply("One."), program.shell("true"), program.shell("true"), Hang(), Fail(401))
    completed_turn, killed_turn = session.run_turn("[task]"), session.start_turn("[task]", resume=True)
    wait_until(model.hanging.is_set)
    assert killed_turn.kill_processes().result is None
    assert killed_turn.filter_signals(Usage)[-1].cost > 0
    failed_turn = session.run_turn("[task]", resume=True)
    assert killed_turn.parse_output(0).result is None

    first, last = parse_first_line_only(completed_turn), parse_first_line_only(failed_turn)
    assert (first.result.source, first.result.output) == ("transcript", b"One.")
    assert (last.result.source, last.result.failure) == ("transcript", FailureCode.BAD_KEY)
    assert (first.usage.tokens, last.usage) == (INPUT_TOKENS + OUTPUT_TOKENS, Usage())


@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (Fail(404, "not_found_error"), FailureCode.BAD_MODEL),
        (Fail(500), FailureCode.SERVER_ERROR),
        (Disconnect(), FailureCode.TRANSPORT),
    ],
)
def test_each_error_is_classified(session, script, error, failure):
    script(error)
    assert session.run_turn("[task]").result.failure is failure
