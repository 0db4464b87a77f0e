"""Renders the authorization graph as a text tree, as Mermaid and as JSON."""

from collections.abc import Iterator

from watchbill.catalog.delegation_depth import (
    build_authorization_graph,
    compute_delegation_depth,
    get_max_depths,
)
from watchbill.catalog.project import Project
from watchbill.formatting import format_list


class TeamRenderer:
    def __init__(self, project: Project) -> None:
        self._agents = project.generation.agents
        self._graph = build_authorization_graph(project)
        self._max_depths = get_max_depths(project, self._graph)
        self._delegation_depths = {
            lead: compute_delegation_depth(self._graph, lead, max_depth)
            for lead, max_depth in self._max_depths.items()
        }

    def to_text(self) -> str:
        blocks = [
            "\n".join(
                [f"{lead} (leads, maxDepth {max_depth})", *self._render_subtree(lead, max_depth, "", set())]
            )
            if max_depth
            else f"{lead} (leads, maxDepth 0){self._format_truncation(lead)}"
            for lead, max_depth in self._max_depths.items()
        ]
        reachable_agents = {
            name for delegation_depth in self._delegation_depths.values() for name in delegation_depth.depths
        }
        if unreachable_agents := [name for name in self._graph if name not in reachable_agents]:
            lines = (
                f"  {name} -> {format_list(self._graph[name])}".removesuffix(" -> ")
                for name in unreachable_agents
            )
            blocks.append("\n".join(["Reached by no lead:", *lines]))
        if disabled_agents := [name for name in self._agents if name not in self._graph]:
            blocks.append(f"Disabled: {', '.join(disabled_agents)}")
        return "\n\n".join(blocks)

    def to_mermaid(self) -> str:
        """Return the graph as a Mermaid flowchart.

        Node ids are tool names, because an agent id such as `end` is a Mermaid keyword.
        """
        node_ids = {name: agent.tool_name for name, agent in self._agents.items()}
        leads_by_truncated_edge: dict[tuple[str, str], list[str]] = {}
        for lead, delegation_depth in self._delegation_depths.items():
            for edge in delegation_depth.truncated_edges:
                leads_by_truncated_edge.setdefault(edge, []).append(lead)
        lines = ["flowchart TD"]
        for name in self._graph:
            shape = (
                f'(["{name}, maxDepth {self._max_depths[name]}"])'
                if name in self._max_depths
                else f'["{name}"]'
            )
            lines.append(f"    {node_ids[name]}{shape}")
        for caller, child in self._graph.edges:
            leads = leads_by_truncated_edge.get((caller, child))
            arrow = f'-. "cut at the cap of {format_list(leads)}" .->' if leads else "-->"
            lines.append(f"    {node_ids[caller]} {arrow} {node_ids[child]}")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, object]:
        return {
            "agents": [
                {
                    "id": name,
                    "description": agent.description,
                    "forms": [role_name for role_name in ("main", "child") if getattr(agent, role_name)],
                    "allowedChildren": agent.allowed_children,
                    "builtIn": agent.built_in,
                    "enabled": name in self._graph,
                }
                for name, agent in self._agents.items()
            ],
            "leads": [
                {
                    "id": lead,
                    "maxDepth": self._max_depths[lead],
                    "depths": delegation_depth.depths,
                    "cut": delegation_depth.truncated_edges,
                }
                for lead, delegation_depth in self._delegation_depths.items()
            ],
        }

    def _render_subtree(
        self, caller: str, remaining_depth: int, indent: str, rendered_nodes: set[tuple[str, int]]
    ) -> Iterator[str]:
        """Yield the lines of the subtree under `caller`, down to `remaining_depth` levels and prefixed with
        `indent`.

        `rendered_nodes` records the expanded (agent, depth) pairs. Each agent is expanded once per depth,
        because the path count can be exponential.
        """
        children = list(self._graph[caller])
        for child in children:
            connector, child_indent = ("└── ", "    ") if child == children[-1] else ("├── ", "│   ")
            if remaining_depth == 1:
                yield f"{indent}{connector}{child}{self._format_truncation(child)}"
            elif (child, remaining_depth) in rendered_nodes and self._graph[child]:
                yield f"{indent}{connector}{child} (as above)"
            else:
                rendered_nodes.add((child, remaining_depth))
                yield f"{indent}{connector}{child}"
                yield from self._render_subtree(
                    child, remaining_depth - 1, indent + child_indent, rendered_nodes
                )

    def _format_truncation(self, caller: str) -> str:
        return f" (cut by the cap: {format_list(self._graph[caller])})" if self._graph[caller] else ""
