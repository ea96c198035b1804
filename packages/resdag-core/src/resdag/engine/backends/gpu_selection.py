"""Selects the first GPU executor that agrees with the reference on a few steps."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from resdag.engine.backends.cuda_graphs.executor import GraphExecutor, fork_generator
from resdag.engine.backends.reference import run_on_torch
from resdag.engine.fallback import Fallback, FallbackCause
from resdag.engine.generators import DrawLog
from resdag.engine.lowering.ir import Step
from resdag.engine.schedule import Apply, Executor, Result, Schedule, States, Tensors
from resdag.engine.time_dependence import is_close

# Slots and weights a step. One multiprocessor runs a whole batch member.
MAX_KERNEL_OPERATIONS = 400_000
_BATCH_SIZE, _STEP_COUNT = 2, 6
_TF32_TOLERANCE = 1e-2


class _AgreementCheck:
    """Random inputs, with the reference's results. No call advances a global generator."""

    def __init__(self, apply: Apply, inputs: Tensors, state_count: int) -> None:
        self._apply, self._device = apply, inputs[0].device
        self._states: States = [None] * state_count
        generator = torch.Generator().manual_seed(0)
        shapes = [(_BATCH_SIZE, _STEP_COUNT, x.shape[2]) for x in inputs]
        self._inputs = [
            torch.rand(s, generator=generator, device="cpu").to(inputs[0]) for s in shapes
        ]
        with DrawLog() as log:
            outputs, states = apply([x[:, :1].clone() for x in self._inputs], self._states)
        self.has_explicit_generator = log.has_explicit_generator
        self.state_shapes = [(len(state) // _BATCH_SIZE, state.shape[1]) for state in states]
        is_closed = outputs[0].shape[2:] == inputs[0].shape[2:]
        counts = (_STEP_COUNT // 2,) * 2 if is_closed else (_STEP_COUNT, 0)
        self._schedule = Schedule.from_counts(*counts)

    def check_graph(self, executor: GraphExecutor) -> bool:
        arguments = self._inputs, self._states, self._schedule
        with fork_generator(self._device):
            expected = run_on_torch(self._apply, self._apply, *arguments)
        with fork_generator(self._device):
            return self._is_close(executor(*arguments), expected)

    def check_kernel(self, run: Callable[[Tensors, States, Schedule, Tensors], Result]) -> bool:
        states, outputs, draws = self._states, list[list[Tensor]](), []
        with DrawLog() as log:
            for time, is_observed in enumerate(self._schedule.is_observed):
                frames = [x[:, time, None] for x in self._inputs]
                frames[0] = frames[0] if is_observed else outputs[-1][0]
                log.draws.clear()
                step_outputs, states = self._apply([x.clone() for x in frames], states)
                outputs.append(step_outputs)
                draws.append([draw.reshape(_BATCH_SIZE, 1, -1) for draw in log.draws])
            noises, expected = (
                [torch.cat(x, 1) for x in zip(*y, strict=True)] for y in (draws, outputs)
            )
        result = run(self._inputs, self._states, self._schedule, noises)
        return self._is_close(result, (expected, [state for state in states if state is not None]))

    def _is_close(self, result: Result, expected: Result) -> bool:
        is_single = self._inputs[0].dtype == torch.float32
        uses_tf32 = is_single and torch.backends.cuda.matmul.fp32_precision == "tf32"
        pairs = zip(result[0] + result[1], expected[0] + expected[1], strict=True)
        return all(is_close(*pair, _TF32_TOLERANCE if uses_tf32 else None) for pair in pairs)


@torch.no_grad()
def select_gpu_executor(
    step: Step | Fallback, apply: Apply, inputs: Tensors, state_count: int
) -> Executor | Fallback:
    """Select the kernel or else CUDA graphs. `step` is the lowered step, or why there is none."""
    check = _AgreementCheck(apply, inputs, state_count)
    if isinstance(step, Fallback):
        reason = step.message
    elif find_spec("triton") is None:
        reason = "Triton is not installed"
    else:
        from resdag.engine.backends.triton.executor import KernelExecutor

        reason = "the step is too large for one kernel"
        if (
            step.operation_count <= MAX_KERNEL_OPERATIONS
            and (kernel := KernelExecutor(step)).operation_count <= MAX_KERNEL_OPERATIONS
        ):
            if (
                failure := _find_failure("Triton kernel", lambda: check.check_kernel(kernel))
            ) is None:
                return kernel
            reason = failure.message
    if check.has_explicit_generator:
        message = f"{reason}, and a CUDA graph cannot replay seeded noise"
        return Fallback(FallbackCause.UNSUPPORTED_OPERATION, message)
    graph = GraphExecutor(apply, check.state_shapes, reason)
    return _find_failure("CUDA graph", lambda: check.check_graph(graph)) or graph


def _find_failure(name: str, check: Callable[[], bool]) -> Fallback | None:
    try:
        if check():
            return None
        problem = "disagrees with torch"
    except Exception as error:
        problem = f"failed ({type(error).__name__}: {error})"
    warnings.warn(f"The {name} {problem}, so a slower backend runs", RuntimeWarning, stacklevel=2)
    return Fallback(FallbackCause.BACKEND_FAILURE, f"the {name} {problem}")
