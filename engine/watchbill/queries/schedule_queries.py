"""Queries about schedules."""

import time

from watchbill.queries import schedule_views
from watchbill.queries.views import ScheduleView
from watchbill.runtime.registry import LocalContext, Query, register_handler
from watchbill.schedules import recurrence
from watchbill.schedules.schedule import Schedule, build_missing_schedule_error


class ListSchedules(Query[list[ScheduleView]], frozen=True):
    """A query for all schedules, ordered by next fire time."""


@register_handler(ListSchedules)
def list_schedules(context: LocalContext, request: ListSchedules) -> list[ScheduleView]:
    return schedule_views.list_schedules(context.records)


class ListFireTimes(Query[list[str]], frozen=True):
    """A query for up to `count` ISO times at which the schedule `name` fires after `start`, which defaults to
    now.
    """

    name: str
    start: str | None
    count: int


@register_handler(ListFireTimes)
def list_fire_times(context: LocalContext, request: ListFireTimes) -> list[str]:
    name = request.name
    if (schedule := context.records.get_shared_records(Schedule, name).get(name)) is None:
        raise build_missing_schedule_error(name)
    calendar, fire_times = schedule.calendar, list[str]()
    previous_time = (
        time.time() if request.start is None else recurrence.parse_time(request.start, calendar.zone)
    )
    while (
        len(fire_times) < request.count
        and (fire_time := recurrence.get_next_fire_time(calendar, previous_time)) is not None
    ):
        fire_times.append(recurrence.format_time(calendar, fire_time))
        previous_time = fire_time
    return fire_times
