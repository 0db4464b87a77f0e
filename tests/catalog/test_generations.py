import json

import pytest
from pydantic import TypeAdapter

from tests.catalog.projects import (
    build_child_agent_yaml,
    build_lead_agent_yaml,
    capture_diagnostics,
    create_project,
    get_locations_and_codes,
)
from watchbill.catalog.abi import Abi, advance_abi
from watchbill.catalog.diff import diff_generations
from watchbill.catalog.project import get_abi_diagnostics

DUAL_ROLE_AGENT = build_child_agent_yaml("a", top_level="main: {instructions: Lead., presetId: chief}")


def publish_generation(root, previous_abi, files, allow_breaking=False):
    for path in root.glob("agents/*"):
        path.unlink()
    project = create_project(root, files)
    abi = advance_abi(previous_abi, project.generation, project.live_settings, allow_breaking=allow_breaking)
    adapter = TypeAdapter(Abi)
    return adapter.validate_json(adapter.dump_json(abi))


@pytest.fixture
def published(tmp_path):
    return publish_generation(tmp_path, Abi(), {"agents/a.yaml": DUAL_ROLE_AGENT})


def test_the_hash_ignores_paths_spelling_and_live_settings(tmp_path):
    first_project = create_project(
        tmp_path / "one",
        {"agents/a.yaml": build_lead_agent_yaml("a", main="budget: {foregroundDeadline: 30m}")},
    )
    files = {
        "agents/b.json": '{"main": {"persona": "p.md", "max_depth": 2}, "description": "Leads.", "id": "a"}',
        "p.md": b"Lead.\r\n\r\n",
        "watchbill.yaml": "agents: {planner: {enabled: false}}",
    }
    assert create_project(tmp_path / "two", files).generation == first_project.generation


@pytest.mark.parametrize(
    "files", [{"prompts/review-child.md": "New."}, {"agents/a.yaml": "id: review\nbackend: claude"}]
)
def test_the_hash_covers_personas_and_definitions(tmp_path, files):
    assert create_project(tmp_path).generation.hash != create_project(tmp_path, files).generation.hash


@pytest.mark.parametrize(
    ("text", "line", "code"),
    [
        (build_child_agent_yaml("a"), 1, "ABI_FORM_DROPPED"),
        (build_lead_agent_yaml("a", main="presetId: chief"), 1, "ABI_FORM_DROPPED"),
        (DUAL_ROLE_AGENT.replace("chief", "boss"), 6, "ABI_PRESET_ID"),
        (DUAL_ROLE_AGENT.replace("Work.\n  ", "Work.\n  continuation: one-shot"), 5, "ABI_CONTINUATION"),
    ],
)
def test_an_abi_violation_is_rejected_unless_allowed(tmp_path, published, text, line, code):
    files = {"agents/a.yaml": text}
    assert [
        diagnostic.code for diagnostic in capture_diagnostics(publish_generation, tmp_path, published, files)
    ] == [code]
    assert get_locations_and_codes(get_abi_diagnostics(create_project(tmp_path), published)) == [
        ("a.yaml", line, code)
    ]
    allowed_abi = publish_generation(tmp_path, published, files, allow_breaking=True)
    assert publish_generation(tmp_path, allowed_abi, files) == allowed_abi


def test_a_published_tool_name_may_not_change(tmp_path, published):
    adapter = TypeAdapter(Abi)
    previous_abi = adapter.validate_json(adapter.dump_json(published).replace(b"agent_a", b"ask_a"))
    [diagnostic] = capture_diagnostics(
        publish_generation, tmp_path, previous_abi, {"agents/a.yaml": DUAL_ROLE_AGENT}
    )
    assert diagnostic.code == "ABI_TOOL_NAME"


def test_new_roles_and_other_edits_do_not_violate_the_abi(tmp_path):
    first_abi = publish_generation(
        tmp_path, Abi(), {"agents/a.yaml": build_child_agent_yaml("a", child="tools: [exec]")}
    )
    assert (
        publish_generation(tmp_path, first_abi, {"agents/a.yaml": DUAL_ROLE_AGENT}).agents["a"].preset_id
        == "chief"
    )


def test_a_deleted_agent_stays_retired_and_keeps_its_names(tmp_path, published):
    retired_abi = publish_generation(tmp_path, publish_generation(tmp_path, published, {}), {})
    assert retired_abi.retired_tool_names == {"a": "agent_a"}
    [preset_error] = capture_diagnostics(
        publish_generation,
        tmp_path,
        retired_abi,
        {"agents/b.yaml": build_lead_agent_yaml("chief")},
        allow_breaking=True,
    )
    [enable_error] = capture_diagnostics(
        publish_generation, tmp_path, retired_abi, {"watchbill.yaml": "agents: {a: {enabled: true}}"}
    )
    assert (preset_error.code, enable_error.code) == ("PRESET_RETIRED", "AGENT_RETIRED")


def test_restoring_a_retired_agent_applies_the_same_abi_checks(tmp_path, published):
    retired_abi = publish_generation(tmp_path, published, {})
    assert (
        capture_diagnostics(
            publish_generation, tmp_path, retired_abi, {"agents/a.yaml": build_child_agent_yaml("a")}
        )[0].code
        == "ABI_FORM_DROPPED"
    )
    assert publish_generation(tmp_path, retired_abi, {"agents/a.yaml": DUAL_ROLE_AGENT}) == published


def test_a_diff_names_agents_keys_and_persona_lines(tmp_path):
    before = create_project(
        tmp_path / "1",
        {"agents/a.yaml": build_child_agent_yaml("a"), "agents/b.yaml": build_child_agent_yaml("b")},
    ).generation
    edited = DUAL_ROLE_AGENT.replace("Work.\n  ", "Work hard.\n  tools: [read]")
    after = create_project(
        tmp_path / "2", {"agents/a.yaml": edited, "agents/c.yaml": build_child_agent_yaml("c")}
    ).generation
    assert diff_generations(before, after).to_text().split("\n") == [
        "+ c",
        "- b",
        "~ a.child.persona:",
        "    @@ -1,2 +1,2 @@",
        "    -Work.",
        "    +Work hard.",
        "     ",
        '~ a.child.tools: ["read", "search"] -> ["read"]',
        "~ a.main: added",
    ]
    changed = json.loads(json.dumps(diff_generations(before, after).to_dict()))["changed"]
    assert changed[1] == {"agent": "a", "key": "child.tools", "before": ["read", "search"], "after": ["read"]}
    assert diff_generations(after, after).to_text() == "No differences."
