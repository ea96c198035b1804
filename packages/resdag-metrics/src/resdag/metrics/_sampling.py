"""A check that a series from a standard generator has that generator's default sampling interval."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from resdag.metrics._scales import compute_channel_scale, compute_channel_std


class _RateBounds(NamedTuple):
    """Bounds on the RMS change per step, in standard deviations, from the slowest channel up.

    They hold in every window of the default trajectory. A short window has a smaller standard
    deviation, which raises its upper bounds by `window_steps / length`.
    """

    lower: tuple[float, ...]
    upper: tuple[float, ...]
    window_steps: float


_RATE_BOUNDS = {
    "lorenz": _RateBounds((0.05, 0.08, 0.11), (0.24, 0.25, 0.26), 20),
    "rossler": _RateBounds((0.035, 0.035, 0.035), (0.075, 0.085, 0.22), 50),
    "mackey_glass": _RateBounds((0.074,), (0.19,), 30),
}
_MIN_LENGTH = 20
_STANDARD_ERROR_COUNT = 5


def check_sampling_interval(truth: Tensor, dataset: str, dt: float) -> None:
    """Raise `ValueError` if `truth` varies clearly slower or faster than `dataset` does at `dt`."""
    bounds, length = _RATE_BOUNDS.get(str(dataset).casefold()), truth.shape[1]
    is_varying = compute_channel_std(truth) > 0
    if bounds is None or length < _MIN_LENGTH or not is_varying.any():
        return
    values = (truth / compute_channel_scale(truth))[..., is_varying].cpu()
    one_step, two_steps = (
        (values[:, lag:] - values[:, :-lag]).square().mean((0, 1)) for lag in (1, 2)
    )
    # A smooth signal has `two_steps = 4 * one_step`, and observation noise adds equally to both.
    margin = _STANDARD_ERROR_COUNT * one_step.clamp(max=2) / math.sqrt(len(values) * length)
    min_rates = ((two_steps - one_step - margin).clamp(min=0) / 3).sqrt().sort().values
    max_rates = one_step.sqrt().sort().values
    lower, upper = torch.tensor(bounds.lower), torch.tensor(bounds.upper)
    if len(max_rates) != len(lower):  # the channels cannot be identified, so all must disagree
        max_rates, lower, min_rates, upper = max_rates[-1], lower[0], min_rates[0], upper[-1]
    is_slow = bool((max_rates < lower).any())
    if is_slow or (min_rates > upper + bounds.window_steps / length).any():
        raise ValueError(
            f"truth must be sampled at dt={dt}, the default of dataset={dataset!r}, but it varies "
            f"too {'slowly' if is_slow else 'quickly'} from step to step for that. Pass its dt."
        )
