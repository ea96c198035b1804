"""Finds layers, such as `Conv1d` and `GRU`, whose output at one step depends on other steps.

The same frames go through a copy of the graph as one series and as a batch of single steps. The
copy has no user hooks, and its reservoirs return fixed random outputs.
"""

import copy
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from resdag.engine import _torch
from resdag.engine.generators import DrawLog
from resdag.engine.guards import Snapshot
from resdag.engine.passes import Cell, GraphFunction, Pass
from resdag.engine.schedule import Tensors, find_tensors


def is_close(result: Tensor, expected: Tensor, tolerance: float | None = None) -> bool:
    """Return True if the tensors are equal up to rounding, relative to the largest entry."""
    if result.numel() != expected.numel():
        return False
    if tolerance is None:
        tolerance = torch.finfo(expected.dtype).eps ** 0.5 if expected.is_floating_point() else 0
    scale = float(expected.double().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(
        result.flatten(), expected.flatten(), 0, tolerance * scale, equal_nan=True
    )


class TimeDependenceCheck:
    def __init__(
        self,
        function: GraphFunction,
        layers: dict[str, nn.Module],
        reservoirs: Sequence[nn.Module],
        snapshot: Snapshot,
    ) -> None:
        memo = {id(x): x for x in (*snapshot.other_objects, *snapshot.tensors) if _should_share(x)}
        for module in snapshot.modules:
            for hooks in _torch.get_forward_hook_tables(module):
                memo[id(hooks)] = OrderedDict()
        self._function, layers, self._reservoirs = copy.deepcopy(
            (function, layers, reservoirs), memo
        )
        self._squared_norms: dict[str, list[Tensor]] = {}
        for name, layer in layers.items():
            layer.eval().register_forward_hook(
                lambda _m, _x, y, name=name: self._record_squared_norm(name, y)
            )

    def _record_squared_norm(self, name: str, output: object) -> None:
        if tensors := find_tensors(output):
            self._squared_norms.setdefault(name, []).append(tensors[0].square().sum())

    def find_time_dependent_layer(
        self, inputs: Tensors, length: int, test_shape: tuple[int, int]
    ) -> str | None:
        """Describe a layer whose results differ for `(batch, time)` of `(1, length)` and `test_shape`."""
        generator = torch.Generator().manual_seed(0)
        noises = [torch.randn(length, x.shape[2], generator=generator).to(x) for x in inputs]
        # Layers may saturate far from the user's data, or show no time dependence near it.
        perturbed_inputs = []
        for x, noise in zip(inputs, noises, strict=True):
            frames = x[0].detach()[torch.arange(length) % x.shape[1]].nan_to_num(0, 0, 0)
            perturbed_inputs.append(frames + noise * (frames.std(0) + 0.01 * frames.abs().mean(0)))
        for series in (perturbed_inputs, noises):
            self._squared_norms.clear()
            reference_values = self._run_graph(series, length, (1, length))
            try:
                test_values = self._run_graph(series, length, test_shape)
            except RuntimeError as error:
                return f"a layer that cannot run on single steps ({error})"
            expected_values = (y[: test_shape[0] * test_shape[1]] for y in reference_values)
            if not all(map(is_close, test_values, expected_values)):
                names = (
                    n
                    for n, norms in self._squared_norms.items()
                    if not is_close(norms[0], norms[-1])
                )
                name = next(names, "") if test_shape[0] * test_shape[1] == length else ""
                return f"layer {name!r}" if name else "a layer"
        return None

    def _run_graph(self, series: Tensors, length: int, shape: tuple[int, int]) -> list[Tensor]:
        """Return the reservoirs' inputs and the graph's outputs, with frames along the first axis."""
        (batch_size, step_count), reservoir_inputs = shape, list[Tensor]()

        def scan_stub(
            index: int, cell: Cell, drives: Tensors, _state: Tensor | None
        ) -> tuple[Tensor, Tensor]:
            reservoir_inputs.extend(
                x.unflatten(0, (batch_size, -1)).transpose(1, 2).flatten(0, 1) for x in drives
            )
            size = (length, max(1, len(drives[0]) // batch_size), cell.output_size)
            random_outputs = (
                torch.rand(size, generator=torch.Generator().manual_seed(index)) * 2 - 1
            )
            outputs = (
                random_outputs[: batch_size * step_count]
                .unflatten(0, shape)
                .transpose(1, 2)
                .flatten(0, 1)
            )
            return outputs.to(drives[0]), outputs

        inputs = [x[: batch_size * step_count].unflatten(0, shape).clone() for x in series]
        with torch.no_grad(), DrawLog():
            stub_pass = Pass(self._reservoirs, [None] * len(self._reservoirs), scan_stub)
            outputs = stub_pass.run(self._function, inputs)[0]
        return reservoir_inputs + [y.flatten(0, 1) if y.ndim > 1 else y[None] for y in outputs]


def _should_share(value: object) -> bool:
    """Weights are too large to copy, and files and locks cannot be copied. Buffers may be written."""
    if isinstance(value, Tensor):
        return isinstance(value, torch.nn.Parameter) or value.requires_grad
    try:
        copy.copy(value)
    except TypeError:
        return True
    return False
