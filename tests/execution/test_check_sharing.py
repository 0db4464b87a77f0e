import os

import pytest

from tests.git.project import GitProject, create_manual_commit
from watchbill.execution.check_sharing import list_shared_indexes
from watchbill.provisioning.spec import WorktreeSpec

READS_ITEM = 'test -e "$WATCHBILL_ITEM"\n'


@pytest.mark.parametrize(
    ("command", "files", "is_shared"),
    [
        ("pytest -q", {}, True),
        ("serve $WATCHBILL_PORT $WATCHBILL_INPUT_NAME", {}, True),
        ("pytest", {"README.md": READS_ITEM, "watchbill.yaml": "setup: echo $WATCHBILL_TASK"}, True),
        (
            "pytest",
            {"graph.yaml": "tasks: [{id: a, run: echo $WATCHBILL_ITEM}]", "agent.sh": READS_ITEM},
            True,
        ),
        ('grep done "$WATCHBILL_OUTPUTS/a"', {}, False),
        ("sh agent.sh", {"agent.sh": READS_ITEM}, False),
        ("pytest", {"tests/conftest.py": "os.environ['WATCHBILL_' + name]"}, False),
        ("npm test", {"package.json": '{"scripts": {"test": "jest $WATCHBILL_ITEM"}}'}, False),
        ('sh -c "$WATCHBILL_INPUT_SCRIPT"', {}, False),
        ("sh $TOOLS/outer", {}, False),
        ("inner --all", {}, False),
    ],
)
def test_a_check_is_shared_only_if_nothing_that_it_may_run_reads_its_task(
    tmp_path, command, files, is_shared
):
    project, tools_directory = GitProject(tmp_path), tmp_path / "tools"
    tools_directory.mkdir()
    (tools_directory / "outer").write_text(f"exec {tools_directory}/inner\n")
    (tools_directory / "inner").write_text(READS_ITEM)
    (tools_directory / "inner").chmod(0o755)
    create_manual_commit(project.run_worktree.path, {"code": "1", **files})
    spec = WorktreeSpec(
        worktree=project.run_worktree,
        checkout=project.root,
        prefix="",
        base=project.initial_commit,
        setup=None,
        should_infer_setup=False,
        copy_patterns=(),
        run_directory=tmp_path,
    )
    env = {
        "PATH": f"{tools_directory}{os.pathsep}{os.defpath}",
        "TOOLS": str(tools_directory),
        "WATCHBILL_INPUT_SCRIPT": READS_ITEM,
    }
    assert list_shared_indexes(spec, [command], env, ["sh", "agent.sh"], "") == ((0,) if is_shared else ())
