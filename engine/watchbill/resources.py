"""The resource directories bundled with Watchbill: the built-in agents, prompts and graphs.

`shipped.root` contains their path relative to this package. In a checkout it points to the repository root,
so edits take effect immediately; a wheel uses the file in `engine/wheel-only/`.
"""

from functools import cache
from pathlib import Path
from typing import Literal


@cache
def get_resource_directory(name: Literal["agents", "prompts", "graphs"]) -> Path:
    package = Path(__file__).parent
    root = (package / "shipped.root").read_text(encoding="utf-8").strip()
    return (package / root / name).resolve()
