"""Static expansion of shell words into their possible values."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, pairwise, product, takewhile

from tree_sitter import Node

from watchbill.shell.syntax import get_program, get_text, walk_nodes

UNKNOWN = "\0"
"""The placeholder for the part of a shell word that only running the script could determine."""
MAX_ALTERNATIVES = 64

Variables = Mapping[str, Sequence[str]]
"""Every value that each variable can have. `PWD` is always present."""

_PARAMETER_PATTERN = re.compile(r"\$\{?(\w+|[@*])(?:\[[^]]*\])?(:?[-=?]|%|)(.*?)\}?", re.DOTALL)


def expand_command(command: Node, variables: Variables) -> list[tuple[str, ...]]:
    """Return each argument list to which the simple command `command` can expand, given `variables`."""
    words = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    alternatives = [[split_fields(word, value) for value in expand_word(word, variables)] for word in words]
    return [
        tuple(field for fields in choice for field in fields)
        for choice in islice(product(*alternatives), MAX_ALTERNATIVES)
    ]


def split_fields(word: Node, value: str) -> list[str]:
    """Split `value`, an expansion of `word`, at whitespace if `word` is an unquoted parameter."""
    inner = word.named_children[0] if word.type == "command_name" else word
    return value.split() if inner.type in ("simple_expansion", "expansion") else [value]


def expand_word(word: Node, variables: Variables) -> list[str]:
    """Return the possible values of `word` given `variables`. The list is never empty."""
    values: Iterable[str] = ()
    match word.type:
        case "word" | "number" | "string_content":
            values = [get_text(word).replace("\\", "")]
        case "raw_string":
            values = [get_text(word)[1:-1]]
        case "array":
            values = [value for part in word.named_children for value in expand_word(part, variables)]
        case "command_name" | "concatenation":
            values = map("".join, product(*(expand_word(part, variables) for part in word.named_children)))
        case "string":
            # Whitespace between expansions belongs to no named child.
            parts, source, position = [], word.text or b"", 1
            for part in word.named_children:
                gap = source[position : part.start_byte - word.start_byte].decode(errors="replace")
                parts += [[gap], expand_word(part, variables)]
                position = part.end_byte - word.start_byte
            values = map("".join, product(*parts))
        case "simple_expansion" | "expansion":
            values = _expand_parameter(word, variables)
        case "command_substitution":
            values = _expand_substitution(word, variables)
    return list(islice(values, MAX_ALTERNATIVES)) or [UNKNOWN]


def predict_output(argv: Sequence[str], directory: str) -> list[str]:
    """Return globs for the paths that `argv` prints in `directory`; empty if they are not known."""
    operands = [argument for argument in argv[1:] if not argument.startswith("-")]
    match posixpath.basename(argv[0]) if argv else "":
        case "pwd":
            return [directory]
        case "dirname":
            return [posixpath.dirname(argument) or "." for argument in operands]
        case "realpath" | "readlink":
            return [posixpath.normpath(posixpath.join(directory, argument)) for argument in operands]
        case "echo" | "ls":
            return operands
        case "printf":
            return operands[1:]
        case "git" if "--show-toplevel" in argv:
            return ["/"]
        case "git" if operands[:1] == ["ls-files"]:
            return operands[1:]
        case "find":
            roots = list(takewhile(lambda argument: not argument.startswith(("-", "(", "!")), argv[1:])) or [
                "."
            ]
            names = [value for option, value in pairwise(argv) if option in ("-name", "-iname")]
            paths = [value for option, value in pairwise(argv) if option == "-path"]
            return (
                [f"{root}/**/{name}" for root in roots for name in names]
                or paths
                or [f"{root}/**/*" for root in roots]
            )
    return []


def _expand_parameter(word: Node, variables: Variables) -> list[str]:
    if not (match := _PARAMETER_PATTERN.fullmatch(get_text(word).strip())):
        return []
    name, operator, operand = match.groups()
    values = list(variables.get("0" if name == "BASH_SOURCE" else name, ()))
    if operator.endswith(("-", "=")):
        defaults = [expand_word(part, variables) for part in word.named_children[1:]]
        return [*values, *map("".join, islice(product(*defaults), MAX_ALTERNATIVES))]
    if operator == "%":
        return [posixpath.dirname(value) for value in values] if operand == "/*" else []
    return values if operator or not operand else []


def _expand_substitution(substitution: Node, variables: Variables) -> list[str]:
    """Return the predicted output of `substitution` given `variables`.

    Leading `cd` commands are applied, as in `$(cd dir && pwd)`.
    """
    directory = variables["PWD"][0]
    position = substitution.start_byte
    for node in walk_nodes(substitution):
        if node.type != "command" or node.start_byte < position:
            continue
        position = node.end_byte
        commands = expand_command(node, {**variables, "PWD": [directory]})
        if get_program(node) != "cd":
            return [path for argv in commands for path in predict_output(argv, directory)]
        directory = posixpath.normpath(posixpath.join(directory, commands[0][-1]))
    return []
