"""A calendar: the vectorized map between time labels and consecutive integer steps."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from resdag._data import clocks
from resdag._data.clocks import SECONDS_PER_DAY, DateCode, Integers, LabelArray, Labels
from resdag._data.month_days import (
    RULE_BITS,
    MonthDay,
    convert_days_to_indices,
    convert_indices_to_days,
)

FLOAT_TICKS_PER_STEP = 2**24
_INVALID_PHASE = -(2**62)
_TICKS_PER_SECOND = {"M8[us]": 10**6, "M8[ns]": 10**9, "m8[us]": 10**6, "m8[ns]": 10**9}


@dataclass(frozen=True, eq=False)
class Calendar:
    """A periodic set of times, numbered consecutively.

    A label is read on a clock, as an integer number of ticks. With `month_days`, the ticks are
    replaced by an index of the selected days. The calendar contains the integers whose remainder
    modulo `cycle` is in `offsets`: for business days, five offsets in a cycle of one week.

    The phase of a label is its distance in ticks from the last time of the calendar up to it. It
    is constant within a series, and 0 unless series differ, as weekly ones may in their weekday,
    or quarterly ones in their month.
    """

    dtype: str  # of the labels: "i8", "f8" or a key of `_TICKS_PER_SECOND`
    time_zone: str | None = None
    is_local: bool = False  # True if the clock is that of `time_zone`, not UTC
    date_code: DateCode | None = None  # for integer labels; a tick is then a day
    float_origin: float = 0.0
    float_step: float = 1.0
    month_days: tuple[MonthDay, ...] = ()
    time_of_day: int = 0  # of the `month_days`, in ticks
    cycle: int = 1
    offsets: Integers = field(default_factory=lambda: np.zeros(1, np.int64))
    holidays: Integers = field(default_factory=lambda: np.zeros(0, np.int64))  # sorted steps
    last_step: int | None = None  # the end of a calendar that was given as a list
    is_stated: bool = False  # True if it comes from `freq`
    alternatives: tuple["Calendar", ...] = ()  # others that describe the labels about as well

    @property
    def kind(self) -> str:
        """The `Labels.kind` of this calendar's labels."""
        return Labels(np.empty(0, self.dtype), self.time_zone).kind

    @property
    def ticks_per_day(self) -> int:
        """The length of a day, or 0 if the labels are plain numbers."""
        return 1 if self.date_code else SECONDS_PER_DAY * _TICKS_PER_SECOND.get(self.dtype, 0)

    @property
    def tolerance(self) -> int:
        """The largest difference between phases that count as equal."""
        return FLOAT_TICKS_PER_STEP // 20 if self.dtype == "f8" else 0

    @property
    def seasonal_periods(self) -> tuple[float, ...]:
        """The number of steps in an hour, a day, a week and a year, where that is at least 2."""
        day, slot_count = self.ticks_per_day, len(self.offsets)
        if self.month_days:
            periods = [12 * len(self.month_days) * slot_count / self.cycle]
        elif not day or (slot_count > 1 and self.cycle > 7 * day):
            periods = []
        else:
            week = 7 * day * slot_count / self.cycle
            if slot_count == 1:
                periods = [week / 168, week / 7]
            else:
                counts = np.unique(self.offsets // day, return_counts=True)[1]
                periods = [float(counts[0])] if np.ptp(counts) == 0 else []
            periods += [week, week * 365.25 / 7]
        return tuple(sorted({round(period, 6) for period in periods if period >= 2}))

    def locate_labels(self, labels: Labels) -> tuple[Integers, Integers]:
        """Return the step and the phase of each label. An impossible date has an invalid phase."""
        ticks, clock_changes, is_valid = self.read_clock(labels)
        steps, phases = self.locate_ticks(ticks)
        if self.is_local or self.tolerance:
            phases[np.abs(phases) <= clock_changes + self.tolerance] = 0
        phases[~is_valid] = _INVALID_PHASE
        return steps, phases

    def create_labels(self, steps: Integers, phases: Integers | int = 0) -> Labels:
        """Invert `locate_labels`, for `steps` of any shape and `phases` that broadcast to it."""
        if self.last_step is not None and steps.max() > self.last_step:
            end = self.create_labels(np.array([self.last_step])).format_label(0)
            raise ValueError(f"freq must list the dates of the forecast, but it ends at {end}")
        bound = (int(steps.max()) / len(self.offsets) + 1) * self.cycle
        if (
            bound * (31 * self.ticks_per_day / len(self.month_days) if self.month_days else 1)
            > 2**63
        ):
            raise ValueError(f"The time labels would exceed the range of {np.dtype(self.dtype)}")
        if self.month_days:
            ticks = self._compute_ticks(steps, phases // self._month_phase)
            ticks += phases % self._month_phase
        else:
            ticks = self._compute_ticks(steps) + phases
        values: LabelArray
        if self.date_code:
            values = clocks.encode_dates(ticks, self.date_code)
        elif self.dtype == "f8":
            values = self.float_origin + ticks / FLOAT_TICKS_PER_STEP * self.float_step
        else:
            if self.is_local and self.time_zone:
                second = _TICKS_PER_SECOND[self.dtype]
                ticks -= second * clocks.compute_local_offsets(ticks // second, self.time_zone)
            values = ticks.view(self.dtype)
        return Labels(values, self.time_zone)

    def compute_future_steps(self, last_steps: Integers, phases: Integers, count: int) -> Integers:
        """Return the `(series, count)` steps after `last_steps`, without the holidays.

        Raises `ValueError` if an alternative calendar continues a series with other labels.
        """
        ranks = last_steps - np.searchsorted(self.holidays, last_steps, "right")
        ranks = ranks[:, None] + np.arange(1, count + 1)
        holiday_ranks = self.holidays - np.arange(len(self.holidays))
        steps: Integers = ranks + np.searchsorted(holiday_ranks, ranks, "right")
        for other in self.alternatives:
            other_steps, other_phases = other.locate_labels(self.create_labels(last_steps, phases))
            other_steps = other.compute_future_steps(other_steps, other_phases, count)
            first = self.create_labels(steps.ravel(), phases.repeat(count))
            second = other.create_labels(other_steps.ravel(), other_phases.repeat(count))
            if len(rows := np.flatnonzero(first.values != second.values)):
                raise ValueError(
                    f"The calendar is ambiguous: step {rows[0] % count + 1} of the forecast could "
                    f"be {first.format_label(rows[0])} or {second.format_label(rows[0])}. State "
                    "the calendar with ESN(freq=...)"
                )
        return steps

    def read_clock(self, labels: Labels) -> tuple[Integers, Integers | int, NDArray[np.bool_]]:
        """Return the ticks, any advance of the clock in the hour before, and a validity mask."""
        if self.dtype == "f8":
            steps = (labels.values.astype(np.float64) - self.float_origin) / self.float_step
            is_valid = np.abs(steps) < 2**61 / FLOAT_TICKS_PER_STEP
            return np.rint(steps * is_valid * FLOAT_TICKS_PER_STEP).astype(np.int64), 0, is_valid
        values = labels.values.astype(self.dtype, copy=False)
        ticks, is_valid = values.view(np.int64), values == labels.values
        if self.date_code:
            days = clocks.decode_dates(ticks.clip(0, 10**8), self.date_code)
            return days, 0, is_valid & (clocks.encode_dates(days, self.date_code) == ticks)
        if not (self.is_local and self.time_zone):
            return ticks, 0, is_valid
        second = _TICKS_PER_SECOND[self.dtype]
        offsets = clocks.compute_utc_offsets(ticks // second, self.time_zone)
        advances = offsets - clocks.compute_utc_offsets(ticks // second - 3600, self.time_zone)
        return ticks + second * offsets, second * advances.clip(0), is_valid

    def locate_ticks(self, ticks: Integers) -> tuple[Integers, Integers]:
        """Return the step and the phase of each clock reading."""
        indices = ticks + self.tolerance
        if self.month_days:
            days = (ticks - self.time_of_day) // self.ticks_per_day
            indices = convert_days_to_indices(self.month_days, days)
        if len(self.offsets) == 1:
            steps = (indices - self.offsets[0]) // self.cycle
        else:
            cycles = indices // self.cycle
            slots = np.searchsorted(self.offsets, indices - cycles * self.cycle, "right") - 1
            steps = cycles * len(self.offsets) + slots
        if not self.month_days:
            return steps, ticks - self._compute_ticks(steps)
        month_shifts = indices - self._compute_indices(steps)
        remainders = ticks - self._compute_ticks(steps, month_shifts)
        return steps, month_shifts * self._month_phase + remainders

    @property
    def _month_phase(self) -> int:
        """The phase of a series that is one selected day later than the calendar."""
        return 64 * self.ticks_per_day

    def is_valid_phase(self, phases: Integers) -> NDArray[np.bool_]:
        """Return True for each phase that shifts every step to a time before the next step."""
        limit = np.diff(self.offsets, append=self.offsets[0] + self.cycle).min()
        if not self.month_days:
            return np.asarray((phases >= 0) & (phases < limit))
        month_shifts, remainders = np.divmod(phases, self._month_phase)
        # A fixed day may move to another day that every month has. Day 31 counts as day 0.
        day = self.month_days[0].day
        max_days = 29 - day % 31 if self.month_days == (MonthDay(day),) else 1
        is_valid = remainders < max(max_days, 1) * self.ticks_per_day
        return np.asarray(is_valid & (month_shifts >= 0) & (month_shifts < limit))

    def _compute_indices(self, steps: Integers) -> Integers:
        cycles = steps // len(self.offsets)
        indices: Integers = cycles * self.cycle + self.offsets[steps - cycles * len(self.offsets)]
        return indices

    def _compute_ticks(self, steps: Integers, month_shifts: Integers | int = 0) -> Integers:
        if not self.month_days:
            return self._compute_indices(steps)
        days = convert_indices_to_days(self.month_days, self._compute_indices(steps) + month_shifts)
        return days * self.ticks_per_day + self.time_of_day

    def encode_fields(self) -> dict[str, object]:
        """Return the fields as values that a model file can store."""
        return {item.name: getattr(self, item.name) for item in fields(self)} | {
            "month_days": [list(rule) for rule in self.month_days],
            "alternatives": [other.encode_fields() for other in self.alternatives],
        }

    @classmethod
    def from_encoded_fields(cls, encoded: dict[str, Any]) -> Self:
        """Invert `encode_fields`, and raise for fields that it cannot have returned."""
        calendar = replace(
            cls(**encoded),
            month_days=tuple(MonthDay(*rule) for rule in encoded["month_days"]),
            alternatives=tuple(map(cls.from_encoded_fields, encoded["alternatives"])),
        )
        offsets, holidays = calendar.offsets, calendar.holidays
        if not (
            len(encoded) == len(fields(cls))
            and calendar.dtype in ("i8", "f8", *_TICKS_PER_SECOND)
            and all(rule in RULE_BITS for rule in calendar.month_days)
            and type(calendar.cycle) is type(calendar.time_of_day) is int
            and all(x.dtype == np.int64 and x.ndim == 1 for x in (offsets, holidays))
            and (np.diff(np.r_[-1, offsets[0], offsets[1:], calendar.cycle]) > 0).all()
            and (np.diff(holidays) > 0).all()
            and np.isfinite(calendar.float_origin)
            and 0 < calendar.float_step < np.inf
        ):
            raise ValueError(f"its calendar is invalid: {calendar}")
        return calendar
