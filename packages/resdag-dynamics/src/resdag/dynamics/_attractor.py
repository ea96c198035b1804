"""A system's attractor and characteristic period, from which all default durations are derived."""

import difflib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
import tsdynamics
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[np.float64]
type DynamicalSystem = (
    tsdynamics.ContinuousSystem
    | tsdynamics.DiscreteMap
    | tsdynamics.DelaySystem
    | tsdynamics.StochasticSystem
)
type SystemSpec = str | DynamicalSystem | type[DynamicalSystem]

_PILOT_SAMPLE_COUNT = 4000
_TRANSIENT_PERIODS = 100
_AVERAGING_PERIODS = {"ode": 5000, "dde": 1000, "map": 20_000}


class _DivergenceError(ValueError):
    """An orbit is unbounded, or its integration did not converge."""


@contextmanager
def _translate_convergence_errors(system: DynamicalSystem) -> Iterator[None]:
    try:
        yield
    except tsdynamics.errors.ConvergenceError as error:
        name = type(system).__name__
        raise _DivergenceError(
            f"{name} diverged; try another ic or other params.\n{error}"
        ) from error


def match_name(name: str, names: Sequence[str]) -> str:
    """Return the entry of `names` that equals `name` if case is ignored, or else `name`."""
    matches = (entry for entry in names if entry.casefold() == str(name).casefold())
    return name if name in names else next(matches, name)


def resolve_system(system: SystemSpec) -> DynamicalSystem:
    """Return a tsdynamics instance, given an instance, a class or a case-insensitive name."""
    if isinstance(system, str):
        names = tsdynamics.systems.names()
        if (system := match_name(system, names)) not in names:
            close_matches = difflib.get_close_matches(system.title(), names)
            raise ValueError(
                f"system must be one of system_names(), got {system!r}. "
                f"Close matches: {close_matches}"
            )
        system = tsdynamics.systems.get(system)
    system = system() if isinstance(system, type) else system
    base_classes = (
        tsdynamics.ContinuousSystem,
        tsdynamics.DiscreteMap,
        tsdynamics.DelaySystem,
        tsdynamics.StochasticSystem,
    )
    if not isinstance(system, base_classes):
        raise TypeError(
            f"system must be a tsdynamics system or its name, got {type(system).__name__}"
        )
    return system


def _integrate_system(
    system: DynamicalSystem,
    ic: ArrayLike | None,
    steps: int,
    dt: float,
    seed: int,
    **options: object,
) -> Array:
    """Return a trajectory of shape `(steps, variables)`."""
    duration = (steps,) if system.family == "map" else (steps * dt, dt)
    with _translate_convergence_errors(system):
        values = np.asarray(system.run(*duration, ic=ic, seed=seed, **options).y, float)[:steps]
        if not np.abs(values).max() < 1e12:
            raise tsdynamics.errors.ConvergenceError("The orbit's magnitude is not below 1e12")
    return values


def _run_pilot(system: DynamicalSystem, ic: ArrayLike | None, seed: int) -> tuple[Array, float]:
    """Return post-transient points, and the period of the variable with the most mean crossings."""
    if system.family == "map":
        return _integrate_system(system, ic, _PILOT_SAMPLE_COUNT, 1, seed, transient=1000), 10
    dt = 0.02
    tolerances = {"rtol": 1e-6, "atol": 1e-9} if system.family == "dde" else {}
    for _ in range(5):
        transient = _PILOT_SAMPLE_COUNT * dt
        points = _integrate_system(
            system, ic, _PILOT_SAMPLE_COUNT, dt, seed, transient=transient, **tolerances
        )
        is_varying = np.ptp(points, axis=0) > 1e-6 * (1e-2 + np.abs(points).max(0))
        crossing_count = (np.diff(points > points.mean(0), axis=0).sum(0) * is_varying).max()
        if not is_varying.any() or system.family == "sde":  # no characteristic period exists
            return points, 40 * dt
        samples_per_period = 2 * _PILOT_SAMPLE_COUNT / max(crossing_count, 10)
        period = samples_per_period * dt
        if 10 <= samples_per_period <= 80:
            break
        dt = period / 30
    return points, period


@dataclass(frozen=True, eq=False)
class Attractor:
    """Sample points and the characteristic period of one attractor of `system`."""

    system: DynamicalSystem
    points: Array
    period: float
    initial_conditions: Array  # values of `ic` in the basin of attraction

    @classmethod
    def from_system(
        cls,
        system: SystemSpec,
        params: Mapping[str, object] | None = None,
        ic: ArrayLike | None = None,
    ) -> Self:
        """Find the attractor deterministically. Seeds apply only if the system defines no `ic`."""
        instance = resolve_system(system)
        instance = instance.with_params(**params) if params else instance
        for seed in range(1, 8) if ic is None else ():
            with suppress(_DivergenceError):
                return cls._from_pilot_run(instance.copy(), None, seed)
        return cls._from_pilot_run(instance.copy(), ic, 0)

    @classmethod
    def _from_pilot_run(cls, system: DynamicalSystem, ic: ArrayLike | None, seed: int) -> Self:
        points, period = _run_pilot(system, ic, seed)
        if system.family != "dde":
            return cls(system, points, period, points)
        # For a DDE, `ic` is a constant history, which may diverge even at a value on the orbit.
        first_point = _integrate_system(system, ic, 1, period / 40, seed)
        return cls(system, points, period, first_point + 1e-3 * (points - points.mean(0)))

    @property
    def name(self) -> str:
        return type(self.system).__name__

    @property
    def time_variable_mask(self) -> NDArray[np.bool_]:
        """True for each variable that changes at a constant rate."""
        increments = np.diff(self.points, axis=0)
        return np.asarray(np.ptp(increments, axis=0) < 1e-6 * np.abs(increments[0]))

    def estimate_dt(self) -> float:
        """Return 1/40 of the period, or less if that would undersample spikes or bursts."""
        dt = self.period / 40
        for _ in range(5 if self.system.family == "ode" else 0):
            pilot = _integrate_system(self.system, self.points[-1], 2000, dt, 0)
            if (np.diff(pilot, axis=0).std(0) <= 0.7 * pilot.std(0) + 1e-6).all():
                break
            dt /= 2
        return float(f"{dt:.2g}")

    def sample_trajectory(self, steps: int, dt: float, rng: np.random.Generator) -> Array:
        """Return `(steps, variables)` values, from a random point of the attractor."""
        ic, seed = np.asarray(rng.choice(self.initial_conditions)), int(rng.integers(2**31))
        ic = ic + 1e-6 * self.points.std(0) * rng.standard_normal(len(ic))
        transient = _TRANSIENT_PERIODS * self.period
        integrate = partial(
            _integrate_system, self.system, ic, steps, dt, seed, transient=transient
        )
        with suppress(_DivergenceError):
            if self.system.family == "ode":
                # With max_step=dt, each sample is a smooth function of the previous one.
                return integrate(solver="dop853", rtol=1e-13, atol=1e-15, max_step=dt)
            return integrate(rtol=1e-10, atol=1e-12) if self.system.family == "dde" else integrate()
        values = integrate()
        warnings.warn(
            f"{self.name} cannot be integrated at strict tolerances, as its equations may be "
            "discontinuous. The default tolerances of tsdynamics were used.",
            RuntimeWarning,
            stacklevel=4,
        )
        return values

    @cached_property
    def lambda_max(self) -> float:
        return float(self.compute_exponents(1)[0])

    def compute_exponents(self, k: int | None, **options: object) -> Array:
        """Return the `k` leading exponents. `options` override the defaults passed to tsdynamics."""
        system, period = self.system, self.period
        if system.family not in _AVERAGING_PERIODS:
            raise ValueError(
                f"{self.name} is stochastic, so tsdynamics computes no exponent for it"
            )
        duration = _AVERAGING_PERIODS[system.family] * period
        defaults: dict[str, object] = {"ic": self.initial_conditions[-1], "transient": 20 * period}
        if system.family == "ode":
            defaults |= {"final_time": duration, "dt": period / 8}
        elif system.family == "dde":  # dt discretizes the history, and must divide the delay
            delay = max(system._delays())
            defaults |= {"final_time": duration, "dt": delay / math.ceil(100 * delay / period)}
        elif "steps" not in options:
            defaults["n"] = duration
        with _translate_convergence_errors(system):
            spectrum = tsdynamics.analysis.lyapunov_spectrum(system, k=k, **defaults | options)
            if spectrum.unbounded:
                raise tsdynamics.errors.ConvergenceError("The orbit is unbounded")
        return np.array(spectrum, float)
