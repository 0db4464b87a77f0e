"""Construction of a turn's model and request settings, and classification of provider errors."""

from typing import cast

from pydantic_ai import exceptions as errors
from pydantic_ai.models import Model, infer_model
from pydantic_ai.settings import ModelSettings

from watchbill.backends.adapter.runner import TurnFailedError
from watchbill.backends.error_classification import classify_error
from watchbill.backends.model.backend import EFFORT_LEVELS
from watchbill.backends.protocol import TurnRequest
from watchbill.core.model.outcome import FailureCode

_REQUEST_TIMEOUT_SECONDS = 3600
"""The total timeout of a request to any provider. Some providers' clients have no read timeout."""

# The first matching class applies.
_FAILURES_BY_EXCEPTION = {
    errors.UsageLimitExceeded: FailureCode.STEP_LIMIT,
    errors.ModelQuotaExceededError: FailureCode.USAGE_LIMIT,
    errors.ModelRateLimitError: FailureCode.RATE_LIMIT,
    errors.ModelAuthenticationError: FailureCode.BAD_KEY,
    errors.ModelNotFoundError: FailureCode.BAD_MODEL,
    errors.ModelTimeoutError: FailureCode.TIMEOUT,
    errors.ModelRequestTimeout: FailureCode.TIMEOUT,
    errors.ModelConnectionError: FailureCode.TRANSPORT,
    errors.ModelUnavailableError: FailureCode.SERVER_ERROR,
    errors.ModelServerError: FailureCode.SERVER_ERROR,
    errors.ModelEmptyResponseError: FailureCode.EMPTY_ANSWER,
    errors.ModelInvalidResponseError: FailureCode.SERVER_ERROR,
    errors.ModelContextWindowExceededError: FailureCode.CONTEXT_OVERFLOW,
}


def create_model(request: TurnRequest) -> Model:
    spec = request.spec
    name = request.model.model or spec.model
    assert name, "`build_command` rejects a request with no model"
    try:
        return _create_compatible_model(name, request) if spec.url else infer_model(name)
    except ImportError as error:
        raise TurnFailedError(FailureCode.PROGRAM_MISSING, str(error)) from error
    except (errors.UserError, ValueError) as error:
        if "environment variable" in str(error):
            raise TurnFailedError(FailureCode.BAD_KEY, str(error)) from error
        remediation = (
            "write `model` as provider:name, or give the backend the `url` of an OpenAI-compatible API"
        )
        raise TurnFailedError(FailureCode.BAD_MODEL, f"{error}; {remediation}") from error


def build_settings(request: TurnRequest, model: Model) -> ModelSettings:
    settings = ModelSettings(timeout=request.spec.read_timeout, request_timeout=_REQUEST_TIMEOUT_SECONDS)
    if not request.spec.url:  # An OpenAI-compatible server may reject the cache fields.
        settings["cache"] = True
    if not (effort := request.model.reasoning_effort):
        return settings
    # The supported efforts are unknown, so the value is sent unchanged.
    if request.spec.url:
        return cast(ModelSettings, {**settings, "openai_reasoning_effort": effort})
    if effort not in (
        supported_efforts := _list_supported_efforts(model)
    ):  # pydantic-ai would send the nearest one instead.
        remediation = (
            f"choose one of {', '.join(supported_efforts)}" if supported_efforts else "remove reasoningEffort"
        )
        raise TurnFailedError(
            FailureCode.BAD_MODEL, f"{model.model_name} has no reasoningEffort {effort!r}; {remediation}"
        )
    return cast(ModelSettings, {**settings, "thinking": effort})


def convert_error(error: errors.AgentRunError) -> TurnFailedError:
    message = str(error)
    status = error.status_code if isinstance(error, errors.ModelHTTPError) else None
    failure_by_class = next(
        (
            failure
            for error_class, failure in _FAILURES_BY_EXCEPTION.items()
            if isinstance(error, error_class)
        ),
        None,
    )
    failure = (
        classify_error(message, None)
        or failure_by_class
        or classify_error(message, status)
        or FailureCode.AGENT_ERROR
    )
    return TurnFailedError(failure, message, quoted=True)


def _create_compatible_model(name: str, request: TurnRequest) -> Model:
    # Imported lazily: it takes half a second.
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    # Without an explicit key, the client would send OPENAI_API_KEY to this URL.
    key = request.env.get(request.spec.key_variable or "") or "none"
    return OpenAIChatModel(name, provider=OpenAIProvider(base_url=request.spec.url, api_key=key))


def _list_supported_efforts(model: Model) -> list[str]:
    """Return the effort levels that pydantic-ai sends to the provider unchanged, according to
    `model.profile`.
    """
    profile = cast(dict[str, object], model.profile)
    if not (profile.get("supports_thinking") or profile.get("thinking_always_enabled")):
        return []
    for key in ("openai_reasoning_efforts", "google_thinking_levels"):
        if isinstance(profile_levels := profile.get(key), frozenset):
            return [
                level for level in EFFORT_LEVELS if level in profile_levels or level.upper() in profile_levels
            ]
    extended_levels = [
        level for level in ("xhigh", "max") if profile.get(f"anthropic_supports_{level}_effort")
    ]
    return ["low", "medium", "high", *extended_levels]
