"""Conversion of the JSON that release 0.1.0 wrote for a turn, which a worker keeps across an upgrade.

Each function returns a value in the current format unchanged.
"""

from typing import Any

from watchbill.ledger.migrations.key_renaming import Converter, build_renamer
from watchbill.ledger.migrations.renamed_keys import convert_turn


def _add_defaults(convert_record: Converter, **defaults: object) -> Converter:
    """Return a converter that applies `convert_record`, and adds `defaults` to a JSON object."""
    return lambda record: defaults | convert_record(record) if isinstance(record, dict) else record


_convert_source = _add_defaults(
    build_renamer(back="push_ref", message="commit_message"), infers_setup=False, is_setup_sandboxed=False
)
_convert_command = _add_defaults(build_renamer(confined="is_sandboxed", keys="secret_names"), is_strict=False)
convert_turn_spec = build_renamer(
    turn=("turn", convert_turn),
    agent=("agent", build_renamer(folder="turn_directory", form="role_config")),
    command=("command", _convert_command),
    tree="worktree_name",
    source=("source", _convert_source),
    last_check="is_last_check",
)

_convert_end_event = build_renamer(
    ending="result",
    status="exit_status",
    ran="runtime_seconds",
    unreached="has_failed_tool_call",
    forced="was_force_killed",
    found=("step_result", build_renamer(onto="target_commit", moved="has_target_moved")),
)
convert_result = build_renamer(
    report=("event", _convert_end_event),
    source=("source", _convert_source),
    overflowed="exceeded_output_limit",
)


def convert_progress(progress: Any) -> Any:
    return convert_turn({"vitals": progress})["progress"]
