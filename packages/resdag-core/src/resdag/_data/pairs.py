"""Alignment of a forecast with the observations that a score or a plot compares it to."""

from typing import NamedTuple

import numpy as np

from resdag._data.arrays import Array
from resdag._data.clocks import Labels
from resdag._data.labels import (
    can_compare,
    check_sorted,
    check_unique,
    find_rows,
    is_matched_by_position,
)
from resdag._data.tables import Table, compute_time_order


class OrderedRows(NamedTuple):
    """Values in the order of time, in the shape of the data, with any labels."""

    values: Array
    labels: Labels | None


def match_columns(table: Table, reference: Table) -> Table:
    """Order the columns as in `reference`. Without a name in common, they match by position."""
    if (
        table.names is None
        or reference.names is None
        or set(table.names).isdisjoint(reference.names)
    ):
        return table
    return table.select_columns(reference.names) if reference.ndim == 2 else table


def read_ordered_rows(table: Table) -> OrderedRows:
    """Sort the rows by time. Rows that have no labels, or only row numbers, keep their order."""
    values, time = table.read_values(), table.read_time_column()
    if time is None or time.may_be_row_numbers:
        return OrderedRows(values, None if time is None else time.labels)
    order = compute_time_order(table.name, time)
    return OrderedRows(values[order], time.labels.select(order))


def _read_common_labels(pred: Table, truth: Table) -> tuple[Labels, Labels] | None:
    """Return the labels of both, or None if their rows match by position."""
    first, second = pred.read_time_column(), truth.read_time_column()
    if first and second and can_compare("pred", first.labels, second.labels):
        # The row numbers of one table are unrelated to the time column of another.
        has_row_numbers = first.may_be_row_numbers or second.may_be_row_numbers
        is_unrelated = has_row_numbers and first.is_index != second.is_index
        if not is_unrelated and not is_matched_by_position(first.labels, second.labels):
            return first.labels, second.labels
    for table, time in ((pred, first), (truth, second)):
        if time and not time.may_be_row_numbers:
            check_sorted(table.name, time.labels)
    return None


def join_pair(pred: Table, truth: Table) -> tuple[Array, Array] | None:
    """Return the forecast for each label of `truth`, and `truth`; None if there is no join."""
    if (labels := _read_common_labels(pred, truth)) is None:
        return None
    if np.array_equal(labels[0].values, labels[1].values):
        return pred.read_values(), truth.read_values()
    if (rows := find_rows("pred", *labels)).min() < 0:
        noun = "labels" if labels[1].kind == "numbers" else "dates"
        raise ValueError(
            f"pred must cover the {noun} of truth, but lacks {labels[1].format_label(rows.argmin())}"
        )
    return pred.read_values()[rows], truth.read_values()


def check_common_start(pred: Table, truth: Table) -> None:
    """Raise `ValueError` unless the sorted labels, if any, are equal up to the end of the shorter."""
    labels = _read_common_labels(pred, truth)
    if labels is None or np.array_equal(labels[0].values, labels[1].values):
        return
    count = min(len(x.values) for x in labels)
    first, second = (x.select(np.argsort(x.values, kind="stable")[:count]) for x in labels)
    check_unique("truth", second)
    if len(rows := np.flatnonzero(find_rows("pred", first, second) != np.arange(count))):
        row = rows[0]
        location = "starts at" if row == 0 else f"has in row {row}"
        raise ValueError(
            f"pred and truth must have the same time labels from their start, but pred {location} "
            f"{first.format_label(row)} and truth {location} {second.format_label(row)}"
        )
