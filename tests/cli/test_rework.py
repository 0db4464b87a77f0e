"""`redo`, `drop` and `reject` on a real repository, with a script as the agent."""

import pytest

from tests.support.cli_runner import get_ticket_states, index_tickets_by_task
from tests.support.repositories import commit_files, configure_worker, run_graph
from watchbill import Engine
from watchbill.errors import RequestError

_WORKER = """
message=$(cat)
printf '%s' "$message" > "{directory}/$WATCHBILL_TASK.message"
echo "$WATCHBILL_TASK $WATCHBILL_SESSION" >> "{directory}/turns"
attempt=$(grep -c "^$WATCHBILL_TASK " "{directory}/turns")
case $WATCHBILL_TASK in
  shared*) echo "$WATCHBILL_TASK $attempt" >> shared.txt;;
  *) echo "attempt $attempt" >> "$WATCHBILL_TASK.txt";;
esac
echo "result $attempt of $WATCHBILL_TASK"
"""


class Project:
    def __init__(self, cli_runner, git):
        self.cli_runner, self.git, self.directory = cli_runner, git, cli_runner.directory.parent
        configure_worker(cli_runner, _WORKER.format(directory=self.directory))
        commit_files(cli_runner, git, {})

    def run_tasks(self, *tasks):
        graph = {"isolation": "worktree", "maxConcurrency": 1, "maxRetriesPerTask": 0, "tasks": tasks}
        self.run = run_graph(self.cli_runner, graph)
        self.run_id, self.branch = self.run["id"], self.run["branch"]

    def revise_task(self, command, task_id, *arguments, status=0):
        """Apply `command` to `task_id`, wait until the run exits with `status`, and return its stdout."""
        process = self.cli_runner.run_command(command, f"{self.run_id}/{task_id}", *arguments)
        self.run = self.cli_runner.run_json("wait", self.run_id, status=status)
        return process.stdout

    def read_error(self, command, task_id, *arguments):
        return self.cli_runner.run_command(command, f"{self.run_id}/{task_id}", *arguments, status=2).stderr

    def list_subjects(self, revisions=None):
        return self.git("log", "--reverse", "--format=%s", revisions or f"main..{self.branch}").splitlines()

    def read_lines(self, name):
        return self.git("show", f"{self.branch}:{name}").splitlines()

    def list_sessions(self, task_id):
        turns = [line.split() for line in (self.directory / "turns").read_text().splitlines()]
        return [session for name, session in turns if name == task_id]

    def get_ticket(self, task_id):
        return index_tickets_by_task(self.run)[task_id]


@pytest.fixture
def project(cli_runner, git):
    return Project(cli_runner, git)


def build_task(task_id, *dependencies, **fields):
    return {
        "id": task_id,
        "title": task_id,
        "checks": ["test -f shared.txt"],
        "dependencies": dependencies,
        **fields,
    }


def test_redo_resumes_the_session_reruns_dependants_and_leaves_one_commit_each(project):
    deploy = {"id": "deploy", "run": f"echo x >> {project.directory}/deployed", "dependencies": ["a"]}
    project.run_tasks(build_task("a"), deploy, build_task("b", "deploy"), build_task("c"))
    subjects, old_commit = project.list_subjects(), project.get_ticket("a")["commit"]

    stdout = project.revise_task("redo", "a", "Use tabs")

    assert "Runs again: b" in stdout
    assert "Not repeated: deploy" in stdout
    assert project.read_lines("a.txt") == ["attempt 1", "attempt 2"]
    assert project.read_lines("b.txt") == ["attempt 2"]
    assert sorted(project.list_subjects()) == sorted(subjects) == ["a", "b", "c"]
    assert [len(set(project.list_sessions(task_id))) for task_id in "abc"] == [1, 2, 1]
    assert "Use tabs" in (project.directory / "a.message").read_text()
    second_prompt = (project.directory / "b.message").read_text()
    assert "Hand-over" not in second_prompt
    assert (project.directory / "deployed").read_text() == "x\n"
    commits = project.git("rev-list", f"main..{project.branch}").split()
    assert {project.get_ticket(task_id)["commit"] for task_id in "abc"} == set(commits)
    history = project.cli_runner.run_command("why", f"{project.run_id}/a").stdout
    assert "result 1 of a" in history
    assert old_commit in history
    assert project.git("for-each-ref", "--contains", old_commit)
    assert project.git("for-each-ref", "--format=%(refname:short)", "refs/heads/watchbill") == project.branch


def test_a_command_is_redone_only_when_it_is_confirmed_by_name(project):
    project.run_tasks(
        {"id": "stamp", "run": f"echo x >> {project.directory}/count; cp {project.directory}/count ."}
    )
    assert "--repeat stamp" in project.read_error("redo", "stamp")

    project.revise_task("redo", "stamp", "--repeat", "stamp")

    assert (project.read_lines("count"), len(project.list_subjects())) == (["x", "x"], 1)


def test_published_history_only_gains_commits(project):
    ref = "refs/remotes/origin/feature"
    project.run_tasks(build_task("a"), build_task("b"))
    project.git("update-ref", ref, project.branch)

    project.revise_task("redo", "a", "More")
    project.revise_task("redo", "a", "Still more")
    project.revise_task("drop", "b")

    assert project.list_subjects(f"{project.branch}..{ref}") == []
    assert project.list_subjects(f"{ref}..{project.branch}") == ["a", "Revert b"]
    assert project.git("diff", "--name-only", "main", project.branch) == "a.txt"


def test_drop_names_dependants_and_takes_them_only_when_told_to(project):
    project.run_tasks(build_task("a"), build_task("b", "a"), build_task("c", "b"), build_task("d"))
    assert "b, c" in project.read_error("drop", "a").replace(" and ", ", ")

    project.revise_task("drop", "a", "--dependants")

    assert project.list_subjects() == ["d"]
    assert [get_ticket_states(project.run)[task_id] for task_id in "abcd"] == ["skipped"] * 3 + ["done"]
    assert project.get_ticket("a")["output"] is None


def test_drop_checks_what_is_left_and_redo_brings_the_task_back(project):
    project.run_tasks(build_task("a", priority=0), build_task("b", checks=["test -f a.txt"]))

    project.revise_task("drop", "a", status=3)

    (item,) = project.cli_runner.run_json("inbox")
    assert "EARLIER_CHECK_FAILED" in item["reason"]
    assert "test -f a.txt" in item["reason"]

    project.revise_task("redo", "a")

    assert (project.list_subjects(), project.read_lines("a.txt")) == (["b", "a"], ["attempt 2"])
    usage = project.cli_runner.run_json("usage")["total"]
    assert (usage["interventions"], usage["landedTasks"]) == (2, 2)


def test_a_revert_is_checked_in_an_unfinished_run_before_it_can_be_merged(project):
    tasks = build_task("a", priority=0), build_task("b", checks=["test -f a.txt"]), build_task("c")
    project.run_tasks(*tasks, build_task("broken", checks=["false"]))

    project.revise_task("drop", "c", status=1)
    project.revise_task("drop", "a", status=3)

    assert "test -f a.txt" in project.cli_runner.run_command("inbox").stdout
    assert "reverts" in project.cli_runner.run_command("merge", project.run_id, status=2).stderr

    project.revise_task("drop", "b", status=1)

    project.cli_runner.run_command("merge", project.run_id)


def test_drop_reverts_what_the_task_delegated(project):
    script = project.directory / "worker.sh"
    script.write_text(
        f"""if test "$WATCHBILL_TASK" = parent; then
          test -e implement-*.txt || watchbill tool agent_implement '{{"prompt": "Write a file"}}'
          echo finished; exit
        fi{script.read_text()}"""
    )
    child_form = {"persona": "prompts/planner-child.md", "guidance": "-", "tools": ["read", "agent-control"]}
    agent = {"id": "delegator", "displayName": "Delegator", "description": "Delegates.", "child": child_form}
    files = {"agents/delegator.yaml": {**agent, "allowedChildren": ["implement"]}}
    commit_files(project.cli_runner, project.git, files)
    project.run_tasks({"id": "parent", "assignee": "delegator"}, build_task("b"))
    assert len(project.list_subjects()) == 2

    project.revise_task("drop", "parent")

    assert project.list_subjects() == ["b"]


def test_a_drop_that_conflicts_with_a_later_task_is_refused_unless_that_task_is_rerun(project):
    project.run_tasks(build_task("shared1", priority=0), build_task("shared2"))
    assert "--rerun shared2" in project.read_error("drop", "shared1")

    project.revise_task("drop", "shared1", "--rerun", "shared2")

    assert (project.list_subjects(), project.read_lines("shared.txt")[3:]) == (["shared2"], ["shared2 2"])


def test_an_amendment_removes_a_task_unless_its_revert_conflicts(project):
    first, second = build_task("shared1", priority=0), build_task("shared2")
    project.run_tasks(first, second)
    cli_runner, graph = project.cli_runner, {"maxConcurrency": 1, "maxRetriesPerTask": 0}
    cli_runner.write_file("../graph.json", graph | {"tasks": [second]})
    for options in ([], ["--dry-run"]):
        assert "DROP_CONFLICT" in cli_runner.run_command("amend", project.run_id, *options, status=2).stderr
    assert project.list_subjects() == ["shared1", "shared2"]

    cli_runner.write_file("../graph.json", graph | {"tasks": [first]})
    view = cli_runner.run_json("amend", project.run_id)

    assert (view["counts"], view["isApplied"]) == ({"kept": 1, "removed": 1}, True)
    assert cli_runner.run_json("wait", project.run_id)["state"] == "done"
    assert project.list_subjects() == ["shared1"]


def test_dropping_a_failed_task_removes_its_worktree_and_finishes_the_run(project):
    project.run_tasks(build_task("a", checks=["false"]), build_task("b"))
    assert project.run["state"] == "failed"

    project.revise_task("drop", "a")

    assert project.git("for-each-ref", "--format=%(refname:short)", "refs/heads/watchbill") == project.branch
    assert len(project.git("worktree", "list").splitlines()) == 2


def test_reject_asks_again_and_resolve_fail_keeps_its_reason(project):
    project.run_tasks(build_task("plan"), build_task("build", "plan", approval=True))

    project.revise_task("reject", "build", "Smaller", status=3)

    assert project.get_ticket("plan")["output"].strip() == "result 2 of plan"
    assert len(project.get_ticket("plan")["checks"]) == 2
    assert project.get_ticket("build")["state"] == "needs_human"

    project.revise_task("resolve", "build", "fail", "Not this quarter", status=1)

    assert project.get_ticket("build")["reason"].endswith("marked it failed: Not this quarter")
    assert project.cli_runner.run_json("usage")["total"]["interventions"] == 2


def test_a_redone_task_is_reviewed_with_its_whole_diff_and_the_feedback(project):
    review = f"""cat > {project.directory}/review.message
        watchbill tool verdict '{{"action": "accept", "reason": "Fine"}}'; exit"""
    script = (project.directory / "worker.sh").read_text()
    (project.directory / "worker.sh").write_text(
        f'if test "$WATCHBILL_AGENT" = review; then {review}; fi{script}'
    )
    project.run_tasks(build_task("a", reviewer="review"))

    project.revise_task("redo", "a", "Use tabs")

    message = (project.directory / "review.message").read_text()
    assert all(text in message for text in ("+attempt 1", "+attempt 2", "Use tabs"))
    project.cli_runner.run_command("prune", "--older-than", "0s", "--force")
    assert project.git("for-each-ref", "refs/watchbill") == ""


async def test_the_python_api_redoes_a_function_only_when_it_is_confirmed(cli_runner):
    calls = []
    async with Engine(functions={"count": lambda _: calls.append(None) or len(calls)}) as engine:
        run = await engine.run([{"id": "a", "call": "count"}])
        with pytest.raises(RequestError, match="CONFIRMATION_REQUIRED"):
            await engine.redo(f"{run.id}/a")
        run = await engine.wait(await engine.redo(f"{run.id}/a", repeat=["a"]))
        assert run.tickets[0].output == 2
        run = await engine.wait(await engine.drop(f"{run.id}/a"))
    assert (run.state, run.tickets[0].state) == ("done", "skipped")
