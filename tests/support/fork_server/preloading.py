"""Imports and caches that the fork server prepares once for all forked processes."""

import asyncio
import importlib
import json
import logging
import os
import pkgutil
import tempfile
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from unittest import mock

import pydantic
import typer

import watchbill

_IMPORTED_ON_FIRST_USE = """
    anyio._backends._asyncio cryptography.hazmat.backends.openssl genai_prices.data
    openai.resources.chat.chat pydantic_ai.models.openai pydantic_ai.providers.openai
"""
_SETTINGS = {"backend": "mine", "backends": {"mine": {"type": "command", "command": ["/bin/cat"]}}}
_GRAPH = [{"id": "a", "checks": ":"}, {"id": "b", "run": ":", "dependencies": "a"}]


def preload_modules():
    """Import Watchbill and fill its caches.

    Errors are suppressed: they recur in the forked program, where a test reports them.
    """
    module_names = [
        module.name for module in pkgutil.walk_packages(watchbill.__path__, "watchbill.", lambda _: None)
    ]
    for name in (*module_names, *_IMPORTED_ON_FIRST_USE.split()):
        if not name.endswith("__main__"):
            with suppress(Exception):
                importlib.import_module(name)
    for model in _list_subclasses(pydantic.BaseModel):
        if model.__module__.startswith("watchbill."):
            model.model_rebuild(raise_errors=False)
    with suppress(Exception):
        _cache_cli_commands()
    with suppress(ImportError):
        importlib.import_module("pydantic_ai.messages").ModelMessagesTypeAdapter.rebuild()
    with suppress(ImportError):
        # The build id is a hash of every loaded module, which Temporal's SDK caches.
        importlib.import_module("temporalio.worker._worker").load_default_build_id()
    logging.disable()
    with suppress(Exception), tempfile.TemporaryDirectory() as directory:
        _run_warmup_graph(Path(directory))
    logging.disable(logging.NOTSET)


def _list_subclasses(base_class):
    return [
        subclass for child in base_class.__subclasses__() for subclass in (child, *_list_subclasses(child))
    ]


def _cache_cli_commands():
    """Build and cache the CLI's command tree, which Typer would otherwise rebuild in each process."""
    from watchbill.cli.main import app

    typer.main.get_command = cache(typer.main.get_command)
    typer.main.get_command(app)


def _run_warmup_graph(directory):
    """Run a small graph in `directory`, because codecs, SQL statements and templates are compiled on first
    use.
    """

    async def run_graph():
        async with asyncio.timeout(30), watchbill.Engine(), watchbill.connect() as client:
            await client.why((await client.run(directory / "project/graph.json")).id)

    (directory / "project").mkdir()
    (directory / "project/watchbill.yaml").write_text(json.dumps(_SETTINGS))
    (directory / "project/graph.json").write_text(json.dumps(_GRAPH))
    env = {"HOME": str(directory), "WATCHBILL_HOME": str(directory / "home"), "PATH": os.defpath}
    with chdir(directory / "project"), mock.patch.dict(os.environ, env):
        asyncio.run(run_graph())
