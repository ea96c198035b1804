"""Conversion of driver columns to numbers, with one indicator column for each category."""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from resdag._data.arrays import Array, ColumnNames, check_no_infinity, convert_to_batch, read_array
from resdag._data.clocks import Integers
from resdag._data.columns import factorize, get_column_kind, read_numbers, sort_categories
from resdag._data.tables import Table
from resdag._memory import require_memory

type Category = str | float

_MAX_CATEGORY_COUNT = 1000
_NUMBER = re.compile(r"\s*[+-]?(\d[\d,.]*|\.\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)


class Categorical(NamedTuple):
    """A column as indices into its distinct values, with -1 for null."""

    codes: Integers
    values: list[Category]
    is_text: bool = False  # True if its dtype is not categorical

    def list_used_values(self) -> list[Category]:
        """Return the values that occur in `codes`."""
        counts = np.bincount(self.codes + 1, minlength=1)[1:]
        return [self.values[code] for code in np.flatnonzero(counts)]


class DriverColumns(NamedTuple):
    """Drivers before encoding. A numeric block is `(batch, time, width)`."""

    name: str
    names: ColumnNames | None
    blocks: list[Array | Categorical]

    @classmethod
    def from_table(cls, table: Table, encoding: "DriverEncoding | None" = None) -> Self:
        """Read each column as `encoding` requires, or by default as its dtype suggests."""
        name = table.name
        if table.names is None:
            return cls(name, None, _read_array_blocks(name, table.data))
        expected = encoding.categories if encoding else []
        blocks: list[Array | Categorical] = []
        for index, (key, column) in enumerate(zip(table.names, table.columns, strict=True)):
            kind = get_column_kind(column)
            is_categorical = kind in ("category", "text")
            if len(expected) == len(table.names):
                is_categorical = expected[index] is not None
            if is_categorical:
                codes, values = factorize(column)
                blocks.append(
                    Categorical(codes, list(map(_convert_category, values)), kind == "text")
                )
            else:
                blocks.append(read_numbers(name, column, key)[None, :, None])
        return cls(name, table.names, blocks)

    @property
    def shape(self) -> tuple[int, int]:
        """The batch size and the number of rows."""
        block = self.blocks[0]
        return (1, len(block.codes)) if isinstance(block, Categorical) else block.shape[:2]

    def select_rows(self, rows: Integers) -> Self:
        """Return these rows of each column."""
        return self._replace(
            blocks=[
                x._replace(codes=x.codes[rows]) if isinstance(x, Categorical) else x.take(rows, 1)
                for x in self.blocks
            ]
        )

    def describe_column(self, index: int) -> str:
        """Return the column at `index` as the subject of an error message."""
        key: Hashable = index if self.names is None else self.names[index]
        return self.name if key is None else f"{self.name} column {key!r}"


def _convert_category(value: object) -> Category:
    """Return a value that a file can store."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float) else str(value)


def _read_array_blocks(name: str, data: Any) -> list[Array | Categorical]:
    is_sequence = isinstance(data, list | tuple)
    array = np.asarray(data) if is_sequence else data
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind not in "OUT"
        or array.ndim not in (1, 2)
    ):
        return [convert_to_batch(name, read_array(name, array))]
    blocks: list[Array | Categorical] = []
    for column in convert_to_batch(name, np.array(data, object))[0].T:
        if any(isinstance(x, str) for x in column):
            codes: dict[Category, int] = {}
            rows = [
                -1 if x is None or x != x else codes.setdefault(_convert_category(x), len(codes))
                for x in column
            ]
            blocks.append(Categorical(*sort_categories(np.array(rows), list(codes)), True))
        else:
            blocks.append(read_array(name, column)[None, :, None])
    return blocks


class DriverEncoding(NamedTuple):
    """The driver columns of the training data. It holds only values that a file can store."""

    names: ColumnNames | None
    categories: list[list[Category] | None]  # for each column; None if it is numeric

    @classmethod
    def from_columns(cls, runs: Sequence[DriverColumns]) -> Self:
        """Take the names of the first run, and the categories that occur in any."""
        categories: list[list[Category] | None] = []
        for index, block in enumerate(runs[0].blocks):
            if not isinstance(block, Categorical):
                categories += [None] * block.shape[2]
                continue
            others = [run.blocks[index] for run in runs if index < len(run.blocks)]
            columns = [x for x in others if isinstance(x, Categorical)]
            used = {value for column in columns for value in column.list_used_values()}
            values = sort_categories(np.zeros(0, np.int64), list(used))[1]
            row_count = sum(len(column.codes) for column in columns)
            _check_categories(runs[0].describe_column(index), values, row_count, block.is_text)
            categories.append(values)
        return cls(runs[0].names, categories)

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return sum(1 if values is None else len(values) for values in self.categories)

    def encode_columns(self, columns: DriverColumns) -> Array:
        """Return `(batch, time, width)` values. Numeric arrays are taken as already encoded."""
        has_categories = any(isinstance(block, Categorical) for block in columns.blocks)
        if has_categories and len(columns.blocks) != len(self.categories):
            raise ValueError(
                f"{columns.name} must have {len(self.categories) or 'no'} column(s), as in "
                f"training, got {len(columns.blocks)}"
            )
        require_memory(f"Encoding {columns.name}", 16.0 * columns.shape[1] * self.width)
        blocks = [
            self._encode_categorical(columns.describe_column(index), block, self.categories[index])
            if isinstance(block, Categorical)
            else block
            for index, block in enumerate(columns.blocks)
        ]
        values = np.concatenate(blocks, 2)
        check_no_infinity(columns.name, values[0] if len(values) == 1 else values)
        return values

    @staticmethod
    def _encode_categorical(name: str, column: Categorical, known: list[Category] | None) -> Array:
        if known is None:
            raise TypeError(f"{name} must be numeric, as in training, got {column.values[0]!r}")
        positions = {value: index for index, value in enumerate(known)}
        if unseen := [value for value in column.list_used_values() if value not in positions]:
            raise ValueError(
                f"{name} has the category {unseen[0]!r}, which the training rows do not have; "
                f"expected one of {known[:20]}{' and others' * (len(known) > 20)}"
            )
        indices = np.array([positions.get(value, 0) for value in column.values] + [0])
        values = np.zeros((len(column.codes), len(known)))
        values[np.arange(len(values)), indices[column.codes]] = 1
        values[column.codes < 0] = np.nan
        return values[None]


def _check_categories(name: str, values: list[Category], row_count: int, is_text: bool) -> None:
    if not values:
        raise ValueError(f"{name} must have a value, but it is all null")
    if is_text and 2 * sum(bool(_NUMBER.fullmatch(str(x))) for x in values) > len(values):
        raise TypeError(
            f"{name} has numbers as text, such as {values[0]!r}; convert it to a numeric dtype, or "
            "to a categorical one"
        )
    if len(values) > (limit := min(_MAX_CATEGORY_COUNT, max(row_count // 2, 20))):
        raise ValueError(
            f"{name} must have at most {limit} categories in {row_count} rows, got {len(values)}, "
            f"such as {values[0]!r}; drop it, or convert it to numbers or dates"
        )
