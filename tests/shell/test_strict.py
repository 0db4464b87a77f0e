import subprocess

import pytest

from watchbill.shell.strict import build_strict_argv, resolve_input_script

FAILING_COMMAND = "sh -c 'echo FAILED; exit 1'"


@pytest.mark.parametrize(
    ("script", "status", "stdout"),
    [
        ("false\necho after", 1, ""),
        ("false; echo after", 1, ""),
        ("echo one\r\nfalse\necho after", 1, "one\r\n"),
        ("false && true\necho after", 1, ""),
        ("false && true 2>/dev/null  # comment\n\n# comment\necho after", 1, ""),
        ("! true\necho after", 1, ""),
        ("false &&\n  true\necho after", 1, ""),
        ("(exit 3) | tail", 3, ""),
        ("false | yes | head -1", 1, "y\n"),
        ("{ false; yes; } | head -1", 1, ""),
        ("x=$(false | cat)\necho after", 1, ""),
        ("cat <<END | (cat; false) | cat\ntext\nEND", 1, "text\n"),
        ("! yes | grep -q y", 1, ""),
        ("(exit 141)", 141, ""),
        ("true | (exit 141)", 141, ""),
        ("yes | head -1", 0, "y\n"),
        ("yes | cat 2>&1 | head -1 && echo after", 0, "y\nafter\n"),
        ("cd / && yes 2>&1 | head -1\npwd", 0, "y\n/\n"),
        ("while :; do echo y; done | head -1", 0, "y\n"),
        ("x=$(yes | head -1); echo $x", 0, "y\n"),
        ("if yes | grep -q y; then echo found; fi", 0, "found\n"),
        ("yes |\n  # comment\n  head -1", 0, "y\n"),
        ("case b in a|b) echo 'a | b';; esac", 0, "a | b\n"),
        ("cat <<END\na | b\nfalse && c\nEND\necho after", 0, "a | b\nfalse && c\nafter\n"),
        ("false || true\nfalse && true || true\necho after", 0, "after\n"),
        ("set +e\nfalse && true\necho $?", 0, "1\n"),
        ("sleep 0 &\nwait $!\nf() { echo é; }\nf | cat", 0, "é\n"),
        # A pipeline that is tested has the status of its last stage, unless that is only a filter.
        (f"! {FAILING_COMMAND} | grep FAILED", 1, "FAILED\n"),
        (f"! {FAILING_COMMAND} 2>&1 | cat | grep -q FAILED\necho after", 1, ""),
        (f"! ({FAILING_COMMAND} | grep -q FAILED)", 1, ""),
        ("! sh <<END | grep -q FAILED\necho FAILED; false\nEND", 1, ""),
        (f"true && ! {FAILING_COMMAND} 2>&1 | grep -q FAILED", 1, ""),
        (f"if {FAILING_COMMAND} | grep -q FAILED; then exit 3; fi", 3, ""),
        (f"if false; then :; elif true && {FAILING_COMMAND} 2>&1 | grep -q FAILED; then exit 3; fi", 3, ""),
        (f"while {FAILING_COMMAND} | grep -q FAILED; do exit 3; done", 3, ""),
        (f"{FAILING_COMMAND} | grep -q FAILED && exit 3; echo after", 3, ""),
        (f"{FAILING_COMMAND} 2>&1 | grep -q FAILED && {{ echo bad; exit 3; }} || true", 3, "bad\n"),
        (f"f() {{ {FAILING_COMMAND} | grep -q FAILED; }}; if f; then exit 3; fi", 3, ""),
        ("if ! false | tail; then exit 3; fi", 3, ""),
        (f"if true; then {FAILING_COMMAND} | grep -q FAILED; fi", 1, ""),
        (f"! false && {FAILING_COMMAND} 2>&1 | grep -q FAILED", 1, ""),
        (f"{FAILING_COMMAND} | grep -q FAILED || exit 3", 3, ""),
        ("! echo ok | grep FAILED\necho ok | grep FAILED && exit 1\necho after", 0, "after\n"),
        # Lines in blocks.
        ("for x in a; do\n  false && true\n  echo after\ndone", 1, ""),
        ("for x in false true; do $x && echo ok; done", 1, ""),
        ("if true; then\n  ! true\n  echo after\nfi", 1, ""),
        ("if false; then\n  :\nelse\n  false && true\n  echo after\nfi", 1, ""),
        ("case a in\n  a)\n    false && true\n    echo after;;\nesac", 1, ""),
        ("f() {\n  false && true\n  echo after\n}\nf", 1, ""),
        ("(\n  false && true\n  echo after\n)", 1, ""),
        ("for x in false true; do\n  $x && break\n  echo retry\ndone", 0, "retry\n"),
        ("if true; then\n  true && true\nelif true; then\n  true && true\nelse\n  :\nfi", 0, ""),
        ("for x in a; do if true; then echo a | cat; fi done", 0, "a\n"),
        ("for x in a; do\n  cat <<END\ntext\nEND\ndone", 0, "text\n"),
        # A missing program.
        ("pytset | grep x", 127, ""),
        ("(cd /; pytset 2>&1 | cat | grep -q passed)", 127, ""),
        ("pytset | grep x && echo ok", 127, ""),
        ("pytset | grep x && echo ok\necho after", 127, ""),
        ("! pytset | grep FAILED", 127, ""),
        ("if pytset | grep FAILED; then exit 1; fi", 127, ""),
        ("if pytset 2>/dev/null | grep x; then exit 1; fi", 0, ""),
        ("pytset | grep x || true\nset +e\npytset | grep x\necho after", 0, "after\n"),
        # A reader that exits early.
        ("python3 -c 'for i in range(99999): print(i)' | grep -q 1", 0, ""),
        ("python3 -c 'for i in range(99999): print(i)' | grep 1 | head -1 >&2", 0, ""),
        ("(seq 99999; exit 3) | grep -q 1", 3, ""),
        ("cat <<END | sh | cat\necho a\nEND\necho after", 0, "a\nafter\n"),
        ("sh <<END 2>&1 | tail\necho a\nEND\necho after", 0, "a\nafter\n"),
        ("echo a | cat - /dev/fd/3 3<<END\nb\nEND", 0, "a\nb\n"),
        ("if true; then\n  echo a | cat | cat -u${x} -\nelse\n  echo b 1>&2\nfi", 0, "a\n"),
        ("set +e; (exit 3) | cat; echo ${PIPESTATUS[0]}", 0, "3\n"),
        ("echo 'a\\tb'", 0, "a\tb\n"),
    ],
)
def test_a_script_fails_exactly_when_a_line_or_stage_does(script, status, stdout):
    result = subprocess.run(build_strict_argv(script), capture_output=True, check=False, timeout=60)
    assert (result.returncode, result.stdout.decode()) == (status, stdout), result.stderr


def test_an_input_that_is_only_passed_to_a_shell_is_the_script():
    variables = {"WATCHBILL_INPUT_CHECK": "pytest | tail"}
    scripts = ['sh -c "$WATCHBILL_INPUT_CHECK"', 'echo "$WATCHBILL_INPUT_CHECK"']
    assert [resolve_input_script(script, variables) for script in scripts] == ["pytest | tail", scripts[1]]
