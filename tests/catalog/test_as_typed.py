"""Settings and personas keep their meaning regardless of file name case, encoding and edits."""

import json

import pytest

from tests.catalog.projects import capture_diagnostics, create_project, write_files
from watchbill.catalog.project import load_project
from watchbill.catalog.settings_editor import set_key


@pytest.mark.parametrize("name", ["Watchbill.yaml", "watchbill.JSON"])
def test_the_settings_file_name_is_case_insensitive(tmp_path, monkeypatch, name):
    monkeypatch.chdir(write_files(tmp_path, {name: '{"defaults": {"maxCost": 3}}'}))
    set_key(tmp_path, "defaults.maxTokens", "9")
    defaults = load_project().settings.defaults
    assert (defaults.max_cost, defaults.max_tokens) == (3, 9)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_editing_json_settings_rounds_no_value(tmp_path):
    write_files(tmp_path, {"watchbill.json": '{"backends": {"claude": {"env": {"OLD": 1.10}}}}'})
    set_key(tmp_path, "backends.claude.env.NEW", "3.10")
    set_key(tmp_path, "backends.claude.env.MODE", "007")
    set_key(tmp_path, "defaults", "{maxCost: 2.5, maxTokens: 9, maxSteps: null}")
    env = load_project(tmp_path).settings.backends["claude"].env
    assert env == {"OLD": "1.10", "NEW": "3.10", "MODE": "007"}
    written = json.loads((tmp_path / "watchbill.json").read_text())
    assert written["defaults"] == {"maxCost": 2.5, "maxTokens": 9, "maxSteps": None}


def test_an_empty_override_of_a_built_in_persona_is_reported_by_path(tmp_path):
    (diagnostic,) = capture_diagnostics(create_project, tmp_path, {"prompts/review-child.md": ""})
    assert "prompts/review-child.md has no text" in diagnostic.message
