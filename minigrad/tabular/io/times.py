"""Parsers for times of day, durations and time zones."""

import math
import re
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, available_timezones

# Groups: sign, hours, minutes.
_OFFSET_REGEX = r"(?:z|utc|gmt)?(?:([-+])(\d\d?)(?::?([0-5]\d))?)?"
# Groups: hour, minute, second, "a" or "p", time zone, and then the groups of _OFFSET_REGEX.
_TIME_OF_DAY_PATTERN = re.compile(
    rf"(\d\d?)(?:[:.h]?([0-5]\d)(?:[:.]?([0-5]\d(?:[.,]\d+)?))?)? ?(?:([ap])\.?m\.?)?"
    rf" ?({_OFFSET_REGEX})(?(6)(?: \(?[a-z]+\)?)?)"  # a time zone abbreviation may follow a numeric offset
)
# Groups: days, minus sign, hours, minutes, seconds.
_DURATION_PATTERN = re.compile(r"(?:(-?\d+) days?,? \+?)?(-)?(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
# Tried first by infer_time_zone, because many time zones have identical offsets.
_PREFERRED_ZONE_CITIES = ("New_York", "Chicago", "Denver", "Los_Angeles", "London", "Paris", "Athens", "Sydney")


@lru_cache(maxsize=2**17)
def parse_time_of_day(text: str) -> tuple[timedelta, tzinfo | None] | None:
    """Return the time since midnight and the time zone (None if absent), or None if `text` is not a time."""
    match = _TIME_OF_DAY_PATTERN.fullmatch(text.lower())
    if not match:
        return None
    hour, minute, second, meridiem, zone_name = match.groups("")[:5]
    hours = int(hour)
    if hours > (12 if meridiem else 23):
        return None
    if meridiem:
        hours = hours % 12 + (12 if meridiem == "p" else 0)
    seconds = 3600 * hours + 60 * int(minute or 0) + float(second.replace(",", ".") or 0)
    return timedelta(seconds=seconds), parse_time_zone(zone_name) if zone_name else None


def parse_seconds(text: str) -> float:
    """Convert a time or duration such as "14:05:10", "2:05 PM" or "3 days 04:00:00" to seconds, or return NaN."""
    match = _DURATION_PATTERN.fullmatch(text) if len(text) < 100 else None
    if match:
        days, sign, *fields = (group.replace(",", ".") for group in match.groups("0"))
        seconds = sum(float(field) * multiplier for field, multiplier in zip(fields, (3600, 60, 1), strict=True))
        return 86400 * float(days) + (-seconds if sign == "-" else seconds)
    has_meridiem = text[-2:].lower() in ("am", "pm", "m.")
    time_and_zone = parse_time_of_day(text) if has_meridiem else None
    return time_and_zone[0].total_seconds() if time_and_zone else math.nan


@lru_cache
def parse_time_zone(name: str) -> tzinfo:
    """Return the time zone for an IANA name or a UTC offset, or raise `ValueError`."""
    try:
        match = re.fullmatch(_OFFSET_REGEX, name.lower())
        if not name or not match:
            return ZoneInfo(name)
        sign, hours, minutes = match.groups("0")
        offset = timedelta(hours=int(hours), minutes=int(minutes))
        return timezone(-offset if sign == "-" else offset)
    except ValueError, LookupError, OSError:
        raise ValueError(f"zone must be a time zone such as Europe/Paris, UTC or +03:00, got {name!r}") from None


def infer_time_zone(timestamps: Sequence[datetime]) -> str:
    """Return the name of a time zone that is consistent with the UTC offsets of all `timestamps`.

    The result is "" if there is no offset, the fixed offset if there is only one, an IANA name if some zone matches
    every timestamp, and "local" otherwise.
    """
    offsets = {timestamp.utcoffset() for timestamp in timestamps}
    if len(offsets) < 2:
        offset = next(iter(offsets), None)
        return "" if offset is None else str(timezone(offset))
    zone_names = available_timezones() - {"localtime"}
    for zone_name in sorted(zone_names, key=lambda name: (not name.endswith(_PREFERRED_ZONE_CITIES), name)):
        zone = ZoneInfo(zone_name)
        if all(timestamp.astimezone(zone).utcoffset() == timestamp.utcoffset() for timestamp in timestamps):
            return zone_name
    return "local"


def convert_to_local_time(timestamp: datetime, zone_name: str) -> datetime:
    """Return `timestamp` as a naive datetime in the time zone `zone_name`, where "" means UTC.

    A naive `timestamp` is assumed to be in that zone already. For the zone "local", the offset is only removed.
    """
    offset = timestamp.utcoffset()
    if offset is None:
        return timestamp
    if zone_name != "local":
        zone = parse_time_zone(zone_name or "UTC")
        fixed_offset = zone.utcoffset(None)  # None if the zone's offset varies
        # An offset one hour from a fixed non-UTC offset is interpreted as daylight saving time at the same location.
        is_dst_shift = fixed_offset and offset and abs(offset - fixed_offset) == timedelta(hours=1)
        if not is_dst_shift:
            timestamp = timestamp.astimezone(zone)
    return timestamp.replace(tzinfo=None)
