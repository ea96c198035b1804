"""Intrinsic plasticity: unsupervised pre-training of each unit's gain and bias."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from resdag._checks import (
    check_dtype_and_device,
    check_finite,
    check_inputs,
    get_input_name,
    validate_integer,
    validate_positive,
)
from resdag.engine import CellSystem, Schedule
from resdag.layers.attributes import require_plain_parameters
from resdag.layers.cells import ESNCell, ReservoirCell
from resdag.layers.cells.network import interpolate_state
from resdag.layers.reservoirs import BaseReservoirLayer


class _PlasticityCell(ReservoirCell):
    """An ESN with its gains and offsets in the state, so that the adaptation can run fused."""

    def __init__(self, cell: ESNCell, mean: float, std: float, rate: float) -> None:
        super().__init__(3 * cell.state_size, cell.feedback_size, cell.input_size, cell.state_size)
        self.to(cell.anchor)
        self.cell, self.mean, self.variance, self.rate = cell, mean, std**2, rate

    def project_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.cell.project_inputs(inputs)

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        units, gain, offset = state.chunk(3, -1)
        x = drive + linear(units, self.cell.weight_hh)
        y = self.cell.activate(gain * x + offset)
        if self.cell.activation == "tanh":
            offset_gradient = -2 * y - (y - self.mean) * (1 - y * y) / self.variance
        else:
            offset_gradient = 1 - 2 * y - y * (1 - y) / self.mean
        gain, offset = (
            gain + self.rate * (1 / gain + offset_gradient * x),
            offset + self.rate * offset_gradient,
        )
        return y, torch.cat([interpolate_state(units, y, self.cell.leak_rate), gain, offset], -1)


@torch.no_grad()
def intrinsic_plasticity(
    layer: BaseReservoirLayer,
    *inputs: Tensor,
    mean: float | None = None,
    std: float | None = None,
    learning_rate: float = 5e-4,
    epochs: int = 1,
) -> None:
    """Adapt an ESN's weights in place so that each unit's output approaches a target distribution.

    The target is normal for tanh units (Schrauwen et al. 2008) and exponential for sigmoid units
    (Triesch 2005). The state is reset and the spectral radius changes, so fit readouts afterwards.

    Args:
        layer: A layer with an `ESNCell` that has a bias and `"tanh"` or `"sigmoid"` activation.
        *inputs: The feedback and any driver, each of shape `(batch, time, features)`. The sequences
            of a batch are processed one after another.
        mean: Target mean. None selects 0 for tanh and 0.2 for sigmoid.
        std: Target standard deviation, for tanh only. None selects 0.2.
        learning_rate: Step size of the gain and bias updates.
        epochs: Number of passes over the inputs.

    Raises:
        ValueError: If the layer or an argument is invalid, or the adaptation diverges. The layer is
            then unchanged.

    Example:
        >>> layer, x = resdag.ESNLayer(20, 3, seed=0), torch.randn(1, 2000, 3)
        >>> resdag.layers.intrinsic_plasticity(layer, x, std=0.2, epochs=3)
        >>> round(layer(x).std().item(), 1)
        0.2
    """
    cell = layer.cell
    if type(cell) is not ESNCell:
        raise ValueError(f"layer.cell must be an ESNCell, got {type(cell).__name__}")
    if cell.activation not in ("tanh", "sigmoid"):
        raise ValueError(f"layer's activation must be 'tanh' or 'sigmoid', got {cell.activation!r}")
    if cell.bias is None:
        raise ValueError("layer must have a bias to adapt, got bias=False")
    weight_names = "weight_hh", "weight_feedback", "weight_input", "bias"
    require_plain_parameters("intrinsic_plasticity", cell, *weight_names)
    lower_bound, default_mean = (-1, 0.0) if cell.activation == "tanh" else (0, 0.2)
    if not lower_bound < (mean := default_mean if mean is None else mean) < 1:
        raise ValueError(f"mean must be between {lower_bound} and 1, got {mean}")
    if cell.activation == "sigmoid" and std is not None:
        raise ValueError(
            f"std must be None for sigmoid units, whose target is exponential, got {std}"
        )
    std = validate_positive("std", 0.2 if std is None else std)
    rate = validate_positive("learning_rate", learning_rate)
    check_inputs("intrinsic_plasticity", inputs, cell.input_sizes)
    for index, x in enumerate(inputs):
        check_dtype_and_device(
            name := f"intrinsic_plasticity: {get_input_name(index)}", x, cell.anchor
        )
        check_finite(name, x)
    plan = CellSystem(_PlasticityCell(cell, mean, std, rate)).get_plan(inputs)
    batch_size, step_count, _ = inputs[0].shape
    zeros = cell.anchor.new_zeros(1, cell.state_size)
    gain, offset = zeros + 1, zeros
    for batch_index in list(range(batch_size)) * validate_integer("epochs", epochs):
        series, state = [x[batch_index, None] for x in inputs], torch.cat([zeros, gain, offset], -1)
        _, (state,) = plan.run(
            series, Schedule.from_counts(step_count, keep_from=step_count), [state]
        )
        _, gain, offset = state.chunk(3, -1)
    if not ((gain > 0) & gain.isfinite() & offset.isfinite()).all():
        raise ValueError(
            f"Intrinsic plasticity diverged at learning_rate={rate}; lower it or rescale the inputs"
        )
    for weight in (cell.weight_hh, cell.weight_feedback, cell.weight_input):
        if weight is not None:
            weight.copy_(weight * gain.T)
    cell.bias.mul_(gain[0]).add_(offset[0])
    layer.reset_state()
