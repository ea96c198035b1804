"""Runs a model one sample at a time."""

import copy
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from resdag._checks import get_input_name, unpack_single
from resdag._transaction import restore_on_failure
from resdag.core.rollout import warn_if_unfitted
from resdag.core.stateful import StatefulModel
from resdag.engine import Schedule
from resdag.layers import BaseReservoirLayer, ReadoutLayer


class LiveModel[M: StatefulModel]:
    """A private CPU copy of a model that runs one series, sample by sample, with minimal overhead.

    Args:
        model: The model to copy, including its stored states.
        learning: If True, `learn` can update the readouts between steps.

    Raises:
        ValueError: If a stored state has a batch size above 1, a layer reads other time steps, or
            `learning` is True and a reservoir comes after a readout.

    Example:
        >>> series = resdag.datasets.lorenz(200, seed=0) / 20
        >>> model = resdag.models.classic_esn(20, 3, seed=0)
        >>> resdag.ESNTrainer(model).fit(series[:, :20], series[:, 20:-1], series[:, 21:])
        >>> live = model.live()
        >>> live.step(series[0, -1].numpy()).shape
        (3,)
        >>> live.step(None).shape  # a missing sample
        (3,)
    """

    def __init__(self, model: M, learning: bool = False) -> None:
        model = self._model = copy.deepcopy(model).cpu().eval()
        graph, layers = model.graph, model._modules
        # The tail (learning readouts and their descendants) runs on torch. The head runs fused.
        tail_nodes: set[int] = set()
        for index, (name, parents, _) in enumerate(graph.nodes if learning else ()):
            if parents and (
                isinstance(layers[name], ReadoutLayer) or tail_nodes.intersection(parents)
            ):
                tail_nodes.add(index)
        required_nodes = [
            *graph.outputs,
            *(p for n in sorted(tail_nodes) for p in graph.nodes[n].parents),
        ]
        head_outputs = (
            list(dict.fromkeys(n for n in required_nodes if n not in tail_nodes))
            if tail_nodes
            else required_nodes
        )
        self._tail_graph = (
            graph.extract_subgraph(graph.outputs, head_outputs) if tail_nodes else None
        )
        self._readout_inputs: dict[nn.Module, Tensor] = {}
        for readout in model.readouts().values() if tail_nodes else ():
            readout.register_forward_pre_hook(partial(_record_readout_input, self._readout_inputs))
        if not tail_nodes:
            warn_if_unfitted(model.modules())

        head_graph, frames = graph.extract_subgraph(head_outputs), model.create_zero_inputs()
        with torch.no_grad():
            plan = model.get_subsystem(head_graph).get_plan(frames)
            if len(plan.reservoirs) < len(model.reservoirs()):
                raise ValueError("With learning=True, no reservoir may come after a readout")
            if layer_name := model.system.get_plan(frames).find_time_dependent_layer(frames, 1000):
                raise ValueError(
                    f"The model cannot run single steps: {layer_name} reads other time steps"
                )
            states = plan.get_stored_states()
            values, state_templates = plan.run(frames, Schedule.from_counts(1))
            for state, template in zip(states, state_templates, strict=True):
                if state is not None and state.shape != template.shape:
                    raise ValueError(
                        f"A live model requires states of batch size 1, got batch size {len(state)}. "
                        "Call reset_reservoirs, or warm up on one series."
                    )
            for layer, template in zip(plan.reservoirs, state_templates, strict=True):
                if layer.state is None:
                    cast(BaseReservoirLayer, layer).reset_state(len(template))
            state_buffers = [_copy_contiguous(s) for s in plan.get_stored_states() if s is not None]
            plan.store_states(state_buffers)
            self._head_outputs = [_copy_contiguous(value) for value in values]
            self._run_head = plan.bind_step(frames, state_buffers, self._head_outputs)
        self._plan = plan  # it owns the packed weights
        self._is_fused = plan.fallback is None
        self._inputs = [frame.numpy()[0, 0] for frame in frames]
        self._outputs: list[NDArray[np.floating]] = [
            value.numpy()[0, 0] for value in self._head_outputs
        ]
        self._has_stepped = False

    def step(self, *samples: ArrayLike | Tensor | None) -> Any:
        """Advance the states by one step.

        Args:
            *samples: One `(features,)` sample for each input. For a missing feedback sample, pass
                None: the previous first output is fed back instead.

        Returns:
            The `(features,)` output, or a tuple for several outputs. These are tensors if the
            feedback was a tensor, and NumPy arrays otherwise.

        Raises:
            ValueError: If the number or shape of the samples is wrong, a sample is not finite, or
                None is passed for a driver or at the first step. The states are then unchanged.
        """
        if len(samples) != len(self._inputs):
            raise ValueError(f"Expected {len(self._inputs)} sample(s), got {len(samples)}")
        for index, frame in enumerate(self._inputs):
            sample = samples[index]
            if type(sample) is not np.ndarray or sample.shape != frame.shape:
                sample = self._convert_sample(index, sample)
            frame[:] = sample
            if not math.isfinite(frame.dot(frame)) and not np.isfinite(frame).all():
                raise ValueError(
                    f"The sample of {get_input_name(index)} must be finite, got {sample}"
                )
        if self._is_fused and self._tail_graph is None:
            self._run_head()
        else:
            self._run_on_torch()
        self._has_stepped = True
        outputs = [output.copy() for output in self._outputs]
        if isinstance(samples[0], Tensor):
            return unpack_single([torch.from_numpy(output) for output in outputs])
        return unpack_single(outputs)

    @torch.no_grad()
    def _run_on_torch(self) -> None:
        self._run_head()
        if self._tail_graph is not None:
            outputs = self._tail_graph.evaluate(self._model._modules, *self._head_outputs)
            self._outputs = [output.numpy()[0, 0] for output in outputs]

    def _convert_sample(
        self, index: int, sample: ArrayLike | Tensor | None
    ) -> NDArray[np.floating]:
        if sample is None:
            if index or not self._has_stepped:
                raise ValueError(
                    "A sample may be None only for the feedback and after the first step, "
                    f"got None for {get_input_name(index)}"
                )
            self._model.check_closed_loop()
            return self._outputs[0]
        array = np.atleast_1d(sample.numpy(force=True) if isinstance(sample, Tensor) else sample)
        if array.shape != (shape := self._inputs[index].shape):
            raise ValueError(f"{get_input_name(index)} must have shape {shape}, got {array.shape}")
        return array

    def learn(self, targets: ArrayLike | Tensor | Mapping[str, ArrayLike | Tensor]) -> None:
        """Update the readouts by their `partial_fit`, with the targets of the previous step.

        Args:
            targets: `(out_features,)` values by readout name, or one such value if the model has a
                single readout.

        Raises:
            ValueError: If `learning` is False, no step has run, or a name is not a readout's.

        Example:
            >>> x = resdag.reservoir_input(1)
            >>> readout = resdag.layers.RLSReadoutLayer(20, 1)
            >>> live = resdag.ESNModel(x, readout(resdag.ESNLayer(20, 1)(x))).live(learning=True)
            >>> estimate = live.step([0.1])
            >>> live.learn([0.2])
        """
        if not self._readout_inputs:
            raise ValueError(
                "learn requires model.live(learning=True), a readout and a previous call to step"
            )
        readouts = self._model.readouts()
        if not isinstance(targets, Mapping) and len(readouts) == 1:
            targets = dict.fromkeys(readouts, targets)
        if not isinstance(targets, Mapping) or targets.keys() - readouts:
            received = list(targets) if isinstance(targets, Mapping) else type(targets).__name__
            raise ValueError(
                f"targets must be a dict with keys among {list(readouts)}, got {received}"
            )
        # One readout's partial_fit is already atomic.
        with restore_on_failure(readouts.values() if len(targets) > 1 else ()):
            for name, target in targets.items():
                target = target if isinstance(target, Tensor) else torch.tensor(np.asarray(target))
                features = self._readout_inputs[readouts[name]]
                readouts[name].partial_fit(features, torch.atleast_1d(target)[None, None])

    def to_model(self) -> M:
        """Return an independent `ESNModel` with the current weights and states."""
        model = copy.deepcopy(self._model, {id(self._readout_inputs): {}})
        for readout in model.readouts().values() if self._tail_graph else ():
            readout._forward_pre_hooks.popitem()
        return model


def _record_readout_input(
    readout_inputs: dict[nn.Module, Tensor], readout: nn.Module, inputs: tuple[Tensor, ...]
) -> None:
    readout_inputs[readout] = inputs[0]


def _copy_contiguous(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
