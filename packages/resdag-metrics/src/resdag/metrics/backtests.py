"""Batched forecasts from many origins, scored together with a seasonal naive baseline."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from numbers import Integral
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from resdag._checks import check_finite, validate_integer
from resdag._data.arrays import Array, forward_fill
from resdag._data.labels import count_labels_before
from resdag._data.origins import Origins
from resdag._data.reader import Reader
from resdag._memory import require_memory
from resdag.core import ESNModel
from resdag.forecaster import ESN
from resdag.metrics import scores
from resdag.metrics._scales import compute_channel_scale
from resdag.metrics._series import read_series
from resdag.metrics.horizon import valid_prediction_time

type Drivers = ArrayLike | tuple[ArrayLike, ...] | None
type RowOrDate = int | str | date | np.datetime64

_MAX_DEFAULT_WARMUP = 2000


class Forecaster(Protocol):
    """An object whose `forecast` accepts the arguments of `ESN.forecast` that the data require."""

    @property
    def forecast(self) -> Callable[..., ArrayLike]: ...


@dataclass(frozen=True, eq=False)
class Backtest:
    """The result of `backtest`. `str()` formats both sets of scores as a table.

    Attributes:
        scores: The forecaster's `mae`, `rmse`, `nrmse`, `mase`, `smape`, `r2` and mean
            `valid_steps`.
        baseline_scores: The same scores for the seasonal naive baseline.
        origins: For each forecast, the index of its first sample in the series.
        valid_steps: The valid prediction time from each origin, in steps. It ends at an observed
            step, and is NaN if no step was observed.
        forecasts: The forecasts, of shape `(origins, horizon, features)`.
        baseline: The seasonal naive forecasts, of the same shape.
        truth: The observed values, of the same shape.

    Example:
        >>> series = np.sin(np.arange(300) / 5)
        >>> esn = resdag.ESN(20, seed=0).fit(series[:200])
        >>> result = resdag.metrics.backtest(esn, series, start=200, horizon=20, origins=3)
        >>> result.origins, result.forecasts.shape
        ([200, 240, 280], torch.Size([3, 20, 1]))
    """

    scores: dict[str, float]
    baseline_scores: dict[str, float]
    origins: list[int]
    valid_steps: NDArray[np.float64] = field(repr=False)
    forecasts: Tensor = field(repr=False)
    baseline: Tensor = field(repr=False)
    truth: Tensor = field(repr=False)

    def __str__(self) -> str:
        rows = (
            f"{name:12}{score:12.4g}{self.baseline_scores[name]:12.4g}"
            for name, score in self.scores.items()
        )
        return "\n".join([f"{'':12}{'forecast':>12}{'naive':>12}", *rows])


def forecast_with_model(
    model: ESNModel, histories: list[Tensor], future_drivers: list[Tensor], horizon: int
) -> Tensor:
    """Forecast from a batch of `[series, *drivers]` windows, then restore the reservoir states."""
    reference = model.create_zero_inputs()[0]
    states = {layer: layer.state for layer in model.reservoirs().values()}
    try:
        histories = [x.to(reference) for x in histories]
        future_drivers = [x.to(reference) for x in future_drivers]
        outputs = model.forecast(histories, future_drivers, horizon=horizon)
    finally:
        for layer, state in states.items():
            layer.store_state(state)
    return outputs if isinstance(outputs, Tensor) else outputs[0]


def forecast_with_estimator(
    estimator: Forecaster, histories: list[Tensor], future_drivers: list[Tensor], horizon: int
) -> ArrayLike:
    """Forecast from a batch of `[series, *drivers]` windows, through the interface of `ESN`."""
    arguments = {"history": histories[0]}
    if future_drivers:
        arguments["history_drivers"] = torch.cat(histories[1:], 2)
        arguments["drivers"] = torch.cat(future_drivers, 2)
    return estimator.forecast(horizon, **arguments)


def _read_inputs(
    forecaster: ESNModel | Forecaster, series: ArrayLike, drivers: Drivers, start: RowOrDate
) -> tuple[list[Tensor], int]:
    """Return `[series, *drivers]` with one row per time step, and the step index of `start`."""
    driver_list = drivers if isinstance(drivers, tuple) else () if drivers is None else (drivers,)
    if isinstance(forecaster, ESN):  # it receives unlabelled tensors, so match its columns here
        if not isinstance(reader := forecaster._fitted_state.reader, Reader):
            raise TypeError("forecaster was fitted to a panel; use resdag.metrics.backtest_panel")
        run = reader.read_history("series", series)
    else:
        reader, [(run, _), *other_runs] = Reader.from_training_data(series, None)
        if other_runs:
            raise ValueError(f"series must be one run, got a list of {len(other_runs) + 1}")
    if isinstance(forecaster, ESN) and len(driver_list) == 1:
        table = reader.open_drivers("drivers", driver_list[0], run.layout)
        aligned_drivers = [reader.align_drivers("drivers", run, table)]
    else:
        aligned_drivers = [reader.align_numeric_drivers("drivers", run, x) for x in driver_list]
    if len(run.values) != 1:
        raise ValueError(f"series must be one run, got shape {run.values.shape}")
    if run.labels is not None and run.labels.kind != "numbers" and not isinstance(start, Integral):
        start = count_labels_before("start", run.labels, start)
    start_index = validate_integer("start", start)
    if start_index <= len(run.row_indices):
        start_index = int(np.sort(run.row_indices)[start_index - 1]) + 1
    imputes_gaps = isinstance(forecaster, ESN)
    if imputes_gaps:
        aligned_drivers = [forward_fill(x) for x in aligned_drivers]
    inputs = [torch.from_numpy(x) for x in (run.values, *aligned_drivers)]
    if not imputes_gaps:
        for index, x in enumerate(inputs):
            check_finite("drivers" if index else "series", x)
    return inputs, start_index


def _check_rows_are_unseen(esn: ESN, values: Array, start: int) -> None:
    """Raise if `esn` was fitted to rows of `values` at or after `start`."""
    digests = esn._training_digests
    for rows in () if digests is None else digests.find_training_rows(values):
        if rows.stop > start:
            raise ValueError(
                f"start must follow the training data, but the forecaster was fitted to steps "
                f"{rows.start} to {rows.stop - 1} of series, and start is step {start}. Pass a "
                "later start, or fit to the rows before start only"
            )


def _impute_from_earlier_seasons(values: Array, season: int) -> Array:
    """Fill each gap from the latest season that has its phase, or else from the previous sample."""
    time = np.arange(len(values))[:, None]
    sources = np.pad(
        np.where(np.isnan(values), -1, time), ((0, -len(values) % season), (0, 0)), "edge"
    )
    sources = np.maximum.accumulate(sources.reshape(-1, season, values.shape[1]))
    sources = sources.reshape(-1, values.shape[1])[: len(values)]
    return np.where(sources < 0, forward_fill(values), np.take_along_axis(values, sources, 0))


def _count_valid_steps(
    pred: Tensor, truth: Tensor, is_scored: Tensor, threshold: float, scale: Tensor
) -> NDArray[np.float64]:
    """Return each origin's valid time. A gap counts only if the next observed step is valid."""
    masked_pair = (x.where(is_scored[..., None], 0) for x in (pred, truth))
    upper_bounds = valid_prediction_time(
        *masked_pair, threshold=threshold, scale=scale, per_member=True
    )
    steps, is_observed = np.arange(1.0, truth.shape[1] + 1), is_scored.numpy()
    counts = (steps * (is_observed & (steps <= upper_bounds[:, None]))).max(1)
    return np.where(is_observed.any(1), counts, np.nan)


def backtest(
    forecaster: ESNModel | Forecaster,
    series: ArrayLike,
    *,
    start: RowOrDate,
    horizon: int,
    origins: int = 10,
    drivers: Drivers = None,
    warmup: int | None = None,
    season: int = 1,
    threshold: float = 0.3,
) -> Backtest:
    """Forecast from evenly spaced origins of one series, without refitting, and score the result.

    The scales of NRMSE, MASE and valid time come from the samples before `start`. Steps whose truth
    is missing are not scored. The forecaster's stored states are not modified.

    Args:
        forecaster: An `ESNModel`, or an object with the `forecast` method of `ESN`. Its training
            data must end before `start`, which is checked for an `ESN`.
        series: One run, including the training samples. Only an `ESN` accepts gaps, and imputes
            them.
        start: The first origin, as a row index or a date.
        horizon: Number of steps in each forecast.
        origins: Number of forecasts.
        drivers: One array, or a tuple of arrays, aligned with `series`.
        warmup: Number of samples that the forecaster receives before each origin. Defaults to
            `start`, up to 2,000.
        season: The baseline repeats the last `season` samples before each origin, and takes a
            missing one from an earlier season.
        threshold: Error threshold of `valid_prediction_time`.

    Returns:
        The scores and the forecasts of both `forecaster` and the baseline.

    Raises:
        ValueError: If `series` is too short, has several runs or has an unsupported gap, if
            `warmup > start` or `season >= start`, or if an `ESN` was fitted to rows from `start` on.
        MemoryError: If the batch of windows exceeds the available memory.

    Example:
        >>> series = np.sin(np.arange(300) / 5)
        >>> esn = resdag.ESN(20, seed=0).fit(series[:200])
        >>> result = resdag.metrics.backtest(esn, series, start=200, horizon=20)
        >>> result.scores["mae"] < result.baseline_scores["mae"]
        True
    """
    inputs, start = _read_inputs(forecaster, series, drivers, start)
    length = inputs[0].shape[1]
    start = validate_integer("start", start, validate_integer("season", season) + 1)
    horizon = validate_integer("horizon", horizon)
    origin_count = validate_integer("origins", origins)
    if length < (min_length := start + horizon + origin_count - 1):
        raise ValueError(
            f"With origins={origin_count}, start={start} and horizon={horizon}, series must have "
            f"at least {min_length} steps, got {length}"
        )
    warmup = min(start, _MAX_DEFAULT_WARMUP) if warmup is None else warmup
    if validate_integer("warmup", warmup) > start:
        raise ValueError(f"warmup must be at most start={start}, got {warmup}")
    if isinstance(forecaster, ESN):
        _check_rows_are_unseen(forecaster, inputs[0][0].numpy(), start)
    width = sum(x.shape[2] for x in inputs)
    byte_count = 8 * origin_count * width * (2 * warmup + 8 * horizon)
    require_memory(f"A backtest of {origin_count} origins", byte_count)

    positions = torch.linspace(start, length - horizon, origin_count, dtype=torch.float64)
    origin_indices = positions.round().long()
    selected = Origins.from_runs([origin_indices.numpy()])
    input_runs = [list(x.numpy()) for x in inputs]
    histories = [torch.from_numpy(selected.extract_windows(x, -warmup, 0)) for x in input_runs]
    truth, *future_drivers = (
        torch.from_numpy(selected.extract_windows(x, 0, horizon)) for x in input_runs
    )
    is_scored = ~truth.isnan().any(2)
    if not is_scored.any():
        raise ValueError(f"series must have a complete row in a forecast window from start={start}")
    training_series = inputs[0][:, :start]
    imputed = _impute_from_earlier_seasons(input_runs[0][0], season)
    baseline = torch.from_numpy(selected.repeat_last_season([imputed], season, horizon))
    outputs = (
        forecast_with_model(forecaster, histories, future_drivers, horizon)
        if isinstance(forecaster, ESNModel)
        else forecast_with_estimator(forecaster, histories, future_drivers, horizon)
    )
    forecasts = read_series("The forecast", outputs).to(truth)
    scale = compute_channel_scale(training_series, truth)

    def compute_scores(pred: Tensor) -> tuple[dict[str, float], NDArray[np.float64]]:
        valid_steps = _count_valid_steps(pred, truth, is_scored, threshold, scale)
        pred, observed = pred[is_scored], truth[is_scored]
        return {
            "mae": scores.mae(pred, observed),
            "rmse": scores.rmse(pred, observed),
            "nrmse": scores.nrmse(pred, observed, scale=scale),
            "mase": scores.mase(pred, observed, training_series, season=season),
            "smape": scores.smape(pred, observed),
            "r2": scores.r2(pred, observed),
            "valid_steps": float(np.nanmean(valid_steps)),
        }, valid_steps

    forecast_scores, valid_steps = compute_scores(forecasts)
    baseline_scores, _ = compute_scores(baseline)
    return Backtest(
        scores=forecast_scores,
        baseline_scores=baseline_scores,
        origins=origin_indices.tolist(),
        valid_steps=valid_steps,
        forecasts=forecasts,
        baseline=baseline,
        truth=truth,
    )
