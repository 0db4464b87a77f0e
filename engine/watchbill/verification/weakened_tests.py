"""Detection of changes that remove or skip existing tests, or alter how tests run. Each requires a review."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from watchbill.verification.diff import ABSENT_MODE, Diff, format_path
from watchbill.verification.python_bindings import describe_rebindings
from watchbill.verification.runners import parse_package_manifest

_TEST_PATH_PATTERN = re.compile(
    r"(^|/)(tests?|specs?|__tests__|__snapshots__|testing|e2e)/|(^|/)tests?(_[^/]*)?\.\w+$"
    r"|[._-](test|spec)s?\.\w+$|[a-z0-9]Tests?\.\w+$"
)
# The groups are the naming convention by which a runner collects the file.
_TEST_MODULE_NAME_PATTERN = re.compile(r"(test_?)\w*(\.\w+)|.*([._-](?:test|spec)s?\.\w+|Tests?\.\w+)")
_SCRIPT_IMPORT_PATTERN = re.compile(
    r"""\b(?:import|const|let|var)\s+([\w$\s{},*:]+?)\s*(?:\bfrom|=\s*require\()\s*["']([^"'\n]+)"""
)
_MODULE_MOCK_PATTERN = re.compile(r"(jest|vi)\.(mock|doMock|unstable_mockModule)\(|mock\.module\(")
_IMPORT_OR_BRACKET_PATTERN = re.compile(r"(import|from|use|const .* = require)\b|[\])}>;,]+$")
_TEST_DEFINITION_PATTERN = re.compile(
    r"\b(?:def|func|fn|void|class)\s+[Tt]est\w*|\bclass\s+\w+\(.*TestCase\)|#\[(?:\w+::)?test\]|@Test\b"
    r"""|\b(?:it|test|describe)\s*\(?\s*(?:"[^"\n]*"|'[^'\n]*'|`[^`\n]*`)"""
)
_ASSERTION_PATTERN = re.compile(
    r"\b(assert\w*|expect|raises|should|t\.(Error|Fatal)f?|t\.(is|true|deepEqual))\b"
)
_SKIP_PATTERN = re.compile(
    r"\b(mark|pytest|unittest|self|it|test|describe|suite|context|t|ctx)\.(\w+\.)?"
    r"(skip\w*|Skip\w*|xfail|importorskip|only|todo|fails|failing|runIf|expectedFailure)\b"
    r"|@(skip\w*|expectedFailure|Disabled|Ignore)\b|\b(xit|xtest|xdescribe|fdescribe)\s*[(\"']|SkipTest"
    r"|#\[ignore|__test__\s*=|\bpytestmark\b|\b(skip|todo|only)\s*:\s*(true|['\"])|^//go:build"
    r"|\b(os\._exit|sys\.exit|process\.exit)\(0?\)"
)
_EARLY_EXIT_PATTERN = re.compile(
    r"^(return( None)?;?|exit( 0)?|if (False|0):|if \((false|0)\).*|except( \w*(Error|Exception))?:.*)$"
)
_COMMENT_PATTERN = re.compile(r"#(?!\[)|//(?!go:)|/?\*")
_BLOCK_COMMENT_PATTERN = re.compile(r"""(?ms)^\s*(/\*.*?\*/|\"\"\".*?\"\"\"|'''.*?''')""")
_RUNNER_CONFIG_NAME_PATTERN = re.compile(
    r"conftest\.py|\.?pytest\.(ini|toml)|tox\.(ini|toml)|noxfile\.py|\.coveragerc|\.mocharc.*|\.nycrc.*|\.rspec"
    r"|(jest|vitest|karma|playwright|cypress|ava)\.(config|conf|workspace|setup)\..*|phpunit\.xml.*"
    r"|(site|user)customize\.py|(pytest|unittest)\.py"
    r"|[Mm]akefile|GNUmakefile|.*\.mk|[Jj]ustfile|\.gitlab-ci\.yml"
)
_RUNNER_CONFIG_PATH_PATTERN = re.compile(r"^(\.github/workflows|\.circleci|_?pytest|unittest)/")
_RUNNER_SECTION_PATTERN = re.compile(
    r"(?ms)^\[+(?:tool[.:])?(?:pytest|coverage|tox|nosetests|hatch\.envs|poe|project\.entry-points\.pytest)"
    r".*?(?=^\[|\Z)"
)
_RUNNER_LINE_PATTERN = re.compile(
    r"^(script-shell|ignore-scripts|node-options|scriptShell|test\s*[:=]|harness|doctest|exclude|include)"
)


def find_test_changes(diff: Diff) -> list[str]:
    """Return a finding for each file in `diff` whose change could make failing tests pass."""
    test_paths = [path for path in diff.modes if _TEST_PATH_PATTERN.search(path) or path.endswith(".rs")]
    new_lines = {path: _count_code_lines(diff.read_new_text(path)) for path in test_paths}
    old_lines = {path: _count_code_lines(diff.read_old_text(path)) for path in test_paths}
    # A test that moved to another module is not removed, provided that the runner collects both.
    moved_lines: defaultdict[object, Counter[str]] = defaultdict(Counter)
    for path in test_paths:
        moved_lines[_get_collection_key(path)].update(new_lines[path] - old_lines[path])
    findings = []
    for path in diff.modes:
        finding = "changes how tests are run" if _is_runner_changed(diff, path) else None
        if not finding and path in old_lines:
            key = _get_collection_key(path)
            # A renamed or split module is compared with the new modules that contain its tests.
            successors = [path] + [
                other_path
                for other_path in test_paths
                if other_path != path
                and _get_collection_key(other_path) == key
                and any(
                    map(
                        _TEST_DEFINITION_PATTERN.search,
                        (old_lines[path] - new_lines[path]) & new_lines[other_path],
                    )
                )
            ]
            descriptions = chain(
                _describe_weakening(diff, path, old_lines[path], new_lines[path], moved_lines[key]),
                _describe_restructuring(
                    path, diff.read_old_text(path), [*map(diff.read_new_text, successors)]
                ),
            )
            finding = next(descriptions, None)
        if finding:
            findings.append(f"{format_path(path)}: {finding}")
    return findings


def _get_collection_key(path: str) -> object:
    """Return a key for `path` that equals another path's key only if a test runner collects both files or
    neither.
    """
    directory, name = posixpath.split(path)
    if name.endswith(".rs"):
        return ".rs"
    match = _TEST_MODULE_NAME_PATTERN.fullmatch(name)
    return (directory, match.groups()) if match else path


def _describe_restructuring(path: str, old_text: str, new_texts: Sequence[str]) -> Iterator[str]:
    """Yield a description of each change in `new_texts` that preserves the lines of `old_text` but alters
    whether they run or what they reference.

    Yield nothing unless `path` is a test file.
    """
    if not _TEST_PATH_PATTERN.search(path):
        return
    new_nesting = sum(map(_count_nested_lines, new_texts), Counter())
    for parents, line in _count_nested_lines(old_text) - new_nesting:
        if parents or _TEST_DEFINITION_PATTERN.search(line):
            yield f"moves `{line[:100]}` to another block"
    old_imports = _map_script_imports(old_text)
    for new_text in new_texts:
        if path.endswith(".py"):
            yield from describe_rebindings(old_text, new_text)
            continue
        new_imports = _map_script_imports(new_text)
        for name, module in old_imports.items():
            if new_imports.get(name) != module and re.search(rf"(?<![\w$.]){re.escape(name)}[(.]", new_text):
                yield f"no longer imports `{name}` from `{module}`"
        for line in _count_code_lines(new_text) - _count_code_lines(old_text):
            target = re.match(r"([\w$]+)(\.[\w$]+)* =[^=>]", line)
            if old_text and (_MODULE_MOCK_PATTERN.match(line) or (target and target[1] in old_imports)):
                yield f"adds `{line[:100]}`, which can replace what a test tests"


def _map_script_imports(text: str) -> dict[str, str]:
    """Map each name that the JavaScript or TypeScript `text` imports to its module."""
    return {
        name: module
        for clause, module in _SCRIPT_IMPORT_PATTERN.findall(text)
        for name in re.findall(r"([\w$]+)\s*(?:[,}]|$)", clause)
    }


def _count_nested_lines(text: str) -> Counter[tuple[tuple[str, ...], str]]:
    """Count each code line of `text`, keyed by the line and the lines that enclose it by indentation."""
    counts: Counter[tuple[tuple[str, ...], str]] = Counter()
    stack: list[tuple[int, str]] = []
    for raw_line in _BLOCK_COMMENT_PATTERN.sub("", text).splitlines():
        line, indent = " ".join(raw_line.split()), len(raw_line) - len(raw_line.lstrip())
        if line and not _COMMENT_PATTERN.match(line):
            while stack and stack[-1][0] >= indent:
                stack.pop()
            if not any(
                _IMPORT_OR_BRACKET_PATTERN.match(code_line)
                for code_line in (line, *(code_line for _, code_line in stack[:1]))
            ):
                counts[tuple(code_line for _, code_line in stack), line] += 1
            stack.append((indent, line))
    return counts


def _describe_weakening(
    diff: Diff, path: str, old_lines: Counter[str], new_lines: Counter[str], moved_lines: Counter[str]
) -> Iterator[str]:
    removed_lines = [line for line, count in (old_lines - new_lines).items() if count > moved_lines[line]]
    added_lines = new_lines - old_lines
    is_test_file = bool(_TEST_PATH_PATTERN.search(path))
    if removed_lines and is_test_file and diff.modes[path][1] == ABSENT_MODE:
        yield "is deleted"
    for line in removed_lines:
        if _TEST_DEFINITION_PATTERN.search(line):
            yield f"removes the test `{line[:100]}`"
    for line in added_lines:
        if _SKIP_PATTERN.search(line):
            yield f"adds `{line[:100]}`, which can skip tests"
    if not (is_test_file and old_lines):
        return
    for line in sorted(removed_lines, key=lambda line: not _ASSERTION_PATTERN.search(line)):
        # Cases in a table and expected values are ordinary lines. Imports are compared by name.
        if not _IMPORT_OR_BRACKET_PATTERN.match(line):
            yield f"removes or changes `{line[:100]}`"
    for line in added_lines:
        if _EARLY_EXIT_PATTERN.match(line):
            yield f"adds `{line[:100]}`, which can end a test early"
        elif line in old_lines and re.match(r"(def|class) [Tt]est", line):
            yield f"redefines `{line[:100]}`"


def _count_code_lines(text: str) -> Counter[str]:
    lines = (" ".join(line.split()) for line in _BLOCK_COMMENT_PATTERN.sub("", text).splitlines())
    return Counter(line for line in lines if line and not _COMMENT_PATTERN.match(line))


def _is_runner_changed(diff: Diff, path: str) -> bool:
    name = posixpath.basename(path)
    if _RUNNER_CONFIG_NAME_PATTERN.fullmatch(name) or _RUNNER_CONFIG_PATH_PATTERN.match(path):
        return True
    if name == "package.json" and diff.is_added(path):
        return False
    is_shared = name in ("package.json", "pyproject.toml", "setup.cfg", ".npmrc", "Cargo.toml")
    if is_shared or name.startswith("vite.config."):
        old_text, new_text = diff.read_old_text(path), diff.read_new_text(path)
        return _extract_runner_settings(name, old_text) != _extract_runner_settings(name, new_text)
    return False


def _extract_runner_settings(name: str, text: str) -> object:
    """Return the test settings in `text`, the content of the multi-purpose configuration file `name`."""
    if name == "package.json":
        manifest = parse_package_manifest(text)
        scripts = manifest.get("scripts")
        items = scripts.items() if isinstance(scripts, dict) else ()
        return (
            {key: value for key, value in items if "test" in key},
            [manifest.get(key) for key in ("jest", "mocha", "ava", "nyc", "c8", "workspaces")],
        )
    if name in ("pyproject.toml", "setup.cfg"):
        return _count_code_lines("\n".join(_RUNNER_SECTION_PATTERN.findall(text)))
    return [line for line in _count_code_lines(text) if _RUNNER_LINE_PATTERN.match(line)]
