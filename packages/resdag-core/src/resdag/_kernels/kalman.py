"""The extended Kalman filter and smoother of a small state-space model, with weight sensitivities.

The model is `x += W [f(z V), z]`, with `z = [x, drivers, 1]` and `f(a) = a / sqrt(1 + a²)`. The
first states are observed, one at a time, so no matrix is inverted. `StateSpaceCell` is the same
filter in torch.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from resdag._kernels.jit import Float64Array, kernel

type BoolArray = NDArray[np.bool_]

# Reordering lets the short reductions use vector instructions.
_vectorized = njit(error_model="numpy", fastmath={"reassoc", "contract"}, forceinline=True)


@_vectorized  # type: ignore[untyped-decorator]
def _multiply_rows(a: Float64Array, i: int, b: Float64Array, j: int, length: int) -> float:
    total = 0.0
    for k in range(length):
        total += a[i, k] * b[j, k]
    return total


@kernel
def run_filter(
    values: Float64Array,
    drivers: Float64Array,
    is_start: BoolArray,
    input_weights: Float64Array,
    output_weights: Float64Array,
    process_variance: Float64Array,
    observation_variance: Float64Array,
    limits: Float64Array,
    outlier_threshold: float,
    inflation_decay: float,
    state: Float64Array,
    sensitivity: Float64Array,
    weighted_sensitivities: Float64Array,
    means: Float64Array,
    covariances: Float64Array,
    jacobians: Float64Array,
    gains: Float64Array,
    innovations: Float64Array,
    innovation_variances: Float64Array,
) -> None:
    """Filter the rows of `values`, and write one row of each array after `sensitivity` per step.

    `state` (mean, covariance, inflation) and `sensitivity` carry over to the next call. The latter
    is the derivative of the mean in the output and input weights, with the gains held fixed; it
    may have no columns. `means` and `covariances` are predictions, before the step's observations.
    """
    width, (input_size, feature_count) = values.shape[1], input_weights.shape
    size, regressor_count = output_weights.shape
    weight_count = sensitivity.shape[1]
    mean, covariance = state[:size], state[size:-1].reshape(size, size)
    regressors, slopes = np.ones((1, regressor_count)), np.empty(feature_count)
    scaled_weights, product = np.empty((1, feature_count)), np.empty((size, size))
    next_sensitivity = np.empty_like(sensitivity)
    for t in range(len(values)):
        if is_start[t]:
            state[:], sensitivity[:] = 0.0, 0.0
            for i in range(size):
                covariance[i, i] = 1.0
        for i in range(size):
            means[t, i] = mean[i]
            for j in range(size):
                covariances[t, i, j] = covariance[i, j]

        for i in range(width):
            innovation = innovations[t, i] = values[t, i] - mean[i]
            variance = max(covariance[i, i], 0.0) + observation_variance[i]
            innovation_variances[t, i] = variance
            if np.isnan(innovation):
                for k in range(weight_count):
                    weighted_sensitivities[t, i, k] = 0.0
                continue
            robust_variance = max(variance, innovation * innovation / outlier_threshold)
            state[-1] = max(state[-1], robust_variance - variance)
            robust_std = np.sqrt(robust_variance)
            weight = 1 / robust_std
            for k in range(weight_count):
                weighted_sensitivities[t, i, k] = sensitivity[i, k] * weight
            for j in range(size):
                gains[t, i, j] = covariance[j, i] / variance
            for j in range(size):
                gain = gains[t, i, j]
                mean[j] += gain * innovation
                for k in range(size):
                    covariance[j, k] -= gain * gains[t, i, k] * variance
                gain *= robust_std
                for k in range(weight_count):
                    sensitivity[j, k] -= gain * weighted_sensitivities[t, i, k]

        slopes[:] = 0.0
        for j in range(input_size):
            z = mean[j] if j < size else drivers[t, j - size] if j < input_size - 1 else 1.0
            regressors[0, feature_count + j] = z
            for k in range(feature_count):
                slopes[k] += z * input_weights[j, k]
        for k in range(feature_count):
            root = 1 / np.sqrt(1 + slopes[k] * slopes[k])
            regressors[0, k], slopes[k] = slopes[k] * root, root * root * root
        for i in range(size):
            increment = _multiply_rows(output_weights, i, regressors, 0, regressor_count)
            mean[i] = min(max(mean[i] + increment, -limits[i]), limits[i])
            for k in range(feature_count):
                scaled_weights[0, k] = output_weights[i, k] * slopes[k]
            for j in range(size):
                derivative = _multiply_rows(scaled_weights, 0, input_weights, j, feature_count)
                jacobians[t, i, j] = derivative + output_weights[i, feature_count + j] + (i == j)
            if weight_count:
                for k in range(weight_count):
                    next_sensitivity[i, k] = 0.0
                for j in range(size):
                    derivative = jacobians[t, i, j]
                    for k in range(weight_count):
                        next_sensitivity[i, k] += derivative * sensitivity[j, k]
                block = next_sensitivity[i, i * regressor_count :]
                for k in range(regressor_count):
                    block[k] += regressors[0, k]
                for j in range(input_size):
                    block = next_sensitivity[i, size * regressor_count + j * feature_count :]
                    z = regressors[0, feature_count + j]
                    for k in range(feature_count):
                        block[k] += z * scaled_weights[0, k]

        jacobian, trace = jacobians[t], 0.0
        for i in range(size):
            for j in range(size):
                product[i, j] = _multiply_rows(jacobian, i, covariance, j, size)
        for i in range(size):
            for j in range(i + 1):
                covariance[i, j] = covariance[j, i] = _multiply_rows(product, i, jacobian, j, size)
            covariance[i, i] += process_variance[i] + state[-1]
            trace += covariance[i, i]
        state[-1] = state[-1] * inflation_decay if state[-1] > 1e-100 else 0.0  # no denormals
        # In a gap, the covariance saturates at that of the standardized data.
        saturation = size / max(trace, size)
        root = np.sqrt(saturation)
        for i in range(size):
            for j in range(size):
                covariance[i, j] *= saturation
                jacobian[i, j] *= root
            for k in range(weight_count):
                sensitivity[i, k] = next_sensitivity[i, k] * root


@kernel
def run_smoother(
    is_start: BoolArray,
    outlier_threshold: float,
    means: Float64Array,
    covariances: Float64Array,
    jacobians: Float64Array,
    gains: Float64Array,
    innovations: Float64Array,
    innovation_variances: Float64Array,
    smoothed_means: Float64Array,
    smoothed_variances: Float64Array,
) -> Float64Array:
    """Run the backward recursion of Bryson and Frazier on the records of `run_filter`.

    Return the sums of the squared disturbances (row 0) and of their expected values (row 1), for
    each process noise and then each observation noise.
    """
    size, width = means.shape[1], innovations.shape[1]
    adjoint, information = np.zeros((1, size)), np.zeros((size, size))
    vector, product = np.empty((1, size)), np.empty((size, size))
    transposed, sums = np.empty((size, size)), np.zeros((2, size + width))
    for t in range(len(means) - 1, -1, -1):
        for i in range(size):
            sums[0, i] += min(adjoint[0, i] ** 2, outlier_threshold * information[i, i])
            sums[1, i] += information[i, i]
            vector[0, i] = adjoint[0, i]
            for j in range(size):
                transposed[i, j] = jacobians[t, j, i]
        for i in range(size):
            adjoint[0, i] = _multiply_rows(transposed, i, vector, 0, size)
            for j in range(size):
                product[i, j] = _multiply_rows(transposed, i, information, j, size)
        for i in range(size):
            for j in range(i + 1):
                entry = _multiply_rows(product, i, transposed, j, size)
                information[i, j] = information[j, i] = entry
        gain, covariance = gains[t], covariances[t]
        for i in range(width - 1, -1, -1):
            if np.isnan(innovations[t, i]):
                continue
            for j in range(size):
                vector[0, j] = _multiply_rows(information, j, gain, i, size)
            precision = 1 / innovation_variances[t, i]
            disturbance = innovations[t, i] * precision - _multiply_rows(gain, i, adjoint, 0, size)
            expected_square = precision + _multiply_rows(gain, i, vector, 0, size)
            adjoint[0, i] += disturbance
            for j in range(size):
                information[i, j] -= vector[0, j]
                information[j, i] -= vector[0, j]
            information[i, i] += expected_square
            sums[0, size + i] += min(disturbance**2, outlier_threshold * expected_square)
            sums[1, size + i] += expected_square
        for i in range(size):
            smoothed_means[t, i] = means[t, i] + _multiply_rows(covariance, i, adjoint, 0, size)
            for j in range(size):
                vector[0, j] = _multiply_rows(information, j, covariance, i, size)
            reduction = _multiply_rows(covariance, i, vector, 0, size)
            smoothed_variances[t, i] = max(covariance[i, i] - reduction, 0.0)
        if is_start[t]:
            adjoint[:], information[:] = 0.0, 0.0
    return sums
