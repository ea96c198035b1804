"""Conversions between steps and Lyapunov times, and the exponents of the standard systems."""

import inspect

from resdag._checks import validate_positive

CANONICAL_LAMBDA_MAX = {"lorenz": 0.9056, "rossler": 0.0714}
"""The largest Lyapunov exponent per unit of time, by generator name, at default parameters."""

MACKEY_GLASS_LAMBDA = {17: 0.0051, 23: 0.0097, 30: 0.0071}
"""The largest Lyapunov exponent of the Mackey-Glass equation per unit of time, by delay `tau`."""


def lyapunov_time(lambda_max: float) -> float:
    """Compute the time in which a small perturbation grows by a factor of e.

    Args:
        lambda_max: Largest Lyapunov exponent, per unit of time.

    Returns:
        `1 / lambda_max`.

    Raises:
        ValueError: If `lambda_max` is not positive and finite.

    Example:
        >>> resdag.metrics.lyapunov_time(0.5)
        2.0
    """
    return 1 / validate_positive("lambda_max", lambda_max)


def steps_per_lyapunov_time(dt: float, lambda_max: float) -> float:
    """Compute the number of steps in one Lyapunov time.

    Args:
        dt: Sampling interval.
        lambda_max: Largest Lyapunov exponent, per unit of time.

    Returns:
        `1 / (dt * lambda_max)`.

    Raises:
        ValueError: If `dt` or `lambda_max` is not positive and finite.

    Example:
        >>> resdag.metrics.steps_per_lyapunov_time(dt=0.02, lambda_max=0.5)
        100.0
    """
    return 1 / (validate_positive("dt", dt) * validate_positive("lambda_max", lambda_max))


def steps_to_lyapunov(steps: float, dt: float, lambda_max: float) -> float:
    """Convert a duration from steps to Lyapunov times.

    Args:
        steps: Duration in steps.
        dt: Sampling interval.
        lambda_max: Largest Lyapunov exponent, per unit of time.

    Returns:
        `steps * dt * lambda_max`.

    Raises:
        ValueError: If `dt` or `lambda_max` is not positive and finite.

    Example:
        >>> round(resdag.metrics.steps_to_lyapunov(357, dt=0.02, lambda_max=0.9056), 2)
        6.47
    """
    return steps * validate_positive("dt", dt) * validate_positive("lambda_max", lambda_max)


def lyapunov_to_steps(lyap: float, dt: float, lambda_max: float) -> int:
    """Convert a duration from Lyapunov times to steps.

    Args:
        lyap: Duration in Lyapunov times.
        dt: Sampling interval.
        lambda_max: Largest Lyapunov exponent, per unit of time.

    Returns:
        `lyap / (dt * lambda_max)`, rounded to the nearest integer.

    Raises:
        ValueError: If `dt` or `lambda_max` is not positive and finite.

    Example:
        >>> resdag.metrics.lyapunov_to_steps(6.47, dt=0.02, lambda_max=0.9056)
        357
    """
    return round(float(lyap) * steps_per_lyapunov_time(dt, lambda_max))


def get_tabulated_exponent(dataset: str, tau: float | None = None) -> float:
    """Return the largest exponent of a generator at its default parameters, or raise `KeyError`."""
    name = str(dataset).casefold()
    if name == "mackey_glass":
        for delay, exponent in MACKEY_GLASS_LAMBDA.items():
            if delay == (17 if tau is None else tau):
                return exponent
        raise KeyError(f"No exponent is tabulated for tau={tau}, only {list(MACKEY_GLASS_LAMBDA)}")
    if name not in CANONICAL_LAMBDA_MAX:
        tabulated_names = [*CANONICAL_LAMBDA_MAX, "mackey_glass"]
        raise KeyError(
            f"No exponent is tabulated for {dataset!r}, only for {tabulated_names}. "
            "For a tsdynamics system, use resdag.dynamics.orbit(name, n).lambda_max"
        )
    if tau is not None:
        raise TypeError(f"tau applies to 'mackey_glass' only, not to {dataset!r}")
    return CANONICAL_LAMBDA_MAX[name]


def get_default_dt(dataset: str) -> float:
    """Return the sampling interval of a generator in `resdag.datasets`, or raise `KeyError`."""
    from resdag import datasets  # deferred, because it imports Numba

    if (name := str(dataset).casefold()) in datasets.__all__:
        parameters = inspect.signature(getattr(datasets, name)).parameters
        return float(parameters["dt"].default) if "dt" in parameters else 1.0
    raise KeyError(f"There is no dataset {dataset!r}; expected one of {datasets.__all__}")
