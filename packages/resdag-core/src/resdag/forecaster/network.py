"""The forecaster's model for one set of settings, and the training statistics of its readout."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from resdag._data.arrays import Array, compute_scale
from resdag._data.origins import Indices
from resdag.core import ESNModel, reservoir_input
from resdag.core.symbolic import Symbol
from resdag.engine import States
from resdag.forecaster.baseline import Baseline
from resdag.forecaster.layers import (
    Compress,
    Confine,
    EnvelopeCell,
    WidenBounds,
    compress_values,
)
from resdag.forecaster.runs import Mask, Run, compute_training_masks, convert_to_inputs
from resdag.forecaster.summary import SeriesSummary, compute_compression_strength, detect_constants
from resdag.forecaster.task import FitTask, Settings
from resdag.layers import BaseReservoirLayer, Concatenate, RidgeReadoutLayer, Select, Standardize
from resdag.layers.readouts.base import get_block_row_count
from resdag.layers.readouts.statistics import Statistics
from resdag.training.streaming import iterate_chunks, slice_steps

type Checkpoint = tuple[int, int]  # (run index, step index)

# Scaling up the readout's direct inputs reduces their ridge penalty, so that a large alpha gives
# a linear model instead of a constant one.
_SKIP_CONNECTION_GAIN = 30.0
_MAX_SLOPE_FACTOR = 3.0  # the maximum slope of a forecast, relative to the training slope
PROGRESS_INTERVAL_STEPS = 20_000
_ORDER_ROW_COUNT = 32
_UNBOUNDED = 1e100


def compute_column_order(values: Array) -> Indices:
    """Return an order of the columns that depends neither on their units nor on their positions."""
    keys = []
    for rows in (values, values[:_ORDER_ROW_COUNT]):  # the first rows decide, so refits agree
        standardized = (rows - rows.mean(0)) / compute_scale(rows)
        keys.append(np.round(np.cos(np.arange(len(rows)) ** 1.5) @ standardized, 6))
    return np.lexsort(keys)


def _sort_columns(symbol: Symbol, values: Array) -> Symbol:
    """Put each block of `symbol`, as wide as `values`, in the order of `compute_column_order`."""
    if (width := values.shape[1]) == 1:
        return symbol
    block_starts = np.arange(0, symbol.shape[-1], width)[:, None]
    selected: Symbol = Select((block_starts + compute_column_order(values)).ravel().tolist())(
        symbol
    )
    return selected


def build_bounds(inputs: Sequence[Symbol], summary: SeriesSummary, drivers: Array) -> list[Symbol]:
    """Return the envelope's bounds, and then zero if the envelope may move below it."""
    envelope = EnvelopeCell(summary.low, summary.high, _MAX_SLOPE_FACTOR * summary.slope)
    bounds = BaseReservoirLayer(envelope)(inputs[0])
    if drivers.size:  # a driver beyond its range may move the series beyond its own in proportion
        driver_range = np.where(detect_constants(drivers), np.inf, np.ptp(drivers, axis=0))
        weight = np.kron([-2, 2], summary.high - summary.low) / driver_range[:, None]
        bounds = WidenBounds(drivers.min(0), drivers.max(0), weight)(bounds, inputs[1])
    if not ((summary.low >= 0) & ((summary.slope < 0) | bool(drivers.size))).any():
        return [bounds]
    limit = np.full_like(summary.low, np.finfo(float).max / 4)
    non_negative = EnvelopeCell(np.where(summary.low >= 0, 0, -limit), limit, 0 * limit)
    return [bounds, BaseReservoirLayer(non_negative)(inputs[0])]


class Network:
    """Builds `model`, which maps a sample and the next drivers to the next sample, in data units.

    The reservoir reads the standardized series or, with a baseline, the baseline's residuals. The
    readout predicts the difference from an offset: the baseline's prediction, the last sample or 0.
    Every statistic that the model holds comes from `runs`.
    """

    def __init__(
        self, task: FitTask, settings: Settings, runs: Sequence[Run], baseline: Baseline | None
    ) -> None:
        self.settings, self.baseline = settings, baseline
        self.washout = task.get_washout(baseline.season.period if baseline else 0)
        values = np.concatenate([run.imputed for run in runs])
        drivers = np.concatenate([run.drivers for run in runs])
        width, driver_width = values.shape[1], drivers.shape[1]
        inputs = [reservoir_input(size, torch.float64) for size in (width, driver_width) if size]
        strength = compute_compression_strength(runs, settings["compression"])
        self.compression_strength = strength = (
            baseline.compression_strength if baseline else strength
        )
        compression_layers = [Compress(strength)] if strength.any() else []
        compressed = compress_values(values, strength)
        standardize = Standardize(compressed.mean(0), std := compute_scale(compressed))
        self.encoder = nn.Sequential(*compression_layers, standardize)
        decoder = nn.Sequential(standardize.inverse())
        decoder.extend([Compress(strength, inverse=True)] if compression_layers else [])

        # Standardizing would inflate a rare indicator. A constant driver has no known effect.
        low, high = drivers.min(0), drivers.max(0)
        is_indicator = ((drivers == low) | (drivers == high)).all(0)
        driver_std = np.where(is_indicator, (high - low) / 2, compute_scale(drivers))
        driver_std[detect_constants(drivers)] = _UNBOUNDED
        scaled = [self.encoder(inputs[0])]
        scaled += [Standardize(drivers.mean(0), driver_std)(x) for x in inputs[1:]]
        if baseline:
            outputs = BaseReservoirLayer(baseline.create_cell(std, driver_std))(*scaled)
            scales = baseline.estimate_output_scales(max(runs, key=lambda run: len(run.values)))
            # The minimum scale avoids amplifying the rounding errors of an exact baseline.
            rescale = Standardize(0, np.maximum(scales / std, 1e-3))
            offset, scaled[0] = outputs[..., :width], rescale(outputs[..., width:])
        else:
            offset = scaled[0] * float(settings["increment"])
        if not task.cell_config.has_column_settings:
            scaled = list(map(_sort_columns, scaled, (values, drivers)))
        reservoir = task.cell_config.build_layer(scaled[0].shape[-1], driver_width, settings)
        features = Concatenate()(reservoir(*scaled), *(x * _SKIP_CONNECTION_GAIN for x in scaled))
        self.readout = RidgeReadoutLayer(
            features.shape[-1], width, name="output", dtype=torch.float64
        )
        trend = baseline.slope != 0 if baseline else task.trend
        self.summary = SeriesSummary.from_runs([run.imputed for run in runs], trend)
        output = decoder(offset + self.readout(features))
        all_bounds = build_bounds(inputs, self.summary, drivers)
        for bounds in all_bounds:
            output = Confine()(output, bounds)
        self._feature_graph = inputs, [features, offset, *all_bounds]
        self.model = ESNModel(inputs, output)

    @cached_property
    def _feature_model(self) -> ESNModel:
        return ESNModel(*self._feature_graph)

    @torch.no_grad()
    def accumulate_statistics(
        self,
        runs: Sequence[Run],
        masks: Sequence[Mask],
        statistics: Statistics,
        checkpoints: Sequence[Checkpoint] = (),
        flush_points: Sequence[Checkpoint] = (),
    ) -> Iterator[States]:
        """Add the steps that `masks` selects to `statistics`; yield the states at each checkpoint.

        At a checkpoint that is also in `flush_points`, `statistics` includes every earlier step.
        """
        block_size = get_block_row_count(self.readout.in_features)
        pending: list[tuple[Tensor, Tensor]] = []

        def flush_pending() -> None:
            if pending:
                groups = zip(*pending, strict=True)
                statistics.add(*(x[0] if len(x) == 1 else torch.cat(x) for x in groups))
                pending.clear()

        plan = None
        for run_index, (run, mask) in enumerate(zip(runs, masks, strict=True)):
            inputs = convert_to_inputs(self.model, run.imputed[None], run.drivers[None, 1:])
            plan = plan or self._feature_model.system.get_plan(inputs)
            targets = self.encoder(inputs[0][0, 1:])
            boundaries = {step for index, step in checkpoints if index == run_index}
            read_inputs = partial(slice_steps, inputs)
            chunks = iterate_chunks(plan, read_inputs, len(mask), block_size, boundaries=boundaries)
            for chunk in chunks:
                if (run_index, chunk.steps.start) in flush_points:
                    flush_pending()
                if chunk.steps.start in boundaries:
                    layers = cast(list[BaseReservoirLayer], plan.reservoirs)
                    yield chunk.initial_states or [x.create_initial_state(1) for x in layers]
                features, offset = chunk.outputs[:2]
                x, y = features[0], targets[chunk.steps] - offset[0]
                if not mask[chunk.steps].all():
                    is_selected = torch.from_numpy(mask[chunk.steps])
                    x, y = x[is_selected], y[is_selected]
                pending.append((x, y))
                if sum(len(rows) for rows, _ in pending) >= block_size:
                    flush_pending()
        flush_pending()

    def fit_readout(self, runs: Sequence[Run], report_progress: Callable[[], object]) -> None:
        """Fit the readout to every complete sample after the washout."""
        self.readout.alpha = self.settings["alpha"]
        statistics = self.readout.least_squares(self.readout.alpha)
        masks = compute_training_masks(runs, self.washout)
        checkpoints = [
            (run_index, step)
            for run_index, mask in enumerate(masks)
            for step in range(PROGRESS_INTERVAL_STEPS, len(mask), PROGRESS_INTERVAL_STEPS)
        ]
        for _ in self.accumulate_statistics(runs, masks, statistics, checkpoints):
            report_progress()
        self.readout.finish(statistics).statistics = None  # they would dominate the file size

    def zero_readout(self) -> None:
        """Make the model's output that of its baseline."""
        self.readout.alpha = self.settings["alpha"]
        for weight in self.readout.parameters():
            nn.init.zeros_(weight)
        self.readout.fitted.fill_(True)
