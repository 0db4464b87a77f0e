import pytest

from watchbill.queries import status


@pytest.mark.parametrize("page_size", [1, 2, 3, 6, 7])
def test_the_run_view_is_independent_of_the_page_size(core_harness, monkeypatch, page_size):
    core_harness.submit_run(
        [{"id": f"t{index}", "run": "x", "dependencies": ["t5"] * (index < 3)} for index in range(6)]
    )
    expected_view = core_harness.get_run_view()
    monkeypatch.setattr(status, "_PAGE_SIZE", page_size)
    assert core_harness.get_run_view() == expected_view
    assert [ticket.task for ticket in expected_view.tickets if "waits for t5" in str(ticket.reason)] == [
        "t0",
        "t1",
        "t2",
    ]
