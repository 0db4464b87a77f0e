import os

import pytest

from tests.git.project import GitProject
from watchbill.git import loose_reader


@pytest.fixture(autouse=True)
def global_config(tmp_path, monkeypatch, ref_format):
    for name in [name for name in os.environ if name.startswith("GIT_") or name == "EMAIL"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", ref_format)
    return tmp_path / "gitconfig"


@pytest.fixture
def project(tmp_path):
    return GitProject(tmp_path.resolve())


@pytest.fixture(params=["the engine", pytest.param("git", marks=pytest.mark.slow)])
def ref_writer(request, monkeypatch, ref_format):
    """The writer of refs: the engine itself, or git, to which it falls back for any ref that is not a loose
    file.
    """
    if request.param == "git":
        for name in ("swap_ref", "delete_ref"):
            monkeypatch.setattr(loose_reader, name, lambda *arguments: False)
    elif ref_format == "reftable":
        pytest.skip("only git changes a reftable")
