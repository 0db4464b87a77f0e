"""The arguments of the operations. Each class names one operation, in every interface."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.alias_generators import to_camel, to_snake

from watchbill.catalog.generation import Generation
from watchbill.catalog.live_settings import LiveSettings
from watchbill.core.model.run import RunRepository
from watchbill.errors import RequestError
from watchbill.graphs.plan import Plan
from watchbill.graphs.pydantic_adapter import MsgspecField
from watchbill.runtime.request_problems import describe_problem
from watchbill.schedules.schedule import Schedule


class Request(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, extra="forbid", frozen=True, defer_build=True
    )
    is_idempotent: ClassVar[bool] = True
    """Whether sending the request twice has the same effect as sending it once."""

    @classmethod
    def get_operation_name(cls) -> str:
        return to_snake(cls.__name__)

    @classmethod
    def from_arguments(cls, **arguments: object) -> Self:
        """Validate the external `arguments` and return the request. Raise BAD_REQUEST if they are invalid."""
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            raise build_bad_request_error(error) from None

    def to_json_bytes(self) -> bytes:
        return self.model_dump_json().encode()


class HasValidationErrors(Protocol):
    def errors(self) -> Sequence[Any]: ...


def build_bad_request_error(error: HasValidationErrors) -> RequestError:
    problems = map(describe_problem, error.errors())
    return RequestError("BAD_REQUEST", f"{'; '.join(problems)}; correct the arguments")


# An environment may contain bytes that are not valid text, which JSON cannot represent directly.
Env = Annotated[
    dict[str, str],
    PlainSerializer(lambda env: json.dumps(env), when_used="json"),
    BeforeValidator(lambda env: json.loads(env) if isinstance(env, str) else env),
]


NonBlankText = Annotated[str, Field(max_length=2**20, pattern=r"\S")]


class Publish(Request):
    project: str | None
    generation: Generation
    live: LiveSettings
    allow_breaking: bool = False


class Configure(Request):
    """Updates only the live settings. The project's published generation is unchanged."""

    project: str
    live: LiveSettings


class Submit(Request):
    run: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    """The run ID. The caller chooses it, so that it can resend the request if the response is lost."""
    key: Annotated[str, Field(min_length=1, max_length=500)] | None
    plan: MsgspecField[Plan]
    catalog: Publish
    env: Env
    checkout: RunRepository | None = None
    wake: float | None = None


class OnId(Request):
    id: Annotated[str, Field(strict=True)]


class Pause(OnId):
    pass


class Stop(OnId):
    pass


class Recheck(OnId):
    pass


class Dismiss(OnId):
    """Removes a failed run from the dashboard's "Needs you". The run can still be retried."""


class Reset(OnId):
    pass


class Retry(OnId):
    is_idempotent = False
    env: Env | None = None
    """Replaces the run's environment."""


class Resume(OnId):
    env: Env | None = None
    max_cost: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    max_tokens: Annotated[int, Field(gt=0)] | None = None


class Resolve(OnId):
    is_idempotent = False
    action: Literal["accept", "fail", "resume", "retry"]
    output_json: str | None = None
    """The JSON text of the output with which a typed task is accepted."""
    reason: NonBlankText | None = None
    """The explanation with which a ticket is failed."""

    @field_validator("reason")
    @classmethod
    def _validate_reason(cls, reason: str | None, info: ValidationInfo) -> str | None:
        if reason is not None and info.data.get("action") != "fail":
            raise ValueError("a reason applies only to the action `fail`")
        return reason

    @field_validator("output_json")
    @classmethod
    def _validate_output(cls, output_json: str | None, info: ValidationInfo) -> str | None:
        if output_json is not None and info.data.get("action") != "accept":
            raise ValueError("an output applies only to the action `accept`")
        return output_json


class Approve(OnId):
    is_idempotent = False
    digest: str | None = None
    """The digest of the results that were read."""


class Answer(OnId):
    is_idempotent = False
    text: NonBlankText


class Send(Answer):
    now: bool = False


class Interrupt(OnId):
    is_idempotent = False


class Attach(OnId):
    is_idempotent = False
    release: bool = False


class AttachmentToken(OnId):
    """Its result is the bearer token with which the attached session calls Watchbill's tools."""

    is_idempotent = False


class Archive(OnId):
    undo: bool = False


class Lead(OnId):
    action: Literal["on", "off", "reset", "watch", "unwatch"]
    target: str | None = None


class Group(Request):
    is_idempotent = False
    action: Literal["create", "rename", "members", "dissolve"]
    group: NonBlankText
    lead: str | None = None
    members: tuple[str, ...] = ()
    new_name: str = ""


class Seat(Request):
    group: NonBlankText
    chat: Submit


class Dispatch(Request):
    is_idempotent = False
    group: NonBlankText
    member: NonBlankText
    text: NonBlankText
    request_id: str | None = None


class AddWorkspace(Request):
    path: NonBlankText
    title: NonBlankText | None = None
    create: bool = False


class AddSchedule(Request):
    is_idempotent = False
    schedule: Schedule
    env: Env
    notify: tuple[str, ...] = ()


class ChangeSchedule(Request):
    is_idempotent = False
    schedule: NonBlankText
    action: Literal["pause", "resume", "remove", "dismiss"]


class Prune(Request):
    older_than: Annotated[float, Field(ge=0)]
    """The minimum number of seconds since a run became quiescent."""
    force: bool = False
    """Also remove runs with unmerged work, ignored files or uncertain tickets."""


@dataclass(frozen=True, slots=True)
class Accepted:
    id: str
    """The ID of the object that the operation changed or created."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class AcceptedWithResult(Accepted):
    result: object
    """The view of the operation's effect. A client of a background engine receives it as JSON data."""
