"""The interface of a project's published generations, with which the next generation must stay compatible.

The ABI depends on the project's history, so it is stored alongside a generation and excluded from its hash.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from watchbill.catalog.generation import Agent, Generation
from watchbill.catalog.live_settings import LiveSettings
from watchbill.parsing.diagnostics import Diagnostic, InvalidFilesError


@dataclass(frozen=True, slots=True, kw_only=True)
class PublishedAgent:
    """The attributes of an agent that sessions, graphs and users depend on."""

    tool_name: str
    continuation: str | None = None
    """The continuation mode of the child role, or None if the agent has no child role."""
    preset_id: str | None = None
    """The preset id of the main role, or None if the agent has no main role."""
    retired: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Abi:
    agents: Mapping[str, PublishedAgent] = field(default_factory=dict)

    @property
    def retired_tool_names(self) -> Mapping[str, str]:
        """The tool name of each agent whose file was deleted, by agent id."""
        return {name: agent.tool_name for name, agent in self.agents.items() if agent.retired}


@dataclass(frozen=True, slots=True)
class AbiViolation:
    agent: str
    key_path: tuple[str, ...]
    """The location of the violation in the agent's file."""
    code: str
    message: str


def advance_abi(
    previous_abi: Abi, generation: Generation, live_settings: LiveSettings, *, allow_breaking: bool
) -> Abi:
    """Return the ABI that results from publishing `generation` with `live_settings`.

    Raise `InvalidFilesError` with every violation of `previous_abi`. `allow_breaking` permits incompatible
    changes to an agent.
    """
    if violations := list(
        find_abi_violations(previous_abi, generation, live_settings, allow_breaking=allow_breaking)
    ):
        raise InvalidFilesError(
            Diagnostic(None, None, violation.code, violation.message) for violation in violations
        )
    retired_agents = {name: replace(agent, retired=True) for name, agent in previous_abi.agents.items()}
    return Abi(
        agents=retired_agents
        | {name: _to_published_agent(agent) for name, agent in generation.agents.items()}
    )


def find_abi_violations(
    previous_abi: Abi, generation: Generation, live_settings: LiveSettings, *, allow_breaking: bool
) -> Iterator[AbiViolation]:
    """Yield each violation of `previous_abi` in `generation` and `live_settings`.

    `allow_breaking` permits changing an agent, but never using a retired agent or preset.
    """
    removed_agents = {
        name: agent for name, agent in previous_abi.agents.items() if name not in generation.agents
    }
    reserved_presets = {agent.preset_id: name for name, agent in removed_agents.items()}
    for name in removed_agents:
        if name in live_settings.agents and live_settings.agents[name].enabled:
            remediation = f"restore its file, or remove agents.{name} from watchbill.yaml"
            yield AbiViolation(
                name, (), "AGENT_RETIRED", f"{name!r} is retired and cannot be enabled; {remediation}"
            )
    for name, agent in generation.agents.items():
        if agent.main and (owner := reserved_presets.get(agent.main.preset_id)):
            description = (
                f"{name!r} uses the presetId {agent.main.preset_id!r} of the retired agent {owner!r}"
            )
            yield AbiViolation(
                name, ("main", "preset_id"), "PRESET_RETIRED", f"{description}; choose another presetId"
            )
        if name in previous_abi.agents and not allow_breaking:
            for key_path, code, description in _find_breaking_changes(
                previous_abi.agents[name], _to_published_agent(agent)
            ):
                yield AbiViolation(name, key_path, code, f"{name!r} {description}")


def _to_published_agent(agent: Agent) -> PublishedAgent:
    return PublishedAgent(
        tool_name=agent.tool_name,
        continuation=agent.child.continuation if agent.child else None,
        preset_id=agent.main.preset_id if agent.main else None,
    )


def _find_breaking_changes(
    old_agent: PublishedAgent, new_agent: PublishedAgent
) -> Iterator[tuple[tuple[str, ...], str, str]]:
    remediation = "revert the change, or publish it with `watchbill compile --allow-breaking`"
    if new_agent.tool_name != old_agent.tool_name:
        description = (
            f"changes its tool name from {old_agent.tool_name} to {new_agent.tool_name}; {remediation}"
        )
        yield ("id",), "ABI_TOOL_NAME", description
    if old_agent.continuation and not new_agent.continuation:
        yield (), "ABI_FORM_DROPPED", f"drops its published child form; {remediation}"
    elif old_agent.continuation and new_agent.continuation != old_agent.continuation:
        description = (
            f"changes its continuation from {old_agent.continuation} to {new_agent.continuation}; "
            f"{remediation}"
        )
        yield ("child", "continuation"), "ABI_CONTINUATION", description
    if old_agent.preset_id and not new_agent.preset_id:
        yield (), "ABI_FORM_DROPPED", f"drops its published main form; {remediation}"
    elif old_agent.preset_id and new_agent.preset_id != old_agent.preset_id:
        description = (
            f"changes its presetId from {old_agent.preset_id} to {new_agent.preset_id}; {remediation}"
        )
        yield ("main", "preset_id"), "ABI_PRESET_ID", description
