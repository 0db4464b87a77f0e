"""Changes that must not be merged unless `protect` exempts their path."""

import os
import posixpath
import re
from collections.abc import Sequence
from functools import cached_property

from pathspec import GitIgnoreSpec

from watchbill.verification.diff import ABSENT_MODE, REGULAR_MODES, SYMLINK_MODE, Diff

MAX_FILE_BYTES = 50_000_000

_SECRET_NAME_PATTERN = re.compile(
    r"\.env([._-].+)?|.+\.env|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.+\.(p12|pfx|jks|keystore|ppk)"
    r"|[._]netrc|\.pgpass|\.pypirc|\.git-credentials|\.dev\.vars",
    re.IGNORECASE,
)
_SECRET_PATH_PATTERN = re.compile(
    r"(^|/)(\.aws/credentials|\.docker/config\.json|\.kube/config|\.(cargo|gem)/credentials(\.toml)?"
    r"|application_default_credentials\.json|credentials\.tfrc\.json)$"
)
# Projects commit these on purpose, with settings that are not secret.
_SHARED_DOTENV_NAME_PATTERN = re.compile(r"\.env[._-](test|testing|ci|dev|development)|(test|ci)\.env")
_TEMPLATE_NAME_PATTERN = re.compile(
    r"(^|[._-])(example|sample|template|tmpl|tpl|dist|defaults?|schema)($|[._-])|\.([cm]?[jt]s|py|md)$",
    re.IGNORECASE,
)
# A header alone also occurs in code that parses keys, so key material must follow it.
_PRIVATE_KEY_PATTERN = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\n|[\w-]+: .*)*([A-Za-z0-9+/]{40,})"
)
_PRIVATE_KEY_FILE_PATTERN = re.compile(r"\s*-----BEGIN [A-Z ]*PRIVATE KEY")
_REGISTRY_TOKEN_PATTERN = re.compile(r"(?:_authToken|_auth|_password)\s*=\s*([^\s$]\S*)")
_SECRET_ASSIGNMENT_PATTERN = re.compile(
    r"""(?:TOKEN|SECRET|PASSWORD|PASSWD|_KEY)=["']?([^\s"'$`~./][^\s"']*)""", re.IGNORECASE
)
_FILTER_LINE_PATTERN = re.compile(r"(?m)^(?!#)(.*[ \t][-!]?filter\b(?!=lfs\b).*?)\s*$")
_TOKEN_BY_FILE_NAME = {".npmrc": _REGISTRY_TOKEN_PATTERN, ".envrc": _SECRET_ASSIGNMENT_PATTERN}


class ProtectionMatcher:
    def __init__(self, patterns: Sequence[str], prefix: str) -> None:
        """Store the gitignore `patterns`, which are relative to the repository directory `prefix`."""
        self._patterns = patterns
        self._prefix = prefix

    def match_patterns(self, path: str) -> bool | None:
        """Return True if the patterns protect `path`, False if they exempt it, and None if none matches."""
        if not self._patterns:
            return None
        # A path outside the workspace starts with "..", which no anchored pattern matches.
        return self._spec.check_file(posixpath.relpath(f"/{path}", f"/{self._prefix}")).include

    @cached_property
    def _spec(self) -> GitIgnoreSpec:
        return GitIgnoreSpec.from_lines(self._patterns)


def is_secret_name(path: str) -> bool:
    name = posixpath.basename(path)
    return bool(
        _SECRET_NAME_PATTERN.fullmatch(name) or _SECRET_PATH_PATTERN.search(path)
    ) and not _TEMPLATE_NAME_PATTERN.search(name)


def find_secrets(path: str, text: str) -> set[str]:
    """Return the private keys and registry tokens in `text`, the content of `path`."""
    name = posixpath.basename(path)
    if _PRIVATE_KEY_FILE_PATTERN.match(text) and not _TEMPLATE_NAME_PATTERN.search(name):
        return {text}
    tokens = _TOKEN_BY_FILE_NAME[name].findall(text) if name in _TOKEN_BY_FILE_NAME else []
    return {*_PRIVATE_KEY_PATTERN.findall(text), *tokens}


def find_builtin_violation(diff: Diff, path: str) -> str | None:
    """Return the reason why the change to `path` in `diff` is protected regardless of the task's checks, or
    None.
    """
    new_mode = diff.modes[path][1]
    is_shared_dotenv = not diff.is_added(path) and _SHARED_DOTENV_NAME_PATTERN.fullmatch(
        posixpath.basename(path)
    )
    if is_secret_name(path) and new_mode != ABSENT_MODE and not is_shared_dotenv:
        return "a secret file"
    if new_mode == SYMLINK_MODE and _is_link_outside(diff, path):
        return "a link out of the repository"
    if posixpath.basename(path) == ".gitattributes" and _has_filter_changes(diff, path):
        return "a file that assigns git filters"
    if new_mode in REGULAR_MODES:
        secrets = find_secrets(path, diff.read_new_text(path, MAX_FILE_BYTES))
        if secrets and secrets - find_secrets(path, diff.read_old_text(path)):
            return "a file with a private key or token"
    return None


def _has_filter_changes(diff: Diff, path: str) -> bool:
    """Return whether `diff` changes the filter lines of `path`.

    Git LFS, which neither redacts nor encrypts, is exempt.
    """
    old_lines, new_lines = (
        _FILTER_LINE_PATTERN.findall(text) for text in (diff.read_old_text(path), diff.read_new_text(path))
    )
    return old_lines != new_lines


def _is_link_outside(diff: Diff, path: str) -> bool:
    root, link = diff.root.resolve(), diff.root / path
    if not link.is_symlink():
        return False
    target = os.readlink(link)
    # An absolute target, or one that leaves the worktree and re-enters it, is wrong in any other checkout.
    lexical_target = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
    resolved_target = os.path.relpath(os.path.realpath(link), root)
    return any(
        target_path.split("/")[0] in ("", "..", ".git") for target_path in (lexical_target, resolved_target)
    )
