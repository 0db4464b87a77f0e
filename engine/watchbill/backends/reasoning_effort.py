"""Validation of a reasoning effort, since an agent program may silently lower an unsupported one."""

import re
from collections.abc import Mapping

from watchbill.catalog.generation import Model
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError

SupportedEfforts = Mapping[str, tuple[str, ...]]
"""Supported efforts by model name pattern. The first match applies; the default model's name is ""."""


def require_effort(agent_name: str, model: Model, efforts: SupportedEfforts) -> None:
    """Raise `RequestError`, naming `agent_name`, if `efforts` does not list the reasoning effort of `model`.

    A model that matches no pattern in `efforts` is accepted, and its provider validates the effort.
    """
    effort = model.reasoning_effort
    supported_efforts = next(
        (levels for pattern, levels in efforts.items() if re.search(pattern, model.model or "")), None
    )
    if effort is None or supported_efforts is None or effort in supported_efforts:
        return
    remediation = (
        f"choose one of {', '.join(supported_efforts)}"
        if supported_efforts
        else "remove reasoningEffort, or choose another model"
    )
    raise RequestError(
        FailureCode.BAD_MODEL,
        f"{agent_name}: {model.model or 'the default model'} has no reasoningEffort {effort!r}; "
        f"{remediation}",
    )
