"""Lowers the multi-step forecast error of a fitted model by gradient descent."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from resdag._checks import (
    check_dtype_and_device,
    check_finite,
    check_inputs,
    convert_to_tuple,
    get_input_name,
    validate_integer,
)
from resdag._memory import require_memory
from resdag.core.model import ESNModel, Inputs
from resdag.engine import Schedule, Tensors
from resdag.layers import ReadoutLayer

type Vector = NDArray[np.float64]

_FEATURE_BATCH_SIZE = 32  # windows whose features are in memory at once
_LBFGS_BYTES_PER_PARAMETER = 300
_DAMPING = 1e-12  # relative to the sum of the eigenvalues; smaller ones are rounding errors


class FineTuningResult(NamedTuple):
    """The course of `fine_tune`. Losses are mean squared errors in units of each channel's variance.

    Attributes:
        training_losses: The loss before the first iteration, and after each.
        validation_losses: The same on the validation data.
        best_iteration: The index of the weights that the model now has. At 0 it is unchanged.
    """

    training_losses: list[float]
    validation_losses: list[float]
    best_iteration: int


class _Windows:
    """Evenly spaced windows of a series, each a warmup followed by a forecast."""

    def __init__(
        self,
        name: str,
        model: ESNModel,
        inputs: Inputs,
        warmup_steps: int,
        horizon: int,
        limit: int,
    ) -> None:
        series = convert_to_tuple(inputs)
        check_inputs(name, series, model.input_widths)
        for index, x in enumerate(series):
            label = f"{name}: {get_input_name(index)}"
            check_dtype_and_device(label, x, model.create_zero_inputs()[0])
            check_finite(label, x)
        (run_count, step_count, _), length = series[0].shape, warmup_steps + horizon
        if step_count < length:
            raise ValueError(
                f"{name} must have at least warmup_steps + horizon = {length} steps, got {step_count}"
            )
        start_count = step_count - length + 1
        window_count = min(limit, run_count * start_count)
        require_memory(
            f"{window_count:,} windows of {length:,} steps",
            3 * window_count * length * sum(model.input_widths) * series[0].itemsize,
        )
        indices = np.linspace(0, run_count * start_count - 1, window_count).round().astype(np.int64)
        runs, starts = map(torch.from_numpy, np.divmod(indices, start_count))
        self.inputs = [
            x.detach().unfold(1, length, 1)[runs, starts].mT.contiguous() for x in series
        ]
        self._system = model.system.with_evaluation_mode()
        self._schedule = Schedule.from_counts(warmup_steps, horizon - 1, warmup_steps - 1)
        self._targets = self.inputs[0][:, warmup_steps:]

    def compute_loss(self, channel_scales: Tensor) -> Tensor:
        forecast = self._system.run(self.inputs, self._schedule)[0][0]
        return torch.div(forecast - self._targets, channel_scales).double().square().mean()


class _Block(NamedTuple):
    """Parameters that move together: by `scale * (coordinates @ basis)`, joined along their columns."""

    parameters: list[nn.Parameter]
    scale: Tensor
    basis: Tensor | None = None


class _Coordinates:
    """Maps a vector, in which each direction changes the forecast about equally, to the weights."""

    def __init__(self, blocks: Sequence[_Block]) -> None:
        self._blocks = blocks
        self.parameters = [x for block in blocks for x in block.parameters]
        self._origins = [_join_columns(block.parameters) for block in blocks]
        self.size = sum(x.numel() for x in self._origins)

    @torch.no_grad()
    def write_weights(self, vector: Vector) -> None:
        parts = torch.tensor(vector).split([x.numel() for x in self._origins])
        for (parameters, scale, basis), origin, part in zip(
            self._blocks, self._origins, parts, strict=True
        ):
            change = part.view(origin.shape).to(origin)
            values = origin + scale * (change if basis is None else change @ basis)
            widths = [x.numel() // len(origin) for x in parameters]
            for parameter, columns in zip(parameters, values.split(widths, 1), strict=True):
                parameter.copy_(columns.reshape(parameter.shape))

    def compute_gradient(self, loss: Tensor) -> Vector:
        gradients = iter(torch.autograd.grad(loss, self.parameters, materialize_grads=True))
        parts = []
        for parameters, scale, basis in self._blocks:
            gradient = scale * _join_columns([next(gradients) for _ in parameters])
            parts.append((gradient if basis is None else gradient @ basis.T).flatten().cpu())
        return torch.cat(parts).numpy()


def _join_columns(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.detach().reshape(len(x) if x.ndim else 1, -1) for x in tensors], 1).double()


@torch.no_grad()
def _create_readout_block(
    model: ESNModel, readout: ReadoutLayer, node_index: int, inputs: Tensors, warmup_steps: int
) -> _Block:
    """Whiten the features: they are so collinear that plain descent would destroy the fit."""
    graph = model.graph.extract_subgraph([model.graph.nodes[node_index].parents[0], node_index])
    system = model.get_subsystem(graph).with_evaluation_mode()
    schedule = Schedule.from_counts(inputs[0].shape[1], keep_from=warmup_steps - 1)
    size = readout.in_features + (readout.bias is not None)
    require_memory(f"Fine-tuning a readout of {readout.in_features:,} features", 40 * size**2)
    gram, row_count = inputs[0].new_zeros(size, size, dtype=torch.float64), 0
    for batch in zip(*(x.split(_FEATURE_BATCH_SIZE) for x in inputs), strict=True):
        features, outputs = (x.flatten(0, -2).double() for x in system.run(batch, schedule)[0])
        features = nn.functional.pad(features, (0, size - readout.in_features), value=1.0)
        gram, row_count = gram.addmm_(features.T, features), row_count + len(features)
    norms = gram.diagonal().sqrt()
    norms = norms.where(norms > 0, 1)
    eigenvalues, eigenvectors = torch.linalg.eigh(gram / norms / norms[:, None])
    basis = (eigenvectors / (eigenvalues.clamp(min=0) + _DAMPING * size).sqrt()).T / norms
    parameters = [x for x in (readout.weight, readout.bias) if isinstance(x, nn.Parameter)]
    return _Block(parameters, _compute_scales(outputs)[:, None], basis * math.sqrt(row_count))


def _compute_scales(rows: Tensor) -> Tensor:
    """Return each column's standard deviation, or for a constant one its magnitude, or 1."""
    deviations, magnitudes = rows.std(0, correction=0), rows.abs().amax(0)
    is_varying = deviations > 1e-6 * magnitudes
    return deviations.where(is_varying, magnitudes.where(magnitudes > 0, 1))


def _create_blocks(model: ESNModel, inputs: Tensors, warmup_steps: int) -> list[_Block]:
    blocks, layers = [], [model._modules[x.name] if x.parents else None for x in model.graph.nodes]
    parameters = {x: None for x in model.parameters() if x.requires_grad}
    for name, readout in model.readouts().items():
        if not (readout.is_fitted or readout.trainable):
            raise ValueError(f"model must be fitted, but its readout {name!r} is not")
        parameters |= dict.fromkeys(readout.parameters())
        if isinstance(readout.weight, nn.Parameter) and readout.weight.shape == (
            readout.out_features,
            readout.in_features,
        ):
            blocks.append(
                _create_readout_block(model, readout, layers.index(readout), inputs, warmup_steps)
            )
    whitened = {x for block in blocks for x in block.parameters}
    for x in (x for x in parameters if x not in whitened):
        if x.is_sparse:
            raise ValueError(
                "A trainable sparse weight must be tuned inside resdag.layers.keep_sparse"
            )
        magnitude = x.detach().double().square().mean().sqrt()
        blocks.append(_Block([x], magnitude.where(magnitude > 0, 1)))
    if not blocks:
        raise ValueError("model must have a readout or a trainable parameter, got neither")
    return blocks


@contextmanager
def _enable_gradients(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    frozen_parameters = [x for x in parameters if not x.requires_grad]
    try:
        for x in frozen_parameters:
            x.requires_grad_()
        with torch.enable_grad():
            yield
    finally:
        for x in frozen_parameters:
            x.requires_grad_(False)


def fine_tune(
    model: ESNModel,
    train_inputs: Inputs,
    validation_inputs: Inputs,
    *,
    horizon: int,
    warmup_steps: int = 100,
    max_iterations: int = 100,
    max_stalled_iterations: int = 10,
    max_window_count: int = 512,
) -> FineTuningResult:
    """Minimize the error of `horizon`-step forecasts, starting from a fitted model.

    L-BFGS changes the readouts and every trainable parameter, in evaluation mode. The model keeps
    the weights with the lowest validation loss, which may be its initial ones. The stored states
    are not changed, and if this raises, neither are the weights.

    Args:
        model: A fitted model whose first output forecasts its first input.
        train_inputs: Feedback of shape `(batch, time, features)`, or a tuple `(feedback, *drivers)`.
        validation_inputs: Other data in the same format, which decides when to stop.
        horizon: The number of steps of each forecast. For a chaotic system, use at most about one
            Lyapunov time.
        warmup_steps: The number of observed steps before each forecast, from the initial states.
        max_iterations: The largest number of iterations.
        max_stalled_iterations: Stop after this many iterations without a lower validation loss.
        max_window_count: The largest number of evenly spaced forecasts in each loss.

    Returns:
        The losses at each iteration, and the iteration whose weights the model has.

    Raises:
        ValueError: If an input has the wrong shape, dtype or device, is not finite, or is shorter
            than `warmup_steps + horizon`; or if the model is not fitted, cannot forecast, or gives
            non-finite forecasts.

    Example:
        >>> x = resdag.datasets.lorenz(1000, seed=0) / 20
        >>> model = resdag.models.classic_esn(30, 3, alpha=1e-2, seed=0)
        >>> resdag.ESNTrainer(model).fit(x[:, :50], x[:, 50:799], x[:, 51:800])
        >>> result = resdag.training.fine_tune(
        ...     model, x[:, :800], x[:, 800:], horizon=10, warmup_steps=30, max_iterations=10
        ... )
        >>> result.validation_losses[result.best_iteration] < result.validation_losses[0]
        True
    """
    from scipy.optimize import OptimizeResult, minimize  # slow to import

    if not isinstance(model, ESNModel):
        raise TypeError(f"model must be an ESNModel, got {type(model).__name__}")
    model.check_closed_loop()
    sizes = (
        validate_integer("warmup_steps", warmup_steps),
        validate_integer("horizon", horizon),
        validate_integer("max_window_count", max_window_count),
    )
    validate_integer("max_iterations", max_iterations)
    validate_integer("max_stalled_iterations", max_stalled_iterations)
    training = _Windows("train_inputs", model, train_inputs, *sizes)
    validation = _Windows("validation_inputs", model, validation_inputs, *sizes)
    channel_scales = _compute_scales(training.inputs[0].flatten(0, 1))
    coordinates = _Coordinates(_create_blocks(model, training.inputs, warmup_steps))
    require_memory(
        f"Tuning {coordinates.size:,} weights", _LBFGS_BYTES_PER_PARAMETER * coordinates.size
    )

    @torch.no_grad()
    def measure_loss(windows: _Windows) -> float:
        loss = float(windows.compute_loss(channel_scales))
        return math.inf if math.isnan(loss) else loss

    training_losses, validation_losses = [measure_loss(training)], [measure_loss(validation)]
    if math.isinf(initial_loss := training_losses[0]):
        raise ValueError(
            f"model must give finite forecasts of train_inputs at horizon={horizon}. Use a shorter "
            "horizon, or fit it with a larger alpha"
        )
    # The first trial step has unit length, and changes each output by a fraction of its error.
    step_scale, best_vector = math.sqrt(initial_loss) / horizon, np.zeros(coordinates.size)

    def compute_objective(vector: Vector) -> tuple[float, Vector]:
        coordinates.write_weights(step_scale * vector)
        log_ratio = (training.compute_loss(channel_scales) / initial_loss).log()
        if (
            log_ratio.isfinite()
            and np.isfinite(gradient := coordinates.compute_gradient(log_ratio)).all()
        ):
            return log_ratio.item(), step_scale * gradient
        return 10.0, np.zeros_like(vector)  # a finite value lets the line search backtrack

    def validate_iterate(intermediate_result: OptimizeResult) -> None:
        coordinates.write_weights(step_scale * intermediate_result.x)
        training_losses.append(initial_loss * math.exp(intermediate_result.fun))
        validation_losses.append(measure_loss(validation))
        stalled_count = len(validation_losses) - 1 - np.argmin(validation_losses)
        if stalled_count == 0:
            best_vector[:] = step_scale * intermediate_result.x
        elif stalled_count >= max_stalled_iterations:
            raise StopIteration

    try:
        with _enable_gradients(coordinates.parameters):
            options = {"maxiter": max_iterations, "gtol": 0}
            minimize(
                compute_objective,
                best_vector.copy(),
                method="L-BFGS-B",
                jac=True,
                callback=validate_iterate,
                options=options,
            )
    except BaseException:
        best_vector[:] = 0
        raise
    finally:
        coordinates.write_weights(best_vector)
    for readout in model.readouts().values() if best_vector.any() else ():
        readout.statistics = None  # `partial_fit` would discard the tuning
    return FineTuningResult(training_losses, validation_losses, int(np.argmin(validation_losses)))
