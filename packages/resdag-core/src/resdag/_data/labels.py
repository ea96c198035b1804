"""Conversion between columns of time labels and `Labels`, and joins on labels."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from resdag._data.clocks import Integers, LabelArray, Labels
from resdag._data.columns import (
    Column,
    Library,
    factorize,
    get_column_kind,
    is_table,
    list_columns,
    read_numbers,
)

_NAIVE_ISO_DATE = r"\d{4}-\d\d(?:-\d\d(?:[T ]\d\d[\d:.]*)?)?"
_ISO_DATE = re.compile(_NAIVE_ISO_DATE + r"((?<=:\d\d)(?:\.\d+)?(?:Z|[+-]\d\d(?::?\d\d)?))?")
_TIME_UNITS = ("s", "ms", "us", "ns")


class LabelFormat(NamedTuple):
    """The dtype in which a result has its labels."""

    dtype: str  # the name of a narwhals dtype
    time_unit: str = "us"
    pandas_dtype: str | None = None  # for Python dates, periods and Arrow-backed columns


def has_dates(column: Column) -> bool:
    """Return True for a column of dates, or one whose first value is a date in ISO 8601 text."""
    if (kind := get_column_kind(column)) not in ("text", "category"):
        return kind == "date"
    first = next(iter(column.head(100).drop_nulls().to_list()), None)
    return isinstance(first, date) or (isinstance(first, str) and bool(_ISO_DATE.fullmatch(first)))


def read_labels(name: str, column: Column) -> tuple[Labels, LabelFormat]:
    """Read dates, periods, ISO 8601 strings, durations or numbers, in any order."""
    kind, native = get_column_kind(column), column.to_native()
    if column.null_count():
        _raise_missing_label(name, kind == "number", column.is_null().arg_true()[0])
    pandas_dtype = None
    if column.implementation.is_pandas():
        if (text := str(native.dtype)).startswith("period["):
            column, pandas_dtype = nw.from_native(native.dt.to_timestamp(), series_only=True), text
        elif text.endswith("[pyarrow]") and kind in ("date", "duration"):
            pandas_dtype = text
        elif zone := getattr(native.dtype, "tz", None):
            column = nw.from_native(native.dt.tz_convert(_get_zone_name(zone)), series_only=True)
    dtype = column.dtype
    if isinstance(dtype, nw.Datetime | nw.Duration):
        time_zone = getattr(dtype, "time_zone", None)
        if time_zone:
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        values = column.to_numpy().astype(f"{'M' if kind == 'date' else 'm'}8[{dtype.time_unit}]")
        label_format = LabelFormat(type(dtype).__name__, dtype.time_unit, pandas_dtype)
        return Labels(values, time_zone), label_format
    if dtype == nw.Date:
        values = column.cast(nw.Datetime("ms")).to_numpy().astype("M8[D]")
        return Labels(values), LabelFormat("Date", pandas_dtype=pandas_dtype)
    if dtype.is_integer():
        return Labels(column.to_numpy().astype(np.int64)), LabelFormat(type(dtype).__name__)
    if dtype.is_float():
        if not (is_finite := np.isfinite(values := read_numbers(name, column))).all():
            _raise_missing_label(name, True, int(is_finite.argmin()))
        return Labels(values), LabelFormat("Float64")
    if kind == "other" and not column.implementation.is_pandas():
        raise TypeError(f"{name} must be indexed by dates or numbers, got dtype {dtype}")
    if kind == "text" and column.str.contains(f"^{_NAIVE_ISO_DATE}$").all():
        labels = _convert_naive_dates(name, column.to_list())
    elif kind == "other":  # its values may not be sortable
        labels = _convert_objects(name, list(native))
    else:
        codes, objects = factorize(column)
        labels = _convert_objects(name, objects).select(codes)
    if labels.values.dtype == "M8[D]":
        return labels, LabelFormat("Date", pandas_dtype="object" if kind == "date" else None)
    dtype_names = {"M": "Datetime", "m": "Duration", "i": "Int64", "f": "Float64"}
    return labels, LabelFormat(dtype_names[labels.values.dtype.kind])


def _raise_missing_label(name: str, is_numeric: bool, row: int) -> None:
    noun = "index labels" if is_numeric else "dates"
    raise ValueError(f"{name} has missing {noun}, first at row {row}")


def read_label_list(name: str, data: Any) -> Labels:
    """Read the labels of a column, a pandas index, an array or a sequence."""
    data = (
        data.to_series()
        if hasattr(data, "is_monotonic_increasing") and not is_table(data)
        else data
    )
    if not hasattr(data, "__len__") or not len(data):
        raise TypeError(f"{name} must be a time step or a sequence of dates, got {data!r}")
    if is_table(data):
        return read_labels(name, list_columns(data)[0][1])[0]
    return _convert_objects(name, list(data))


def _get_zone_name(zone: tzinfo) -> str:
    """Return the IANA name of a zone of zoneinfo, pytz or dateutil, or its fixed offset."""
    if (offset := zone.utcoffset(None)) is not None:
        return datetime(2000, 1, 1, tzinfo=zone).strftime("%:z") if offset else "UTC"
    return re.sub(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", r"\1", str(zone))


def _convert_objects(name: str, objects: Sequence[Any]) -> Labels:
    types = set(map(type, objects))
    if all(issubclass(cls, str) for cls in types):
        matches = list(map(_ISO_DATE.fullmatch, objects))
        if not all(matches):
            objects = [objects[matches.index(None)]]
        elif any(match and match[1] for match in matches):
            return _convert_objects(name, list(map(datetime.fromisoformat, objects)))
        else:
            return _convert_naive_dates(name, objects)
    elif all(issubclass(cls, date | np.datetime64) for cls in types):
        zones = {getattr(x, "tzinfo", None) for x in objects}
        if zones == {None}:
            return _convert_naive_dates(name, objects)
        if None in zones:
            raise ValueError(f"{name} must have a time zone for all of its dates or for none")
        names = {_get_zone_name(zone) for zone in zones if zone}
        values = np.array([x.astimezone(UTC).replace(tzinfo=None) for x in objects], "M8[us]")
        return Labels(values, names.pop() if len(names) == 1 else "UTC")
    elif all(issubclass(cls, timedelta | np.timedelta64) for cls in types):
        return Labels(np.array(objects, "m8[us]"))
    elif all(hasattr(cls, "start_time") for cls in types):  # pandas periods
        return _convert_objects(name, [period.start_time for period in objects])
    elif types <= {int, float, np.int64, np.float64}:
        return Labels(np.array(objects))
    raise TypeError(
        f"{name} must be indexed by dates or numbers, got labels such as {objects[0]!r}; write "
        "dates as in ISO 8601, use pd.to_datetime on them, or use reset_index(drop=True)"
    )


def _convert_naive_dates(name: str, objects: Sequence[object]) -> Labels:
    try:
        values = np.array(objects, "M8")
    except ValueError as error:
        raise ValueError(f"{name} has an invalid date: {error}") from None
    is_date = np.datetime_data(values.dtype)[0] in "YMWD"
    return Labels(values.astype("M8[D]" if is_date else "M8[us]"))


def create_label_column(labels: Labels, label_format: LabelFormat, library: Library) -> Column:
    """Invert `read_labels`."""
    dtype_name, time_unit, pandas_dtype = label_format
    values: LabelArray = labels.values
    if time_unit not in _TIME_UNITS:
        raise ValueError(f"time_unit must be one of {_TIME_UNITS}, got {time_unit!r}")
    if values.dtype.kind in "Mm":
        values = values.astype(f"{values.dtype.kind}8[{time_unit}]")
    elif values.dtype.kind == "i" and "Int" in dtype_name:
        narrowed = values.astype(dtype_name.lower().replace("128", "64"))
        values = narrowed if (narrowed == values).all() else values
    column = nw.new_series("", values, backend=library)
    if labels.time_zone:
        column = column.dt.replace_time_zone("UTC").dt.convert_time_zone(labels.time_zone)
    if library != "pandas":
        return column.cast(nw.Date) if dtype_name == "Date" else column
    if pandas_dtype is None:
        return column
    native = column.to_native()
    native = native.dt.date if pandas_dtype == "object" else native.astype(pandas_dtype)
    converted: Column = nw.from_native(native, series_only=True)
    return converted


def count_labels_before(name: str, labels: Labels, time: object) -> int:
    """Return the number of `labels` before `time`, which is local time unless it has a zone."""
    is_year = isinstance(time, str) and len(time) == 4
    bound = _convert_objects(name, [f"{time}-01" if is_year else time])
    can_compare(name, bound._replace(time_zone=bound.time_zone or labels.time_zone), labels)
    values = labels.values if bound.time_zone else labels.convert_to_local_time()
    return int(np.count_nonzero(values < bound.values[0]))


def is_default_index(labels: Labels) -> bool:
    """Return True for the labels 0, 1, 2, ..., which pandas gives to rows that have none."""
    values = labels.values
    return values.dtype.kind == "i" and np.array_equal(values, np.arange(len(values)))


def can_compare(name: str, labels: Labels | None, reference: Labels | None) -> bool:
    """Return True if both are labels of one kind, and False if either is absent or row numbers."""
    if labels is None or reference is None:
        return False
    if labels.kind != reference.kind and "numbers" not in (labels.kind, reference.kind):
        raise ValueError(f"{name} must be labelled with {reference.kind}, got {labels.kind}")
    return labels.kind == reference.kind


def find_rows(name: str, labels: Labels, queries: Labels) -> Integers:
    """Return the row of each query in `labels`, which may be unsorted, or -1 if it has none."""
    order = np.argsort(labels.values, kind="stable")
    values, query_values = labels.values[order], queries.values
    check_unique(name, Labels(values, labels.time_zone))
    if "f" in (values.dtype.kind, query_values.dtype.kind):  # equal up to rounding errors
        numbers, targets = values.astype(np.float64), query_values.astype(np.float64)
        tolerance = np.diff(numbers).min() / 20 if len(numbers) > 1 else 1e-9 * abs(numbers[0])
        positions = np.searchsorted(numbers, targets - tolerance).clip(max=len(values) - 1)
        is_found = np.abs(numbers[positions] - targets) <= tolerance
    else:
        positions = np.searchsorted(values, query_values).clip(max=len(values) - 1)
        is_found = values[positions] == query_values
    return np.where(is_found, order[positions], -1)


def join_rows(name: str, labels: Labels | None, reference: Labels | None) -> Integers | None:
    """Return the row of each reference label in `labels`, or None if rows match by position."""
    if labels is None or reference is None or not can_compare(name, labels, reference):
        return None
    if np.array_equal(labels.values, reference.values):
        return np.arange(len(labels.values))
    if is_matched_by_position(labels, reference):
        return None
    if (rows := find_rows(name, labels, reference)).min() < 0:
        raise create_missing_row_error(name, reference, rows.argmin())
    return rows


def is_matched_by_position(first: Labels, second: Labels) -> bool:
    """Return True if one has default row numbers, and the other has none of them."""
    has_default = is_default_index(first) or is_default_index(second)
    return has_default and not np.isin(first.values, second.values).any()


def create_missing_row_error(name: str, labels: Labels, row: int | np.integer) -> ValueError:
    """Return the error for a table `name` that lacks the label at `row`."""
    noun = "label" if labels.kind == "numbers" else "date"
    advice = "; rows match by position only if there are as many and no label is shared" * (
        labels.kind == "numbers"
    )
    return ValueError(f"{name} must have a row for the {noun} {labels.format_label(row)}{advice}")


def check_sorted(name: str, labels: Labels) -> None:
    """Raise `ValueError` unless `labels`, whose rows are matched by position, never decrease."""
    if len(rows := np.flatnonzero(labels.values[1:] < labels.values[:-1])):
        raise ValueError(
            f"{name} has unsorted time labels ({labels.format_label(rows[0] + 1)} follows "
            f"{labels.format_label(rows[0])}), and the other argument has none to join them on; "
            "sort both by time, or pass both with their labels"
        )


def check_unique(name: str, labels: Labels) -> None:
    """Raise `ValueError` if the sorted `labels` have a duplicate."""
    if len(rows := np.flatnonzero(labels.values[1:] == labels.values[:-1])):
        noun = "index labels" if labels.kind == "numbers" else "dates"
        raise ValueError(
            f"{name} has duplicate {noun}, such as {labels.format_label(rows[0])}; keep one row "
            "for each, or aggregate them"
        )
