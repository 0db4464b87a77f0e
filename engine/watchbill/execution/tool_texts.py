"""The tool descriptions and advice that are sent to agents, loaded from `prompts/`."""

import tomllib
from collections.abc import Mapping
from functools import cache
from typing import Any

from watchbill import resources


def get_tool_descriptions(name: str) -> Mapping[str, str]:
    """Return the descriptions of the tool `name` and of its arguments."""
    descriptions: Mapping[str, str] = _load_toml("tools.toml")[name]
    return descriptions


def get_advice(key: str) -> str:
    """Return the instruction for the calling agent that `advice.toml` stores under `key`."""
    return str(_load_toml("advice.toml")[key])


@cache
def _load_toml(file_name: str) -> dict[str, Any]:
    return tomllib.loads(
        (resources.get_resource_directory("prompts") / file_name).read_text(encoding="utf-8")
    )
