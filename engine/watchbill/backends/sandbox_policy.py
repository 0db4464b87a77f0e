"""The policy for what a sandboxed process may read, write and inherit, which every backend translates.

The whole home directory is hidden, which also hides unlisted credential stores. Toolchains and the turn's own
files are then made readable again.
"""

import hashlib
import os
import pwd
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from fnmatch import fnmatchcase
from pathlib import Path

from watchbill.backends import credentials, toolchains
from watchbill.backends.executables import find_program
from watchbill.backends.git_paths import find_checkout, list_dot_git_paths, list_repository_paths
from watchbill.backends.mcp_servers import list_backend_secret_variables
from watchbill.backends.paths import get_session_directory, resolve_paths
from watchbill.backends.protocol import TurnRequest, WorktreeAccess, merge_shell_variables
from watchbill.graphs.plan import SandboxOptions
from watchbill.home import Home

# Each variable, and its subdirectory of the project's cache.
_CACHE_VARIABLES = {
    "XDG_CACHE_HOME": "", "UV_CACHE_DIR": "uv", "PIP_CACHE_DIR": "pip", "npm_config_cache": "npm",
    "PNPM_HOME": "pnpm-home", "YARN_CACHE_FOLDER": "yarn", "YARN_GLOBAL_FOLDER": "yarn-global",
    "BUN_INSTALL_CACHE_DIR": "bun", "GOCACHE": "go-build", "GRADLE_USER_HOME": "gradle",
}  # fmt: skip
# Without them pnpm puts its store in the worktree, since it cannot hard-link across mounts. Version 11
# renamed the variable, and npm warns about the old name, so only a pnpm project gets them.
_PNPM_STORE_VARIABLES = ("pnpm_config_store_dir", "npm_config_store_dir")
# By default these derive from XDG_CACHE_HOME, whose override would hide what the user has installed.
_INSTALLED_VARIABLES = {
    "PLAYWRIGHT_BROWSERS_PATH": "HOME/.cache/ms-playwright",
    "COREPACK_HOME": "HOME/.cache/node/corepack",
    "HF_HUB_CACHE": "HOME/.cache/huggingface/hub",
    "GRADLE_RO_DEP_CACHE": "HOME/.gradle/caches",
}
_SECRET_SEARCH_DEPTH = 3
PRIVATE_DIRECTORIES = ("/tmp", "/var/tmp", "/run")
"""Directories with the sockets of Docker, D-Bus and tmux, which a read-only mount would leave connectable."""


class Access(Enum):
    WRITE = auto()
    READ = auto()
    NONE = auto()


@dataclass(frozen=True, slots=True)
class SandboxPolicy:
    rules: Mapping[Path, Access]
    """Access by path. A rule covers all descendants and the deepest rule applies.

    Other paths are read-only.
    """
    withheld_variables: tuple[str, ...]
    """The names of the variables to remove."""
    variables: Mapping[str, str]
    """The variables to set, inside the sandbox only."""
    has_network: bool

    def list_effective_rules(self) -> list[tuple[Path, Access]]:
        """Return the rules for real paths whose access differs from their parent's, ancestors first."""
        rules = sorted((path, access) for path, access in self.rules.items() if not path.is_symlink())
        return [(path, access) for path, access in rules if access is not self.get_access(path.parent)]

    def build_allow_list(self) -> dict[Path, Access]:
        """Return equivalent rules for a sandbox in which a path with no rule is hidden.

        A hidden directory with a rule below it is omitted, and its siblings are listed.
        """
        private_rules = dict.fromkeys(map(Path, filter(os.path.isdir, PRIVATE_DIRECTORIES)), Access.NONE)
        resolver_rules = dict.fromkeys(filter(Path.exists, [Path("/etc/resolv.conf").resolve()]), Access.READ)
        policy = replace(self, rules={**private_rules, **resolver_rules, **self.rules})
        rules = dict(policy.list_effective_rules())
        ancestors = {parent for path in rules for parent in path.parents}
        omitted_paths = {
            path for path, access in rules.items() if access is Access.NONE and path in ancestors
        }
        omitted_paths |= {path for path in private_rules if policy.get_access(path) is Access.NONE}
        expanded_directories = {parent for path in omitted_paths for parent in path.parents}
        expanded_directories = {
            path for path in expanded_directories if policy.get_access(path) is Access.READ
        }
        for directory in expanded_directories:
            with suppress(OSError):
                siblings = (path for path in directory.iterdir() if path.exists() and not path.is_symlink())
                rules = dict.fromkeys(siblings, Access.READ) | rules
        # A sandbox mounts these itself.
        removed_paths = omitted_paths | expanded_directories | {Path("/dev"), Path("/proc")}
        return {path: access for path, access in rules.items() if path not in removed_paths}

    def list_paths(self, access: Access) -> list[str]:
        return [str(path) for path, rule_access in self.list_effective_rules() if rule_access is access]

    def get_access(self, path: Path) -> Access:
        return next(
            (self.rules[ancestor] for ancestor in (path, *path.parents) if ancestor in self.rules),
            Access.READ,
        )


def build_policy(
    env: Mapping[str, str],
    options: SandboxOptions,
    *,
    directory: Path,
    secrets: Path,
    worktree: WorktreeAccess | None,
    readable: Sequence[Path] = (),
    writable: Sequence[Path] = (),
    secret_names: Collection[str] = (),
    allowed_names: Collection[str] = (),
    task_env: Mapping[str, str] | None = None,
) -> SandboxPolicy:
    """Return the policy for a process that runs in `directory` with `env` and the user's `options`.

    `readable` and `writable` list additional accessible paths, and `directory` is read-only unless it is also
    in `writable`. `worktree` describes the access that the process's worktree needs, if there is one.
    `secrets` is the secrets directory of Watchbill's home. Variables in `secret_names` are removed, and those
    that match `allowed_names` are preserved. `task_env` is set inside the sandbox.
    """
    allowed_patterns = (*options.allow_env, *allowed_names)
    secret_variable_names = credentials.list_secret_variables(env, secret_names)
    withheld_names = [
        name
        for name in secret_variable_names
        if not any(fnmatchcase(name, entry) for entry in allowed_patterns)
    ]
    homes = _list_homes(env)
    visible_paths, stores = toolchains.find_toolchains(env, homes)
    repository = list_repository_paths(directory)
    build_root = Home(secrets.parent).build_root
    cache = _create_cache(build_root, repository[-1] if repository else directory)
    visible_paths += [worktree.root, worktree.support_directory] if worktree else []
    own_root = worktree.root if worktree else directory
    checkout = worktree.checkout if worktree else find_checkout(directory)
    if checkout != own_root and not contains_home(checkout, env):
        visible_paths.append(checkout)
        stores += (path for path in _find_secret_files(checkout) if not path.is_relative_to(own_root))
    stores += _find_git_secrets(repository[-1] if repository else checkout / ".git")
    allowed_files = [
        Path(env[name])
        for name in secret_variable_names
        if name not in withheld_names and os.path.isabs(env[name])
    ]
    # A later layer replaces an earlier one's rule for the same path.
    layers = (
        (
            Access.NONE,
            [*homes, secrets.parent, build_root, *credentials.list_credential_stores(env, withheld_names)],
        ),
        (
            Access.READ,
            [*visible_paths, *_list_installation_paths(), *repository, *_list_alternates(repository)],
        ),
        (Access.NONE, stores),
        (Access.READ, [directory, *readable, *allowed_files, *_expand_paths(options.allow_read, env)]),
        (Access.WRITE, [cache, *writable, *_expand_paths(options.allow_write, env)]),
        (Access.READ, list_dot_git_paths(own_root)),
        (Access.NONE, [secrets]),
    )
    rules = {
        variant: access
        for access, paths in layers
        for path in filter(os.path.exists, paths)
        for variant in (Path(os.path.realpath(path.parent), path.name), path.resolve())
        if access is not Access.NONE or variant == path.resolve() != Path("/")
    }
    variables = {name: str(cache / subdirectory) for name, subdirectory in _CACHE_VARIABLES.items()}
    if any((entry / "pnpm-lock.yaml").exists() for entry in (directory, own_root)):
        variables |= dict.fromkeys(_PNPM_STORE_VARIABLES, str(cache / "pnpm-store"))
    for name, location in _INSTALLED_VARIABLES.items():
        if name not in env and (path := resolve_paths(env, location)[0]).is_dir():
            variables[name] = str(path)
    return SandboxPolicy(
        rules,
        tuple(withheld_names),
        variables | merge_shell_variables(task_env or {}, worktree),
        options.network,
    )


def build_turn_policy(
    request: TurnRequest,
    *,
    readable: Sequence[Path] = (),
    writable: Sequence[Path] = (),
    allowed_names: Collection[str] = (),
) -> SandboxPolicy:
    """Return the policy of the agent's shell for `request`.

    `readable` and `writable` list additional accessible paths, and `writable` must include the agent's write
    root. Environment variables that match `allowed_names` are preserved.
    """
    program = find_program((request.spec.command or (request.spec.type,))[0], request.env)
    installation = [toolchains.find_installation(Path(program).resolve().parent, ())] if program else []
    return build_policy(
        request.env,
        request.sandbox_options,
        directory=request.workspace,
        secrets=request.secrets,
        worktree=request.worktree,
        readable=[
            *readable,
            request.outputs,
            get_session_directory(request),
            request.secrets.parent / "missions" / request.turn_directory.parent.name,
            *(path for path in installation if path not in _list_homes(request.env)),
        ],
        writable=[*writable, *map(Path, request.spec.writable)],
        secret_names=list_backend_secret_variables(request.spec),
        allowed_names=allowed_names,
        task_env=request.task_env,
    )


def contains_home(directory: Path, env: Mapping[str, str]) -> bool:
    return any(home.is_relative_to(directory.resolve()) for home in _list_homes(env))


def _list_homes(env: Mapping[str, str]) -> list[Path]:
    homes = [resolve_paths(env, "HOME")[0]]
    with suppress(KeyError):
        homes.append(Path(pwd.getpwuid(os.getuid()).pw_dir))
    return [home for home in dict.fromkeys(path.resolve() for path in homes) if home != Path("/")]


def _list_installation_paths() -> list[Path]:
    """Return the paths of the Watchbill package and its interpreter's library, which `watchbill tool` and
    projects with the same interpreter need.
    """
    package = Path(__file__).parents[1]
    return [package.parent if package.parent.name == "engine" else package, Path(sys.base_prefix) / "lib"]


def _create_cache(build_root: Path, project: Path) -> Path:
    """Create and return the cache directory of `project` under `build_root`.

    No unsandboxed process reads the cache, so nothing that an agent writes there can escape the sandbox.
    """
    digest = hashlib.sha256(os.fsencode(project.resolve())).hexdigest()[:16]
    (cache := build_root / "caches" / digest).mkdir(parents=True, exist_ok=True)
    return cache


def _expand_paths(paths: Iterable[str], env: Mapping[str, str]) -> list[Path]:
    return [
        resolve_paths(env, f"HOME{path[1:]}")[0] if path.startswith("~") else Path(path) for path in paths
    ]


def _find_secret_files(checkout: Path) -> Iterator[Path]:
    """Yield the credential files in `checkout`, down to `_SECRET_SEARCH_DEPTH`.

    A worktree has its own copies of the credential files that the project needs.
    """
    for directory, children, files in os.walk(checkout):
        is_deep = len(Path(directory).relative_to(checkout).parts) >= _SECRET_SEARCH_DEPTH
        children[:] = [] if is_deep else [name for name in children if name not in (".git", "node_modules")]
        names = filter(credentials.is_credential_file_name, files)
        yield from (Path(directory, name) for name in names)


def _find_git_secrets(git_directory: Path) -> list[Path]:
    patterns = ("config", "modules/*/config", "modules/*/*/config", "modules/*/*/*/config")
    configs = (path for pattern in patterns for path in git_directory.glob(pattern))
    return [*filter(_has_secret_remote, configs), git_directory / "git-crypt"]


def _has_secret_remote(config: Path) -> bool:
    return config.is_file() and credentials.has_secret_value(config.read_text("utf-8", errors="replace"))


def _list_alternates(repository: Sequence[Path]) -> list[Path]:
    with suppress(OSError, IndexError):
        objects = repository[-1] / "objects"
        return [
            objects / line for line in os.fsdecode((objects / "info/alternates").read_bytes()).splitlines()
        ]
    return []
