import pytest
from jsonschema import Draft202012Validator

from tests.catalog.projects import build_lead_agent_yaml, capture_diagnostics, create_project
from watchbill.graphs.agent_graph import build_submitted_graph_schema, plan_submitted_graph
from watchbill.graphs.plan import Check
from watchbill.graphs.planner import plan_lead

SETTINGS = """
    backend: claude
    checks: {tests: pytest -q}
    notify: ntfy://topic
    agents: {planner: {enabled: false}}
    defaults: {maxRounds: 9}
"""
ALLOWED_AGENTS = ("implement", "review")


@pytest.fixture
def project(tmp_path):
    files = {
        "watchbill.yaml": SETTINGS,
        "agents/aimless.yaml": build_lead_agent_yaml("aimless"),
        "agents/chief.yaml": build_lead_agent_yaml("chief", main="presetId: boss\n  tools: [goal]"),
    }
    return create_project(tmp_path, files)


def build_lead_plan(project, kind="mission", agent=None, request="Ship {{ item }}", checks=()):
    return plan_lead(
        project, kind=kind, agent=agent, request=request, checks=checks, workspace=None, env={}
    ).plan


def submit_graph(project, graph, allowed_agents=ALLOWED_AGENTS):
    return plan_submitted_graph(graph, project.generation, build_lead_plan(project), allowed_agents)


def test_a_mission_is_one_task_for_the_supervisor(project):
    plan = build_lead_plan(project, checks=["tests", "make lint"])
    [task] = plan.tasks
    assert (plan.kind, plan.lead, plan.isolation) == ("mission", "supervisor", "if-possible")
    assert (plan.max_rounds, plan.notify) == (9, ("ntfy://topic",))
    assert (task.id, task.target, task.description) == ("lead", "supervisor", "Ship {{ item }}")
    assert ([check.command for check in task.checks], task.limits) == (
        ["pytest -q", "make lint"],
        plan.agent_limits,
    )
    assert (
        build_lead_plan(project, agent="boss").lead == build_lead_plan(project, agent="chief").lead == "chief"
    )


def test_a_chat_has_no_task_and_accepts_any_agent(project):
    plan = build_lead_plan(project, "chat", request="")
    assert (plan.name, plan.lead, plan.isolation, plan.tasks) == ("chat", "lead", "none", ())
    assert build_lead_plan(project, "chat", "explorer").lead == "explorer"


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"agent": "nobody"}, "UNKNOWN_LEAD"),
        ({"agent": "explorer"}, "NO_MAIN_FORM"),
        ({"agent": "aimless"}, "NO_GOAL_TOOL"),
        ({"agent": "planner"}, "AGENT_DISABLED"),
        ({"request": " "}, "EMPTY_VALUE"),
        ({"checks": [""]}, "EMPTY_VALUE"),
        ({"request": "a\0"}, "BAD_CHARACTER"),
    ],
)
def test_an_invalid_mission_is_rejected(project, options, code):
    assert [diagnostic.code for diagnostic in capture_diagnostics(build_lead_plan, project, **options)] == [
        code
    ]


def test_a_lead_requires_a_backend(tmp_path):
    assert [
        diagnostic.code
        for diagnostic in capture_diagnostics(build_lead_plan, create_project(tmp_path), "chat")
    ] == ["NO_BACKEND"]


def test_a_submitted_graph_gets_the_runs_checks_limits_and_reviewer(project):
    tasks = [
        {"title": "Make", "checks": ["tests"]},
        {"title": "More", "dependencies": ["t1"], "acceptanceCriteria": ["Good"]},
    ]
    first, second = submit_graph(project, {"tasks": tasks})
    assert (first.target, first.reviewer, first.limits) == (
        "implement",
        None,
        build_lead_plan(project).agent_limits,
    )
    assert first.checks == (Check(name="tests", command="pytest -q"),)
    assert (second.dependencies, second.reviewer) == (("t1",), "review")
    assert [(task.target, task.reviewer) for task in submit_graph(project, tasks, ["explorer"])] == [
        ("explorer", None)
    ] * 2
    schema = Draft202012Validator(build_submitted_graph_schema(build_lead_plan(project), ALLOWED_AGENTS))
    assert schema.is_valid({"tasks": tasks})
    assert not schema.is_valid({"tasks": [{"title": "x", "assignee": "executor"}]})


def test_a_submitted_graph_cannot_escalate_privileges(project):
    keys = {
        "run": "ls",
        "when": "ls",
        "context": "/etc",
        "reviewer": False,
        "max_runtime": "9h",
        "assignee": "executor",
    }
    tasks = [{"title": key, key: value} for key, value in keys.items()]
    diagnostics = capture_diagnostics(
        submit_graph,
        project,
        {"setup": "ls", "tasks": [*tasks, {"id": "c", "checks": "ls", "dependencies": "c"}]},
    )
    assert sorted(diagnostic.code for diagnostic in diagnostics) == [
        "CYCLE",
        *["NOT_ALLOWED"] * 7,
        "UNKNOWN_CHECK",
    ]


@pytest.mark.parametrize(
    ("graph", "code"),
    [
        ([], "NO_TASKS"),
        ("words", "WRONG_TYPE"),
        ([{"title": "x"}] * 1001, "TOO_MANY_TASKS"),
        ([{"id": "a"}], "MISSING_KEY"),
    ],
)
def test_a_submitted_graph_is_a_bounded_list_of_assigned_tasks(project, graph, code):
    assert [
        diagnostic.code
        for diagnostic in capture_diagnostics(submit_graph, project, graph, ["review", "explorer"])
    ] == [code]
