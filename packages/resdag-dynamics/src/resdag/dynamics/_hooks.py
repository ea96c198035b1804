"""The hook implementation behind `resdag.metrics.largest_lyapunov`."""

from torch import Tensor

from resdag.dynamics._attractor import DynamicalSystem
from resdag.dynamics.invariants import estimate_largest_exponent, lyapunov_spectrum
from resdag.plugins import hookimpl


@hookimpl
def resdag_largest_lyapunov(source: Tensor | DynamicalSystem, options: dict[str, object]) -> float:
    if isinstance(source, Tensor):
        return estimate_largest_exponent(source, **options)
    return float(lyapunov_spectrum(source, 1, **options)[0])
