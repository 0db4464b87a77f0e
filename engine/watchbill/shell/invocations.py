"""Static enumeration of the simple commands in a script."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tree_sitter import Node

from watchbill.shell.expansion import (
    MAX_ALTERNATIVES,
    UNKNOWN,
    Variables,
    expand_command,
    expand_word,
    predict_output,
    split_fields,
)
from watchbill.shell.syntax import (
    FILTER_PROGRAMS,
    get_program,
    get_text,
    list_downstream_stages,
    map_pipe_readers,
    parse_script,
    walk_nodes,
)

_CONDITIONAL_NODES = ("if_statement", "case_item", "list", "do_group")
_COMPARING_PROGRAMS = frozenset({"diff", "cmp", "grep", "egrep", "fgrep", "rg", "jq", "awk", "test"})


@dataclass(frozen=True, slots=True)
class Invocation:
    argv: tuple[str, ...]
    directory: str
    stdin_path: str | None
    input_paths: tuple[str, ...]
    """Globs for the paths that an earlier pipeline stage, such as `find`, prints to its stdin."""
    is_output_checked: bool
    """Whether another command evaluates its stdout, through a pipe, a substitution or a file."""


def list_invocations(script: str, directory: str, variables: Variables) -> Iterator[Invocation]:
    """Yield the commands of `script` in source order, tracking assignments and `cd` from the initial
    `variables` and `directory`.

    A command whose words can have several values is yielded once for each expansion.
    """
    root = parse_script(script.encode(errors="surrogateescape"))
    known_variables = dict(variables)
    readers = map_pipe_readers(root)
    piped_files: dict[Node, str] = {}
    piped_paths: dict[Node, tuple[str, ...]] = {}
    functions: dict[str, str] = {}
    subshells: list[tuple[int, str]] = []
    for node in walk_nodes(root):
        while subshells and node.start_byte >= subshells[-1][0]:
            directory = subshells.pop()[1]
        known_variables["PWD"] = [directory]
        if node.type in ("subshell", "command_substitution"):
            subshells.append((node.end_byte, directory))
        elif node.type in ("variable_assignment", "for_statement"):
            known_variables |= _evaluate_assignment(node, known_variables)
        elif node.type == "function_definition":
            functions[get_text(node.named_children[0])] = get_text(node.named_children[-1])
        elif node.type == "command":
            stages = list_downstream_stages(node, readers)
            redirections = _list_redirections(node, known_variables)
            is_checked = _is_output_checked(node, stages, redirections.get(">"), root, known_variables)
            stdin_path = redirections.get("<") or piped_files.get(node)
            for argv in filter(None, expand_command(node, known_variables)):
                yield Invocation(argv, directory, stdin_path, piped_paths.get(node, ()), is_checked)
                if argv[0] in ("cd", "pushd") and len(argv) > 1 and UNKNOWN not in argv[-1]:
                    directory = posixpath.normpath(posixpath.join(known_variables["PWD"][0], argv[-1]))
                elif argv[0] == "cat" and stages:
                    piped_files[stages[0]] = argv[-1]
                elif argv[0] in functions:
                    body_variables = known_variables | bind_parameters(argv[1:])
                    yield from list_invocations(functions[argv[0]], directory, body_variables)
                elif argv[0] == "read" and (paths := _find_loop_input(node, piped_paths)):
                    known_variables[argv[-1]] = paths
                elif paths := tuple(predict_output(argv, directory)):
                    piped_paths |= dict.fromkeys(stages, paths)


def bind_parameters(arguments: Sequence[str]) -> dict[str, Sequence[str]]:
    """Return the positional parameters of a script or function that is called with `arguments`."""
    return {str(index): [argument] for index, argument in enumerate(arguments, 1)} | {"@": arguments}


def _evaluate_assignment(node: Node, variables: Variables) -> Variables:
    if not (name := node.child_by_field_name("name") or node.child_by_field_name("variable")):
        return {}
    values = [
        field
        for word in node.children_by_field_name("value")
        for value in expand_word(word, variables)
        for field in (split_fields(word, value) if node.type == "for_statement" else [value])
    ]
    if node.type == "for_statement":
        values = values or [*variables.get("@", ())]
    elif node.parent and node.parent.type in (*_CONDITIONAL_NODES, "elif_clause", "else_clause"):
        values = [*variables.get(get_text(name), ()), *values]
    return {get_text(name): values[-MAX_ALTERNATIVES:]} if values else {}


def _find_loop_input(command: Node, piped_paths: dict[Node, tuple[str, ...]]) -> tuple[str, ...]:
    return piped_paths.get(command.parent, ()) if command.parent else ()


def _is_output_checked(
    command: Node, stages: Sequence[Node], output_path: str | None, root: Node, variables: Variables
) -> bool:
    if any(get_program(stage) not in FILTER_PROGRAMS for stage in stages):
        return True
    if command.parent and command.parent.type == "command_substitution":
        return True
    if output_path in (None, "/dev/null"):
        return False
    return any(
        output_path in argv
        for node in walk_nodes(root)
        if node.start_byte >= command.end_byte and get_program(node) in _COMPARING_PROGRAMS
        for argv in expand_command(node, variables)
    )


def _list_redirections(command: Node, variables: Variables) -> dict[str, str]:
    """Return the target path, expanded with `variables`, of each redirection of `command` that has no file
    descriptor prefix, by operator.
    """
    statement = command.parent
    while statement and statement.type in ("list", "pipeline") and statement.end_byte == command.end_byte:
        statement = statement.parent
    if not statement or statement.type != "redirected_statement":
        return {}
    return {
        redirect.children[0].type: expand_word(redirect.children[1], variables)[0]
        for redirect in statement.children_by_field_name("redirect")
        if redirect.type == "file_redirect" and redirect.child_count > 1
    }
