"""Utilities common to the plots: series input, the time axis, and panels within one `Axes`."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resdag._checks import validate_positive
from resdag._data.arrays import convert_to_batch
from resdag._data.clocks import Labels
from resdag._data.pairs import check_common_start, match_columns, read_ordered_rows
from resdag._data.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Array = NDArray[np.float64]
type Dates = NDArray[np.datetime64]

TRUTH_COLOUR, FORECAST_COLOUR, MARKER_COLOUR = "#30343b", "#e8590c", "#1971c2"


def read_member(name: str, values: ArrayLike, member: int, like: ArrayLike | None = None) -> Array:
    """Return one batch member as `(time, features)`, with NaN for each non-finite value.

    The rows of a table are ordered by time, and its columns as in `like`.
    """
    table = Table.from_data(name, values)
    table = table if like is None else match_columns(table, Table.from_data(name, like))
    array = read_ordered_rows(table).values
    run = convert_to_batch(name, array)[member if array.ndim == 3 else 0]
    return np.where(np.isfinite(run), run, np.nan)


def read_member_pair(
    pred: ArrayLike, truth: ArrayLike, member: int, *, has_common_start: bool = True
) -> tuple[Array, Array]:
    """Return one batch member of `pred` and of `truth`, whose widths must be equal."""
    if has_common_start:
        check_common_start(Table.from_data("pred", pred), Table.from_data("truth", truth))
    pred, truth = read_member("pred", pred, member, truth), read_member("truth", truth, member)
    if pred.shape[1] != truth.shape[1]:
        raise ValueError(f"pred has {pred.shape[1]} features, but truth has {truth.shape[1]}")
    return pred, truth


def read_dates(**all_series: ArrayLike | None) -> list[Dates] | None:
    """Return the sorted dates of each series on the first's clock, or None unless all have dates."""
    tables = [Table.from_data(name, x) for name, x in all_series.items() if x is not None]
    found = [table.read_labels() for table in tables]
    all_labels = [x for x in found if x is not None and x.values.dtype.kind == "M"]
    if len(all_labels) < len(tables):
        return None
    time_zone = all_labels[0].time_zone
    sorted_labels = [
        Labels(np.sort(x.values), x.time_zone and (time_zone or x.time_zone)) for x in all_labels
    ]
    return [labels.convert_to_local_time().astype("M8[us]") for labels in sorted_labels]


def compute_axis_limits(truth: Array, *others: Array) -> tuple[float, float]:
    """Return limits for all arrays, clipped so that a diverged one does not compress `truth`."""
    low, high = np.nanmin(truth), np.nanmax(truth)
    span = (high - low) or abs(high) or 1
    values = np.concatenate([x.ravel() for x in (truth, *others)]).clip(low - span, high + span)
    return np.nanmin(values) - 0.08 * span, np.nanmax(values) + 0.08 * span


def resolve_time_unit(dt: float | None, lambda_max: float | None) -> tuple[float, str]:
    """Return the duration of one step in axis units, and the name of the unit."""
    if lambda_max is not None:
        step_size = validate_positive("dt", dt) * validate_positive("lambda_max", lambda_max)
        return step_size, "Lyapunov times"
    return (1, "steps") if dt is None else (validate_positive("dt", dt), "time units")


def get_or_create_axes(ax: "Axes | None", width: float, height: float) -> "Axes":
    """Return `ax`, or if it is None the axes of a new figure of this size in inches."""
    if ax is not None:
        return ax
    # Importing pyplot selects a backend, which neither a diagram nor an existing `ax` needs.
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def create_row_panels(ax: "Axes", panel_count: int) -> list["Axes"]:
    """Split `ax` into panels from top to bottom, all linked to its x axis."""
    if panel_count == 1:
        return [ax]
    ax.set_yticks([])
    ax.spines[["left", "right", "top"]].set_visible(False)
    gap = 0.08
    row_height = 1 / (panel_count - gap)
    boxes = [
        (0, row * row_height, 1, (1 - gap) * row_height) for row in reversed(range(panel_count))
    ]
    panels = [ax.inset_axes(box, sharex=ax) for box in boxes]
    for panel in panels:
        panel.tick_params(bottom=False, labelbottom=False)
    return panels


def create_column_panels(ax: "Axes", gap: float) -> list["Axes"]:
    """Split `ax` into a left and a right panel, separated by the fraction `gap` of its width."""
    ax.set_axis_off()
    width = (1 - gap) / 2
    return [ax.inset_axes((left, 0, width, 1)) for left in (0, 1 - width)]
