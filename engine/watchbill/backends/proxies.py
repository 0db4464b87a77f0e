"""Exclusion of the engine's MCP server from the user's HTTP proxy."""

from collections.abc import Mapping
from urllib.parse import urlsplit

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_EXCLUSION_VARIABLES = ("NO_PROXY", "no_proxy")


def exclude_from_proxy(env: Mapping[str, str], url: str | None) -> Mapping[str, str]:
    """Return `env` with the host of `url` in both NO_PROXY and no_proxy, since their precedence varies by
    program.
    """
    host = urlsplit(url).hostname if url else None
    if not host or not any(name.upper() in _PROXY_VARIABLES for name in env):
        return env
    entries = [
        entry for name in _EXCLUSION_VARIABLES for entry in env.get(name, "").replace(",", " ").split()
    ]
    # Most programs take `*` as a wildcard only when it is the whole value.
    value = "*" if "*" in entries else ",".join(dict.fromkeys([*entries, host]))
    return {**env, **dict.fromkeys(_EXCLUSION_VARIABLES, value)}
