"""Compiles the generated kernel, and launches it with one program for each batch member."""

import linecache
from contextlib import nullcontext
from functools import lru_cache

import torch
import triton
from torch import Tensor

from resdag.engine.backends.triton import instructions
from resdag.engine.backends.triton.source import KernelSource
from resdag.engine.lowering.ir import Step
from resdag.engine.schedule import Result, Schedule, States, Tensors

# By default, libdevice flushes float32 subnormals to zero, and torch does not.
COMPILE_OPTIONS = {
    "num_warps": 8,
    "num_stages": 1,
    "enable_fp_fusion": True,
    "enable_reflect_ftz": False,
}


@lru_cache(maxsize=256)
def _create_kernel(source: str) -> triton.JITFunction:
    filename = f"<resdag kernel {hash(source)}>"  # Triton asks `inspect` for the source
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = dict(vars(instructions))
    exec(compile(source, filename, "exec"), namespace)
    # Lengths and strides vary from call to call, and must not cause a new compilation.
    names = namespace["run"].__code__.co_varnames[: namespace["run"].__code__.co_argcount]
    return triton.jit(namespace["run"], do_not_specialize=[n for n in names if n.startswith("n_")])


class KernelExecutor:
    """Runs one lowered step. `operation_count` counts the slots and weights of a step, padding included."""

    def __init__(self, step: Step) -> None:
        self.step, self.state_row_counts = step, [rows for rows, _ in step.state_shapes]
        self.description = f"fused (Triton): one kernel runs {step.describe_size()}"
        source, (dtype, device) = KernelSource(step), step.dtype_and_device
        self.operation_count, self.kernel = source.operation_count, _create_kernel(source.text)
        self._slots = torch.tensor(step.create_initial_slots(), dtype=dtype, device=device)
        self._weights = torch.tensor(source.weights.concatenate(), dtype=dtype, device=device)
        self._indices = torch.tensor(source.indices.concatenate(), dtype=torch.int32, device=device)

    def __call__(
        self, inputs: Tensors, states: States, schedule: Schedule, noises: Tensors | None = None
    ) -> Result:
        sources, outputs, final_states = self.step.prepare_tensors(inputs, states, schedule, noises)
        arguments = self.create_arguments(sources, outputs, final_states, schedule)
        with torch.cuda.device(inputs[0].device) if inputs[0].is_cuda else nullcontext():
            self.kernel[(len(inputs[0]),)](*arguments, **COMPILE_OPTIONS)
        return outputs, final_states

    def create_arguments(
        self, sources: Tensors, outputs: Tensors, states: Tensors, schedule: Schedule
    ) -> list[Tensor | int]:
        slots = self._slots.repeat(len(sources[0]))
        is_observed = torch.tensor(schedule.is_observed, dtype=torch.int32, device=slots.device)
        arguments: list[Tensor | int] = [slots, self._weights, self._indices, is_observed]
        arguments += len(is_observed), schedule.keep_from
        for x in (*sources, *outputs):
            arguments += x if x.numel() else slots, x.stride(0), x.stride(1)
        return [*arguments, *states]
