"""Allocation, seeding and output conversion for all generators."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resdag._checks import validate_integer, validate_positive
from resdag._memory import require_memory
from resdag._threads import iterate_slices
from resdag.weights import WeightSource

_MAX_STEP_COUNT = 10**12
_INITIAL_SLICE_SIZE = 10_000  # updates of one variable: 0.1 s if the kernel is not compiled


class IntegrationPlan(NamedTuple):
    """The step size `h`, the steps per sample, and the samples to discard."""

    h: float
    substep_count: int
    transient_count: int


def plan_integration(
    n_timesteps: int, dt: float, max_step: float, transient_time: float
) -> IntegrationPlan:
    """Divide `dt` into steps of at most `max_step`, and check the total number of steps."""
    substeps = validate_positive("dt", dt) / max_step
    if (step_count := max(1, substeps) * (n_timesteps + transient_time / dt)) > _MAX_STEP_COUNT:
        raise ValueError(
            f"n_timesteps={n_timesteps} at dt={dt} needs {step_count:.1e} integration steps, "
            f"including the transient; the limit is {_MAX_STEP_COUNT:.0e}"
        )
    substep_count = max(1, math.ceil(substeps - 1e-9))
    return IntegrationPlan(dt / substep_count, substep_count, math.ceil(transient_time / dt))


def run_in_slices(
    run_steps: Callable[[int, int], object], start: int, stop: int, step_size: int
) -> None:
    """Call `run_steps` on slices of `start:stop`. Each step updates `step_size` variables."""
    with np.errstate(all="ignore"):  # `convert_series` reports divergence
        for bounds in iterate_slices(start, stop, _INITIAL_SLICE_SIZE // step_size):
            run_steps(*bounds)


def prepare_series(
    n_timesteps: int, feature_count: int, seed: int | None, workspace_bytes: int = 0
) -> tuple[NDArray[np.float64], np.random.Generator]:
    """Return an uninitialized output array and a random generator for the initial state."""
    shape = validate_integer("n_timesteps", n_timesteps), feature_count
    require_memory(f"A series of shape {shape}", 12 * shape[0] * feature_count + workspace_bytes)
    return np.empty(shape), WeightSource(seed).rng


def convert_series(series: NDArray[np.float64], dtype: torch.dtype | None) -> Tensor:
    """Check that `series` is finite, and return it as a tensor with a batch axis."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch dtype, got {dtype!r}")
    source, dtype = torch.from_numpy(series), dtype or torch.get_default_dtype()
    result = source if dtype == source.dtype else torch.empty_like(source, dtype=dtype)
    for start, stop in iterate_slices(0, len(series), 2**22 // series.shape[1]):
        if not np.isfinite(series[start:stop]).all():
            raise ValueError(
                "The system diverged: it has no bounded attractor with these parameters"
            )
        result[start:stop] = source[start:stop]
    return result[None]
