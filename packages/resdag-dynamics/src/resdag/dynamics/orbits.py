"""Trajectories on the attractor of any tsdynamics system."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
import tsdynamics
from numpy.typing import ArrayLike
from torch import Tensor

from resdag._checks import validate_integer, validate_positive
from resdag._memory import require_memory
from resdag.dynamics._attractor import Attractor, SystemSpec
from resdag.weights import WeightSource


@dataclass(frozen=True, eq=False)
class Orbit:
    """A sampled trajectory, as returned by `orbit`.

    Attributes:
        name: Class name of the system.
        series: Values of shape `(1, time, features)`.
        dt: Sampling interval.
        variables: Name of each feature.
        _attractor: Internal data from which `lambda_max` is computed.

    Example:
        >>> henon = resdag.dynamics.orbit("Henon", 100, seed=0)
        >>> henon.variables, round(henon.lambda_max, 1)
        (('x', 'y'), 0.4)
    """

    name: str
    series: Tensor = field(repr=False)
    dt: float
    variables: tuple[str, ...]
    _attractor: Attractor = field(repr=False)

    @property
    def lambda_max(self) -> float:
        """The largest Lyapunov exponent per unit of time, computed on first access."""
        return self._attractor.lambda_max


def system_names(family: str | None = None) -> list[str]:
    """List the systems in the tsdynamics catalogue.

    Args:
        family: `"ode"`, `"map"`, `"dde"` or `"sde"`. None selects all systems.

    Returns:
        Names that `orbit` accepts.

    Raises:
        ValueError: If `family` is unknown.

    Example:
        >>> "Henon" in resdag.dynamics.system_names("map")
        True
    """
    if family not in (None, "ode", "map", "dde", "sde"):
        raise ValueError(f"family must be 'ode', 'map', 'dde' or 'sde', got {family!r}")
    systems = tsdynamics.systems
    return [name for name in systems.names() if family in (None, systems.get(name)().family)]


def orbit(
    system: SystemSpec,
    n_timesteps: int,
    dt: float | None = None,
    *,
    params: Mapping[str, object] | None = None,
    ic: ArrayLike | None = None,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
) -> Orbit:
    """Integrate a flow, map or delay equation on its attractor.

    Variables that are linear in time, such as the phase of a forcing term, are omitted.

    Args:
        system: A tsdynamics system, its class or its case-insensitive name.
        n_timesteps: Number of samples.
        dt: Sampling interval, which is 1 for a map. The default gives about 40 samples per period
            of the fastest oscillation.
        params: Overrides of the system's parameters, by name.
        ic: Initial condition, which selects the attractor if there are several.
        seed: Selects the starting point on the attractor. None uses torch's global generator.
        dtype: Defaults to float64. Rounding to float32 shortens valid times by about a third.

    Returns:
        The series, with its sampling interval and variable names.

    Raises:
        TypeError: If `system` is not a tsdynamics system, class or name.
        ValueError: If the name, a parameter or `dt` is invalid, or the system diverges.

    Example:
        >>> resdag.dynamics.orbit("Henon", 100, params={"a": 1.3}, seed=0).series.shape
        torch.Size([1, 100, 2])
    """
    steps = validate_integer("n_timesteps", n_timesteps)
    attractor = Attractor.from_system(system, params, ic)
    return sample_orbit(attractor, steps, resolve_dt(attractor, dt), seed, dtype)


def resolve_dt(attractor: Attractor, dt: float | None) -> float:
    """Validate `dt`, or return the default sampling interval if it is None."""
    if attractor.system.family == "map":
        if dt not in (None, 1):
            raise ValueError(f"{attractor.name} is a map, so dt must be 1, got {dt!r}")
        return 1.0
    return attractor.estimate_dt() if dt is None else validate_positive("dt", dt)


def sample_orbit(
    attractor: Attractor, steps: int, dt: float, seed: int | None, dtype: torch.dtype | None
) -> Orbit:
    """Sample a trajectory on `attractor`, without its time variables."""
    system, column_indices = attractor.system, np.flatnonzero(~attractor.time_variable_mask)
    require_memory(f"An orbit of {steps} steps", 24 * steps * (system.dim + 1))
    values = attractor.sample_trajectory(steps, dt, WeightSource(seed).rng).take(column_indices, 1)
    series = torch.from_numpy(values)[None].to(dtype or torch.float64)
    variables = tuple(system.variables[index] for index in column_indices)
    return Orbit(attractor.name, series, dt, variables, attractor)
