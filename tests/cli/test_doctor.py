"""Tests of `watchbill doctor`, with a PATH that contains only each test's stub programs."""

import re

import pytest

from tests.support.repositories import commit_files, configure_worker


@pytest.fixture
def install_stub(cli_runner, tmp_path):
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    cli_runner.env = {"PATH": str(bin_directory), "HOME": str(tmp_path)}

    def install_stub(name, script=""):
        (bin_directory / name).write_text(f"#!/bin/sh\n{script}")
        (bin_directory / name).chmod(0o755)

    return install_stub


def run_doctor(cli_runner, status):
    report = cli_runner.run_json("doctor", status=status)
    assert report["ok"] == (status == 0)
    return {check["name"]: check for check in report["checks"]}


def test_doctor_lists_each_program_with_its_version_and_sandbox(cli_runner, install_stub):
    for name, version in {
        "claude": "2.1.358 (Claude Code)",
        "bwrap": "bubblewrap 9",
        "socat": "",
        "git": "git 3",
    }.items():
        install_stub(name, f"echo '{version}'")
    findings = run_doctor(cli_runner, 0)
    assert [findings[name]["version"] for name in ("claude", "sandbox", "git")] == [
        "2.1.358 (Claude Code)",
        "bubblewrap 9",
        "git 3",
    ]
    assert (findings["claude"]["used"], findings["claude"]["sandboxed"]) == (True, True)


def test_an_unused_backend_gets_a_remediation_and_does_not_fail_doctor(cli_runner, install_stub):
    install_stub("worker", ": >ran")
    cli_runner.write_file(
        "watchbill.yaml", "{backend: mine, backends: {mine: {type: command, command: [worker]}}}"
    )
    rows = {line.split()[1]: line for line in cli_runner.run_command("doctor").stdout.splitlines()}
    assert re.fullmatch("ok .*worker, not sandboxed", rows["mine"])
    assert re.match("unused .*npm install", rows["claude"])
    assert not (cli_runner.directory / "ran").exists()


def test_a_missing_sandbox_fails_doctor_unless_the_sandbox_is_off(cli_runner, install_stub):
    install_stub("claude")
    assert run_doctor(cli_runner, 1)["claude"]["code"] == "SANDBOX_MISSING"
    cli_runner.write_file("watchbill.yaml", "sandbox: off")
    assert run_doctor(cli_runner, 0)["claude"]["sandboxed"] is False


def test_agents_need_a_backend_and_a_repository_needs_git(cli_runner, install_stub):
    (cli_runner.directory / ".git").mkdir()
    error_codes = {name: check["code"] for name, check in run_doctor(cli_runner, 1).items() if check["used"]}
    assert error_codes == {"default": "NO_BACKEND", "git": "PROGRAM_MISSING"}


def test_doctor_fails_if_git_cannot_read_the_repository(cli_runner, git):
    cli_runner.set_agent_script("true")
    assert run_doctor(cli_runner, 0)["git"]["problem"] is None
    git("config", "core.repositoryFormatVersion", "1")
    git("config", "extensions.fromTheFuture", "true")
    assert "fromthefuture" in run_doctor(cli_runner, 1)["git"]["problem"]


def test_checks_run_in_a_new_worktree_and_each_failure_has_a_remediation(cli_runner, git):
    checks = {
        "good": "test -e deps/made && test -e .env",
        "typo": "pytset",
        "local": "cat local.cfg",
        "formatter": "echo formatted > shared.txt",
    }
    configure_worker(cli_runner, "exit 1", setup="mkdir deps; touch deps/made", copy=".env", checks=checks)
    commit_files(cli_runner, git, {".gitignore": "deps/\n.env\nlocal.cfg\n", ".env": "", "local.cfg": ""})
    findings = cli_runner.run_json("doctor", "--checks", status=1)["checks"]
    problems = {
        finding["name"]: finding["problem"] for finding in findings if finding["kind"] in ("setup", "check")
    }
    assert (problems["setup"], problems["good"]) == (None, None)
    for name, remediation in (
        ("typo", "install the program"),
        ("local", "`copy`"),
        ("formatter", "changed shared.txt"),
    ):
        assert remediation in problems[name]
    assert (
        git("branch"),
        git("worktree", "list").count("\n"),
        [*cli_runner.home.runs_directory.iterdir()],
    ) == (
        "* main",
        0,
        [],
    )


def test_checks_reports_a_failing_setup_and_a_project_without_checks(cli_runner, git):
    configure_worker(cli_runner, "exit 1", setup="echo no network; false")
    stdout = cli_runner.run_command("doctor", "--checks", status=1).stdout
    assert ("no network" in stdout, "the project has no check" in stdout) == (True, True)
    configure_worker(cli_runner, "exit 1")
    cli_runner.run_command("doctor", "--check", "true")
