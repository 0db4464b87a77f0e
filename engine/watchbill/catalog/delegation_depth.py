"""The delegation depth of each lead.

A path longer than the lead's maxDepth is valid, and is truncated at that depth.
"""

from dataclasses import dataclass

import networkx as nx

from watchbill.catalog.project import Project
from watchbill.parsing.diagnostics import Diagnostic


@dataclass(frozen=True, slots=True)
class DelegationDepth:
    depths: dict[str, int]
    """The minimum depth of each agent within maxDepth."""
    truncated_edges: list[tuple[str, str]]
    """The delegation edges that are unusable when their caller is at maxDepth."""


def build_authorization_graph(project: Project) -> "nx.DiGraph[str]":
    """Return the directed graph of permitted delegations between the enabled agents of `project`."""
    enabled_agents = {
        name: agent
        for name, agent in project.generation.agents.items()
        if project.live_settings.is_enabled(agent)
    }
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(enabled_agents)
    graph.add_edges_from(
        (name, child)
        for name, agent in enabled_agents.items()
        for child in agent.allowed_children
        if child in enabled_agents
    )
    return graph


def get_max_depths(project: Project, graph: "nx.DiGraph[str]") -> dict[str, int]:
    """Return the maxDepth that `project` defines for each lead in `graph`, by agent id."""
    return {name: main.max_depth for name in graph if (main := project.generation.agents[name].main)}


def compute_delegation_depth(graph: "nx.DiGraph[str]", lead: str, max_depth: int) -> DelegationDepth:
    frontier = {lead}
    for _ in range(max_depth):
        frontier = {child for caller in frontier for child in graph[caller]}
    return DelegationDepth(
        dict(nx.single_source_shortest_path_length(graph, lead, max_depth)),
        list(graph.edges(sorted(frontier))),
    )


def find_unreachable_agents(project: Project) -> list[Diagnostic]:
    """Return a warning for each child-only agent defined in `project` that no lead can reach, in one pass
    over the edges.
    """
    graph = build_authorization_graph(project)
    remaining_depths = get_max_depths(project, graph)
    for caller in nx.topological_sort(graph):
        if (remaining_depth := remaining_depths.get(caller, 0)) > 0:
            for child in graph[caller]:
                remaining_depths[child] = max(remaining_depths.get(child, 0), remaining_depth - 1)
    remediation = (
        "graphs can still assign it, but to delegate to it add it to allowedChildren or raise a maxDepth"
    )
    return [
        project.sources[name].document.build_diagnostic(
            (), "UNREACHABLE", f"no lead reaches {name!r} within its maxDepth; {remediation}"
        )
        for name in graph
        if name not in remaining_depths and project.sources[name].is_project_file
    ]
