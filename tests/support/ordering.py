"""A pytest plugin that assigns tests to xdist groups and sets their start order."""

import pytest

# Each xdist worker starts every server that its tests need, so such tests are grouped onto few workers.
_GROUPS = {
    "browser": lambda item: "browser" in item.fixturenames,
    "workers": lambda item: (
        "temporal" in item.fixturenames and item.path.stem not in _SECOND_TEMPORAL_GROUP_MODULES
    ),
    "losses": lambda item: "temporal" in item.fixturenames,
    "postgres": lambda item: "postgres" in item.fixturenames,
    "providers": lambda item: item.path.stem == "test_model",  # Their libraries take seconds to import.
    "acp": lambda item: item.path.stem == "test_acp",
}
_SECOND_TEMPORAL_GROUP_MODULES = ("test_losses", "test_multiple_engines")
_SLOWEST_MODULES = (
    "test_simulation",
    "test_installing",
    "test_manual",
    "test_examples",
    "test_run_commands",
    "test_contract",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if group := next((name for name, predicate in _GROUPS.items() if predicate(item)), None):
            item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=_get_sort_key)


def _get_sort_key(item):
    """Return the sort key of `item`.

    Fast tests sort last, so that all xdist workers finish at about the same time.
    """
    return item.path.stem not in _SLOWEST_MODULES, not {"cli_runner", "machine"} & {*item.fixturenames}
