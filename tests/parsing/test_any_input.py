"""Property tests, with fixed seeds: any file either loads or is rejected with a location and a
remediation.
"""

import json
from contextlib import contextmanager, suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.catalog.projects import create_project, write_files
from watchbill.catalog import settings_editor
from watchbill.catalog.project import load_project
from watchbill.errors import RequestError
from watchbill.graphs.planner import plan_graph
from watchbill.parsing.diagnostics import InvalidFilesError

pytestmark = pytest.mark.slow

SAMPLES = {
    "agents/a.yaml": """\
id: a
description: Works.
allowedChildren: [explorer]
backend: claude
child:
  persona: prompts/implement-child.md
  tools: [read, edit]
  extraTools: [LSP]
  writeScope: docs
  model: {provider: claude, model: m}
  preferBackground: true
main:
  instructions: Lead.
  maxDepth: 1
  budget: {maxBatchWidth: 2, drainGrace: 5s, batchDeadlineMs: 100}
""",
    "watchbill.yaml": """\
backend: mine  # ours
backends:
  mine: {type: command, command: [sh, w.sh], env: {A: b}, heartbeat: '^x', pause: 1m}
sandbox: off
agents:
  planner: {enabled: false, model: {default: true}}
checks: {tests: make test:all}
defaults: {assignee: implement, maxCost: 2.5, idleTimeout: 1m}
""",
    "graph.yaml": """\
name: g
lead: lead
workspace: .
inputs: {v: '1'}
tasks:
  - &one {id: one, run: ls, retries: 1, maxRuntime: 1h}
  - title: Do {{ inputs.v }}
    assignee: review
    dependencies: [one]
    priority: high
    checks: ['true']
    context: [graph.yaml]
    acceptanceCriteria: [Good]
    reviewer: false
""",
    "graph.json": '{"tasks": [{"id": 1, "call": "f"},\n{"title": "b", "dependencies": [1], "priority": 2}]}',
}
SYNTAX_FRAGMENTS = [
    *"[]{}:,-#&*!|>'\"%@`?~\\/. \t\n\r\0\x85\u2028\ufeff\xa0é中",
    *(
        ": ",
        "\n  ",
        "- ",
        "---\n",
        "<<: ",
        "*one",
        "null",
        "[]",
        "{}",
        "1e999",
        "nan",
        "9" * 5000,
        "../",
        "!%ff ",
    ),
    *('"\\0"', '"\\ud800"', "\\ud800", "\\u0000", "x" * 300, "? ", "~nobody", "%YAML 9.9\n"),
]
SAMPLE_TOKENS = sorted({word.strip("[]{},:'\"") for text in SAMPLES.values() for word in text.split()})

deterministic_settings = settings(
    derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
fragments = st.sampled_from(SYNTAX_FRAGMENTS)
tokens = st.sampled_from(SAMPLE_TOKENS)
values = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), tokens, fragments, st.just("\ud800")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tokens | st.integers(), inner, max_size=4),
    max_leaves=8,
)


@st.composite
def mutate_text(draw, text):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(fragments | tokens) + text[start + draw(st.integers(0, 8)) :]
    return text


@contextmanager
def assert_actionable_diagnostics():
    try:
        yield
    except InvalidFilesError as error:
        for diagnostic in error.diagnostics:
            assert diagnostic.code.isupper()
            assert "; " in diagnostic.message
            assert diagnostic.line or not diagnostic.file or diagnostic.code == "UNREADABLE"


def build_plan(source, project):
    return plan_graph(source, project, inputs={}, workspace=None, env={})


@pytest.mark.parametrize("name", SAMPLES)
@deterministic_settings
@given(data=st.data())
def test_a_corrupt_file_never_raises_an_unexpected_exception(tmp_path, name, data):
    text = data.draw(mutate_text(SAMPLES[name]) | values.map(json.dumps))
    write_files(tmp_path, {"watchbill.yaml": "backend: claude", name: text.encode()})
    with assert_actionable_diagnostics():
        project = load_project(tmp_path)
        if name.startswith("graph"):
            build_plan(tmp_path / name, project)


@deterministic_settings
@given(
    top_level=st.dictionaries(tokens, values, max_size=2), task=st.dictionaries(tokens, values, max_size=4)
)
def test_a_graph_of_arbitrary_python_values_never_raises_an_unexpected_exception(top_level, task, tmp_path):
    with assert_actionable_diagnostics():
        build_plan({"tasks": [{"id": "a", **task}], **top_level}, create_project(tmp_path))


@deterministic_settings
@given(
    key=st.lists(tokens, min_size=1, max_size=3).map(".".join), value=st.lists(fragments | tokens, max_size=3)
)
def test_settings_remain_loadable_after_any_edit(tmp_path, key, value):
    write_files(tmp_path, {"watchbill.yaml": SAMPLES["watchbill.yaml"]})
    with assert_actionable_diagnostics(), suppress(RequestError):
        settings_editor.set_key(tmp_path, key, "".join(value))
    assert load_project(tmp_path).generation.agents
