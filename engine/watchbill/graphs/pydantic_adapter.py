"""An adapter that lets a pydantic model have fields that msgspec serializes."""

from typing import Annotated, TypeVar

import msgspec
from pydantic import GetPydanticSchema
from pydantic_core import CoreSchema, core_schema

from watchbill.graphs.structs import to_builtin_type

T = TypeVar("T")


def _build_core_schema(field_type: type, _handler: object) -> CoreSchema:
    serializer = core_schema.plain_serializer_function_ser_schema(
        lambda value: msgspec.to_builtins(value, enc_hook=to_builtin_type)
    )
    return core_schema.no_info_plain_validator_function(
        lambda value: value if isinstance(value, field_type) else msgspec.convert(value, field_type),
        json_schema_input_schema=core_schema.dict_schema(),  # For the OpenAPI document.
        serialization=serializer,
    )


MsgspecField = Annotated[T, GetPydanticSchema(_build_core_schema)]
