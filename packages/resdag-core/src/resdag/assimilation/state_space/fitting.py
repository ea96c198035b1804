"""Training of a state-space model in the units of the data."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from resdag._checks import check_sequence, convert_to_tuple, validate_integer
from resdag.assimilation.observations import read_observations
from resdag.assimilation.state_space.cell import StateSpaceCell
from resdag.assimilation.state_space.filtering import Dataset, Scaling
from resdag.assimilation.state_space.training import Trainer
from resdag.core import ESNModel, reservoir_input
from resdag.layers import BaseReservoirLayer
from resdag.weights import WeightSource

MAX_INPUT_SIZE = 16  # of the states and drivers: the cost of an iteration is cubic in it
_MIN_TRANSITION_COUNT = 100


def fit_state_space(
    series: Tensor | Sequence[Tensor],
    drivers: Tensor | Sequence[Tensor] | None = None,
    *,
    latent_size: int | None = None,
    seed: int | None = None,
) -> ESNModel:
    """Fit a small nonlinear state-space model by maximizing its Kalman filter's likelihood.

    The state is the noise-free sample, followed by latent states. Its increment is a network with
    one layer of 30 to 54 units. This suits a low-dimensional system with a few thousand samples.

    Args:
        series: Observations of shape `(batch, time, features)`, with NaN for any missing value, or
            a list of such tensors. Each batch member is an independent run.
        drivers: One driver tensor for each tensor of `series`. As for `ESNTrainer`, its step `t`
            affects the sample at `t + 1`.
        latent_size: The number of unobserved states. None selects it, and 0 means that `series`
            is the whole state.
        seed: Seed of the initial weights. None draws one from torch's global generator.

    Returns:
        A model with the dtype and device of `series`. It contains its extended Kalman filter, so
        `warmup` and `forecast` filter the samples that they read. In float32, the filter assumes
        noise of at least 0.1% of the standard deviation.

    Raises:
        ValueError: If a shape is wrong, a value is infinite, a driver is NaN, a channel has fewer
            than 100 observations after the first sample of each run, or the states and drivers
            have more than 16 features together.

    Example:
        >>> truth = resdag.datasets.henon(400, seed=0, dtype=torch.float64)
        >>> noisy = truth + 0.003 * torch.randn_like(truth)
        >>> model = resdag.assimilation.fit_state_space(noisy[:, :397], seed=0)
        >>> forecast = model.forecast(noisy[:, :397], horizon=3)
        >>> torch.allclose(forecast, truth[:, 397:], atol=0.05)
        True
    """
    batches, driver_batches = convert_to_tuple(series), convert_to_tuple(drivers)
    if not batches or len(driver_batches) not in (0, len(batches)):
        raise ValueError(
            "series must have at least one tensor, and drivers none or as many, got "
            f"{len(batches)} and {len(driver_batches)}"
        )
    inputs = [[x, *driver_batches[index : index + 1]] for index, x in enumerate(batches)]
    widths = [
        check_sequence(*pair)[2] for pair in zip(("series", "drivers"), inputs[0], strict=False)
    ]
    if not batches[0].is_floating_point():
        raise ValueError(f"series must have a floating-point dtype, got {batches[0].dtype}")
    if latent_size is not None:
        latent_size = validate_integer("latent_size", latent_size, 0)
    if (input_size := sum(widths) + (latent_size or 0)) > MAX_INPUT_SIZE:
        raise ValueError(
            f"series, drivers and latent_size must have at most {MAX_INPUT_SIZE} features together, "
            f"got {input_size}"
        )
    arrays = [read_observations("fit_state_space", tensors, widths) for tensors in inputs]
    data = Dataset.from_runs(
        *([run for x in batch for run in x] for batch in zip(*arrays, strict=True))
    )
    counts = np.isfinite(data.values[~data.is_start]).sum(0)
    if counts.min() < _MIN_TRANSITION_COUNT:
        raise ValueError(
            f"Each channel of series must have at least {_MIN_TRANSITION_COUNT} observations after "
            f"the first sample of each run, got {counts.min()} in channel {counts.argmin()}"
        )
    scaling = Scaling.from_data(data)
    trainer = Trainer(scaling.standardize(data), WeightSource(seed).rng, lambda: False)
    parameters, epsilon = trainer.train_model(latent_size), torch.finfo(batches[0].dtype).eps
    parameters = parameters._replace(  # the variances must cover the rounding errors of the filter
        process_variance=parameters.process_variance.clip(epsilon / 1000),
        observation_variance=parameters.observation_variance.clip(10 * epsilon),
    )
    cell = StateSpaceCell(parameters, scaling)
    symbols = [reservoir_input(width, torch.float64) for width in widths]
    return ESNModel(symbols, BaseReservoirLayer(cell)(*symbols)).to(batches[0])
