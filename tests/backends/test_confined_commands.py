"""Tests that a task's command is sandboxed if it only tests, builds or installs code that a model may have
written.
"""

import re

import pytest

from tests.support.cli_runner import index_tickets_by_task
from tests.support.model_server import Call, TextReply
from tests.support.repositories import run_graph
from watchbill.verification.suite_commands import is_test_or_build_script

SANDBOXED_COMMANDS = """
    pytest -q | uv run pytest | uvx pytest | python3 -m unittest | python manage.py test | tox
    npm test | npm t | pnpm run test:unit | pnpm --filter web run test | bun run test | npm run build
    npx vitest run | npx playwright test | node --test | go test ./... | cargo test | ./gradlew test
    make check | make clean build test | mvn verify | bin/rails test | bazel test //...
    sh scripts/run_tests.sh | ./test.sh | cd api && npm run build && npm test > report.txt
"""
UNSANDBOXED_COMMANDS = """
    test -e file | cat tests | ./latest.sh | ./deploy-test.sh | scripts/deploy.sh test | docker build .
    npm publish | npm run deploy:test | make deploy | make build push | python publish_openapi_spec.py
    npm test && npm publish | pytest > ~/report.txt | pytest --junitxml=/tmp/report.xml
"""


@pytest.mark.parametrize(("scripts", "expected"), [(SANDBOXED_COMMANDS, True), (UNSANDBOXED_COMMANDS, False)])
def test_a_script_with_any_other_effect_is_not_recognized(scripts, expected):
    commands = re.split(r" \| |\n +", scripts.strip())
    assert [command for command in commands if is_test_or_build_script(command) != expected] == []


def test_a_model_written_test_reads_no_credential_but_a_deploy_command_does(
    claude_user, git, real_claude, script
):
    (real_claude.home / ".netrc").write_text("file-secret")
    read_command = 'cat ~/.netrc; echo "[$GITHUB_TOKEN]"'
    (real_claude.bin / "npm").write_text("#!/bin/sh\nsh run_tests.sh")
    (real_claude.bin / "npm").chmod(0o755)
    script(Call("Write", file_path="run_tests.sh", content=read_command), TextReply("Done."))
    commands = {
        "tests": {"run": "true && sh run_tests.sh"},
        "condition": {"run": "true", "when": "sh run_tests.sh | grep secret"},
        "install": {"run": "npm ci"},
        "deploy": {"run": read_command},
        "freed": {"run": "sh run_tests.sh", "sandbox": False},
        "confined": {"run": read_command, "sandbox": True},
    }
    tasks = [{"id": name, "dependencies": ["write"], **keys} for name, keys in commands.items()]
    graph = [{"id": "write", "title": "[task]", "reviewer": False}, *tasks]
    tickets = index_tickets_by_task(run_graph(claude_user, graph, env={"GITHUB_TOKEN": "variable-secret"}))
    assert {tickets[name]["output"].strip() for name in ("deploy", "freed")} == {
        "file-secret[variable-secret]"
    }
    assert (tickets["tests"]["output"].strip(), tickets["condition"]["state"]) == ("[]", "skipped")
    assert tickets["install"]["output"].strip() == "[]"
    assert tickets["confined"]["state"] == "failed"
    assert all(
        "`sandbox: false` on its task" in tickets[name]["reason"] for name in ("confined", "condition")
    )
