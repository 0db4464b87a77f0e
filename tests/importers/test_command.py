import os
import pty
from pathlib import Path

import pytest

from tests.catalog.projects import build_child_agent_yaml, capture_diagnostics, get_locations_and_codes
from watchbill.errors import RequestError, UnavailableError

SCOUT_FILES = {"scout.md": "---\nname: scout\ndescription: Looks.\n---\nYou scout.\n"}


@pytest.fixture
def crew(cli_runner):
    cli_runner.write_file("crew/agents.yaml", "writer: {role: Writer}\ncritic: {role: Critic}\n")
    cli_runner.write_file(
        "crew/tasks.yaml", "draft:\n  description: Write on {topic}.\n  async_execution: true\n"
    )
    return ("import", "crew", "--out", "new/project")


def test_an_import_creates_a_valid_project(cli_runner, crew):
    report = cli_runner.run_json(*crew, "--assign", "draft=critic")
    assert (report["agents"], report["tasks"], report["inputs"]) == (["writer", "critic"], 1, ["topic"])
    assert "new/project/watchbill.yaml" in report["written"]
    assert cli_runner.run_json("validate", report["graph"])["ok"]


def test_a_non_interactive_import_with_unassigned_tasks_exits_2_and_writes_nothing(cli_runner, crew):
    assert "draft; pass --assign TASK=AGENT" in cli_runner.run_command(*crew, status=2).stderr
    assert not (cli_runner.directory / "new").exists()


def test_an_interactive_import_prompts_until_the_answer_is_an_agent(cli_runner, crew):
    master_fd, slave_fd = pty.openpty()
    process = cli_runner.start_command(*crew, stdin=slave_fd, stdout=slave_fd)
    os.write(master_fd, b"nobody\n2\n")
    output = b""
    while b"Imported from CrewAI" not in output:
        output += os.read(master_fd, 4096)
    assert process.wait() == 0
    os.close(master_fd)
    os.close(slave_fd)
    assert b"DROPPED: unsupported keys of tasks: async_execution" in output
    assert "    assignee: critic" in cli_runner.read_lines("new/project/graphs/crew.yaml")


def test_overwriting_requires_force_and_excludes_the_settings_file(imports):
    files = {**SCOUT_FILES, "out/prompts/scout-child.md": "Mine"}
    assert get_locations_and_codes(capture_diagnostics(imports, files)) == [
        ("scout-child.md", None, "EXISTS")
    ]
    assert not Path("out/agents").exists()
    assert imports(files, force=True).agents["scout"].child.persona == "You scout.\n"
    assert Path("out/watchbill.yaml").read_text() == "backend: claude\n"


def test_an_import_that_invalidates_the_project_is_rolled_back(imports):
    files = {
        **SCOUT_FILES,
        "out/agents/mine.yaml": build_child_agent_yaml("scout"),
        "out/prompts/scout-child.md": "Mine",
    }
    assert [diagnostic.code for diagnostic in capture_diagnostics(imports, files, force=True)] == [
        "DUPLICATE_ID"
    ]
    assert os.listdir("out/agents") == ["mine.yaml"]
    assert Path("out/prompts/scout-child.md").read_text() == "Mine"


def test_an_import_that_cannot_be_written_is_rolled_back(imports):
    with pytest.raises(UnavailableError, match="UNWRITABLE"):
        imports({**SCOUT_FILES, "out/prompts": "Not a directory"})
    assert sorted(os.listdir("out")) == ["prompts", "watchbill.yaml"]


def test_a_repository_is_searched_and_multiple_sources_are_an_error(imports):
    files = {"repo/.taskmaster/tasks/tasks.json": '{"tasks": [{"id": 1}]}'}
    assert list(imports(files, "repo").tasks) == ["1"]
    (diagnostic,) = capture_diagnostics(imports, {"repo/specs/001/tasks.md": "- [ ] T001 Go"}, "repo")
    assert diagnostic.message.endswith("one of repo/.taskmaster/tasks/tasks.json, repo/specs/001/tasks.md")


@pytest.mark.parametrize(
    ("path", "code"), [("gone", "UNREADABLE"), ("a/b.txt", "UNKNOWN_FORMAT"), ("a", "UNKNOWN_FORMAT")]
)
def test_a_missing_or_unrecognized_source_is_rejected(imports, path, code):
    assert [diagnostic.code for diagnostic in capture_diagnostics(imports, {"a/b.txt": "Text"}, path)] == [
        code
    ]


def test_an_option_of_another_format_is_rejected(imports):
    with pytest.raises(RequestError, match="--tag does not apply"):
        imports(SCOUT_FILES, tag="master")


def test_a_skipped_template_is_named_in_both_reports(cli_runner):
    cli_runner.write_file("team/scout.md", SCOUT_FILES["scout.md"])
    cli_runner.write_file("team/template.md", "---\nname: [name]\n---\nDescribe it.\n")
    report = cli_runner.run_json("import", "team", "--out", "first")
    assert (report["agents"], report["skipped"]) == (["scout"], ["team/template.md"])
    assert "errors: team/template.md" in cli_runner.run_command("import", "team", "--out", "second").stdout
