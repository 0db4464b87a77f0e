"""Parsing of the reset time in a usage limit message."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}

# Clocks are skewed and messages omit seconds, so a time in the recent past does not mean tomorrow.
_CLOCK_SKEW_SECONDS = 300

_RESET_PHRASE = r"\b(?:resets?|try\ again|regain\ access)"
_DURATION = r"(\d{1,6})\s*(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?(?![a-z])"

_EPOCH = re.compile(r"limit reached\|(\d{10})\b", re.IGNORECASE)
_DELAY = re.compile(rf"{_RESET_PHRASE} in ((?:{_DURATION}(?:,? (?:and )?)?)+)", re.IGNORECASE)
_DATETIME = re.compile(
    rf"""{_RESET_PHRASE} \s+ (?:(?:at|on)\s+)?
    (?:
        (?: (?P<iso>\d{{4}}-\d\d-\d\d)
          | (?P<month>{"|".join(_MONTHS)})[a-z]* \s+ (?P<day>\d\d?)(?:st|nd|rd|th)?
            (?:,?\s+(?P<year>\d{{4}}))?
        ) ,? \s+ (?:at\s+)?
    )?
    (?P<hour>\d\d?) (?=:\d\d|\s*[ap]m\b) (?::(?P<minute>\d\d))? (?::\d\d)? (?:\s*(?P<half>[ap])m\b)?
    (?: \s*\((?P<zone>[\w/+-]{{1,64}})\) | \s*(?P<utc>UTC|GMT)\b )?
    """,
    re.IGNORECASE | re.VERBOSE,
)


def parse_reset_time(message: str, now: float) -> float | None:
    """Return the reset time in `message` in seconds since the epoch, or None if `message` has no reset time
    after `now`.

    A time without a time zone is local. A past time gives None, since a backend that kept reporting that time
    would otherwise be retried without a back-off.
    """
    timestamp = _parse_timestamp(message, now)
    return timestamp if timestamp is not None and timestamp > now else None


def _parse_timestamp(message: str, now: float) -> float | None:
    if epoch := _EPOCH.search(message):
        return float(epoch[1])
    if delay := _DELAY.search(message):
        return now + sum(
            int(count) * _SECONDS_PER_UNIT[unit] for count, unit in re.findall(_DURATION, delay[1].lower())
        )
    if match := _DATETIME.search(message):
        try:
            return next(
                (
                    candidate
                    for candidate in _list_candidate_timestamps(match, now)
                    if candidate > now - _CLOCK_SKEW_SECONDS
                ),
                None,
            )
        except (ValueError, ZoneInfoNotFoundError, IsADirectoryError):
            return None  # The date, time or zone is invalid.
    return None


def _list_candidate_timestamps(match: re.Match[str], now: float) -> Iterator[float]:
    """Yield each timestamp that `match` could denote relative to `now`, earliest first."""
    zone = _parse_time_zone(match)
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + (12 if match["half"].lower() == "p" else 0)
    for day in _list_candidate_dates(match, datetime.fromtimestamp(now, zone).date()):
        for fold in (0, 1):  # An hour repeats when daylight saving time ends.
            yield datetime.combine(day, time(hour, int(match["minute"] or 0), fold=fold), zone).timestamp()


def _parse_time_zone(match: re.Match[str]) -> tzinfo | None:
    if match["zone"]:
        return ZoneInfo(match["zone"])
    return UTC if match["utc"] else None


def _list_candidate_dates(match: re.Match[str], today: date) -> list[date]:
    if match["iso"]:
        return [date.fromisoformat(match["iso"])]
    if not match["month"]:
        return [today, today + timedelta(days=1)]
    month = _MONTHS.index(match["month"].lower()) + 1
    # No limit lasts most of a year, so only a month more than six months ago implies the next year.
    year = int(match["year"] or today.year + (today.month - month > 6))
    return [date(year, month, int(match["day"]))]
