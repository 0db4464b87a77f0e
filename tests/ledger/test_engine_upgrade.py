"""`engine restart` on a home where an engine of release 0.1.0 is running every kind of work."""

from contextlib import closing

import pytest

from tests.ledger.record_comparison import list_differences
from tests.support.cli_runner import build_barrier_command, get_ticket_states, wait_until
from tests.support.repositories import commit_files, configure_worker
from watchbill.home import Home
from watchbill.ledger import factory

# Every command of release 0.1.0 starts a new interpreter, which is slow on a busy machine.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# A running engine updates these as time passes.
VOLATILE_FIELDS = ("Ticket.due", "Turn.vitals", "Run.due", "Mission.marks", "Mission.last_check_in")
# `block NAME` records a launch, and then waits until the test has restarted the engine.
FUNCTIONS = """
record() {{ echo "$1" >> {directory}/launches; }}
block() {{ record "$1"; {barrier}; }}
"""
AGENT_SCRIPT = """
prompt=$(cat)
case $WATCHBILL_AGENT/$WATCHBILL_TASK in
  supervisor/*)
    watchbill tool get_goal > /dev/null
    if test -e delegated.txt; then
      watchbill tool update_goal '{"action": "complete", "revision": 1}'
    else
      watchbill tool start_goal '{"objective": "Write a file", "milestones": ["Draft"]}'
      watchbill tool agent_implement '{"prompt": "Write the file", "run_in_background": true}'
    fi;;
  review/review-*) block member; echo member-result;;
  review/*) block review; watchbill tool verdict '{"action": "accept", "reason": "correct"}';;
  lead/*) case $prompt in *member-result*) record lead;; esac;;
  */implement-*) block delegation; echo text > delegated.txt;;
  */in-work) block work; echo text > in-work.txt;;
  *) echo text > $WATCHBILL_TASK.txt;;
esac
echo finished
"""
BLOCKED_TURNS = ["check", "command", "delegation", "member", "review", "setup", "when", "work"]


class Scenario:
    """The runs, the group and the schedules that release 0.1.0 starts."""

    def __init__(self, cli_runner, git, release):
        self._cli_runner, self._release = cli_runner, release
        self._directory = cli_runner.directory.parent
        functions = FUNCTIONS.format(
            directory=self._directory, barrier=build_barrier_command(self._directory / "upgraded")
        )
        self._import_functions = f". {cli_runner.write_file('../functions.sh', functions)}"
        configure_worker(cli_runner, self._import_functions + AGENT_SCRIPT)
        commit_files(cli_runner, git, {})
        self.run_ids = {}

    def start_graph(self, name, tasks, *options, **settings):
        graph = {"maxRetriesPerTask": 0, "maxConcurrency": 8, "tasks": tasks, **settings}
        path = self._cli_runner.write_file(f"../{name}.json", graph)
        self.run_ids[name] = self._release.run_cli("run", path, *options)["id"]

    def build_command(self, command):
        return f"{self._import_functions}; {command}"

    def list_launches(self):
        return sorted(self._cli_runner.read_lines("../launches"))

    def start_quiescent_runs(self):
        items = {"id": "items", "run": "true", "forEach": ["p", "q"], "dependencies": "a"}
        self.start_graph("done", [{"id": "a", "checks": "test -e a.txt"}, items])
        flaky = {"id": "flaky", "run": f"test -e {self._directory}/upgraded"}
        self.start_graph("failed", [flaky, {"id": "after", "dependencies": "flaky"}])
        self.start_graph("blocked", [{"id": "a"}, {"id": "gated", "approval": True, "dependencies": "a"}])
        # It kills its own process group, with the process that would record its exit status.
        lost = self.build_command("record lost; echo text > lost.txt; kill -KILL 0")
        self.start_graph("uncertain", [{"id": "lost", "run": lost}, {"id": "after", "dependencies": "lost"}])

    def start_live_runs(self):
        tasks = [
            {"id": "in-work", "checks": "test -e in-work.txt"},
            {"id": "in-check", "checks": ["true", self.build_command("block check")]},
            {"id": "in-review", "reviewer": "review"},
            {"id": "in-when", "when": self.build_command("block when")},
            {
                "id": "last",
                "run": "cat in-*.txt",
                "dependencies": ["in-work", "in-check", "in-review", "in-when"],
            },
        ]
        self.start_graph("steps", tasks, "--detach")
        self.start_graph("setup", [{"id": "a"}], "--detach", setup=self.build_command("block setup"))
        self.start_graph("command", [{"id": "a", "run": self.build_command("block command")}], "--detach")
        mission = ("mission", "Write a file", "--check", "test -e delegated.txt", "--detach")
        self.run_ids["mission"] = self._release.run_cli(*mission)["id"]

    def start_group(self):
        run_cli = self._release.run_cli
        lead, member = (run_cli("sessions", "new", "--agent", agent)["id"] for agent in ("lead", "review"))
        run_cli("lead", "on", lead)
        run_cli("workspace", "add", self._cli_runner.directory)
        run_cli("group", "create", "crew", "--lead", lead, member)
        run_cli("group", "dispatch", "crew", member, "Review the parser")

    def add_schedules(self):
        tasks = [{"id": "a", "run": f"touch {self._directory}/fired"}]
        graph = self._cli_runner.write_file("../scheduled.json", tasks)
        self._release.run_cli("schedule", "add", "yearly", "--graph", graph, "--every", "8760h")
        condition = f"test -e {self._directory}/upgraded"
        self._release.run_cli(
            "schedule", "add", "often", "--graph", graph, "--every", "1s", "--when", condition
        )
        self._release.run_cli("schedule", "pause", "often")


def test_every_record_is_intact_and_all_work_continues(cli_runner, git, previous_release, ledger_location):
    scenario = Scenario(cli_runner, git, previous_release)
    previous_release.run_cli("engine", "start")
    scenario.start_quiescent_runs()
    scenario.start_live_runs()
    scenario.start_group()
    scenario.add_schedules()
    run_ids = scenario.run_ids
    wait_until(lambda: scenario.list_launches() == sorted([*BLOCKED_TURNS, "lost"]))
    wait_until(
        lambda: (
            "waiting" in get_ticket_states(previous_release.run_cli("status", run_ids["mission"])).values()
        )
    )
    # Queries work before the migration, while the old engine is still running.
    old_states = {name: cli_runner.run_json("status", run_id)["state"] for name, run_id in run_ids.items()}
    assert [old_states[name] for name in ("done", "failed", "blocked")] == ["done", "failed", "blocked"]
    assert get_ticket_states(cli_runner.run_json("status", run_ids["uncertain"]))["lost"] == "uncertain"
    assert "- a: finished" in cli_runner.run_command("report", run_ids["done"]).stdout
    assert "finished" in cli_runner.run_command("logs", f"{run_ids['done']}/a").stdout
    queries = [("group", "list"), ("schedule", "list"), ("workspace", "list")]
    old_listings = [previous_release.run_cli(*query) for query in queries]
    old_tables = previous_release.call_function("dump_ledger", ledger_location)

    cli_runner.run_command("engine", "restart")
    wait_until(lambda: "LEDGER_TOO_NEW" in str(previous_release.run_cli("status")))
    with closing(factory.open_ledger_for_reading(Home.from_path())) as ledger:
        assert list_differences(old_tables, ledger, VOLATILE_FIELDS) == []
    for query, old_entries in zip(queries, old_listings, strict=True):
        for old_entry, new_entry in zip(old_entries, cli_runner.run_json(*query), strict=True):
            assert {key: new_entry[key] for key in old_entry} == old_entry

    cli_runner.write_file("../upgraded", "")
    cli_runner.run_command("retry", run_ids["failed"])
    cli_runner.run_command("approve", run_ids["blocked"])
    cli_runner.run_command("resolve", run_ids["uncertain"], "accept")
    runs = {name: cli_runner.run_json("wait", run_id) for name, run_id in run_ids.items()}
    assert {name: set(get_ticket_states(run).values()) for name, run in runs.items()} == {
        name: {"done"} for name in runs
    }
    expected_files = {
        "failed": ["after"],
        "blocked": ["a", "gated"],
        "uncertain": ["after", "lost"],
        "steps": ["in-check", "in-review", "in-when", "in-work"],
        "setup": ["a"],
        "mission": ["delegated"],
    }
    for name, stems in expected_files.items():
        added_files = git("diff", "--name-only", "main", runs[name]["branch"]).split()
        assert added_files == [f"{stem}.txt" for stem in stems]

    wait_until(lambda: "lead" in scenario.list_launches())
    launches = scenario.list_launches()
    assert [
        name for name in ("command", "delegation", "lost", "member", "work") if launches.count(name) != 1
    ] == []
    cli_runner.run_command("schedule", "resume", "often")
    wait_until((cli_runner.directory.parent / "fired").exists)
