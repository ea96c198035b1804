"""FORCE learning: recursive least squares inside the closed loop."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from resdag._checks import (
    check_finite,
    check_inputs,
    get_input_name,
    validate_integer,
    validate_positive,
)
from resdag._memory import require_memory
from resdag._transaction import restore_on_failure
from resdag.core.model import ESNModel
from resdag.engine import Schedule
from resdag.layers import ReadoutLayer
from resdag.training.trainer import needs_evaluation_mode


class _Intercept(NamedTuple):
    bias: Tensor

    def intercept(self, weights: Tensor) -> Tensor:
        return self.bias


@torch.no_grad()
def train_force(
    model: ESNModel,
    series: Tensor,
    *drivers: Tensor,
    alpha: float = 1e-6,
    washout: int = 0,
    update_interval: int = 1,
) -> Tensor:
    """Fit the output readout while the model runs on its own output (Sussillo and Abbott 2009).

    The readout starts from zero weights. Each step feeds back the readout's prediction, and not
    the target, so the model learns to correct its own errors. Afterwards,
    `model.forecast(result[:, -1:], horizon=n, reset=False)` continues the run. If this raises, the
    model is unchanged.

    Args:
        model: A model on the CPU whose first output is that of a linear readout, which no
            reservoir follows. Other readouts stay as they are.
        series: The signal to generate, of shape `(1, time, features)`.
        *drivers: The drivers, for every step of `series`.
        alpha: The ridge penalty, which also applies to the bias. The paper uses 1, which
            needs a longer series.
        washout: The number of initial steps that read `series` and do not learn.
        update_interval: The number of steps from one update to the next.

    Returns:
        The signal that was fed back, shaped like `series`. Its first `washout + 1` samples are
        those of `series`.

    Raises:
        ValueError: If the model has another form, an input has the wrong shape or is not finite,
            no step follows the washout, or the run diverges.

    Example:
        >>> series = torch.sin(0.3 * torch.arange(1050.0)).view(1, -1, 1)
        >>> model = resdag.models.classic_esn(100, 1, seed=0)
        >>> generated = resdag.training.train_force(model, series[:, :1000])
        >>> model.forecast(generated[:, -1:], horizon=50, reset=False).shape
        torch.Size([1, 50, 1])
    """
    from scipy.linalg import blas

    inputs, readout = [series, *drivers], _get_output_readout(model)
    check_inputs("train_force", inputs, model.input_widths)
    for index, x in enumerate(inputs):
        check_finite(f"train_force: {get_input_name(index)}", x)
    washout = validate_integer("washout", washout, 0)
    update_interval = validate_integer("update_interval", update_interval)
    if len(series) != 1 or series.shape[1] < washout + 2 or not series.is_cpu:
        raise ValueError(
            f"series must be one CPU series of at least washout + 2 = {washout + 2} steps, got "
            f"shape {tuple(series.shape)} on {series.device}"
        )
    graph = model.graph.extract_subgraph(model.graph.nodes[model.graph.outputs[0]].parents)
    frames = [x[:, :1].clone(memory_format=torch.contiguous_format) for x in inputs]
    plan = model.get_subsystem(graph).with_evaluation_mode(needs_evaluation_mode).get_plan(frames)
    if len(plan.reservoirs) < len(model.reservoirs()):
        raise ValueError("Every reservoir of model must precede its first output's readout")
    plan.require_single_steps(frames, series.shape[1])
    (features,), states = plan.run(inputs, Schedule.from_counts(washout + 1, keep_from=washout))
    features, *states = (
        x.clone(memory_format=torch.contiguous_format) for x in (features, *states)
    )
    run_step = plan.bind_step(frames, states, [features])

    size = readout.in_features + (readout.bias is not None)
    require_memory(f"FORCE learning with {size:,} features", 8 * size**2)
    inverse = np.eye(size, order="F") / validate_positive("alpha", alpha)  # its upper triangle
    row, weights = np.ones(size), np.zeros((readout.out_features, size), order="F")
    generated, targets = (series[0].detach().to(torch.float64, copy=True).numpy() for _ in range(2))
    sources = [generated, *(x[0].numpy(force=True) for x in drivers)]
    buffers = list(zip([frame.numpy()[0, 0] for frame in frames], sources, strict=True))
    feature_buffer, feature_row = features.numpy()[0, 0], row[: readout.in_features]
    with np.errstate(all="ignore"):
        for time in range(washout + 1, len(targets)):
            feature_row[:] = feature_buffer
            generated[time] = prediction = weights.dot(row)
            if (time - washout - 1) % update_interval == 0:
                gain = blas.dsymv(1.0, inverse, row)
                step_size = -1 / (1 + gain.dot(row))
                if not -2 < step_size < 0:  # NaN, or rounding has made the inverse indefinite
                    raise ValueError(
                        f"FORCE learning diverged at step {time}: rescale the data, or increase "
                        f"alpha={alpha}"
                    )
                blas.dsyr(step_size, gain, a=inverse, overwrite_a=True)
                blas.dger(step_size, prediction - targets[time], gain, a=weights, overwrite_a=True)
            if time + 1 < len(targets):
                for buffer, source in buffers:
                    buffer[:] = source[time]
                run_step()
    with restore_on_failure([readout]):
        solution = torch.from_numpy(weights).T
        readout.set_solution(solution[: readout.in_features], _Intercept(solution[-1]))
        readout.statistics = None  # those of an earlier fit no longer describe the weights
        readout.fitted.fill_(True)
    plan.store_states([state.clone() for state in states])
    return torch.from_numpy(generated).to(series)[None]


def _get_output_readout(model: ESNModel) -> ReadoutLayer:
    if not isinstance(model, ESNModel):
        raise TypeError(f"model must be an ESNModel, got {type(model).__name__}")
    model.check_closed_loop()
    layer = dict(model.named_children()).get(model.graph.nodes[model.graph.outputs[0]].name)
    if not isinstance(layer, ReadoutLayer) or type(layer).forward is not ReadoutLayer.forward:
        raise ValueError(
            f"The first output of model must be a linear readout's, got {type(layer).__name__}"
        )
    return layer
