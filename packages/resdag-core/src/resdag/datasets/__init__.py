"""Generators of standard series, as `(1, n_timesteps, features)` tensors on the attractor.

Values are not normalized. They are computed in float64 and then cast to `dtype`.
"""

from resdag.datasets.fields import kuramoto_sivashinsky
from resdag.datasets.systems import henon, lorenz, lorenz96, mackey_glass, narma, rossler

__all__ = [
    "henon",
    "kuramoto_sivashinsky",
    "lorenz",
    "lorenz96",
    "mackey_glass",
    "narma",
    "rossler",
]
