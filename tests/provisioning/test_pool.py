"""Reuse of a landed task's worktree: which files reach the next task, and when `setup` runs again."""

import itertools
import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import pytest

from tests.git.project import GitProject, create_manual_commit, run_git, write_files
from watchbill.git import filesystem, worktree_operations
from watchbill.provisioning import pool, preparation, reuse, setup_inputs, setup_record, trash
from watchbill.provisioning.spec import WorktreeSpec

INSTALL_COMMAND = """mkdir -p node_modules/library node_modules/.cache node_modules/.bin
echo original > node_modules/library/index.js; echo cached > node_modules/.cache/entry
printf '#!/bin/sh\\ncat %s/a.txt\\n' "$PWD" > node_modules/.bin/tool; chmod +x node_modules/.bin/tool
ln -s "$PWD/src" node_modules/project"""
PROJECT_FILES = {
    ".gitignore": "*.log\nnode_modules\ngenerated\n.env\n",
    "package.json": "{}",
    "schemas/a.sql": "a",
}


class SimulatedKillError(BaseException):
    pass


class PoolProject(GitProject):
    """A repository whose tasks go through the engine's provisioning steps."""

    def __init__(self, directory):
        super().__init__(directory)
        create_manual_commit(self.root, PROJECT_FILES)
        create_manual_commit(self.run_worktree.path, PROJECT_FILES)
        self.run_directory = directory / "run"
        self.setup, self.copy_patterns, self.env = INSTALL_COMMAND, (), {"PATH": os.defpath}
        self.setup_count = 0
        self._task_numbers = itertools.count()

    def create_spec(self):
        name = f"abcdef{next(self._task_numbers):06x}"
        worktree = replace(self.get_worktree(name), removal_path=self.run_directory / f"pool/{name}.removed")
        spec = WorktreeSpec(
            worktree=worktree,
            checkout=self.root,
            prefix="",
            base=self.initial_commit,
            setup=self.setup,
            should_infer_setup=False,
            copy_patterns=self.copy_patterns,
            run_directory=self.run_directory,
            pool_size=2,
        )
        restore_directory = partial(reuse.restore_from_pool, spec, self.env.copy)
        return replace(spec, worktree=replace(worktree, restore_directory=restore_directory))

    def start_task(self, spec=None):
        spec = spec or self.create_spec()
        self.base_commits[spec.worktree] = worktree_operations.fork_worktree(
            spec.worktree, self.run_worktree, snapshot=False
        )
        preparation.provision_worktree(spec, self.env)
        self.run_setup_if_stale(spec)
        return spec

    def run_setup_if_stale(self, spec):
        if preparation.is_setup_stale(spec):
            self.setup_count += 1
            preparation.begin_setup(spec)
            result = subprocess.run(["sh", "-ec", spec.setup], cwd=spec.worktree.path, check=False)
            assert preparation.end_setup(spec, has_passed=not result.returncode) == []

    def land_task(self, spec, agent_script=":", check_script=":"):
        run_script(spec, agent_script)
        self.commit_worktree(spec.worktree)
        preparation.isolate_commit(spec, self.env, keep_files=True)
        self.run_setup_if_stale(spec)
        self.commit_and_merge(spec.worktree)
        run_script(spec, check_script)
        self.remove_task(spec)

    def remove_task(self, spec):
        assert not worktree_operations.remove_worktree(
            spec.worktree, merged_into=self.run_worktree.branch, force_clean=True
        )
        preparation.release_worktree(spec)

    def assert_equals_new_worktree(self, spec):
        """Assert that the worktree of `spec` has the files of a worktree created without the pool."""
        reference = self.create_spec()
        self.start_task(replace(reference, worktree=replace(reference.worktree, restore_directory=None)))
        assert describe_files(spec) == describe_files(reference)
        assert run_git(spec.worktree.path, "status", "--porcelain") == ""


def run_script(spec, script):
    return subprocess.check_output(["sh", "-ec", script], cwd=spec.worktree.path, text=True)


def describe_files(spec):
    """Return the mode and content of each path in the worktree of `spec` except caches, with a placeholder
    for the worktree's own name.
    """
    root, descriptions = spec.worktree.path, {}
    for path in {root, *root.rglob("*")} - {root / ".git", *root.glob("node_modules/.cache/entry")}:
        content = (
            bytes(path.readlink()) if path.is_symlink() else path.read_bytes() if path.is_file() else b""
        )
        descriptions[path.relative_to(root)] = (
            path.lstat().st_mode,
            content.replace(root.name.encode(), b"ID"),
        )
    return descriptions


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    # Otherwise every file of a test would be recent enough to be compared.
    monkeypatch.setattr(setup_record, "_TIMESTAMP_RESOLUTION_NS", 1)
    project = PoolProject(tmp_path.resolve())
    yield project
    trash.wait_for_deletions(project.create_spec().trash_directory)


@pytest.fixture
def access_times(tmp_path):
    if not setup_inputs.has_access_times(tmp_path):
        pytest.skip("needs a file system that records access times")


def test_setup_runs_once_and_embedded_paths_follow_each_worktree(project):
    for index in range(3):
        spec = project.start_task()
        assert (spec.worktree.path / "node_modules/project").readlink() == spec.worktree.path / "src"
        assert run_script(spec, f"echo {index} > a.txt; node_modules/.bin/tool") == f"{index}\n"
        project.land_task(spec)
    assert project.setup_count == 1


def test_rewriting_a_path_keeps_a_read_only_mode_and_does_not_change_a_hard_link(project, tmp_path):
    project.setup = f"""mkdir generated; echo $PWD > generated/linked; ln -f generated/linked {tmp_path}/store
echo $PWD > generated/read-only; chmod 400 generated/read-only"""
    first = project.start_task()
    project.land_task(first)
    second = project.start_task()
    assert (project.setup_count, (tmp_path / "store").read_text()) == (1, f"{first.worktree.path}\n")
    project.assert_equals_new_worktree(second)


@pytest.mark.parametrize(
    "script",
    [
        "ln -s {checkout}/src generated/link",
        "ln -s ../{relative_checkout}/src generated/link",
        "ln -s {checkout}/src generated/next; ln -s next generated/link",
        "cd generated; mkdir a; ln -s ../.. a/up; ln -s a/up/{relative_checkout}/src link",
        "ln -s {checkout}/.. generated/parent; ln -s parent/checkout/src generated/link",
    ],
    ids=["absolute", "relative", "chain", "parent of another link", "through an external directory"],
)
def test_a_link_from_setup_into_the_checkout_is_retargeted_and_reusable(project, script):
    relative_checkout = os.path.relpath(project.root, project.run_worktree.path)
    project.setup = "mkdir generated; " + script.format(
        checkout=project.root, relative_checkout=relative_checkout
    )
    for _ in range(2):
        spec = project.start_task()
        assert (spec.worktree.path / "generated/link").resolve() == spec.worktree.path / "src"
        project.land_task(spec)
    assert project.setup_count == 1


def test_a_link_that_a_repeated_setup_replaces_is_retargeted_again(project):
    project.setup = f"mkdir -p generated; ln -sfn {project.root}/src generated/link"
    spec = project.start_task()
    run_script(spec, "echo '{ }' > package.json")
    project.run_setup_if_stale(spec)
    assert project.setup_count == 2
    assert (spec.worktree.path / "generated/link").resolve() == spec.worktree.path / "src"


def test_unchanged_tracked_files_keep_the_timestamps_that_tools_use_as_cache_keys(project):
    script = "import os; print([(s.st_ino, s.st_ctime_ns) for s in map(os.stat, ['package.json', 'src'])])"
    outputs = set()
    for index in range(3):
        spec = project.start_task()
        outputs.add(subprocess.check_output([sys.executable, "-c", script], cwd=spec.worktree.path))
        project.land_task(spec, f"echo {index} > a.txt")
    assert len(outputs) == 1


LEFTOVERS = """echo x > untracked; echo x > src/ignored.log; mkdir -p empty/directory
echo x > node_modules/library/added.js; mkdir node_modules/added; echo x > node_modules/.cache/entry
mkdir -p node_modules/read-only/directory; chmod 500 node_modules/read-only
echo x > src/b.txt; git update-index --assume-unchanged src/b.txt; chmod 600 a.txt; chmod 700 . schemas"""
IN_PLACE_EDIT = """cp -p node_modules/library/index.js ../original; sleep 0.02
echo modified > node_modules/library/index.js; touch -r ../original node_modules/library/index.js"""


def test_only_the_changed_directories_of_an_installation_are_compared(project):
    spec = project.start_task()
    time.sleep(0.02)  # A ctime has the resolution of the kernel's clock tick.
    (spec.record_directory / setup_record.TIMESTAMP_NAME).touch()
    run_script(spec, "sleep 0.02; echo x > node_modules/library/added.js")
    assert setup_record.find_changed_directories(spec) == {
        "",
        "node_modules",
        "node_modules/library",
        "node_modules/library/added.js",
    }
    assert preparation.isolate_commit(spec, project.env, keep_files=True) == ["node_modules/"]
    assert not (spec.worktree.path / "node_modules/library/added.js").exists()
    assert not preparation.is_setup_stale(spec)


@pytest.mark.parametrize(
    "script",
    [
        "echo modified > node_modules/a/lib/index.js",
        "rm node_modules/a/lib/index.js",
        "rm -r node_modules/a/lib",
        "rm -r node_modules",
        "rm -r schemas",
        "cd node_modules; mv a swap; mv b a; mv swap b",
    ],
)
def test_a_change_deep_in_an_installation_makes_setup_stale_before_checks(project, script):
    project.setup = """for name in a b; do mkdir -p node_modules/$name/lib
echo $name > node_modules/$name/lib/index.js; done; touch schemas/generated; sleep 0.02"""
    spec = project.start_task()
    run_script(spec, f"sleep 0.02; {script}")
    project.commit_worktree(spec.worktree)
    preparation.isolate_commit(spec, project.env, keep_files=True)
    assert preparation.is_setup_stale(spec)


@pytest.mark.parametrize(
    ("agent_script", "check_script", "expected_setup_count"),
    [
        (":", LEFTOVERS, 1),
        (
            "git mv src lib; echo x > schemas/new.log; echo new > new.txt",
            "rm -r schemas; ln -s lib schemas",
            1,
        ),
        (":", IN_PLACE_EDIT, 2),
        (":", "rm node_modules/library/index.js", 2),
        (":", "chmod 700 node_modules/library", 2),
        (":", "mv node_modules ../moved; ln -s ../moved node_modules", 2),
        # The `setup` that repairs the agent's edit is reused.
        (IN_PLACE_EDIT, ":", 2),
        ("echo '{ }' > package.json", ":", 2),
        ("mkdir generated; echo x > generated/a.js; git add -f generated", ":", 1),
    ],
    ids=[
        "added files",
        "renamed directory",
        "edit with the same size and mtime",
        "deleted package file",
        "changed directory mode",
        "directory replaced by a symlink",
        "agent's edit of a package",
        "changed manifest",
        "committed ignored file",
    ],
)
def test_no_change_of_a_task_reaches_the_next_except_its_commit(
    project, agent_script, check_script, expected_setup_count
):
    project.land_task(project.start_task(), agent_script, check_script)
    spec = project.start_task()
    assert project.setup_count == expected_setup_count
    assert "x" not in run_script(spec, "cat node_modules/.cache/* 2> /dev/null || true")
    project.assert_equals_new_worktree(spec)


@pytest.mark.parametrize(
    ("changed_files", "is_reused"),
    [
        ({"a.txt": "changed", "src/new.txt": "", "new.txt": ""}, True),
        ({"package.json": "{ }"}, False),
        ({"packages/new/package.json": "{}"}, False),
        ({"pnpm-lock.yaml": ""}, False),
        ({"schemas/a.sql": "changed"}, False),
        ({"schemas/b.sql": "added"}, False),
        ({"schemas/nested/c.sql": "added"}, False),
        ({"src/.gitignore": "*.tmp"}, False),
    ],
)
def test_a_slot_is_reused_only_if_no_commit_changed_what_setup_read(
    project, access_times, changed_files, is_reused
):
    project.setup = "ls > /dev/null; find schemas -name '*.sql' | sort | xargs cat > generated"
    project.land_task(project.start_task())
    create_manual_commit(project.run_worktree.path, changed_files)
    spec = project.start_task()
    assert (project.setup_count == 1) == is_reused
    project.assert_equals_new_worktree(spec)


def test_without_access_times_any_changed_file_reruns_a_custom_setup(project, monkeypatch):
    monkeypatch.setattr(setup_inputs, "has_access_times", lambda directory: False)
    project.land_task(project.start_task())
    project.land_task(project.start_task(), "echo changed > a.txt")
    assert project.setup_count == 1
    project.start_task()
    assert project.setup_count == 2


def test_a_slot_is_not_reused_if_a_commit_tracks_a_file_that_setup_created(project):
    project.setup = "test -e generated || echo default > generated"
    project.land_task(project.start_task())
    write_files(project.run_worktree.path, {"generated": "committed"})
    run_git(project.run_worktree.path, "add", "--force", "generated")
    create_manual_commit(project.run_worktree.path, {})
    assert run_script(project.start_task(), "cat generated") == "committed"
    assert project.setup_count == 2


@pytest.mark.parametrize(
    ("setup", "is_reused"),
    [
        ("printf '\\177ELF\\0%s' $PWD > generated", True),
        ("printf 'PK\\0%s' $PWD > generated", False),
        ("echo database_$(basename $PWD) > generated", False),
        ("mkdir -p generated/$PWD", False),
        ("echo $WATCHBILL_PORT > generated", False),
        ("echo $WATCHBILL_CHECKOUT > generated", True),
        ("touch generated; true docker compose up", False),
        ("true", False),
    ],
)
def test_a_setup_that_is_specific_to_its_worktree_runs_for_each_task(project, setup, is_reused):
    project.setup = setup
    project.land_task(project.start_task())
    spec = project.start_task()
    assert (project.setup_count == 1) == is_reused
    if is_reused:
        project.assert_equals_new_worktree(spec)


def test_a_setup_that_continued_from_a_failed_attempt_is_not_reused(project):
    project.setup = "test -e generated || { cat schemas/* > generated; exit 1; }"
    spec = project.start_task()
    project.run_setup_if_stale(spec)
    project.land_task(spec)
    assert (project.setup_count, pool.list_slots(spec)) == (2, [])


def test_a_setup_that_ran_among_an_agents_files_is_not_reused(project):
    project.setup = "cat *.log > generated || true"
    spec = project.start_task()
    run_script(spec, "echo leaked > agent.log; echo '{ }' > package.json")
    project.commit_worktree(spec.worktree)
    project.run_setup_if_stale(spec)
    project.land_task(spec)
    assert run_script(project.start_task(), "cat generated") == ""


def test_copied_files_and_the_environment_must_be_unchanged(project):
    project.copy_patterns = (".env",)
    write_files(project.root, {".env": "first"})
    project.land_task(project.start_task())
    spec = project.start_task()
    assert (project.setup_count, preparation.list_copied_files(spec)) == (1, {".env"})
    project.land_task(spec, check_script="echo edited > .env")
    spec = project.start_task()
    assert (project.setup_count, run_script(spec, "cat .env")) == (2, "first")
    project.land_task(spec)
    write_files(project.root, {".env": "second"})
    spec = project.start_task()
    assert (project.setup_count, run_script(spec, "cat .env")) == (3, "second")
    project.land_task(spec)
    project.env["NODE_ENV"] = "production"
    project.start_task()
    assert project.setup_count == 4


def test_no_overlay_is_written_through_a_symlink_in_a_copied_environment(project, tmp_path):
    environment, library_directory = project.root / ".venv", tmp_path / "library"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    write_files(environment, {".gitignore": "*"})
    (environment / "lib").rename(library_directory)
    (environment / "lib").symlink_to(library_directory)
    expected_paths = set(library_directory.rglob("*"))
    project.setup, project.copy_patterns = None, (".venv",)
    assert (project.start_task().worktree.path / ".venv/lib").resolve() == library_directory
    assert set(library_directory.rglob("*")) == expected_paths


def test_submodules_are_cloned_again_in_a_reused_worktree(project, tmp_path):
    library = tmp_path / "library"
    run_git(tmp_path, "init", library)
    create_manual_commit(library, {"value": "1"})
    options = ("-c", "protocol.file.allow=always")
    run_git(project.root, *options, "submodule", "add", library, "vendor")
    run_git(project.run_worktree.path, "reset", "--hard", create_manual_commit(project.root, {}))
    project.land_task(project.start_task(), check_script="mkdir vendor/empty")
    spec = project.start_task()
    assert (project.setup_count, run_script(spec, "ls vendor; git -C vendor status -s")) == (1, "value\n")


def test_a_file_name_that_is_not_utf8_does_not_fail_setup(project):
    if sys.platform == "darwin":
        pytest.skip("APFS rejects such a name")
    project.setup = "mkdir generated; touch generated/$(printf '\\377')"
    project.land_task(project.start_task())
    assert os.listdir(bytes(project.start_task().worktree.path / "generated")) == [b"\xff"]


def test_a_worktree_with_a_running_process_is_not_reused(project):
    spec = project.start_task()
    with subprocess.Popen(["cat"], cwd=spec.worktree.path / "src", stdin=subprocess.PIPE):
        project.land_task(spec)
    assert pool.list_slots(spec) == []


def test_the_pool_is_bounded(project):
    specs = [project.start_task() for _ in range(4)]
    for spec in specs:
        project.land_task(spec)
    trash.wait_for_deletions(spec.trash_directory)
    assert len([*project.run_directory.rglob("index.js")]) == len(pool.list_slots(spec)) == 2


def test_dependency_directories_are_never_deleted_by_the_calling_thread(project, monkeypatch):
    deleted_by_caller, delete_tree = [], shutil.rmtree

    def record_deletion(path):
        if threading.current_thread() is threading.main_thread():
            deleted_by_caller.extend(path.rglob("index.js"))
        delete_tree(path)

    monkeypatch.setattr(filesystem.shutil, "rmtree", record_deletion)
    project.setup += "; : $WATCHBILL_TASK"
    spec = project.start_task()
    project.land_task(spec, "echo '{ }' > package.json; cp -R node_modules src/node_modules")
    trash.wait_for_deletions(spec.trash_directory)
    assert (deleted_by_caller, [*project.run_directory.rglob("index.js")]) == ([], [])


def run_until_killed(monkeypatch, operation, kill_index):
    """Run `operation` up to its rename or symlink number `kill_index`, and return whether it was killed."""
    counter = itertools.count()

    def run_step(step, *arguments, **options):
        # A killed process executes no later step, even in a `finally` clause.
        if threading.current_thread() is threading.main_thread() and next(counter) >= kill_index:
            raise SimulatedKillError
        return step(*arguments, **options)

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "symlink"):
            patch.setattr(os, name, partial(run_step, getattr(os, name)))
        try:
            operation()
        except SimulatedKillError:
            return True
    return False


def test_a_kill_at_any_point_of_a_release_or_a_reuse_leaves_a_correct_worktree(project, monkeypatch):
    reference = describe_files(project.start_task())
    for kill_index in itertools.count():
        first, second = project.start_task(), project.create_spec()
        run_script(first, "echo x > node_modules/added.js; echo x > a.txt")

        def release_and_reuse(first=first, second=second):
            if not second.worktree.path.exists():
                project.remove_task(first)
            project.start_task(second)

        setup_count = project.setup_count
        was_killed = run_until_killed(monkeypatch, release_and_reuse, kill_index)
        release_and_reuse()
        assert describe_files(second) == reference
        assert run_git(second.worktree.path, "status", "--porcelain") == ""
        project.remove_task(second)
        if not was_killed:
            break
    assert kill_index > 10
    assert project.setup_count == setup_count
