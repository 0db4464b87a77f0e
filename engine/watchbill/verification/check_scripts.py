"""Static analysis of the base commit to find the repository files that a task's checks execute.

Directories here are absolute, with the worktree's root as `/`. Paths are relative to that root.
"""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice, takewhile

from watchbill.shell.expansion import UNKNOWN, Variables, predict_output
from watchbill.shell.invocations import Invocation, bind_parameters, list_invocations
from watchbill.verification.command_lines import (
    INTERPRETER_PATTERN,
    SHELLS,
    VALUE_OPTIONS,
    drop_options,
    is_check_command,
    is_check_name,
    list_option_values,
    strip_wrappers,
)
from watchbill.verification.diff import Diff
from watchbill.verification.makefiles import analyze_make_command
from watchbill.verification.runners import (
    PACKAGE_MANAGERS,
    RunnerAnalysis,
    analyze_package_command,
    resolve_path,
)

# With these options an interpreter takes its script from elsewhere, or only reads or tests its operands.
_NO_SCRIPT_OPTIONS = frozenset({"-c", "-e", "-p", "-l", "--eval", "--print", "--check", "--test"})
_SHELL_SHEBANG_PATTERN = re.compile(r"#!.*\b(ba|da|z|k)?sh\b")
_TEST_CODE_PATTERN = re.compile(
    r"""(?m)^assert\b|^(import|from) (unittest|pytest)\b|(require\(|from )["'](node:)?(assert|test)\b"""
)
# A script can recurse into unlimited new directories, so the set of visited scripts alone does not bound the
# scan.
_MAX_SCRIPT_DEPTH = 16
_MAX_SCRIPT_VISITS = 64
_MAX_GLOB_MATCHES = 1000
_SKIPPED_DIRECTORIES = frozenset({".git", ".venv", "node_modules"})


@dataclass
class CheckScripts:
    patterns: set[str] = field(default_factory=set)
    """Repository paths of the executed files that decide a check's result, as shell globs."""
    programs: set[str] = field(default_factory=set)
    """Executed files that may be the code under test, as `app.py` is in `python app.py`."""
    changed_runners: set[str] = field(default_factory=set)
    """Each manifest, makefile or configuration file whose change alters what the checks execute."""
    sources: list[str] = field(default_factory=list)
    """The text of every command and script that was found."""

    def is_executed(self, path: str) -> bool:
        return any(path == pattern or fnmatchcase(path, pattern) for pattern in self.patterns)


def find_check_scripts(
    commands: Iterable[str], diff: Diff, prefix: str, variables: Mapping[str, str]
) -> CheckScripts:
    """Return the files that `commands` execute in the worktree directory `prefix`, with the environment
    `variables`.

    Scripts are read from the base commit of `diff`.
    """
    scanner = _ScriptScanner(diff, prefix, {name: [value] for name, value in variables.items()})
    for command in commands:
        scanner.scan_script(command, posixpath.normpath(f"/{prefix}"))
    return scanner.result


class _ScriptScanner:
    def __init__(self, diff: Diff, prefix: str, variables: Variables) -> None:
        self._diff = diff
        self._prefix = prefix
        self._variables = variables
        self._visits: dict[tuple[str, str], set[tuple[str, ...]]] = {}
        self._active_scripts: list[str] = []
        self.result = CheckScripts()

    def scan_script(self, script: str, directory: str, argv: Sequence[str] = ()) -> None:
        """Record the files that `script` executes in `directory`.

        `argv` contains the script's `$0` and arguments, if any.
        """
        is_recursive = self._active_scripts.count(script) > 1
        visits = self._visits.setdefault((script, directory), set())
        if is_recursive or len(self._active_scripts) >= _MAX_SCRIPT_DEPTH:
            return
        if tuple(argv) in visits or len(visits) >= _MAX_SCRIPT_VISITS:
            return
        visits.add(tuple(argv))
        self.result.sources.append(script)
        variables = {**self._variables, "0": argv[:1], **bind_parameters(argv[1:])}
        self._active_scripts.append(script)
        for invocation in list_invocations(script, directory, variables):
            self._scan_command(invocation.argv, invocation)
        self._active_scripts.pop()

    def _scan_command(self, argv: Sequence[str], invocation: Invocation) -> None:
        if not (argv := strip_wrappers(argv)):
            return
        program, arguments, directory = posixpath.basename(argv[0]), argv[1:], invocation.directory
        if program in PACKAGE_MANAGERS:
            self._add_runner(analyze_package_command(argv, directory, self._diff, self._expand_glob))
            if (operands := drop_options(arguments))[:1] == ["exec"]:
                self._scan_command(drop_options(operands[1:]), invocation)
        if program in ("make", "gmake"):
            self._add_runner(analyze_make_command(argv, directory, self._diff, self._expand_glob))
        elif program in ("find", "xargs"):
            self._scan_command_template(argv, invocation)
        elif program == "eval":
            self.scan_script(" ".join(arguments), directory)
        elif program in SHELLS or argv[0] == ".":
            self._scan_shell(arguments, invocation)
        elif INTERPRETER_PATTERN.fullmatch(program):
            self._scan_interpreter(program, arguments, invocation)
        elif "/" in argv[0] or program.endswith(".py"):
            self._add_script(argv, invocation)
        elif program != "test" and is_check_name(program):
            self.result.patterns |= {f"*bin/{program}", f"*scripts/{program}"}  # Found through PATH.

    def _scan_command_template(self, argv: Sequence[str], invocation: Invocation) -> None:
        """Scan the command that `argv`, a `find -exec` or `xargs` command line, runs for each path.

        `invocation` provides the working directory and the piped input paths.
        """
        if posixpath.basename(argv[0]) == "find":
            options = list(takewhile(lambda argument: argument not in ("-exec", "-execdir"), argv))
            template, placeholder = [*argv[len(options) + 1 :]], "{}"
            paths: Sequence[str] = predict_output(options, invocation.directory) if template else ()
        else:
            template, paths = drop_options(argv[1:], ("-I", "-n", "-P", "-L")), invocation.input_paths
            placeholder = next(iter(list_option_values(argv, ("-I",))), "{}")
        if not any(placeholder in argument for argument in template):
            template.append(placeholder)
        for path in paths or [UNKNOWN]:
            self._scan_command([argument.replace(placeholder, path) for argument in template], invocation)

    def _scan_shell(self, arguments: Sequence[str], invocation: Invocation) -> None:
        flags, operands = "", list(arguments)
        while operands and operands[0].startswith(("-", "+")):
            option = operands.pop(0)
            flags += "" if option.startswith("--") else option
            if not option.startswith("--") and option.endswith(("o", "O")):
                del operands[:1]
        if "c" in flags and operands:
            self.scan_script(operands[0], invocation.directory, operands[1:])
        elif "n" not in flags:
            self._add_script(operands or [invocation.stdin_path or UNKNOWN], invocation, is_shell=True)

    def _scan_interpreter(self, program: str, arguments: Sequence[str], invocation: Invocation) -> None:
        is_python = program.startswith(("python", "pypy"))
        operands = drop_options(arguments, {"-W", "-X"} if is_python else VALUE_OPTIONS)
        options = set(arguments[: len(arguments) - len(operands)])
        if program in ("go", "deno", "bun") and operands[:1] == ["run"]:
            operands = drop_options(operands[1:])
        if "-m" in options and operands:
            if operands[0] == "coverage":
                self._scan_command(operands, invocation)
            for root in ("", "src/"):
                for suffix in (".py", "/__main__.py"):
                    self._add_script([root + operands[0].replace(".", "/") + suffix], invocation)
        elif not options & _NO_SCRIPT_OPTIONS and (path := next(iter(operands), invocation.stdin_path)):
            self._add_script([path], invocation)
            if is_python:
                self._add_script([f"{path}/__main__.py"], invocation)

    def _add_runner(self, analysis: RunnerAnalysis) -> None:
        self.result.changed_runners |= analysis.changed_paths
        for script, directory in analysis.scripts:
            self.scan_script(script, directory)

    def _add_script(self, argv: Sequence[str], invocation: Invocation, *, is_shell: bool = False) -> None:
        """Record each file that `argv[0]`, a path or a glob, can name in the directory of `invocation`.

        With `is_shell`, each file is treated as a shell script regardless of its extension and shebang.
        """
        if argv[0].endswith(UNKNOWN):
            return
        path_pattern = argv[0].replace(f"{UNKNOWN}/", "**/").replace(UNKNOWN, "*")
        for path in self._expand_glob(resolve_path(invocation.directory, path_pattern)):
            target = os.path.relpath(os.path.realpath(self._diff.root / path), self._diff.root.resolve())
            source = (
                ""
                if target.startswith("../")
                else self._diff.read_old_text(path) or self._diff.read_old_text(target)
            )
            is_shell_script = is_shell or path.endswith(".sh") or bool(_SHELL_SHEBANG_PATTERN.match(source))
            if is_check_name(path.removeprefix(f"{self._prefix}/")):
                is_check = True
            elif is_shell_script:
                # In `./app | diff - expected`, `app` is the program under test and `diff` determines the
                # result.
                commands = list_invocations(source, invocation.directory, {})
                is_check = not invocation.is_output_checked or any(
                    is_check_command(command.argv) for command in commands
                )
            else:
                is_check = bool(_TEST_CODE_PATTERN.search(source))
            if is_check:
                self.result.patterns |= {glob.escape(path), glob.escape(target)}
            elif not invocation.is_output_checked:
                self.result.programs |= {path, target}
            if is_check and is_shell_script:
                self.scan_script(source, invocation.directory, [f"/{path}", *argv[1:]])
            else:
                self.result.sources.append(source)

    def _expand_glob(self, pattern: str) -> list[str]:
        """Return the paths in the worktree or the diff that match `pattern`, or `[pattern]` if it is a
        literal path.
        """
        if not glob.has_magic(pattern) or pattern in self._diff.modes:
            return [pattern]
        variants = {pattern, pattern.replace("**/", "")}
        changed = [
            path for path in self._diff.modes if any(fnmatchcase(path, variant) for variant in variants)
        ]
        return sorted({*changed, *islice(self._walk_matches(pattern, variants), _MAX_GLOB_MATCHES)})

    def _walk_matches(self, pattern: str, variants: Iterable[str]) -> Iterable[str]:
        """Yield the files that match `variants` of `pattern`, skipping symlinks, `.git` and dependency
        directories.
        """
        base = "/".join(takewhile(lambda part: not glob.has_magic(part), pattern.split("/")))
        for directory, subdirectories, names in os.walk(self._diff.root / base):
            subdirectories[:] = [name for name in subdirectories if name not in _SKIPPED_DIRECTORIES]
            parent = os.path.relpath(directory, self._diff.root)
            if "**" not in pattern and resolve_path(parent, "_").count("/") >= pattern.count("/"):
                subdirectories.clear()
            for path in (resolve_path(parent, name) for name in names):
                if any(fnmatchcase(path, variant) for variant in variants):
                    yield path
