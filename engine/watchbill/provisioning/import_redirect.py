"""An import hook that loads a project's code from a worktree instead of the user's checkout.

Watchbill never imports this module. It copies the source, with a call to `redirect_imports` appended, into
`sitecustomize.py` on a worktree's PYTHONPATH. It therefore runs in the user's interpreter, from Python 3.7
on, and may use only the standard library.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType


class WorktreeFinder:
    """A meta path finder that delegates to the other finders, and maps a module in the checkout or another
    worktree to this worktree.
    """

    def __init__(self, checkout: str, worktree: str) -> None:
        self._checkout = os.path.realpath(checkout)
        self._worktree = os.path.realpath(worktree)
        self._worktrees_root = os.path.dirname(os.path.dirname(self._worktree))
        self._active_names: set[tuple[int, str]] = set()

    def translate_path(self, path: str) -> str:
        real_path = os.path.realpath(path)
        if _is_under(real_path, self._worktree) or "site-packages" in real_path.split(os.sep):
            return path
        if _is_under(real_path, self._worktrees_root):
            return os.path.join(self._worktree, *real_path[len(self._worktrees_root) :].split(os.sep)[3:])
        prefixes = map(os.path.realpath, (sys.prefix, sys.base_prefix))
        is_interpreter = any(
            _is_under(real_path, prefix) and not _is_under(self._checkout, prefix) for prefix in prefixes
        )
        if _is_under(real_path, self._checkout) and not is_interpreter:
            return self._worktree + real_path[len(self._checkout) :]
        return path

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        key = get_ident(), name
        # Prevents recursion through another delegating finder.
        if key in self._active_names:
            return None
        self._active_names.add(key)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    return self._translate_spec(spec)
            return None
        finally:
            self._active_names.discard(key)

    def _translate_spec(self, spec: ModuleSpec) -> ModuleSpec | None:
        if not spec.has_location or not spec.origin:
            locations = list(spec.submodule_search_locations or ())
            translated = [self.translate_path(location) for location in locations]
            if translated != locations:
                spec.submodule_search_locations = translated
            return spec
        if "site-packages" in spec.origin or self._is_in_script_directory(spec.origin):
            return spec
        origin = self.translate_path(spec.origin)
        if origin == spec.origin:
            return spec
        stem = os.path.dirname(origin) if spec.submodule_search_locations else os.path.splitext(origin)[0]
        for candidate in (origin, os.path.join(stem, "__init__.py"), stem + ".py"):
            if os.path.isfile(candidate):
                return spec_from_file_location(spec.name, candidate)
        raise ModuleNotFoundError(f"No module named {spec.name!r} in {self._worktree}", name=spec.name)

    def _is_in_script_directory(self, origin: str) -> bool:
        """Return whether `origin` is under the directory of a main script that runs from the checkout.

        Such a script, for example a backend, keeps its own modules.
        """
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        directory = os.path.dirname(os.path.realpath(script)) if script else None
        return directory is not None and _is_under(directory, self._checkout) and _is_under(origin, directory)


def redirect_imports(checkout: str, worktree: str) -> None:
    finder = WorktreeFinder(checkout, worktree)
    sys.path[:] = [finder.translate_path(entry) if os.path.isabs(entry) else entry for entry in sys.path]
    if not any(type(installed_finder).__name__ == "WorktreeFinder" for installed_finder in sys.meta_path):
        sys.meta_path.insert(0, finder)
    if __name__ == "sitecustomize":
        _run_shadowed_sitecustomize()


def _run_shadowed_sitecustomize() -> None:
    entries = [entry for entry in sys.path if not entry.endswith(os.path.join(".support", "python"))]
    spec = PathFinder.find_spec("sitecustomize", entries)
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


def _is_under(path: str, directory: str) -> bool:
    return (path + os.sep).startswith(directory.rstrip(os.sep) + os.sep)
