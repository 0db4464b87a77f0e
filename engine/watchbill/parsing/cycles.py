"""Cycle detection in a directed graph of names."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter


def find_cycles(edges: Mapping[str, Collection[str]]) -> list[list[str]]:
    """Return one short cycle per strongly connected component of `edges`, as a path that ends at its first
    node.
    """
    try:
        TopologicalSorter(edges).prepare()
    except CycleError:
        return _trace_cycles(edges)
    return []


def _trace_cycles(edges: Mapping[str, Collection[str]]) -> list[list[str]]:
    import networkx as nx  # Importing it takes longer than loading a valid project.

    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_edges_from((name, target) for name, targets in edges.items() for target in targets)
    index_by_name = {name: index for index, name in enumerate(edges)}
    cycle_paths = []
    for component in nx.strongly_connected_components(graph):
        first_node = min(component, key=lambda name: index_by_name.get(name, 0))
        if len(component) == 1 and not graph.has_edge(first_node, first_node):
            continue
        subgraph = graph.subgraph(component)
        distances = nx.single_source_shortest_path_length(subgraph, first_node)
        last_node = min(subgraph.predecessors(first_node), key=distances.__getitem__)
        cycle_paths.append([*nx.shortest_path(subgraph, first_node, last_node), first_node])
    return cycle_paths


def format_cycle(path: list[str]) -> str:
    if len(path) > 40:
        path = [*path[:20], f"({len(path) - 40:,} more)", *path[-20:]]
    return " -> ".join(path)
