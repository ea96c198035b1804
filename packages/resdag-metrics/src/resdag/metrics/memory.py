"""The memory capacity and the echo state property of a reservoir."""

from contextlib import ExitStack
from typing import Literal, TypedDict, Unpack, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from resdag._checks import validate_integer, validate_positive
from resdag.engine import System, Tensors
from resdag.layers import BaseReservoirLayer, RidgeReadoutLayer
from resdag.metrics._experiments import (
    ModelInputs,
    SeededNoiseMode,
    copy_for_analysis,
    read_first_member,
    sample_normal,
)
from resdag.training.streaming import iterate_chunks
from resdag.weights import WeightSource

_CHUNK_STEPS = 2048


class _CapacityOptions(TypedDict, total=False):
    max_delay: int | None
    steps: int | None
    amplitude: float
    seed: int | None


@overload
def memory_capacity(
    layer: BaseReservoirLayer,
    *,
    per_delay: Literal[False] = False,
    **options: Unpack[_CapacityOptions],
) -> float: ...
@overload
def memory_capacity(
    layer: BaseReservoirLayer, *, per_delay: Literal[True], **options: Unpack[_CapacityOptions]
) -> NDArray[np.float64]: ...
@overload
def memory_capacity(
    layer: BaseReservoirLayer, *, per_delay: bool, **options: Unpack[_CapacityOptions]
) -> float | NDArray[np.float64]: ...
@torch.no_grad()
def memory_capacity(
    layer: BaseReservoirLayer,
    *,
    max_delay: int | None = None,
    steps: int | None = None,
    amplitude: float = 1.0,
    per_delay: bool = False,
    seed: int | None = 0,
) -> float | NDArray[np.float64]:
    """Measure how many past inputs a linear readout can reconstruct from a reservoir's output.

    The feedback is uniform noise, and any driver is zero. The capacity is the R² of reconstructing
    each channel at each delay, summed. It is at most `layer.output_size`. The cell's state `noise`
    is included, unless the layer is in evaluation mode.

    Args:
        layer: The reservoir layer, which is not modified.
        max_delay: Delays range from 1 to this value. Defaults to `2 * layer.output_size`.
        steps: Number of training samples, and of the separate samples that are scored. Defaults
            to `5000 + 20 * layer.output_size`.
        amplitude: The feedback lies within `±amplitude`.
        per_delay: If True, do not sum over delays.
        seed: Seed of the feedback and of the state noise. None uses torch's global generator.

    Returns:
        A float, or a `(max_delay,)` array if `per_delay`.

    Raises:
        TypeError: If `layer` is not a reservoir layer.
        ValueError: If an option is out of range, or the reservoir state overflows.

    Example:
        >>> layer = resdag.ESNLayer(20, feedback_size=1, seed=0)
        >>> resdag.metrics.memory_capacity(layer, max_delay=5, per_delay=True).shape
        (5,)
    """
    if not isinstance(layer, BaseReservoirLayer):
        raise TypeError(f"layer must be a reservoir layer, got {type(layer).__name__}")
    layer, width = copy_for_analysis(layer, keep_noise=True)[0], layer.output_size
    delay_count = 2 * width if max_delay is None else validate_integer("max_delay", max_delay)
    steps = 5000 + 20 * width if steps is None else validate_integer("steps", steps, width + 2)
    reference, (channel_count, *driver_widths) = layer.cell.anchor, layer.cell.input_sizes
    with SeededNoiseMode(0, torch.get_default_device()):  # for the unused initial weights
        readout = RidgeReadoutLayer(width, channel_count * delay_count, alpha=1e-20).to(reference)
    washout, source = delay_count + 500, WeightSource(seed)
    noise = source.rng.uniform(-1, 1, (washout + 2 * steps, channel_count))
    signal = torch.from_numpy(noise).to(reference)
    delayed = signal.unfold(0, delay_count, 1)  # row t - delay_count has the inputs before step t
    amplitude = validate_positive("amplitude", amplitude)

    def read_inputs(span: slice) -> Tensors:
        x = amplitude * signal[None, span]
        return [x, *(x.new_zeros(1, x.shape[1], size) for size in driver_widths)]

    system = System(lambda *inputs: [layer(*inputs)], {"layer": layer}, layer.cell.input_sizes)
    test_start, statistics = washout + steps, readout.new_statistics()
    residual_squares, total_squares = reference.new_zeros(2, channel_count * delay_count)
    with ExitStack() as stack:
        stack.enter_context(SeededNoiseMode(int(source.rng.integers(2**62)), reference.device))
        plan = system.get_plan(read_inputs(slice(1)))
        if plan.fallback is not None:  # a cell that is not fused may draw from any global generator
            stack.enter_context(source.seed_global_generators())
        for chunk in iterate_chunks(
            plan, read_inputs, len(signal), _CHUNK_STEPS, None, washout, [test_start]
        ):
            if not all(x.isfinite().all() for x in (*chunk.outputs, *chunk.final_states)):
                raise ValueError(
                    "The state of layer overflowed, so its memory capacity is undefined"
                )
            if chunk.steps.start < washout:
                continue
            features = chunk.outputs[0][0]
            targets = delayed[chunk.steps.start - delay_count :][: len(features)].flatten(1)
            if chunk.steps.start < test_start:
                readout.accumulate(statistics, features, targets)
                continue
            if chunk.steps.start == test_start:
                readout.finish(statistics)
            residual_squares += (readout(features) - targets).square().sum(0)
            total_squares += targets.square().sum(0)
    r_squared = (1 - residual_squares / total_squares).clamp(min=0)
    capacities = r_squared.view(channel_count, delay_count).sum(0).flip(0)
    return capacities.cpu().numpy() if per_delay else float(capacities.sum())


@torch.no_grad()
def echo_state_index(
    source: nn.Module, inputs: ModelInputs, *, trials: int = 8, seed: int | None = 0
) -> float:
    """Measure how strongly the final reservoir state depends on the initial state.

    The same input drives one run from the zero state and `trials` runs from standard normal states.

    Args:
        source: A reservoir layer or a model, which is not modified.
        inputs: The feedback, or a tuple `(feedback, *drivers)`. Only the first batch member is used.
        trials: Number of random initial states.
        seed: Seed of the initial states. None uses torch's global generator.

    Returns:
        The mean RMS difference between the final states of the random runs and that of the
        zero-state run. It is 0 if the initial state has no remaining effect.

    Raises:
        ValueError: If `source` has no reservoir, or `inputs` is not finite.

    Example:
        >>> layer = resdag.ESNLayer(20, feedback_size=1, spectral_radius=0.5, seed=0)
        >>> resdag.metrics.echo_state_index(layer, torch.randn(1, 200, 1)) < 1e-9
        True
    """
    run_count = 1 + validate_integer("trials", trials)
    source, layers = copy_for_analysis(source)
    batch = [x.expand(run_count, -1, -1) for x in read_first_member("inputs", inputs, layers[0])]

    def compute_final_states(step_count: int | None) -> list[torch.Tensor]:
        source(*(x[:, :step_count] for x in batch))
        return [layer.state.reshape(run_count, -1) for layer in layers if layer.state is not None]

    state_sizes = [state.shape[1] for state in compute_final_states(1)]
    initial_states = sample_normal((run_count, sum(state_sizes)), seed, batch[0])
    initial_states[0] = 0
    for layer, state in zip(layers, initial_states.split(state_sizes, 1), strict=True):
        layer.set_state(state.reshape(-1, layer.cell.state_size))
    final_states = torch.cat(compute_final_states(None), 1)
    distances = (final_states[1:] - final_states[0]).square().mean(1).sqrt()
    return float(distances.mean().nan_to_num(torch.inf, torch.inf))
