import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from tests.catalog.projects import build_child_agent_yaml, write_files
from watchbill.cli.main import app


@pytest.fixture
def watchbill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("WATCHBILL_HOME", str(tmp_path / "home"))
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_init_creates_a_project_that_validates_and_passes_lint(watchbill):
    watchbill("init")
    report = json.loads(watchbill("validate", "graph.yaml", "--json").stdout)
    assert (report["ok"], [warning["code"] for warning in report["warnings"]]) == (True, ["NO_BACKEND"])
    assert watchbill("lint").exit_code == 0


def test_init_overwrites_nothing(watchbill, tmp_path):
    write_files(tmp_path, {"graph.yaml": "mine", "watchbill.yml": ""})
    assert json.loads(watchbill("init", "--json").stdout)["kept"] == ["graph.yaml", "watchbill.yml"]
    assert json.loads(watchbill("init", "--json").stdout)["created"] == []
    assert (tmp_path / "graph.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", ["watchbill.yaml", "agents/writer.yaml", "graph.yaml"])
def test_each_sample_references_a_schema_that_accepts_it_and_rejects_an_unknown_key(watchbill, name):
    watchbill("init")
    path = Path(name)
    schema = json.loads((path.parent / path.read_text().split("\n")[0].split("$schema=")[1]).read_text())
    data = YAML(typ="safe").load(path)
    jsonschema.validate(data, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**data, "misspelt": 1}, schema)


def test_the_graph_schema_accepts_every_key_alias(watchbill):
    assert len(json.loads(watchbill("schema", "--out", "out", "--json").stdout)["written"]) == 3
    validator = jsonschema.Draft202012Validator(json.loads(Path("out/graph.schema.json").read_text()))
    assert validator.is_valid(
        [{"id": 7, "dependencies": "a", "idleTimeoutMs": 5, "max_runtime": "1h", "reviewer": False}]
    )
    assert not validator.is_valid([{"id": 7, "idleTimeout": 5}])


def test_validate_needs_no_inputs_and_leaves_no_state(watchbill, tmp_path):
    write_files(tmp_path, {"g.yaml": "inputs: {v: null}\ntasks: [{title: 'Do {{ inputs.v }}'}]"})
    result = watchbill("validate", "g.yaml")
    assert (result.exit_code, result.stdout) == (0, "Valid: 8 agents, 1 task.\n")
    assert not (tmp_path / "home").exists()


def test_validate_prints_every_error_and_exits_2(watchbill, tmp_path):
    write_files(tmp_path, {"g.yaml": "- {id: a, run: ls, retrys: 1}\n- {id: a, run: ls}"})
    text_result, json_result = watchbill("validate", "g.yaml"), watchbill("validate", "g.yaml", "--json")
    assert (text_result.exit_code, json_result.exit_code) == (2, 2)
    errors = json.loads(json_result.stdout)["errors"]
    assert [(error["line"], error["code"]) for error in errors] == [(1, "UNKNOWN_KEY"), (2, "DUPLICATE_ID")]
    assert text_result.stderr.splitlines() == [
        "{file}:{line}: {code}: {message}".format(**error) for error in errors
    ]


def test_validate_treats_an_agent_file_as_part_of_its_project(watchbill, tmp_path):
    write_files(tmp_path, {"other/agents/a.yaml": build_child_agent_yaml("a")})
    assert "other/agents: NO_PROJECT" in watchbill("validate", "other/agents/a.yaml").stderr
    assert watchbill("validate", "other/agents/a.yaml", "--project", "other").exit_code == 0
    write_files(tmp_path, {"other/watchbill.yaml": ""})
    result = watchbill("validate", "other/agents/a.yaml")
    assert (result.stdout, "UNREACHABLE" in result.stderr) == ("Valid: 9 agents.\n", True)


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        (
            "agents/a.yaml",
            build_child_agent_yaml("a", child="model: {provider: claude, reasoningEffort: EFFORT}"),
            5,
        ),
        ("watchbill.yaml", "backend: codex\nagents: {review: {model: {reasoningEffort: EFFORT}}}", 2),
        ("watchbill.yaml", "agents: {review: {model: {reasoningEffort: EFFORT}}}", 1),
        ("watchbill.yaml", "workerModels: claude/opus\nworkerEfforts: {claude/opus: EFFORT}", 2),
    ],
)
def test_validate_rejects_an_effort_that_the_model_does_not_support(watchbill, tmp_path, name, text, line):
    write_files(tmp_path, {"watchbill.yaml": "", name: text.replace("EFFORT", "high")})
    assert watchbill("validate").exit_code == 0
    write_files(tmp_path, {name: text.replace("EFFORT", "hihg")})
    assert f"{name}:{line}: BAD_MODEL" in watchbill("validate").stderr


def test_validate_rejects_an_unsupported_effort_in_a_nested_task(watchbill, tmp_path):
    (tmp_path / "g.yaml").write_text("- {id: a, graph: part.yaml}")
    (tmp_path / "part.yaml").write_text("- id: b\n  model: {provider: claude, reasoningEffort: immense}")
    assert "part.yaml:2: BAD_MODEL" in watchbill("validate", "g.yaml").stderr


def test_validate_draws_branches_loops_and_nesting_with_escaped_labels(watchbill, tmp_path):
    tasks = [
        {"id": "end", "run": "ls", "output": {"type": "string"}},
        {
            "id": '"]<b>`%%',
            "if": {"task": "end", "equals": "a|b"},
            "until": "test\nclick x #1;",
            "tasks": [{"id": "end", "run": "ls"}],
        },
    ]
    (tmp_path / "g.json").write_text(json.dumps(tasks))
    expected_lines = [
        "flowchart TD",
        '    n1["end"]',
        '    subgraph n2["#34;]#60;b#62;#96;#37;#37;<br>until test click x #35;1#59;<br>maxIterations 5"]',
        '        n3["end"]',
        "    end",
        '    n1 -->|"end = #34;a#124;b#34;"| n2',
    ]
    assert watchbill("validate", "g.json", "--mermaid").stdout.splitlines() == expected_lines
    report = json.loads(watchbill("validate", "g.json", "--mermaid", "--json").stdout)
    assert report["mermaid"].splitlines() == expected_lines
    assert watchbill("validate", "--mermaid").exit_code == 2


def test_validate_suggests_only_assignable_agents_and_rejects_a_directory_as_context(watchbill, tmp_path):
    write_files(tmp_path, {"g.yaml": "- {id: a, assignee: supervisr, reviewer: leed, context: .}"})
    errors = json.loads(watchbill("validate", "g.yaml", "--json").stdout)["errors"]
    assert [error["code"] for error in errors] == [
        "UNKNOWN_ASSIGNEE",
        "UNKNOWN_REVIEWER",
        "CONTEXT_IS_FOLDER",
    ]
    assert not any(lead in error["message"] for error in errors for lead in ("supervisor", "lead"))


@pytest.mark.parametrize("argv", [["validate", "--nope"], ["config", "set", "key"], ["nothing"]])
def test_a_usage_error_is_a_json_document_too(cli_runner, argv):
    assert cli_runner.run_json(*argv, status=2)["errors"][0]["code"] == "USAGE"


def test_lint_fails_on_a_persona_that_validate_accepts(watchbill, tmp_path):
    write_files(tmp_path, {"agents/a.yaml": build_child_agent_yaml("a"), "watchbill.yaml": ""})
    result = watchbill("lint")
    assert (result.exit_code, watchbill("validate").exit_code) == (2, 0)
    assert result.stderr.startswith("agents/a.yaml:4: SECTION_MISSING")


def test_team_renders_text_mermaid_and_json(watchbill):
    assert "review (cut by the cap: research, explorer)" in watchbill("team").stdout
    mermaid = watchbill("team", "--mermaid").stdout
    assert "    agent_lead --> agent_planner\n" in mermaid
    assert json.loads(watchbill("team", "--json").stdout)["mermaid"] + "\n" == mermaid


@pytest.mark.parametrize(
    ("code", "slow_modules"),
    [
        ("import watchbill.cli.project_commands", {"pydantic", "ruamel.yaml", "networkx"}),
        ("import watchbill.catalog.abi, watchbill.catalog.diff", {"pydantic", "ruamel.yaml", "networkx"}),
        ("import watchbill.client.daemon_client", {"sqlalchemy.dialects.postgresql", "alembic", "uvicorn"}),
        ("import watchbill.cli.submission", {"psutil", "watchbill.git", "watchbill.backends.sandbox"}),
        (
            "from watchbill.backends.registry import BACKENDS; BACKENDS['command']",
            {"watchbill.backends.claude", "watchbill.backends.codex"},
        ),
        (
            "import watchbill.graphs.planner; from watchbill.catalog.project import *; load_project()",
            {"networkx"},
        ),
    ],
)
def test_slow_libraries_are_imported_only_when_needed(tmp_path, code, slow_modules):
    script = f"{code}; import sys; print(*sys.modules)"
    assert slow_modules.isdisjoint(
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    )
