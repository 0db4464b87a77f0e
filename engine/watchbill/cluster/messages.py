"""The messages between an engine and a worker. Temporal stores them all, so all content is `Ciphertext`.

Their JSON keys, like the names of queues, workflows, activities, updates and signals, are a wire format that
must not change: open workflows outlive an upgrade, and a worker of any release must be able to report its
version.
"""

from collections.abc import Callable
from dataclasses import field
from typing import TypeVar, cast, dataclass_transform

from pydantic import ConfigDict
from pydantic.dataclasses import dataclass

from watchbill.core.model.outcome import Usage
from watchbill.core.model.turn import TurnProgress

T = TypeVar("T")
Ciphertext = str
ENGINE_TASK_QUEUE = "watchbill-engines"
"""The task queue on which engines run the workflows. Workers run only activities."""
MAX_CHUNK_LENGTH = 400_000
"""The approximate ciphertext length per message.

Temporal warns about a payload over 512 KiB, and rejects 2 MB.
"""
LOG_FILES = ("stdout", "stderr")
PLACEMENT_UPDATE = "placement"
RESULT_FILE = "result"
"""The file that a worker writes last in a turn directory."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def define_message(**wire_keys: str) -> Callable[[type[T]], type[T]]:
    """Return a decorator that makes a class a frozen dataclass.

    `wire_keys` maps field names, including those of nested standard dataclasses, to their JSON keys. Any
    other field's key is its name.
    """
    config = ConfigDict(
        alias_generator=lambda name: wire_keys.get(name, name), validate_by_name=True, serialize_by_alias=True
    )
    return cast("Callable[[type[T]], type[T]]", dataclass(frozen=True, slots=True, config=config))


def get_label_queue(label: str) -> str:
    return f"watchbill-label-{label}"


def get_worker_queue(worker_id: str) -> str:
    return f"watchbill-host-{worker_id}"


@define_message(response_seconds="silence")
class WorkerTimeouts:
    response_seconds: float
    """The time for which a worker may be unresponsive before it counts as lost."""

    @property
    def heartbeat_seconds(self) -> float:
        """The heartbeat timeout, after which an activity is requeued to wait for its worker."""
        return min(max(self.response_seconds / 6, 3), 20)


@define_message(run_id="run", turn_id="turn")
class TurnRef:
    """The identifiers of the turn that a message refers to."""

    run_id: str
    turn_id: str


@define_message(turn_ref="about", pinned_worker_id="pinned", timeouts="patience")
class Route:
    """The routing parameters of a turn's offer."""

    turn_ref: TurnRef
    label: str
    pinned_worker_id: str | None
    """The only worker that may run the turn, if the turn needs state from an earlier turn on that worker."""
    timeouts: WorkerTimeouts


@define_message(public_key="key")
class WorkerInfo:
    """The identity that a worker returns when it accepts an offer."""

    id: str
    public_key: str
    """The hex-encoded key with which to encrypt payloads for this worker."""
    version: str


@define_message(worker="host", has_payload="ordered")
class Placement:
    worker: WorkerInfo | None
    """The worker that accepted the turn, or None if the turn's pinned worker is lost."""
    has_payload: bool
    """Whether an engine has already sent the turn's payload."""


@define_message(turn_ref="about", ciphertext="piece", previous_digests="earlier")
class PayloadChunk:
    """One chunk of a turn's encrypted payload."""

    turn_ref: TurnRef
    ciphertext: Ciphertext
    previous_digests: list[str] = field(default_factory=list)
    """The digests of the preceding chunks, in order."""


@define_message(
    progress="vitals",
    log_sizes="sizes",
    runtime_seconds="ran",
    idle_seconds="idle",
    is_in_tool_call="tool_open",
    step_count="steps",
)
class Heartbeat:
    """The heartbeat details of a running turn."""

    progress: TurnProgress
    usage: Usage | None
    log_sizes: dict[str, int]
    """The size of each log in bytes, by file name."""


@define_message(turn_ref="about", grace_seconds="grace")
class StopRequest:
    turn_ref: TurnRef
    grace_seconds: float | None


@define_message(turn_ref="about", public_key="key")
class ReadRequest:
    turn_ref: TurnRef
    offsets: dict[str, int]
    """The number of bytes that the engine already has, by file name."""
    public_key: str
    """The engine's key, with which to encrypt the response."""


@define_message(offset="start", has_more="more")
class FileChunk:
    name: str
    offset: int
    content: Ciphertext
    has_more: bool


@define_message(run_id="run", should_delete_files="done")
class KillRunRequest:
    run_id: str
    should_delete_files: bool
    """Whether the run's files on the worker will never be requested again."""
