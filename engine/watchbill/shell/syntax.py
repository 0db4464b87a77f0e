"""Parsing shell scripts with tree-sitter."""

from collections.abc import Iterator, Mapping

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())
_OPERAND_CONTAINERS = ("redirected_statement", "list", "pipeline", "negated_command")
FILTER_PROGRAMS = frozenset(
    {"cat", "head", "tail", "tee", "ts", "sed", "tr", "cut", "sort", "uniq", "nl", "fold"}
)
"""Programs that reformat their input, and whose exit status does not depend on its content."""


def parse_script(source: bytes) -> Node:
    return Parser(_BASH).parse(source).root_node


def walk_nodes(root: Node) -> Iterator[Node]:
    """Yield `root` and its descendants in source order."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        stack += reversed(node.children)


def get_text(node: Node) -> str:
    return (node.text or b"").decode(errors="surrogateescape")


def get_program(node: Node) -> str:
    """Return the base name of the program that `node` runs, or an empty string if `node` is not a simple
    command.
    """
    name = node.child_by_field_name("name") if node.type == "command" else None
    return get_text(name).rpartition("/")[2] if name else ""


def find_operand(node: Node | None, index: int) -> Node | None:
    """Return the first (`index` 0) or last (`index` -1) command of `node`, without its redirections."""
    while node and node.type in _OPERAND_CONTAINERS:
        if node.type == "redirected_statement":
            node = node.child_by_field_name("body")
        else:
            node = [child for child in node.named_children if child.type != "comment"][index]
    return node


def find_pipe_writer(pipe: Node) -> Node | None:
    """Return the command whose stdout feeds the `|` token `pipe`, without its redirections.

    The grammar attaches the redirection in `a && b 2>&1 | c` to all of `a && b`, the `!` in `! a | b`
    to `a` alone, and the `| b` in `a <<END | b` to the here-document. The shell does none of these.
    """
    node = pipe.prev_named_sibling
    if not node and pipe.parent and pipe.parent.parent and pipe.parent.parent.type == "heredoc_redirect":
        node = pipe.parent.parent.parent
    return find_operand(node, -1)


def find_pipe_reader(pipe: Node) -> Node | None:
    """Return the command whose stdin is the `|` token `pipe`, without its redirections."""
    node = pipe.next_named_sibling
    while node and node.type == "comment":
        node = node.next_named_sibling
    return find_operand(node, 0)


def map_pipe_readers(root: Node) -> dict[Node, Node]:
    """Map each command under `root` that writes to a pipe to the command that reads it."""
    return {
        writer: reader
        for pipe in find_pipes(root)
        if (writer := find_pipe_writer(pipe)) and (reader := find_pipe_reader(pipe))
    }


def list_downstream_stages(writer: Node, readers: Mapping[Node, Node]) -> list[Node]:
    """Return the stages after `writer` in its pipeline. `readers` comes from `map_pipe_readers`."""
    stages = []
    while writer in readers:
        writer = readers[writer]
        stages.append(writer)
    return stages


def find_pipes(root: Node) -> Iterator[Node]:
    """Yield the `|` tokens of the pipelines under `root`, excluding the `|` tokens in `case` patterns."""
    for node in walk_nodes(root):
        if node.type == "pipeline":
            yield from (child for child in node.children if child.type in ("|", "|&"))
