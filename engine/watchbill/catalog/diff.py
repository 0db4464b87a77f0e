"""Differences between two generations."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from difflib import unified_diff

from watchbill.catalog.generation import Agent, Generation
from watchbill.parsing.key_matching import to_camel_case


@dataclass(frozen=True, slots=True)
class Change:
    agent: str
    key: str
    """The dotted key in the agent's file, such as `child.tools`.

    An added or removed role is a single change.
    """
    before: object
    after: object

    def format_lines(self) -> Iterator[str]:
        name = f"~ {self.agent}.{self.key}"
        if isinstance(self.before, Mapping) or isinstance(self.after, Mapping):
            yield f"{name}: {'removed' if self.after is None else 'added'}"
        elif self.key.endswith(".persona"):
            yield f"{name}:"
            before, after = str(self.before).split("\n"), str(self.after).split("\n")
            _old_name, _new_name, *hunks = unified_diff(before, after, n=1, lineterm="")
            yield from (f"    {line}" for line in hunks)
        else:
            yield f"{name}: {_to_json(self.before)} -> {_to_json(self.after)}"


@dataclass(frozen=True, slots=True)
class Diff:
    before: str
    after: str
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[Change, ...]

    def to_dict(self) -> dict[str, object]:
        return asdict(self)

    def to_text(self) -> str:
        lines = [
            *(f"+ {agent}" for agent in self.added),
            *(f"- {agent}" for agent in self.removed),
            *(line for change in self.changed for line in change.format_lines()),
        ]
        return "\n".join(lines) or "No differences."


def diff_generations(before: Generation, after: Generation) -> Diff:
    old_agents, new_agents = before.agents, after.agents
    return Diff(
        before=before.hash,
        after=after.hash,
        added=tuple(sorted(new_agents.keys() - old_agents.keys())),
        removed=tuple(sorted(old_agents.keys() - new_agents.keys())),
        changed=tuple(
            change
            for agent in sorted(old_agents.keys() & new_agents.keys())
            for change in _find_changes(
                agent, (), serialize_agent(old_agents[agent]), serialize_agent(new_agents[agent])
            )
        ),
    )


def serialize_agent(agent: Agent) -> dict[str, object]:
    """Return the compiled `agent` as a dictionary with the camelCase keys of an agent file."""
    return asdict(agent, dict_factory=_to_camel_case_dict)


def _find_changes(
    agent_id: str, keys: tuple[str, ...], old_value: object, new_value: object
) -> Iterator[Change]:
    if isinstance(old_value, Mapping) and isinstance(new_value, Mapping):
        for key in old_value:
            yield from _find_changes(agent_id, (*keys, key), old_value[key], new_value[key])
    elif old_value != new_value:
        yield Change(agent_id, ".".join(keys), old_value, new_value)


def _to_camel_case_dict(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {to_camel_case(name): value for name, value in fields}


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
