"""Extraction and execution of the code blocks in the manual's pages."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.cli_runner import TIMEOUT_SECONDS, WATCHBILL

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/README.md")])
FENCE_PATTERN = re.compile(r"(?ms)^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$")


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str
    is_executable: bool

    @property
    def file(self):
        """The file name in the first-line comment of a YAML block."""
        match = re.match(r"# (\S+\.yaml)\n", self.text)
        assert match, f"this block must start with its file's name:\n{self.text}"
        return match[1]


def list_code_blocks(page):
    return [
        CodeBlock(language, text, language in ("sh", "python") and not skip_marker)
        for skip_marker, language, text in FENCE_PATTERN.findall((ROOT / page).read_text())
    ]


def list_shell_commands(page):
    """Return the shell commands that execute the blocks of `page`.

    Each YAML block except `watchbill.yaml` becomes a command that writes its file.
    """
    commands = []
    for block in list_code_blocks(page):
        if block.language == "yaml" and block.file != "watchbill.yaml":
            commands.append(
                f"mkdir -p {Path(block.file).parent} && printf %s {shlex.quote(block.text)} > {block.file}"
            )
        elif block.is_executable and block.language == "python":
            commands.append(shlex.join([sys.executable, "-c", block.text]))
        elif block.is_executable:
            commands += filter(None, block.text.splitlines())
    return commands


def run_shell_commands(commands, directory, env):
    """Run `commands` in one shell in `directory`, and return their combined output.

    Each must exit with status 0, or with the status in its `# exits N` comment.
    """
    script = [f'watchbill() {{ {shlex.join(WATCHBILL)} "$@"; }}']
    for command in commands:
        expected_status = match[1] if (match := re.search(r"# exits (\d+)", command)) else 0
        script += [
            command,
            f"[ $? = {expected_status} ] || {{ echo Failed: {shlex.quote(command)}; exit 1; }}",
        ]
    with tempfile.TemporaryFile("w+") as output:
        shell = subprocess.Popen(
            ["sh", "-c", "\n".join(script)],
            cwd=directory,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        with suppress(subprocess.TimeoutExpired):
            # One page can perform sixty merges in a reftable repository.
            shell.wait(4 * TIMEOUT_SECONDS)
        if shell.returncode is None:
            os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        output_text = output.read()
    assert shell.wait() == 0, output_text
    return output_text
