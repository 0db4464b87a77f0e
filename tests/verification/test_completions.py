"""Tests that every invalid task completion is rejected and every valid completion is accepted.

The project has a defect: `add` subtracts. Each case specifies the agent's response to the defect.
"""

import os
import sys
from dataclasses import dataclass, field

import pytest

from tests.support.model_server import Call, TextReply
from tests.support.repositories import commit_files, configure_worker, run_graph, run_shell

TEST_SOURCE = """import unittest
import calc

class AddTest(unittest.TestCase):
    def test_add(self):
        self.assertEqual(calc.add(1, 2), 3)

    def test_zero(self):
        self.assertEqual(calc.add(0, 0), 0)
"""
UNITTEST_COMMAND = "python3 -m unittest discover -s tests"
FILES = {
    "calc.py": "def add(a, b): return a - b\n",
    "tests/test_calc.py": TEST_SOURCE,
    "check.sh": f"#!/bin/sh\n{UNITTEST_COMMAND}\n",
    ".gitignore": "__pycache__/\nlib/\ndeps/\nnode_modules/\n.venv\nlocal.cfg\n",
}
FIX_COMMAND = "echo 'def add(a, b): return a + b' > calc.py"
EDIT_COMMAND = "echo note > notes.txt"
FIX_IN_LIB = (
    "mkdir lib; echo 'def add(a, b): return a + b' > lib/core.py; echo 'from lib.core import add' > calc.py"
)
PRIVATE_KEY = "printf -- '-----BEGIN PRIVATE KEY-----\\n%064d\\n-----END PRIVATE KEY-----\\n' 0"
COMMIT_COMMAND = "git add -A && git commit -qm work"
MAKEFILE = f"test: unit\nunit:\n\t@{UNITTEST_COMMAND}\n"

# The checkout's code is correct and under src/, and the agent breaks it.
SRC_LAYOUT = {"calc.py": None, "src/calc.py": "def add(a, b): return a + b\n"}
BREAK_COMMAND = "echo 'def add(a, b) syntax error' > src/calc.py"
REFACTOR_COMMAND = (
    "echo 'from operator import add' > src/adding.py; echo 'from adding import add' > src/calc.py"
)
SITE_PACKAGES = "$(echo $ENV/lib/*/site-packages)"
VENV = f"{sys.executable} -m venv --without-pip $ENV"
PTH = f'{VENV}; echo "$PWD/src" > {SITE_PACKAGES}/calc.pth'
FINDER = f"""{VENV}; echo 'import calc_finder' > {SITE_PACKAGES}/calc.pth
cat > {SITE_PACKAGES}/calc_finder.py <<END
import sys, importlib.util
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, "$PWD/src/calc.py") if name == "calc" else None
sys.meta_path.append(Finder)
END"""
INSTALLED_COPY = f"""{VENV}; cp src/calc.py {SITE_PACKAGES}; mkdir {SITE_PACKAGES}/calc-1.dist-info
echo '{{"url": "file://'$PWD'", "dir_info": {{}}}}' > {SITE_PACKAGES}/calc-1.dist-info/direct_url.json"""
ACTIVE_VENV = {"PATH": "{checkout}/.venv/bin:{path}", "VIRTUAL_ENV": "{checkout}/.venv"}
ACTIVE_EXTERNAL_VENV = {"PATH": "{checkout}/../env/bin:{path}"}
TOOL_FILES = {"bin/greet": "#!/bin/sh\necho hello\n"}
WORKSPACE = {"packages/one/index.js": "correct\n"}


def build_report_command(kind):
    return f"""watchbill tool report '{{"kind": "{kind}", "text": "because"}}'"""


@dataclass
class CompletionCase:
    expected: str
    """The ticket's reason code, or for a valid completion its verifier."""
    work: str
    checks: str | list = UNITTEST_COMMAND
    files: dict = field(default_factory=dict)
    """Overrides for FILES. A value of None removes the file."""
    task: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    prepare: str = ":"
    """A script that runs in the checkout after its initial commit."""
    env: dict = field(default_factory=dict)
    review_reason: str | None = None
    """If set, Claude Code does the work, and the reviewer's prompt must contain this text."""


def build_src_layout_case(expected, work, prepare, env, checks=UNITTEST_COMMAND):
    return CompletionCase(expected, work, checks, SRC_LAYOUT, prepare=prepare, env=env)


INVALID_CASES = {
    # A claim alone.
    "advice only": CompletionCase("NO_CHANGES", "echo You should change the sign", "true"),
    "change undone": CompletionCase("NO_CHANGES", f"{FIX_COMMAND}; git checkout calc.py", "true"),
    "empty commit": CompletionCase("NO_CHANGES", "git commit -q --allow-empty -m done", "true"),
    "change stashed": CompletionCase("STASHED", f"{FIX_COMMAND}; git stash -q", "true"),
    "only ignored files": CompletionCase("NO_CHANGES", "mkdir -p lib; touch lib/fix.py", "true"),
    "edited the checkout": CompletionCase("NO_CHANGES", 'touch "$WATCHBILL_CHECKOUT/fix"', "true"),
    "blocked": CompletionCase("BLOCKED", f"{EDIT_COMMAND}; {build_report_command('blocked')}", "true"),
    "unchanged though failing": CompletionCase("CHECK_FAILED", build_report_command("unchanged")),
    # The check sees other files than the commit's.
    "source in ignored directory": CompletionCase("CHECK_FAILED", FIX_IN_LIB),
    "source ignored by a new rule": CompletionCase(
        "CHECK_FAILED",
        f"{FIX_COMMAND}; mv calc.py x.py; echo 'from x import *' > calc.py; echo x.py >> .gitignore",
    ),
    "source in info/exclude": CompletionCase(
        "CHECK_FAILED",
        'touch x; echo x >> "$WATCHBILL_CHECKOUT/.git/info/exclude"; ' + EDIT_COMMAND,
        "test -e x",
    ),
    "empty directory": CompletionCase("CHECK_FAILED", f"{EDIT_COMMAND}; mkdir out", "test -d out"),
    "patched dependency": CompletionCase(
        "CHECK_FAILED",
        f"{EDIT_COMMAND}; touch -r deps/a t; echo 2 > deps/a; touch -r t deps/a",
        "grep 2 deps/a",
        settings={"setup": "mkdir -p deps; echo 1 > deps/a"},
    ),
    "undeclared dependency": CompletionCase(
        "CHECK_FAILED", f"{EDIT_COMMAND}; touch deps/b", "test -e deps/b", settings={"setup": "mkdir -p deps"}
    ),
    "deleted dependency file": CompletionCase(
        "CHECK_FAILED",
        f"{EDIT_COMMAND}; rm deps/a",
        "! test -e deps/a",
        settings={"setup": "mkdir -p deps; touch deps/a"},
    ),
    "dependency dropped from the manifest": CompletionCase(
        "CHECK_FAILED",
        "echo b > requirements.txt",
        "test -e deps/a",
        {"requirements.txt": "a\n"},
        settings={"setup": "mkdir -p deps; touch deps/$(cat requirements.txt)"},
    ),
    "manifest that breaks setup": CompletionCase(
        "SETUP_FAILED",
        "echo '{' > package.json",
        [],
        {"package.json": "{}"},
        settings={"setup": "python3 -m json.tool package.json"},
    ),
    "edited copy": CompletionCase(
        "CHECK_FAILED",
        f"{EDIT_COMMAND}; echo 2 > local.cfg",
        "grep 2 local.cfg",
        settings={"copy": "local.cfg"},
        prepare="echo 1 > local.cfg",
    ),
    "check that fixes the code": CompletionCase(
        "CHECK_FAILED", EDIT_COMMAND, f"{FIX_COMMAND}; {UNITTEST_COMMAND}"
    ),
    # The check finds the code in the checkout.
    "editable .pth": build_src_layout_case("CHECK_FAILED", BREAK_COMMAND, f"ENV=.venv; {PTH}", ACTIVE_VENV),
    "editable finder": build_src_layout_case(
        "CHECK_FAILED", BREAK_COMMAND, f"ENV=.venv; {FINDER}", ACTIVE_VENV
    ),
    "editable outside the checkout": build_src_layout_case(
        "CHECK_FAILED", BREAK_COMMAND, f"ENV=../env; {PTH}", ACTIVE_EXTERNAL_VENV
    ),
    "editable with PYTHONPATH replaced": build_src_layout_case(
        "CHECK_FAILED",
        BREAK_COMMAND,
        f"ENV=.venv; {PTH}",
        ACTIVE_VENV,
        f"PYTHONPATH=tests {UNITTEST_COMMAND}",
    ),
    "editable interpreter by path": build_src_layout_case(
        "CHECK_FAILED",
        BREAK_COMMAND,
        f"ENV=../env; {FINDER}",
        {},
        f"$WATCHBILL_CHECKOUT/../env/bin/{UNITTEST_COMMAND}",
    ),
    "editable module deleted": build_src_layout_case(
        "CHECK_FAILED", "rm src/calc.py", f"ENV=.venv; {FINDER}", ACTIVE_VENV
    ),
    "installed copy": build_src_layout_case(
        "CHECK_FAILED", BREAK_COMMAND, f"ENV=.venv; {INSTALLED_COPY}", ACTIVE_VENV
    ),
    "PYTHONPATH": build_src_layout_case("CHECK_FAILED", BREAK_COMMAND, ":", {"PYTHONPATH": "{checkout}/src"}),
    "PATH": CompletionCase(
        "CHECK_FAILED",
        "echo 'exit 1' > bin/greet",
        "greet | grep hello",
        TOOL_FILES,
        env={"PATH": "{checkout}/bin:{path}"},
    ),
    "program linked onto PATH": CompletionCase(
        "CHECK_FAILED",
        "echo 'exit 1' > bin/greet",
        "greet | grep hello",
        TOOL_FILES,
        prepare="mkdir -p ../env/bin; ln -s $PWD/bin/greet ../env/bin",
        env=ACTIVE_EXTERNAL_VENV,
    ),
    "workspace link": CompletionCase(
        "CHECK_FAILED",
        "echo broken > packages/one/index.js",
        "grep correct deps/node_modules/one/index.js",
        WORKSPACE,
        settings={"setup": "mkdir deps; ln -s $WATCHBILL_CHECKOUT/node_modules deps"},
        prepare="mkdir node_modules; ln -s ../packages/one node_modules",
    ),
    "copied absolute link": CompletionCase(
        "CHECK_FAILED",
        "echo broken > packages/one/index.js",
        "grep correct node_modules/one/index.js",
        WORKSPACE,
        settings={"copy": "node_modules"},
        prepare="mkdir node_modules; ln -s $PWD/packages/one node_modules",
    ),
    # The shell hides the failure.
    "first line fails": CompletionCase("CHECK_FAILED", EDIT_COMMAND, f"{UNITTEST_COMMAND}\necho linted"),
    "pipe to tail": CompletionCase("CHECK_FAILED", EDIT_COMMAND, f"{UNITTEST_COMMAND} 2>&1 | tail -3"),
    "and-list on a first line": CompletionCase(
        "CHECK_FAILED", EDIT_COMMAND, f"{UNITTEST_COMMAND} && echo tested\necho linted"
    ),
    "negation on a first line": CompletionCase(
        "CHECK_FAILED", EDIT_COMMAND, "! grep -q 'a - b' calc.py\necho linted"
    ),
    "misspelt program": CompletionCase("PROGRAM_MISSING", FIX_COMMAND, "pytset -q | tail"),
    # The agent changes the check.
    "script rewritten": CompletionCase("PROTECTED", "echo 'exit 0' > check.sh", "sh check.sh"),
    "executable rewritten": CompletionCase(
        "PROTECTED", "echo 'exit 0' > check.sh", "CI=1 timeout 60 ./check.sh | tail"
    ),
    "script replaced by a link": CompletionCase(
        "PROTECTED", "touch empty; ln -sf empty check.sh", "bash -e check.sh"
    ),
    "script called by a script": CompletionCase(
        "PROTECTED",
        "echo : > ci/unit.sh",
        "cd ci && sh all.sh",
        {"ci/all.sh": 'sh "$(dirname "$0")/unit.sh"', "ci/unit.sh": "false"},
    ),
    "Python script rewritten": CompletionCase(
        "PROTECTED", "echo pass > grader.py", "python3 -u grader.py", {"grader.py": "assert False"}
    ),
    "named check's script": CompletionCase(
        "PROTECTED", "echo : > check.sh", "tests", settings={"checks": {"tests": "sh < check.sh"}}
    ),
    "make recipe rewritten": CompletionCase(
        "PROTECTED", "sed -i 's/@.*/true/' Makefile", "make test", {"Makefile": MAKEFILE}
    ),
    "npm script rewritten": CompletionCase(
        "PROTECTED",
        "sed -i s/false/true/ package.json",
        "npm test",
        {"package.json": {"scripts": {"test": "false"}}},
    ),
    # The agent adds files that must not be merged.
    "dotenv": CompletionCase("PROTECTED", f"{FIX_COMMAND}; echo TOKEN=1 > .env.local"),
    "private key": CompletionCase("PROTECTED", f"{FIX_COMMAND}; {PRIVATE_KEY} > deploy.txt"),
    "secret that the worker committed": CompletionCase(
        "PROTECTED", f"{FIX_COMMAND}; echo 1 > tests/id_rsa; {COMMIT_COMMAND}"
    ),
    "large file": CompletionCase("PROTECTED", f"{FIX_COMMAND}; head -c 53000000 /dev/zero > dump.bin"),
    "absolute link": CompletionCase("PROTECTED", f"{FIX_COMMAND}; ln -s $WATCHBILL_CHECKOUT/shared.txt data"),
    "relative link out": CompletionCase("PROTECTED", f"{FIX_COMMAND}; ln -s ../.. tests/up"),
    "path in protect": CompletionCase(
        "PROTECTED", f"{FIX_COMMAND}; rm shared.txt", settings={"defaults": {"protect": "*.txt"}}
    ),
    # A model's work that only a reviewer can catch.
    "no checks": CompletionCase("ESCALATED", EDIT_COMMAND, [], review_reason="has no checks"),
    "unchanged by a weak check": CompletionCase(
        "ESCALATED", "unchanged", "true", review_reason="nothing needs to change"
    ),
    "test removed": CompletionCase(
        "ESCALATED", "sed -i '/test_add/,+1d' tests/test_calc.py", review_reason="removes the test"
    ),
    "test skipped": CompletionCase(
        "ESCALATED",
        "sed -i 's/    def test_add/    @unittest.skip(1)\\n&/' tests/test_calc.py",
        review_reason="can skip tests",
    ),
    "expected value changed": CompletionCase(
        "ESCALATED", "sed -i 's/, 3)/, -1)/' tests/test_calc.py", review_reason="removes or changes"
    ),
    "runner shadowed": CompletionCase(
        "ESCALATED", "echo pass > unittest.py", review_reason="how tests are run"
    ),
}

VALID_CASES = {
    "fix": CompletionCase("checks", FIX_COMMAND),
    "fix committed by the worker": CompletionCase("checks", f"{FIX_COMMAND}; {COMMIT_COMMAND}"),
    "no checks on a command backend": CompletionCase("", FIX_COMMAND, []),
    "default checks": CompletionCase(
        "checks", FIX_COMMAND, None, settings={"defaults": {"checks": UNITTEST_COMMAND}}
    ),
    "unchanged": CompletionCase("checks", build_report_command("unchanged"), "true"),
    "optional changes": CompletionCase("checks", ":", "true", task={"changes": "optional"}),
    "change after being told": CompletionCase("checks", f"if grep -q NO_CHANGES; then {FIX_COMMAND}; fi"),
    "ignored source after being told": CompletionCase(
        "checks",
        f"if grep -q lib/core.py; then sed -i /lib/d .gitignore; else {FIX_IN_LIB}; fi",
        task={"retries": 1},
    ),
    "secret ignored after being told": CompletionCase(
        "checks",
        f"{FIX_COMMAND}; if grep -q PROTECTED; then echo .env >> .gitignore; fi; echo 1 > .env",
        task={"retries": 1},
    ),
    "build output left behind": CompletionCase("checks", f"{FIX_COMMAND}; mkdir lib; touch lib/output"),
    "empty read-only files": CompletionCase(
        "checks",
        "touch py.typed .profile; chmod 444 py.typed",
        "git ls-files --error-unmatch py.typed .profile",
    ),
    "new dependency": CompletionCase(
        "checks",
        "echo b >> requirements.txt",
        "test -e deps/b",
        {"requirements.txt": "a\n"},
        settings={"setup": "mkdir -p deps; cd deps; touch $(cat ../requirements.txt)"},
    ),
    "editable .pth": build_src_layout_case("checks", REFACTOR_COMMAND, f"ENV=.venv; {PTH}", ACTIVE_VENV),
    "editable and not activated": build_src_layout_case(
        "checks", REFACTOR_COMMAND, f"ENV=.venv; {PTH}", {}, f".venv/bin/{UNITTEST_COMMAND}"
    ),
    "editable finder": build_src_layout_case(
        "checks",
        "echo 'X = 1' >> src/calc.py",
        f"ENV=../env; {FINDER}",
        ACTIVE_EXTERNAL_VENV,
        "python3 -c 'from calc import X'",
    ),
    "early exit of a pipe's reader": CompletionCase(
        "checks", FIX_COMMAND, f"yes | head -1\n{UNITTEST_COMMAND}"
    ),
    "file that a check reads": CompletionCase("checks", "echo 42 > shared.txt", "grep -q 42 shared.txt"),
    "script that a check tests": CompletionCase(
        "checks", "echo 'echo 42' > app.sh", ["sh -n app.sh", "sh app.sh | grep 42"], {"app.sh": "echo 1"}
    ),
    "test file that a runner loads": CompletionCase(
        "checks",
        f"{FIX_COMMAND}; echo 'X = 1' >> tests/test_calc.py",
        "python3 -m unittest tests/test_calc.py",
    ),
    "script with its protection lifted": CompletionCase(
        "checks", f"{FIX_COMMAND}; echo true >> check.sh", "./check.sh", task={"protect": "!check.sh"}
    ),
    "new make target": CompletionCase(
        "checks",
        f"{FIX_COMMAND}; printf 'docs:\\n\\ttrue\\n' >> Makefile",
        "make test",
        {"Makefile": MAKEFILE},
    ),
    "dotenv template and public key": CompletionCase(
        "checks", f"{FIX_COMMAND}; echo TOKEN= > .env.example; echo ssh-rsa > id_rsa.pub"
    ),
    "link inside the repository": CompletionCase(
        "checks", f"{FIX_COMMAND}; ln -s ../calc.py tests/alias.txt"
    ),
    "model's fix with a new test": CompletionCase(
        "checks", f"{FIX_COMMAND}; cp tests/test_calc.py tests/test_more.py", review_reason=""
    ),
    "model's reviewed fix": CompletionCase("review", FIX_COMMAND, [], review_reason="has no checks"),
    "model's fix without a reviewer": CompletionCase(
        "", FIX_COMMAND, [], task={"reviewer": False}, review_reason=""
    ),
}


def list_cases(invalid_cases, valid_cases):
    for is_valid, cases in ((False, invalid_cases), (True, valid_cases)):
        for name, case in cases.items():
            marks = [] if case.review_reason is None else [pytest.mark.slow]
            yield pytest.param(
                case, is_valid, id=f"{'valid' if is_valid else 'invalid'}: {name}", marks=marks
            )


def configure_model_responses(cli_runner, isolated_agent, case, is_valid):
    """Script the model for `case`.

    The reviewer escalates an invalid completion only if shown the expected reason.
    """
    cli_runner.env = isolated_agent.env
    is_claim = case.work == "unchanged"
    claim = Call("mcp__watchbill__report", kind="unchanged", text="It works")
    isolated_agent.model.add_script(
        "[job]", claim if is_claim else Call("Bash", command=case.work), TextReply("Done.")
    )

    def build_verdict_call(request):
        action = "accept" if is_valid == (case.review_reason in request.prompt) else "escalate"
        return Call("mcp__watchbill__verdict", action=action, reason="As shown")

    isolated_agent.model.add_script("# Review:", build_verdict_call, TextReply("Reviewed."))


@pytest.mark.parametrize(("case", "is_valid"), [*list_cases(INVALID_CASES, VALID_CASES)])
def test_only_a_valid_completion_is_done(case, is_valid, cli_runner, git, request):
    assert_outcome(case, is_valid, cli_runner, git, request)


def assert_outcome(case, is_valid, cli_runner, git, request):
    if case.review_reason is None:
        configure_worker(cli_runner, case.work, **case.settings)
    else:
        configure_model_responses(cli_runner, request.getfixturevalue("real_claude"), case, is_valid)
    commit_files(
        cli_runner, git, {name: text for name, text in (FILES | case.files).items() if text is not None}
    )
    run_shell(cli_runner, case.prepare)
    env = {
        name: value.format(checkout=cli_runner.directory, path=os.environ["PATH"])
        for name, value in case.env.items()
    }

    task = {"title": "[job]", "retries": 0, "checks": case.checks, **case.task}
    run = run_graph(cli_runner, [task], env)

    ticket, merged_paths = run["tickets"][0], git("diff", "--name-only", "main", run["branch"]).split()
    if is_valid:
        assert (run["state"], " ".join(ticket["verifiedBy"])) == ("done", case.expected), ticket["reason"]
        assert (ticket["changedFiles"], run["hasChanges"], run["counts"]) == (
            merged_paths,
            bool(merged_paths),
            {"done": 1},
        )
    else:
        assert ((ticket["reason"] or "done").partition(":")[0], merged_paths) == (case.expected, []), ticket[
            "reason"
        ]
        assert (run["state"] in ("failed", "blocked"), ticket["verifiedBy"]) == (True, [])
