"""End-to-end tests of the CLI with a real background engine."""

import http.client
import json
import os
import pty
import select
import signal
import subprocess
from contextlib import closing, suppress

import psutil
import pytest

from tests.support.cli_runner import (
    TIMEOUT_SECONDS,
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until,
)
from watchbill.home import MARKER_VARIABLE
from watchbill.runtime.engine_lock import find_engine, is_home_locked


def test_run_prints_one_document_and_its_exit_status_reflects_the_run_state(cli_runner):
    cli_runner.set_agent_script("grep -c 'Tidy up'")
    run = cli_runner.run_json("run", "--task", "Tidy up")
    (ticket,) = run["tickets"]
    assert run.keys() >= {"id", "state", "generation", "branch", "cost", "tickets"}
    assert (run["state"], run["cost"], ticket["task"], ticket["agent"], ticket["parent"]) == (
        "done",
        None,
        "t1",
        "implement",
        None,
    )
    assert (ticket["reason"], ticket["output"], ticket["turns"][0]["outcome"]) == (None, "1\n", "completed")

    graph = cli_runner.write_file(
        "graph.yaml", "- {id: flaky, run: 'echo to out; echo to err >&2; test -e go'}"
    )
    failed_run = cli_runner.run_json("run", graph, status=1)
    assert cli_runner.run_command("logs", failed_run["id"][:6]).stdout == "to out\nto err\n"
    assert (
        f"watchbill retry {failed_run['tickets'][0]['id']}"
        in cli_runner.run_command("why", failed_run["id"]).stdout
    )
    cli_runner.write_file("go", "")
    cli_runner.run_command("retry", failed_run["id"])
    assert "is done: 1 done" in cli_runner.run_command("wait", failed_run["id"]).stdout
    assert [summary["id"] for summary in cli_runner.run_json("status")] == [failed_run["id"], run["id"]]


def test_invalid_input_and_queries_start_no_engine_and_change_nothing(cli_runner):
    cli_runner.write_file("bad.yaml", "tasks:\n  - id: a\n    run: x\n    dependancies: b\n")
    assert cli_runner.run_command("run", "bad.yaml", status=2).stderr.startswith("bad.yaml:4: UNKNOWN_KEY")
    for arguments in (
        ["run"],
        ["run", "missing.yaml"],
        ["stop", "abc"],
        ["why", "abc"],
        ["run", "bad.yaml", "--input", "x"],
    ):
        cli_runner.run_command(*arguments, status=2)
    assert (
        cli_runner.run_json("status"),
        cli_runner.run_json("inbox"),
        cli_runner.run_json("engine", "status")["running"],
    ) == (
        [],
        [],
        False,
    )
    assert not cli_runner.home.path.exists()


def test_turns_get_the_submitting_shells_environment_even_after_a_restart(cli_runner):
    cli_runner.run_command("engine", "start", env={"WHO": "starter", "ONLY_STARTER": "1"})
    port = find_engine(cli_runner.home).port
    tasks = [
        {"id": "a", "run": build_barrier_command()},
        {"id": "b", "run": 'printf %s "$WHO$ONLY_STARTER" > seen', "dependencies": "a"},
    ]
    run = cli_runner.submit_graph(tasks, env={"WHO": "submitter \udcff"})
    cli_runner.run_command("engine", "restart", env={"WHO": "restarter"})
    cli_runner.write_file("go", "")
    cli_runner.run_command("wait", run)
    assert ((cli_runner.directory / "seen").read_bytes(), find_engine(cli_runner.home).port) == (
        b"submitter \xff",
        port,
    )


def test_the_engine_listens_on_loopback_only_and_rejects_a_request_without_its_token(cli_runner):
    cli_runner.run_command("engine", "start")
    address = find_engine(cli_runner.home)
    assert [listener.laddr for listener in psutil.Process(address.pid).net_connections()] == [
        ("127.0.0.1", address.port)
    ]
    for token, status in ((None, 401), ("wrong", 401), ("é", 401), (address.token, 400)):
        with closing(http.client.HTTPConnection("127.0.0.1", address.port)) as connection:
            connection.request(
                "POST", "/operations/stop", "{}", {"Authorization": f"Bearer {token}"} if token else {}
            )
            assert connection.getresponse().status == status
    assert "ENGINE_RUNNING" in cli_runner.run_command("serve", status=1).stderr
    cli_runner.home.address_path.write_text(
        cli_runner.home.address_path.read_text().replace(address.version, "0.0.0")
    )
    assert "watchbill engine restart" in cli_runner.run_command("compile", status=1).stderr
    assert cli_runner.run_json("engine", "stop")["running"] is False


def test_an_on_demand_engine_exits_when_idle(cli_runner):
    cli_runner.run_command("run", cli_runner.write_file("graph.yaml", "- {id: a, run: 'true'}"))
    assert wait_until(lambda: not is_home_locked(cli_runner.home))


def test_run_restarts_an_engine_that_is_killed_and_nothing_is_repeated(cli_runner):
    def build_task(number):
        return {
            "id": f"n{number}",
            "run": f"echo {number} >> effects; {build_barrier_command() if number == 9 else ':'}",
            "dependencies": [f"n{number - 1}"][: number - 1],
        }

    cli_process = cli_runner.start_command(
        "run", cli_runner.write_file("graph.json", [build_task(number) for number in range(1, 11)]), "--json"
    )
    wait_until(lambda: len(cli_runner.read_lines("effects")) == 9)
    for _ in range(3):
        killed_address = wait_until(lambda: find_engine(cli_runner.home))
        os.kill(killed_address.pid, signal.SIGKILL)
        wait_until(lambda: find_engine(cli_runner.home) not in (None, killed_address))  # noqa: B023
    cli_runner.write_file("go", "")
    assert json.loads(cli_process.communicate()[0])["state"] == "done"
    assert cli_runner.read_lines("effects") == [str(number) for number in range(1, 11)]


def test_a_turn_that_immediately_kills_the_engine_is_never_duplicated(cli_runner):
    engine_pid = f"$(sed 's/.*\"pid\": \\([0-9]*\\).*/\\1/' {cli_runner.home.address_path})"
    # An engine may launch a turn during recovery, while the address file still names the previous engine.
    is_up_command = f'test $(grep -c "Engine up" {cli_runner.home.log_path}) -gt $(wc -l < effects)'
    cli_runner.write_file("effects", "")
    cli_runner.set_agent_script(
        f"until {is_up_command}; do sleep 0.01; done; "
        f'kill -9 {engine_pid}; mkdir "$WATCHBILL_TASK" || echo twin >> effects; '
        "sleep 0.2; echo $WATCHBILL_TASK >> effects"
    )
    cli_runner.run_command(
        "run",
        cli_runner.write_file(
            "graph.json", {"maxConcurrency": 1, "tasks": [{"id": name} for name in "abcde"]}
        ),
    )
    assert cli_runner.read_lines("effects") == list("abcde")
    assert cli_runner.home.log_path.read_text().count("Engine up") == 6


def test_ctrl_c_stops_the_run_durably_until_it_is_resumed(cli_runner):
    cli_runner.set_agent_script(f"echo turn >> turns; {build_barrier_command()}")
    cli_process = cli_runner.start_command("run", "--task", "x", "--json")
    wait_until(lambda: cli_runner.read_lines("turns"))
    cli_process.send_signal(signal.SIGINT)
    run = json.loads(cli_process.communicate()[0])
    assert (cli_process.returncode, run["state"], cli_runner.list_processes(run["id"])) == (1, "stopped", [])
    cli_runner.kill_engine()
    cli_runner.run_command("engine", "start")
    assert "stopped (verified" in cli_runner.run_command("status", run["id"]).stdout
    cli_runner.write_file("go", "")
    cli_runner.run_command("resume", run["id"])
    assert (cli_runner.run_json("wait", run["id"])["state"], len(cli_runner.read_lines("turns"))) == (
        "done",
        2,
    )


def has_ledger_open(process):
    return any("ledger.db" in file.path for file in process.open_files())


def test_ctrl_c_reports_immediately_if_it_cannot_stop_the_run(cli_runner):
    run_id = cli_runner.submit_graph([{"id": "a", "run": build_barrier_command()}])
    cli_process = cli_runner.start_command(
        "wait", run_id, env={MARKER_VARIABLE: f"{cli_runner.home.runs_directory}/another/turn.1"}
    )
    wait_until(lambda: has_ledger_open(psutil.Process(cli_process.pid)))
    cli_process.send_signal(signal.SIGINT)
    assert "INSIDE_TURN" in cli_process.communicate(timeout=TIMEOUT_SECONDS)[1]


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [("wait", "may still be running"), ("run", "may have started")],
    ids=["wait", "run"],
)
def test_a_second_ctrl_c_exits_while_the_engine_is_suspended(cli_runner, command, expected_message):
    run_id = cli_runner.submit_graph([{"id": "a", "run": build_barrier_command()}])
    os.kill(find_engine(cli_runner.home).pid, signal.SIGSTOP)
    cli_process = cli_runner.start_command(command, run_id if command == "wait" else "graph.json")
    process = psutil.Process(cli_process.pid)
    wait_until(process.net_connections if command == "run" else lambda: has_ledger_open(process))
    cli_process.send_signal(signal.SIGINT)
    assert "Stopping" in cli_process.stderr.readline()
    wait_until(process.net_connections)
    cli_process.send_signal(signal.SIGINT)
    cli_process.wait(TIMEOUT_SECONDS)
    assert expected_message in cli_process.stderr.read()


def test_the_run_continues_after_the_terminal_closes(cli_runner):
    cli_process = cli_runner.start_command(
        "run",
        cli_runner.write_file(
            "graph.json", [{"id": "a", "run": f"echo > started; {build_barrier_command()}"}]
        ),
        start_new_session=True,
    )
    wait_until(lambda: cli_runner.read_lines("started"))
    os.killpg(cli_process.pid, signal.SIGHUP)
    cli_process.wait()
    cli_runner.write_file("go", "")
    assert cli_runner.run_json("wait", cli_runner.run_json("status")[0]["id"])["state"] == "done"


SHIM_KILLING_TASKS = [{"id": name, "run": "kill -9 $$"} for name in "ab"]


def test_uncertain_tickets_exit_3_and_are_resolved_from_the_inbox_or_all_at_once(cli_runner):
    run = cli_runner.run_json("run", cli_runner.write_file("graph.json", SHIM_KILLING_TASKS), status=3)
    assert [item["command"] for item in cli_runner.run_json("inbox")] == [
        f"watchbill resolve {ticket['id']} accept|fail|retry" for ticket in run["tickets"]
    ]
    cli_runner.run_command("resolve", run["id"], "accept")
    assert (cli_runner.run_json("wait", run["id"])["state"], cli_runner.run_json("inbox")) == ("done", [])


def run_in_terminal(cli_runner, *arguments, answers):
    """Run the CLI with `arguments` in a pseudo-terminal, and return its exit status and output.

    `answers` holds `(prompt, response)` pairs; each response is sent when its prompt appears.
    """
    master_fd, slave_fd = pty.openpty()
    process = cli_runner.start_command(
        *arguments, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd, env={"TERM": "xterm"}
    )
    os.close(slave_fd)
    output, unread = b"", b""
    with suppress(OSError), open(master_fd, "r+b", buffering=0) as terminal:
        while select.select([terminal], [], [], 60)[0] and (chunk := terminal.read(65536)):
            output, unread = output + chunk, unread + chunk
            if answers and answers[0][0].encode() in unread:
                terminal.write(answers.pop(0)[1].encode() + b"\n")
                unread = b""
    return process.wait(), output.decode()


def test_a_terminal_shows_live_progress_and_prompts_the_operator(cli_runner):
    answers = [("later): ", "accept"), ("later): ", "fail")]
    status, output = run_in_terminal(
        cli_runner, "run", cli_runner.write_file("graph.json", SHIM_KILLING_TASKS), answers=answers
    )
    assert (status, "Ctrl-C stops the run" in output) == (1, True)
    assert get_ticket_states(cli_runner.run_json("status", cli_runner.run_json("status")[0]["id"])) == {
        "a": "done",
        "b": "failed",
    }


def test_a_missing_sandbox_rejects_the_run_with_a_remediation_or_prompts_the_operator(cli_runner, tmp_path):
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    (bin_directory / "claude").write_text(
        '#!/bin/sh\necho \'{"type": "result", "subtype": "success", "is_error": false, "result": "ok"}\''
    )
    (bin_directory / "claude").chmod(0o755)
    cli_runner.env = {"PATH": str(bin_directory), "HOME": str(tmp_path)}
    stderr = cli_runner.run_command("run", "--task", "x", status=2).stderr
    assert all(expected in stderr for expected in ("SANDBOX_MISSING", "bubblewrap", "sandbox: off"))
    assert run_in_terminal(cli_runner, "run", "--task", "x", answers=[("[y/N]", "")])[0] == 2
    assert run_in_terminal(cli_runner, "run", "--task", "x", "--check", ":", answers=[("[y/N]", "y")])[0] == 0


def test_control_characters_in_task_output_are_escaped(cli_runner):
    graph = cli_runner.write_file(
        "graph.json", [{"id": "a", "run": r"printf '\033[2J[red]x\r'; printf '\033]0;y\007' >&2; false"}]
    )
    run_id = cli_runner.run_json("run", graph, status=1)["id"]
    for arguments in (["logs", run_id], ["status", run_id], ["why", f"{run_id}/a"]):
        output = cli_runner.run_command(*arguments).stdout
        assert "\x1b" not in output
        assert "\\x1b" in output


def test_a_turn_cannot_send_operator_requests_to_its_own_engine(cli_runner):
    run = cli_runner.run_json(
        "run",
        cli_runner.write_file("graph.json", [{"id": "a", "run": "watchbill stop $WATCHBILL_RUN"}]),
        status=1,
    )
    assert "INSIDE_TURN" in index_tickets_by_task(run)["a"]["reason"]


def test_logs_can_be_followed_until_the_ticket_is_terminal(cli_runner):
    run_id = cli_runner.submit_graph(
        [{"id": "a", "run": f"echo early; {build_barrier_command()}; printf late"}]
    )
    cli_process = cli_runner.start_command("logs", f"{run_id}/a", "-f", stderr=subprocess.DEVNULL)
    assert cli_process.stdout.readline() == "early\n"
    cli_runner.write_file("go", "")
    assert (cli_process.stdout.read(), cli_process.wait()) == ("late\n", 0)
