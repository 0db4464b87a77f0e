import os

import pytest

from tests.catalog.projects import (
    build_child_agent_yaml,
    build_lead_agent_yaml,
    capture_diagnostics,
    create_project,
    get_lines_and_codes,
    get_locations_and_codes,
    write_files,
)
from watchbill.catalog.generation import Budget, Model
from watchbill.parsing import limits


def load_agent(root, text, name="a", **files):
    return create_project(root, {"agents/a.yaml": text, **files}).generation.agents[name]


def test_a_minimal_agent_has_read_only_tools(tmp_path):
    agent = load_agent(tmp_path, "id: a\ndescription: Works.\nchild:\n  instructions: Work.\n")
    assert (agent.display_name, agent.built_in, agent.main) == ("a", False, None)
    assert (agent.child.persona, agent.child.guidance, agent.child.tools) == (
        "Work.\n",
        "Works.",
        ("read", "search"),
    )


def test_an_override_changes_only_its_explicit_keys(tmp_path):
    base = create_project(tmp_path).generation.agents["planner"]
    text = """
        id: planner
        allowed_children: explorer
        child: {tools: [read, exec], writeScope: false, instructions: Plan., model: {model: m}}
        main: {budget: {drainGraceMs: 1500}}
    """
    merged = load_agent(tmp_path, text, "planner")
    assert (merged.description, merged.built_in, merged.allowed_children) == (
        base.description,
        True,
        ("explorer",),
    )
    assert (merged.child.tools, merged.child.write_scope) == (("read", "exec"), None)
    assert (merged.child.persona, merged.child.guidance) == ("Plan.\n", base.child.guidance)
    assert merged.child.model == Model(model="m")
    assert (merged.main.write_scope, merged.main.max_depth) == (base.main.write_scope, 1)
    assert merged.main.budget == Budget(drain_grace=1.5)


@pytest.mark.parametrize(
    ("text", "line", "code"),
    [
        ("", 1, "MISSING_KEY"),
        ("id: a\nchild: {instructions: x}", 1, "MISSING_KEY"),
        ("id: a\ndescription: x", 1, "NO_FORM"),
        ("id: review\nmain: {maxDepth: 1}", 2, "MISSING_KEY"),
        ("id: planner\nchild:\n  tools: [exec]", 3, "WRITE_SCOPE_WITH_EXEC"),
        ("- id: a", 1, "WRONG_TYPE"),
        (build_child_agent_yaml("a_b"), 1, "BAD_ID"),
        (build_child_agent_yaml("a" * 59), 1, "BAD_ID"),
        (build_child_agent_yaml("a", child="tools: [read, shell]"), 5, "UNKNOWN_CAPABILITY"),
        (build_child_agent_yaml("a", child="extraTools: [LSP, LSP]"), 5, "DUPLICATE_TOOL_NAME"),
        (build_child_agent_yaml("a", child="extraTools: 'LSP,Agent'"), 5, "BAD_TOOL_NAME"),
        *(
            (build_child_agent_yaml("a", child=f"extraTools: ['{tool}']"), 5, "DELEGATION_TOOL")
            for tool in (
                "agent_review",
                "delegate_batch",
                "Task",
                "Agent(Explore)",
                "spawn_agent",
                "subagent",
                "*",
            )
        ),
        *(
            (build_child_agent_yaml("a", child=f"writeScope: '{scope}'"), 5, "WRITE_SCOPE_ESCAPES")
            for scope in ("../x", "a/../..", "/etc", "~/x", "C:\\x", "..\\x", ".", "**")
        ),
        (build_child_agent_yaml("a", child="writeScope: true"), 5, "WRONG_TYPE"),
        (build_child_agent_yaml("a", child="writeScope: docs\n  tools: [exec]"), 5, "WRITE_SCOPE_WITH_EXEC"),
        (
            build_child_agent_yaml("a", child="preferBackground: true\n  continuation: one-shot"),
            5,
            "BACKGROUND_ONE_SHOT",
        ),
        (build_child_agent_yaml("a", child="model: {default: true, model: m}"), 5, "BAD_MODEL"),
        (build_child_agent_yaml("a", child="persona: prompts/review-child.md"), 4, "CONFLICTING_KEYS"),
        (build_child_agent_yaml("a", top_level="allowedChildren: [explorr]"), 6, "UNKNOWN_CHILD"),
        (build_child_agent_yaml("a", top_level="allowedChildren: [lead]"), 6, "NO_CHILD_FORM"),
        (build_child_agent_yaml("a", top_level="backend: clod"), 6, "UNKNOWN_BACKEND"),
        (build_child_agent_yaml("a", top_level="displayName: A\ndisplay_name: B"), 7, "DUPLICATE_KEY"),
        (build_lead_agent_yaml("a", main="model: {default: true}"), 5, "MODEL_ON_MAIN"),
        (build_lead_agent_yaml("a", main="presetId: planner"), 5, "DUPLICATE_PRESET_ID"),
        (build_lead_agent_yaml("a", main="maxDepth: -1"), 5, "OUT_OF_RANGE"),
        (build_lead_agent_yaml("a", main="budget: {maxBatchWidth: 0}"), 5, "OUT_OF_RANGE"),
        (build_lead_agent_yaml("a", main="budget: {maxConcurrentChildren: 257}"), 5, "OUT_OF_RANGE"),
        (build_lead_agent_yaml("a", main="budget: {drainGrace: 30}"), 5, "BAD_DURATION"),
    ],
)
def test_each_error_is_reported_once_with_its_line_and_code(tmp_path, text, line, code):
    assert get_lines_and_codes(capture_diagnostics(load_agent, tmp_path, text)) == [(line, code)]


def test_errors_of_all_files_are_reported_together(tmp_path):
    files = {
        "agents/a.yaml": build_child_agent_yaml(
            "a", child="tools: [serach]", top_level="allowedChildren: [lead]\ndisplayNam: A"
        ),
        "agents/b.yaml": "id: [",
        "agents/c.yml": build_child_agent_yaml("a"),
        "watchbill.yaml": "sandbox: maybe",
    }
    diagnostics = capture_diagnostics(create_project, tmp_path, files)
    assert get_locations_and_codes(diagnostics) == [
        ("a.yaml", 5, "UNKNOWN_CAPABILITY"),
        ("a.yaml", 6, "NO_CHILD_FORM"),
        ("a.yaml", 7, "UNKNOWN_KEY"),
        ("b.yaml", 1, "SYNTAX"),
        ("c.yml", 1, "DUPLICATE_ID"),
        ("watchbill.yaml", 1, "WRONG_TYPE"),
    ]
    assert "did you mean 'search'?" in diagnostics[0].message
    assert "did you mean 'displayName'?" in diagnostics[2].message


def test_a_cycle_is_shown_as_a_path_in_the_projects_own_file(tmp_path):
    [diagnostic] = capture_diagnostics(load_agent, tmp_path, "id: research\nallowedChildren: [review]")
    assert get_locations_and_codes([diagnostic]) == [("a.yaml", 2, "CYCLE")]
    assert "research -> review -> research" in diagnostic.message


def test_an_unknown_provider_only_warns(tmp_path):
    project = create_project(
        tmp_path, {"agents/a.yaml": build_child_agent_yaml("a", child="model: {provider: acme, model: m}")}
    )
    assert get_lines_and_codes(project.warnings) == [(5, "UNKNOWN_PROVIDER")]


class TestHandWrittenFiles:
    def test_bom_crlf_non_ascii_text_and_extra_whitespace_are_normalized(self, tmp_path):
        text = (
            "\ufeffid:  no  \r\ndisplayName: no\r\ndescription: '审查: 风险、正确性'\r\nbackend:\r\n"
            "child:\r\n  persona: prompts\\审查.md\r\n  tools: [ read , ' edit ' ]\r\n  extraTools:\r\n"
        )
        agent = load_agent(
            tmp_path, text.encode(), "no", **{"prompts/审查.md": "\ufeff你好\r\n再见\r\n\r\n".encode()}
        )
        assert (agent.display_name, agent.description, agent.backend) == ("no", "审查: 风险、正确性", None)
        assert (agent.child.persona, agent.child.tools) == ("你好\n再见\n", ("read", "edit"))

    @pytest.mark.parametrize(
        ("rest", "line"),
        [
            ("description: Use when: testing\nchild: {tools: [read]}", 2),
            ("name: no\nchild: {tools: [read]}", 2),
            ("child:\n  tool: [read]", 3),
            ("child:\n  tools:", 3),
            ("child:\n  tools: null", 3),
            ("child:\n  tools: read, search", 3),
            ("child:\n  tools:[read]", 2),
            ("child:\ntools: [read]", 3),
            ("child:\n\xa0\xa0tools: [read]", 3),
            ("child:\n  tools: [read]\n  tools: [exec]", 4),
            ("allowedChildren:", 2),
        ],
    )
    def test_a_misspelled_restriction_is_rejected_and_grants_no_extra_tools(self, tmp_path, rest, line):
        text = f"id: implement\n{rest}\n".replace("\n", "\r\n")
        assert [
            diagnostic.line for diagnostic in capture_diagnostics(load_agent, tmp_path, text.encode())
        ] == [line]

    def test_a_complete_team_in_the_dsh_agents_format_replaces_the_built_in_team(self, tmp_path):
        files = {
            "agents/chief.yaml": """
                # Chief — main only (§1).

                id: chief
                description: 总协调、分派任务。
                allowedChildren: [planner]

                main:
                  presetId: chief
                  persona: prompts/chief-main.md
                  tools: [read, skill, todo, jobs, ask-user, goal, present, agent-control]
            """,
            "agents/planner.yaml": """
                id: planner
                description: 做计划。
                allowedChildren: []
                child:
                  model:
                    default: true
                  persona: prompts/planner-child.md
                  tools: [read, write]
                  writeScope: .team/plans
                  # §2: always kept.
                  preferBackground: true
            """,
            "prompts/chief-main.md": "协调。",
            "prompts/planner-child.md": "计划。",
        }
        project = create_project(tmp_path, files)
        planner = project.generation.agents["planner"]
        assert (planner.child.persona, planner.child.write_scope) == ("计划。\n", ".team/plans")
        assert (planner.allowed_children, planner.built_in, project.warnings) == ((), False, ())


class TestPersonas:
    AGENT_TEMPLATE = "id: a\ndescription: x\nchild:\n  persona: {}\n"

    def test_a_project_file_overrides_the_built_in_persona(self, tmp_path):
        agents = create_project(tmp_path, {"prompts/review-child.md": "Ours."}).generation.agents
        assert agents["review"].child.persona == "Ours.\n"

    @pytest.mark.parametrize(
        ("content", "code"),
        [
            (b"caf\xe9", "BAD_ENCODING"),
            (b"x" * (limits.MAX_PERSONA_BYTES + 1), "TOO_LARGE"),
            (b" \n", "PERSONA_EMPTY"),
        ],
        ids=["latin-1", "large", "empty"],
    )
    def test_an_invalid_file_is_rejected(self, tmp_path, content, code):
        [diagnostic] = capture_diagnostics(
            load_agent, tmp_path, self.AGENT_TEMPLATE.format("p.md"), **{"p.md": content}
        )
        assert diagnostic.code == code

    @pytest.mark.parametrize("reference", ["../outside.md", "link.md", "linked/outside.md", "{}/outside.md"])
    def test_a_path_or_symlink_outside_the_project_is_rejected(self, tmp_path, reference):
        root = write_files(tmp_path, {"outside.md": "Private.", "project/watchbill.yaml": ""}) / "project"
        os.symlink(tmp_path / "outside.md", root / "link.md")
        os.symlink(tmp_path, root / "linked")
        assert get_lines_and_codes(
            capture_diagnostics(load_agent, root, self.AGENT_TEMPLATE.format(reference.format(tmp_path)))
        ) == [(4, "PERSONA_OUTSIDE")]

    def test_a_missing_file_suggests_the_closest_match(self, tmp_path):
        [diagnostic] = capture_diagnostics(
            load_agent, tmp_path, self.AGENT_TEMPLATE.format("prompts/testr.md"), **{"prompts/tester.md": "x"}
        )
        assert (diagnostic.code, "'prompts/tester.md'?" in diagnostic.message) == ("PERSONA_MISSING", True)

    def test_the_total_persona_size_is_limited(self, tmp_path):
        files = {
            f"agents/a{n}.yaml": f"id: a{n}\ndescription: x\nchild: {{persona: p.md}}" for n in range(257)
        }
        [diagnostic] = capture_diagnostics(
            create_project, tmp_path, {**files, "p.md": b"x" * limits.MAX_PERSONA_BYTES}
        )
        assert diagnostic.code == "PERSONAS_TOO_LARGE"


def test_the_number_and_size_of_agent_files_are_limited(tmp_path):
    assert get_lines_and_codes(
        capture_diagnostics(load_agent, tmp_path, b"#" * (limits.MAX_AGENT_BYTES + 1))
    ) == [(1, "TOO_LARGE")]
    [diagnostic] = capture_diagnostics(
        create_project, tmp_path, {f"agents/a{n}.yaml": "" for n in range(limits.MAX_AGENT_COUNT)}
    )
    assert diagnostic.code == "TOO_MANY_AGENTS"
