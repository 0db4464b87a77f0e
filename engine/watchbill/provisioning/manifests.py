"""The fingerprint of the files that `setup` depends on."""

import hashlib
import os
import posixpath
import re
from pathlib import Path

from watchbill.git.command import Git

_MANIFEST_NAME_PATTERN = re.compile(
    r"package\.json|npm-shrinkwrap\.json|pnpm-workspace\.yaml|\.npmrc|\.yarnrc(\.yml)?|\.pnpmfile\.[cm]js"
    r"|pyproject\.toml|setup\.(py|cfg)|Pipfile|uv\.toml|\.python-version|environment\.ya?ml|pixi\.toml"
    r"|.*(requirements|constraints).*\.(txt|in)"
    r"|Cargo\.toml|go\.(mod|sum|work)|Gemfile|.+\.gemspec|composer\.json|mix\.exs|pubspec\.yaml"
    r"|pom\.xml|(build|settings)\.gradle(\.kts)?|.+\.csproj|Package\.(swift|resolved)|deno\.jsonc?"
    r"|.+[.-]lock(b|\.json|\.yaml|\.toml)?"
)
_LOCK_FILE_PATTERN = re.compile(
    r"([.-]lock(b|\.json|\.yaml|\.toml)?|npm-shrinkwrap\.json|go\.sum|Package\.resolved)$"
)
_PATH_TOKEN_PATTERN = re.compile(r"[\w./-]+")


def compute_fingerprint(git: Git, prefix: str, command: str) -> str:
    """Return a hash of `command`, all manifests and lock files that `git` lists, and the files that `command`
    or its shell scripts reference relative to the workspace `prefix`.
    """
    paths = set(git.read_fields("ls-files", "-z", "--cached", "--others", "--exclude-standard"))

    def list_referenced_paths(text: str) -> set[str]:
        return paths & {
            posixpath.normpath(posixpath.join(prefix, token)) for token in _PATH_TOKEN_PATTERN.findall(text)
        }

    referenced_paths = list_referenced_paths(command)
    for script in [path for path in referenced_paths if path.endswith(".sh")]:
        referenced_paths |= list_referenced_paths(os.fsdecode(_read_regular_file(git.directory / script)))
    digest = hashlib.sha256(os.fsencode(command))
    for path in sorted(referenced_paths | set(filter(is_manifest, paths))):
        digest.update(os.fsencode(path) + hashlib.sha256(_read_regular_file(git.directory / path)).digest())
    return digest.hexdigest()


def is_manifest(path: str) -> bool:
    directory, _, name = path.rpartition("/")
    parent_name = directory.rpartition("/")[2]
    return (
        parent_name == "requirements"
        or (parent_name == "patches" and name.endswith(".patch"))
        or bool(_MANIFEST_NAME_PATTERN.fullmatch(name))
    )


def is_lock_file(path: str) -> bool:
    return bool(_LOCK_FILE_PATTERN.search(path))


def _read_regular_file(path: Path) -> bytes:
    return path.read_bytes() if os.path.isfile(path) else b""
