"""Flows, maps and a delay equation."""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag._checks import validate_integer, validate_positive
from resdag._kernels import systems as kernels
from resdag._memory import require_memory
from resdag.datasets._series import (
    IntegrationPlan,
    convert_series,
    plan_integration,
    prepare_series,
    run_in_slices,
)


def _run_integrator(
    integrator: partial[None], plan: IntegrationPlan, series: NDArray[np.float64]
) -> None:
    h, substep_count, transient_count = plan
    start, stop = -transient_count * substep_count, len(series) * substep_count
    run_in_slices(partial(integrator, h, substep_count, series), start, stop, series.shape[1])


def lorenz(
    n_timesteps: int,
    dt: float = 0.02,
    sigma: float = 10.0,
    rho: float = 28.0,
    beta: float = 8 / 3,
    *,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Integrate the Lorenz (1963) system.

    The equations are `x' = sigma (y - x)`, `y' = x (rho - z) - y` and `z' = x y - beta z`.

    Args:
        n_timesteps: Number of samples, at least 1.
        dt: Time between samples.
        sigma: Prandtl number.
        rho: Rayleigh number, relative to its critical value.
        beta: Geometric factor.
        seed: Seed of the initial state. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype of the result. Defaults to torch's default dtype.

    Returns:
        A tensor of shape `(1, n_timesteps, 3)`, without the initial transient.

    Raises:
        ValueError: If `n_timesteps < 1`, `dt` is not positive, or the system diverges.

    Example:
        >>> resdag.datasets.lorenz(100, seed=0).shape
        torch.Size([1, 100, 3])
    """
    series, rng = prepare_series(n_timesteps, 3, seed)
    parameters, initial_state = np.array([sigma, rho, beta], float), rng.normal((1, 1, 20), 1)
    integrator = partial(kernels.integrate_flow, kernels.LORENZ, parameters, initial_state)
    _run_integrator(integrator, plan_integration(len(series), dt, 0.002, 50), series)
    return convert_series(series, dtype)


def rossler(
    n_timesteps: int,
    dt: float = 0.05,
    a: float = 0.2,
    b: float = 0.2,
    c: float = 5.7,
    *,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Integrate the Rössler (1976) system.

    The equations are `x' = -y - z`, `y' = x + a y` and `z' = b + z (x - c)`.

    Args:
        n_timesteps: Number of samples, at least 1.
        dt: Time between samples.
        a: Coefficient of `y` in `y'`.
        b: Constant term of `z'`.
        c: Value of `x` above which `z` grows exponentially.
        seed: Seed of the initial state. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype of the result. Defaults to torch's default dtype.

    Returns:
        A tensor of shape `(1, n_timesteps, 3)`, without the initial transient.

    Raises:
        ValueError: If `n_timesteps < 1`, `dt` is not positive, or the system diverges.

    Example:
        >>> resdag.datasets.rossler(100, seed=0).shape
        torch.Size([1, 100, 3])
    """
    series, rng = prepare_series(n_timesteps, 3, seed)
    parameters, initial_state = np.array([a, b, c], float), rng.uniform((-5, -5, 0), (-2, -2, 0.1))
    integrator = partial(kernels.integrate_flow, kernels.ROSSLER, parameters, initial_state)
    _run_integrator(integrator, plan_integration(len(series), dt, 0.01, 300), series)
    return convert_series(series, dtype)


def lorenz96(
    n_timesteps: int,
    dt: float = 0.05,
    n_variables: int = 40,
    forcing: float = 8.0,
    *,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Integrate the Lorenz (1996) system.

    The equations are `x[i]' = (x[i+1] - x[i-2]) x[i-1] - x[i] + forcing`, with cyclic indices.

    Args:
        n_timesteps: Number of samples, at least 1.
        dt: Time between samples.
        n_variables: Number of variables.
        forcing: Constant forcing term.
        seed: Seed of the initial state. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype of the result. Defaults to torch's default dtype.

    Returns:
        A tensor of shape `(1, n_timesteps, n_variables)`, without the initial transient.

    Raises:
        ValueError: If `n_timesteps < 1`, `n_variables < 4`, `dt` is not positive, or the system
            diverges.

    Example:
        >>> resdag.datasets.lorenz96(100, seed=0).shape
        torch.Size([1, 100, 40])
    """
    n_variables = validate_integer("n_variables", n_variables, 4)
    series, rng = prepare_series(n_timesteps, n_variables, seed, 32 * n_variables)
    parameters, initial_state = np.array([forcing], float), rng.normal(forcing, 1, n_variables)
    integrator = partial(kernels.integrate_flow, kernels.LORENZ96, parameters, initial_state)
    _run_integrator(integrator, plan_integration(len(series), dt, 0.005, 30), series)
    return convert_series(series, dtype)


def mackey_glass(
    n_timesteps: int,
    dt: float = 1.0,
    tau: float = 17.0,
    beta: float = 0.2,
    gamma: float = 0.1,
    n: float = 10.0,
    *,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Integrate the delay differential equation of Mackey and Glass (1977).

    The equation is `x' = beta x(t - tau) / (1 + x(t - tau)^n) - gamma x`.

    Args:
        n_timesteps: Number of samples, at least 1.
        dt: Time between samples.
        tau: Delay, in the same units as `dt`.
        beta: Production rate.
        gamma: Decay rate.
        n: Exponent of the nonlinearity.
        seed: Seed of the initial state. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype of the result. Defaults to torch's default dtype.

    Returns:
        A tensor of shape `(1, n_timesteps, 1)`, without the initial transient.

    Raises:
        ValueError: If `n_timesteps < 1`, `dt` or `tau` is not positive, or the system diverges.

    Example:
        >>> resdag.datasets.mackey_glass(100, seed=0).shape
        torch.Size([1, 100, 1])
    """
    series, rng = prepare_series(n_timesteps, 1, seed)
    max_step = min(0.1, validate_positive("tau", tau) / 4)
    plan = plan_integration(len(series), dt, max_step, 100 * tau)
    buffer_size = int(delay := tau / plan.h) + 3
    require_memory(f"A delay of tau={tau} at dt={dt}", 16 * buffer_size + 12 * len(series))
    parameters, initial_value = np.array([beta, gamma, n], float), rng.uniform(0.5, 1.3)
    state, history = np.array([initial_value, 0, math.nan]), np.zeros((2, buffer_size))
    history[0] = initial_value
    integrator = partial(kernels.integrate_mackey_glass, parameters, state, history, delay)
    _run_integrator(integrator, plan, series)
    return convert_series(series, dtype)


def henon(
    n_timesteps: int,
    a: float = 1.4,
    b: float = 0.3,
    *,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Iterate the Hénon (1976) map `(x, y) -> (1 - a x^2 + y, b x)`.

    Args:
        n_timesteps: Number of samples, at least 1.
        a: Coefficient of the quadratic term.
        b: Contraction factor.
        seed: Seed of the initial state. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype of the result. Defaults to torch's default dtype.

    Returns:
        A tensor of shape `(1, n_timesteps, 2)`, without the initial transient.

    Raises:
        ValueError: If `n_timesteps < 1`, or the system diverges.

    Example:
        >>> resdag.datasets.henon(100, seed=0).shape
        torch.Size([1, 100, 2])
    """
    series, rng = prepare_series(n_timesteps, 2, seed)

    def iterate_map(start: int, stop: int) -> None:
        x, y = series[start - 1] if start else rng.uniform(0, 0.1, 2)
        kernels.iterate_henon(float(a), float(b), x, y, series[start:stop], 0 if start else 1000)

    run_in_slices(iterate_map, 0, len(series), 2)
    return convert_series(series, dtype)


def narma(
    n_timesteps: int, order: int = 10, *, seed: int | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Generate the inputs and targets of the NARMA task (Atiya and Parlos 2000).

    The input `u` is uniform on [0, 0.5]. The target paired with `u[t]` is
    `y[t+1] = 0.3 y[t] + 0.05 y[t] (y[t] + ... + y[t-order+1]) + 1.5 u[t-order+1] u[t] + 0.1`.

    Above order 10 this diverges, so the constant term is 0.01 and tanh is applied (Rodan and Tiňo
    2011). Above order 20 that saturates, so 0.05 becomes `1 / order`. At order 10 it diverges for
    rare inputs, which are redrawn.

    Args:
        n_timesteps: Number of samples, at least 1.
        order: Number of past steps in the recurrence.
        seed: Seed of the inputs. If None, it is drawn from torch's global generator.
        dtype: Floating-point dtype of the result. Defaults to torch's default dtype.

    Returns:
        `(inputs, targets)`, each of shape `(1, n_timesteps, 1)`.

    Raises:
        ValueError: If `n_timesteps < 1` or `order < 1`.

    Example:
        >>> inputs, targets = resdag.datasets.narma(100, seed=0)
        >>> inputs.shape, targets.shape
        (torch.Size([1, 100, 1]), torch.Size([1, 100, 1]))
    """
    transient_count, apply_tanh = 200 + validate_integer("order", order), order > 10
    sample_count = validate_integer("n_timesteps", n_timesteps) + transient_count + 1
    targets, rng = prepare_series(sample_count, 1, seed, 12 * sample_count)
    u, y = np.empty(sample_count), targets[:, 0]
    coefficients = np.array([0.3, 1 / max(order, 20), 1.5, 0.01 if apply_tanh else 0.1])

    def initialize_samples(start: int, stop: int) -> None:
        u[start:stop], y[start:stop] = rng.uniform(0, 0.5, stop - start), 0

    def iterate_recurrence(start: int, stop: int) -> None:
        window = slice(start, stop + order + 1)
        kernels.iterate_narma(u[window], order, coefficients, apply_tanh, y[window])

    run_in_slices(initialize_samples, 0, sample_count, 1)
    start = 0
    while start < len(u) - order - 1:
        chunk = slice(start, start + order + 2000)
        run_in_slices(iterate_recurrence, start, start + 1999, 1 + order // 4)
        if (y[chunk] < 1.2).all():
            start += 1000
        else:
            redrawn = slice(start + order + 1, chunk.stop)
            u[redrawn] = rng.uniform(0, 0.5, len(u[redrawn]))
    inputs = convert_series(u[transient_count:-1, None], dtype)
    return inputs, convert_series(targets[transient_count + 1 :], dtype)
