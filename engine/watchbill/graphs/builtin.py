"""The built-in graphs, which are run by name."""

import os
from pathlib import Path

from watchbill import resources
from watchbill.formatting import format_list, quote_value
from watchbill.parsing.diagnostics import build_file_error
from watchbill.parsing.key_matching import find_closest_match


def list_builtin_graphs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(resources.get_resource_directory("graphs").glob("*.yaml"))}


def locate_graph(reference: str | os.PathLike[str], directory: Path = Path()) -> Path:
    """Return `reference` as a file path in `directory`, or else the path of the built-in graph of that name.

    Raise `InvalidFilesError` if it is neither.
    """
    name, path = os.fspath(reference), directory / reference
    if os.path.isfile(path) or path.suffix or os.sep in name:
        return path
    graphs = list_builtin_graphs()
    if name in graphs:
        return graphs[name]
    match = find_closest_match(name, graphs)
    remediation = (
        f"did you mean {quote_value(match)}?"
        if match
        else f"give a file's path, or one of {format_list(graphs)}"
    )
    raise build_file_error(
        None,
        None,
        "UNKNOWN_GRAPH",
        f"there is no file or built-in graph {quote_value(name)}; {remediation}",
    )
