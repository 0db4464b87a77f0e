"""The paths in a home directory that a sandbox exposes: programs, libraries and credential-free settings."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from watchbill.backends.credentials import is_credential_file_name, is_free_of_credentials

# Version managers and package stores that cannot be derived from PATH entries.
_KNOWN_DIRECTORIES = (
    ".pyenv", ".rbenv", ".nodenv", ".nvm", ".volta", ".asdf", ".rustup", ".cargo", ".sdkman", ".ghcup",
    ".virtualenvs", ".conda/envs", ".nix-profile", ".local/lib", ".local/pipx", ".local/state/nix",
    ".local/share/pipx", ".local/share/uv/python", ".local/share/uv/tools", ".local/share/mise",
    ".local/share/fnm", ".local/share/virtualenvs", ".local/share/gem", ".local/share/pypoetry/venv",
    ".m2/repository", ".m2/wrapper", ".gradle/caches", ".nuget/packages", "go/pkg", "sdk",
    ".cache/ms-playwright", ".cache/puppeteer", ".cache/Cypress", ".cache/huggingface/hub",
    ".cache/pypoetry/virtualenvs", ".cache/node/corepack", "Library/Caches/ms-playwright", "Library/Python",
    "Library/Caches/pypoetry/virtualenvs", "Library/Java", ".opam",
)  # fmt: skip
_KNOWN_FILES = (".tool-versions", ".python-version", ".node-version", ".nvmrc", ".config/git/ignore")
_SETTINGS_FILES = (
    ".gitconfig", ".config/git/config", ".npmrc", ".config/pip/pip.conf", ".pip/pip.conf",
    ".config/uv/uv.toml", ".config/mise/config.toml", ".config/go/env",
)  # fmt: skip
_SETTINGS_VARIABLES = ("GIT_CONFIG_GLOBAL", "NPM_CONFIG_USERCONFIG", "PIP_CONFIG_FILE", "UV_CONFIG_FILE")
_TOOLCHAIN_VARIABLE = re.compile(
    r"(JAVA|CARGO|RUSTUP|VOLTA|ANDROID|GEM|M2|MAVEN|CUDA)_HOME|(PYENV|RBENV|DOTNET|ANDROID_SDK)_ROOT|GOROOT"
    r"|(NVM|ASDF|ASDF_DATA|MISE_DATA|SDKMAN|SSL_CERT|UV_PYTHON_INSTALL)_DIR|CONDA_PREFIX|VIRTUAL_ENV|GOMODCACHE"
    r"|(PYTHON|NODE_|LD_LIBRARY_|CLASS|PLAYWRIGHT_BROWSERS_)PATH|\w*_CA_(BUNDLE|CERTS)|SSL_CERT_FILE"
)
_LIBRARY_NAMES = ("lib", "lib64", "libexec", "versions", "installs", "node_modules")
# Glob patterns for the settings files and activation hooks in a toolchain's directory.
_STORE_PATTERNS = (
    "config.toml", "config.json", "config.yaml", "*.conf", "etc/npmrc", "versions/*/*/etc/npmrc",
    "*/pip.conf", "*/.env*", "bin/p*activate", "*/bin/p*activate",
)  # fmt: skip


def find_toolchains(env: Mapping[str, str], homes: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the toolchain paths to expose for `env` and `homes`, and the credential stores to hide within
    those paths.
    """
    directories = [Path(entry) for entry in os.get_exec_path(env) if os.path.isabs(entry)]
    link_targets = [target for directory in directories for target in _list_link_targets(directory)]
    values = (value for name, value in env.items() if _TOOLCHAIN_VARIABLE.fullmatch(name))
    candidates = [
        *directories,
        *(find_installation(directory, homes) for directory in (*directories, *link_targets)),
        *(Path(entry) for value in values for entry in value.split(os.pathsep) if os.path.isabs(entry)),
        *(home / name for home in homes for name in (*_KNOWN_DIRECTORIES, *_KNOWN_FILES)),
    ]
    roots = [
        path
        for path in dict.fromkeys(candidates)
        if os.path.exists(path) and not _is_shared_directory(path, homes)
    ]
    settings = [home / name for home in homes for name in _SETTINGS_FILES]
    settings += [Path(env[name]) for name in _SETTINGS_VARIABLES if name in env]
    home_roots = [
        root for root in roots if any(root.is_relative_to(home) for home in homes) or ".cargo" in root.name
    ]
    return [*roots, *filter(is_free_of_credentials, settings)], [*_find_credential_stores(home_roots)]


def find_installation(directory: Path, homes: Sequence[Path]) -> Path:
    """Return the directory that contains both the programs in `directory` and their libraries.

    A parent directory that unrelated programs share, such as one of `homes`, is not treated as an
    installation prefix.
    """
    parts = directory.parts
    if "node_modules" in parts:
        return Path(*parts[: parts.index("node_modules") + 1])
    parent = directory.parent
    is_prefix = directory.name in ("bin", "sbin", "shims") and not _is_shared_directory(parent, homes)
    return parent if is_prefix and any(os.path.isdir(parent / name) for name in _LIBRARY_NAMES) else directory


def _is_shared_directory(path: Path, homes: Sequence[Path]) -> bool:
    """Return whether `path` is or contains a directory of `homes` in which unrelated programs store data."""
    shared_directories = (
        home / name for home in homes for name in (".local/share", ".config", ".cache", "Library")
    )
    return any(shared_directory.is_relative_to(path) for shared_directory in shared_directories)


def _list_link_targets(directory: Path) -> tuple[Path, ...]:
    with suppress(OSError):
        return _scan_link_targets(directory, directory.stat().st_mtime_ns)
    return ()


@lru_cache(maxsize=256)
def _scan_link_targets(directory: Path, _mtime: int) -> tuple[Path, ...]:
    """Return the directories of all intermediate and final targets of the symlinks in `directory`.

    `_mtime`, the modification time of `directory`, is used only as part of the cache key.
    """
    targets = {directory.resolve()}
    with os.scandir(directory) as entries:
        for entry in filter(os.DirEntry.is_symlink, entries):
            path, visited = entry.path, set()
            while os.path.islink(path) and path not in visited:
                visited.add(path)
                path = os.path.normpath(
                    os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path))
                )
                if os.path.isfile(path):
                    targets.add(Path(path).parent)
    return tuple(targets)


def _find_credential_stores(roots: Iterable[Path]) -> Iterator[Path]:
    """Yield the credential files, such as ~/.cargo/credentials.toml, in the toolchain directories `roots`."""
    for root in roots:
        with suppress(OSError):
            candidates = (path for path in root.iterdir() if is_credential_file_name(path.name))
            yield from (path for path in candidates if path.is_file() and not os.access(path, os.X_OK))
            for path in (path for pattern in _STORE_PATTERNS for path in root.glob(pattern)):
                is_settings = path.name.startswith("config.") or path.suffix == ".conf"
                if path.is_file() and not (is_settings and is_free_of_credentials(path)):
                    yield path
