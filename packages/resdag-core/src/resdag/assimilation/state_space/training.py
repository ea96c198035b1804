"""The training schedule: a fully observed model first, then several starts with latent states."""

import copy
from collections.abc import Callable

import numpy as np

from resdag._data.arrays import Array
from resdag.assimilation.state_space.filtering import Dataset, Parameters, run_filter, run_smoother
from resdag.assimilation.state_space.initialization import (
    collect_transitions,
    draw_features,
    embed_latent_states,
    estimate_noise_std,
    initialize_parameters,
    measure_correlation_time,
    select_features,
)
from resdag.assimilation.state_space.optimizer import Optimizer, solve_ridge

_FEATURE_COUNT = 30
_ADDED_FEATURE_COUNT = 12
_SCREENING_ROW_COUNT = 3000
_REFINEMENT_ROW_COUNT = 7000
_MIN_NOISE = 0.01  # injected at first: it smooths the likelihood, and stabilizes the model
# For each start: the state size beyond the minimum, the window's half-width in correlation times,
# the whitening, the scale of the features, and the iterations with the latent states observed.
_STARTS = (
    (1, 2.0, 0.5, 0.4, 0),
    (1, 4.0, 1.0, 0.4, 6),
    (0, 1.5, 1.0, 0.6, 0),
    (1, 3.0, 0.5, 0.7, 0),
    (2, 3.0, 0.5, 0.4, 6),
    (1, 1.2, 1.0, 0.4, 6),
    (0, 3.0, 0.5, 0.4, 6),
    (1, 2.0, 1.0, 0.7, 6),
    (2, 2.0, 0.5, 0.4, 0),
    (1, 5.0, 0.5, 0.4, 0),
)
# For each round of successive halving: the number of starts, their rows and their iterations.
_ROUNDS = ((10, 3000, 18), (5, 4500, 20), (3, 7000, 30))
_FREE_RUN_LENGTH = 20_000
_MAX_DISTRIBUTION_DISTANCE = 0.3


def leaves_distribution(samples: Array, reference: Array) -> bool:
    """Return True if a standardized column has a large Wasserstein distance from its reference."""
    probabilities = np.linspace(0.005, 0.995, 100)
    quantiles = [np.nanquantile(x, probabilities, axis=0) for x in (samples, reference)]
    return bool(np.abs(quantiles[0] - quantiles[1]).mean(0).max() > _MAX_DISTRIBUTION_DISTANCE)


class Trainer:
    """Trains on standardized data. `should_stop` is called before each iteration."""

    def __init__(
        self, data: Dataset, rng: np.random.Generator, should_stop: Callable[[], bool]
    ) -> None:
        self.data, self._rng, self._should_stop = data, rng, should_stop
        self._screening_data = data.select_rows(_SCREENING_ROW_COUNT)

    def run_iterations(
        self, optimizer: Optimizer, data: Dataset, max_count: int, tolerance: float = 0
    ) -> bool:
        """Return True early if the last three iterations gained less than `tolerance` per observation."""
        losses, threshold = [np.inf] * 3, tolerance * np.isfinite(data.values).sum()
        for _ in range(max_count):
            if self._should_stop():
                break
            optimizer.run_iteration(data)
            losses.append(optimizer.loss)
            if max(losses[-4:]) - min(losses[-4:]) < threshold:
                return True
        return False

    def start_observed_model(self) -> Optimizer:
        """Return a roughly trained model whose state is the sample."""
        data = self._screening_data
        input_size = data.values.shape[1] + data.drivers.shape[1]
        features = draw_features(input_size, _FEATURE_COUNT, 0.25, self._rng)
        optimizer = Optimizer(initialize_parameters(self.data, features, 1e-6))
        self.run_iterations(optimizer, data, 10)
        if self._add_features(optimizer, data, 1e-2):
            self.run_iterations(optimizer, data, 10)
        return optimizer

    def needs_latent_states(self, parameters: Parameters) -> bool:
        """Return True if the model's errors are large, and earlier samples and errors explain them."""
        data, lag_count = self._screening_data, 4
        errors = run_filter(parameters, data).innovations
        errors[data.is_start] = np.nan
        error_std = np.sqrt(np.nansum(errors**2, 0) / np.isfinite(errors).sum(0).clip(1))
        is_large = error_std > 0.05 * collect_transitions(data)[2].std(0) + 1e-5
        history = np.hstack([errors, data.values])
        lagged = np.hstack([history[lag : lag - lag_count] for lag in range(lag_count)])
        is_valid = np.isfinite(lagged).all(1) & np.isfinite(errors[lag_count:]).all(1)
        if is_valid.sum() < 20 * lagged.shape[1]:
            # There are too few complete rows for the test. A chaotic flow has three states.
            return bool(is_large.any()) and errors.shape[1] < 3
        lagged, errors = lagged[is_valid], errors[lag_count:][is_valid]
        residuals = errors - lagged @ solve_ridge(lagged, errors, 1e-6).T
        return bool((is_large & (residuals.var(0) < 0.75 * errors.var(0))).any())

    def start_latent_model(self, latent_size: int | None) -> Optimizer:
        """Return the best of several starts, by successive halving."""
        noise_std = np.sqrt(np.maximum(_MIN_NOISE**2 - estimate_noise_std(self.data) ** 2, 0))
        noise = noise_std * self._rng.normal(size=self.data.values.shape)
        data = self.data._replace(values=self.data.values + noise)
        screening_data = data.select_rows(_SCREENING_ROW_COUNT)
        correlation_time = measure_correlation_time(screening_data)
        optimizers: list[Optimizer] = []
        for extra_size, half_width, *options in _STARTS:
            if optimizers and self._should_stop():
                break
            size = latent_size or max(3 - data.values.shape[1] + extra_size, 1)
            half_width = round(half_width * correlation_time) if correlation_time > 1 else 0
            optimizers.append(self._create_start(screening_data, size, half_width, *options))
        for start_count, row_count, iteration_count in _ROUNDS:
            optimizers, rows = optimizers[:start_count], data.select_rows(row_count)
            for optimizer in optimizers:
                self.run_iterations(optimizer, rows, iteration_count, 1e-3)
            optimizers.sort(key=lambda optimizer: optimizer.loss)
        best = self._select_stable_model(optimizers)
        if noise_std.min() > _MIN_NOISE / 2:
            best.limit_filter_gain()
        return best

    def _create_start(
        self,
        data: Dataset,
        latent_size: int,
        half_width: int,
        whitening: float,
        scale: float,
        observed_iterations: float,
    ) -> Optimizer:
        embedded = embed_latent_states(data, latent_size, half_width, whitening)
        width, size = data.values.shape[1], embedded.values.shape[1]
        embedded.values[:, width:] += self._rng.normal(0, 0.02, (len(data.values), latent_size))
        features = draw_features(size + data.drivers.shape[1], _FEATURE_COUNT, scale, self._rng)
        parameters = initialize_parameters(embedded, features, 3e-4)
        optimizer = Optimizer(parameters._replace(process_variance=np.full(size, 1e-4)))
        self.run_iterations(optimizer, embedded, int(observed_iterations))
        parameters = optimizer.parameters
        optimizer.parameters = parameters._replace(
            process_variance=parameters.process_variance.clip(1e-5),
            observation_variance=parameters.observation_variance[:width].clip(
                1e-4 if observed_iterations else 1e-3
            ),
        )
        return optimizer

    def _add_features(self, optimizer: Optimizer, data: Dataset, min_variance_ratio: float) -> bool:
        """Add features, and return True, if the model error matters next to the observation noise."""
        parameters, limits = optimizer.parameters, optimizer.parameters.limits
        min_variance = min_variance_ratio * parameters.observation_variance.min()
        if parameters.process_variance.max() < min_variance:
            return False
        means = run_smoother(run_filter(parameters, data), data).means
        states = data._replace(values=np.nan_to_num(means).clip(-limits, limits))
        optimizer.add_features(select_features(states, _ADDED_FEATURE_COUNT, self._rng))
        return True

    def refine_model(self, optimizer: Optimizer) -> Optimizer:
        """Train in stages, and keep the last one whose free run follows the data, if there is one."""
        has_latent_states = len(optimizer.parameters.limits) > self.data.values.shape[1]
        iteration_count, history = 25 if has_latent_states else 7, [copy.copy(optimizer)]
        for stage in range(3 if has_latent_states else 2):
            data = self.data if stage else self.data.select_rows(_REFINEMENT_ROW_COUNT)
            if stage == 1:
                self._add_features(optimizer, data, 1e-4)
            self.run_iterations(optimizer, data, iteration_count, 1e-3)
            history.append(copy.copy(optimizer))
        return self._select_stable_model(history[::-1])

    def continue_training(self, optimizer: Optimizer, iteration_count: int) -> Optimizer:
        """Return a copy of `optimizer` that is trained on all data, unless that made it unstable."""
        if len(optimizer.parameters.limits) > self.data.values.shape[1]:
            iteration_count *= 6  # latent states converge slowly
        self.run_iterations(trained := copy.copy(optimizer), self.data, iteration_count, 5e-4)
        return self._select_stable_model([trained, optimizer])

    def _select_stable_model(self, optimizers: list[Optimizer]) -> Optimizer:
        """Return the first model whose free run follows the data, or else the first."""
        stable = (x for x in optimizers if self._has_stable_free_run(x.parameters))
        return next(stable, optimizers[0])

    def _has_stable_free_run(self, parameters: Parameters) -> bool:
        """Return False if a free run from the end of the data has another distribution."""
        values, drivers, is_start = self.data
        rows = np.arange(-min(300, len(values)), _FREE_RUN_LENGTH) % len(values)
        values, is_start = values[rows], is_start[rows]
        values[-_FREE_RUN_LENGTH:], is_start[-_FREE_RUN_LENGTH:], is_start[0] = np.nan, False, True
        means = run_filter(parameters, Dataset(values, drivers[rows], is_start)).means
        free_run = means[-_FREE_RUN_LENGTH:, : values.shape[1]]
        return not leaves_distribution(np.nan_to_num(free_run), self.data.values)

    def train_model(self, latent_size: int | None) -> Parameters:
        """Run the whole schedule. A `latent_size` of None is selected."""
        if not latent_size:
            optimizer = self.start_observed_model()
            if latent_size == 0 or not self.needs_latent_states(optimizer.parameters):
                return self.refine_model(optimizer).parameters
        return self.refine_model(self.start_latent_model(latent_size)).parameters
