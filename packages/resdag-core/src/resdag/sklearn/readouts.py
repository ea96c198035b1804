"""A linear readout, and its calibration to class probabilities."""

from functools import cache
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from threadpoolctl import ThreadpoolController

from resdag._data.arrays import Array

_MAX_CALIBRATION_ROWS = 20_000
# Normal priors, which decide where there are few validation cases.
_LOG_SLOPE_MEAN, _LOG_SLOPE_STD = np.log(8), 1.0
_FREQUENCY_EXPONENT_STD, _OFFSET_STD = 2.0, 0.2
_find_thread_pools = cache(ThreadpoolController)


class Readout(NamedTuple):
    """The solution of a ridge problem."""

    coef: Array  # (outputs, features)
    intercept: Array
    alpha: float

    def compute_outputs(self, features: Array) -> Array:
        return features @ self.coef.T + self.intercept


class Validation(NamedTuple):
    """The `(rows, outputs)` outputs for rows that took no part in the fit that produced them."""

    outputs: Array
    targets: Array
    weights: Array


class Calibration(NamedTuple):
    """An affine map from the outputs of a ridge classifier to logits."""

    slope: float
    offsets: Array

    @classmethod
    def from_validation(cls, validation: Validation, frequencies: Array) -> Self:
        """Maximize the posterior of `slope * outputs + exponent * log(frequencies) + offsets`."""
        stride = max(1, -(-len(validation.outputs) // _MAX_CALIBRATION_ROWS))
        outputs, targets, weights = (x[::stride] for x in validation)
        weights = weights[:, None] * len(weights) / (weights.sum() or 1)
        log_frequencies = np.log(frequencies)
        prior_mean = np.r_[_LOG_SLOPE_MEAN, 0, np.zeros_like(frequencies)]
        prior_std = np.r_[
            _LOG_SLOPE_STD, _FREQUENCY_EXPONENT_STD, np.full_like(frequencies, _OFFSET_STD)
        ]

        def decode_parameters(scores: Array) -> tuple[float, Array]:
            log_slope, exponent, *offsets = prior_mean + prior_std * scores
            return np.exp(log_slope), exponent * log_frequencies + np.array(offsets)

        def compute_loss(scores: Array) -> tuple[float, Array]:
            slope, offsets = decode_parameters(scores)
            log_probabilities = log_softmax(slope * outputs + offsets, 1)
            residuals = weights * (np.exp(log_probabilities) - targets)
            totals = residuals.sum(0)
            gradient = np.r_[slope * np.vdot(residuals, outputs), totals @ log_frequencies, totals]
            loss = scores @ scores / 2 - np.vdot(weights * targets, log_probabilities)
            return loss, scores + prior_std * gradient

        bounds = [(-8, 8), *[(None, None)] * (len(prior_mean) - 1)]
        # L-BFGS-B would wake SciPy's BLAS threads for tiny systems, which then spin against ours.
        with _find_thread_pools().limit(limits=1, user_api="blas"):
            start = np.zeros_like(prior_mean)
            result = minimize(compute_loss, start, jac=True, bounds=bounds, tol=1e-8)
        return cls(*decode_parameters(result.x))

    def convert_readout(self, readout: Readout) -> Readout:
        """Return the readout whose outputs are the logits."""
        coef, intercept, alpha = readout
        return Readout(self.slope * coef, self.slope * intercept + self.offsets, alpha)
