"""Fixtures that import real files into a real project and return the resulting plan."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.catalog.projects import write_files
from watchbill.catalog.project import load_project
from watchbill.graphs.planner import plan_graph
from watchbill.importers.draft import ImportOptions
from watchbill.importers.importer import import_path

OUTPUT_DIRECTORY = Path("out")


@dataclass
class ImportedProject:
    agents: dict
    tasks: dict
    notes: str

    @property
    def edges(self):
        return {name: sorted(task.dependencies) for name, task in self.tasks.items()}


@pytest.fixture
def imports(tmp_path, monkeypatch):
    """A function that writes `files`, imports `path` (by default the first file), and plans the graph with
    `inputs`.
    """
    monkeypatch.chdir(tmp_path)

    def import_files(files, path=None, *, inputs=None, force=False, **options):
        write_files(tmp_path, {"out/watchbill.yaml": "backend: claude\n", **files})
        imported = import_path(
            Path(path or next(iter(files))), OUTPUT_DIRECTORY, ImportOptions(**options), force=force
        )
        project = load_project(OUTPUT_DIRECTORY)
        tasks = ()
        if imported.graph:
            tasks = plan_graph(
                imported.graph, project, inputs=inputs or {}, workspace=None, env={}
            ).plan.tasks
        notes = "\n".join(map(str, imported.notes))
        return ImportedProject(dict(project.generation.agents), {task.id: task for task in tasks}, notes)

    return import_files
