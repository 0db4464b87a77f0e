"""Helpers that create real project directories and summarize their diagnostics."""

from pathlib import Path
from textwrap import dedent

import pytest

from watchbill.catalog.project import load_project
from watchbill.parsing.diagnostics import InvalidFilesError


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())
    return root


def create_project(root, files=None):
    return load_project(write_files(root, files or {}))


def build_child_agent_yaml(name, top_level="", child=""):
    """Return the YAML of a child-only agent `name`, with `child` on line 5 and `top_level` on line 6."""
    return f"id: {name}\ndescription: Works.\nchild:\n  instructions: Work.\n  {child}\n{top_level}\n"


def build_lead_agent_yaml(name, top_level="", main=""):
    return f"id: {name}\ndescription: Leads.\nmain:\n  instructions: Lead.\n  {main}\n{top_level}\n"


def capture_diagnostics(action, *arguments, **options):
    with pytest.raises(InvalidFilesError) as exception_info:
        action(*arguments, **options)
    return exception_info.value.diagnostics


def get_locations_and_codes(diagnostics):
    return [(Path(diagnostic.file).name, diagnostic.line, diagnostic.code) for diagnostic in diagnostics]


def get_lines_and_codes(diagnostics):
    return [(diagnostic.line, diagnostic.code) for diagnostic in diagnostics]
