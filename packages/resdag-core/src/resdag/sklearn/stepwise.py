"""A ridge readout with a target for each step, fitted from streamed statistics."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from resdag._data.arrays import Array
from resdag._memory import require_memory
from resdag.core import ESNModel
from resdag.layers.readouts.statistics import Statistics
from resdag.sklearn.readouts import Readout, Validation
from resdag.sklearn.single import iterate_features

_FOLD_COUNT = 4
_MIN_RESTART_COUNT, _MAX_RESTART_COUNT = 24, 512
_RESTART_ROW_COUNT = 2500
_SIGNIFICANT_ERROR_RATIO = 2


class StepData(NamedTuple):
    """Sequences with a row of targets and a weight for each step."""

    sequences: Sequence[Array]
    targets: Sequence[Array]
    weights: Sequence[Array] | None

    def select_windows(self, start: int, length: int, count: int) -> "StepData":
        """Return up to `count` evenly spaced windows that begin at or after step `start`."""
        counts = [max(0, len(x) - start - length + 1) for x in self.sequences]
        offsets = np.cumsum([0, *counts])
        positions = np.unique(np.linspace(0, offsets[-1] - 1, count).astype(int))
        indices = np.searchsorted(offsets, positions, "right") - 1
        windows = list(zip(indices, positions - offsets[indices] + start, strict=True))

        def extract_windows(arrays: Sequence[Array]) -> list[Array]:
            return [arrays[index][step : step + length] for index, step in windows]

        weights = None if self.weights is None else extract_windows(self.weights)
        return StepData(extract_windows(self.sequences), extract_windows(self.targets), weights)


class StartupReadout(NamedTuple):
    """The readout of the first `step_count` steps, in which the state is still converging."""

    readout: Readout
    step_count: int


class StepFit:
    """The statistics of consecutive folds of the steps after `washout`, and their readout."""

    def __init__(self, model: ESNModel, data: StepData, washout: int, alphas: Array) -> None:
        self.model, self.data, self.washout, self.alphas = model, data, washout, alphas
        self._offsets = np.cumsum([0, *(max(0, len(x) - washout) for x in data.sequences)])
        if (row_count := self._offsets[-1]) < _FOLD_COUNT:
            raise ValueError(
                f"X must have at least {_FOLD_COUNT} steps after washout={washout}, got "
                f"n_samples={row_count}"
            )
        width = model.output_shape[-1]
        require_memory(f"Fitting a readout of {width} features", 100 * width**2)
        self._folds = [Statistics(width, float(alphas.min())) for _ in range(_FOLD_COUNT)]
        for fold_index, features, targets, weights in self._iterate_rows():
            self._folds[fold_index].add(features, targets, weights)
        alpha = alphas[0] if len(alphas) == 1 else alphas[::-1][self._errors[::-1].argmin()]
        self.readout = _solve_readout(self._merge_folds(), float(alpha))

    def _iterate_rows(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor | None]]:
        """Yield a fold's index with a block of its features, targets and weights."""
        data = self.data
        for index, start, features in iterate_features(self.model, data.sequences):
            steps = np.arange(start, start + len(features))
            rows = self._offsets[index] + steps - self.washout
            fold_indices = np.where(
                steps < self.washout, -1, rows * _FOLD_COUNT // self._offsets[-1]
            )
            for fold_index in np.unique(fold_indices[fold_indices >= 0]):
                fold_steps = steps[is_in_fold := fold_indices == fold_index]
                targets = torch.tensor(data.targets[index][fold_steps]).to(features)
                weights = (
                    None if data.weights is None else torch.tensor(data.weights[index][fold_steps])
                )
                yield fold_index, features[is_in_fold], targets, weights

    def _merge_folds(self, excluded: Statistics | None = None) -> Statistics:
        """Merge all folds but `excluded`, which stays if it is the only one of positive weight."""
        merged = Statistics(self._folds[0].features, self._folds[0].alpha)
        for fold in [x for x in self._folds if x is not excluded and x.count] or self._folds:
            merged.merge(fold)
        return merged

    @cached_property
    def _errors(self) -> Array:
        """For each alpha, the mean squared error of predicting each fold from the others."""
        errors = np.zeros(len(self.alphas))
        folds = [fold for fold in self._folds if fold.count]
        folds = (
            folds if len(self.alphas) > 1 else folds[-1:]
        )  # with nothing to select, one suffices
        for validation in folds:
            factor, width, training = (
                validation.scatter(),
                validation.features,
                self._merge_folds(validation),
            )
            weights = (
                training.sweep(list(self.alphas))
                if len(self.alphas) > 1
                else training.solve(self.alphas[0])[None]
            )
            centered_residuals = factor[:, :width] @ weights - factor[:, width:]
            mean_residuals = training.intercept(weights) - validation.intercept(weights)
            totals = centered_residuals.square().sum((1, 2))
            errors += (totals + validation.count * mean_residuals.square().sum(1)).cpu().numpy()
        return errors / (sum(fold.count for fold in folds) or 1)

    def compute_validation(self) -> Validation:
        """Predict each fold from the others."""
        readouts = [_solve_readout(self._merge_folds(x), self.readout.alpha) for x in self._folds]
        blocks = [
            (
                readouts[fold_index].compute_outputs(features.cpu().numpy()),
                targets.cpu().numpy(),
                np.ones(len(targets)) if weights is None else weights.numpy(),
            )
            for fold_index, features, targets, weights in self._iterate_rows()
        ]
        return Validation(*map(np.concatenate, zip(*blocks, strict=True)))

    def fit_startup_readout(self) -> StartupReadout | None:
        """Fit a readout for the steps after a reset, or return None if `readout` is about as good.

        `readout` never saw the states of the washout, and its large weights may extrapolate wildly
        on them. Restarting the reservoir within the training data gives such states, with targets.
        """
        data, washout = self.data, self.washout
        # Several sequences with no washout show the reset state often enough.
        transient = washout or get_default_washout(data.sequences)
        if (length := min(transient, (max(map(len, data.sequences)) - washout) // 2)) < 1:
            return None
        restarts = data.select_windows(washout, length, _MIN_RESTART_COUNT)
        errors = _compute_step_errors(self.model, restarts, self.readout)
        is_converging = errors > _SIGNIFICANT_ERROR_RATIO * self._errors.min()
        if not (step_count := int(np.flatnonzero(is_converging).max(initial=-1)) + 1):
            return None
        count = min(_MAX_RESTART_COUNT, max(_MIN_RESTART_COUNT, _RESTART_ROW_COUNT // step_count))
        restarts = data.select_windows(washout, step_count, count)
        has_weight = restarts.weights is None or np.any(restarts.weights)
        if len(restarts.sequences) < _FOLD_COUNT or not has_weight:
            return None
        startup = StepFit(self.model, restarts, 0, self.alphas)
        is_better = _SIGNIFICANT_ERROR_RATIO * startup._errors.min() < errors[:step_count].mean()
        return StartupReadout(startup.readout, step_count) if is_better else None


def get_default_washout(sequences: Sequence[Array]) -> int:
    """Return a tenth of a single sequence, up to 100, and 0 for several sequences."""
    return min(100, len(sequences[0]) // 10) if len(sequences) == 1 else 0


def compute_step_outputs(
    model: ESNModel, sequences: Sequence[Array], readout: Readout, startup: StartupReadout | None
) -> list[Array]:
    """Return the `(time, outputs)` predictions of each sequence, from a reset state."""
    outputs = [np.empty((len(sequence), len(readout.coef))) for sequence in sequences]
    for index, start, tensor in iterate_features(model, sequences):
        features, rows = tensor.cpu().numpy(), outputs[index][start : start + len(tensor)]
        rows[:] = readout.compute_outputs(features)
        if startup is not None and (count := startup.step_count - start) > 0:
            rows[:count] = startup.readout.compute_outputs(features[:count])
    return outputs


def _compute_step_errors(model: ESNModel, windows: StepData, readout: Readout) -> Array:
    """Return the mean squared error at each step of windows of equal length."""
    outputs = compute_step_outputs(model, windows.sequences, readout, None)
    errors = np.square(np.subtract(outputs, windows.targets)).sum(2)
    weights = np.ones_like(errors) if windows.weights is None else np.array(windows.weights)
    return np.asarray((errors * weights).mean(0) / (weights.mean() or 1))


def _solve_readout(statistics: Statistics, alpha: float) -> Readout:
    solution = statistics.solve(alpha)
    return Readout(solution.T.cpu().numpy(), statistics.intercept(solution).cpu().numpy(), alpha)
