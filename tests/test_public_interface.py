from tests.support.public_interface import SNAPSHOT_PATH, collect_names


def test_public_names_match_the_snapshot():
    expected, actual = set(SNAPSHOT_PATH.read_text("utf-8").splitlines()), set(collect_names())
    differences = [f"- {name}" for name in sorted(expected - actual)]
    differences += [f"+ {name}" for name in sorted(actual - expected)]
    assert not differences, "\n".join(
        [
            "The public interface changed. A name marked `-` is gone, which breaks users who rely on it.",
            "If the change is intended, run `uv run python -m tests.support.public_interface`.",
            *differences,
        ]
    )
