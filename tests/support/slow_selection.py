"""A pytest plugin that deselects slow tests unless `--all` or a path is given, so that a default run takes a
few minutes.
"""

import pytest

_SLOW_FIXTURES = {"real_claude", "browser", "temporal", "nodes"}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too, as naming a path does")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: deselected unless `--all` or a path is given")


def pytest_itemcollected(item):
    """Mark `item` as slow if it uses a slow fixture.

    Claude Code's contract tests are exempt, so that every run covers one real agent program.
    """
    fixture_names = {*item.fixturenames}
    is_claude_contract = item.path.stem == "test_contract" and item.name.endswith("[claude]")
    if fixture_names & _SLOW_FIXTURES or ({"program", "machine"} <= fixture_names and not is_claude_contract):
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    if _is_default_run(config):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_terminal_summary(terminalreporter, config):
    if _is_default_run(config):
        terminalreporter.line("The slow tests were deselected; `--all` runs them too.")


def _is_default_run(config):
    return not config.getoption("all") and config.args_source is pytest.Config.ArgsSource.TESTPATHS
