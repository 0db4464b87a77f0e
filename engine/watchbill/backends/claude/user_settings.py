"""The subset of the user's Claude Code settings that applies to a turn.

Claude Code merges the permissions of every settings file that it loads, so an `Edit` rule for the user's own
sessions would override a writeScope. A turn therefore loads no user settings file, and receives only the
settings for authentication, model selection, restrictions and explicit sandbox exceptions.
"""

from pathlib import Path

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from watchbill.backends.user_config import read_user_file

_HELPER_SETTINGS = {
    "api_key_helper",
    "aws_auth_refresh",
    "aws_credential_export",
    "gcp_auth_refresh",
    "otel_headers_helper",
}
"""Settings whose values are shell commands, which may contain a credential, as in `echo <key>`."""


class SettingsSection(BaseModel):
    model_config = ConfigDict(frozen=True, alias_generator=to_camel)


class Permissions(SettingsSection):
    allow: list[str] = []
    ask: list[str] = []
    deny: list[str] = []


class Network(SettingsSection):
    allowed_domains: list[str] = []
    denied_domains: list[str] = []
    allow_local_binding: bool = True
    """Whether commands may bind loopback ports on macOS. The default is the same as for checks, since tests
    often bind ports.
    """


class Filesystem(SettingsSection):
    allow_write: list[str] = []
    deny_write: list[str] = []
    deny_read: list[str] = []


class Sandbox(SettingsSection):
    network: Network = Network()
    filesystem: Filesystem = Filesystem()
    enable_weaker_nested_sandbox: bool = False


class UserSettings(SettingsSection):
    api_key_helper: str | None = None
    aws_auth_refresh: str | None = None
    aws_credential_export: str | None = None
    gcp_auth_refresh: str | None = None
    otel_headers_helper: str | None = None
    model: str | None = None
    model_overrides: dict[str, str] | None = None
    effort_level: str | None = None
    cleanup_period_days: int | None = None
    """The retention period of the user's transcripts, which a turn must not reset to the shorter default."""

    env: dict[str, str | bool | int | float] = {}
    permissions: Permissions = Permissions()
    sandbox: Sandbox = Sandbox()

    def build_turn_settings(self) -> dict[str, object]:
        """Return the settings to write to the turn directory.

        Other agents can read that directory, so each helper command is replaced by a reference to a variable.
        """
        helper_references = {
            name: f'eval "${_get_variable_name(name)}"' for name in _HELPER_SETTINGS if getattr(self, name)
        }
        return self.model_copy(update=helper_references).model_dump(
            by_alias=True, exclude_none=True, exclude={"env", "permissions", "sandbox"}
        )

    def get_helper_variables(self) -> dict[str, str]:
        """Return the helper commands by the names of the variables that `build_turn_settings` refers to."""
        return {
            _get_variable_name(name): command
            for name in sorted(_HELPER_SETTINGS)
            if (command := getattr(self, name))
        }

    def get_environment(self) -> dict[str, str]:
        return {
            name: value if isinstance(value, str) else str(value).lower() for name, value in self.env.items()
        }


def _get_variable_name(helper: str) -> str:
    return f"WATCHBILL_{helper.upper()}"


def read_user_settings(config_directory: Path) -> UserSettings:
    return read_user_file(config_directory / "settings.json", _parse_settings)


def _parse_settings(text: str) -> UserSettings:
    return UserSettings.model_validate_json(text.strip() or "{}")
