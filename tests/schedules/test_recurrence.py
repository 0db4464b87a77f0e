import os
import subprocess
import sys
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from watchbill.errors import RequestError
from watchbill.schedules.recurrence import (
    Recurrence,
    format_time,
    get_latest_fire_time,
    get_next_fire_time,
    parse_recurrence,
)

DAY_SECONDS = 86400


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


NOW = parse_timestamp("2027-01-01T00:00-05:00")  # A Friday.
DST_START, DST_END = parse_timestamp("2027-03-14T03:00-04:00"), parse_timestamp("2027-11-07T01:00-05:00")


def build_recurrence(cron=None, every=None, at=None, tz="America/New_York", now=NOW):
    return parse_recurrence(cron, every, at, tz, now)


def list_fire_times(recurrence, after, until):
    fire_times = []
    while (after := get_next_fire_time(recurrence, after)) is not None and after <= until:
        fire_times.append(after)
    return fire_times


def format_fire_times(recurrence, after, until):
    return [format_time(recurrence, fire_time) for fire_time in list_fire_times(recurrence, after, until)]


def test_a_time_skipped_by_dst_fires_once():
    assert format_fire_times(
        build_recurrence("30 2 * * *"), DST_START - DAY_SECONDS, DST_START + DAY_SECONDS
    ) == [
        "2027-03-13T02:30:00-05:00",
        "2027-03-14T03:00:00-04:00",
        "2027-03-15T02:30:00-04:00",
    ]


def test_a_time_repeated_by_dst_fires_once():
    assert format_fire_times(
        build_recurrence("30 1 * * *"), DST_END - DAY_SECONDS, DST_END + 2 * DAY_SECONDS
    ) == [
        "2027-11-07T01:30:00-04:00",
        "2027-11-08T01:30:00-05:00",
    ]


@pytest.mark.parametrize(
    "restart", ["01:30-04:00", "01:45-04:00", "01:00-05:00", "01:29-05:00", "01:30-05:00"]
)
def test_a_restart_in_the_repeated_hour_does_not_fire_again(restart):
    daily, now = build_recurrence("30 1 * * *"), parse_timestamp(f"2027-11-07T{restart}")
    assert format_time(daily, get_next_fire_time(daily, now)) == "2027-11-08T01:30:00-05:00"
    assert get_latest_fire_time(daily, parse_timestamp("2027-11-07T01:30-04:00"), now) is None


def test_an_hourly_schedule_follows_elapsed_time():
    assert list_fire_times(build_recurrence("@hourly"), DST_END - 7200, DST_END + 3600) == [
        DST_END - 3600,
        DST_END,
        DST_END + 3600,
    ]


def test_three_days_of_downtime_leave_one_catch_up():
    daily, restart_time = build_recurrence("30 2 * * *"), NOW + 3 * DAY_SECONDS
    assert (
        format_time(daily, missed := get_latest_fire_time(daily, NOW, restart_time))
        == "2027-01-03T02:30:00-05:00"
    )
    assert get_latest_fire_time(daily, missed, restart_time) is None


def test_weekday_one_is_monday_and_either_day_field_is_enough():
    assert format_fire_times(build_recurrence("0 9 * * 1"), NOW, NOW + 7 * DAY_SECONDS) == [
        "2027-01-04T09:00:00-05:00"
    ]
    assert [
        time[8:10] for time in format_fire_times(build_recurrence("0 9 13 * 5"), NOW, NOW + 15 * DAY_SECONDS)
    ] == [
        "01",
        "08",
        "13",
        "15",
    ]


def test_an_interval_does_not_drift_and_is_computed_without_iteration():
    second, years = build_recurrence(every="1s"), 3650 * DAY_SECONDS
    assert get_next_fire_time(second, NOW - DAY_SECONDS) == NOW + 1
    assert get_next_fire_time(second, NOW + 7.9) == NOW + 8
    assert get_latest_fire_time(second, NOW, NOW + years + 0.5) == NOW + years
    assert get_latest_fire_time(build_recurrence("* * * * *"), NOW, NOW + years + 59) == NOW + years
    assert len(list_fire_times(build_recurrence(every="100ms", now=NOW + 0.123), NOW, NOW + 100.15)) == 1000


def test_a_one_time_schedule_uses_its_zone_unless_it_has_an_offset():
    once = build_recurrence(at="2027-07-01 09:00")
    assert format_fire_times(once, NOW, NOW + 999 * DAY_SECONDS) == ["2027-07-01T09:00:00-04:00"]
    assert (
        get_latest_fire_time(once, NOW, NOW + 999 * DAY_SECONDS)
        == once.at
        == build_recurrence(at="2027-07-01T13:00Z").at
    )


@settings(deadline=None, max_examples=60)
@given(
    st.sampled_from(["30 1 * * *", "30 2 * * *", "0,30 1-3 * * *", "*/20 * * * *", "*/30 1 * * *"]),
    st.sampled_from([DST_START, DST_END]),
    st.floats(-9000, 9000),
    st.floats(0, 9000),
)
def test_fire_times_do_not_depend_on_the_query_start(cron, transition, offset, span):
    daily, after = build_recurrence(cron), transition + offset
    expected = [
        firing for firing in list_fire_times(daily, transition - 18000, after + span) if firing > after
    ]
    assert list_fire_times(daily, after, after + span) == expected
    assert get_latest_fire_time(daily, after, after + span) == max(expected, default=None)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"cron": "0  9 * * mon"}, "0 9 * * mon (America/New_York)"),
        ({"every": "90m"}, "every 1h30m"),
        ({"at": "2027-02-01"}, "at 2027-02-01T00:00:00-05:00"),
    ],
)
def test_a_recurrence_round_trips_and_formats(options, text):
    adapter, parsed = TypeAdapter(Recurrence), build_recurrence(**options)
    assert (adapter.validate_json(adapter.dump_json(parsed)), str(parsed)) == (parsed, text)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({}, "BAD_CALENDAR"),
        ({"cron": "@daily", "every": "1h"}, "BAD_CALENDAR"),
        ({"cron": "0 30 1 * * *"}, "BAD_CRON"),
        ({"cron": "61 * * * *"}, "BAD_CRON.*minute"),
        ({"cron": "0 0 30 2 *"}, "BAD_CRON"),
        ({"cron": "0 0 */31 2 1#2"}, "BAD_CRON.*no date"),
        ({"every": "60"}, "BAD_DURATION"),
        ({"every": "0s"}, "OUT_OF_RANGE"),
        ({"at": "tomorrow"}, "BAD_TIME"),
        ({"at": "9999-12-31T23:59"}, "BAD_TIME"),
        ({"at": "2026-12-31T23:59"}, "TIME_PASSED"),
        ({"every": "1h", "tz": "Berlin"}, "UNKNOWN_ZONE.*Europe/Berlin"),
        ({"every": "1h", "tz": "Europe"}, "UNKNOWN_ZONE"),
        ({"every": "1h", "tz": ""}, "UNKNOWN_ZONE"),
    ],
)
def test_an_invalid_recurrence_is_rejected(options, expected_error):
    with pytest.raises(RequestError, match=expected_error):
        build_recurrence(**options)


def test_the_default_zone_is_the_local_zone():
    code = "import watchbill.schedules.recurrence as c\n"
    code += "print(c.parse_recurrence(None, '1h', None, None, 0).zone)"
    env = os.environ | {"TZ": "Asia/Tokyo"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "Asia/Tokyo\n"
