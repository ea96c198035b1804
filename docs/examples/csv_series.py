"""Read one time series from a CSV file, or raise `ValueError` with the cause."""

import io
import re
import warnings
from functools import reduce

import duckdb
import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from resdag._data.series import Series
from resdag._data.tables import Table

MISSING_VALUES = ["", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none"]
NUMBER_PATTERN = r"[+-]?(\d*|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+)([{decimal}]\d*)?([eE][+-]?\d+)?"
GROUP_MARKS = {".": ",", ",": "."}
SHORT_YEAR_FORMATS = ["%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%b-%y"]
CLOCK_PATTERN = r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?( ?[AP]M)?"


def read_series(
    path, column=None, time_columns=None, date_format=None, decimal=None, encoding=None
):
    """Return the values on a regular, ascending time grid, and a description of what was read.

    Absent time steps are NaN. An empty `time_columns` selects the order of the rows.
    """
    text = path.read_text(encoding or "utf-8-sig")
    table, header = split_header(read_cells(text))
    names = {index: " ".join(header[index]) or f"column {index + 1}" for index in table}
    selected = [] if column is None else [find_column(column, header, names)]
    if time_columns is None:
        time_indices = detect_time_columns(table.drop(columns=selected), names, bool(selected))
    else:
        time_indices = [find_column(name, header, names) for name in time_columns]
    named = [i for i in table if header.empty or any(header[i])]
    numeric = selected or [i for i in named if i not in time_indices and is_numeric(table[i])]
    if len(numeric) != 1:
        received = [names[index] for index in numeric] or f"none among {list(names.values())}"
        raise ValueError(
            f"expected one column of numbers, got {received}; select one with --column"
        )
    (index,) = numeric
    for other in table.columns[table.columns > index].difference(named):
        if is_numeric(table[other]):
            raise ValueError(
                f"{names[other]} has numbers but no name; put numbers that contain commas in quotes"
            )
    values = parse_numbers(table[index], names[index], decimal, has_semicolons=";" in text)
    if not time_indices:
        if len(
            empty_rows := pd.RangeIndex(table.index[0], table.index[-1]).difference(table.index)
        ):
            raise ValueError(
                f"row {empty_rows[0] + 1} is empty and there is no time column; write NaN for a "
                "missing value, or delete the row"
            )
        return values.to_numpy(), f"Time: row order. Values: {names[index]!r}, {len(values)} rows."

    time_name = " + ".join(repr(names[i]) for i in time_indices)
    cells = reduce(lambda left, right: left + " " + right, (table[i] for i in time_indices))
    series = values.set_axis(parse_times(cells, time_name, date_format)).sort_index()
    try:
        result = Series.from_table(Table.from_data(time_name, series)).values.ravel()
    except ValueError as error:
        raise ValueError(f"{error}; or select other columns with --time") from None
    return result, (
        f"Time: {time_name}, {series.index[0]} to {series.index[-1]}. Values: {names[index]!r}, "
        f"{len(result)} steps, {np.isnan(result).sum()} missing."
    )


def read_cells(text):
    """Split the text into stripped cells, without empty rows and columns."""
    if "\0" in text:
        raise ValueError("expected text, got NUL bytes; for UTF-16, pass --encoding")
    try:
        table = duckdb.read_csv(
            io.StringIO(text), header=False, all_varchar=True, null_padding=True, comment=""
        ).df()
    except duckdb.Error as error:
        raise ValueError(f"not a readable CSV table: {str(error).splitlines()[0]}") from None
    table = table.set_axis(range(table.shape[1]), axis=1).astype("str").fillna("")
    table = table.apply(lambda cells: cells.str.strip())
    is_filled = table != ""
    return table.loc[is_filled.any(axis=1), is_filled.any(axis=0)]


def split_header(table):
    """Return the data rows, and the rows above them that name the columns."""
    is_data = pd.DataFrame({index: match_typical_cells(table[index]) for index in table}).any(
        axis=1
    )
    if not is_data.any():
        raise ValueError("expected rows of numbers, got none")
    start = int(is_data.argmax())
    header, filled_counts = table.iloc[:start], (table.iloc[:start] != "").sum(axis=1)
    return table.iloc[start:], header[filled_counts == filled_counts.max()]


def match_typical_cells(cells):
    """Mark the cells that look like the numbers or dates in most of this column."""
    if is_numeric(cells):
        return match_numbers(cells)
    if not contains_digits(cells):
        return pd.Series(False, cells.index)
    shapes = cells.str.replace(r"[^\W\d]+", "a", regex=True).str.replace(r"\d+", "0", regex=True)
    return shapes == shapes[shapes.str.contains("0")].mode().iloc[0]


def drop_missing(cells):
    return cells[~cells.str.lower().isin(MISSING_VALUES)]


def contains_digits(cells):
    return drop_missing(cells).str.contains(r"\d").mean() > 0.5


def convert_numbers(cells, decimal):
    """Convert the cells that are numbers with this decimal mark; the others become NaN."""
    group = GROUP_MARKS[decimal]
    cells = cells.str.normalize("NFKC").str.replace("−", "-")
    cells = cells.where(cells.str.fullmatch(NUMBER_PATTERN.format(group=group, decimal=decimal)))
    plain = cells.str.replace(f"[{group}' ]", "", regex=True).str.replace(decimal, ".")
    return pd.to_numeric(plain, errors="coerce").astype(float)


def match_numbers(cells):
    return convert_numbers(cells, ".").notna() | convert_numbers(cells, ",").notna()


def is_numeric(cells):
    return match_numbers(drop_missing(cells)).mean() > 0.5


def find_column(name, header, names):
    matches = [
        index
        for index in names
        if name.strip().casefold() in {cell.casefold() for cell in (*header[index], names[index])}
    ]
    if len(matches) != 1:
        raise ValueError(
            f"expected one column named {name!r}, got {len(matches)} among {list(names.values())}"
        )
    return matches[0]


def detect_time_columns(table, names, has_value_column):
    """Return a date column and its time-of-day column, or else a monotonic numeric column."""
    numeric = [index for index in table if is_numeric(table[index])]
    textual = [index for index in table if index not in numeric and contains_digits(table[index])]
    textual = [index for index in textual if table[index].nunique() > 1]
    clocks = [index for index in textual if table[index].str.fullmatch(CLOCK_PATTERN).all()]
    candidates = [index for index in textual if index not in clocks]
    if len(candidates) > 1:
        candidates = [i for i in candidates if guess_formats(table[i])] or candidates
    if len(candidates) == 1 == len(clocks):
        return candidates + clocks
    candidates += clocks
    if not candidates and len(numeric) + has_value_column > 1:
        candidates = [index for index in numeric if is_monotonic(table[index])]
    if len(candidates) > 1:
        received = [names[index] for index in candidates]
        raise ValueError(f"expected one time column, got {received}; select one with --time")
    return candidates


def is_monotonic(cells):
    values = convert_numbers(cells, ".").fillna(convert_numbers(cells, ","))
    differences = values.dropna().diff()
    return (differences > 0).any() != (differences < 0).any()


def select_reading(cells, name, readings, expected, option):
    """Return the one result of those `readings` that convert every cell."""
    complete = {key: values for key, values in readings.items() if values.notna().all()}
    if not complete:
        is_invalid = min((values.isna() for values in readings.values()), key=pd.Series.sum)
        row = int(is_invalid.argmax())
        raise ValueError(
            f"{name} must hold {expected}, got {cells.iloc[row]!r} in row {cells.index[row] + 1}; "
            f"correct it, or pass {option}"
        )
    (first_key, first), *others = complete.items()
    for key, values in others:
        if (differs := values != first).any():
            raise ValueError(
                f"{name} is ambiguous: {cells[differs].iloc[0]!r} can be read with "
                f"{option} {first_key!r} or {key!r}"
            )
    return first


def parse_numbers(cells, name, decimal=None, has_semicolons=False):
    present = drop_missing(cells)
    if present.empty:
        raise ValueError(f"{name!r} must hold numbers, got only missing values")
    # 1.234 is a fraction, unless semicolons or a neighbour such as 987 suggest digit grouping.
    if not decimal and not has_semicolons and present.str.fullmatch(r"[^,]*\.[^,]*").all():
        decimal = "."
    readings = {mark: convert_numbers(present, mark) for mark in decimal or GROUP_MARKS}
    values = select_reading(present, repr(name), readings, "finite numbers", "--decimal")
    return values.reindex(cells.index)


def guess_formats(cells):
    samples = cells.iloc[np.linspace(0, len(cells) - 1, 9).astype(int)]
    with warnings.catch_warnings(action="ignore"):  # about a guess that contradicts `dayfirst`
        formats = {
            guess_datetime_format(x, dayfirst) for x in samples for dayfirst in (False, True)
        }
    return sorted(f for f in formats if f and not re.match(r"%Y.?%d", f))


def parse_times(cells, name, date_format=None):
    if not date_format and is_numeric(cells):
        if cells.str.fullmatch(r"(1[6-9]|2[01])\d\d(0[1-9]|1[0-2])(\d\d)?").all():
            date_format = "%Y%m%d" if len(cells.iloc[0]) == 8 else "%Y%m"
        else:
            return pd.Index(parse_numbers(cells, name.strip("'")))
    formats = [date_format] if date_format else ["ISO8601", *guess_formats(cells)]
    formats += [] if date_format else SHORT_YEAR_FORMATS
    readings = {f: pd.to_datetime(cells, format=f, errors="coerce", utc=True) for f in formats}
    times = select_reading(cells, name, readings, "dates of one format", "--date-format")
    has_short_year = any("%y" in f and readings[f].notna().all() for f in formats)
    if has_short_year and not (times.is_monotonic_increasing or times.is_monotonic_decreasing):
        raise ValueError(
            f"{name} has two-digit years whose century is ambiguous; write four digits"
        )
    return pd.DatetimeIndex(times).tz_localize(None)
