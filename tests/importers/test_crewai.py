from tests.catalog.projects import capture_diagnostics, get_lines_and_codes

AGENTS = """
    field_researcher:
      role: >
        {topic} Researcher
      goal: Find facts.
      backstory: You are curious.
      verbose: true
    planner:
      role: Planner
"""


def build_crew_files(tasks, agents=AGENTS):
    return {"news/config/tasks.yaml": tasks, "news/config/agents.yaml": agents}


def build_task_yaml(name, *lines):
    return "\n  ".join((f"{name}:", "description: Work.", *lines)) + "\n"


def test_a_crew_becomes_agents_and_a_graph_with_inputs(imports):
    tasks = """
        dig:
          description: 'Study {place}, as {"k": 1}, not {{item}} or {{ inputs.x }}.'
          expected_output: Ten facts on {Place}
          agent: field_researcher
        outline:
          description: Outline it.
          agent: >
            Planner
          output_file: out/{place}.md
    """
    result = imports(build_crew_files(tasks), "news", inputs={"place": "Oslo", "topic": "Ice"})
    dig, outline = result.tasks.values()
    researcher = result.agents[dig.target].child
    assert researcher.persona == (
        "# Role\n\n{topic} Researcher\n\n# Goal\n\nFind facts.\n\n# Backstory\n\nYou are curious.\n"
    )
    assert dig.description.startswith('Study Oslo, as {"k": 1}, not {{item}} or {{ inputs.x }}.')
    assert dig.description.endswith("- {topic}: Ice")
    assert dig.criteria == ("Ten facts on Oslo",)
    assert outline.description.endswith("out/Oslo.md")
    assert (researcher.can_write, result.agents[outline.target].child.can_write) == (False, True)
    assert "DROPPED: unsupported keys of agents: verbose" in result.notes


def test_an_agent_named_like_a_built_in_one_inherits_nothing_from_it(imports):
    result = imports(build_crew_files(build_task_yaml("a", "agent: planner")))
    agent = result.agents[result.tasks["a"].target]
    assert (agent.id, agent.main, agent.allowed_children) == ("imported-planner", None, ())
    assert result.agents["planner"].built_in


def test_context_and_file_order_both_create_dependencies(imports):
    tasks = (
        build_task_yaml("a")
        + build_task_yaml("b")
        + build_task_yaml("c")
        + build_task_yaml("d", "context: [a]")
        + build_task_yaml("e", "context: []")
    )
    result = imports(build_crew_files(tasks, "solo: {role: Solo}"))
    assert result.edges == {"a": [], "b": ["a"], "c": ["a", "b"], "d": ["a", "c"], "e": ["d"]}
    assert {planned_task.target for planned_task in result.tasks.values()} == {"solo"}


def test_a_forward_context_reference_overrides_the_file_order(imports):
    result = imports(
        build_crew_files(build_task_yaml("a", "context: [b]") + build_task_yaml("b"), "solo: {role: Solo}")
    )
    assert result.edges == {"b": [], "a": ["b"]}


def test_tasks_without_an_agent_are_named_with_the_option_that_assigns_them(imports):
    (diagnostic,) = capture_diagnostics(
        imports,
        build_crew_files(build_task_yaml("a") + build_task_yaml("b") + build_task_yaml("c")),
        assignments={"b": "planner"},
    )
    assert diagnostic.code == "UNASSIGNED"
    assert "a, c; pass --assign TASK=AGENT" in diagnostic.message


def test_assign_overrides_the_file_and_remaining_tasks_prompt_the_user(imports):
    files = build_crew_files(build_task_yaml("a", "agent: gone") + build_task_yaml("b"))
    result = imports(
        files,
        assignments={"a": "planner"},
        prompt_for_agent=lambda task, agents: agents[0],
        inputs={"topic": "x"},
    )
    assert [planned_task.target for planned_task in result.tasks.values()] == [
        "imported-planner",
        "field-researcher",
    ]


def test_all_unknown_names_are_reported_together(imports):
    files = build_crew_files(
        build_task_yaml("a", "agent: planer") + build_task_yaml("b", "agent: planner", "context: [z]")
    )
    assert get_lines_and_codes(capture_diagnostics(imports, files, assignments={"c": "planner"})) == [
        (None, "UNKNOWN_TASK"),
        (1, "UNKNOWN_ASSIGNEE"),
        (4, "UNKNOWN_DEPENDENCY"),
    ]


def test_a_crew_without_a_tasks_file_is_rejected(imports):
    (diagnostic,) = capture_diagnostics(imports, {"crew/agents.yaml": AGENTS}, "crew")
    assert "there is no tasks.yaml" in diagnostic.message
