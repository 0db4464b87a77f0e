"""The file schema of a dry-run script."""

import json
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from watchbill.formatting import quote_value
from watchbill.parsing.diagnostics import build_file_error
from watchbill.parsing.document import Document
from watchbill.parsing.key_matching import suggest_correction
from watchbill.parsing.scalar_types import (
    Boolean,
    Duration,
    InvalidValueError,
    Name,
    OneOrMany,
    Text,
    build_choice_validator,
)
from watchbill.parsing.strict_model import StrictModel
from watchbill.parsing.tree_builder import LineMap

Condition = Literal["run", "skip", "fail"]
LoopTest = Literal["done", "repeat", "fail"]

_DEFAULT_REASON = "as the script says"


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _serialize_output(output: object) -> object:
    return json.dumps(output, ensure_ascii=False, default=str) if isinstance(output, list | dict) else output


def _normalize_condition(value: object) -> object:
    return {"true": "run", "false": "skip"}.get(str(value).lower(), value)


class _StepEntry(StrictModel):
    """One scripted action, which may be written as a plain string if it needs no value."""

    default_values: ClassVar[Mapping[str, object]]
    """The default value of each action that may be written without one."""

    @classmethod
    def expand_shorthand(cls, step: object) -> object:
        if isinstance(step, str) and not _is_empty(step):
            if step not in cls.default_values:
                valid_steps = [*cls.default_values, *(f"{action}: …" for action in cls.non_empty_fields)]
                raise InvalidValueError(
                    "UNKNOWN_VALUE",
                    f"{quote_value(step)} is not a step; {suggest_correction(step, valid_steps)}",
                )
            return {step: cls.default_values[step]}
        if isinstance(step, Mapping):
            empty_keys = (key for key in cls.default_values if key in step and _is_empty(step[key]))
            return {**step, **{key: cls.default_values[key] for key in empty_keys}}
        return step

    @model_validator(mode="after")
    def _validate_single_action(self) -> Self:
        actions = sorted(
            name for name, value in self.get_explicit_fields().items() if value and name != "takes"
        )
        if len(actions) > 1:
            message = (
                f"a step takes one action, but has {' and '.join(actions)}; "
                f"write each action as a separate list item"
            )
            raise InvalidValueError("CONFLICTING_KEYS", message)
        return self


class TurnEntry(_StepEntry):
    default_values: ClassVar[Mapping[str, object]] = {
        "output": "",
        "fail": _DEFAULT_REASON,
        "hang": True,
        "crash": True,
    }
    non_empty_fields: ClassVar[Mapping[str, str]] = {"quota": "specify the duration of the pause"}

    output: Annotated[Text, BeforeValidator(_serialize_output)] | None = None
    fail: Text | None = None
    hang: Boolean = False
    crash: Boolean = False
    quota: Duration | None = None
    takes: Duration | None = None


class CheckEntry(_StepEntry):
    default_values: ClassVar[Mapping[str, object]] = {"pass": None, "fail": _DEFAULT_REASON}

    fail: Text | None = None

    @classmethod
    def expand_shorthand(cls, step: object) -> object:
        return {} if step == "pass" else super().expand_shorthand(step)


class VerdictEntry(_StepEntry):
    default_values: ClassVar[Mapping[str, object]] = dict.fromkeys(
        ("accept", "revise", "respawn", "escalate"), _DEFAULT_REASON
    )
    non_empty_fields: ClassVar[Mapping[str, str]] = {"reassign": "name the agent"}

    accept: Text | None = None
    revise: Text | None = None
    respawn: Text | None = None
    reassign: Name | None = None
    escalate: Text | None = None


class TaskEntry(StrictModel):
    misplaced_keys: ClassVar[Mapping[str, tuple[str, str]]] = dict.fromkeys(
        TurnEntry.model_fields, ("UNKNOWN_KEY", "the key belongs to a turn; move the key under `turns:`")
    )

    turns: OneOrMany[Annotated[TurnEntry, BeforeValidator(TurnEntry.expand_shorthand)]] = ()
    checks: OneOrMany[Annotated[CheckEntry, BeforeValidator(CheckEntry.expand_shorthand)]] = ()
    verdicts: OneOrMany[Annotated[VerdictEntry, BeforeValidator(VerdictEntry.expand_shorthand)]] = ()
    when: (
        Annotated[
            Condition,
            build_choice_validator(get_args(Condition), "UNKNOWN_VALUE", "outcome"),
            BeforeValidator(_normalize_condition),
        ]
        | None
    ) = None
    until: OneOrMany[
        Annotated[LoopTest, build_choice_validator(get_args(LoopTest), "UNKNOWN_VALUE", "outcome")]
    ] = ()


class ScriptFile(StrictModel):
    tasks: dict[Name, TaskEntry] = Field(default_factory=dict)


def normalize_script(document: Document) -> None:
    """Rewrite `document` from shorthand to the structure that `ScriptFile` validates, preserving line
    numbers.
    """
    if not isinstance(document.data, Mapping):
        message = "a script is a mapping; write `TASK: [what its turns do]`"
        raise build_file_error(document.file, 1 if document.file else None, "WRONG_TYPE", message)

    lines: LineMap = {}

    def copy_line_numbers(original: object, copy: dict[object, object]) -> dict[object, object]:
        lines[id(copy)] = document.lines.get(id(original), {})
        return copy

    def expand_task_entry(entry: object) -> dict[object, object]:
        if not isinstance(entry, Mapping) or entry.keys().isdisjoint(TaskEntry.model_fields):
            return copy_line_numbers(None, {"turns": [entry] if isinstance(entry, Mapping) else entry})
        lists = {key: [value] for key, value in entry.items() if isinstance(value, Mapping)}
        return copy_line_numbers(entry, {**entry, **lists})

    tasks = copy_line_numbers(
        document.data, {name: expand_task_entry(entry) for name, entry in document.data.items()}
    )
    document.data = {"tasks": tasks}
    document.lines |= lines
