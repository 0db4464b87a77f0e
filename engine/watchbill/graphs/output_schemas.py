"""Loads the schema of a task's `output`, which is inline or in a file."""

import os
from pathlib import Path

from watchbill.graphs.inclusion import GraphFile, report_load_error
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import InvalidFilesError
from watchbill.parsing.document import Document, KeyPath
from watchbill.parsing.schema_compiler import SchemaCompiler


class OutputSchemaLoader:
    def __init__(self) -> None:
        self._compiler = SchemaCompiler()
        self._schemas_by_path: dict[Path, str | None] = {}

    def load_schema(self, file: GraphFile, key_path: KeyPath, source: object) -> str | None:
        """Return the JSON text of the schema `source`, a mapping or a path at `key_path` in `file`.

        If it is invalid, add errors to the document of `file` and return None.
        """
        if not isinstance(source, str):
            return self._compiler.compile_schema(file.document, key_path, source)
        path = file.directory / os.path.expanduser(source)
        if path not in self._schemas_by_path:
            try:
                document = Document.from_file(path, limits.MAX_SCHEMA_BYTES)
            except InvalidFilesError as error:
                report_load_error(file.document, key_path, error)
                self._schemas_by_path[path] = None
            else:
                document.forward_diagnostics(file.document)
                # An empty file parses as an empty mapping, which would accept every value.
                data = document.data if document.lines else None
                self._schemas_by_path[path] = self._compiler.compile_schema(document, (), data)
        return self._schemas_by_path[path]
