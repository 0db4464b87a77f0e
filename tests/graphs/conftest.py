import pytest

from tests.catalog.projects import create_project, write_files
from watchbill.graphs.planner import plan_graph


@pytest.fixture
def compile_graph(tmp_path):
    """A function that plans a graph, given as text or data, beside other files, and returns the result."""
    project = create_project(tmp_path, {"watchbill.yaml": "backend: claude\nchecks: {tests: pytest -q}"})

    def compile_source(source, files=None, name="g.yaml", **inputs):
        write_files(tmp_path, files or {})
        if isinstance(source, str):
            source = write_files(tmp_path, {name: source}) / name
        return plan_graph(source, project, inputs=inputs, workspace=None, env={})

    return compile_source
