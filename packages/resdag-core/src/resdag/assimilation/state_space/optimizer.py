"""Prediction-error minimization: Levenberg-Marquardt steps on the filter's likelihood."""

import numpy as np

from resdag._data.arrays import Array
from resdag.assimilation.state_space.filtering import (
    MIN_VARIANCE,
    OUTLIER_THRESHOLD,
    Dataset,
    FilterRecord,
    Parameters,
    compute_regressors,
    run_filter,
    run_smoother,
)

# The precisions of the normal priors. That of the input weights is centered on their first values.
_OUTPUT_PRECISION, _INPUT_PRECISION = 1.0, 1.5
_INPUT_DAMPING_FACTOR = 30.0  # the model is linear only in the output weights
_INITIAL_DAMPING = 30.0
_MAX_ATTEMPTS = 6
_LOSS_TOLERANCE = 2.0
_MAX_OUTLIER_COUNT = 5
_MAX_PROCESS_VARIANCE = 0.01  # for a latent state, which drifts away from the data above it
_MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO = 1e-7, 1e-3
_PROJECTION_SAMPLE_COUNT = 800


class Optimizer:
    """Improves `parameters` in steps. `loss` includes the priors, and is not comparable across data."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self._prior_mean = parameters, parameters.input_weights
        self.loss, self._damping = np.inf, _INITIAL_DAMPING
        self._max_variance_ratios: Array | float = np.inf

    def _flatten_weights(self, parameters: Parameters) -> Array:
        input_offsets = parameters.input_weights - self._prior_mean
        return np.concatenate([parameters.output_weights.ravel(), input_offsets.ravel()])

    def _repeat_for_weights(self, output_value: float, input_value: float) -> Array:
        counts = self.parameters.output_weights.size, self._prior_mean.size
        return np.repeat([output_value, input_value], counts)

    @np.errstate(all="ignore")  # a step that overflows has an infinite loss, and is rejected
    def run_iteration(self, data: Dataset) -> None:
        """Update the weights if a step lowers the loss, and then the noise variances."""
        from scipy.linalg import cho_factor, cho_solve

        precision = self._repeat_for_weights(_OUTPUT_PRECISION, _INPUT_PRECISION)
        damping_scale = self._repeat_for_weights(1, _INPUT_DAMPING_FACTOR)
        weights = self._flatten_weights(self.parameters)
        matrix, vector = np.diag(precision), -precision * weights
        record = run_filter(self.parameters, data, (matrix, vector))
        self.loss, damping = record.compute_loss() + float(precision @ weights**2), self._damping
        for _ in range(_MAX_ATTEMPTS):
            try:
                factor = cho_factor(matrix + np.diag(damping * damping_scale), check_finite=False)
                step = cho_solve(factor, vector, check_finite=False)
                trial = self._apply_step(step, damping, record, data)
            except np.linalg.LinAlgError:
                damping *= 30
                continue
            trial_record = run_filter(trial, data)
            loss = trial_record.compute_loss() + float(
                precision @ self._flatten_weights(trial) ** 2
            )
            if loss < self.loss:
                self.parameters, self.loss, record = trial, loss, trial_record
                self._damping = damping / 3
                break
            damping = max(4 * damping, 0.3)
        else:
            self._damping = max(10 * self._damping, 1)
        self._update_noise(record, data)

    def _apply_step(
        self, step: Array, damping: float, record: FilterRecord, data: Dataset
    ) -> Parameters:
        """Take `step`, and let the output weights cancel its second-order effect on the features.

        Without this correction, the input weights could move only in very small steps.
        """
        old = self.parameters
        output_step = step[: old.output_weights.size].reshape(old.output_weights.shape)
        input_step = step[old.output_weights.size :].reshape(old.input_weights.shape)
        input_weights = old.input_weights + input_step
        output_weights = old.output_weights + output_step
        rows = slice(None, None, 1 + len(data.values) // _PROJECTION_SAMPLE_COUNT)
        before, after = (
            compute_regressors(weights, record.means[rows], data.drivers[rows])
            for weights in (old.input_weights, input_weights)
        )
        features, inputs = np.hsplit(before, [feature_count := old.input_weights.shape[1]])
        linear_change = (1 - features**2) ** 1.5 * (inputs @ input_step)
        errors = (before - after) @ output_weights.T
        errors += linear_change @ old.output_weights[:, :feature_count].T
        variance = max(old.process_variance.mean(), 1e-3 * old.observation_variance.mean())
        alpha = 0.1 * variance * (_OUTPUT_PRECISION + damping / 100) + 1e-11
        output_weights += solve_ridge(after, errors, alpha)
        return old._replace(input_weights=input_weights, output_weights=output_weights)

    def _update_noise(self, record: FilterRecord, data: Dataset) -> None:
        """Take the fixed-point update or, if that loses the state, a larger process variance."""
        smoothed, old = run_smoother(record, data), self.parameters
        is_latent = np.arange(len(old.limits)) >= data.values.shape[1]
        observation = (old.observation_variance * smoothed.observation_ratio).clip(MIN_VARIANCE, 1)
        # A small positive process variance lets the filter recover from model errors on new data.
        min_process = _MIN_VARIANCE_RATIO * observation.min()
        max_process = np.where(is_latent, _MAX_PROCESS_VARIANCE, 1)
        max_process = np.minimum(max_process, self._max_variance_ratios * observation.mean())
        extent = np.abs(np.nan_to_num(record.means)).max(0).clip(max=10)
        limits = np.where(is_latent, 1.5 * extent + 1, old.limits)
        squares = record.innovations**2 / record.innovation_variances
        has_outliers = (squares > OUTLIER_THRESHOLD).sum() > _MAX_OUTLIER_COUNT
        loss, best_change = record.compute_loss(), _LOSS_TOLERANCE
        # The exponent doubles the speed at which a process variance approaches zero.
        for ratio in (smoothed.process_ratio**2, 10.0):
            process = (old.process_variance * ratio).clip(min_process, max_process)
            trial = Parameters(old.input_weights, old.output_weights, process, observation, limits)
            if (change := run_filter(trial, data).compute_loss() - loss) < best_change:
                self.parameters, best_change = trial, change
                if not has_outliers:
                    break
        self.loss += 0 if self.parameters is old else best_change

    def limit_filter_gain(self) -> None:
        """From now on, keep the ratios of process to observation variance from growing much.

        On noise-free data, the likelihood prefers a filter without memory, and a model that is
        accurate for one step only.
        """
        ratios = self.parameters.process_variance / self.parameters.observation_variance.mean()
        self._max_variance_ratios = np.maximum(ratios, _MAX_VARIANCE_RATIO)

    def add_features(self, input_weights: Array) -> None:
        """Prepend features with output weights of zero, which leaves the model unchanged."""
        old, count = self.parameters, input_weights.shape[1]
        self._prior_mean = np.hstack([input_weights, self._prior_mean])
        self.parameters = old._replace(
            input_weights=np.hstack([input_weights, old.input_weights]),
            output_weights=np.pad(old.output_weights, ((0, 0), (count, 0))),
        )


def solve_ridge(regressors: Array, targets: Array, alpha: float) -> Array:
    """Return the `(targets, regressors)` weights of a ridge regression without an intercept."""
    gram = regressors.T @ regressors + alpha * np.eye(regressors.shape[1])
    return np.ascontiguousarray(np.linalg.solve(gram, regressors.T @ targets).T)
