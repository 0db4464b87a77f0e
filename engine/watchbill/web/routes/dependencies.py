"""The dependencies and parameter types of the routes."""

import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Query, Request
from pydantic import AfterValidator, ConfigDict

from watchbill.runtime import requests
from watchbill.web.lazy_app import OperatorApp

_MAX_FILENAME_BYTES = 255


async def _get_operator_app(request: Request) -> OperatorApp:
    operator_app: OperatorApp = request.app.state.operator_app
    return operator_app


AppDependency = Annotated[OperatorApp, Depends(_get_operator_app)]


async def _acquire_read_slot(operator_app: AppDependency) -> AsyncIterator[OperatorApp]:
    async with operator_app.read_semaphore:
        yield operator_app


def validate_path(path: Path) -> Path:
    if "\0" in str(path) or any(len(os.fsencode(part)) > _MAX_FILENAME_BYTES for part in path.parts):
        raise ValueError("the path contains a NUL byte or a component longer than 255 bytes")
    return path


def _validate_absolute_path(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError(
            "the path is relative, and the engine has no working directory; pass an absolute path"
        )
    return validate_path(path)


QueryAppDependency = Annotated[OperatorApp, Depends(_acquire_read_slot, scope="function")]
"""The app dependency for a route that runs a query. It waits until a database connection is available."""
Limit = Annotated[int, Query(ge=1, le=500)]
Offset = Annotated[int, Query(ge=0, lt=2**63)]
AgeCursor = Annotated[str | None, Query(pattern=r"^[0-9]+\.[0-9]+_[0-9a-f]+$")]
AbsolutePath = Annotated[Path, AfterValidator(_validate_absolute_path)]


class RequestBody(requests.Request):
    model_config = ConfigDict(defer_build=False)
