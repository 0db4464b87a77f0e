"""Encoding and decoding of the JSON records in `body` columns."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

from msgspec import DecodeError, json

from watchbill.errors import UnavailableError
from watchbill.graphs.structs import to_builtin_type

T = TypeVar("T")


class CorruptRecordError(UnavailableError):
    """The error for a missing or undecodable record of one run. No other run is affected."""

    def __init__(self, run_id: str, description: str) -> None:
        super().__init__(
            "DAMAGED_RECORD",
            f"run {run_id} is quarantined: {description}; "
            f"`watchbill reset {run_id}` stops the run and repairs the recoverable records",
        )
        self.run_id = run_id
        self.description = description


encode_record = json.Encoder(enc_hook=to_builtin_type).encode


def try_decode_record(record_type: type[T], body: bytes | None) -> T | None:
    """Decode `body` as `record_type`. Return None if it is missing or corrupt."""
    with suppress(CorruptRecordError):
        return decode_record(record_type, body, "")
    return None


def decode_record(record_type: type[T], body: bytes | None, run_id: str) -> T:
    return decode_records(record_type, [body or b""], run_id)[0]


def decode_records(record_type: type[T], bodies: Iterable[bytes], run_id: str) -> list[T]:
    try:
        return [*map(json.Decoder(record_type, strict=False).decode, bodies)]
    except DecodeError:
        description = f"a {record_type.__name__.lower()} record in the ledger is missing or corrupt"
        raise CorruptRecordError(run_id, description) from None
