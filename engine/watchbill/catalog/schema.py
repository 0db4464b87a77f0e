"""The schema of an agent file.

Omitted keys come from the built-in agent with the same id, else from the defaults.
"""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from watchbill.catalog.generation import Capability, Model
from watchbill.catalog.tool_grants import is_delegation_tool
from watchbill.formatting import quote_value
from watchbill.parsing.scalar_types import (
    UNAMBIGUOUS_INTEGER,
    Boolean,
    Duration,
    InvalidValueError,
    Name,
    OneOrMany,
    Text,
    build_choice_validator,
)
from watchbill.parsing.strict_model import StrictModel

_ID_PATTERN = "[a-z][a-z0-9-]{0,57}"
_LABEL_PATTERN = "[A-Za-z0-9._-]{1,64}"

Continuation = Literal["optional", "one-shot"]


def _validate_id(name: str) -> str:
    if not re.fullmatch(_ID_PATTERN, name):
        remediation = "use up to 58 lower-case letters, digits and dashes, starting with a letter"
        raise InvalidValueError("BAD_ID", f"{quote_value(name)} cannot be an id; {remediation}")
    return name


def validate_label(name: str) -> str:
    if not re.fullmatch(_LABEL_PATTERN, name):
        remediation = "use up to 64 letters, digits, dots, dashes and underscores"
        raise InvalidValueError("BAD_LABEL", f"{quote_value(name)} cannot be a worker's label; {remediation}")
    return name


def _validate_extra_tool(name: str) -> str:
    if not re.fullmatch(r"[\w.:*-]+(\([^()]*\))?", name):  # A backend may join these with commas.
        raise InvalidValueError(
            "BAD_TOOL_NAME", f"{quote_value(name)} is not a single tool name; list each tool separately"
        )
    if is_delegation_tool(name):
        remediation = "grant delegation with allowedChildren and agent-control"
        raise InvalidValueError(
            "DELEGATION_TOOL", f"{quote_value(name)} would bypass the authorization graph; {remediation}"
        )
    return name


def _validate_unique_names(names: tuple[str, ...]) -> tuple[str, ...]:
    seen_names = set()
    for name in names:
        if name in seen_names:
            raise InvalidValueError("DUPLICATE_TOOL_NAME", f"{quote_value(name)} is listed twice; keep one")
        seen_names.add(name)
    return names


def _stringify_boolean(value: object) -> object:
    return str(value) if isinstance(value, bool) else value


def _parse_write_scope(directory: str) -> str | None:
    if directory.lower() == "false":
        return None
    if directory.lower() in ("true", "yes", "no", "on", "off", "none"):
        raise InvalidValueError(
            "WRONG_TYPE",
            f"{quote_value(directory)} is ambiguous; write false, or a directory as ./{directory}",
        )
    path = PurePosixPath(directory.replace("\\", "/"))
    if PureWindowsPath(directory).anchor or ".." in path.parts or directory.startswith("~") or not path.parts:
        remediation = "use a relative path without .., or write false"
        raise InvalidValueError(
            "WRITE_SCOPE_ESCAPES",
            f"{quote_value(directory)} is not a directory inside the workspace; {remediation}",
        )
    if re.search(r"[*?\[\](){},\x00-\x1f]", directory):  # A backend would read these as a pattern.
        raise InvalidValueError(
            "WRITE_SCOPE_ESCAPES", f"{quote_value(directory)} is a pattern; name a single directory"
        )
    return str(path)


Id = Annotated[
    Name, AfterValidator(_validate_id), WithJsonSchema({"type": "string", "pattern": f"^{_ID_PATTERN}$"})
]
Label = Annotated[
    Name, AfterValidator(validate_label), WithJsonSchema({"type": "string", "pattern": f"^{_LABEL_PATTERN}$"})
]
_Capability = Annotated[
    Capability, build_choice_validator(get_args(Capability), "UNKNOWN_CAPABILITY", "capability")
]
_Continuation = Annotated[
    Continuation, build_choice_validator(get_args(Continuation), "UNKNOWN_VALUE", "continuation")
]
_Width = Annotated[int, Field(ge=1, le=256), UNAMBIGUOUS_INTEGER]


class ModelEntry(StrictModel):
    """Either `default: true`, or any of provider, model and reasoningEffort."""

    default: Boolean | None = Field(None, description="Use the backend's own default.")
    provider: Name | None = Field(None, description="The backend that serves the model.")
    model: Name | None = Field(None, description="The model's name there.")
    reasoning_effort: Name | None = Field(None, description="One of the efforts that the model offers.")

    @model_validator(mode="after")
    def _validate_exclusive_choice(self) -> Self:
        if bool(self.default) == (self.to_model() != Model()):
            message = (
                "the model selection is ambiguous; specify either `default: true`, or a provider and model"
            )
            raise InvalidValueError("BAD_MODEL", message)
        return self

    def to_model(self) -> Model:
        return Model(provider=self.provider, model=self.model, reasoning_effort=self.reasoning_effort)


class BudgetEntry(StrictModel):
    """The resource limits of a lead's entire delegation tree."""

    max_concurrent_children: _Width | None = Field(None, description="Open children in the whole run.")
    max_batch_width: _Width | None = Field(None, description="Tasks in one batch.")
    foreground_deadline: Duration | None = Field(None, description="Running time of a foreground child.")
    background_deadline: Duration | None = Field(
        None, description="The same for a one-shot background child."
    )
    batch_deadline: Duration | None = Field(None, description="The same for each item of a batch.")
    drain_grace: Duration | None = Field(None, description="Time to shut down after a deadline.")


class RoleEntry(StrictModel):
    non_empty_fields: ClassVar[Mapping[str, str]] = {"tools": "write [] for none"}

    persona: Name | None = Field(
        None, description="The persona's file, in the project. Or give instructions."
    )
    instructions: Text | None = Field(None, description="The persona's text, in place of a file.")
    tools: Annotated[OneOrMany[_Capability], AfterValidator(_validate_unique_names)] = Field(
        ("read", "search"), description="Its capabilities."
    )
    extra_tools: Annotated[
        OneOrMany[Annotated[Name, AfterValidator(_validate_extra_tool)]],
        AfterValidator(_validate_unique_names),
    ] = Field((), description="The backend's own tool names, except those that delegate.")
    write_scope: (
        Annotated[Name, BeforeValidator(_stringify_boolean), AfterValidator(_parse_write_scope)] | None
    ) = Field(
        None, description="A workspace directory that confines write and edit, or false. Not with exec."
    )


class ChildEntry(RoleEntry):
    """The configuration of the agent when another agent delegates to it."""

    guidance: Name | None = Field(None, description="When to use it. Default: the description.")
    model: ModelEntry | None = Field(None, description="Default: the backend's own.")
    continuation: _Continuation = Field("optional", description="A one-shot child takes no follow-up.")
    prefer_background: Boolean = Field(
        False, description="Refuse foreground and batch calls. Not for a one-shot child."
    )


class MainEntry(RoleEntry):
    """The configuration of the agent when it leads."""

    misplaced_keys: ClassVar[Mapping[str, tuple[str, str]]] = {
        "model": ("MODEL_ON_MAIN", "only a child form has a model; remove it, or move it under child"),
    }

    preset_id: Id | None = Field(None, description="Its name as a lead. Default: the id.")
    max_depth: Annotated[int, Field(ge=0, le=64), UNAMBIGUOUS_INTEGER] = Field(
        2, description="The deepest level of its whole tree. The lead is at 0."
    )
    budget: BudgetEntry | None = Field(None, description="What it may spend on its whole tree.")


class AgentFile(StrictModel):
    """An agent: its persona, tools and model, and whom it may delegate to."""

    non_empty_fields: ClassVar[Mapping[str, str]] = {"allowed_children": "write [] for none"}
    misplaced_keys: ClassVar[Mapping[str, tuple[str, str]]] = {
        "name": (
            "UNKNOWN_KEY",
            "there is no key 'name' in an agent file; did you mean 'id' or 'displayName'?",
        ),
        **dict.fromkeys(
            ("persona", "instructions", "tools", "extraTools", "writeScope", "model"),
            ("UNKNOWN_KEY", "the key is not valid at the top level; indent it under child or main"),
        ),
    }

    id: Id | None = Field(None, description="Required. Its tool is `agent_<id>`, with _ for each dash.")
    description: Name | None = Field(None, description="What it does. Required for a new agent.")
    display_name: Name | None = Field(None, description="Default: the id.")
    allowed_children: OneOrMany[Name] = Field(
        (), description="Whom it may delegate to. Each needs a child form, and there may be no cycle."
    )
    backend: Name | None = Field(
        None, description="Default: the model's provider if that is a backend, else the project's."
    )
    runs_on: Label | None = Field(None, description="Its turns go to a worker with this label.")
    child: ChildEntry | None = Field(None, description="The form in which it works.")
    main: MainEntry | None = Field(None, description="The form in which it leads.")
