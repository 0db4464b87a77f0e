import os

from watchbill.catalog.project import load_project


def test_settings_are_found_in_an_unlistable_directory(tmp_path, monkeypatch):
    (tmp_path / "watchbill.yaml").write_text("defaults: {maxCost: 1}")
    listdir = os.listdir

    def list_directory_or_raise(directory):  # Permission bits do not restrict root.
        if directory == tmp_path:
            raise PermissionError
        return listdir(directory)

    monkeypatch.setattr(os, "listdir", list_directory_or_raise)
    assert load_project(None, near=tmp_path / "graph.yaml").settings.defaults.max_cost == 1
