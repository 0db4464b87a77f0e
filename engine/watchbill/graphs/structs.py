"""Base classes of the per-task structs of a run, which msgspec constructs and serializes in C.

The ledger omits fields that have their default value, so changing a default requires a migration. The garbage
collector does not track these structs, so they must not be part of a reference cycle.
"""

from collections.abc import Mapping

from msgspec import Struct


class MutableStruct(Struct, eq=False, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A mutable struct that compares by identity."""


class FrozenStruct(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """An immutable struct that compares by value."""


def to_builtin_type(value: object) -> object:
    """Convert `value` to a plain `str` or `dict`. msgspec cannot encode subclasses of built-in types, which a
    caller's inputs may be.
    """
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise NotImplementedError(f"cannot encode a value of type {type(value).__name__}")
