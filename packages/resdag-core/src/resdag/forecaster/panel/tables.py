"""Reads the training table of a panel, which may be a Dask DataFrame, into partitions."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from narwhals.dependencies import is_dask_dataframe

from resdag._data.clocks import Integers, Labels
from resdag._data.columns import sort_categories
from resdag._data.frequencies import Frequency, infer_calendar
from resdag._data.long_tables import KeyColumns, LongTable
from resdag._data.panel_drivers import ColumnSummary, DriverColumn
from resdag._data.panel_reader import LabelledPanel, PanelReader, find_ids
from resdag._data.panels import compute_offsets
from resdag.forecaster.panel.partitions import DaskPartitions, LocalPartitions, Partitions

_MAX_CALENDAR_ROW_COUNT = 2_000_000  # the labels that all partitions together send for inference


class _TableSummary(NamedTuple):
    ids: list[Any]
    labels: Labels
    lengths: Integers  # of the series that `labels` covers
    drivers: dict[Hashable, ColumnSummary]
    observed_count: int


def _summarize_table(table: LongTable, keys: KeyColumns, label_count: float) -> _TableSummary:
    rows = np.flatnonzero(~np.isnan(table.read_numbers(keys.target_col)))
    names = [key for key in table.columns if key != keys.target_col]
    drivers = {key: ColumnSummary.from_table(table, key, rows) for key in names}
    offsets = table.offsets[: np.searchsorted(table.offsets, label_count) + 1]
    labels = table.labels.select(slice(offsets[-1]))
    return _TableSummary(table.ids, labels, np.diff(offsets), drivers, len(rows))


def _open_partitions(data: Any, keys: KeyColumns) -> tuple[Partitions[LongTable], float]:
    """Return the tables, and the number of labels that each contributes to the calendar."""
    open_table = partial(LongTable.from_data, "table", keys=keys, required=[keys.target_col])
    if not is_dask_dataframe(data):
        return LocalPartitions([open_table(data)]), np.inf
    parts = data.persist().to_delayed()
    lengths = DaskPartitions[Any](parts).collect(len)
    parts = [part for part, length in zip(parts, lengths, strict=True) if length] or parts[:1]
    return DaskPartitions[Any](parts).transform(open_table), _MAX_CALENDAR_ROW_COUNT / len(parts)


def read_training_table(
    data: Any, keys: KeyColumns, past_cols: Sequence[Hashable], freq: Frequency | None
) -> tuple[PanelReader, Partitions[tuple[LabelledPanel, Integers]]]:
    """Return the reader, and each partition with the ranks of its ids among all ids."""
    if len(set(keys)) < len(keys):
        raise ValueError(f"id_col, time_col and target_col must differ, got {tuple(keys)}")
    tables, label_count = _open_partitions(data, keys)
    summaries = tables.collect(partial(_summarize_table, keys=keys, label_count=label_count))
    ids = [series_id for summary in summaries for series_id in summary.ids]
    if len(set(ids)) < len(ids):  # a series spans several partitions
        return read_training_table(data.shuffle(on=keys.id_col), keys, past_cols, freq)
    if not sum(summary.observed_count for summary in summaries):
        raise ValueError(f"table must have a value in the column {keys.target_col!r}, got only NaN")
    reader = _create_reader(summaries, keys, past_cols, freq)
    ranks = find_ids(sort_categories(np.zeros(0, np.int64), ids)[1], ids)
    ranks_by_part = np.split(
        ranks, np.cumsum([len(summary.ids) for summary in summaries[:-1]], dtype=int)
    )
    return reader, tables.transform(reader.read_panel).attach(ranks_by_part)


def _create_reader(
    summaries: Sequence[_TableSummary],
    keys: KeyColumns,
    past_cols: Sequence[Hashable],
    freq: Frequency | None,
) -> PanelReader:
    names = list(summaries[0].drivers)
    if unknown := [key for key in past_cols if key not in names]:
        raise ValueError(f"past_cols must be among the driver columns {names}, got {unknown[0]!r}")
    drivers = [
        DriverColumn.from_summaries(key, [x.drivers[key] for x in summaries], key in past_cols)
        for key in sorted(names, key=str)  # so that the order of the columns changes nothing
    ]
    values = np.concatenate([summary.labels.values for summary in summaries])
    starts = compute_offsets(np.concatenate([summary.lengths for summary in summaries]))[:-1]
    calendar = infer_calendar("table", Labels(values, summaries[0].labels.time_zone), freq, starts)
    return PanelReader(keys, calendar, drivers)
