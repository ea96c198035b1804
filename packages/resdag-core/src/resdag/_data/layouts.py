"""The format of a series and the end of its time axis, from which results are built and saved."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import narwhals as nw
import numpy as np
import torch

from resdag._data.arrays import Array, ColumnNames, SeriesResult
from resdag._data.calendars import Calendar
from resdag._data.clocks import Integers, Labels
from resdag._data.columns import Library
from resdag._data.frequencies import infer_calendar
from resdag._data.labels import LabelFormat, create_label_column
from resdag._data.tables import Table, TimeColumn

_OFFSET_SAMPLE_LENGTH = 12


class TimeAxis(NamedTuple):
    """The calendar of a series, and the step at which the series ends."""

    name: Hashable
    is_index: bool
    label_format: LabelFormat
    calendar: Calendar
    last_step: int
    phase: int

    def create_labels(self, steps: Integers) -> Labels:
        """Return the labels of these steps of the calendar."""
        return self.calendar.create_labels(steps, self.phase)

    def compute_future_steps(self, count: int) -> Integers:
        """Return the next `count` steps that are not holidays of the calendar."""
        last_steps, phases = np.array([[self.last_step], [self.phase]])
        steps: Integers = self.calendar.compute_future_steps(last_steps, phases, count)[0]
        return steps


class Layout(NamedTuple):
    """The format of a series, which its forecast reproduces."""

    library: Library | Literal["numpy", "torch"]
    ndim: int
    dtype: str
    device: str = "cpu"
    columns: ColumnNames | None = None
    time_axis: TimeAxis | None = None

    def reshape_values(self, values: Array) -> Array:
        """Drop the axes of `(batch, time, features)` values that the series does not have."""
        return values if self.ndim == 3 else values[0] if self.ndim == 2 else values[0, :, 0]

    def convert_values(self, values: Array, steps: Integers | None) -> SeriesResult:
        """Convert `(batch, time, features)` values, at `steps` of any time axis, to this format."""
        values = self.reshape_values(values)
        if self.library == "torch":
            return torch.tensor(values, dtype=getattr(torch, self.dtype), device=self.device)
        values = values.astype(self.dtype)
        if self.library == "numpy":
            return values
        assert self.columns is not None
        axis, time = self.time_axis, None
        if axis is not None:
            assert steps is not None
            time = create_label_column(axis.create_labels(steps), axis.label_format, self.library)
        if self.library == "pandas":
            assert axis is not None
            assert time is not None
            result = _create_pandas_result(values, self.columns, axis, time.to_native())
        elif self.ndim == 1:
            column = nw.new_series(str(self.columns[0] or ""), values, backend=self.library)
            result = column.to_native()
        else:
            columns: dict[Any, Any] = {} if axis is None else {axis.name: time}
            columns |= zip(self.columns, np.ascontiguousarray(values.T), strict=True)
            result = nw.from_dict(columns, backend=self.library).to_native()
        return result

    def encode_fields(self) -> list[object]:
        """Return the fields as values that a model file can store."""
        if (axis := self.time_axis) is None:
            return list(self)
        stored = {
            "label_format": list(axis.label_format),
            "calendar": axis.calendar.encode_fields(),
        }
        return [*self[:-1], axis._asdict() | stored]

    @classmethod
    def from_encoded_fields(cls, fields: Sequence[Any]) -> Self:
        """Invert `encode_fields`. Files of versions 1 and 2 have one more, unused field."""
        layout = cls(*fields[:5])
        if (axis := fields[5]) is None:
            return layout
        if len(fields) == 7:
            return layout._replace(time_axis=_migrate_time_axis(*axis))
        decoded = {
            "label_format": LabelFormat(*axis["label_format"]),
            "calendar": Calendar.from_encoded_fields(axis["calendar"]),
        }
        return layout._replace(time_axis=TimeAxis(**axis | decoded))


def _create_pandas_result(
    values: Array, names: ColumnNames, axis: TimeAxis, time: Any
) -> SeriesResult:
    import pandas as pd

    if not axis.is_index:
        frame = pd.DataFrame(values, columns=pd.Index(names))
        frame.insert(0, axis.name, time)
        return frame
    index = pd.Index(time).rename(axis.name)
    if axis.label_format.pandas_dtype == "object":
        index = pd.DatetimeIndex(index)
    if isinstance(index, pd.DatetimeIndex):
        index = _attach_offset(index, axis)
    if values.ndim == 1:
        return pd.Series(values, index, name=names[0])
    return pd.DataFrame(values, index, pd.Index(names))


def _attach_offset(index: Any, axis: TimeAxis) -> Any:
    """Set the `freq` of a `DatetimeIndex`, if pandas has one for its calendar."""
    import pandas as pd

    steps = axis.last_step - np.arange(_OFFSET_SAMPLE_LENGTH)[::-1]
    sample = create_label_column(axis.create_labels(steps), axis.label_format, "pandas")
    with suppress(ValueError):  # the index skips a holiday
        return pd.DatetimeIndex(index, freq=pd.DatetimeIndex(sample.to_native(), freq="infer").freq)
    return index


def _migrate_time_axis(label: str, dtype: str, name: Hashable, step: Any) -> TimeAxis:
    """Convert the last label and the step of a pandas index, as versions 1 and 2 store them."""
    import pandas as pd

    index = pd.Index([label], name=name).astype(dtype)
    if isinstance(index, pd.PeriodIndex):
        step = step * index.freq
    elif isinstance(step, dict):
        step = pd.DateOffset(**step)
    elif index.dtype.kind == "m":
        step = pd.Timedelta(step)
    time = Table.from_data("its index", pd.Series(0.0, index)).read_time_column()
    assert isinstance(time, TimeColumn)
    calendar = infer_calendar("its index", time.labels, step)
    calendar = replace(calendar, is_stated=False, alternatives=())
    steps, phases = calendar.locate_labels(time.labels)
    return TimeAxis(name, True, time.label_format, calendar, int(steps[0]), int(phases[0]))
