"""The structure of command lines: wrappers, options, and names that suggest a check."""

import posixpath
import re
from collections.abc import Iterable, Sequence

SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "source", "."})
INTERPRETER_PATTERN = re.compile(
    r"(python|pypy|ruby|perl|php|lua)[\d.]*|node|deno|bun|tsx|ts-node|Rscript|pwsh|go"
)
VALUE_OPTIONS = frozenset(
    {"-W", "-X", "-I", "-o", "-O", "-r", "--require", "--import", "--loader", "--with", "--group", "--extra"}
    | {"--python", "--project", "--package", "--env-file", "-u", "-s", "-k", "-n", "--name", "-P", "-L"}
)
# Each runs the rest of its command line. Those in the second set do so after `run` or `exec`.
_WRAPPERS = frozenset(
    {"env", "time", "timeout", "nice", "nohup", "exec", "command", "sudo", "xvfb-run", "stdbuf"}
    | {"npx", "pnpx", "bunx", "uvx", "cross-env", "c8", "nyc", "flock", "setsid"}
)
_SUBCOMMAND_WRAPPERS = frozenset({"uv", "poetry", "pdm", "hatch", "pipenv", "bundle", "coverage", "conda"})
_CHECK_TOKEN_PATTERN = re.compile(
    r"(run|unit|doc|py|vi|self|type|shell|smoke)?(check(s|er|all)?|test(s|ing|er|suite|all)?)"
    r"|verif(y|ier|ication)|validat(e|ion)|(es|py)?lint(er)?|smoke|grade[rs]?|r?specs?|ci|e2e|gates?|judge"
    r"|accept(ance)?|jest|mocha|tox|nox|bats"
)
_TOOL_DIRECTORIES = frozenset({"script", "scripts", "tool", "tools", "hack", ".github"})


def is_check_name(path: str) -> bool:
    """Return whether a token in `path`, or a directory such as `scripts`, suggests a check."""
    tokens = re.findall(r"e2e|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path)
    is_tool = not _TOOL_DIRECTORIES.isdisjoint(path.split("/")[:-1])
    return is_tool or any(_CHECK_TOKEN_PATTERN.fullmatch(token.lower()) for token in tokens)


def is_check_command(argv: Sequence[str]) -> bool:
    """Return whether `argv` looks like `pytest`, `npm test` or `python -m unittest`."""
    argv = strip_wrappers(argv)
    return bool(argv) and argv[0] != "test" and any(map(is_check_name, get_entry_point(argv)))


def get_entry_point(argv: Sequence[str]) -> Sequence[str]:
    """Return the program of `argv`, and the script, module or task that it runs."""
    program = posixpath.basename(argv[0]) if argv else ""
    if program in SHELLS or INTERPRETER_PATTERN.fullmatch(program):
        return [argv[0], *drop_options(argv[1:])[:1]]
    if program in (
        "make",
        "npm",
        "pnpm",
        "yarn",
        "cargo",
        "mvn",
        "gradle",
        "mvnw",
        "gradlew",
        "dotnet",
        "just",
        "rake",
    ):
        return [argv[0], *drop_options(argv[1:])[:2]]
    return argv[:1]


def strip_wrappers(argv: Sequence[str]) -> Sequence[str]:
    while argv:
        program = posixpath.basename(argv[0])
        if program in _WRAPPERS:
            argv = drop_options(argv[1:])
            while argv and re.fullmatch(r"\w+=.*|[\d.]+[smhd]?|.*\.lock", argv[0], re.DOTALL):
                argv = argv[1:]
        elif program in _SUBCOMMAND_WRAPPERS and drop_options(argv[1:])[:1] in (["run"], ["exec"]):
            argv = drop_options(drop_options(argv[1:])[1:])
        else:
            break
    return argv


def drop_options(arguments: Sequence[str], value_options: Iterable[str] = VALUE_OPTIONS) -> list[str]:
    """Return `arguments` without the leading options.

    Each option in `value_options` also consumes the next argument.
    """
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if arguments[index] in value_options else 1
    return list(arguments[index:])


def list_option_values(arguments: Sequence[str], options: Iterable[str]) -> list[str]:
    """Return the value of each of `options` in `arguments`, as in `-C dir` or `--prefix=dir`."""
    tokens = [part for token in arguments for part in (token.split("=", 1) if token[:2] == "--" else [token])]
    return [tokens[index + 1] for index, token in enumerate(tokens[:-1]) if token in options]
