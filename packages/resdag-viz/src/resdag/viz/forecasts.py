"""Plots that compare a forecast with the truth: over time, in state space, and as a field."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.dates import ConciseDateFormatter
from numpy.typing import ArrayLike, NDArray

from resdag._checks import validate_positive
from resdag._data.columns import is_table
from resdag.viz import _plotting
from resdag.viz._plotting import FORECAST_COLOUR, MARKER_COLOUR, TRUTH_COLOUR, Array, Dates

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type _Times = NDArray[np.floating] | Dates


def _select_channels(
    width: int, channels: Sequence[int] | None, labels: Sequence[str] | None, default_count: int
) -> list[tuple[int, str]]:
    """Return the index and the label of each channel to draw."""
    channels = range(min(width, default_count)) if channels is None else channels
    if not len(channels) or not all(-width <= channel < width for channel in channels):
        raise ValueError(f"channels must be indices from 0 to {width - 1}, got {channels}")
    labels = [labels] if isinstance(labels, str) and len(channels) == 1 else labels
    if labels is None:
        labels = [f"channel {channel}" if width > 1 else "" for channel in channels]
    if len(labels) != len(channels):
        raise ValueError(f"Expected {len(channels)} labels, one per channel, got {len(labels)}")
    return list(zip(channels, labels, strict=True))


def _mark_valid_time(
    panels: Sequence["Axes"],
    valid_steps: float | None,
    step_size: float,
    unit: str,
    dates: Dates | None = None,
) -> None:
    if valid_steps is None:
        return
    time = validate_positive("valid_steps", valid_steps, allow_zero=True) * step_size
    label = f"valid for {round(time, 1 if time > 1 else 3):g} {unit}"
    x = time if dates is None else dates[min(max(round(valid_steps) - 1, 0), len(dates) - 1)]
    for panel in panels:
        panel.axvline(x, color=MARKER_COLOUR, linestyle="--", linewidth=1.2, label=label)


def add_legend_above(panel: "Axes") -> None:
    panel.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, borderaxespad=0)


def plot_forecast(
    pred: ArrayLike,
    truth: ArrayLike,
    *,
    dt: float | None = None,
    lambda_max: float | None = None,
    valid_steps: float | None = None,
    band: tuple[ArrayLike, ArrayLike] | None = None,
    history: ArrayLike | None = None,
    channels: Sequence[int] | None = None,
    labels: Sequence[str] | None = None,
    member: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot a forecast and the truth against the time since the last observed sample.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same width.
        dt: Sampling interval. Without it, the axis shows steps, or the dates of tables.
        lambda_max: Largest Lyapunov exponent. With `dt`, it puts the axis in Lyapunov times.
        valid_steps: Result of `valid_prediction_time` in steps, marked with a vertical line.
        band: Prediction interval `(lower, upper)`, each of the same shape as `pred`.
        history: Observed samples that precede `truth`.
        channels: Indices of the features to draw. Defaults to the first four.
        labels: One name per drawn channel.
        member: Index of the batch member to draw.
        ax: Axes to draw on. Defaults to a new figure.

    Returns:
        The axes. With several channels, the panels are its `child_axes`.

    Raises:
        ValueError: If the shapes, `channels` or `labels` are inconsistent, or `lambda_max` is given
            without `dt`.

    Example:
        >>> truth = np.sin(np.arange(100) / 5)
        >>> resdag.viz.plot_forecast(truth + 0.1, truth, dt=0.02, lambda_max=0.9).get_xlabel()
        'Lyapunov times'
    """
    dates = _plotting.read_dates(pred=pred, truth=truth, history=history) if dt is None else None
    like = truth if is_table(truth) else pred
    bounds = [
        _plotting.read_member("band", x, member, like) for x in (() if band is None else band)
    ]
    past = None if history is None else _plotting.read_member("history", history, member, like)
    pred, truth = _plotting.read_member_pair(pred, truth, member, has_common_start=dates is None)
    step_size, unit = _plotting.resolve_time_unit(dt, lambda_max)
    selected = _select_channels(truth.shape[1], channels, labels, 4)
    if band is not None and (shapes := [bound.shape for bound in bounds]) != [pred.shape] * 2:
        raise ValueError(f"band must be (lower, upper), each of shape {pred.shape}, got {shapes}")
    history = truth[:0] if past is None else past
    if history.shape[1] != truth.shape[1]:
        raise ValueError(f"history has {history.shape[1]} features, but truth has {truth.shape[1]}")
    observed = np.concatenate([history, truth])
    observed_times: _Times = step_size * np.arange(1 - len(history), len(truth) + 1)
    forecast_times: _Times = step_size * np.arange(1, len(pred) + 1)
    is_dated = dates is not None
    if dates:
        forecast_times, observed_times = dates[0], np.concatenate([*dates[2:], dates[1]])

    ax = _plotting.get_or_create_axes(ax, 9, 1.8 + 1.1 * len(selected))
    panels = _plotting.create_row_panels(ax, len(selected))
    for panel, (channel, label) in zip(panels, selected, strict=True):
        actual, forecast = observed[:, channel], pred[:, channel]
        interval = [bound[:, channel] for bound in bounds]
        panel.plot(observed_times, actual, color=TRUTH_COLOUR, linewidth=1.5, label="truth")
        panel.plot(forecast_times, forecast, color=FORECAST_COLOUR, linewidth=1.1, label="forecast")
        if interval:
            low, high = interval
            panel.fill_between(
                forecast_times,
                low,
                high,
                color=FORECAST_COLOUR,
                alpha=0.2,
                linewidth=0,
                label="band",
            )
        panel.set_ylim(_plotting.compute_axis_limits(actual, forecast, *interval))
        panel.set_ylabel(label, parse_math=False)
    _mark_valid_time(panels, valid_steps, step_size, unit, dates[0] if dates else None)
    add_legend_above(panels[0])
    start_time = min(forecast_times[0] if is_dated else 0, observed_times[0])
    end_time = max(forecast_times[-1], observed_times[-1])
    ax.set(xlabel="" if is_dated else unit, xlim=(start_time, end_time))
    if is_dated:
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    return ax


def plot_attractors(
    pred: ArrayLike,
    truth: ArrayLike,
    *,
    channels: Sequence[int] | None = None,
    labels: Sequence[str] | None = None,
    delay: int | None = None,
    member: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the true and the forecast orbit in a phase plane, in two panels with equal limits.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same width.
        channels: Indices of two features, by default the first and the last. A single channel is
            plotted against its value `delay` steps earlier.
        labels: One name per drawn channel.
        delay: Embedding delay of a single channel. Defaults to the lag at which the
            autocorrelation of `truth` first falls below 1/e.
        member: Index of the batch member to draw.
        ax: Axes to draw on. Defaults to a new figure.

    Returns:
        The axes, whose `child_axes` are the panels.

    Raises:
        ValueError: If the widths differ, or `channels`, `labels` or `delay` is invalid.

    Example:
        >>> truth = np.sin(np.arange(100) / 5)
        >>> ax = resdag.viz.plot_attractors(0.9 * truth, truth, delay=8)
        >>> [panel.get_title() for panel in ax.child_axes]
        ['truth', 'forecast']
    """
    pred, truth = _plotting.read_member_pair(pred, truth, member, has_common_start=False)
    channels = sorted({0, truth.shape[1] - 1}) if channels is None else channels
    columns, names = zip(*_select_channels(truth.shape[1], channels, labels, 2), strict=True)
    if len(columns) > 2 or (delay is not None and len(columns) == 2):
        raise ValueError(
            "Expected two channels, or one channel and a delay, "
            f"got channels={channels} and delay={delay}"
        )
    runs = [truth[:, columns], pred[:, columns]]
    lag = _find_decorrelation_lag(runs[0][:, 0])
    if len(columns) == 1:
        delay = lag if delay is None else delay
        if not 0 < delay < (length := min(map(len, runs))):
            raise ValueError(f"delay must be from 1 to {length - 1}, got {delay}")
        runs = [np.hstack([run[:-delay], run[delay:]]) for run in runs]
        names = (f"{names[0] or 'x'}(t − {delay})", f"{names[0] or 'x'}(t)")
    # Lines between the iterates of a map would obscure its attractor.
    style: dict[str, Any] = {"linewidth": 0.3} if lag > 1 else {"ls": "", "marker": ".", "ms": 1}

    ax = _plotting.get_or_create_axes(ax, 8, 4)
    panels = _plotting.create_column_panels(ax, 0.03)
    xlim, ylim = (_plotting.compute_axis_limits(runs[0][:, i], runs[1][:, i]) for i in (0, 1))
    titles, colours = ("truth", "forecast"), (TRUTH_COLOUR, FORECAST_COLOUR)
    for panel, run, title, colour in zip(panels, runs, titles, colours, strict=True):
        panel.plot(*run.T, color=colour, **style)
        panel.set(title=title, xlim=xlim, ylim=ylim)
        panel.set_xlabel(names[0], parse_math=False)
    panels[0].set_ylabel(names[1], parse_math=False)
    panels[1].tick_params(labelleft=False)
    return ax


def _find_decorrelation_lag(x: Array) -> int:
    power = np.abs(np.fft.rfft(np.nan_to_num(x - np.nanmean(x)), 2 * len(x))) ** 2
    autocorrelation = np.fft.irfft(power)[: len(x)]
    return max(1, int(np.argmax(autocorrelation < autocorrelation[0] / np.e)))


def plot_field(
    pred: ArrayLike,
    truth: ArrayLike,
    *,
    dt: float | None = None,
    lambda_max: float | None = None,
    valid_steps: float | None = None,
    member: int = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the truth, the forecast and their difference as images, with the features as space.

    The three colour scales have ranges of equal width.

    Args:
        pred: Forecast of shape `(time,)`, `(time, features)` or `(batch, time, features)`.
        truth: Observed values of the same width. If the lengths differ, the common prefix is drawn.
        dt: Sampling interval. Without it, the axis shows steps.
        lambda_max: Largest Lyapunov exponent. With `dt`, it puts the axis in Lyapunov times.
        valid_steps: Result of `valid_prediction_time` in steps, marked with a vertical line.
        member: Index of the batch member to draw.
        ax: Axes to draw on. Defaults to a new figure.

    Returns:
        The axes, whose `child_axes` are the panels.

    Raises:
        ValueError: If the widths differ, or `lambda_max` is given without `dt`.

    Example:
        >>> truth = np.sin(np.arange(50)[:, None] / 5 + np.arange(16))
        >>> ax = resdag.viz.plot_field(0.9 * truth, truth)
        >>> [panel.get_ylabel() for panel in ax.child_axes]
        ['truth', 'forecast', 'error']
    """
    pred, truth = _plotting.read_member_pair(pred, truth, member)
    step_size, unit = _plotting.resolve_time_unit(dt, lambda_max)
    pred, truth = pred[: len(truth)], truth[: len(pred)]
    mean = np.nanmean(truth)
    half_range = np.nanmax(np.abs(truth - mean)) or 1
    extent = (step_size / 2, step_size * (len(truth) + 0.5), -0.5, truth.shape[1] - 0.5)

    ax = _plotting.get_or_create_axes(ax, 9, 5)
    panels = _plotting.create_row_panels(ax, 3)
    fields = [("truth", truth, mean), ("forecast", pred, mean), ("error", pred - truth, 0)]
    for panel, (name, field, centre) in zip(panels, fields, strict=True):
        # Very large values would overflow the colour map's normalisation.
        field = field.clip(centre - 2 * half_range, centre + 2 * half_range)
        image = panel.imshow(field.T, "RdBu_r", aspect="auto", origin="lower", extent=extent)
        image.set_clim(centre - half_range, centre + half_range)
        panel.set(ylabel=name, facecolor="0.5")  # grey distinguishes NaN from zero error
        ax.figure.colorbar(image, cax=panel.inset_axes((1.015, 0, 0.015, 1)))
    if valid_steps is not None:
        _mark_valid_time(panels, valid_steps, step_size, unit)
        add_legend_above(panels[0])
    ax.set(xlabel=unit, xlim=extent[:2])
    return ax
