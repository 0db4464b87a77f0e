"""A compiled, validated, immutable catalog. It contains no machine-specific paths and no timestamps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Capability = Literal[
    "read", "search", "web", "exec", "write", "edit", "skill", "todo", "jobs", "present",
    "ask-user", "goal", "agent-control",
]  # fmt: skip


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    """A model selection. If every field is None, the backend's default applies."""

    provider: str | None = None
    model: str | None = None
    reasoning_effort: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """The resource limits of a lead's entire delegation tree. Durations are in seconds."""

    max_concurrent_children: int = 6
    max_batch_width: int = 4
    foreground_deadline: float = 1800
    background_deadline: float = 1800
    batch_deadline: float = 600
    drain_grace: float = 30


@dataclass(frozen=True, slots=True, kw_only=True)
class RoleConfig:
    persona: str
    """The full text of the persona."""
    tools: tuple[Capability, ...]
    extra_tools: tuple[str, ...] = ()
    write_scope: str | None = None

    @property
    def can_write(self) -> bool:
        return "write" in self.tools or "edit" in self.tools


@dataclass(frozen=True, slots=True, kw_only=True)
class ChildRoleConfig(RoleConfig):
    guidance: str = ""
    model: Model = Model()
    continuation: Literal["optional", "one-shot"] = "optional"
    prefer_background: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class MainRoleConfig(RoleConfig):
    preset_id: str
    max_depth: int = 2
    budget: Budget = Budget()


@dataclass(frozen=True, slots=True, kw_only=True)
class Agent:
    id: str
    description: str
    display_name: str
    allowed_children: tuple[str, ...] = ()
    backend: str | None = None
    runs_on: str | None = None
    built_in: bool = False
    child: ChildRoleConfig | None = None
    main: MainRoleConfig | None = None

    @property
    def tool_name(self) -> str:
        return "agent_" + self.id.replace("-", "_")


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    hash: str
    agents: Mapping[str, Agent]

    def get_agent_for_tool(self, tool_name: str) -> Agent:
        """Return the agent to which `tool_name`, an `agent_<id>` tool, delegates."""
        return next(agent for agent in self.agents.values() if agent.tool_name == tool_name)
