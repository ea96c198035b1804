"""Conversions of time labels to local time, and of integers such as 202401 to dates."""

import re
from bisect import bisect_left
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

type Integers = NDArray[np.int64]
type LabelArray = NDArray[Any]  # datetime64, timedelta64, int64 or float64
type DateCode = Literal["yyyymmdd", "yyyymm", "yyyyq", "yyyyww"]

SECONDS_PER_DAY = 86_400
_DATETIME_DAY_RANGE = -719_000, 2_932_000  # years 1 to 9999
# The multiplier of the year, and the range of the remaining digits.
_DATE_CODES: dict[DateCode, tuple[int, int, int]] = {
    "yyyymmdd": (10_000, 101, 1231),
    "yyyymm": (100, 1, 12),
    "yyyyq": (10, 1, 4),
    "yyyyww": (100, 0, 53),
}


class Labels(NamedTuple):
    """Time labels. With a `time_zone`, the values are dates in UTC."""

    values: LabelArray
    time_zone: str | None = None

    @property
    def kind(self) -> str:
        """The type of the labels. Only labels of one kind can be compared."""
        if self.values.dtype.kind == "M":
            return "dates with a time zone" if self.time_zone else "dates"
        return "durations" if self.values.dtype.kind == "m" else "numbers"

    def select(self, rows: slice | Integers | NDArray[np.bool_]) -> "Labels":
        """Return the labels at `rows`."""
        return Labels(self.values[rows], self.time_zone)

    def convert_to_local_time(self) -> LabelArray:
        """Return the values on the local clock."""
        if self.time_zone is None:
            return self.values
        seconds = self.values.astype("M8[s]").view(np.int64)
        local: LabelArray = self.values + compute_utc_offsets(seconds, self.time_zone).view("m8[s]")
        return local

    def format_label(self, row: int | np.integer) -> str:
        """Return the label at `row` as text for an error message."""
        value = self.select(np.array([row])).convert_to_local_time()[0]
        if isinstance(value, np.datetime64):
            return str(np.datetime_as_string(value, "auto")).replace("T", " ")
        return str(value.astype("m8[us]").item() if isinstance(value, np.timedelta64) else value)


def parse_time_zone(name: str) -> tzinfo:
    """Return the zone with an IANA name, or with a fixed offset such as `+01:00`."""
    if match := re.fullmatch(r"(?:UTC)?([+-])(\d\d):?(\d\d)", name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3]))
        return timezone(-offset if match[1] == "-" else offset)
    return ZoneInfo(name)


def compute_utc_offsets(seconds: Integers, time_zone: str) -> Integers:
    """Return the UTC offset in seconds at each Unix time."""
    zone = parse_time_zone(time_zone)

    def get_offset(second: int) -> int:
        return int(
            (datetime.fromtimestamp(second, zone).utcoffset() or timedelta()).total_seconds()
        )

    # A zone changes its offset at most once in such an interval.
    interval = 4 * SECONDS_PER_DAY
    seconds = seconds.clip(*np.multiply(_DATETIME_DAY_RANGE, SECONDS_PER_DAY))
    starts, offsets = [], []
    for start in (sort_unique(seconds.ravel() // interval) * interval).tolist():
        starts.append(start)
        offsets.append(before := get_offset(start))
        if (after := get_offset(start + interval - 1)) != before:
            times = range(start, start + interval)
            starts.append(times[bisect_left(times, True, key=lambda t: get_offset(t) != before)])
            offsets.append(after)
    return np.array(offsets, np.int64)[np.searchsorted(starts, seconds, "right") - 1]


def compute_local_offsets(local_seconds: Integers, time_zone: str) -> Integers:
    """Return the UTC offset at each local time; a skipped or repeated time takes the earlier one."""
    before = compute_utc_offsets(local_seconds - SECONDS_PER_DAY, time_zone)
    after = compute_utc_offsets(local_seconds - before, time_zone)
    return np.where(compute_utc_offsets(local_seconds - after, time_zone) == after, after, before)


def sort_unique(values: Integers) -> Integers:
    """Return `np.unique(values)`, in linear time if `values` is sorted."""
    if (values[1:] < values[:-1]).any():
        values = np.sort(values)
    is_first = np.ones(len(values), bool)
    is_first[1:] = values[1:] != values[:-1]
    return values[is_first]


def detect_date_code(integers: Integers) -> DateCode | None:
    """Return the first code in which all `integers` are dates of the years 1800 to 2199."""
    low, high = integers.min(), integers.max()
    for code, (multiplier, first, last) in _DATE_CODES.items():
        if 1800 * multiplier <= low and high < 2200 * multiplier:
            digits = integers % multiplier
            if first <= digits.min() and digits.max() <= last:
                return code
    return None


def is_coded_time(integers: Integers) -> bool:
    """Return True if all `integers` are yyyymmdd, then an hour, and perhaps minutes and seconds."""
    for multiplier in (10**2, 10**4, 10**6):
        if 19 * 10**6 * multiplier <= integers[0] < 22 * 10**6 * multiplier:
            dates, times = np.divmod(integers, multiplier)
            is_date = encode_dates(decode_dates(dates, "yyyymmdd"), "yyyymmdd") == dates
            return bool(is_date.all() and 0 < times.max() < 0.24 * multiplier)
    return False


def decode_dates(integers: Integers, code: DateCode) -> Integers:
    """Return the days since 1970 on which the coded periods start. Weeks are ISO weeks."""
    years, digits = np.divmod(integers, _DATE_CODES[code][0])
    months, days = {
        "yyyymmdd": (digits // 100 - 1, digits % 100 - 1),
        "yyyymm": (digits - 1, 0),
        "yyyyq": (3 * digits - 3, 0),
        "yyyyww": (0, 7 * digits - 4),  # 4 January is in week 1
    }[code]
    dates: Integers = convert_months_to_days(12 * (years - 1970) + months) + days
    return dates - get_weekdays(dates) if code == "yyyyww" else dates


def encode_dates(days: Integers, code: DateCode) -> Integers:
    """Invert `decode_dates`."""
    days = days + 3 if code == "yyyyww" else days  # a week is in the year of its Thursday
    months = convert_days_to_months(days)
    month = months % 12
    digits = {
        "yyyymmdd": 100 * month + 101 + days - convert_months_to_days(months),
        "yyyymm": month + 1,
        "yyyyq": month // 3 + 1,
        "yyyyww": (days - convert_months_to_days(months - month)) // 7 + 1,
    }[code]
    integers: Integers = (months // 12 + 1970) * _DATE_CODES[code][0] + digits
    return integers


def convert_days_to_months(days: Integers) -> Integers:
    """Return the month of each day, both counted from 1970."""
    return days.view("M8[D]").astype("M8[M]").view(np.int64)


def convert_months_to_days(months: Integers) -> Integers:
    """Return the first day of each month, both counted from 1970."""
    return months.view("M8[M]").astype("M8[D]").view(np.int64)


def get_weekdays(days: Integers) -> Integers:
    """Return the weekday of each day since 1970, with 0 for Monday."""
    return (days + 3) % 7
