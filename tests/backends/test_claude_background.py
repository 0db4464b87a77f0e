"""Tests in which the real Claude Code answers, waits for its background commands, and prompts the model
again.
"""

import json
import uuid

import pytest

from tests.backends.sessions import build_role_config
from tests.support.model_server import Call, TextReply
from tests.support.repositories import run_graph
from watchbill.backends.protocol import Continued, Ended
from watchbill.core.model.outcome import Outcome
from watchbill.execution.process.process_turn import EXIT_TIMEOUT_SECONDS

TASK = {"title": "[task]", "reviewer": False}
BUILD_COMMAND = f"sh -c 'sleep {EXIT_TIMEOUT_SECONDS + 3}; echo built > out.txt'"
SERVER_COMMAND = "tail -f /dev/null"


@pytest.mark.parametrize("arguments", [{"run_in_background": True}, {"timeout": 1000}])
def test_the_turn_stays_open_until_a_background_build_exits(claude_user, git, real_claude, arguments):
    real_claude.model.add_script(
        "[task]", Call("Bash", command=BUILD_COMMAND, **arguments), TextReply("Waiting."), TextReply("Built.")
    )
    run = run_graph(claude_user, [TASK])
    (ticket,) = run["tickets"]
    assert (ticket["state"], ticket["output"], ticket["changedFiles"]) == ("done", "Built.", ["out.txt"])


@pytest.mark.parametrize("arguments", [{}, {"timeout": 3000}])
def test_a_server_that_never_exits_does_not_fail_finished_work(claude_user, git, real_claude, arguments):
    """Verify that the task succeeds whether Claude Code stops the server at its `timeout`, or the watchdog
    stops the server and resumes the session.
    """
    steps = (
        Call("Bash", command="touch work"),
        Call("Bash", command=SERVER_COMMAND, run_in_background=True, **arguments),
    )
    model = real_claude.model.add_script(
        "[task]", *steps, TextReply("The work is finished."), TextReply("Nothing is left.")
    )
    run = run_graph(claude_user, [TASK | {"toolTimeout": "8s"}])
    (ticket,) = run["tickets"]
    assert (ticket["state"], ticket["changedFiles"]) == ("done", ["work"])
    assert ticket["output"].endswith("Nothing is left.")
    assert ticket["output"].startswith("The work is finished.") == bool(arguments)
    assert len(model.requests) == 4
    assert claude_user.list_processes(run["id"]) == []


def test_an_answer_before_the_build_exits_is_not_evidence_of_completion(claude, script):
    script(Call("Bash", command=SERVER_COMMAND, run_in_background=True), TextReply("Waiting."))
    killed = claude.start_turn("[task]", role_config=build_role_config("exec", "jobs"))
    killed.kill_after_output(stdout_text='"type":"result"', transcript_text="Waiting.")
    assert killed.result is None
    assert killed.filter_signals(Ended) == []
    killed.stdout.write_bytes(b"")
    assert killed.parse_output(None).result is None


def test_a_command_that_ends_just_before_the_answer_reopens_the_turn(claude, script):
    script(TextReply("First."))
    turn = claude.run_turn("[task]")
    (start,) = (line for line in turn.lines if json.loads(line).get("subtype") == "init")
    turn.stdout.write_bytes(b"\n".join([*turn.lines, start]))
    assert [type(signal) for signal in turn.parse_output(None).signals[-2:]] == [Ended, Continued]
    turn.stdout.write_bytes(b"\n".join(turn.lines[:-1] * 2))
    assert turn.parse_output(0).result.outcome is Outcome.COMPLETED


def test_a_shell_cannot_read_another_sessions_temporary_files(claude, script):
    first_script = script(
        Call("Bash", command="sh -c 'echo first-$((6*7)) > $TMPDIR/note; echo $TMPDIR/note'"),
        TextReply("Done."),
    )
    claude.run_turn("[task]")
    path = first_script.requests[-1].tool_results[0].strip()
    for overrides, is_readable in (({"resume": True}, True), ({"handle": str(uuid.uuid4())}, False)):
        later_script = script(Call("Bash", command=f"sh -c 'cat {path}'"), TextReply("Done."))
        claude.run_turn("[task]", **overrides)
        assert ("first-42" in later_script.requests[-1].tool_results[-1]) == is_readable
