"""The Python API that docs/python.md documents.

Its names are strings here, so that a rename tool does not change them.
"""

import inspect
from pkgutil import resolve_name
from typing import get_args, get_type_hints

from pydantic import TypeAdapter

from tests.support.public_interface.field_paths import list_field_paths

_METHODS = (
    *("run", "submit", "wait", "start_mission", "new_session", "send", "perform"),
    *("status", "runs", "why", "inbox", "report", "sessions", "groups", "schedules"),
    *("pause", "stop", "resume", "retry", "resolve", "approve", "answer", "reset"),
)


def list_names():
    for name in resolve_name("watchbill:__all__"):
        resolve_name(f"watchbill:{name}")
        yield f"python watchbill.{name}"
    for name in ("Engine", "connect"):
        yield from _list_parameters(f"python watchbill.{name}", resolve_name(f"watchbill:{name}"))
    for name in _METHODS:
        yield from _list_method_names(name)
    yield from (f"python watchbill.Call .{name}" for name in get_type_hints(resolve_name("watchbill:Call")))
    for path in ("watchbill.Graph", "watchbill.graphs.schema.GraphTask", *_list_request_paths()):
        yield f"python {path}"
        yield from (f"python {path} .{name}" for name in resolve_name(path).model_fields)


def _list_request_paths():
    module_name = "watchbill.runtime.requests"
    base = resolve_name(f"{module_name}:Request")
    classes = inspect.getmembers(resolve_name(module_name), inspect.isclass)
    return [f"{module_name}.{name}" for name, request_class in classes if issubclass(request_class, base)]


def _list_method_names(name):
    method, prefix = resolve_name(f"watchbill:Engine.{name}"), f"python watchbill.Engine.{name}"
    yield prefix
    yield from _list_parameters(prefix, method)
    schema = TypeAdapter(method.__annotations__["return"]).json_schema(by_alias=False, mode="serialization")
    yield from (f"{prefix} returns {path}" for path in list_field_paths(schema))


def _list_parameters(prefix, function):
    """Yield `prefix` with each parameter of `function`.

    A required positional parameter is listed by index, since the manual never passes one by name.
    """
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    for index, parameter in enumerate(parameters, 1):
        if parameter.kind is parameter.VAR_KEYWORD:
            (options_type,) = get_args(parameter.annotation)
            yield from (f"{prefix} {key}=" for key in options_type.__annotations__)
        elif parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not parameter.empty:
            yield f"{prefix} {parameter.name}="
        else:
            yield f"{prefix} <{index}>"
