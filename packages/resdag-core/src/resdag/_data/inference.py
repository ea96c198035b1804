"""Calendar inference: of all candidate calendars, select the shortest description of the labels.

The description of the labels consists of the calendar, the steps that have no label, and the labels
that are not on a step. Lengths are in bits, so a difference of `n` means odds of `2**n` to 1.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resdag._data import clocks
from resdag._data.calendars import FLOAT_TICKS_PER_STEP, Calendar
from resdag._data.clocks import Integers, Labels, sort_unique
from resdag._data.month_days import RULE_BITS, convert_days_to_indices, iterate_rule_sets

type _Candidates = Iterator[tuple[float, Calendar]]  # each with its description length

_AMBIGUOUS_BITS = 2
_DECISIVE_BITS = 16
_MIN_RECENT_LENGTH = 16
_MIN_REGULAR_LENGTH = 6  # fewer labels can be equally spaced by coincidence, as months can
_WEEKDAY_BITS = {(0, 1, 2, 3, 4, 5, 6): 0, (0, 1, 2, 3, 4): 1, (0, 1, 2, 3, 4, 5): 5}


class Step(NamedTuple):
    """A stated distance between labels. Days follow the local clock, and nanoseconds do not."""

    size: float
    unit: Literal["number", "nanosecond", "day", "month"]


def select_calendar(
    name: str, labels: Labels, series_starts: Integers, step: Step | None = None
) -> Calendar:
    """Return the calendar that best describes `labels`, which increase within each series."""
    clock = _create_clock(name, labels, step)
    if clock.dtype == "f8":
        return _fit_float_calendar(name, labels, series_starts, step)
    scored: list[tuple[float, Calendar, Integers]] = []
    for is_local in (False, True) if labels.time_zone else (False,):
        clock = replace(clock, is_local=is_local)
        ticks, clock_changes, _ = clock.read_clock(labels)
        if is_local and _has_repeated_times(labels, ticks, series_starts):
            continue
        ticks = _remove_phases(clock, ticks, series_starts, step)
        # A label just after the clock advances may stand for a time that the clock skipped.
        ticks = sort_unique(ticks[clock_changes == 0] if np.any(clock_changes) else ticks)
        if len(ticks) < 2 and step is None and not is_local:
            if clock.ticks_per_day:
                raise ValueError(
                    f"{name} must have at least 2 dates to infer its time step, got 1; state the "
                    "step with ESN(freq=...)"
                )
            return clock
        if step is None and not is_local and len(ticks) >= _MIN_REGULAR_LENGTH:
            size = int(ticks[1] - ticks[0])
            is_clock_certain = not labels.time_zone or size % clock.ticks_per_day
            if is_clock_certain and (np.diff(ticks) == size).all():
                return _create_regular_calendar(clock, ticks[:1], size)
        if len(ticks) > (step is None):
            scored += [(*pair, ticks) for pair in _score_candidates(clock, ticks, step)]
    scored.sort(key=lambda entry: entry[0])
    best_bits, best, ticks = scored[0]
    alternatives = [other for bits, other, _ in scored[1:4] if bits < best_bits + _AMBIGUOUS_BITS]
    if step is None:
        alternatives += _find_recent_calendar(best, ticks)
    return replace(best, alternatives=tuple(alternatives))


def _create_clock(name: str, labels: Labels, step: Step | None) -> Calendar:
    """Return the calendar that contains every tick of the labels' clock."""
    dtype = labels.values.dtype
    if dtype.kind in "Mm":
        unit = "ns" if np.datetime_data(dtype)[0] == "ns" else "us"
        return Calendar(f"{dtype.kind}8[{unit}]", labels.time_zone)
    if dtype.kind == "f" or (step and step.size % 1):
        return Calendar("f8")
    if step is not None and step.unit == "number":
        return Calendar("i8")
    if clocks.is_coded_time(labels.values):
        raise ValueError(
            f"{name} has index labels that resemble a date and a time, such as {labels.values[0]}; "
            "convert them to datetimes, or state a numeric step with ESN(freq=...)"
        )
    return Calendar("i8", date_code=clocks.detect_date_code(labels.values))


def _compute_differences[T: np.generic](values: NDArray[T], series_starts: Integers) -> NDArray[T]:
    """Return the differences between consecutive values of the same series."""
    return np.delete(np.diff(values), series_starts[1:] - 1)


def _has_repeated_times(labels: Labels, local_ticks: Integers, series_starts: Integers) -> bool:
    """Return True if a series has labels in both passes of an hour that the local clock repeats."""
    is_later = _compute_differences(labels.values.view(np.int64), series_starts) > 0
    return bool((is_later & (_compute_differences(local_ticks, series_starts) <= 0)).any())


def _fit_float_calendar(
    name: str, labels: Labels, series_starts: Integers, step: Step | None
) -> Calendar:
    values = labels.values.astype(np.float64)
    differences = _compute_differences(values, series_starts)
    if step is not None:
        size = _convert_to_ticks(Calendar("f8"), step)
    elif len(differences):
        # The total span has less rounding error than each difference.
        size = differences.sum() / np.rint(differences / _compute_low_median(differences)).sum()
    else:
        raise ValueError(f"{name} must have at least 2 labels to infer its time step, got 1")
    origin = float(values[0])
    return Calendar("f8", float_origin=origin, float_step=float(size), cycle=FLOAT_TICKS_PER_STEP)


def _convert_to_ticks(clock: Calendar, step: Step) -> float:
    day = clock.ticks_per_day
    is_dated = clock.kind != "durations" and day > 0
    if (step.unit == "number") == (day > 0) or (step.unit == "month" and not is_dated):
        received = "a number" if step.unit == "number" else f"a step in {step.unit}s"
        raise ValueError(f"freq must be a step between {clock.kind}, got {received}")
    if step.unit != "nanosecond":
        return step.size * (day if step.unit == "day" else 1)
    ticks, remainder = divmod(int(step.size) * day, clocks.SECONDS_PER_DAY * 10**9)
    if remainder:
        raise ValueError(f"freq must be a multiple of the labels' resolution, got {step.size} ns")
    return ticks


def _remove_phases(
    clock: Calendar, ticks: Integers, series_starts: Integers, step: Step | None
) -> Integers:
    """Shift series that have one step but different phases, so that their labels coincide."""
    lengths = np.diff(series_starts, append=len(ticks))
    if len(lengths) == 1 or (step is None and lengths.max() < _MIN_REGULAR_LENGTH):
        return ticks
    differences, day = _compute_differences(ticks, series_starts), clock.ticks_per_day
    if day and differences.min(initial=28 * day) >= 28 * day:
        months = clocks.convert_days_to_months(ticks // day)
        shifts = months[series_starts] % max(
            np.gcd.reduce(_compute_differences(months, series_starts)), 1
        )
        shifted_months = months - np.repeat(shifts - shifts.min(), lengths)
        for month_offset in (0, 1):  # a fixed distance from the start of the month, or from its end
            phases = ticks - day * clocks.convert_months_to_days(months + month_offset)
            if not _compute_differences(phases, series_starts).any():
                starts = clocks.convert_months_to_days(shifted_months + month_offset)
                aligned: Integers = day * starts + phases.min()
                return aligned
    phases = ticks[series_starts] % max(np.gcd.reduce(differences), 1)
    return ticks - np.repeat(phases - phases.min(), lengths) if np.ptp(phases) else ticks


def _score_candidates(clock: Calendar, ticks: Integers, step: Step | None) -> _Candidates:
    seen = set()
    for bits, calendar in sorted(_iterate_candidates(clock, ticks, step), key=lambda pair: pair[0]):
        if (key := (calendar.month_days, calendar.cycle, calendar.offsets.tobytes())) not in seen:
            seen.add(key)
            bits += _count_clock_bits(calendar, ticks, step)
            yield bits + _count_label_bits(calendar, ticks), calendar


def _count_label_bits(calendar: Calendar, ticks: Integers) -> float:
    steps, phases = calendar.locate_ticks(ticks)
    irregular_bits = np.count_nonzero(phases) * (math.log2(len(ticks)) + 16)
    return float(irregular_bits + _count_gap_bits(np.diff(steps[phases == 0])))


def _count_gap_bits(differences: Integers) -> float:
    """Return the bits for the number, the positions and the lengths of the differences above 1."""
    lengths = differences[differences > 1] - 1
    total, count = len(differences), len(lengths)
    log_choices = math.lgamma(total + 1) - math.lgamma(count + 1) - math.lgamma(total - count + 1)
    length_bits = 2 * float(np.log2(lengths).sum()) + count
    return 2 * math.log2(count + 1) + log_choices / math.log(2) + length_bits


def _count_clock_bits(calendar: Calendar, ticks: Integers, step: Step | None) -> float:
    """Return the bits for the choice between UTC and the local clock."""
    if calendar.time_zone is None:
        return 0
    day = calendar.ticks_per_day
    if step is not None:
        is_local_usual = step.unit != "nanosecond"
    else:
        is_local_usual = bool(
            calendar.month_days or len(calendar.offsets) > 1 or calendar.cycle % day == 0
        )
        if is_local_usual and not (ticks % day).any():  # midnight identifies the clock
            return -6 if calendar.is_local else -3
    return 0 if calendar.is_local == is_local_usual else 3


def _find_recent_calendar(calendar: Calendar, ticks: Integers) -> list[Calendar]:
    """Return the calendar of the most recent labels, if it is clearly another one."""
    clock = Calendar(calendar.dtype, calendar.time_zone, calendar.is_local, calendar.date_code)
    count = _MIN_RECENT_LENGTH
    while count < len(ticks) / 2:
        if (bits := _count_label_bits(calendar, ticks[-count:])) > 2 * _DECISIVE_BITS:
            candidates = _score_candidates(clock, ticks[-count:], None)
            other_bits, other = min(candidates, key=lambda pair: pair[0])
            if other_bits < bits / 2 - _DECISIVE_BITS:
                return [other]
        count *= 4
    return []


def _compute_low_median[T: np.generic](values: NDArray[T]) -> T:
    median: T = np.partition(values, index := (len(values) - 1) // 2)[index]
    return median


def _compute_mode(values: Integers) -> int:
    unique, counts = np.unique(values, return_counts=True)
    return int(unique[counts.argmax()])


def _create_regular_calendar(clock: Calendar, indices: Integers, size: int) -> Calendar:
    return replace(clock, cycle=size, offsets=np.array([_compute_mode(indices % size)]))


def _list_step_sizes(indices: Integers) -> set[int]:
    """Return the largest step that contains all `indices`, and their usual distance."""
    differences = np.diff(indices)
    return {int(np.gcd.reduce(differences)), int(_compute_low_median(differences))}


def _iterate_candidates(clock: Calendar, ticks: Integers, step: Step | None) -> _Candidates:
    if step is not None:
        size = int(_convert_to_ticks(clock, step))
        if step.unit == "month":
            yield from _iterate_monthly_candidates(clock, ticks, size)
        else:
            yield 0, _create_regular_calendar(clock, ticks, size)
        return
    day = clock.ticks_per_day if clock.kind != "durations" else 0
    sizes = _list_step_sizes(ticks)
    for size in sizes:
        is_usual = not day or size <= day or size in (7 * day, 14 * day)
        bits = 0 if is_usual else 3 if size % (7 * day) == 0 else 7
        yield bits, _create_regular_calendar(clock, ticks, size)
    if day and min(sizes) < 7 * day:
        yield from _iterate_weekly_candidates(clock, ticks, math.gcd(min(sizes), day))
    if day and (int(ticks[-1]) - int(ticks[0])) / (len(ticks) - 1) > 6 * day:
        yield from _iterate_monthly_candidates(clock, ticks, None)


def _iterate_slot_sets(
    indices: Integers, cycle: int, unit: int
) -> Iterator[tuple[float, Integers]]:
    """Yield the remainders modulo `cycle` if they recur: all of them, then the frequent ones."""
    slots, counts = np.unique(indices % cycle, return_counts=True)
    is_frequent = 4 * counts > counts.max()
    for is_kept in [counts > 0] if is_frequent.all() else [counts > 0, is_frequent]:
        if np.median(counts[is_kept]) >= 2:
            yield _count_slot_bits(slots[is_kept], cycle, unit), slots[is_kept]


def _count_slot_bits(slots: Integers, cycle: int, unit: int) -> float:
    """Return the bits for a set of remainders modulo `cycle`, which are multiples of `unit` apart."""
    resembles_gaps = 0.85 * cycle < len(slots) * unit < cycle
    return _count_gap_bits(np.diff(slots, append=slots[0] + cycle) // unit) + 6 * resembles_gaps


def _iterate_weekly_candidates(clock: Calendar, ticks: Integers, unit: int) -> _Candidates:
    """Yield the same times on each of a set of weekdays, and any set of times in one or two weeks."""
    day = clock.ticks_per_day
    counts = np.bincount(clocks.get_weekdays(ticks // day), minlength=7)
    weekday_sets = {*_WEEKDAY_BITS} if counts[6] == 0 else {tuple(range(7))}
    weekday_sets |= {tuple(np.flatnonzero(counts > n).tolist()) for n in (0, counts.max() / 4)}
    for time_bits, times in _iterate_slot_sets(ticks, day, unit):
        is_continuous = len(times) > 1 and len(times) * unit == day
        for weekdays in weekday_sets:
            if len(weekdays) < 7:
                bits = time_bits + _WEEKDAY_BITS.get(weekdays, 9) + 4 * is_continuous
                offsets = (np.sort((np.array(weekdays) - 3) % 7)[:, None] * day + times).ravel()
                yield bits, replace(clock, cycle=7 * day, offsets=offsets)
            elif len(times) > 1 and not is_continuous:
                yield time_bits, replace(clock, cycle=day, offsets=times)
    cycle = 7 * day if unit < day else 14 * day
    for bits, offsets in _iterate_slot_sets(ticks, cycle, unit):
        if unit < day:  # weekdays that have the same times share one description
            days = np.split(offsets % day, np.flatnonzero(np.diff(offsets // day)) + 1)
            distinct_days = {times.tobytes(): times for times in days}.values()
            bits = min(bits, sum(_count_slot_bits(times, day, unit) + 2 for times in distinct_days))
        yield bits + 12, replace(clock, cycle=cycle, offsets=offsets)


def _iterate_monthly_candidates(clock: Calendar, ticks: Integers, size: int | None) -> _Candidates:
    """Yield sets of days of the month, in every `size`-th month or in a set of months."""
    day = clock.ticks_per_day
    days, time_of_day = sort_unique(ticks // day), _compute_mode(ticks % day)
    for rules in iterate_rule_sets(days):
        monthly = replace(clock, month_days=rules, time_of_day=time_of_day)
        bits = sum(RULE_BITS[rule] for rule in rules) + 4 * (len(rules) - 1)
        indices = sort_unique(convert_days_to_indices(rules, days))
        if len(rules) > 1:
            if size is None:
                yield bits, monthly
        elif size is not None:
            yield bits, _create_regular_calendar(monthly, indices, size)
        elif len(indices) > 1:
            for months in _list_step_sizes(indices):
                yield (
                    bits + 2 * (12 % months > 0),
                    _create_regular_calendar(monthly, indices, months),
                )
            for slot_bits, offsets in _iterate_slot_sets(indices, 12, 1):
                yield bits + slot_bits + 9, replace(monthly, cycle=12, offsets=offsets)
