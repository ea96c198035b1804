"""The model's parameters, and passes of its filter and smoother over standardized data."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from resdag._data.arrays import Array
from resdag._memory import require_memory
from resdag.assimilation.noise import compute_variance_ratio
from resdag.assimilation.observations import compute_channel_statistics

# A squared innovation above this many variances means that the filter has lost the state. The
# excess is added to the process variance, and then decays by `INFLATION_DECAY` at each step.
OUTLIER_THRESHOLD = 25.0
INFLATION_DECAY = 0.7
MIN_VARIANCE = 1e-14
_CHUNK_LENGTH = 256  # keeps the sensitivities in the cache, and the pass interruptible


class Dataset(NamedTuple):
    """Independent runs, concatenated. Row `t` of `drivers` affects row `t + 1` of `values`."""

    values: Array  # (time, width), NaN where missing
    drivers: Array
    is_start: NDArray[np.bool_]

    @classmethod
    def from_runs(cls, values: Sequence[Array] | Array, drivers: Sequence[Array] | Array) -> Self:
        is_start = np.concatenate([np.arange(len(run)) == 0 for run in values])
        joined = (np.ascontiguousarray(np.concatenate(list(runs))) for runs in (values, drivers))
        return cls(next(joined), next(joined), is_start)

    def select_rows(self, row_count: int) -> Self:
        """Return about `row_count` observed rows: the start of each run, or evenly spaced runs."""
        is_observed = ~np.isnan(self.values).all(1)
        if (fraction := row_count / is_observed.sum()) >= 1:
            return self
        run_indices, counts = self.is_start.cumsum() - 1, is_observed.cumsum() - is_observed
        lengths = np.bincount(run_indices, is_observed)
        kept_lengths = np.maximum(fraction * lengths, np.minimum(lengths, 200))
        is_kept = counts - counts[self.is_start][run_indices] < kept_lengths[run_indices]
        is_kept &= run_indices % max(1, round(kept_lengths.sum() / row_count)) == 0
        return type(self)(self.values[is_kept], self.drivers[is_kept], self.is_start[is_kept])


class Scaling(NamedTuple):
    """The mean and the standard deviation of each channel, followed by those of each driver."""

    center: Array
    scale: Array

    @classmethod
    def from_data(cls, data: Dataset) -> Self:
        return cls(*compute_channel_statistics(np.hstack([data.values, data.drivers])))

    def standardize(self, data: Dataset) -> Dataset:
        scaled = (np.hstack([data.values, data.drivers]) - self.center) / self.scale
        values, drivers = np.hsplit(scaled, [data.values.shape[1]])
        return Dataset(values.copy(), drivers.copy(), data.is_start)


class Parameters(NamedTuple):
    """The model `x += output_weights @ compute_regressors(input_weights, x, drivers)`."""

    input_weights: Array  # (state size + driver width + 1, feature count)
    output_weights: Array  # (state size, regressor count)
    process_variance: Array
    observation_variance: Array
    limits: Array  # of the magnitude of each state

    def reorder_columns(
        self, channel_order: NDArray[np.intp], driver_order: NDArray[np.intp]
    ) -> Self:
        """Return the same model for `values[:, channel_order]` and `drivers[:, driver_order]`."""
        size, (input_size, count) = len(self.limits), self.input_weights.shape
        states = np.concatenate([channel_order, np.arange(len(channel_order), size)])
        inputs = np.concatenate([states, size + driver_order, [input_size - 1]])
        regressors = np.concatenate([np.arange(count), count + inputs])
        return type(self)(
            self.input_weights[inputs],
            self.output_weights[np.ix_(states, regressors)],
            self.process_variance[states],
            self.observation_variance[channel_order],
            self.limits[states],
        )


class FilterRecord(NamedTuple):
    """One row for each step, in the order of the kernels' arguments."""

    means: Array
    covariances: Array
    jacobians: Array
    gains: Array
    innovations: Array
    innovation_variances: Array

    def compute_loss(self) -> float:
        """Return twice the negative log-likelihood, up to a constant. Outliers count less."""
        is_observed = ~np.isnan(self.innovations)
        if not np.isfinite(self.means).all():
            return np.inf
        variances = self.innovation_variances[is_observed]
        squares = self.innovations[is_observed] ** 2 / variances
        excess = squares[squares > OUTLIER_THRESHOLD] / OUTLIER_THRESHOLD
        discount = OUTLIER_THRESHOLD * (excess - 1 - np.log(excess)).sum()
        return float(squares.sum() - discount + np.log(variances).sum())


class SmootherRecord(NamedTuple):
    """The smoothed states, and the factors that move the variances towards the most likely."""

    means: Array
    variances: Array
    process_ratio: Array
    observation_ratio: Array


def compute_regressors(input_weights: Array, states: Array, drivers: Array) -> Array:
    """Return the nonlinear features, followed by their inputs: the states, the drivers and 1."""
    inputs = np.column_stack([states, drivers, np.ones(len(states))])
    activations = inputs @ input_weights
    return np.hstack([activations / np.sqrt(1 + activations**2), inputs])


def run_filter(
    parameters: Parameters, data: Dataset, normal_equations: tuple[Array, Array] | None = None
) -> FilterRecord:
    """Filter `data`, and add its Gauss-Newton matrix and vector to any `normal_equations`."""
    from resdag._kernels import kalman

    (step_count, width), size = data.values.shape, len(parameters.limits)
    require_memory(f"A filter of {step_count:,} steps", 8 * step_count * (3 * size + 8) * size)
    shapes = (size,), (size, size), (size, size), (width, size), (width,), (width,)
    record = FilterRecord(*(np.empty((step_count, *shape)) for shape in shapes))
    weight_count = 0 if normal_equations is None else len(normal_equations[1])
    length = _CHUNK_LENGTH * (1 if weight_count else 64)
    state, sensitivity = np.zeros(size + size * size + 1), np.zeros((size, weight_count))
    rows = np.empty((length, width, weight_count))
    for start in range(0, step_count, length):
        chunk = FilterRecord(*(array[start : start + length] for array in record))
        inputs = Dataset(*(array[start : start + length] for array in data))  # type: ignore[arg-type]
        kalman.run_filter(
            *inputs, *parameters, OUTLIER_THRESHOLD, INFLATION_DECAY, state, sensitivity, rows, *chunk
        )  # fmt: skip
        if normal_equations is not None:
            matrix, vector = normal_equations
            errors = np.nan_to_num(chunk.innovations / np.sqrt(chunk.innovation_variances)).ravel()
            design = rows.reshape(-1, weight_count)[: len(errors)]
            matrix += design.T @ design
            vector += errors.clip(-(OUTLIER_THRESHOLD**0.5), OUTLIER_THRESHOLD**0.5) @ design
    return record


def run_smoother(record: FilterRecord, data: Dataset) -> SmootherRecord:
    """Smooth the states that `run_filter` recorded for `data`."""
    from resdag._kernels import kalman

    means, variances = np.empty_like(record.means), np.empty_like(record.means)
    sums = kalman.run_smoother(data.is_start, OUTLIER_THRESHOLD, *record, means, variances)
    ratios = np.nan_to_num(compute_variance_ratio(sums[0], sums[1]), nan=1)
    return SmootherRecord(means, variances, ratios[: means.shape[1]], ratios[means.shape[1] :])
