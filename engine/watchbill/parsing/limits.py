"""Input size limits. Each limit is checked before the work that it bounds."""

import re

KIB = 1024
MIB = 1024 * KIB

MAX_GRAPH_BYTES = 64 * MIB
MAX_TASK_COUNT = 200_000
MAX_SUBGRAPH_DEPTH = 16
MAX_ITERATION_COUNT = 10_000
MAX_SCHEMA_BYTES = 64 * KIB
MAX_FIELD_DEPTH = 32
"""The maximum number of keys in the path of an output's field."""
MAX_SUBMITTED_TASK_COUNT = 1000
"""The maximum number of tasks in a graph that an agent submits."""
MAX_GROUP_MEMBER_COUNT = 8
MAX_AGENT_COUNT = 1024
MAX_AGENT_BYTES = 256 * KIB
MAX_SETTINGS_BYTES = 256 * KIB
MAX_PERSONA_BYTES = 64 * KIB
MAX_TOTAL_PERSONA_BYTES = 16 * MIB
MAX_NESTING_DEPTH = 64
MAX_ARGUMENT_BYTES = 120 * KIB
"""The maximum size of a command or an input. Linux limits an argument or environment variable to 128 KiB."""
INVALID_ARGUMENT_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")


def format_size(byte_count: int) -> str:
    return f"{byte_count // MIB} MiB" if byte_count >= MIB else f"{byte_count // KIB} KiB"
