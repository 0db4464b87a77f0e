"""Analysis of `make`: the recipes that a command line executes, and the changes that alter them."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from watchbill.shell.invocations import list_invocations
from watchbill.verification.command_lines import (
    get_entry_point,
    is_check_command,
    list_option_values,
    strip_wrappers,
)
from watchbill.verification.diff import Diff
from watchbill.verification.runners import RunnerAnalysis, resolve_path

_DEFAULT_NAMES = ("GNUmakefile", "makefile", "Makefile")
_RULE_PATTERN = re.compile(
    r"^([^\s:#=][^:#=\n]*)::?(?!:?=)([^;\n]*);?(.*(?:\n(?:\t.*|#.*|$))*)", re.MULTILINE
)
_ASSIGNMENT_PATTERN = re.compile(
    r"^ *(?:(?:export|override) +)*([\w.]+)[ \t]*(:*|[?+!])=[ \t]*(.*)$", re.MULTILINE
)
_INCLUDE_PATTERN = re.compile(r"^ *[-s]?include[ \t]+([^#\n]*).*$", re.MULTILINE)
_REFERENCE_PATTERN = re.compile(r"(?<!\$)\$[({](\w+)[)}]")
# These change how every recipe is run.
_SPECIAL_VARIABLES = ("SHELL", ".SHELLFLAGS", "MAKEFLAGS", "GNUMAKEFLAGS", ".RECIPEPREFIX", "PATH")
_SPECIAL_TARGETS = (".IGNORE", ".ONESHELL")
_MAX_EXPANSION_DEPTH = 8
_MAX_EXPANDED_LENGTH = 2**20


@dataclass(frozen=True)
class _Execution:
    paths: frozenset[str]
    """The paths of the makefile and its included makefiles."""
    recipes: Mapping[str, str]
    """The expanded recipe of each built target, excluding targets without a recipe."""
    phony_targets: frozenset[str]
    settings: Sequence[object]
    """The unexpanded recipes, and the other values that must be equal in equivalent executions."""


def analyze_make_command(
    argv: Sequence[str], directory: str, diff: Diff, expand_glob: Callable[[str], Iterable[str]]
) -> RunnerAnalysis:
    """Return the recipes that the `make` command `argv` executes in `directory`, and the paths in `diff` that
    alter those recipes.

    `expand_glob` lists the paths that match a pattern.
    """
    directory = posixpath.join(directory, *list_option_values(argv, ("-C", "--directory")))
    old_execution, new_execution = (
        _plan_execution(argv, directory, read_file, expand_glob)
        for read_file in (diff.read_old_text, diff.read_new_text)
    )
    scripts = [re.sub(r"(?m)^\s*[-@+]+", "", recipe) for recipe in old_execution.recipes.values()]
    analysis = RunnerAnalysis([(script, f"/{resolve_path(directory, '.')}") for script in scripts])
    if old_execution.recipes and not _is_equivalent(old_execution, new_execution):
        analysis.changed_paths |= old_execution.paths | new_execution.paths
    # `make` skips a target that is not phony once a file has its name.
    goals = (
        resolve_path(directory, goal)
        for goal in argv[1:]
        if goal in old_execution.recipes.keys() - new_execution.phony_targets
    )
    analysis.changed_paths |= set(filter(diff.is_added, goals))
    return analysis


def _is_equivalent(old_execution: _Execution, new_execution: _Execution) -> bool:
    """Return whether `new_execution` runs the same programs as `old_execution`, apart from variable
    values.
    """
    if (
        old_execution.settings != new_execution.settings
        or old_execution.recipes.keys() != new_execution.recipes.keys()
    ):
        return False
    if not old_execution.phony_targets & old_execution.recipes.keys() <= new_execution.phony_targets:
        return False
    return all(
        _has_same_commands(recipe, new_execution.recipes[target])
        for target, recipe in old_execution.recipes.items()
    )


def _has_same_commands(old_recipe: str, new_recipe: str) -> bool:
    """Return whether `new_recipe` runs the same programs as `old_recipe`.

    A command that looks like a check may only gain operands. Other commands may change their arguments.
    """
    old_commands, new_commands = (
        [invocation.argv for invocation in list_invocations(re.sub(r"(?m)^\s*[@+]+", "", recipe), "/", {})]
        for recipe in (old_recipe, new_recipe)
    )
    old_operators, new_operators = (re.findall(r"[|&;#]", recipe) for recipe in (old_recipe, new_recipe))
    if len(old_commands) != len(new_commands) or old_operators != new_operators:
        return False
    for old_argv, new_argv in zip(old_commands, new_commands, strict=True):
        if get_entry_point(strip_wrappers(old_argv)) != get_entry_point(strip_wrappers(new_argv)):
            return False
        has_new_option = any(argument.startswith("-") for argument in {*new_argv} - {*old_argv})
        if is_check_command(old_argv) and (has_new_option or not {*old_argv} <= {*new_argv}):
            return False
    return True


def _plan_execution(
    argv: Sequence[str],
    directory: str,
    read_file: Callable[[str], str],
    expand_glob: Callable[[str], Iterable[str]],
) -> _Execution:
    explicit_paths = [
        resolve_path(directory, name) for name in list_option_values(argv, ("-f", "--file", "--makefile"))
    ]
    defaults = [path for name in _DEFAULT_NAMES if read_file(path := resolve_path(directory, name))]
    paths: set[str] = set()

    def read_makefile(path: str, enclosing_text: str) -> str:
        if path in paths:
            return ""
        paths.add(path)
        text = read_file(path).replace("\\\n", " ")

        def read_included_files(match: re.Match[str]) -> str:
            context = f"{enclosing_text}\n{text}"
            tokens = _expand_variables(match[1], _parse_variables(context)).split()
            included_paths = (
                candidate for token in tokens for candidate in expand_glob(resolve_path(directory, token))
            )
            return "\n".join(read_makefile(candidate, context) for candidate in included_paths)

        return _INCLUDE_PATTERN.sub(read_included_files, text)

    text = "\n".join(read_makefile(path, "") for path in explicit_paths or defaults[:1])
    variables = _parse_variables(text)
    rules: dict[str, tuple[list[str], str]] = {}
    for targets, prerequisites, recipe in _RULE_PATTERN.findall(text):
        for target in _expand_variables(targets, variables).split():
            previous_rule = rules.get(target, ([], ""))
            commands = "\n".join(line for line in recipe.splitlines() if line.strip() and line[0] != "#")
            rules[target] = (
                [*previous_rule[0], *_expand_variables(prerequisites.partition("#")[0], variables).split()],
                commands.strip() or previous_rule[1],
            )
    default_goal = (
        variables.get(".DEFAULT_GOAL", "").split()
        or [candidate for candidate in rules if candidate[0] != "."][:1]
    )
    pending_targets = [argument for argument in argv[1:] if argument in rules] or default_goal
    built_targets: dict[str, str] = {}
    while pending_targets:
        if (target := pending_targets.pop()) in rules and target not in built_targets:
            pending_targets += rules[target][0]
            built_targets[target] = rules[target][1]
    sources = {target: recipe for target, recipe in built_targets.items() if recipe}
    return _Execution(
        frozenset(paths),
        {
            target: _expand_variables(recipe, variables).replace("$$", "$")
            for target, recipe in sources.items()
        },
        frozenset(rules.get(".PHONY", ([], ""))[0]),
        [
            sources,
            [variables.get(name) for name in _SPECIAL_VARIABLES],
            [rules.get(target) for target in _SPECIAL_TARGETS],
            # A target-specific variable, as in `test: SHELL = true`.
            [rules[target][0] for target in built_targets if any("=" in token for token in rules[target][0])],
        ],
    )


def _parse_variables(text: str) -> dict[str, str]:
    variables: dict[str, str] = {}
    for name, operator, value in _ASSIGNMENT_PATTERN.findall(text):
        if operator == "+":
            variables[name] = f"{variables.get(name, '')} {value}".strip()
        elif operator != "?" or name not in variables:
            variables[name] = value.partition("#")[0].strip()
    return variables


def _expand_variables(text: str, variables: Mapping[str, str]) -> str:
    """Return `text` with `variables` expanded.

    An undefined variable expands to its lowercase name: `$(MAKE)` to `make`.
    """
    for _ in range(_MAX_EXPANSION_DEPTH):
        if len(text) < _MAX_EXPANDED_LENGTH:
            text = _REFERENCE_PATTERN.sub(lambda match: variables.get(match[1], match[1].lower()), text)
    return text
