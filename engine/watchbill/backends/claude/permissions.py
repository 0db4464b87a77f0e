"""Mapping of an agent's capabilities to Claude Code's tools, permission rules and sandbox.

There are three enforcement layers: the tool list determines which tools the model receives, permission rules
restrict the file tools, and the sandbox restricts the shell.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from watchbill.backends.claude.mount_points import TOP_LEVEL_NAMES
from watchbill.backends.claude.project import ProjectConfig
from watchbill.backends.claude.rules import UNESCAPABLE_CHARACTERS, build_path_rule
from watchbill.backends.claude.user_settings import UserSettings
from watchbill.backends.credentials import list_secret_variables
from watchbill.backends.git_paths import list_repository_paths
from watchbill.backends.mcp_servers import get_mcp_servers, list_server_variables
from watchbill.backends.protocol import TurnRequest
from watchbill.backends.sandbox_policy import Access, SandboxPolicy
from watchbill.catalog.generation import Capability, RoleConfig
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError

_TOOLS: Mapping[Capability, tuple[str, ...]] = {
    "read": ("Read",),
    "search": ("Glob", "Grep"),
    "web": ("WebFetch", "WebSearch"),
    "exec": ("Bash",),
    "write": ("Write",),
    "edit": ("Edit", "NotebookEdit"),
    "skill": ("Skill",),
    "todo": ("TaskCreate", "TaskGet", "TaskList", "TaskUpdate"),
    "jobs": ("TaskStop",),
}

# These are allowed only by path, since a rule with just the tool name would allow every file.
_FILE_TOOLS = frozenset({"Read", "Glob", "Grep", "Write", "Edit", "NotebookEdit"})

# Each starts or reaches an agent outside the authorization graph, or moves the session elsewhere.
_DISALLOWED_TOOLS = (
    "Agent", "Task", "Workflow", "SendMessage", "ListAgents", "AskUserQuestion",
    "CronCreate", "ScheduleWakeup", "RemoteTrigger", "EnterWorktree",
)  # fmt: skip

_LOGIN_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")


def list_tool_names(role_config: RoleConfig) -> list[str]:
    return list(dict.fromkeys(map(_get_tool_name, _list_grants(role_config))))


def build_permission_rules(
    request: TurnRequest, denied_rules: Sequence[str], project: ProjectConfig
) -> dict[str, list[str]]:
    """Return the `allow` and `deny` rules for `request`.

    The `allow` rules grant access to the MCP servers and the configuration copy of `project`, and the `deny`
    rules include `denied_rules`. Reading the working directory is allowed implicitly.
    """
    allow_rules = [
        grant for grant in _list_grants(request.role_config) if _get_tool_name(grant) not in _FILE_TOOLS
    ]
    allow_rules += [f"mcp__{server}" for server in {**project.servers, **get_mcp_servers(request)}]
    allow_rules += [
        build_path_rule("Read", path) for path in (*_list_path_variants(request.outputs), project.copy_root)
    ]
    if request.subdirectory:
        allow_rules += [build_path_rule("Read", path) for path in _list_path_variants(request.workspace)]
    if request.role_config.can_write:
        scope = request.role_config.write_scope or ""
        allow_rules += [_build_write_rule(path / scope) for path in _list_path_variants(request.workspace)]
    secret_rules = [
        build_path_rule(tool, path)
        for tool in ("Read", "Edit")
        for path in _list_path_variants(request.secrets)
    ]
    return {"allow": allow_rules, "deny": [*_DISALLOWED_TOOLS, *secret_rules, *denied_rules]}


def build_sandbox_settings(
    request: TurnRequest, user_settings: UserSettings, project: ProjectConfig, policy: SandboxPolicy | None
) -> dict[str, object]:
    if policy is None:
        return {"enabled": False}
    filesystem, network = user_settings.sandbox.filesystem, user_settings.sandbox.network
    # By default the sandbox makes the working directory writable.
    can_write_workspace = request.role_config.can_write and request.role_config.write_scope is None
    read_only_paths = [] if can_write_workspace else [str(request.workspace.resolve())]
    writable_paths = [*filesystem.allow_write, *policy.list_paths(Access.WRITE)]
    if can_write_workspace and request.subdirectory:
        # The sandbox protects `.git` and the configuration files only in the working directory.
        workspace = request.workspace.resolve()
        writable_paths.append(str(workspace))
        read_only_paths += filter(
            os.path.lexists, (f"{workspace}/{name}" for name in (".git", *TOP_LEVEL_NAMES))
        )
    hidden_paths, denied_domains = policy.list_paths(Access.NONE), list(network.denied_domains)
    for settings in project.restrictions:
        read_only_paths += _anchor_paths(settings.sandbox.filesystem.deny_write, project.workspaces)
        hidden_paths += _anchor_paths(settings.sandbox.filesystem.deny_read, project.workspaces)
        denied_domains += settings.sandbox.network.denied_domains
    # By default the sandbox also makes a worktree's repository writable, so that interactive sessions can
    # commit.
    read_only_paths += map(str, list_repository_paths(request.workspace))
    login_variables = (
        *_LOGIN_VARIABLES,
        *user_settings.get_helper_variables(),
        *list_secret_variables(user_settings.get_environment()),
    )
    # The sandbox overwrites the proxy variables with its own proxy's address.
    withheld_variables = [name for name in policy.withheld_variables if not name.upper().endswith("_PROXY")]
    withheld_variables += [*login_variables, *list_server_variables(request)]
    return {
        **user_settings.sandbox.model_dump(by_alias=True),
        "enabled": True,
        "failIfUnavailable": True,
        "allowUnsandboxedCommands": False,
        "autoAllowBashIfSandboxed": False,  # Else `Bash(git *)` in extraTools would allow every command.
        "filesystem": {
            "allowRead": [*policy.list_paths(Access.READ), *policy.list_paths(Access.WRITE)],
            "allowWrite": writable_paths,
            "denyWrite": [*filesystem.deny_write, *read_only_paths],
            "denyRead": [*filesystem.deny_read, *hidden_paths],
        },
        "network": {
            "allowedDomains": ["*"] if policy.has_network else network.allowed_domains,
            "deniedDomains": denied_domains,
            "allowLocalBinding": network.allow_local_binding,
        },
        "credentials": {
            "envVars": [{"name": name, "mode": "deny"} for name in dict.fromkeys(withheld_variables)]
        },
    }


def _list_grants(role_config: RoleConfig) -> list[str]:
    """Return the tool names that `role_config` grants, and its extraTools rules such as `Bash(git *)`."""
    granted_tools = [tool for capability in role_config.tools for tool in _TOOLS.get(capability, ())]
    return [
        grant
        for grant in (*granted_tools, *role_config.extra_tools)
        if _get_tool_name(grant) not in _DISALLOWED_TOOLS
    ]


def _get_tool_name(grant: str) -> str:
    return grant.partition("(")[0]


def _list_path_variants(directory: Path) -> list[Path]:
    """Return `directory` and its real path.

    A rule must match both the path that the model used and the real one.
    """
    return sorted({directory, directory.resolve()})


def _build_write_rule(directory: Path) -> str:
    if UNESCAPABLE_CHARACTERS.search(str(directory)):
        raise RequestError(
            FailureCode.LAUNCH_FAILED,
            f"Claude Code cannot confine writes to {directory}, since its rules cannot escape a "
            f"question mark, "
            "a backslash or a trailing space; rename that directory",
        )
    return build_path_rule("Edit", directory)  # Rules for `Edit` govern every tool that writes.


def _anchor_paths(paths: Sequence[str], workspaces: Sequence[Path]) -> list[str]:
    return [
        path if path.startswith("~") else str(workspace / path) for path in paths for workspace in workspaces
    ]
