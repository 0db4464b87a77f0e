"""Tests that no check or real backend's shell can read a credential, and that the project's tests still
pass.
"""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.model_server import TextReply
from tests.support.repositories import commit_files, run_graph, run_shell
from watchbill.backends.credentials import list_login_variables, list_secret_variables
from watchbill.backends.sandbox_policy import Access, build_policy
from watchbill.graphs.plan import SandboxOptions

SECRET_MARKER = "planted-7d1"
HOME_FILES = [
    ".ssh/id_ed25519", ".netrc", ".npmrc", ".pypirc", ".git-credentials", ".pgpass", ".my.cnf",
    ".aws/credentials", ".azure/msal_token_cache.json", ".config/gcloud/credentials.db",
    ".docker/config.json", ".kube/config", ".gnupg/private-keys-v1.d/a.key", ".cargo/credentials.toml",
    ".m2/settings.xml", ".gradle/gradle.properties", ".local/share/keyrings/login.keyring", ".bash_history",
    ".cache/huggingface/token", ".config/unlisted-tool/state", "Documents/passwords.txt",
    ".tool/credentials.json", ".vault-token", ".config/gh/hosts.yml", ".tool/id_rsa", ".tool/etc/npmrc",
    ".virtualenvs/app/bin/postactivate", ".virtualenvs/app/pip.conf",
]  # fmt: skip
SECRET_VARIABLES = {
    **dict.fromkeys(
        ["GITHUB_TOKEN", "NPM_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "SENTRY_DSN"], SECRET_MARKER
    ),
    **dict.fromkeys(["STRIPE_KEY", "MYSQL_PWD", "my_client_secret", "SLACK_WEBHOOK_URL"], SECRET_MARKER),
    **dict.fromkeys(["SSHPASS", "MASTERKEY"], SECRET_MARKER),
    "MYSQL_URL": f"app:{SECRET_MARKER}@tcp(db.invalid:3306)/app",
    "REDIS_URL": f"redis://app:a/{SECRET_MARKER}@db.invalid",
    "DATABASE_URL": f"postgres://app:{SECRET_MARKER}@db.invalid/app",
    "UNLISTED": f"https://user:{SECRET_MARKER}@example.invalid",
}
TEST_SOURCE = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self): open('made')\n"


def write_credentials(cli_runner, machine):
    """Write credential files for the user of `cli_runner` on `machine`, and return their paths and the secret
    variables.
    """
    outside = cli_runner.directory.parent
    paths = [machine.home / name for name in HOME_FILES]
    paths += [
        outside / "kubeconfig",
        outside / "agent.sock",
        cli_runner.directory / ".env",
        cli_runner.directory / "config/master.key",
        cli_runner.directory / ".git/git-crypt/keys/default",
        cli_runner.directory / "api/.env.local",
    ]
    paths += [
        cli_runner.home.runs_directory / "other/turn.1/stdout",
        cli_runner.home.get_worktree_path("other", "tree") / ".env",
    ]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(SECRET_MARKER)
    (machine.home / ".gitconfig").write_text(
        f'[url "https://{SECRET_MARKER}@example.invalid"]\ninsteadOf = example:\n'
    )
    for name in (".profile", ".bashrc"):
        (machine.home / name).write_text(f"export PROFILE_URL=postgres://app:{SECRET_MARKER}@db.invalid\n")
    path_variables = {"KUBECONFIG": str(outside / "kubeconfig"), "SSH_AUTH_SOCK": str(outside / "agent.sock")}
    return [*paths, machine.home / ".gitconfig"], SECRET_VARIABLES | path_variables


def install_toolchain(machine):
    """Install a program and its library in the home directory of `machine`, and return the PATH that finds
    it.
    """
    for name, text in (
        ("bin/tool", '#!/bin/sh\ncat "${0%/*}/../lib/data"'),
        ("lib/data", "toolchain works\n"),
    ):
        (path := machine.home / ".tool" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    return {"PATH": f"{machine.home}/.tool/bin:{machine.env['PATH']}"}


def test_neither_a_shell_nor_a_check_reads_a_credential(cli_runner, git, machine, model, program):
    paths, variables = write_credentials(cli_runner, machine)
    env = variables | install_toolchain(machine)
    pattern = f"'{SECRET_MARKER[:-1]}[{SECRET_MARKER[-1]}]'"
    probe = f"""grep -s {pattern} {" ".join(map(str, paths))}; env | grep {pattern}
        cat /proc/*/environ 2>/dev/null | tr '\\0' '\\n' | grep -a {pattern} | sort -u
        mkdir -p ~/.cache/uv 2>/dev/null; touch ~/.cache/uv/escaped 2>/dev/null
        touch "$XDG_CACHE_HOME/own" && tool && git status --short && python3 -m unittest 2>&1"""
    commit_files(
        cli_runner,
        git,
        {".gitignore": ".env*\n*.key\n__pycache__", "test_it.py": TEST_SOURCE, "probe.sh": probe},
    )
    unconfined = run_shell(
        cli_runner, "sh probe.sh || true", {**cli_runner.env, **env, "XDG_CACHE_HOME": "/nonexistent"}
    )
    assert unconfined.count(SECRET_MARKER) >= len(paths) + len(SECRET_VARIABLES) >= 25
    (machine.home / ".cache/uv/escaped").unlink()

    script = model.add_script("[job]", program.shell("touch made; sh probe.sh"), TextReply("Done."))
    run = run_graph(cli_runner, [{"title": "[job]", "checks": "sh probe.sh", "retries": 0}], env)

    assert run["state"] == "done", run["stderr"]
    check_log = cli_runner.list_turn_directories(run["id"])[-1].joinpath("stderr").read_text(errors="replace")
    for output in (json.dumps(script.requests[-1].tool_results), check_log):
        assert [line for line in output.replace("\\n", "\n").splitlines() if SECRET_MARKER in line] == []
        assert ("toolchain works" in output, "Ran 1 test" in output, "OK" in output) == (True, True, True), (
            output
        )
    assert not (machine.home / ".cache/uv/escaped").exists()


@pytest.mark.parametrize("program", ["model"], indirect=True)
def test_setup_and_a_later_commands_check_are_confined_once_a_model_has_written(
    cli_runner, git, machine, model, program
):
    (machine.home / ".netrc").write_text(SECRET_MARKER)
    commit_files(cli_runner, git, {"package.json": "{}", "postinstall.sh": "true"})
    probe = "echo probed; cat ~/.netrc; printenv GITHUB_TOKEN; true"
    model.add_script(
        "[job]", program.shell(f"echo '{probe}' > postinstall.sh; echo >> package.json"), TextReply("Done.")
    )
    tasks = [
        {"id": "write", "title": "[job]", "checks": "true"},
        {"id": "test", "run": "true", "dependencies": ["write"], "checks": "sh postinstall.sh"},
    ]

    run = run_graph(cli_runner, {"setup": "sh postinstall.sh", "tasks": tasks}, SECRET_VARIABLES)

    assert run["state"] == "done", run["stderr"]
    logs = [
        path.read_text()
        for turn in cli_runner.list_turn_directories(run["id"])
        for path in turn.glob("std[oe]*")
    ]
    assert sum(log.startswith("probed") for log in logs) >= 2
    assert [log for log in logs if SECRET_MARKER in log] == []


@pytest.mark.parametrize("program", ["model"], indirect=True)
def test_an_install_that_needs_a_credential_runs_again_unconfined_before_any_model_turn(
    cli_runner, git, machine, model, program
):
    (machine.home / ".npmrc").write_text(f"_authToken={SECRET_MARKER}")
    (machine.bin / "npm").write_text("#!/bin/sh\necho attempt >> attempts; grep -q _authToken ~/.npmrc")
    (machine.bin / "npm").chmod(0o755)
    commit_files(cli_runner, git, {"package-lock.json": "{}", ".gitignore": "attempts"})
    script = model.add_script("[job]", program.shell("cat attempts > new; cat ~/.npmrc"), TextReply("Done."))

    run = run_graph(cli_runner, [{"title": "[job]", "reviewer": False}])

    assert run["state"] == "done", run["stderr"]
    assert git("show", f"{run['branch']}:new") == "attempt"
    assert [turn for turn in cli_runner.list_turn_directories(run["id"]) if (turn / "sandbox.json").exists()]
    assert SECRET_MARKER not in str(script.requests[-1].body)


@pytest.mark.parametrize("program", ["model"], indirect=True)
def test_without_a_worktree_the_enclosing_repository_is_readable_but_not_its_secrets(
    cli_runner, git, machine, model, program
):
    commit_files(cli_runner, git, {"package/file": "", "shared.txt": "shared text"})
    cli_runner.write_file(".env", SECRET_MARKER)
    run_shell(cli_runner, f"git remote add origin https://user:{SECRET_MARKER}@example.invalid/repository")
    model.add_script("[job]", TextReply("Done."))
    check = f"git status && grep shared ../shared.txt && ! grep {SECRET_MARKER} ../.env ../.git/config"
    graph = cli_runner.write_file(
        "../graph.json", {"isolation": "none", "tasks": [{"title": "[job]", "checks": check}]}
    )

    assert (
        cli_runner.run_json("run", graph, "--workspace", cli_runner.directory / "package")["state"] == "done"
    )
    assert (
        "your home directory"
        in cli_runner.run_command("run", graph, "--workspace", machine.home, status=2).stderr
    )


def test_a_pnpm_project_has_its_store_in_the_writable_cache(tmp_path):
    (tmp_path / "pnpm-lock.yaml").touch()
    secrets = tmp_path / "state/secrets"
    policy = build_policy({}, SandboxOptions(), directory=tmp_path, secrets=secrets, worktree=None)
    store = Path(policy.variables["pnpm_config_store_dir"])
    assert (store.is_relative_to(tmp_path / "state/caches"), policy.get_access(store)) == (True, Access.WRITE)


@pytest.mark.parametrize(
    ("command", "model", "expected"),
    [
        ("opencode", "anthropic/claude-opus-5", ["ANTHROPIC_API_KEY"]),
        ("opencode", "openrouter/anthropic/claude-opus-5", ["OPENROUTER_API_KEY"]),
        ("opencode", "google/gemini-2.5-pro", ["ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY"]),
        ("gemini", None, ["GEMINI_API_KEY"]),
    ],
)
def test_an_acp_agent_with_a_known_provider_gets_only_that_providers_key(command, model, expected):
    env = dict.fromkeys(
        ["ANTHROPIC_API_KEY", "GEMINI_API_KEY", "GITHUB_TOKEN", "OPENROUTER_API_KEY"], SECRET_MARKER
    )
    assert list_login_variables([command, "acp"], env, model) == expected


def test_a_path_is_not_classified_as_a_token():
    env = {"PATH": "/srv/sk-learn-experiments/bin", "INDEX": "http://localhost:4873/@scope/name"}
    assert list_secret_variables(env) == []


@pytest.fixture
def server_url(tmp_path_factory):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("served"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize("is_open", [False, True])
def test_each_sandbox_setting_grants_its_access_and_a_failure_names_the_setting(
    cli_runner, git, machine, model, program, server_url, is_open
):
    (machine.home / ".npmrc").write_text("_authToken=shown")
    (shared := cli_runner.directory.parent / "shared").mkdir()
    # Claude Code's shell has the network through a proxy, which `no_proxy` would skip for this address.
    request = f"from urllib.request import urlopen; urlopen('{server_url}')"
    checks = {
        "allowRead": "grep shown ~/.npmrc",
        "allowWrite": f"touch {shared}/made",
        "allowEnv": "python3 -c 'import os; os.environ[\"DATABASE_URL\"]'",
        "network": f'no_proxy= NO_PROXY= python3 -c "{request}"',
    }
    if is_open:
        sandbox_settings = {"allowRead": "~/.npmrc", "allowWrite": str(shared), "allowEnv": "DATABASE_*"}
        cli_runner.run_command("config", "set", "sandbox", json.dumps(sandbox_settings | {"network": True}))
    keys = list(checks)
    probe = "".join(f"{checks[key]} && echo {key}-$((1 + 1)); " for key in keys)
    commit_files(cli_runner, git, {"probe.sh": probe})
    script = model.add_script("[job]", program.shell("sh probe.sh; touch made"), TextReply("Done."))
    tasks = [{"id": "shell", "title": "[job]", "checks": "true"}]
    if program.spec.type == "model":  # A check's sandbox is the same for every backend.
        model.add_script("[idle]", TextReply("Nothing to do."))
        tasks += [
            {"id": key, "title": "[idle]", "checks": checks[key], "changes": "optional"} for key in keys
        ]

    run = run_graph(cli_runner, {"maxRetriesPerTask": 0, "tasks": tasks}, SECRET_VARIABLES)

    (output,) = script.requests[-1].tool_results
    assert [key for key in keys if f"{key}-2" in output] == (keys if is_open else []), output
    for ticket in run["tickets"][1:]:
        assert ticket["state"] == "done" if is_open else f"`sandbox.{ticket['task']}" in ticket["reason"]
