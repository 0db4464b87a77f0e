"""Hints that name the `sandbox` setting that probably caused a sandboxed command to fail."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from watchbill.backends.sandbox_policy import Access, SandboxPolicy
from watchbill.formatting import format_list

_NETWORK_ERROR = re.compile(
    r"(?i)network is unreachable|ENETUNREACH|EAI_AGAIN|ENOTFOUND|ECONNREFUSED|connection refused|dns error"
    r"|name resolution|name or service not known|could ?n.t (resolve|connect)|could not (resolve|connect)"
    r"|failed to connect|UnknownHostException|no such host|nodename nor servname"
)
_WRITE_ERROR = re.compile(r"(?i)read-only file system|EROFS|operation not permitted")
_AUTHENTICATION_ERROR = re.compile(r"(?i)\b(E401|ENEEDAUTH|401 Unauthorized|permission denied \(publickey)")
_PATH = re.compile(r"""(?<![\w.])/[^\s'"`:,;)\]]+""")
_MAX_PATHS = 200
_POLICY_FILE = "sandbox.json"


def save_policy(turn_directory: Path, policy: SandboxPolicy) -> None:
    """Write `policy` to `turn_directory` for `explain_failure`, which may run after an engine restart."""
    rules = {str(path): access.name for path, access in policy.rules.items()}
    (turn_directory / _POLICY_FILE).write_text(
        json.dumps([rules, policy.withheld_variables, policy.has_network])
    )


def was_sandboxed(turn_directory: Path) -> bool:
    return (turn_directory / _POLICY_FILE).is_file()


def explain_failure(turn_directory: Path, output: str) -> str:
    """Return a hint to append to a failure message, or "" if `output` does not implicate the sandbox policy
    saved in `turn_directory`.
    """
    if not was_sandboxed(turn_directory):
        return ""
    rules, withheld_names, has_network = json.loads((turn_directory / _POLICY_FILE).read_bytes())
    policy = SandboxPolicy(
        {Path(path): Access[name] for path, name in rules.items()}, withheld_names, {}, has_network
    )
    causes = list(_list_causes(output, policy))
    return f"\nThe sandbox may be the cause. In watchbill.yaml, {'; '.join(causes)}." if causes else ""


def _list_causes(output: str, policy: SandboxPolicy) -> Iterator[str]:
    if not policy.has_network and _NETWORK_ERROR.search(output):
        yield "`sandbox.network: true` allows access to the network and to local servers"
    if _WRITE_ERROR.search(output):
        yield "`sandbox.allowWrite` makes a path writable"
    paths = [path.rstrip(".") for path in dict.fromkeys(_PATH.findall(output))][-_MAX_PATHS:]
    hidden_paths = [
        path
        for path in paths
        if os.path.exists(path) and policy.get_access(Path(path).resolve()) is Access.NONE
    ]
    if hidden_paths:
        yield f"`sandbox.allowRead` can expose {format_list(hidden_paths, 3)}"
    elif _AUTHENTICATION_ERROR.search(output):
        yield "`sandbox.allowRead` can expose a credentials file such as ~/.npmrc"
    if names := sorted(set(policy.withheld_variables).intersection(re.findall(r"\w+", output))):
        yield f"`sandbox.allowEnv` can pass {format_list(names, 3)}"
