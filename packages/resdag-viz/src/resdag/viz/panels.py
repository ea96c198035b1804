"""A plot of the forecasts of selected series of a panel."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from resdag._checks import validate_integer
from resdag._data.clocks import LabelArray
from resdag._data.long_tables import DEFAULT_ID_COLUMN, DEFAULT_TARGET_COLUMN, KeyColumns, LongTable
from resdag.viz._plotting import FORECAST_COLOUR, TRUTH_COLOUR, Array, get_or_create_axes
from resdag.viz.forecasts import add_legend_above

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_SERIES_COUNT, _MAX_SERIES_COUNT = 4, 50


def _read_series(
    table: LongTable, target_col: Hashable, ids: Sequence[Any]
) -> list[tuple[LabelArray, Array]]:
    """Return the local times and the values of each of `ids`."""
    values, series = table.read_numbers(target_col), []
    for series_id in ids:
        if series_id not in table.ids:
            raise ValueError(f"{table.name} must have the series {series_id!r}")
        index = table.ids.index(series_id)
        rows = slice(*table.offsets[index : index + 2])
        times = table.labels.select(rows).convert_to_local_time()
        is_duration = times.dtype.kind == "m"  # plotted in seconds
        series.append(
            (times.astype("m8[us]").astype(float) / 1e6 if is_duration else times, values[rows])
        )
    return series


def plot_panel(
    pred: Any,
    truth: Any,
    *,
    ids: Sequence[Any] | None = None,
    band: tuple[Any, Any] | None = None,
    history_length: int | None = None,
    id_col: Hashable = DEFAULT_ID_COLUMN,
    time_col: Hashable = "ds",
    target_col: Hashable = DEFAULT_TARGET_COLUMN,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the forecasts and the observed values of selected series, one above the other.

    Args:
        pred: A long table of forecasts, as `ESN.forecast` returns for a panel.
        truth: A long table of observed values, before the forecast and optionally during it.
        ids: The series to draw, at most 50. Defaults to the first four of `pred`.
        band: Prediction interval `(lower, upper)`, as `ESN.forecast_interval` returns.
        history_length: Number of rows to draw before each forecast. Defaults to five horizons.
        id_col: Column that identifies the series.
        time_col: Column of time labels.
        target_col: Column of values.
        ax: Axes to draw on. Defaults to a new figure.

    Returns:
        The axes, whose `child_axes` hold one series each.

    Raises:
        ValueError: If a table lacks a column or one of `ids`, or `ids` is empty or too long.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"unique_id": ["a", "b"] * 9, "ds": np.arange(18) // 2, "y": 1.0})
        >>> ax = resdag.viz.plot_panel(table[table.ds > 6], table, ids=["b"])
        >>> ax.child_axes[0].get_title("left")
        'b'
    """
    keys = KeyColumns(id_col, time_col, target_col)
    named = [("pred", pred), ("truth", truth), *(("band", x) for x in band or ())]
    tables = [LongTable.from_data(name, data, keys, [target_col]) for name, data in named]
    if ids is None:
        ids = tables[0].ids[:_DEFAULT_SERIES_COUNT]
    ids = [ids] if isinstance(ids, str) else list(ids)
    if not 1 <= len(ids) <= _MAX_SERIES_COUNT:
        raise ValueError(f"ids must name 1 to {_MAX_SERIES_COUNT} series, got {len(ids)}")
    if history_length is not None:
        validate_integer("history_length", history_length, 0)
    series = [_read_series(table, target_col, ids) for table in tables]

    ax = get_or_create_axes(ax, 9, 0.6 + 1.8 * len(ids))
    ax.set_axis_off()
    for index, (series_id, forecast, (times, values), *bounds) in enumerate(
        zip(ids, *series, strict=True)
    ):
        subplot = ax.inset_axes((0, 1 - (index + 0.85) / len(ids), 1, 0.7 / len(ids)))
        length = 5 * len(forecast[0]) if history_length is None else history_length
        start = max(0, int((times < forecast[0][0]).sum()) - length)
        rows = slice(start, int((times <= forecast[0][-1]).sum()))
        subplot.plot(times[rows], values[rows], color=TRUTH_COLOUR, linewidth=1.5, label="truth")
        marker = "o" if len(forecast[0]) == 1 else None
        subplot.plot(
            *forecast, color=FORECAST_COLOUR, linewidth=1.1, marker=marker, label="forecast"
        )
        if bounds:
            (band_times, lower), (_, upper) = bounds
            options: dict[str, Any] = {"alpha": 0.2, "linewidth": 0, "label": "interval"}
            subplot.fill_between(band_times, lower, upper, color=FORECAST_COLOUR, **options)
        subplot.set_title(str(series_id), loc="left", fontsize="medium", parse_math=False)
        if times.dtype.kind == "M":
            subplot.xaxis.set_major_locator(locator := AutoDateLocator())
            subplot.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        if not index:
            add_legend_above(subplot)
    return ax
