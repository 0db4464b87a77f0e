import pytest

from tests.backends.sessions import BackendSession
from tests.support.programs import PROGRAMS
from tests.support.tool_server import TOKEN, ToolServer
from watchbill.backends.protocol import TOKEN_VARIABLE

PERSONA = 'You are the ship\'s "carpenter" \N{HAMMER}.\nLeave {{ braces }} and $HOME as they are.'
AGENTS = {
    "writer": {"tools": ["read", "search", "write", "edit", "exec"]},
    "reader": {"tools": ["read", "search"]},
    "foreman": {"tools": ["read", "search", "write", "edit", "exec"]},
}
CHILDREN = {"foreman": ["writer"]}


@pytest.fixture
def claude(real_claude, tmp_path):
    return BackendSession(tmp_path, "claude", real_claude.env)


@pytest.fixture
def claude_user(real_claude, cli_runner):
    """The CLI user, with the real Claude Code as the only installed agent program."""
    cli_runner.env = real_claude.env
    return cli_runner


@pytest.fixture
def script(model_server):
    """A function that scripts the model's replies to the message `[task]`."""
    return lambda *steps: model_server.add_script("[task]", *steps)


@pytest.fixture(params=PROGRAMS)
def program(request, machine):
    """Each real agent program. To select some, parametrize this fixture by name with `indirect=True`."""
    program = PROGRAMS[request.param]
    program.install(machine)
    return program


@pytest.fixture
def session(program, machine, tmp_path):
    return BackendSession(tmp_path, program.spec.type, machine.env, spec=program.spec, model=program.model)


@pytest.fixture
def tools(machine):
    machine.env[TOKEN_VARIABLE] = TOKEN
    with ToolServer() as server:
        yield server


@pytest.fixture
def configure(cli_runner, machine, program):
    """A function that writes a project whose agents use `program`. Each keyword argument adds a backend."""

    def configure_project(**backends):
        spec, model = program.spec, program.model
        entry = {
            "type": spec.type,
            "command": spec.command,
            "env": spec.env,
            "allowOwnTools": spec.allow_own_tools,
        }
        model_settings = {"model": model.model, "reasoningEffort": model.reasoning_effort}
        for name, role_config in AGENTS.items():
            child = {"instructions": PERSONA, "model": model_settings, **role_config}
            agent = {"id": name, "description": "Works.", "allowedChildren": CHILDREN.get(name, [])}
            cli_runner.write_file(f"agents/{name}.json", agent | {"child": child})
        entries = {name: entry | overrides for name, overrides in {"real": {}, **backends}.items()}
        defaults = {"assignee": "writer", "maxRetriesPerTask": 0, "maxConcurrency": 3}
        cli_runner.write_file(
            "watchbill.yaml", {"backend": "real", "backends": entries, "defaults": defaults}
        )
        cli_runner.env = machine.env

    return configure_project


@pytest.fixture
def model(configure, machine):
    configure()
    return machine.model
