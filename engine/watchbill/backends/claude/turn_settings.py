"""The settings file of a Claude Code turn."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from watchbill.backends.claude.hooks import build_hooks
from watchbill.backends.claude.mount_points import list_mount_points, remove_mount_points
from watchbill.backends.claude.permissions import (
    build_permission_rules,
    build_sandbox_settings,
)
from watchbill.backends.claude.project import ProjectConfig
from watchbill.backends.claude.rules import is_build_file_rule, list_denied_rules
from watchbill.backends.claude.user_settings import UserSettings
from watchbill.backends.claude.variant import ClaudeVariant
from watchbill.backends.protocol import TurnRequest
from watchbill.backends.sandbox_policy import SandboxPolicy

_MOUNT_POINTS_FILE = "claude-mount-points"


def write_settings(
    request: TurnRequest,
    user_settings: UserSettings,
    project: ProjectConfig,
    policy: SandboxPolicy | None,
    variant: ClaudeVariant,
    managed_ask_rules: Sequence[str] | None,
) -> Path:
    """Write the settings file for `request` from `user_settings` and `project`, and return its path.

    The file includes the sandbox `policy` only if `variant` has its own sandbox. Writes to protected files
    are approved only if `managed_ask_rules`, the organization's rules, is not None.
    """
    native_policy = policy if variant.has_own_sandbox else None
    denied_rules = list_denied_rules(request, user_settings, project, managed_ask_rules or ())
    read_tool_rules = list(filter(is_build_file_rule, denied_rules)) if native_policy else []
    has_mount_points = (
        sys.platform == "linux"
        and native_policy
        and request.role_config.can_write
        and not request.role_config.write_scope
    )
    mount_points = list_mount_points(request.working_directory, denied_rules) if has_mount_points else []
    (request.turn_directory / _MOUNT_POINTS_FILE).write_text("\n".join(mount_points), "utf-8")
    hooks = build_hooks(request, read_tool_rules, mount_points, approves_writes=managed_ask_rules is not None)
    excluded_patterns = [
        pattern for restriction in project.restrictions for pattern in restriction.claude_md_excludes
    ]
    settings = {
        **user_settings.build_turn_settings(),
        "permissions": build_permission_rules(
            request, [rule for rule in denied_rules if rule not in read_tool_rules], project
        ),
        "sandbox": build_sandbox_settings(request, user_settings, project, native_policy),
        "hooks": hooks,
        # The user's personal instructions would otherwise load as those of a parent directory.
        "claudeMdExcludes": [
            *excluded_patterns,
            f"{variant.get_config_directory(request.env)}/{{CLAUDE.md,rules/**}}",
        ],
    }
    path = request.turn_directory / "claude-settings.json"
    path.write_text(json.dumps(settings, indent=2))
    return path


def clean_up_mount_points(request: TurnRequest) -> None:
    """Remove the mount point directories that the turn's hooks created for `request`."""
    with suppress(OSError):  # The turn may not have started.
        names = (request.turn_directory / _MOUNT_POINTS_FILE).read_text("utf-8").splitlines()
        remove_mount_points(request.working_directory, names)
