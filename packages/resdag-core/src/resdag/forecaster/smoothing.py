"""`ESN.smooth_series`: the Kalman smoother of the fitted model."""

import numpy as np
import torch

from resdag._data.arrays import Array, SeriesResult, forward_fill, is_list_of_runs
from resdag._data.series import Series, check_measurements, check_width
from resdag._data.tables import Table
from resdag.assimilation.estimation import mark_washout, run_square_root_filter
from resdag.assimilation.propagation import TangentPropagator
from resdag.assimilation.state_space.cell import StateSpaceCell
from resdag.assimilation.state_space.estimation import estimate_states
from resdag.core import ESNModel
from resdag.engine import Schedule
from resdag.forecaster.layers import EnvelopeCell
from resdag.forecaster.predictor import Predictor
from resdag.forecaster.runs import convert_to_inputs
from resdag.forecaster.single import SeriesForecaster

_EXTRA_RANK = 10
_MAX_WASHOUT = 30
_MIN_RELATIVE_VARIANCE = 1e-12
_BAND_COUNT, _MIN_BAND_LENGTH = 4, 8


def smooth_series(forecaster: SeriesForecaster, data: object, drivers: object) -> SeriesResult:
    """Return the smoothed `data` in its own format, with a row for each step of its calendar."""
    if is_list_of_runs(data):
        raise ValueError("series must be one run or a 3-D batch, got a list of runs")
    reader, predictor = forecaster.reader, forecaster.predictor
    series = Series.from_table(Table.from_data("series", data, reader.time_col), reader.layout)
    check_measurements("series", series, allow_empty=True)
    check_width("series", series.values, reader.width)
    if (is_empty := np.isnan(series.values).all((1, 2))).any():
        raise ValueError(f"series must have a value, got only NaN in run {is_empty.argmax()}")
    table = reader.open_drivers("drivers", drivers, series.layout)
    aligned = reader.align_drivers("drivers", series, table)
    is_outlier = predictor.outlier_rule.find_outliers(series.values, aligned)
    # The model's step reads the drivers of the sample that it predicts.
    next_drivers = np.roll(forward_fill(aligned), -1, 1)
    values = _smooth_values(predictor, np.where(is_outlier, np.nan, series.values), next_drivers)
    return series.layout.convert_values(values, series.compute_steps())


@torch.no_grad()
def _smooth_values(predictor: Predictor, values: Array, drivers: Array) -> Array:
    model, width = predictor.model, predictor.width
    cells = {type(layer.cell): layer.cell for layer in reversed(model.reservoirs().values())}
    envelope = cells[EnvelopeCell]
    assert isinstance(envelope, EnvelopeCell)
    low, high = (bound.numpy(force=True) for bound in (envelope.low, envelope.high))
    if isinstance(cell := cells.get(StateSpaceCell), StateSpaceCell):
        smoothed = estimate_states(cell, values, drivers, None, None, True)[0]
    else:
        washout = min(predictor.settings["washout"], _MAX_WASHOUT, values.shape[1] // 10)
        data = mark_washout(values, drivers, max(1, washout, int(predictor.settings["season"])))
        is_absent = np.isnan(values).all((0, 1))
        data = data._replace(
            mean=np.where(is_absent, (low + high) / 2, data.mean),
            scale=np.where(is_absent & (high > low), (high - low) / 10, data.scale),
        )
        noise = _estimate_white_noise(model, np.where(is_absent, data.mean, values), drivers)
        noise = np.maximum(noise, _MIN_RELATIVE_VARIANCE * data.scale**2)
        has_samples = (~np.isnan(values).all(2) & ~data.is_washout).any()
        process = None if has_samples else data.scale**2
        propagator, rank = TangentPropagator(model), width + _EXTRA_RANK
        try:
            smoothed = run_square_root_filter(propagator, data, process, noise, rank, True)[0]
        except FloatingPointError as error:
            raise ValueError(
                f"series is too far from the training data to smooth: {error}"
            ) from None
    is_non_negative = (low >= 0) & ~(values < 0).any(1, keepdims=True)
    return np.where(is_non_negative, smoothed.clip(0), smoothed)


def _estimate_white_noise(model: ESNModel, values: Array, drivers: Array) -> Array:
    """Return the smaller of the floor of each channel's spectrum and its one-step error variance.

    The likelihood cannot give this: a model of noisy data has the noise in its one-step error.
    """
    inputs = convert_to_inputs(model, np.nan_to_num(forward_fill(values)), drivers)
    schedule = Schedule.from_counts(values.shape[1])
    predictions = model.system.with_evaluation_mode().run(inputs, schedule)[0][0].numpy(force=True)
    errors, variances = values[:, 1:] - predictions[:, :-1], []
    for channel, error in zip(np.moveaxis(values, 2, 0), np.moveaxis(errors, 2, 0), strict=True):
        samples, error = channel[~np.isnan(channel)], error[~np.isnan(error)]
        if len(error) < 2 * _BAND_COUNT * _MIN_BAND_LENGTH:
            variances.append(0.0)
            continue
        window = np.hanning(len(samples))
        power = np.abs(np.fft.rfft((samples - samples.mean()) * window)) ** 2 / (window @ window)
        floor = min(np.median(band) for band in np.array_split(power, _BAND_COUNT)) / np.log(2)
        variances.append(min(floor, (np.median(np.abs(error)) / 0.6745) ** 2))
    return np.array(variances)
