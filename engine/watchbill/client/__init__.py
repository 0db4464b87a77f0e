"""The Python API, on an embedded engine or over HTTP."""
