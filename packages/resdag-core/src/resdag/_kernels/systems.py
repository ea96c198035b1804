"""The time loops of `resdag.datasets`. They also run uncompiled, under `NUMBA_DISABLE_JIT`.

An integrator runs steps `start:stop` and updates its state in place. Each sample takes
`substep_count` steps of `h`, and the steps of the transient have negative indices.
"""

import numpy as np

from resdag._kernels.jit import Float64Array, inner_kernel, kernel

LORENZ, ROSSLER, LORENZ96 = range(3)


@inner_kernel
def _compute_derivative(
    system: int, parameters: Float64Array, x: Float64Array, derivative: Float64Array
) -> None:
    if system == LORENZ:
        derivative[0] = parameters[0] * (x[1] - x[0])
        derivative[1] = x[0] * (parameters[1] - x[2]) - x[1]
        derivative[2] = x[0] * x[1] - parameters[2] * x[2]
    elif system == ROSSLER:
        derivative[0] = -x[1] - x[2]
        derivative[1] = x[0] + parameters[0] * x[1]
        derivative[2] = parameters[1] + x[2] * (x[0] - parameters[2])
    else:
        for i in range(len(x)):  # negative indices wrap around
            derivative[i] = (x[i + 1 - len(x)] - x[i - 2]) * x[i - 1] - x[i] + parameters[0]


@kernel
def integrate_flow(
    system: int,
    parameters: Float64Array,
    x: Float64Array,
    h: float,
    substep_count: int,
    output: Float64Array,
    start: int,
    stop: int,
) -> None:
    """Integrate the state `x` by classical Runge-Kutta."""
    derivative, stage, increment = np.empty_like(x), np.empty_like(x), np.empty_like(x)
    for sample in range(start // substep_count, (stop - 1) // substep_count + 1):
        for _ in range(max(start, sample * substep_count), min(stop, (sample + 1) * substep_count)):
            for i in range(len(x)):
                stage[i], increment[i] = x[i], 0.0
            for weight, next_node in ((1.0, 0.5), (2.0, 0.5), (2.0, 1.0), (1.0, 0.0)):
                _compute_derivative(system, parameters, stage, derivative)
                for i in range(len(x)):
                    increment[i] += weight * derivative[i]
                    stage[i] = x[i] + next_node * h * derivative[i]
            for i in range(len(x)):
                x[i] += h / 6 * increment[i]
        for i in range(len(x) if sample >= 0 else 0):
            output[sample, i] = x[i]


@inner_kernel
def _compute_delay_term(
    parameters: Float64Array,
    values: Float64Array,
    slopes: Float64Array,
    index: int,
    offset: float,
    h: float,
) -> float:
    """Return `beta x / (1 + x**n)`, with `x` at `index + offset` by cubic Hermite interpolation."""
    u, i = offset - np.floor(offset), index + int(np.floor(offset))  # negative indices wrap around
    difference = values[i + 1] - values[i]
    correction = (1 - 2 * u) * difference + h * ((u - 1) * slopes[i] + u * slopes[i + 1])
    x = values[i] + u * (difference + (u - 1) * correction)
    return float(parameters[0] * x / (1 + x ** parameters[2]))


@kernel
def integrate_mackey_glass(
    parameters: Float64Array,
    state: Float64Array,
    history: Float64Array,
    delay: float,
    h: float,
    substep_count: int,
    output: Float64Array,
    start: int,
    stop: int,
) -> None:
    """Integrate by classical Runge-Kutta. `delay` is in steps of `h`.

    `history` holds ring buffers of values and slopes. `state` holds the value, the ring buffer
    index and the delay term, which is NaN before the first step.
    """
    gamma, values, slopes, buffer_size = parameters[1], history[0], history[1], history.shape[1]
    x, index, end_term = state[0], int(state[1]), state[2]
    if np.isnan(end_term):
        end_term = _compute_delay_term(parameters, values, slopes, index, -delay, h)
    for sample in range(start // substep_count, (stop - 1) // substep_count + 1):
        for _ in range(max(start, sample * substep_count), min(stop, (sample + 1) * substep_count)):
            start_term = end_term
            midpoint_term = _compute_delay_term(parameters, values, slopes, index, 0.5 - delay, h)
            end_term = _compute_delay_term(parameters, values, slopes, index, 1 - delay, h)
            k1 = start_term - gamma * x
            k2 = midpoint_term - gamma * (x + h / 2 * k1)
            k3 = midpoint_term - gamma * (x + h / 2 * k2)
            k4 = end_term - gamma * (x + h * k3)
            values[index], slopes[index] = x, k1
            x += h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            index = index + 1 if index + 1 < buffer_size else 0
        if sample >= 0:
            output[sample, 0] = x
    state[0], state[1], state[2] = x, index, end_term


@kernel
def iterate_henon(
    a: float, b: float, x: float, y: float, output: Float64Array, transient_count: int = 1000
) -> None:
    for sample in range(-transient_count, len(output)):
        x, y = 1 - a * x * x + y, b * x
        if sample >= 0:
            output[sample, 0], output[sample, 1] = x, y


@kernel
def iterate_narma(
    u: Float64Array, order: int, coefficients: Float64Array, apply_tanh: bool, y: Float64Array
) -> None:
    a, b, c, d = coefficients[0], coefficients[1], coefficients[2], coefficients[3]
    for t in range(order, len(u) - 1):
        window_sum = 0.0
        for lag in range(order):
            window_sum += y[t - lag]
        value = a * y[t] + b * y[t] * window_sum + c * u[t - order + 1] * u[t] + d
        y[t + 1] = np.tanh(value) if apply_tanh else value
