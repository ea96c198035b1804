"""The role of each driver column of a panel, and its conversion to numbers."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array
from resdag._data.clocks import Integers
from resdag._data.columns import is_categorical
from resdag._data.long_tables import LongTable
from resdag._memory import require_memory

type Role = Literal["future", "past", "static"]

_MAX_CATEGORY_COUNT = 100


class ColumnSummary(NamedTuple):
    """What one partition of a panel shows about a driver column."""

    is_constant: bool  # within each series
    series_counts: Counter[str | None] | None  # by category; None for a numeric column

    @classmethod
    def from_table(cls, table: LongTable, key: Hashable, observed_rows: Integers) -> Self:
        """Summarize the rows with a target, since a row that marks a gap may have no drivers."""
        series_indices = np.searchsorted(table.offsets, observed_rows, "right")
        is_new_series = np.diff(series_indices, prepend=-1) > 0
        if not is_categorical(table.columns[key]):
            values = np.nan_to_num(table.read_numbers(key)[observed_rows], nan=np.inf)
            return cls(bool(((values[1:] == values[:-1]) | is_new_series[1:]).all()), None)
        codes, categories = table.read_categories(key)
        codes = codes[observed_rows]
        is_changed = is_new_series | (np.diff(codes, prepend=-1) != 0)
        counts = np.bincount(codes[is_changed]).tolist()
        series_counts = Counter({categories[i]: count for i, count in enumerate(counts) if count})
        return cls(bool((is_changed == is_new_series).all()), series_counts)


class DriverColumn(NamedTuple):
    """A driver of the training data. It holds only values that a file can store."""

    name: Hashable
    role: Role
    categories: list[str | None] | None  # None if it is numeric; null is a category like any other

    @classmethod
    def from_summaries(
        cls, name: Hashable, summaries: Sequence[ColumnSummary], is_past: bool
    ) -> Self:
        """Merge the summaries of all partitions."""
        is_static = all(summary.is_constant for summary in summaries)
        role: Role = "past" if is_past else "static" if is_static else "future"
        if all(summary.series_counts is None for summary in summaries):
            return cls(name, role, None)
        counts: Counter[str | None] = Counter()
        for summary in summaries:
            counts.update(summary.series_counts)
        categories = sorted(counts, key=lambda x: (-counts[x], x is None, x))
        if role == "static":  # a category of one series, such as its name, teaches nothing
            return cls(name, role, [x for x in categories if counts[x] > 1][:_MAX_CATEGORY_COUNT])
        if len(categories) > _MAX_CATEGORY_COUNT:
            raise ValueError(
                f"The column {name!r} varies within a series, so it must have at most "
                f"{_MAX_CATEGORY_COUNT} categories, got {len(categories)}, such as "
                f"{categories[0]!r}; drop it, or convert it to numbers"
            )
        return cls(name, role, sorted(categories, key=lambda x: (x is None, x)))

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return 1 if self.categories is None else len(self.categories)

    def encode_rows(self, table: LongTable, rows: Integers) -> Array:
        """Return `(rows, width)` numbers for these sorted rows, with NaN for a missing value."""
        if self.categories is None:
            return table.read_numbers(self.name)[rows, None]
        codes, values = table.read_categories(self.name)
        known = {category: index for index, category in enumerate(self.categories)}
        codes = codes[rows]
        indices = np.array([known.get(value, -1) for value in values])[codes]
        is_missing = (indices < 0) & (codes == len(values) - 1)
        if self.role != "static" and (is_unseen := (indices < 0) & ~is_missing).any():
            row = is_unseen.argmax()
            raise ValueError(
                f"{table.name} column {self.name!r} has the category {values[codes[row]]!r} for "
                f"{table.describe_row(rows[row])}; expected one of {self.categories}, as in training"
            )
        return np.where(is_missing[:, None], np.nan, indices[:, None] == np.arange(self.width))


def encode_drivers(
    drivers: Sequence[DriverColumn], role: Role, table: LongTable, rows: Integers
) -> Array:
    """Return the `(rows, width)` numbers of the drivers with this role. An absent column is NaN."""
    drivers = [driver for driver in drivers if driver.role == role]
    width = sum(driver.width for driver in drivers)
    require_memory(f"Encoding the drivers of {table.name}", 16.0 * len(rows) * width)
    blocks = [
        driver.encode_rows(table, rows)
        if driver.name in table.columns
        else np.full((len(rows), driver.width), np.nan)
        for driver in drivers
    ]
    return np.concatenate([np.empty((len(rows), 0)), *blocks], 1)
