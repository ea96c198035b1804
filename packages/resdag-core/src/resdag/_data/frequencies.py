"""The calendar of some labels, from the `freq` argument or by inference."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from resdag._checks import validate_positive
from resdag._data.arrays import SeriesLike
from resdag._data.calendars import Calendar
from resdag._data.clocks import Integers, Labels, sort_unique
from resdag._data.grids import ONE_SERIES
from resdag._data.inference import Step, select_calendar
from resdag._data.labels import read_label_list

if TYPE_CHECKING:
    import pandas as pd

type Frequency = (
    str
    | float
    | timedelta
    | np.timedelta64
    | pd.DateOffset
    | Sequence[date]
    | SeriesLike
    | Calendar
)

_UNITS = {
    "ns": Step(1, "nanosecond"),
    "us": Step(10**3, "nanosecond"),
    "ms": Step(10**6, "nanosecond"),
    "s": Step(10**9, "nanosecond"),
    **dict.fromkeys(["m", "min"], Step(60 * 10**9, "nanosecond")),
    **dict.fromkeys(["h", "H"], Step(3600 * 10**9, "nanosecond")),
    **dict.fromkeys(["d", "D"], Step(1, "day")),
    **dict.fromkeys(["w", "W"], Step(7, "day")),
    **dict.fromkeys(["mo", "M"], Step(1, "month")),
    **dict.fromkeys(["q", "Q"], Step(3, "month")),
    **dict.fromkeys(["y", "Y"], Step(12, "month")),
}
_SAMPLE_LENGTH = 200  # enough dates of a periodic pandas offset to identify it
_LISTED_YEARS = 30  # how far past the data the dates of any other offset are listed


def infer_calendar(
    name: str,
    labels: Labels,
    freq: Frequency | None = None,
    series_starts: Integers = ONE_SERIES,
) -> Calendar:
    """Return the calendar of one or more series, whose labels increase from each of their starts.

    The labels are not checked against the result: `grids.locate_series` does that.
    """
    if freq is None:
        return select_calendar(name, labels, series_starts)
    if isinstance(freq, Calendar):
        calendar = freq
    elif step := _parse_step(freq):
        validate_positive("freq", step.size)
        calendar = select_calendar(name, labels, series_starts, step)
    elif isinstance(freq, str) or hasattr(freq, "rollforward"):
        calendar = _convert_offset(freq, labels)
    else:
        listed = read_label_list("freq", freq)
        calendar = _convert_list(listed._replace(values=np.unique(listed.values)))
    return replace(calendar, is_stated=True)


def encode_frequency(freq: Frequency | None, calendar: Calendar | None) -> object:
    """Return `freq` if a model file can store it, and else the `calendar` that it gave."""
    if freq is None or isinstance(freq, str | int | float | np.number):
        return freq
    return None if calendar is None else calendar.encode_fields()


def decode_frequency(encoded: Any) -> Frequency | None:
    """Return a `freq` that is equivalent to the argument of `encode_frequency`."""
    return Calendar.from_encoded_fields(encoded) if isinstance(encoded, dict) else encoded


def _parse_step(freq: object) -> Step | None:
    if isinstance(freq, timedelta | np.timedelta64):
        duration = np.timedelta64(getattr(freq, "asm8", freq))
        unit, count = np.datetime_data(duration.dtype)
        freq = f"{duration.astype(np.int64) * count}{unit}"
    elif isinstance(freq, Real):
        return Step(float(freq), "number")
    elif type(freq).__name__ == "DateOffset":
        # Adding months repeatedly would move the 30th to the 28th for good.
        arguments = getattr(freq, "kwds", {})
        if arguments and arguments.keys() <= {"months", "years"}:
            months = arguments.get("months", 0) + 12 * arguments.get("years", 0)
            return Step(months * getattr(freq, "n", 1), "month")
    text = freq if hasattr(freq, "__len__") else getattr(freq, "freqstr", None)
    match = re.fullmatch(r"(-?\d*)([a-zA-Z]+)", text) if isinstance(text, str) else None
    if match is None or match[2] not in _UNITS:
        return None
    return Step(int(match[1] or 1) * _UNITS[match[2]].size, _UNITS[match[2]].unit)


def _convert_offset(freq: "str | pd.DateOffset", labels: Labels) -> Calendar:
    """Return the calendar of the dates that a pandas offset generates."""
    import pandas as pd

    try:
        offset = pd.tseries.frequencies.to_offset(freq)
    except ValueError:
        raise ValueError(
            f"freq must be a step such as '15min', '1d' or '1mo', or a pandas alias, got {freq!r}"
        ) from None
    validate_positive("freq", offset.n)
    if labels.values.dtype.kind != "M":
        raise ValueError(f"freq must be a step between {labels.kind}, got {freq!r}")
    local_times = labels.select(np.array([labels.values.argmin(), labels.values.argmax()]))
    first, last = pd.DatetimeIndex(local_times.convert_to_local_time()).as_unit("us")
    if isinstance(offset, pd.offsets.Tick):
        return select_calendar("freq", labels, ONE_SERIES, Step(offset.nanos, "nanosecond"))
    dates = pd.date_range(first, periods=_SAMPLE_LENGTH, freq=offset)
    calendar = _convert_list(Labels(dates.to_numpy("M8[us]")))
    is_listed = len(calendar.offsets) == _SAMPLE_LENGTH or len(calendar.holidays) > 0
    if is_listed or bool(getattr(offset, "holidays", ())):
        dates = pd.date_range(first, last + pd.DateOffset(years=_LISTED_YEARS), freq=offset)
        calendar = _convert_list(Labels(dates.to_numpy("M8[us]")))
    else:
        calendar = replace(calendar, last_step=None)
    return replace(calendar, time_zone=labels.time_zone, is_local=labels.time_zone is not None)


def _convert_list(labels: Labels) -> Calendar:
    """Return the calendar that has exactly these sorted labels. Its other steps are holidays."""
    calendar = replace(select_calendar("freq", labels, ONE_SERIES), alternatives=())
    steps, phases = calendar.locate_labels(labels)
    if phases.any() or steps[-1] - steps[0] > 1.25 * len(steps):  # no periodic calendar fits
        clock = replace(calendar, month_days=(), is_local=False)
        ticks = clock.read_clock(labels)[0]
        cycle = int(ticks[-1] - ticks[0]) + 1 + 2 * clock.tolerance
        calendar = replace(clock, cycle=cycle, offsets=sort_unique(ticks % cycle))
        steps = calendar.locate_labels(labels)[0]
    holidays = np.setdiff1d(np.arange(steps[0], steps[-1]), steps, assume_unique=True)
    return replace(calendar, holidays=holidays, last_step=int(steps[-1]))
