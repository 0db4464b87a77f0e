import pytest

from tests.catalog.projects import (
    build_child_agent_yaml,
    build_lead_agent_yaml,
    create_project,
    get_lines_and_codes,
    get_locations_and_codes,
)
from watchbill.catalog.delegation_depth import find_unreachable_agents
from watchbill.catalog.lint import STANDARD_SECTIONS, lint_personas
from watchbill.catalog.team_rendering import TeamRenderer

DELEGATION_CHAIN_FILES = {
    "watchbill.yaml": "includeDefaults: false",
    "agents/top.yaml": build_lead_agent_yaml("top", top_level="allowedChildren: [a]"),
    "agents/a.yaml": build_child_agent_yaml("a", top_level="allowedChildren: [b]"),
    "agents/b.yaml": build_child_agent_yaml("b", top_level="allowedChildren: [end]"),
    "agents/end.yaml": build_child_agent_yaml("end"),
}
PERSONA = "".join(f"# {title}\nText.\n" for title in STANDARD_SECTIONS)


def test_the_built_in_team_matches_its_documentation(tmp_path):
    project = create_project(tmp_path)
    agents = project.generation.agents
    readers = {"research", "explorer"}
    assert {name: set(agent.allowed_children) for name, agent in agents.items()} == {
        "lead": readers | {"planner", "executor", "implement", "review"},
        "supervisor": readers | {"planner", "executor", "implement", "review"},
        "planner": readers | {"review"},
        "executor": readers | {"implement", "review"},
        "implement": readers,
        "review": readers,
        "research": set(),
        "explorer": set(),
    }
    children = {name: agent.child for name, agent in agents.items() if agent.child}
    assert {name: agent.main.max_depth for name, agent in agents.items() if agent.main} == {
        "lead": 2,
        "planner": 1,
        "supervisor": 2,
    }
    assert {
        name for name, role_config in children.items() if role_config.continuation == "one-shot"
    } == readers
    assert {name for name, role_config in children.items() if not role_config.can_write} == readers | {
        "review"
    }
    assert {name for name, role_config in children.items() if "exec" in role_config.tools} == {
        "executor",
        "implement",
        "review",
    }
    assert {name for name, role_config in children.items() if role_config.write_scope} == {"planner"}
    assert lint_personas(project) == project.warnings == ()


def test_a_path_beyond_max_depth_is_valid_and_rendered_truncated(tmp_path):
    renderer = TeamRenderer(create_project(tmp_path, DELEGATION_CHAIN_FILES))
    tree, unreachable_block, _disabled = renderer.to_text().split("\n\n")
    assert tree == "top (leads, maxDepth 2)\n└── a\n    └── b (cut by the cap: end)"
    assert unreachable_block == "Reached by no lead:\n  end"
    assert 'agent_b -. "cut at the cap of top" .-> agent_end' in renderer.to_mermaid()
    assert renderer.to_dict()["leads"] == [
        {"id": "top", "maxDepth": 2, "depths": {"top": 0, "a": 1, "b": 2}, "cut": [("b", "end")]}
    ]


def test_an_agent_beyond_every_max_depth_produces_a_warning(tmp_path):
    assert get_locations_and_codes(
        find_unreachable_agents(create_project(tmp_path, DELEGATION_CHAIN_FILES))
    ) == [("end.yaml", 1, "UNREACHABLE")]
    assert (
        find_unreachable_agents(
            create_project(
                tmp_path,
                {"agents/near.yaml": build_lead_agent_yaml("near", top_level="allowedChildren: [b]")},
            )
        )
        == []
    )


def test_a_team_with_exponentially_many_paths_is_checked_and_rendered(tmp_path):
    def format_allowed_children(level):
        return f"allowedChildren: [l{level}, r{level}]" if level < 60 else ""

    files = {
        f"agents/{s}{n}.yaml": build_child_agent_yaml(f"{s}{n}", top_level=format_allowed_children(n + 1))
        for s in "lr"
        for n in range(60)
    }
    project = create_project(
        tmp_path,
        {
            **files,
            "agents/top.yaml": build_lead_agent_yaml(
                "top", top_level=format_allowed_children(0), main="maxDepth: 64"
            ),
        },
    )
    assert find_unreachable_agents(project) == []
    assert TeamRenderer(project).to_text().count("\n") < 300


@pytest.mark.parametrize(
    ("persona", "expected"),
    [
        (PERSONA.replace("# ", "## "), []),
        (PERSONA + "```\n# Role\n```\nTake note, report, edit; see agent_review.py.\n", []),
        (PERSONA.replace("# Role\n", "# Role\n## Detail\n"), []),
        (PERSONA.replace("# Role\nText.\n", ""), [(1, "SECTION_MISSING")]),
        (PERSONA + "# Role\nAgain.\n", [(17, "SECTION_REPEATED")]),
        (PERSONA.replace("# Role\nText.\n", "") + "# Role\nText.\n", [(15, "SECTION_ORDER")]),
        (PERSONA.replace("# Role\n", "# Role\n# Other\n"), [(1, "SECTION_EMPTY")]),
        *(
            (PERSONA + mention, [(17, "TOOL_NOT_GRANTED")])
            for mention in (
                "Use `exec`.",
                "Call agent_review.",
                "用send_message联系",
                "`ask_user(q)`",
                "`agent_nobody`",
            )
        ),
    ],
)
def test_lint_reports_defects_in_a_persona_that_compiles(tmp_path, persona, expected):
    files = {"agents/a.yaml": "id: a\ndescription: x\nchild: {persona: p.md}", "p.md": persona}
    assert get_lines_and_codes(lint_personas(create_project(tmp_path, files))) == expected
