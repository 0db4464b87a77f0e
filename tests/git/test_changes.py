"""Tests that the reconciliation of a lost turn lists the files that git reports as changed."""

import asyncio
import time

from tests.git.project import create_manual_commit, run_git, write_files
from watchbill.execution.process.change_detection import ChangeDetector
from watchbill.git.changes import list_changed_paths


async def describe_changes(directory, since):
    return await ChangeDetector(directory / "home", list_changed_paths).format_changed_files(directory, since)


async def test_checked_out_and_ignored_files_do_not_hide_a_change(project):
    project.commit_and_merge(project.fork_worktree("first", {f"file{index}": "" for index in range(30)}))
    since = time.time()
    worktree = project.fork_worktree("t")
    create_manual_commit(worktree.path, {"src/committed": "1"})
    write_files(worktree.path, {"z/new": "1", "src/b.txt": "edited", "model.log": ""})
    write_files(worktree.path, {f"build.log/{index}": "" for index in range(30)})
    (worktree.path / "a.txt").unlink()
    expected = "a.txt, src/b.txt, src/committed, z/new, build.log/, model.log"
    assert await describe_changes(worktree.path, since) == expected
    assert await describe_changes(worktree.path / "src", since) == "b.txt, committed"


async def test_earlier_uncommitted_changes_are_not_listed_and_no_filter_runs(project, tmp_path):
    write_files(project.root, {"a.txt": "the user's", ".gitattributes": "* filter=probe\n"})
    run_git(project.root, "config", "--global", "filter.probe.clean", f"touch {tmp_path}/ran")
    run_git(project.root, "config", "--global", "filter.probe.required", "true")
    await asyncio.sleep(0.05)  # Longer than the resolution of file timestamps.
    since = time.time()
    write_files(project.root, {"src/b.txt": "TWO\n"})
    assert (await describe_changes(project.root, since), (tmp_path / "ran").exists()) == ("src/b.txt", False)


async def test_an_ignored_directory_is_scanned(project):
    write_files(project.root, {"work.log/nested/new": ""})
    assert await describe_changes(project.root / "work.log", 0) == "nested/new"
    assert await describe_changes(project.root / "work.log/nested", 0) == "new"
