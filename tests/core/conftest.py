from contextlib import closing

import pytest

from tests.support.core_harness import CoreHarness


@pytest.fixture
def core_harness(tmp_path):
    with closing(CoreHarness(tmp_path)) as harness:
        yield harness
