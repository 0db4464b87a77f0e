"""The subset of the user's Codex configuration that applies to a turn.

The full file would add the user's MCP servers, sandbox settings and trusted projects. So a turn does not load
it, and receives only the settings for authentication, model selection and sandbox exceptions.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from watchbill.backends.paths import resolve_paths
from watchbill.backends.user_config import read_user_file

_INHERITED_KEYS = (
    "cli_auth_credentials_store", "forced_login_method", "forced_chatgpt_workspace_id", "chatgpt_base_url",
    "openai_base_url", "model_provider", "model", "model_reasoning_effort", "model_catalog_json",
    "model_context_window", "service_tier",
)  # fmt: skip
_LOGIN_VARIABLES = ("OPENAI_API_KEY", "CODEX_API_KEY", "CODEX_ACCESS_TOKEN")


class SandboxExceptions(BaseModel):
    """The additional access that the user has granted in Codex's sandbox."""

    writable_roots: list[Path] = []
    network_access: bool = False


class _Provider(BaseModel):
    model_config = ConfigDict(extra="allow")

    env_key: str | None = None
    env_http_headers: dict[str, str] = {}
    experimental_bearer_token: str | None = None
    http_headers: dict[str, str] = {}


class _ConfigFile(BaseModel):
    model_provider: str = ""
    model_providers: dict[str, _Provider] = {}
    sandbox_workspace_write: SandboxExceptions = SandboxExceptions()


@dataclass(frozen=True, slots=True)
class UserConfig:
    inherited_settings: Mapping[str, object]
    secrets: Mapping[str, str]
    """Variables that `inherited_settings` refers to instead of secret values, since command lines are
    world-readable.
    """
    login_variables: tuple[str, ...]
    sandbox_exceptions: SandboxExceptions


def get_codex_home(env: Mapping[str, str]) -> Path:
    return resolve_paths(env, "CODEX_HOME", "HOME/.codex")[0]


def read_user_config(env: Mapping[str, str]) -> UserConfig:
    return read_user_file(get_codex_home(env) / "config.toml", _parse_config)


def _parse_config(text: str) -> UserConfig:
    table = tomllib.loads(text)
    config_file = _ConfigFile.model_validate(table)
    inherited_settings = {key: table[key] for key in _INHERITED_KEYS if key in table}
    if config_file.model_provider not in config_file.model_providers:
        return UserConfig(inherited_settings, {}, _LOGIN_VARIABLES, config_file.sandbox_workspace_write)
    provider, secrets = _extract_secrets(config_file.model_providers[config_file.model_provider])
    inherited_settings["model_providers"] = {
        config_file.model_provider: provider.model_dump(exclude_defaults=True)
    }
    provider_variables = filter(None, (provider.env_key, *provider.env_http_headers.values()))
    return UserConfig(
        inherited_settings,
        secrets,
        (*_LOGIN_VARIABLES, *provider_variables),
        config_file.sandbox_workspace_write,
    )


def _extract_secrets(provider: _Provider) -> tuple[_Provider, dict[str, str]]:
    names = {header: f"WATCHBILL_CODEX_HEADER_{index}" for index, header in enumerate(provider.http_headers)}
    secrets = {name: provider.http_headers[header] for header, name in names.items()}
    key = provider.env_key
    if provider.experimental_bearer_token and not key:
        key = "WATCHBILL_CODEX_KEY"
        secrets[key] = provider.experimental_bearer_token
    changes = {
        "env_key": key,
        "env_http_headers": {**names, **provider.env_http_headers},
        "experimental_bearer_token": None,
        "http_headers": {},
    }
    return provider.model_copy(update=changes), secrets
