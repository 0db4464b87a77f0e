import json
from dataclasses import asdict

from watchbill.home import Home
from watchbill.runtime.engine_lock import EngineAddress, EngineLock, find_engine, is_home_locked


def test_a_stale_address_is_not_attributed_to_the_next_engine(tmp_path):
    home = Home(tmp_path / "home")
    stale_address, new_address = (
        EngineAddress(number, number, "token", "0", "standing") for number in (1, 2)
    )
    lock = EngineLock.try_acquire(home)
    home.address_path.write_text(json.dumps(asdict(stale_address)))
    assert (is_home_locked(home), find_engine(home)) == (True, None)
    lock.publish_address(new_address)
    assert find_engine(home) == new_address
    lock.release()
    assert (is_home_locked(home), find_engine(home)) == (False, None)
