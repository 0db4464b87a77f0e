"""Conversion of the user's, project's and organization's `deny` and `ask` rules for a turn."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from watchbill.backends.claude.project import ProjectConfig
from watchbill.backends.claude.user_settings import UserSettings
from watchbill.backends.mcp_servers import get_tool_prefix
from watchbill.backends.protocol import TOOL_SERVER_NAME, TurnRequest

# A rule can match these only with the wildcard `?`, which can hide a directory but not confine writes to it.
UNESCAPABLE_CHARACTERS = re.compile(r"[?\\]| $")

_RELATIVE_PATH_RULE = re.compile(r"(Read|Edit)\((?!//|~)(\.?/)?(.+)\)")
_BUILD_FILE_RULE = re.compile(
    r"""Read\( (.*/)?
    ( node_modules | vendor | dist | build | out | target | coverage | \.next | \.?venv | __pycache__
    | [^/]*(\.lock | -lock\.(json|yaml) | \.min\.(js|css) | \.map | \.pyc) )
    (/\*{0,2})* \)""",
    re.VERBOSE,
)


def list_denied_rules(
    request: TurnRequest,
    user_settings: UserSettings,
    project: ProjectConfig,
    managed_ask_rules: Sequence[str],
) -> list[str]:
    """Return the deny rules for `request`, from `user_settings`, `project` and the organization's
    `managed_ask_rules`.

    `ask` rules are included, since no user is present to approve a call.
    """
    rules = [*user_settings.permissions.deny, *user_settings.permissions.ask, *managed_ask_rules]
    rules += (rule for project_rules in build_project_rules(project).values() for rule in project_rules)
    other_servers = [*project.servers.keys() - {TOOL_SERVER_NAME}, *request.spec.mcp_servers]
    return list(
        dict.fromkeys(
            denied_rule for rule in rules for denied_rule in _exempt_engine_tools(rule, other_servers)
        )
    )


def is_build_file_rule(rule: str) -> bool:
    """Return whether `rule` denies reading packages, lock files or build output, which only saves tokens.

    The sandbox would apply such a rule to every command, and so break the build.
    """
    return _BUILD_FILE_RULE.fullmatch(rule) is not None


def build_project_rules(project: ProjectConfig) -> dict[str, list[str]]:
    """Return the `deny` and `ask` rules of `project`, with relative paths anchored at each workspace."""
    rules: dict[str, list[str]] = {"deny": [], "ask": []}
    for settings in project.restrictions:
        for kind, configured_rules in (
            ("deny", settings.permissions.deny),
            ("ask", settings.permissions.ask),
        ):
            rules[kind] += (
                anchored_rule
                for rule in configured_rules
                for anchored_rule in _anchor_rule(rule, project.workspaces)
            )
    return rules


def build_path_rule(tool: str, directory: Path, pattern: str = "**") -> str:
    """Return a permission rule for `tool` that matches `pattern` under `directory`.

    `directory` is escaped twice: for gitignore syntax, and for the rule's parentheses.
    """
    escaped_directory = re.sub(r"[*\[\]]", r"\\\g<0>", UNESCAPABLE_CHARACTERS.sub("?", str(directory)))
    quoted_directory = re.sub(r"[\\()]", r"\\\g<0>", escaped_directory)
    # One leading slash would mean the settings file's directory.
    return f"{tool}(/{quoted_directory}/{pattern})"


def _anchor_rule(rule: str, workspaces: Sequence[Path]) -> list[str]:
    """Return copies of `rule` with its relative path anchored at each of `workspaces`, or `[rule]` if it has
    no relative path.
    """
    match = _RELATIVE_PATH_RULE.fullmatch(rule)
    if match is None:
        return [rule]
    tool, start, pattern = match.groups()
    anchored_rules = [
        build_path_rule(tool, workspace, pattern if start else f"**/{pattern}") for workspace in workspaces
    ]
    return [f"{tool}(./{pattern})" if start else rule, *anchored_rules]


def _exempt_engine_tools(rule: str, other_servers: Sequence[str]) -> list[str]:
    """Return `rule`, restricted to `other_servers` if it would also deny the engine's `report` tool, as
    `mcp__*` does.
    """
    if not (rule.startswith("mcp__") and fnmatchcase(f"{get_tool_prefix(TOOL_SERVER_NAME)}report", rule)):
        return [rule]
    return [f"mcp__{name}" for name in other_servers if fnmatchcase(get_tool_prefix(name), rule)]
