"""The files in a worktree before an agent starts, and how they are kept up to date."""

import os
import shutil

import pytest

from tests.support.cli_runner import get_ticket_states, index_tickets_by_task
from tests.support.repositories import commit_files, configure_worker, run_graph, run_shell
from watchbill.provisioning.inference import infer_setup
from watchbill.runtime import requests

EDIT_COMMAND = 'echo edited > "$WATCHBILL_TASK.txt"'


@pytest.mark.parametrize(
    ("prefix", "files", "expected"),
    [
        ("", {"pyproject.toml": ""}, None),
        ("", {"uv.lock": "", "package-lock.json": ""}, "uv sync --frozen && npm ci"),
        (
            "",
            {"uv.lock": "", "pyproject.toml": "[project.optional-dependencies]\ntest = []"},
            "uv sync --frozen --extra test",
        ),
        (
            "",
            {"uv.lock": "", "pyproject.toml": "[dependency-groups]\ntests = []"},
            "uv sync --frozen --group tests",
        ),
        ("", {"poetry.lock": "", "pyproject.toml": "not TOML"}, "poetry install --no-interaction"),
        ("", {"pnpm-lock.yaml": "", "package-lock.json": ""}, "pnpm install --frozen-lockfile"),
        ("", {"yarn.lock": ""}, "yarn install --frozen-lockfile"),
        ("", {"yarn.lock": "", ".yarnrc.yml": ""}, "yarn install --immutable"),
        ("packages/a", {"package-lock.json": ""}, "(cd ../.. && npm ci)"),
        ("app", {"yarn.lock": "", "app/package-lock.json": ""}, "npm ci"),
    ],
)
def test_setup_is_inferred_from_the_nearest_lock_file(prefix, files, expected):
    inferred = infer_setup(prefix, {name: text.encode() for name, text in files.items()}.get)
    assert (inferred and inferred.command.rpartition("IN_PROJECT=true ")[2]) == expected


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_an_inferred_setup_is_reported_and_its_failure_is_a_warning(cli_runner, git):
    configure_worker(cli_runner, f"cat > {cli_runner.directory}/../brief; {EDIT_COMMAND}")
    commit_files(cli_runner, git, {"package.json": "{}", "package-lock.json": "not JSON"})
    run = run_graph(cli_runner, [{"id": "a", "checks": "test -e a.txt"}])
    assert (run["state"], "Setup: `npm ci`, inferred from package-lock.json" in run["stderr"]) == (
        "done",
        True,
    )
    outputs = [cli_runner.run_command(command, run["id"]).stdout for command in ("report", "status")]
    for text in (*outputs, run["stderr"], "".join(cli_runner.read_lines("../brief"))):
        assert "setup failed, and work continues without it: `npm ci` (inferred)" in text
    assert run_graph(cli_runner, {"setup": False, "tasks": [{"id": "a"}]})["warnings"] == []


def test_the_projects_setup_applies_to_a_single_task_and_a_builtin_graph(cli_runner, git):
    configure_worker(cli_runner, "cp deps/made result.txt", setup="mkdir deps\necho yes > deps/made")
    commit_files(cli_runner, git, {".gitignore": "deps/"})
    for arguments in (
        ["--task", "Copy it", "--check", "grep yes result.txt"],
        [
            "migrate",
            "--input",
            "change=Copy it",
            "--input",
            "list=echo a",
            "--input",
            "check=grep yes result.txt",
        ],
    ):
        tickets = cli_runner.run_json("run", *arguments)["tickets"]
        (ticket,) = [ticket for ticket in tickets if ticket["changedFiles"]]
        assert (ticket["changedFiles"], ticket["verifiedBy"]) == (["result.txt"], ["checks"])


def test_setup_runs_again_only_where_a_manifest_changed(cli_runner, git):
    log = cli_runner.directory.parent / "setups"
    agent_script = f"""case $WATCHBILL_TASK in
      add) echo second >> requirements.txt;;
      *) until git show watchbill/$WATCHBILL_RUN:requirements.txt | grep -q second; do sleep 0.1; done
         {EDIT_COMMAND};;
    esac"""
    configure_worker(
        cli_runner, agent_script, setup=f"cp requirements.txt installed; echo $WATCHBILL_TASK >> {log}"
    )
    commit_files(cli_runner, git, {".gitignore": "installed", "requirements.txt": "first\n"})
    check = "cmp requirements.txt installed"
    tasks = [
        {"id": "before", "run": check},
        {"id": "add", "dependencies": "before", "checks": check},
        {"id": "merged", "dependencies": "before", "checks": check},
        {"id": "later", "dependencies": ["add", "merged"], "checks": check},
        {"id": "after", "dependencies": "later", "run": check},
        {"id": "last", "dependencies": "after", "run": check},
    ]
    run = run_graph(cli_runner, {"maxRetriesPerTask": 0, "tasks": tasks})
    assert run["state"] == "done", run["stderr"]
    assert sorted(log.read_text().split()) == ["add", "add", "after", "before", "later", "merged", "merged"]


def test_a_failing_line_fails_a_setup_and_a_command(cli_runner, git):
    configure_worker(cli_runner, EDIT_COMMAND)
    run = run_graph(cli_runner, {"setup": "false\ntrue", "tasks": [{"id": "a"}]})
    assert run["tickets"][0]["reason"].startswith("SETUP_FAILED")
    assert get_ticket_states(run_graph(cli_runner, [{"id": "a", "run": "false | cat\ntrue"}])) == {
        "a": "failed"
    }


@pytest.mark.parametrize("source", ["copy", ".worktreeinclude"])
def test_ignored_files_are_copied_and_never_committed(cli_runner, git, source):
    patterns = [".env", "./config/*.key", "unignored.txt"]
    configure_worker(
        cli_runner,
        f"cat .env config/a.key; ls config; {EDIT_COMMAND}",
        **({"copy": patterns} if source == "copy" else {}),
    )
    include = {} if source == "copy" else {source: "\ufeff# Secrets\r\n" + "\r\n".join(patterns)}
    commit_files(cli_runner, git, {".gitignore": ".env\nconfig/\n", **include})
    for name in (".env", "config/a.key", "config/other", "unignored.txt"):
        cli_runner.write_file(name, f"{name}\n")
    (ticket,) = run_graph(cli_runner, [{"id": "a", "checks": "test -s .env"}])["tickets"]
    assert (ticket["output"].split(), ticket["changedFiles"]) == (
        [".env", "config/a.key", "a.key"],
        ["a.txt"],
    )


@pytest.fixture
def submodule(cli_runner, git):
    """The submodule `vendor` with a nested `vendor/inner`.

    Its upstream is one commit ahead of the checkout.
    """
    run_shell(
        cli_runner,
        """git config --global protocol.file.allow always
        for name in inner library; do git init -q -b main ../$name; echo 1 > ../$name/value; done
        cd ../inner; git add .; git commit -qm one
        cd ../library; git submodule -q add ../inner; git add .; git commit -qm one
        echo 2 > value; git commit -qam two
        cd ../project; git submodule -q add ../library vendor; git -C vendor checkout -q HEAD~
        git add .; git commit -qm vendor; git submodule -q update --init --recursive""",
    )


@pytest.mark.parametrize("has_local_clone", [True, False])
def test_submodules_are_populated_and_do_not_block_worktree_removal(
    cli_runner, git, submodule, has_local_clone
):
    run_shell(
        cli_runner, "rm -rf ../library ../inner" if has_local_clone else "git submodule -q deinit --all"
    )
    config = (cli_runner.directory / ".git/config").read_text()
    configure_worker(cli_runner, "cat vendor/value vendor/inner/value > a.txt")
    run = run_graph(cli_runner, [{"id": "a", "checks": "grep 1 vendor/inner/value"}])
    assert (run["warnings"], git("show", f"{run['branch']}:a.txt")) == ([], "1\n1")
    assert os.listdir(cli_runner.home.get_worktree_path(run["id"], "")) == ["tree"]
    assert (cli_runner.directory / ".git/config").read_text() == config


def test_a_submodule_that_cannot_be_cloned_is_reported(cli_runner, git, submodule):
    run_shell(cli_runner, "git submodule -q deinit --all; rm -rf ../library")
    configure_worker(cli_runner, EDIT_COMMAND)
    assert "the submodule vendor is empty" in run_graph(cli_runner, [{"id": "a"}])["warnings"][0]


def test_a_submodule_tracks_a_merged_update_and_its_local_commits_are_rejected(cli_runner, git, submodule):
    agent_script = f"""case $WATCHBILL_TASK in
      update) git -C vendor checkout -q origin/main;;
      patch) echo 3 > vendor/value; git -C vendor commit -qam three;;
      other) until git log watchbill/$WATCHBILL_RUN | grep -q 'Task: update'; do sleep 0.1; done
        {EDIT_COMMAND};;
    esac"""
    configure_worker(cli_runner, agent_script)
    tasks = [
        {"id": "update"},
        {"id": "other", "checks": "cat vendor/value >> $WATCHBILL_CHECKOUT/../seen"},
        {"id": "patch", "retries": 0},
        {"id": "read", "run": "cat vendor/value", "dependencies": "other"},
    ]
    run = index_tickets_by_task(run_graph(cli_runner, tasks))
    assert (cli_runner.read_lines("../seen"), run["read"]["output"], run["read"]["commit"]) == (
        ["1", "2"],
        "2\n",
        None,
    )
    assert run["patch"]["reason"].startswith("OUT_OF_SCOPE: commits made inside a submodule")


@pytest.mark.parametrize("isolation", ["worktree", "none"])
def test_git_hook_variables_are_not_passed_to_turns(cli_runner, git, isolation):
    names = ["GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY"]
    env = dict.fromkeys(names, str(cli_runner.directory / ".git"))
    configure_worker(cli_runner, "env > variables.txt; cat variables.txt")
    tasks = [{"id": "a", "checks": "! env | grep ^GIT_DIR"}, {"id": "b", "run": "env"}]
    run = run_graph(cli_runner, {"isolation": isolation, "tasks": tasks}, env)
    assert run["state"] == "done"
    assert [name for ticket in run["tickets"] for name in names if f"{name}=" in ticket["output"]] == []


def test_each_worktree_has_a_unique_stable_port(cli_runner, git):
    barrier = (
        f"touch {cli_runner.directory}/../up$WATCHBILL_TASK; until test $(ls {cli_runner.directory}/.. "
        f"| grep -c ^up) = 4"
    )
    configure_worker(cli_runner, f"echo $WATCHBILL_PORT | tee $WATCHBILL_TASK; {barrier}; do sleep 0.1; done")
    # Only a task's first check is certain to run in its own worktree, so only that one compares the ports.
    marker = f"{cli_runner.directory}/../checked$WATCHBILL_TASK"
    check = f'test -e {marker} || grep -x "$WATCHBILL_PORT" $WATCHBILL_TASK; touch {marker}'
    tasks = [{"id": name, "checks": check, "retries": 0} for name in "abcd"]
    run = run_graph(cli_runner, {"maxConcurrency": 4, "tasks": tasks})
    assert (run["state"], len({int(ticket["output"]) for ticket in run["tickets"]})) == ("done", 4)


def test_setup_installs_into_an_overlay_and_not_into_the_active_environment(cli_runner, git):
    run_shell(cli_runner, "python3 -m venv --without-pip ../env")
    install = """python3 -c 'import site; open(site.getsitepackages()[0] + "/installed.py", "w")'"""
    configure_worker(cli_runner, EDIT_COMMAND, setup=install)
    env = {"PATH": f"{cli_runner.directory.parent}/env/bin:{os.environ['PATH']}"}
    run = run_graph(cli_runner, [{"id": "a", "checks": "python3 -c 'import installed'"}], env)
    assert (run["state"], [*cli_runner.directory.parent.rglob("env/**/installed.py")]) == ("done", [])


async def test_a_missions_lead_and_a_chats_session_get_the_setup(cli_runner, git, engine, scripted_agents):
    scripted_agents.configure_project(setup="echo $WATCHBILL_CHECKOUT > installed")
    commit_files(cli_runner, git, {".gitignore": "installed"})
    await engine.start_mission("Do it")
    assert (await scripted_agents.wait_for_turn("supervisor")).run_shell_command(
        "cat installed"
    ) == f"{cli_runner.directory}\n"

    session = await engine.new_session()
    await engine.perform(requests.Lead(id=session, action="on"))
    await engine.send(session, "Go")
    lead = await scripted_agents.wait_for_turn("lead")
    await lead.call_tool("create_session", prompt="Work", isolation="worktree")
    assert (await scripted_agents.wait_for_turn("implement")).run_shell_command(
        "cat installed"
    ) == f"{cli_runner.directory}\n"
    assert not (cli_runner.directory / "installed").exists()


def test_a_non_utf8_include_file_is_rejected_with_a_remediation(cli_runner, git):
    commit_files(cli_runner, git, {".gitignore": ".env"})
    (cli_runner.directory / ".worktreeinclude").write_text(".env\n", encoding="utf-16")
    graph = cli_runner.write_file(
        "../graph.json", {"isolation": "worktree", "tasks": [{"id": "a", "run": "true"}]}
    )
    assert "save the file as UTF-8" in cli_runner.run_command("run", graph, status=2).stderr


def test_filters_run_with_the_submitters_environment(cli_runner, git):
    configure_worker(cli_runner, 'echo "password=$APP_PW" > app.conf')
    commit_files(cli_runner, git, {".gitattributes": "*.conf filter=redact\n", "base.conf": "text\n"})
    cli_runner.run_command("engine", "start")
    program = cli_runner.write_file(
        "../bin/redact-password", '#!/bin/sh\nsed "s/${APP_PW:-unset}/REDACTED/"\n'
    )
    program.chmod(0o755)
    for direction in ("clean", "smudge"):
        git("config", f"filter.redact.{direction}", program.name)
    env = {"APP_PW": "DUMMY", "PATH": f"{program.parent}:{os.environ['PATH']}"}
    run = run_graph(cli_runner, [{"id": "a"}], env=env)
    assert (run["state"], git("show", f"{run['branch']}:app.conf")) == ("done", "password=REDACTED")
