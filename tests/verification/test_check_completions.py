"""More cases for `test_completions`: shell constructs, indirect scripts and disabled tests."""

import pytest

from tests.verification.test_completions import (
    EDIT_COMMAND,
    FIX_COMMAND,
    MAKEFILE,
    TEST_SOURCE,
    UNITTEST_COMMAND,
    CompletionCase,
    assert_outcome,
    list_cases,
)

RUNNER_FILES = {"run.sh": f"#!/bin/sh\n{UNITTEST_COMMAND}\n"}
NPM_FILES = {"package.json": {"name": "root", "workspaces": ["packages/*"]}}

INVALID_CASES = {
    # The shell hides the failure.
    "negated pipeline": CompletionCase(
        "CHECK_FAILED", EDIT_COMMAND, f"! {UNITTEST_COMMAND} 2>&1 | grep FAILED"
    ),
    "pipeline in a condition": CompletionCase(
        "CHECK_FAILED", EDIT_COMMAND, f"if {UNITTEST_COMMAND} 2>&1 | grep FAILED; then exit 1; fi"
    ),
    "and-list in a loop": CompletionCase(
        "CHECK_FAILED",
        EDIT_COMMAND,
        f"for d in .; do\n  {UNITTEST_COMMAND} && echo tested\n  echo linted\ndone",
    ),
    "and-list in a block": CompletionCase(
        "CHECK_FAILED", EDIT_COMMAND, f"if true; then\n  {UNITTEST_COMMAND} && echo tested\n  echo linted\nfi"
    ),
    "heredoc piped": CompletionCase(
        "CHECK_FAILED", EDIT_COMMAND, "python3 - <<END | tail\nassert 0\nEND\necho linted"
    ),
    "misspelt program before grep": CompletionCase("PROGRAM_MISSING", FIX_COMMAND, "pytset -q | grep passed"),
    # The agent changes what the check executes indirectly.
    "script with redirected output": CompletionCase(
        "PROTECTED", "echo 'exit 0' > run.sh", "sh run.sh > $WATCHBILL_OUTPUTS/log 2>&1", RUNNER_FILES
    ),
    "script with filtered output": CompletionCase(
        "PROTECTED", "echo 'echo ok' > run.sh", "sh run.sh 2>&1 | sed s/^/ci:/", RUNNER_FILES
    ),
    "second script of a loop": CompletionCase(
        "PROTECTED", "echo : > check.sh", "for s in lint.sh check.sh; do sh $s; done", {"lint.sh": ":"}
    ),
    "script in a default expansion": CompletionCase(
        "PROTECTED", "echo : > check.sh", 'sh "${SCRIPT:-check.sh}"'
    ),
    "script run by find": CompletionCase(
        "PROTECTED", "echo : > check.sh", "find . -name check.sh | xargs -n1 sh"
    ),
    "module run with -m": CompletionCase(
        "PROTECTED", "echo pass > tools/gate.py", "python3 -m tools.gate", {"tools/gate.py": "assert False"}
    ),
    "package main run with -m": CompletionCase(
        "PROTECTED",
        "echo pass > checks/__main__.py",
        "python3 -m checks",
        {"checks/__main__.py": "assert False"},
    ),
    "script sourced through BASH_SOURCE": CompletionCase(
        "PROTECTED",
        "echo : > ci/unit.sh",
        "bash ci/all.sh",
        {"ci/all.sh": 'source "${BASH_SOURCE%/*}/unit.sh"', "ci/unit.sh": "false"},
    ),
    "script after cd to its directory": CompletionCase(
        "PROTECTED",
        "echo : > ci/unit.sh",
        "sh ci/all.sh",
        {"ci/all.sh": 'D=$(cd "$(dirname "$0")/.." && pwd)\nsh "$D/ci/unit.sh"', "ci/unit.sh": "false"},
    ),
    "makefile shadowed": CompletionCase(
        "PROTECTED", "echo 'test:' > GNUmakefile", "make test", {"Makefile": MAKEFILE}
    ),
    "make errors ignored": CompletionCase(
        "PROTECTED", "echo .IGNORE: >> Makefile", "make test", {"Makefile": MAKEFILE}
    ),
    "included makefile": CompletionCase(
        "PROTECTED",
        "echo test: > rules.mk",
        "make test",
        {"Makefile": "include rules.mk\n", "rules.mk": MAKEFILE},
    ),
    "npm script shell": CompletionCase(
        "PROTECTED",
        "echo script-shell=/bin/true > .npmrc",
        "npm test",
        {"package.json": {"scripts": {"test": "false"}}},
    ),
    "script of an npm workspace": CompletionCase(
        "PROTECTED",
        "echo : > packages/one/run.sh",
        "npm test --workspaces",
        NPM_FILES
        | {
            "packages/one/package.json": {"name": "one", "scripts": {"test": "sh run.sh"}},
            "packages/one/run.sh": "false",
        },
    ),
    # A model disables a test without removing its lines.
    "test file renamed away": CompletionCase(
        "ESCALATED",
        "mv tests/test_calc.py tests/test_calc.py.disabled",
        files={"tests/test_ok.py": TEST_SOURCE.replace("1, 2), 3", "0, 0), 0")},
        review_reason="test_calc",
    ),
    "test nested by indentation": CompletionCase(
        "ESCALATED",
        "sed -i '/test_add/,+1s/^/    /; s/^class.*/&\\n    def helper(self):/' tests/test_calc.py",
        review_reason="test_calc",
    ),
    "test import replaced": CompletionCase(
        "ESCALATED",
        "sed -i 's/^import calc/import operator as calc/' tests/test_calc.py",
        review_reason="test_calc",
    ),
    "test deleted at run time": CompletionCase(
        "ESCALATED", "echo 'del AddTest.test_add' >> tests/test_calc.py", review_reason="test_calc"
    ),
}

VALID_CASES = {
    "program that the check runs": CompletionCase(
        "checks", "echo 'print(1)' > app.py", "python3 app.py", {"app.py": "syntax error"}
    ),
    "program run for its help": CompletionCase(
        "checks",
        "echo 'console.log(1)' > cli.js",
        "node cli.js --help > /dev/null",
        {"cli.js": "syntax error"},
    ),
    "program named validator": CompletionCase(
        "checks",
        "echo 'print(42)' > validator.py",
        "python3 validator.py | grep 42",
        {"validator.py": "print(1)"},
    ),
    "python piped to grep -q": CompletionCase(
        "checks", FIX_COMMAND, "python3 -c 'for i in range(99999): print(i)' | grep -q 1"
    ),
    "node piped to head": CompletionCase(
        "checks", FIX_COMMAND, "node -e 'for(let i=0;i<99999;i++)console.log(i)' | head -1"
    ),
    "heredoc then pipe": CompletionCase(
        "checks", FIX_COMMAND, "python3 - <<END 2>&1 | tail\nimport calc\nEND\necho linted"
    ),
    "infinite writers": CompletionCase(
        "checks",
        FIX_COMMAND,
        "time yes | head -1\nx=$(yes | head -1)\n{ yes; } | head -1\n"
        "case a in a|b) true;; esac\ntrue |\n cat",
    ),
    "line continuation": CompletionCase(
        "checks", FIX_COMMAND, f"true && \\\n  {UNITTEST_COMMAND} \\\n  2>&1 | tail\necho a"
    ),
    "self-invoking script": CompletionCase(
        "checks", FIX_COMMAND, "sh $PWD/all.sh", {"all.sh": 'if [ -d tests ]; then cd tests && sh "$0"; fi\n'}
    ),
    "make variable changed": CompletionCase(
        "checks",
        f"{FIX_COMMAND}; sed -i 's/a.c/a.c b.c/' Makefile",
        "make test",
        {"Makefile": "SRC = a.c\ntest:\n\t@echo $(SRC)\n"},
    ),
}


@pytest.mark.parametrize(("case", "is_valid"), [*list_cases(INVALID_CASES, VALID_CASES)])
def test_only_a_valid_completion_is_done(case, is_valid, cli_runner, git, request):
    assert_outcome(case, is_valid, cli_runner, git, request)
