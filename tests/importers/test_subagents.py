import pytest

from tests.catalog.projects import capture_diagnostics, get_lines_and_codes, get_locations_and_codes
from watchbill.importers.front_matter import FrontMatterField

DEFAULT_CAPABILITIES = ("read", "search", "web", "exec", "write", "edit", "skill", "todo", "jobs")


def build_subagent_markdown(lines="", name="scout"):
    return f"---\nname: {name}\ndescription: Looks around.\n{lines}\n---\n\nYou scout.\n"


@pytest.fixture
def child(imports):
    return lambda lines: imports({"scout.md": build_subagent_markdown(lines)}).agents["scout"].child


def test_a_non_yaml_description_is_preserved_and_does_not_hide_tools(imports):
    padding = "Be thorough. " * 400
    text = (
        f"---\nname: scout\ndescription: Use when: bug #7 recurs. {padding}Examples:\\n\\n<example>\n"
        'Context: a crash\nuser: "Help"\nassistant: "Yes"\nuser: "Thanks"\n</example>\n'
        "color: red\ntools: Read, Grep\n---\nYou scout.\n\n---\ntools: Bash\n"
    )
    result = imports({"scout.md": text})
    agent = result.agents["scout"]
    assert agent.description == "Use when: bug #7 recurs."
    assert agent.child.guidance.endswith(
        f'{padding}Examples:\n\n<example>\nContext: a crash\nuser: "Help"\nassistant: "Yes"\n'
        'user: "Thanks"\n</example>'
    )
    assert agent.child.tools == ("read", "search")
    assert agent.child.persona == "You scout.\n\n---\ntools: Bash\n"
    assert "scout.md:9: DROPPED: unsupported keys: color" in result.notes


@pytest.mark.parametrize(
    "lines",
    [
        "tools: Read, Grep, Glob",
        "tools: [Read, Grep]",
        "tools:\n  - Read\n  - Grep",
        "tools:\n- Read\n# - Bash\n- Grep",
        "tools: Read,\n  Grep  # not, Bash",
        'tools: "Read", "Grep"',
        "tools: [Read, Grep",
        "tools: read grep",
        "tools:Read,Grep,",
        "Tools: Read, Grep",
        "allowed-tools: Read, Grep",
        "tools: Read, Grep, Write(docs/**), Bsh",
        "tools: Read, Grep, Bash(git add, Write",
        "tools: Read, Grep, but never Write, Edit",
        "tools: Read, Grep\n  disallowedTools: Write, Edit",
    ],
)
def test_all_tool_list_syntaxes_are_equivalent(child, lines):
    role_config = child(lines)
    assert (role_config.tools, role_config.extra_tools) == (("read", "search"), ())


@pytest.mark.parametrize(
    ("lines", "tools"),
    [
        ("", DEFAULT_CAPABILITIES),
        ("tools: *", DEFAULT_CAPABILITIES),
        ("tools:", ()),
        ("tools: []", ()),
        ("tools: whatever it needs", ()),
        ("disallowedTools: Write, Edit, Bash(rm *), Web*", ("read", "search", "skill", "todo", "jobs")),
        ("tools: Read, Write\npermissionMode: plan", ("read",)),
    ],
)
def test_only_an_absent_list_or_a_wildcard_grants_every_tool(child, lines, tools):
    assert child(lines).tools == tools


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("  tools: Read", (3, "SYNTAX")),
        ("tools = Read", (3, "SYNTAX")),
        ("tool: Read", (4, "SYNTAX")),
        ("tools: Read\ntools: Bash", (5, "DUPLICATE_KEY")),
        ("tools:\n  bash: false", (4, "WRONG_TYPE")),
        ("disallowedTools: Bash(rm", (4, "BAD_TOOL_NAME")),
        ("tools: Read\nmodel: [a, b]", (5, "WRONG_TYPE")),
    ],
)
def test_an_ambiguous_restriction_is_rejected(child, lines, expected):
    assert get_lines_and_codes(capture_diagnostics(child, lines)) == [expected]


def test_an_indented_tools_key_before_all_other_keys_is_rejected(imports):
    assert get_lines_and_codes(
        capture_diagnostics(imports, {"a.md": "---\n tools: Read\nname: a\n---\nWork."})
    ) == [(2, "SYNTAX")]


def test_rules_and_mcp_tools_keep_their_scope_and_delegation_tools_are_dropped(imports):
    lines = "tools: Bash(git log, diff), mcp__docs__find, mcp__db__drop, Task\ndisallowedTools: mcp__db"
    result = imports({"scout.md": build_subagent_markdown(lines)})
    role_config = result.agents["scout"].child
    assert (role_config.tools, role_config.extra_tools) == ((), ("Bash(git log, diff)", "mcp__docs__find"))
    assert "allowedChildren replaces: Task" in result.notes


@pytest.mark.parametrize(
    ("model_name", "model"), [("saga-9[1m]", ("claude", "saga-9[1m]")), ("inherit", (None, None))]
)
def test_any_model_name_is_preserved(child, model_name, model):
    imported_model = child(f"model: {model_name}").model
    assert (imported_model.provider, imported_model.model) == model


def test_each_agent_in_a_directory_gets_a_unique_id(imports):
    files = {
        "team/README.md": "# Our team\n",
        "team/a.md": build_subagent_markdown(name="Code Scout"),
        "team/deep/b.md": build_subagent_markdown(name="code_scout"),
        "team/tasks.md": build_subagent_markdown(name="review"),
        "team/3d.md": "---\n\ndescription: Draws.\n--------\n",
    }
    result = imports(files, "team")
    imported_ids = {name for name, agent in result.agents.items() if not agent.built_in}
    assert imported_ids == {"code-scout", "code-scout-2", "imported-review", "imported-3d"}
    assert "README.md: DROPPED" in result.notes


def test_all_invalid_files_in_a_directory_are_reported_together(imports):
    files = {
        "team/open.md": "---\nname: open\ntools: Read\nYou work.\n",
        "team/long.md": build_subagent_markdown(name="long") + "word " * 14_000,
        "team/wide.md": build_subagent_markdown().encode("utf-16"),
    }
    assert get_locations_and_codes(capture_diagnostics(imports, files, "team")) == [
        ("long.md", None, "TOO_LARGE"),
        ("open.md", 1, "NO_FRONT_MATTER"),
        ("wide.md", 1, "BAD_ENCODING"),
    ]


def test_bom_and_crlf_produce_the_same_agent(imports):
    text = build_subagent_markdown("tools: Read\nmodel: opus")
    expected = imports({"scout.md": text}).agents["scout"]
    windows_bytes = text.replace("\n", "\r\n").encode("utf-8-sig")
    assert imports({"scout.md": windows_bytes}, force=True).agents["scout"] == expected


def test_a_description_is_not_truncated_at_a_hash():
    assert (
        FrontMatterField("description", 2, " Watches channel #dev only.").value
        == "Watches channel #dev only."
    )


@pytest.mark.parametrize(
    ("content", "code"),
    [
        ("---\nname: [agent-name]\ndescription: [what it does]\n---\nDescribe it.\n", "WRONG_TYPE"),
        ("---\nname: {{ name }}\ndescription: {{ description }}\n---\nDescribe it.\n", "UNFILLED_TEMPLATE"),
        ('---\nname: "{{ name }}"\n---\nDescribe it.\n', "UNFILLED_TEMPLATE"),
        (build_subagent_markdown('model: "a\\0b"'), "BAD_CHARACTER"),
        ("---\nname: <agent-name>\ndescription: <what it does>\n---\nDescribe it.\n", "UNFILLED_TEMPLATE"),
        (build_subagent_markdown("tool: Read"), "SYNTAX"),
        (build_subagent_markdown("tools: Read\ntools: Bash"), "DUPLICATE_KEY"),
        (build_subagent_markdown("disallowedTools: Bash(rm"), "BAD_TOOL_NAME"),
        (build_subagent_markdown("disallowedTools:\n  Bash: true"), "WRONG_TYPE"),
        (build_subagent_markdown("permissionMode: [plan]"), "WRONG_TYPE"),
        ("---\nname: scout\ntools: Read\nYou scout.\n", "NO_FRONT_MATTER"),
        (build_subagent_markdown().encode("utf-16"), "BAD_ENCODING"),
        (build_subagent_markdown() + "word " * 14_000, "TOO_LARGE"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isupper() else "",
)
def test_an_invalid_file_is_named_and_skipped_and_the_others_are_imported(imports, content, code):
    result = imports({"team/a.md": content, "team/b.md": build_subagent_markdown("tools: Read")}, "team")
    tools = {name: agent.child.tools for name, agent in result.agents.items() if not agent.built_in}
    assert tools == {"scout": ("read",)}
    (note,) = result.notes.splitlines()
    assert "a.md" in note
    assert f"DROPPED: this file, for {code}" in note
