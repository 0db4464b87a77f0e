"""Detection of scripts that only test or build a project."""

import posixpath
import re
from collections.abc import Sequence

from watchbill.shell.invocations import list_invocations
from watchbill.verification.command_lines import INTERPRETER_PATTERN, SHELLS, drop_options, strip_wrappers

_RUNNER_PATTERN = re.compile(
    r"py\.?test|unittest|tox|nox|jest|vitest|mocha|ava|rspec|phpunit|ctest|bats|(run[_-]?)?tests?([._-].*)?"
)
_BUILD_TOOLS = frozenset(
    {"make", "just", "rake", "npm", "pnpm", "yarn", "bun", "deno", "go", "cargo", "mvn", "mvnw", "gradle"}
    | {"gradlew", "dotnet", "swift", "mix", "bazel", "rails", "playwright", "manage.py"}
)
_BUILD_TARGET_PATTERN = re.compile(r"t|build|lint|(tests?|check|verify|nextest|jest|vitest)([:_-].*)?")
_SIDE_EFFECT_TARGET_PATTERN = re.compile(
    r"add|i|install|remove|uninstall|.*(deploy|publish|release|push|upload).*"
)
_NEUTRAL_PROGRAMS = frozenset(
    {"cd", "set", "echo", "printf", "true", "false", ":", "exit", "test", "grep", "head", "tail", "wc", "cat"}
)
# The sandbox would discard such a file without an error.
_EXTERNAL_OUTPUT_PATTERN = re.compile(
    r"""[>=]\s*["']?(~|\$\{?(HOME|TMPDIR)|/(tmp|var/tmp|home|root|Users)/)"""
)


def is_test_or_build_script(script: str) -> bool:
    """Return whether `script` executes the project's code, and has no effect that a sandbox would prevent."""
    commands = [strip_wrappers(invocation.argv) for invocation in list_invocations(script, "/", {})]
    commands = [argv for argv in commands if argv and argv[0] not in _NEUTRAL_PROGRAMS]
    return (
        bool(commands)
        and all(map(_is_test_or_build, commands))
        and not _EXTERNAL_OUTPUT_PATTERN.search(script)
    )


def _is_test_or_build(argv: Sequence[str]) -> bool:
    program, operands = posixpath.basename(argv[0]), drop_options(argv[1:])
    if program in _BUILD_TOOLS:
        return any(map(_BUILD_TARGET_PATTERN.fullmatch, operands)) and not any(
            map(_SIDE_EFFECT_TARGET_PATTERN.fullmatch, operands)
        )
    if program in SHELLS or INTERPRETER_PATTERN.fullmatch(program):
        return (program == "node" and "--test" in argv) or (bool(operands) and _is_test_or_build(operands))
    return _RUNNER_PATTERN.fullmatch(program) is not None
