"""Advances a Gaussian state through one closed-loop step, by tangents or by an ensemble."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from resdag._data.arrays import Array
from resdag.core import ESNModel
from resdag.engine import Schedule, System, Tensors, build_tangent, close_loop, flatten_states
from resdag.layers import Delay


def _call_with_layer(
    function: Callable[..., Tensors], layer: nn.Module, *inputs: Tensor
) -> Tensors:
    return [*function(*inputs), layer(inputs[0])]


class Propagator(ABC):
    """A closed loop whose state is a sample, followed by the reservoir states that precede it."""

    def __init__(self, model: ESNModel) -> None:
        frames, system = model.create_zero_inputs(), model.system.with_evaluation_mode()
        self._reference = frames[0]
        self._names = {id(layer): name for name, layer in model.reservoirs().items()}
        if not system.reservoirs:  # `close_loop` requires a state
            delay = Delay(system.input_sizes[0]).to(self._reference)
            function = partial(_call_with_layer, system.function, delay)
            layers = {**system.layers, "delay": delay}
            system = System(function, layers, system.input_sizes).with_evaluation_mode()
        self._reservoirs = system.reservoirs
        templates = system.run(frames, Schedule.from_counts(1))[1]
        self._shapes = [template.shape for template in templates]
        states = [frames[0]]
        for layer, template in zip(system.reservoirs, templates, strict=True):
            state = layer.get_cell_system().cell.create_initial_state(len(template))
            states.append(torch.zeros_like(template) if state is None else state)
        self.initial_state: Array = flatten_states(states, 1)[0].double().numpy(force=True)
        closed_loop = self._transform_system(close_loop(system))
        self._plan = closed_loop.get_plan([frames[0][..., :1].clone(), *frames[1:]])

    def _transform_system(self, closed_loop: System) -> System:
        return closed_loop

    def _run_step(self, states: Array, drivers: Array) -> Array:
        """Advance `(batch, count, size)` states. Those of one batch member share their drivers."""
        batch_size, count, size = states.shape
        rows = np.repeat(np.pad(drivers, ((0, 0), (1, 0))), count, 0)[:, None]
        inputs = torch.from_numpy(rows).to(self._reference).split(self._plan.system.input_sizes, 2)
        state = torch.from_numpy(states.reshape(-1, size)).to(self._reference)
        _, (state,) = self._plan.run(inputs, Schedule.from_counts(1, keep_from=1), [state])
        return state.double().numpy(force=True).reshape(batch_size, count, size)

    def split_states(self, mean: Array) -> dict[str, Tensor]:
        """Return the reservoir states in a `(batch, size)` mean, by module name."""
        sizes = [self._reference.shape[2], *(shape.numel() for shape in self._shapes)]
        parts = torch.from_numpy(mean).to(self._reference).split(sizes, 1)[1:]
        return {
            self._names[id(layer)]: part.reshape(-1, shape[1])
            for layer, part, shape in zip(self._reservoirs, parts, self._shapes, strict=True)
            if id(layer) in self._names
        }

    @abstractmethod
    def propagate_state(self, mean: Array, factor: Array, drivers: Array) -> tuple[Array, Array]:
        """Advance a `(batch, size)` mean and its covariance `factor.mT @ factor`."""


class TangentPropagator(Propagator):
    """The extended Kalman filter's step: each row of the factor is a tangent vector."""

    def _transform_system(self, closed_loop: System) -> System:
        return build_tangent(
            closed_loop, 1
        )  # directions are batch members, so one trace serves all

    def propagate_state(self, mean: Array, factor: Array, drivers: Array) -> tuple[Array, Array]:
        points = np.broadcast_to(mean[:, None], factor.shape)
        points, factor = np.split(self._run_step(np.dstack([points, factor]), drivers), 2, 2)
        return points[:, 0], factor


class EnsemblePropagator(Propagator):
    """The ensemble filter's step: `rank + 1` members have exactly the given mean and covariance."""

    def propagate_state(self, mean: Array, factor: Array, drivers: Array) -> tuple[Array, Array]:
        member_count = factor.shape[1] + 1
        # A cosine basis is orthogonal to the mean, and puts no member far out in any direction.
        angles = np.outer(np.arange(member_count) + 0.5, np.arange(1, member_count))
        basis = np.sqrt(2) * np.cos(np.pi / member_count * angles)
        members = self._run_step(mean[:, None] + basis @ factor, drivers)
        offsets = members - members[:, :1]  # keeps a deterministic state, such as a counter, exact
        return members[:, 0] + offsets.mean(1), basis.T @ offsets / member_count
