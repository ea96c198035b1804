"""Lyapunov exponents of driven reservoirs and of closed-loop models."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Literal, TypedDict, Unpack, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from resdag._checks import check_inputs, validate_integer, validate_positive
from resdag._memory import require_memory
from resdag.core import ESNModel
from resdag.core.rollout import prepare_forecast
from resdag.engine import (
    CellSystem,
    close_loop,
    flatten_states,
    refresh_weights,
)
from resdag.forecaster.layers import BaselineCell, EnvelopeCell
from resdag.forecaster.legacy import LegacyBaselineCell
from resdag.layers import BaseReservoirLayer
from resdag.metrics._experiments import (
    ModelInputs,
    copy_for_analysis,
    read_first_member,
    sample_normal,
)
from resdag.metrics._tangents import measure_growth, select_jvp

type Exponents = float | NDArray[np.float64]


class _BenettinOptions(TypedDict, total=False):
    horizon: int
    transient: int
    seed: int | None


def _compute_exponents(
    system: CellSystem,
    inputs: Sequence[Tensor],
    initial_state: Tensor,
    tangent_mask: Tensor,
    k: int,
    transient: int,
    seed: int | None,
) -> Exponents:
    """Return the `k` leading exponents over all state rows, perturbing only `tangent_mask`."""
    cell, row_count, step_count = system.cell, len(initial_state), inputs[0].shape[1]
    if validate_integer("k", k) > (dimension := int(tangent_mask.sum())):
        raise ValueError(f"k must be from 1 to the state size, {dimension}, got {k}")
    byte_count = k * row_count * (24 * step_count + 200 * dimension)
    require_memory(f"Propagating k={k} tangent vectors", byte_count)
    basis = initial_state.new_zeros(k, cell.state_size)
    basis[:, tangent_mask] = torch.linalg.qr(sample_normal((k, dimension), seed, basis).T).Q.T
    drive = refresh_weights(cell).project_inputs([x[:1, :1] for x in inputs])[:, 0]
    jvp = select_jvp(partial(cell, drive), initial_state[:1], basis[:1])
    log_growth, state = measure_growth(system, jvp, inputs, initial_state, basis, transient)
    if not state.isfinite().all():
        message = "The state overflowed, so these exponents do not describe an attractor"
        warnings.warn(message, RuntimeWarning, stacklevel=5)
    exponents = log_growth.flatten().topk(k).values.cpu().numpy()
    return float(exponents[0]) if k == 1 else exponents


class _InputsCaptured(Exception):
    """Aborts a forward pass at the reservoir. Its `args` are the reservoir's inputs."""


def _capture_layer_inputs(
    layer: BaseReservoirLayer, model: nn.Module, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    def abort_forward(_layer: nn.Module, layer_inputs: tuple[Tensor, ...]) -> None:
        check_inputs(type(layer).__name__, layer_inputs, layer.cell.input_sizes)
        raise _InputsCaptured(*layer_inputs)

    try:
        with layer.register_forward_pre_hook(abort_forward):
            model(*inputs)
    except _InputsCaptured as captured:
        return captured.args
    raise ValueError(f"source must call its reservoir, but {type(model).__name__}.forward does not")


@overload
def reservoir_lyapunov(
    source: nn.Module,
    warmup_inputs: ModelInputs,
    *,
    k: Literal[1] = 1,
    **options: Unpack[_BenettinOptions],
) -> float: ...
@overload
def reservoir_lyapunov(
    source: nn.Module, warmup_inputs: ModelInputs, *, k: int, **options: Unpack[_BenettinOptions]
) -> Exponents: ...
@torch.inference_mode(False)
@torch.no_grad()
def reservoir_lyapunov(
    source: nn.Module,
    warmup_inputs: ModelInputs,
    *,
    horizon: int = 1000,
    k: int = 1,
    transient: int = 100,
    seed: int | None = 0,
) -> Exponents:
    """Compute the leading Lyapunov exponents of a driven reservoir, by Benettin's method.

    A float64 copy of the reservoir runs from its initial state. If the largest exponent is
    negative, the effect of the initial state decays.

    Args:
        source: A reservoir layer, or a model with one reservoir, whose preceding layers apply.
        warmup_inputs: The feedback, or a tuple `(feedback, *drivers)`. The first batch member is
            used, and repeated if it is shorter than `transient + horizon`.
        horizon: Number of steps to average over.
        k: Number of exponents, from 1 to the state size.
        transient: Number of initial steps to discard.
        seed: Seed of the initial tangent vectors. None uses torch's global generator.

    Returns:
        The exponents per step: a float if `k == 1`, else a `(k,)` array in descending order.

    Raises:
        ValueError: If `source` does not have exactly one reservoir, an option is out of range, or
            `warmup_inputs` has the wrong shape or is not finite.

    Example:
        >>> layer = resdag.ESNLayer(20, feedback_size=1, spectral_radius=0.5, seed=0)
        >>> resdag.metrics.reservoir_lyapunov(layer, torch.randn(1, 200, 1)) < 0
        True
    """
    steps = validate_integer("transient", transient, 0) + validate_integer("horizon", horizon)
    source, layers = copy_for_analysis(source)
    # The stateful layers that store an ESN's baseline and envelope do not count as reservoirs.
    layers = [
        layer
        for layer in layers
        if not isinstance(layer.cell, BaselineCell | LegacyBaselineCell | EnvelopeCell)
    ]
    if len(layers) != 1:
        raise ValueError(
            f"source must have exactly one reservoir, got {len(layers)}; pass one of the layers"
        )
    cell, inputs = layers[0].cell, read_first_member("warmup_inputs", warmup_inputs, layers[0])
    check_inputs("warmup_inputs", inputs, [x.shape[2] for x in inputs] or [cell.feedback_size])
    require_memory(f"An input of {steps} steps", 8 * steps * (1 + sum(x.shape[2] for x in inputs)))
    time_indices = torch.arange(steps, device=inputs[0].device) % inputs[0].shape[1]
    layer_inputs = _capture_layer_inputs(layers[0], source, [x[:, time_indices] for x in inputs])
    initial_state = layers[0].create_initial_state(len(layer_inputs[0]))
    tangent_mask = torch.ones_like(initial_state[0]).bool()
    return _compute_exponents(
        CellSystem(cell), layer_inputs, initial_state, tangent_mask, k, transient, seed
    )


@overload
def closed_loop_lyapunov(
    model: ESNModel,
    warmup_inputs: ModelInputs,
    forecast_inputs: ModelInputs | None = None,
    *,
    dt: float = 1.0,
    k: Literal[1] = 1,
    **options: Unpack[_BenettinOptions],
) -> float: ...
@overload
def closed_loop_lyapunov(
    model: ESNModel,
    warmup_inputs: ModelInputs,
    forecast_inputs: ModelInputs | None = None,
    *,
    dt: float = 1.0,
    k: int,
    **options: Unpack[_BenettinOptions],
) -> Exponents: ...
@torch.inference_mode(False)
@torch.no_grad()
def closed_loop_lyapunov(
    model: ESNModel,
    warmup_inputs: ModelInputs,
    forecast_inputs: ModelInputs | None = None,
    *,
    dt: float = 1.0,
    horizon: int = 50_000,
    k: int = 1,
    transient: int = 1000,
    seed: int | None = 0,
) -> Exponents:
    """Compute the leading Lyapunov exponents of a trained model's autoregressive forecast.

    A model that has learnt a dynamical system reproduces the exponents of that system.

    Args:
        model: The trained model, which is not modified.
        warmup_inputs: The feedback, or a tuple `(feedback, *drivers)`. Only the first batch member
            is used.
        forecast_inputs: The drivers after the warmup, longer than `transient + horizon` steps.
        dt: Sampling interval.
        horizon: Number of steps to average over.
        k: Number of exponents.
        transient: Number of initial forecast steps to discard.
        seed: Seed of the initial tangent vectors. None uses torch's global generator.

    Returns:
        The exponents per unit of time: a float if `k == 1`, else a `(k,)` array in descending order.

    Raises:
        TypeError: If `model` is not an `ESNModel`.
        ValueError: If an option is out of range, or `model.forecast` rejects the model or inputs.

    Example:
        >>> series = resdag.datasets.lorenz(600, seed=0) / 20
        >>> model = resdag.models.classic_esn(30, feedback_size=3, seed=0)
        >>> resdag.ESNTrainer(model).fit(series[:, :100], series[:, 100:-1], series[:, 101:])
        >>> resdag.metrics.closed_loop_lyapunov(model, series, dt=0.02, horizon=1000, k=3).shape
        (3,)
    """
    if not isinstance(model, ESNModel):
        raise TypeError(f"model must be an ESNModel, such as esn.model, got {type(model).__name__}")
    steps = validate_integer("transient", transient, 0) + validate_integer("horizon", horizon)
    dt = validate_positive("dt", dt)
    model, layers = copy_for_analysis(model)
    require_memory(f"A run of {steps} steps", 24 * steps * sum(model.input_widths[1:], 1))
    warmup = read_first_member("warmup_inputs", warmup_inputs, layers[0])
    future_drivers = read_first_member("forecast_inputs", forecast_inputs, layers[0])
    _, *drivers = prepare_forecast(
        model.input_widths, warmup, future_drivers, steps + 2, None, False
    )[0]
    # horizon=2 includes one autoregressive step, so `forecast` validates the closed loop.
    outputs = model.forecast(warmup, future_drivers, horizon=2)
    feedback = (outputs if isinstance(outputs, Tensor) else outputs[0])[:, -1]
    states, masks = [feedback], [torch.ones_like(feedback).bool()]
    for layer in model.system.reservoirs:
        assert layer.state is not None
        # An ESN's running minimum and maximum never decay, so they would add zero exponents.
        is_perturbed = not isinstance(layer.cell, EnvelopeCell)
        states.append(layer.state)
        masks.append(torch.full_like(layer.state, is_perturbed).bool())
    initial_state, tangent_mask = flatten_states(states, 1), flatten_states(masks, 1)[0]
    inputs = [initial_state.new_zeros(1, steps, 1), *(x[:, -steps:] for x in drivers)]
    system = close_loop(model.system)
    return _compute_exponents(system, inputs, initial_state, tangent_mask, k, transient, seed) / dt


def kaplan_yorke_dimension(exponents: ArrayLike) -> float:
    """Compute the dimension at which the cumulative sum of the descending exponents crosses zero.

    Args:
        exponents: Lyapunov exponents, in any order.

    Returns:
        The interpolated dimension. If the total is not negative, returns the number of exponents,
        which is a lower bound, and emits a `RuntimeWarning`.

    Raises:
        ValueError: If `exponents` is empty, has several axes, or contains NaN or positive infinity.

    Example:
        >>> resdag.metrics.kaplan_yorke_dimension([1, 0, -4])
        2.25
    """
    values: NDArray[np.float64] = np.array(exponents, float, ndmin=1)
    if values.ndim != 1 or not values.size or not (values < np.inf).all():
        raise ValueError(f"exponents must be a list of numbers, without NaN or +inf, got {values}")
    values = np.sort(values)[::-1]
    cumulative_sums = np.r_[0, np.cumsum(values)]
    integer_part = int((cumulative_sums[1:] >= 0).sum())
    if integer_part == len(values):
        warnings.warn(
            f"The sum of exponents is not negative, so {integer_part} is only a lower bound on the "
            "dimension. Use a larger k.",
            RuntimeWarning,
            stacklevel=2,
        )
        return float(integer_part)
    return float(integer_part + cumulative_sums[integer_part] / -values[integer_part])
