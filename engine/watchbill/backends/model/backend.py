"""The `model` backend's validation and command construction, which run in the engine process."""

from collections.abc import Mapping

from watchbill.backends.adapter.backend import AdapterBackend
from watchbill.backends.adapter.launcher import build_adapter_command, require_adapter
from watchbill.backends.prices import TokenCounts, calculate_price
from watchbill.backends.protocol import ProcessCommand, TurnRequest
from watchbill.backends.reasoning_effort import require_effort
from watchbill.catalog.generation import Model, RoleConfig
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec

EFFORT_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")

_NO_BANNER_ENV = {"PYDANTIC_AI_NO_BANNER": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}


class ModelBackend(AdapterBackend):
    reports_reads = True

    def check_prerequisites(
        self, name: str, spec: BackendSpec, env: Mapping[str, str], *, sandbox: bool
    ) -> None:
        require_adapter(name, spec, env, module="pydantic_ai_harness", sandbox=sandbox)
        if spec.key_variable and not env.get(spec.key_variable):
            detail = (
                f"backend {name} reads the API key from ${spec.key_variable}, which is not set; "
                f"export the variable"
            )
            raise RequestError(FailureCode.BAD_KEY, detail)

    def validate_role_config(
        self, name: str, role_config: RoleConfig, model: Model, *, sandbox: bool
    ) -> None:
        """Raise `RequestError` for the agent `name` if the reasoning effort of `model` is not a known level.

        The adapter validates the effort against the specific model before its first request. Any
        `role_config` and `sandbox` setting is accepted.
        """
        require_effort(name, model, {"": ("none", *EFFORT_LEVELS)})

    def is_priced(self, model: Model) -> bool:
        return calculate_price((model.model or "").split(":", 1)[-1], TokenCounts()) is not None

    def build_command(self, request: TurnRequest) -> ProcessCommand:
        self.validate_role_config(
            f"the agent of turn {request.turn}", request.role_config, request.model, sandbox=request.sandbox
        )
        if not (request.model.model or request.spec.model):
            remediation = "set the agent's `model`, or set the backend's `model` in watchbill.yaml"
            raise RequestError(
                FailureCode.BAD_MODEL,
                f"a backend of type model has no default model, and `model` is not set; {remediation}",
            )
        return build_adapter_command("watchbill.backends.model", request, {**request.env, **_NO_BANNER_ENV})
