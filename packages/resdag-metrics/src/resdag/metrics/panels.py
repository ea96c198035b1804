"""Backtests of a panel, with scores for each series and for all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import numpy as np

from resdag._checks import validate_integer
from resdag._data.arrays import Array
from resdag._data.clocks import Integers
from resdag._data.labels import count_labels_before
from resdag._data.panel_reader import LabelledPanel
from resdag._data.panels import Panel
from resdag._memory import require_memory
from resdag.forecaster import ESN
from resdag.forecaster.panel.forecaster import UNSEEN_STEP, PanelForecaster
from resdag.forecaster.panel.sampling import extract_leads
from resdag.metrics._panel_scores import (
    compute_pinball_losses,
    compute_point_scores,
    compute_scales,
    compute_series_means,
)

type Time = int | float | str | date | np.datetime64

_MAX_NAIVE_CYCLE_COUNT = 8


@dataclass(frozen=True, eq=False)
class PanelBacktest:
    """The result of `backtest_panel`. `str()` formats the overall scores as a table.

    Attributes:
        scores: The means over the series of `mae`, `mase`, `rmsse`, `smape`, `pinball` and
            `coverage`. The pinball loss is divided by the same scale as MASE.
        baseline_scores: The first four for the seasonal naive forecast.
        series_scores: A table of the id and these scores, with one row for each scored series.
        forecasts: A table of the id, the time, `origin` (the time of the forecast's first step),
            `truth`, `forecast`, `lower`, `upper` and `naive`.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"unique_id": [1, 2] * 30, "ds": np.arange(60) // 2})
        >>> table["y"] = np.random.default_rng(0).normal(10, 1, 60)
        >>> esn = resdag.ESN(20, seed=0).fit(table[table.ds < 25])
        >>> resdag.metrics.backtest_panel(esn, table, horizon=5).series_scores.shape
        (2, 7)
    """

    scores: dict[str, float]
    baseline_scores: dict[str, float]
    series_scores: Any = field(repr=False)
    forecasts: Any = field(repr=False)

    def __str__(self) -> str:
        lines = [f"{'':12}{'forecast':>12}{'naive':>12}"]
        for name, score in self.scores.items():
            baseline = f"{self.baseline_scores[name]:12.4g}" if name in self.baseline_scores else ""
            lines.append(f"{name:12}{score:12.4g}{baseline}")
        return "\n".join(lines)


def _find_first_origins(
    state: PanelForecaster, data: LabelledPanel, start: Time | None
) -> Integers:
    """Return the row of each series' first origin, which may be outside the series."""
    panel, training_stops = data.panel, state.find_training_stops(data.ids)
    shifts = panel.offsets[:-1] - data.first_steps  # from steps to rows
    if start is None:
        if (is_unseen := training_stops == UNSEEN_STEP).any():
            raise ValueError(
                f"start is required, since the series {data.ids[is_unseen.argmax()]!r} was not in "
                "the training data"
            )
        return training_stops + shifts
    steps = np.arange(len(panel.values)) - panel.repeat_by_series(shifts)
    labels = state.calendar.create_labels(steps, panel.repeat_by_series(data.phases))
    is_before = np.zeros(len(steps), bool)
    is_before[labels.values.argsort()[: count_labels_before("start", labels, start)]] = True
    counts = np.add.reduceat(is_before, panel.offsets[:-1], dtype=np.int64)
    is_leaked = (data.first_steps + counts < training_stops) & (counts < panel.lengths)
    if (is_leaked := is_leaked & (counts > 0)).any():
        index = is_leaked.argmax()
        end = state.calendar.create_labels(training_stops[[index]] - 1, data.phases[[index]])
        raise ValueError(
            f"start must be after the training data, which ends at {end.format_label(0)} for series "
            f"{data.ids[index]!r}, got {start!r}"
        )
    return np.asarray(panel.offsets[:-1] + counts)


def _repeat_last_season(history: Panel, season: int, horizon: int) -> Array:
    """Return the seasonal naive forecasts. A gap takes an earlier cycle, or else the last value."""
    starts, stops = history.offsets[:-1, None], history.offsets[1:, None]
    forecasts = np.full((len(history), horizon), np.nan)
    for cycle in range(1, _MAX_NAIVE_CYCLE_COUNT + 1):
        rows = stops + np.arange(horizon) % season - cycle * season
        is_filled = np.isnan(forecasts) & (rows >= starts)
        forecasts[is_filled] = history.values[rows[is_filled]]
    last_values = history.values[history.find_observed_stops() - 1, None]
    return np.where(np.isnan(forecasts), last_values, forecasts)


def _forecast_origins(
    state: PanelForecaster,
    panel: Panel,
    origin_rows: Integers,
    horizon: int,
    season: int,
    probabilities: Sequence[float],
) -> Array:
    """Return `(fields, series, origins, horizon)`: the truth, the naive forecast, and the model's."""
    results = np.full((3 + len(probabilities), *origin_rows.shape, horizon), np.nan)
    drivers = np.nan_to_num(panel.fill_gaps(panel.future_drivers))
    for position, rows in enumerate(origin_rows.T):
        # A series with few steps to score has fewer distinct origins.
        indices = np.flatnonzero((rows != origin_rows[:, position - 1]) | (position == 0))
        if not len(indices):
            continue
        rows, stops = rows[indices], panel.offsets[indices + 1]
        history = panel.select_rows(indices, panel.offsets[indices], rows)
        future = drivers[np.minimum(rows[:, None] + np.arange(horizon), stops[:, None] - 1)]
        results[0, indices, position] = extract_leads(panel.values, rows, stops, horizon)
        results[1, indices, position] = _repeat_last_season(history, season, horizon)
        results[2:, indices, position] = state.predictor.forecast(history, future, probabilities)
    return results


def backtest_panel(
    forecaster: ESN,
    table: Any,
    *,
    horizon: int,
    start: Time | None = None,
    origins: int = 10,
    season: int = 1,
    level: float = 0.9,
    quantiles: Sequence[float] = (0.1, 0.5, 0.9),
) -> PanelBacktest:
    """Forecast each series from evenly spaced origins, without refitting, and score the result.

    The scales of MASE, RMSSE and the pinball loss come from the rows before the first origin. They
    are NaN for a series of zeros, which the overall means then omit. Missing values are not scored,
    and neither is a series that has no value before `start`, or none from `start` on.

    Args:
        forecaster: An `ESN` that was fitted to a panel.
        table: A panel with the columns of the training table, including the training rows.
        horizon: Number of steps in each forecast.
        start: The time of the first origin. None means the end of each series' training data.
        origins: Largest number of forecasts for each series.
        season: The period of the seasonal naive forecast, which is the baseline and the scale.
        level: Probability of the interval whose coverage is measured.
        quantiles: Probabilities over which the pinball loss is averaged.

    Returns:
        The scores and the forecasts, in tables of the same library as `table`.

    Raises:
        TypeError: If `forecaster` was not fitted to a panel.
        ValueError: If `start` is within the training data of a series, there is no value to score,
            or a probability is not between 0 and 1.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"unique_id": [1, 2] * 30, "ds": np.arange(60) // 2})
        >>> table["y"] = table.unique_id * table.ds
        >>> esn = resdag.ESN(20, seed=0).fit(table[table.ds < 25])
        >>> result = resdag.metrics.backtest_panel(esn, table, horizon=5)
        >>> round(result.scores["mase"], 2), round(result.baseline_scores["mase"], 2)
        (0.0, 3.0)
    """
    state = forecaster._fitted_state if isinstance(forecaster, ESN) else None
    if not isinstance(state, PanelForecaster):
        raise TypeError(f"forecaster must be an ESN that was fitted to a panel, got {forecaster!r}")
    horizon, season = validate_integer("horizon", horizon), validate_integer("season", season)
    origin_count = validate_integer("origins", origins)
    if not len(quantiles) or not all(0 < p < 1 for p in (level, *quantiles)):
        raise ValueError(
            f"level and quantiles must be between 0 and 1, got {level!r} and {quantiles!r}"
        )
    data = state.reader.read_history("table", table)
    first_rows, panel = _find_first_origins(state, data, start), data.panel
    is_observed = np.r_[0, np.cumsum(~np.isnan(panel.values))]
    split_counts = is_observed[first_rows.clip(panel.offsets[:-1], panel.offsets[1:])]
    counts = is_observed[panel.offsets]
    indices = np.flatnonzero((counts[:-1] < split_counts) & (split_counts < counts[1:]))
    if not len(indices):
        raise ValueError(
            "table must have a series with values both before and after its first origin, "
            f"{'the end of its training data' if start is None else repr(start)}"
        )
    first_indices = (first_rows - panel.offsets[:-1])[indices]
    panel = panel.select_series(indices)
    spans = np.maximum(panel.lengths - horizon - first_indices, 0)
    origin_count = min(origin_count, int(spans.max()) + 1)
    probabilities = [0.5 - level / 2, 0.5 + level / 2, *quantiles]
    byte_count = 32.0 * len(panel) * origin_count * horizon * (3 + len(probabilities))
    require_memory(f"A backtest of {origin_count} origins of {len(panel):,} series", byte_count)
    positions = np.outer(spans, np.linspace(0, 1, origin_count)).round().astype(np.int64)
    origin_indices = first_indices[:, None] + positions
    origin_rows = panel.offsets[:-1, None] + origin_indices
    results = _forecast_origins(state, panel, origin_rows, horizon, season, probabilities)
    truth, naive, pred = results[:3]
    lower, upper = results[2:5].min(0), results[2:5].max(0)

    training = panel.select_rows(np.arange(len(panel)), panel.offsets[:-1], origin_rows[:, 0])
    scales = compute_scales(training, season)
    scores = compute_point_scores(pred, truth, scales)
    scores["pinball"] = compute_pinball_losses(results[5:], np.array(quantiles), truth) / scales[0]
    is_covered = np.where(np.isnan(truth), np.nan, (lower <= truth) & (truth <= upper))
    scores["coverage"] = compute_series_means(is_covered)

    keys, create_table = state.reader.keys, data.table_format.create_table
    series, origin_positions, leads = np.nonzero(is_scored := ~np.isnan(truth))
    steps = data.first_steps[indices[series]] + origin_indices[series, origin_positions]
    phases = data.phases[indices[series]]
    values = {"truth": truth, "forecast": pred, "lower": lower, "upper": upper, "naive": naive}
    columns = [
        (keys.time_col, state.calendar.create_labels(steps + leads, phases)),
        ("origin", state.calendar.create_labels(steps, phases)),
    ]
    return PanelBacktest(
        _average_scores(scores),
        _average_scores(compute_point_scores(naive, truth, scales)),
        create_table(keys.id_col, data.ids, indices, list(scores.items())),
        create_table(
            keys.id_col,
            data.ids,
            indices[series],
            [*columns, *((name, x[is_scored]) for name, x in values.items())],
        ),
    )


def _average_scores(scores: dict[str, Array]) -> dict[str, float]:
    return {name: float(compute_series_means(x[None])[0]) for name, x in scores.items()}
