"""HTTP routes and operations, as a running engine describes them."""

import asyncio
import os
import tempfile
from unittest.mock import patch

import httpx2

from tests.support.public_interface.field_paths import list_field_paths
from watchbill import Engine
from watchbill.runtime.engine_lock import find_engine

_UNDESCRIBED_ROUTES = (
    ("GET", "/"),
    ("GET", "/sign-in"),
    ("GET", "/tools"),
    ("POST", "/tools/report"),
    ("POST", "/mcp"),
)
"""The OpenAPI document omits these, so each is requested."""
_COMPILED_KEYS = ("plan", "generation", "live", "checkout")
"""The keys of an operation whose values only Watchbill's own client can build."""


def list_names():
    document, served_routes = asyncio.run(_query_engine())
    yield from (f"http {path} {method}" for method, path in served_routes)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (prefix := f"http {path} {method.upper()}")
            yield from (f"{prefix} {name}" for name in _list_operation_names(path, operation, document))


async def _query_engine():
    """Return the OpenAPI document, and those of `_UNDESCRIBED_ROUTES` that exist."""
    # These variables would point the engine at a developer's own database, address or collector.
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("WATCHBILL_", "OTEL_"))
    }
    with tempfile.TemporaryDirectory() as home_directory, patch.dict(os.environ, environment, clear=True):
        async with Engine(home=home_directory) as engine:
            address = find_engine(engine.home)
            headers = {"Authorization": f"Bearer {address.token}"}
            async with httpx2.AsyncClient(
                base_url=address.url, headers=headers, trust_env=False, timeout=None
            ) as client:
                document = (await client.get("/api/openapi.json")).raise_for_status().json()
                statuses = {
                    route: (await client.request(*route)).status_code for route in _UNDESCRIBED_ROUTES
                }
    return document, [route for route, status in statuses.items() if status not in (404, 405)]


def _list_operation_names(path, operation, document):
    yield f"id {operation['operationId']}"
    for parameter in operation.get("parameters", ()):
        yield (label := f"{parameter['in']} {parameter['name']}")
        yield from (label + choice for choice in list_field_paths(parameter["schema"], document))
    opaque_keys = _COMPILED_KEYS if path.startswith("/operations/") else ()
    for label, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
        for content in body.get("content", {}).values():
            schema = content.get("schema", {})
            if label == "default":
                yield f"default {schema.get('$ref', '').rpartition('/')[2]}"
            yield from (f"{label} {field}" for field in list_field_paths(schema, document, opaque_keys))
