"""Branch names, which users see and earlier releases created, come from one module."""

import re
from pathlib import Path

from watchbill import branch_names

_BRANCH_FORMAT = re.compile(r"branch\}(-|\.\w)|namespace\}/|[\"/]watchbill/\{")


def test_branch_names_keep_their_formats():
    run_branch, commit = branch_names.format_run_branch("r1"), "0123456789abcdef"
    branch = branch_names.format_child_branch(run_branch, "t1")
    assert (run_branch, branch) == ("watchbill/r1", "watchbill/r1-t1")
    assert branch_names.format_leftovers_branch(branch) == "watchbill/r1-t1-leftovers"
    assert branch_names.format_protected_branch(run_branch) == "watchbill/r1-protected"
    assert branch_names.format_review_branch(branch, "t2.1") == "watchbill/r1-t1-review-t2.1"
    assert branch_names.format_aside_branch(branch) == "watchbill/r1-t1.aside"
    assert branch_names.format_aside_branch(branch, commit) == "watchbill/r1-t1.aside-0123456789"
    assert branch_names.format_stash_branch(branch, commit) == "watchbill/r1-t1-stash-0123456789ab"
    assert branch_names.format_dropped_stash_branch(branch, commit) == "watchbill/dropped-stash-0123456789ab"
    assert branch_names.format_transfer_ref("r1", "t1.1") == "refs/watchbill/r1/t1.1"


def test_no_other_module_formats_a_branch_name():
    module_path = Path(branch_names.__file__)
    source_paths = module_path.parent.rglob("*.py")
    assert [path for path in source_paths if _BRANCH_FORMAT.search(path.read_text("utf-8"))] == [module_path]
