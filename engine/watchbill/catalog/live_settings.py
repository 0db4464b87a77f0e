"""The settings that apply to each newly created session, and the selection of its backend and model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from watchbill.catalog.generation import Agent, Model


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentOverride:
    enabled: bool | None = None
    model: Model | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class LeadSettings:
    notification_batch: float = 0.4
    wake_cold_session: bool = True
    max_watched_sessions: int = 64
    max_listed_sessions: int = 200
    default_agent: str = "implement"


@dataclass(frozen=True, slots=True, kw_only=True)
class DeclaredGroup:
    """A group declared in the settings. `lead` and `members` are agent ids."""

    lead: str
    members: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class LiveSettings:
    include_defaults: bool = True
    agents: Mapping[str, AgentOverride] = field(default_factory=dict)
    backends: tuple[str, ...] = ()
    """The names of the project's backends. An existing run's plan may predate some of them."""
    worker_models: tuple[str, ...] = ("current",)
    """The selectable models, each `current` or `backend/model`."""
    worker_efforts: Mapping[str, str] = field(default_factory=dict)
    max_parallel_workers: int | None = None
    lead: LeadSettings = LeadSettings()
    groups: Mapping[str, DeclaredGroup] = field(default_factory=dict)
    wake: float = 300
    question_wait: float = 120

    def is_enabled(self, agent: Agent) -> bool:
        override = self.agents.get(agent.id)
        if override and override.enabled is not None:
            return override.enabled
        return self.include_defaults or not agent.built_in

    def get_model(self, agent: Agent) -> Model:
        override = self.agents.get(agent.id)
        if override and override.model:
            return override.model
        return agent.child.model if agent.child else Model()


def choose_backend(
    agent: Agent, model: Model, backend_names: Collection[str], default_backend: str | None
) -> str | None:
    """Return the backend of `agent`, else the provider of `model` if it is in `backend_names`, else
    `default_backend`.
    """
    return agent.backend or (model.provider if model.provider in backend_names else default_backend)
