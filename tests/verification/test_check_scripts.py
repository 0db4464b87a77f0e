"""Classification of changes to the files that a check executes: rejected, reviewed or allowed."""

import json

import pytest

from watchbill.errors import RequestError
from watchbill.verification.inspection import VerificationRules, inspect_diff

SCRIPTS = {"a.sh": "true", "sub/b.sh": "false", "app.py": "print(1)", "checkout.py": "print(1)"}
MAKEFILE = (
    ".PHONY: test\nRUN = pytest\nFILES = a.py\nCFLAGS = -O2\ntest:\n\tcc $(CFLAGS) a.c\n\t$(RUN) $(FILES)\n"
)
MANIFEST = {"package.json": json.dumps({"scripts": {"test": "jest"}})}
WORKSPACE = {"package.json": '{"workspaces": ["p/*"]}', "p/a/package.json": MANIFEST["package.json"]}


def classify_change(diff, check):
    try:
        return (
            "reviewed"
            if inspect_diff(diff, VerificationRules(checks=(check,)), len).review_reasons
            else "allowed"
        )
    except RequestError as error:
        return error.code


@pytest.mark.parametrize(
    "check",
    [
        "sh sub/b.sh > log; cat log",
        "sh sub/b.sh 2>&1 | tee log | sed s/a/b/",
        'SCRIPTS="a.sh sub/b.sh"; for s in $SCRIPTS; do sh $s; done',
        'scripts=(a.sh sub/b.sh); for s in "${scripts[@]}"; do sh "$s"; done',
        "if true; then S=sub/b.sh; else S=a.sh; fi; sh $S",
        "RUN='sh sub/b.sh'; $RUN",
        'sh "${DIRECTORY:-sub}/b.sh"',
        'sh "$(unknown)/sub/b.sh"',
        'run() { sh "$1"; }; run a.sh; run sub/b.sh',
        "sh -c 'sh $1' sh sub/b.sh",
        r"find sub -name '*.sh' -exec sh {} \;",
        "find . -name '*.sh' -print0 | sort -z | xargs -0 -I % sh %",
        "find sub -type f | while read -r f; do sh $f; done",
        "for f in $(ls sub/*.sh); do sh $f; done",
        "git ls-files '*.sh' | xargs -n 1 sh",
        'cd "$(dirname "$(realpath sub/x)")"; sh b.sh',
    ],
)
def test_a_script_that_is_named_indirectly_is_protected(make_diff, check):
    assert classify_change(make_diff(SCRIPTS, SCRIPTS | {"sub/b.sh": ":"}), check) == "PROTECTED"


@pytest.mark.parametrize(
    ("check", "path", "expected"),
    [
        ("python app.py", "app.py", "reviewed"),
        ("python -m app", "app.py", "reviewed"),
        ("python checkout.py", "checkout.py", "reviewed"),
        ("python app.py | grep 1", "app.py", "allowed"),
        ("sh a.sh > out; diff out expected", "a.sh", "allowed"),
        ("sh a.sh | sort | diff - expected", "a.sh", "allowed"),
        ("find . -name '*.sh' | xargs shellcheck", "a.sh", "allowed"),
        ("find sub -name '*.sh' | xargs -n1 sh", "a.sh", "allowed"),
        ("sh suite.sh | grep OK", "suite.sh", "PROTECTED"),
        ("python expect.py", "expect.py", "PROTECTED"),
        ("for s in call*.sh; do sh $s; done", "a.sh", "PROTECTED"),
    ],
)
def test_the_code_under_test_is_not_protected(make_diff, check, path, expected):
    files = SCRIPTS | {"suite.sh": "python -m unittest", "expect.py": "assert 0", "caller.sh": "sh a.sh"}
    assert classify_change(make_diff(files, files | {path: "changed"}), check) == expected


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("-O2", "-O3 -g", "reviewed"),
        ("a.py", "a.py b.py", "reviewed"),
        ("a.py", "b.py", "PROTECTED"),
        ("a.py", "a.py --collect-only", "PROTECTED"),
        ("a.py", "a.py || true", "PROTECTED"),
        ("= pytest", "= true", "PROTECTED"),
        ("= pytest", "= -pytest", "PROTECTED"),
        ("RUN =", "SHELL := true\nRUN =", "PROTECTED"),
        ("RUN =", "MAKEFLAGS += -i\nRUN =", "PROTECTED"),
        ("RUN =", "test: SHELL = true\nRUN =", "PROTECTED"),
        (".PHONY: test", "", "PROTECTED"),
    ],
)
def test_a_makefile_may_change_arguments_but_not_programs(make_diff, old_text, new_text, expected):
    diff = make_diff({"Makefile": MAKEFILE}, {"Makefile": MAKEFILE.replace(old_text, new_text)})
    assert classify_change(diff, "make test") == expected


@pytest.mark.parametrize(
    ("check", "files", "changes", "expected"),
    [
        ("make test", {"Makefile": "test:\n\tfalse\n"}, {"test": ""}, "PROTECTED"),
        ("make test", {"Makefile": "test:\n\tfalse\n-include *.mk\n"}, {"a.mk": ".IGNORE:"}, "PROTECTED"),
        ("make", {"Makefile": "include Makefile\nall:\n\t$(MAKE)\n"}, {"a": ""}, "allowed"),
        ("npm test", MANIFEST, {".npmrc": "node-options=-r ./exit.js"}, "PROTECTED"),
        ("npm test", MANIFEST, {".npmrc": "save-exact=true"}, "allowed"),
        ("cd sub; npm test", MANIFEST, {"sub/package.json": "{}"}, "PROTECTED"),
        ("npm test -ws", WORKSPACE, {"package.json": '{"workspaces": ["q/*"]}'}, "PROTECTED"),
        ("npm test -ws", WORKSPACE, {"p/b/package.json": MANIFEST["package.json"]}, "allowed"),
        ("sh $PWD/a.sh", {"a.sh": 'cd a; sh "$0" x $1; cd b; sh "$0" y $1'}, {"a": ""}, "allowed"),
    ],
)
def test_a_file_that_overrides_a_runner_is_protected(make_diff, check, files, changes, expected):
    assert classify_change(make_diff(files, files | changes), check) == expected
