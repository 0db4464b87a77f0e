"""Reads a whole ledger into plain values. Both release 0.1.0 and the current code import this module."""

import dataclasses
from enum import Enum

import msgspec
from sqlalchemy import MetaData, select

TYPE_KEY = "__type__"
"""The key under which a decoded record has the name of its class."""


def read_rows(transaction):
    """Return every row that the context manager `transaction` sees, by table name and primary key."""
    with transaction as connection:
        (metadata := MetaData()).reflect(connection)
        return {
            table.name: {
                tuple(row[column.name] for column in table.primary_key): dict(row)
                for row in connection.execute(select(table)).mappings()
            }
            for table in metadata.tables.values()
        }


def decode_body(record_type, body):
    """Return the JSON `body` as `record_type` reads it."""
    return _to_plain(msgspec.json.decode(body, type=record_type, strict=False))


def _to_plain(value):
    if isinstance(value, msgspec.Struct):
        names = value.__struct_fields__
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        return {str(key): _to_plain(element) for key, element in value.items()}
    elif isinstance(value, list | tuple):
        return [*map(_to_plain, value)]
    else:
        return value.value if isinstance(value, Enum) else value
    return {TYPE_KEY: type(value).__name__, **{name: _to_plain(getattr(value, name)) for name in names}}
