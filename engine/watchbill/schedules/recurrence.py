"""Computing a schedule's fire times. Times are epoch seconds, and this module never reads a clock.

Cron expressions follow Debian's cron. A fixed time that a DST transition skips fires at the transition, and
one that it repeats fires only at the first occurrence. An expression with `*` as its minute or hour follows
elapsed time instead.
"""

import math
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from tzlocal import get_localzone

from watchbill.errors import RequestError
from watchbill.formatting import quote_value
from watchbill.parsing.key_matching import find_closest_match
from watchbill.parsing.scalar_types import InvalidValueError, format_duration, parse_duration

_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_CRON_REMEDIATION = "give minute, hour, day, month and weekday, such as '0 9 * * mon-fri'"


@dataclass(frozen=True, slots=True, kw_only=True)
class Recurrence:
    """A rule for when a schedule fires. Exactly one of `cron`, `every` and `at` is set."""

    zone: str
    cron: str | None = None
    every: float | None = None
    since: float = 0
    """The origin of the `every` intervals, which prevents drift after late firings."""
    at: float | None = None

    def __str__(self) -> str:
        if self.at is not None:
            return f"at {format_time(self, self.at)}"
        return f"every {format_duration(self.every)}" if self.every else f"{self.cron} ({self.zone})"


def parse_recurrence(
    cron: str | None, every: str | None, at: str | None, tz: str | None, now: float
) -> Recurrence:
    """Parse whichever of `cron`, `every` and `at` is given, in the time zone `tz`.

    Raise `RequestError` unless the result fires at least once after `now`.
    """
    zone = _get_local_zone() if tz is None else _resolve_zone(tz)
    match cron, every, at:
        case str(), None, None:
            return _parse_cron(cron, zone, now)
        case None, str(), None:
            try:
                return Recurrence(zone=zone, every=parse_duration(every), since=now)
            except InvalidValueError as error:
                raise RequestError(error.code, f"--every: {error}") from None
        case None, None, str():
            recurrence = Recurrence(zone=zone, at=parse_time(at, zone))
            if get_next_fire_time(recurrence, now) is None:
                description = f"{quote_value(at)} has passed, since it is now {format_time(recurrence, now)}"
                raise RequestError("TIME_PASSED", f"{description}; give a later time")
            return recurrence
    raise RequestError(
        "BAD_CALENDAR", "a schedule has one recurrence; give exactly one of --cron, --every and --at"
    )


def parse_time(text: str, zone: str) -> float:
    """Parse the ISO time `text`, in `zone` unless it has an offset. Raise `RequestError` if it is invalid."""
    try:
        date_time = datetime.fromisoformat(text.strip())
    except ValueError:
        date_time = None
    if date_time is None or not 1970 <= date_time.year < 9000:  # Near either end, date arithmetic overflows.
        remediation = "write it like 2027-03-14T09:00 or 2027-03-14T09:00+01:00"
        raise RequestError("BAD_TIME", f"{quote_value(text)} is not a valid date and time; {remediation}")
    return (date_time if date_time.tzinfo else date_time.replace(tzinfo=ZoneInfo(zone))).timestamp()


def get_next_fire_time(recurrence: Recurrence, timestamp: float) -> float | None:
    """Return the first fire time of `recurrence` later than `timestamp`, or None."""
    if recurrence.cron:
        # When it starts inside a repeated hour, cronsim first yields that hour's earlier occurrence, which is
        # in the past.
        start = datetime.fromtimestamp(math.floor(timestamp), ZoneInfo(recurrence.zone))
        fire_times = (date_time.timestamp() for date_time in CronSim(recurrence.cron, start))
    elif every := recurrence.every:
        # Start one interval early, since the division may round either way.
        fire_times = (
            recurrence.since + step * every
            for step in count(max(1, int((timestamp - recurrence.since) / every)))
        )
    else:
        return recurrence.at if recurrence.at is not None and recurrence.at > timestamp else None
    return next((fire_time for fire_time in fire_times if fire_time > timestamp), None)


def get_latest_fire_time(recurrence: Recurrence, after: float, until: float) -> float | None:
    """Return the last fire time of `recurrence` later than `after` and no later than `until`, or None.

    The search bisects with `get_next_fire_time`, so both functions handle a DST transition identically.
    """

    def find_first_fire_time(since: float) -> float | None:
        fire_time = get_next_fire_time(recurrence, since)
        return fire_time if fire_time is not None and fire_time <= until else None

    latest, upper_bound = None, until
    while (next_time := find_first_fire_time(after if latest is None else latest)) is not None:
        midpoint = (next_time + upper_bound) / 2
        if (latest := find_first_fire_time(midpoint)) is None:
            latest, upper_bound = next_time, midpoint
    return latest


def format_time(recurrence: Recurrence, timestamp: float) -> str:
    """Format `timestamp` as an ISO time in the zone of `recurrence`, with its UTC offset."""
    return datetime.fromtimestamp(timestamp, ZoneInfo(recurrence.zone)).isoformat(timespec="seconds")


def _parse_cron(expression: str, zone: str, now: float) -> Recurrence:
    fields = _CRON_ALIASES.get(expression.strip().lower(), expression).split()
    # With a sixth field, for seconds, cronsim would fire twice in a repeated hour.
    if len(fields) != 5:
        raise RequestError(
            "BAD_CRON", f"{quote_value(expression)} does not have five fields; {_CRON_REMEDIATION}"
        )
    recurrence = Recurrence(zone=zone, cron=" ".join(fields))
    try:
        has_fire_time = get_next_fire_time(recurrence, now) is not None
    except (CronSimError, ValueError) as error:
        raise RequestError(
            "BAD_CRON", f"{quote_value(expression)}: {str(error).lower()}; {_CRON_REMEDIATION}"
        ) from None
    if not has_fire_time:
        raise RequestError(
            "BAD_CRON", f"{quote_value(expression)} matches no date; correct its day, month or weekday"
        )
    return recurrence


def _resolve_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (LookupError, ValueError, OSError):
        zones = available_timezones()
    cities = {zone.rpartition("/")[2]: zone for zone in sorted(zones)}
    match = find_closest_match(name, zones, min_similarity=0.8) or cities.get(
        find_closest_match(name, cities, min_similarity=0.8) or ""
    )
    remediation = (
        f"did you mean {quote_value(match)}?" if match else "specify a zone such as Europe/Berlin or UTC"
    )
    raise RequestError("UNKNOWN_ZONE", f"there is no time zone {quote_value(name)}; {remediation}")


def _get_local_zone() -> str:
    try:
        return ZoneInfo(str(get_localzone())).key
    except (LookupError, ValueError, OSError):
        message = "the local time zone has no name; specify a zone with --tz, such as Europe/Berlin"
        raise RequestError("UNKNOWN_ZONE", message) from None
