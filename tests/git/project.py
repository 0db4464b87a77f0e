"""A user's repository that contains a run, and plain git commands to simulate the user and the agents."""

import os
import subprocess

from watchbill.git import candidate_checkout, merge, worktree_operations
from watchbill.git.worktree import WorktreeRef


def run_git(directory, *arguments, check=True):
    identity = ("-c", "user.name=Someone", "-c", "user.email=someone@example.com")
    result = subprocess.run(["git", *identity, *arguments], cwd=directory, capture_output=True, check=False)
    assert not (check and result.returncode), result.stderr
    return os.fsdecode(result.stdout).strip()


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())


def create_manual_commit(directory, files):
    write_files(directory, files)
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-m", "By hand")
    return run_git(directory, "rev-parse", "HEAD")


def read_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {str(path): (directory / path).read_bytes().decode() for path in paths if ".git" not in path.parts}


INITIAL_FILES = {"a.txt": "one\n", "src/b.txt": "two\n", ".gitignore": "*.log\n"}


class GitProject:
    def __init__(self, directory):
        self.root, self.worktrees_directory = directory / "checkout", directory / "trees"
        self.root.mkdir(parents=True)
        run_git(self.root, "init", "-b", "main", "--template=")
        self.initial_commit = create_manual_commit(self.root, INITIAL_FILES)
        self.run_worktree = WorktreeRef(
            str(self.root / ".git"), self.worktrees_directory / "run", "watchbill/run"
        )
        worktree_operations.create_worktree(self.run_worktree, self.initial_commit)
        self.base_commits = {}

    def get_worktree(self, name):
        return WorktreeRef(
            self.run_worktree.git_dir, self.worktrees_directory / name, f"watchbill/run-{name}"
        )

    def fork_worktree(self, name, files=None, parent=None):
        worktree = self.get_worktree(name)
        self.base_commits[worktree] = worktree_operations.fork_worktree(
            worktree, parent or self.run_worktree, snapshot=parent is not None
        )
        write_files(worktree.path, files or {})
        return worktree

    def commit_worktree(self, worktree, scope=None):
        return worktree_operations.commit_worktree(
            worktree, "Work", base=self.base_commits[worktree], scope=scope
        )

    def merge_target(self, worktree, parent=None, candidate=None):
        uncommitted_kind = "work" if parent else "litter"
        return merge.merge_target(
            worktree,
            parent or self.run_worktree,
            "Work",
            base=self.base_commits[worktree],
            parent=candidate,
            uncommitted_kind=uncommitted_kind,
        )

    def commit_and_merge(self, worktree, parent=None):
        self.commit_worktree(worktree)
        merge_candidate = self.merge_target(worktree, parent)
        assert self.land_candidate(merge_candidate, parent)
        candidate_checkout.replace_tip(worktree, [merge_candidate.own_commit], merge_candidate.candidate)
        return merge_candidate

    def land_candidate(self, merge_candidate, parent=None):
        return merge.advance_target_branch(
            parent or self.run_worktree, merge_candidate.parent, merge_candidate.candidate
        )

    def list_branches(self):
        return run_git(self.root, "for-each-ref", "--format=%(refname:short)", "refs/heads").split()

    def read_committed_file(self, commit, path):
        return run_git(self.root, "show", f"{commit}:{path}")

    def list_committed_paths(self, commit):
        return set(run_git(self.root, "ls-tree", "-r", "-z", "--name-only", commit).split("\0")[:-1])

    def get_checkout_state(self):
        return read_files(self.root), *(
            (self.root / ".git" / name).read_bytes() for name in ("index", "HEAD")
        )
