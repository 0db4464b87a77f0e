import pytest

from watchbill.verification.diff import ABSENT_MODE, Diff


@pytest.fixture
def make_diff(tmp_path):
    def make_diff(old_files, new_files):
        for name, text in new_files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        changed_paths = [name for name in old_files | new_files if old_files.get(name) != new_files.get(name)]
        modes = {
            name: tuple("100644" if name in side else ABSENT_MODE for side in (old_files, new_files))
            for name in changed_paths
        }
        return Diff(tmp_path, modes, lambda name: old_files[name].encode())

    return make_diff
