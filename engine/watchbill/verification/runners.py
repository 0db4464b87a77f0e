"""Analysis of package managers: the package.json scripts that a command executes, and changes that alter
them.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from watchbill.verification.command_lines import list_option_values
from watchbill.verification.diff import Diff

PACKAGE_MANAGERS = frozenset(
    {"npm", "pnpm", "yarn", "bun", "run-s", "run-p", "npm-run-all", "turbo", "lerna"}
)
_DIRECTORY_OPTIONS = ("-C", "--prefix", "--dir", "--cwd")
_WORKSPACE_ARGUMENT_PATTERN = re.compile(
    r"turbo|lerna|-w|-ws|-r|-F|(--)?workspaces?(=.*)?|--(recursive|filter)(=.*)?"
)
_CONFIG_NAMES = (".npmrc", ".yarnrc", ".yarnrc.yml", "pnpm-workspace.yaml")
_EXECUTION_SETTING_PATTERN = re.compile(
    r"""(?im)^[\s"']*((?:script-?shell|ignore-?scripts|node-?options|if-present|yarn-?path|workspaces?\b).*)"""
)


@dataclass
class RunnerAnalysis:
    scripts: list[tuple[str, str]] = field(default_factory=list)
    """The shell text that the runner executes at the base commit, each with its absolute directory."""
    changed_paths: set[str] = field(default_factory=set)
    """The files in which the diff changes what the runner executes."""


def resolve_path(directory: str, path: str) -> str:
    """Return the repository path of `path`. `directory` is absolute, with the worktree's root as `/`."""
    return posixpath.normpath(posixpath.join("/", directory, path)).lstrip("/")


def analyze_package_command(
    argv: Sequence[str], directory: str, diff: Diff, expand_glob: Callable[[str], Iterable[str]]
) -> RunnerAnalysis:
    """Return the scripts that the package manager command `argv` executes in `directory`, and the paths in
    `diff` that alter those scripts.

    `expand_glob` lists the paths that match a pattern.
    """
    directory = posixpath.join(directory, *list_option_values(argv, _DIRECTORY_OPTIONS))
    parts = resolve_path(directory, ".").split("/")
    ancestors = ["/".join(parts[:length]) for length in range(len(parts), -1, -1)]
    candidates = [resolve_path(ancestor, "package.json") for ancestor in ancestors]
    root_manifest = next(filter(diff.read_old_text, candidates), candidates[0])
    manifests, analysis = [root_manifest], RunnerAnalysis()
    if any(map(_WORKSPACE_ARGUMENT_PATTERN.fullmatch, argv)):
        old_members = _list_workspace_manifests(root_manifest, diff.read_old_text, expand_glob)
        manifests += sorted(old_members)
        removed_members = old_members - _list_workspace_manifests(
            root_manifest, diff.read_new_text, expand_glob
        )
        if any(select_package_scripts(diff.read_old_text(path), argv[1:]) for path in removed_members):
            workspace_file = resolve_path(posixpath.dirname(root_manifest), "pnpm-workspace.yaml")
            analysis.changed_paths |= {root_manifest, workspace_file}
    # Other tools run the script of the same name in every package.
    manifests += [path for path in diff.modes if posixpath.basename(path) == "package.json"]
    for path in dict.fromkeys(manifests):
        scripts = select_package_scripts(diff.read_old_text(path), argv[1:])
        if scripts and scripts != select_package_scripts(diff.read_new_text(path), argv[1:]):
            analysis.changed_paths.add(path)
        analysis.scripts += [(script, f"/{posixpath.dirname(path)}") for script in scripts.values()]
    if analysis.scripts:
        # A new manifest nearer to `directory` takes precedence.
        analysis.changed_paths |= set(candidates[: candidates.index(root_manifest)])
        for path in (resolve_path(ancestor, name) for ancestor in ancestors for name in _CONFIG_NAMES):
            old_settings, new_settings = (
                _EXECUTION_SETTING_PATTERN.findall(read_file(path))
                for read_file in (diff.read_old_text, diff.read_new_text)
            )
            if old_settings != new_settings:
                analysis.changed_paths.add(path)
    return analysis


def select_package_scripts(manifest: str, arguments: Sequence[str]) -> dict[str, str]:
    """Return the `scripts` of `manifest` that `arguments` name, with their pre and post scripts."""
    scripts = parse_package_manifest(manifest).get("scripts")
    if not isinstance(scripts, dict):
        return {}
    names = ["test" if argument == "t" else argument for argument in arguments]
    patterns = [f"{prefix}{name}" for name in names for prefix in ("", "pre", "post")]
    return {
        name: str(script)
        for name, script in scripts.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    }


def parse_package_manifest(manifest: str) -> dict[str, object]:
    """Return the top-level object of the package.json text `manifest`, or an empty dict if the text is
    malformed.
    """
    try:
        document = json.loads(manifest.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _list_workspace_manifests(
    root_manifest: str, read_file: Callable[[str], str], expand_glob: Callable[[str], Iterable[str]]
) -> set[str]:
    directory = posixpath.dirname(root_manifest)
    declared = parse_package_manifest(read_file(root_manifest)).get("workspaces")
    declared = declared.get("packages") if isinstance(declared, dict) else declared
    patterns = [*map(str, declared)] if isinstance(declared, list) else []
    patterns += re.findall(
        r"""(?m)^\s*-\s*["']?([^\s"']+)""", read_file(resolve_path(directory, "pnpm-workspace.yaml"))
    )
    members: set[str] = set()
    for pattern in patterns:
        paths = set(expand_glob(resolve_path(directory, f"{pattern.lstrip('!')}/package.json")))
        members = members - paths if pattern.startswith("!") else members | paths
    return members
