"""Digests that the ledger stores in order to recognize a repeated request or check."""

from collections.abc import Mapping
from hashlib import blake2s

from watchbill.core.model.ids import ID_BYTES

# A request that is repeated after an upgrade must have the same digest. So each record type is hashed under
# the type name and keys of ledger format 1, whatever its identifiers are now. `key:field` maps a renamed
# field. A `Task` omits the fields that an agent's graph cannot set.
_HASHED_FORMS: Mapping[str, tuple[str, str]] = {
    "MailboxAddress": ("Address", "run box:mailbox_id"),
    "DelegationRequest": ("Order", "agent prompt description model"),
    "Task": (
        "Task",
        "id title kind target description backend dependencies priority criteria checks context idempotent "
        "limits reviewer for_each item when runs_on approval always finished",
    ),
    "Check": ("Check", "name command"),
    "ForEach": ("ForEach", "items task"),
    "Limits": ("Limits", "retries idle_timeout tool_timeout max_runtime max_steps max_stalled_restarts"),
}


def compute_digest(*parts: object) -> str:
    return blake2s(_format_value(parts).encode(errors="replace"), digest_size=2 * ID_BYTES).hexdigest()


def _format_value(value: object) -> str:
    """Return the `repr` of `value`, with each record whose type is in `_HASHED_FORMS` in its fixed form."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_format_value, value))}{',' if len(value) == 1 else ''})"
    if not (hashed_form := _HASHED_FORMS.get(type(value).__name__)):
        return repr(value)
    type_name, entries = hashed_form
    fields = (
        f"{entry.partition(':')[0]}={_format_value(getattr(value, entry.rpartition(':')[2]))}"
        for entry in entries.split()
    )
    return f"{type_name}({', '.join(fields)})"
