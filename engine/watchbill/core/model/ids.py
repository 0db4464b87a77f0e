"""Derivation of ticket and session ids from the run id, which is the only random id."""

from hashlib import blake2s

ID_BYTES = 6
_ID_MODULUS: int = 256**ID_BYTES
_STRIDE = 0x9E3779B97F4B  # Odd, so that no two tickets of a run share an id.
_INVERSE: int = pow(_STRIDE, -1, _ID_MODULUS)


def derive_ticket_id(run_id: str, seq: int) -> str:
    return f"{(int(run_id, 16) + (seq + 1) * _STRIDE) % _ID_MODULUS:0{2 * ID_BYTES}x}"


def derive_ticket_seq(run_id: str, ticket_id: str) -> int:
    return (int(ticket_id, 16) - int(run_id, 16)) * _INVERSE % _ID_MODULUS - 1


def derive_session_id(run_id: str, number: int) -> str:
    return blake2s(f"{run_id}/{number}".encode(), digest_size=ID_BYTES).hexdigest()
