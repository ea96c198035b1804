"""Training runs, and functions that run a model on NumPy data with missing values."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag._data.arrays import Array, forward_fill
from resdag.core import ESNModel
from resdag.core.gaps import run_with_gaps
from resdag.engine import Schedule, States

type Mask = NDArray[np.bool_]

MIN_TRAINING_STEPS = 10


class Run(NamedTuple):
    """One series. Step `t` reads `imputed[t]` and `drivers[t + 1]`, and predicts `values[t + 1]`."""

    values: Array  # NaN where missing
    imputed: Array
    drivers: Array  # (time, 0) if there are none
    is_complete: Mask  # True for rows with no missing value or driver

    @classmethod
    def from_arrays(cls, values: Array, drivers: Array) -> Self:
        """Impute by linear interpolation, which a fitted model's predictions replace later."""
        is_complete = np.isnan(values).sum(1) + np.isnan(drivers).sum(1) == 0
        imputed, time = values.copy(), np.arange(len(values))
        for column in imputed.T:
            is_missing = np.isnan(column)
            column[is_missing] = np.interp(time[is_missing], time[~is_missing], column[~is_missing])
        return cls(values, imputed, forward_fill(drivers), is_complete)

    def select_rows(self, rows: slice) -> Self:
        values, imputed, drivers, is_complete = self
        return type(self)(values[rows], imputed[rows], drivers[rows], is_complete[rows])


def select_recent_runs(runs: Sequence[Run], sample_count: int, washout: int) -> list[Run]:
    """Return the end of the data, with about `sample_count` complete samples after the washouts."""
    selected: list[Run] = []
    for run in reversed(runs):
        if sample_count > 0 and len(indices := np.flatnonzero(run.is_complete[washout:])):
            start = indices[-sample_count] if len(indices) > sample_count else 0
            selected.insert(0, run.select_rows(slice(start, None)))
            sample_count -= len(indices)
    return selected or list(runs)


def compute_weighted_mean_length(runs: Sequence[Run]) -> int:
    lengths = [len(run.values) for run in runs]
    return int(np.average(lengths, weights=lengths))


def truncate_runs(runs: Sequence[Run], run_index: int, sample_index: int) -> list[Run]:
    """Return the samples that precede a forecast origin."""
    return [*runs[:run_index], runs[run_index].select_rows(slice(sample_index))]


def compute_training_masks(runs: Sequence[Run], washout: int) -> list[Mask]:
    """Return, for each run, a mask of the steps after `washout` that have an observed target.

    A gap causes a transient in the state, so up to 20 steps after it are also excluded, provided
    that half of the steps remain.
    """
    masks, steps_since_gap = [], []
    for run in runs:
        time = np.arange(len(run.values) - 1)
        masks.append(run.is_complete[1:] & (time >= washout))
        last_gap = np.maximum.accumulate(np.where(run.is_complete[:-1], -np.inf, time))
        steps_since_gap.append(time - last_gap)
    distances = np.sort(np.concatenate(steps_since_gap)[np.concatenate(masks)])
    if len(distances) < MIN_TRAINING_STEPS:
        raise ValueError(
            f"series must have at least {MIN_TRAINING_STEPS} complete samples after the first "
            f"{washout + 1} of each run, which only initialize the reservoir state, "
            f"got {len(distances)}"
        )
    gap_washout = min(distances[len(distances) // 2], washout, 20)
    return [
        mask & (distance >= gap_washout)
        for mask, distance in zip(masks, steps_since_gap, strict=True)
    ]


def convert_to_inputs(model: ESNModel, *arrays: Array) -> list[Tensor]:
    """Convert the arrays that have at least one column to tensors on the model's device."""
    device = next(model.buffers()).device
    return [torch.tensor(array, device=device) for array in arrays if array.shape[-1]]


def _move_states(states: States | None, reference: Tensor) -> States | None:
    return states and [state if state is None else state.to(reference) for state in states]


@torch.no_grad()
def forecast_from_states(
    model: ESNModel, states: States | None, last_sample: Array, drivers: Array
) -> Array:
    """Read the `(batch, 1, width)` last sample, and forecast one step per row of `drivers`."""
    schedule = Schedule.from_counts(1, drivers.shape[1] - 1)
    inputs = convert_to_inputs(model, last_sample, drivers)
    states = _move_states(states, inputs[0])
    outputs, _ = model.system.with_evaluation_mode().run(inputs, schedule, states)
    return outputs[0].cpu().numpy()


@torch.no_grad()
def run_on_history(
    model: ESNModel, values: Array, drivers: Array, states: States | None = None
) -> tuple[Array, States | None]:
    """Run all but the last of the `(batch, time, width)` samples, imputing NaN with predictions.

    Return the imputed samples and the final states.
    """
    if (step_count := values.shape[1] - 1) == 0:
        return values, states
    system = model.system.with_evaluation_mode()
    if not (is_missing := np.isnan(values)).any():
        inputs = convert_to_inputs(model, values[:, :-1], drivers[:, 1:])
        schedule = Schedule.from_counts(step_count, keep_from=step_count)
        return values, system.run(inputs, schedule, _move_states(states, inputs[0]))[1]
    first_valid = np.take_along_axis(values, is_missing.argmin(1, keepdims=True), 1)
    samples = np.concatenate([first_valid, values[:, 1:-1]], 1)
    inputs = convert_to_inputs(model, samples, drivers[:, 1:])
    states = _move_states(states, inputs[0])
    outputs, states = run_with_gaps(system.get_plan(inputs), inputs, np.isnan(samples), states)
    predictions = np.concatenate([first_valid, outputs[0].cpu().numpy()], 1)
    return np.where(is_missing, predictions, values), states
