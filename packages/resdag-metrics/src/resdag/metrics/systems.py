"""The largest Lyapunov exponent of a dataset generator, a series or a dynamical system."""

from typing import Any

from torch import Tensor

from resdag._checks import check_finite, validate_positive
from resdag._wheels import load_add_on_hooks
from resdag.metrics._series import read_series
from resdag.metrics.units import get_tabulated_exponent


def largest_lyapunov(
    source: Any, *, dt: float | None = None, from_: str | None = None, **options: Any
) -> float:
    """Look up, estimate or integrate the largest Lyapunov exponent.

    Args:
        source: A generator name to look up (case-insensitive), a series to estimate from, or a
            tsdynamics system to integrate.
        dt: Sampling interval. Required for a series, and passed to tsdynamics for a system.
        from_: Must be `"data"` for a series, and None otherwise.
        **options: For `"mackey_glass"`, `tau`. For a series, arguments of tsdynamics'
            `lyapunov_from_data`, such as `method` and `fit`. For a system, arguments of its
            `lyapunov_spectrum`, such as `final_time` and `transient`.

    Returns:
        The exponent per unit of time.

    Raises:
        KeyError: If no exponent is tabulated for the name.
        TypeError: If a series is passed without `from_="data"`, or an option does not apply.
        ValueError: If a series is not finite, or is passed without `dt`.
        ImportError: If `source` is not a name and resdag-dynamics is not installed.

    Example:
        >>> resdag.metrics.largest_lyapunov("mackey_glass", tau=23)
        0.0097
    """
    if from_ not in (None, "data"):
        raise ValueError(f"from_ must be None or 'data', got {from_!r}")
    if dt is not None:
        dt = validate_positive("dt", dt)
    if isinstance(source, str):
        if from_ or options.keys() - {"tau"}:
            keywords = [*options, "from_"] if from_ else list(options)
            raise TypeError(
                f"A generator name accepts only the keywords tau and dt, got {keywords}"
            )
        return get_tabulated_exponent(source, **options)
    if from_ == "data":
        if dt is None:
            raise ValueError("from_='data' needs dt, the sampling interval, got None")
        source = read_series("source", source)
        check_finite("source", source)
    elif isinstance(source, Tensor | list | tuple) or hasattr(type(source), "__array__"):
        raise TypeError(
            f"source must be a generator name or a tsdynamics system, got {type(source).__name__}. "
            "For a less accurate estimate from a series, pass from_='data' and dt"
        )
    options = options if dt is None else options | {"dt": dt}
    hook = load_add_on_hooks("dynamics").resdag_largest_lyapunov
    return float(hook(source=source, options=options)[0])
