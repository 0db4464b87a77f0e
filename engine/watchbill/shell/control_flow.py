"""Analysis of how a script uses a command's exit status."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from watchbill.shell.syntax import (
    FILTER_PROGRAMS,
    find_operand,
    find_pipe_writer,
    get_program,
    get_text,
    list_downstream_stages,
    map_pipe_readers,
    walk_nodes,
)

# The token after which a node's children are statements.
_BLOCK_OPENERS = {
    "do_group": "do",
    "if_statement": "then",
    "elif_clause": "then",
    "else_clause": "else",
    "case_item": ")",
    "compound_statement": "{",
    "subshell": "(",
}
_CONDITION_TERMINATORS = {"if_statement": "then", "elif_clause": "then", "while_statement": "do_group"}
_FAILING_COMMAND_PATTERN = re.compile(r"false|(exit|return) +[1-9]\d*")
_JUMP_COMMANDS = frozenset({"break", "continue", "return", "exit"})


def list_blocks(root: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Yield `root` and each block under it, with its statements. Conditions are not blocks."""
    for node in walk_nodes(root):
        if node != root and node.type not in _BLOCK_OPENERS:
            continue
        children = iter(node.children)
        if node == root or any(child.type == _BLOCK_OPENERS[node.type] for child in children):
            excluded = ("comment", "elif_clause", "else_clause")
            yield node, [child for child in children if child.is_named and child.type not in excluded]


def is_guard(statement: Node) -> bool:
    """Return whether `statement` is like `a && exit 1` or `a && break`, in which `a` is a condition."""
    if statement.type != "list" or not (last_command := _find_last_command(statement)):
        return False
    is_nested = bool(statement.parent and statement.parent.parent)
    is_jump = _FAILING_COMMAND_PATTERN.fullmatch(get_text(last_command)) or (
        is_nested and get_program(last_command) in _JUMP_COMMANDS
    )
    # `a && false` only sets a status, which nothing else would propagate.
    return bool(is_jump) and get_program(last_command) != "false" and statement.children[1].type == "&&"


def is_predicate_pipe(pipe: Node, root: Node) -> bool:
    """Return whether `pipe`, in the syntax tree `root`, is in a condition or negated, and a later stage such
    as `grep` determines the exit status.
    """
    writer, readers = find_pipe_writer(pipe), map_pipe_readers(root)
    if not writer or all(
        get_program(stage) in FILTER_PROGRAMS for stage in list_downstream_stages(writer, readers)
    ):
        return False
    writers = {reader: writer for writer, reader in readers.items()}
    first_stage = writer
    while first_stage in writers:
        first_stage = writers[first_stage]
    if _is_condition(first_stage):
        return True
    functions = (node for node in _list_ancestors(writer) if node.type == "function_definition")
    names = {get_text(name) for node in functions if (name := node.child_by_field_name("name"))}
    return bool(names) and any(
        get_program(node) in names and _is_condition(node) for node in walk_nodes(root)
    )


def _is_condition(command: Node) -> bool:
    for ancestor in _list_ancestors(command):
        if ancestor.type in ("command_substitution", "function_definition"):
            return False
        if ancestor.type == "negated_command":
            return True
        terminator = _CONDITION_TERMINATORS.get(ancestor.type)
        if any(
            child.type == terminator and command.end_byte <= child.start_byte for child in ancestor.children
        ):
            return True
        if ancestor.type == "list" and ancestor.children[1].type == "&&":
            last_command = _find_last_command(ancestor)
            is_left_operand = command.end_byte <= ancestor.children[1].start_byte
            if (
                is_left_operand
                and last_command
                and _FAILING_COMMAND_PATTERN.fullmatch(get_text(last_command))
            ):
                return True
    return False


def _find_last_command(statement: Node) -> Node | None:
    node = find_operand(statement, -1)
    while node and node.type == "compound_statement" and node.named_children:
        node = find_operand(node.named_children[-1], -1)
    return node


def _list_ancestors(node: Node) -> Iterator[Node]:
    while node.parent:
        node = node.parent
        yield node
