"""A search space, written as a dict of ranges, choices and fixed values."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from types import NoneType
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from resdag._checks import validate_positive

DEFAULT_SPACE = {
    "spectral_radius": (0.05, 1.5, "log"),
    "leak_rate": (0.05, 1.0),
    "feedback_scale": (0.01, 3.0, "log"),
    "bias_scale": (0.05, 3.0, "log"),
}
DEFAULT_ALPHAS = CategoricalDistribution([10.0**power for power in range(-18, 3, 2)])


def parse_space(
    space: Mapping[str, object],
) -> tuple[dict[str, BaseDistribution], dict[str, object]]:
    """Return the distributions of the searched parameters, and the values of the fixed ones."""
    distributions, fixed_parameters = {}, {}
    for name, entry in space.items():
        if not isinstance(entry, tuple | list | range | np.ndarray | BaseDistribution):
            fixed_parameters[name] = entry
            continue
        try:
            distributions[name] = _parse_distribution(entry)
        except ValueError as error:
            raise ValueError(f"space[{name!r}] is {entry!r}: {error}") from None
    return distributions, fixed_parameters


def _parse_distribution(entry: BaseDistribution | Iterable[Any]) -> BaseDistribution:
    if isinstance(entry, BaseDistribution):
        return entry
    if not isinstance(entry, tuple):
        choices = [x.item() if isinstance(x, np.generic) else x for x in entry]
        if not all(isinstance(x, NoneType | int | float | str) for x in choices):
            raise ValueError(
                "a study can store only numbers, strings and None as choices. Use names as choices, "
                "and map them to objects in build."
            )
        return CategoricalDistribution(choices)
    bounds = [x for x in entry[:2] if isinstance(x, Real) and math.isfinite(x)]
    if len(bounds) < 2 or entry[2:] not in ((), ("log",)):
        raise ValueError(
            "a tuple must be (low, high) or (low, high, 'log'). Pass choices as a list, and bind a "
            "fixed tuple with functools.partial."
        )
    low, high, is_log = entry[0], entry[1], len(entry) == 3
    if all(isinstance(x, Integral) for x in bounds):
        return IntDistribution(int(low), int(high), log=is_log)
    return FloatDistribution(low, high, log=is_log)


def get_example_value(distribution: Any) -> object:
    """Return one value of an Optuna distribution, to validate `build` before the first trial."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[0]
    if isinstance(distribution, IntDistribution) or distribution.log or distribution.step:
        return distribution.low
    return (distribution.low + distribution.high) / 2


def build_alpha_grid(entry: Any) -> list[float]:
    """Return the ascending alphas to sweep: the choices, a fixed value, or one per decade."""
    if isinstance(entry, CategoricalDistribution):
        return sorted(validate_positive("alpha", x, allow_zero=True) for x in entry.choices)
    if not isinstance(entry, IntDistribution | FloatDistribution):
        return [validate_positive("alpha", entry, allow_zero=True)]
    decades = math.log10(entry.high / validate_positive("The lower bound of alpha", entry.low))
    return np.geomspace(entry.low, entry.high, math.ceil(decades - 1e-9) + 1).tolist()
