"""The systems of tsdynamics as data and as benchmarks."""

from resdag.dynamics.invariants import attractor_dimension, lyapunov_spectrum
from resdag.dynamics.orbits import Orbit, orbit, system_names
from resdag.dynamics.survey import Survey, score_systems

__all__ = [
    "Orbit",
    "Survey",
    "attractor_dimension",
    "lyapunov_spectrum",
    "orbit",
    "score_systems",
    "system_names",
]
