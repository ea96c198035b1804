"""Runs the two steps of an `Adjoint` on the CPU.

A long run is split into segments. The forward pass keeps the tape of the last segment, and a
checkpoint of each other, from which the backward pass recomputes its tape.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from resdag._memory import allocate_like, require_memory
from resdag.engine.backends.cpu.assembly import Assembly
from resdag.engine.backends.cpu.executor import CpuExecutor, run_assembly
from resdag.engine.lowering.adjoint import Adjoint
from resdag.engine.lowering.ir import Step
from resdag.engine.schedule import Result, Schedule, States, Tensors

_MAX_SEGMENT_BYTES = 2**26
_MAX_SEGMENT_LENGTH = 2048  # also limits the rounding error of the accumulators


class CpuAdjointExecutor:
    """Holds the kernels' code for the weights at the time of its construction."""

    def __init__(self, adjoint: Adjoint) -> None:
        adjoint.derived_weights.refresh()
        self.adjoint, self.forward = adjoint, CpuExecutor(adjoint.forward)
        self.state_row_counts = self.forward.state_row_counts
        self.weight_gradients = adjoint.weight_gradients.copy_constants()
        self.factor_count = len(adjoint.backward.outputs) - len(adjoint.forward.inputs)
        spans = (
            *adjoint.forward.tape_stores,
            *adjoint.backward.inputs,
            *adjoint.backward.outputs,
        )
        self.frame_bytes = sum(x.size for x in spans) * adjoint.forward.dtype_and_device[0].itemsize
        self._backward: dict[tuple[bool, ...], CpuExecutor] = {}

    @property
    def description(self) -> str:
        return (
            f"{self.forward.description}, and its gradient {self.adjoint.backward.describe_size()}"
        )

    def get_backward(self, needs_input_gradients: tuple[bool, ...]) -> CpuExecutor:
        """Return the backward step without the gradients of the other inputs."""
        if (executor := self._backward.get(needs_input_gradients)) is None:
            step, is_kept = (
                self.adjoint.backward.copy(),
                (True,) * self.factor_count + needs_input_gradients,
            )
            step.outputs = [x for x, keeps in zip(step.outputs, is_kept, strict=True) if keeps]
            step.output_shapes = [
                x for x, keeps in zip(step.output_shapes, is_kept, strict=True) if keeps
            ]
            step.simplify()
            executor = self._backward[needs_input_gradients] = CpuExecutor(step)
        return executor


class _Segment(NamedTuple):
    start: int
    stop: int
    generator_states: list[Tensor]  # before each of its draws


class DifferentiableRun:
    """One forward pass, and any number of backward passes over the tensors that it returns."""

    def __init__(self, executor: CpuAdjointExecutor, inputs: Tensors, schedule: Schedule) -> None:
        self._executor, self._schedule, self._step = executor, schedule, executor.adjoint.forward
        self._batch_size = batch_size = inputs[0].shape[0]
        self._needs_input_gradients = tuple(x.requires_grad for x in inputs)
        backward = executor.get_backward(self._needs_input_gradients)
        # An assembly copies the weights, so later updates do not reach the backward pass.
        self._forward = executor.forward.get_assembly(batch_size)
        self._backward, self._backward_step = backward.get_assembly(batch_size), backward.step
        step_count, step_bytes = len(schedule.is_observed), batch_size * executor.frame_bytes
        length = max(
            min(_MAX_SEGMENT_BYTES // step_bytes, _MAX_SEGMENT_LENGTH), math.isqrt(step_count)
        )
        require_memory(
            f"The gradient of {step_count:,} steps at batch size {batch_size:,}",
            (2 * min(length, step_count) + step_count // length) * step_bytes,
        )
        self._bounds = [0, *range((step_count - 1) % length + 1, step_count + 1, length)]
        self._segments: list[_Segment] = []

    @property
    def is_checkpointed(self) -> bool:
        return len(self._bounds) > 2

    def run_forward(self, inputs: Tensors, states: States) -> tuple[Result, list[Tensor]]:
        """Return the result, and the checkpoints, the tape and the noises for `run_backward`."""
        step, (is_observed, keep_from), like = self._step, self._schedule, inputs[0]
        if not self.is_checkpointed:
            noises = self._draw_noises(like, 0, len(is_observed))
            tape = self._allocate_tape(like, len(is_observed))
            result = _run_step(step, self._forward, tape, inputs, states, self._schedule, noises)
            return result, [tape, *noises]
        shape = self._batch_size, len(is_observed) - keep_from
        outputs = [allocate_like(like, (*shape, *sizes)) for sizes in step.output_shapes]
        checkpoint, saved = [like[:, :1]], list[Tensor]()
        for state, (row_count, width) in zip(states, step.state_shapes, strict=True):
            checkpoint.append(
                like.new_zeros(len(like) * row_count, width) if state is None else state
            )
        for start, stop in pairwise(self._bounds):
            noises = self._draw_noises(like, start, stop)
            if stop == len(is_observed):
                saved += [tape := self._allocate_tape(like, stop - start), *noises]
            else:
                saved += checkpoint
                tape = self._allocate_tape(like, 1).expand(-1, stop - start, -1)
            first_kept = min(max(start, keep_from), stop - 1)  # the next segment may read the last
            chunks, final_states = self._run_segment(
                inputs, checkpoint, tape, noises, start, first_kept
            )
            checkpoint = [chunks[0][:, -1:].clone(), *final_states]
            for output, chunk in zip(outputs, chunks, strict=True) if stop > keep_from else ():
                output[:, first_kept - keep_from : stop - keep_from] = chunk
        return (outputs, final_states), saved

    def _run_segment(
        self,
        inputs: Tensors,
        checkpoint: Tensors,
        tape: Tensor,
        noises: Tensors,
        start: int,
        first_kept: int,
    ) -> Result:
        """Run from `checkpoint`, which is the previous first output followed by the states."""
        stop = start + tape.shape[1]
        is_observed, inputs = (
            self._schedule.is_observed[start:stop],
            [x[:, start:stop] for x in inputs],
        )
        if not is_observed[0]:
            inputs[0] = torch.cat([checkpoint[0], inputs[0][:, 1:]], 1)
            is_observed = np.append(True, is_observed[1:])
        schedule = Schedule(is_observed, first_kept - start)
        return _run_step(self._step, self._forward, tape, inputs, checkpoint[1:], schedule, noises)

    def _allocate_tape(self, like: Tensor, length: int) -> Tensor:
        tile_count = -(-self._batch_size // self._forward.tile_size)
        return allocate_like(like, (tile_count, length, self._forward.tape_width))

    def _draw_noises(self, like: Tensor, start: int, stop: int) -> list[Tensor]:
        """Draw through private generators, whose states no other thread can change."""
        self._segments.append(segment := _Segment(start, stop, []))
        noises = []
        for index, source in enumerate(self._step.noise_generators):
            source = source or torch.default_generator
            segment.generator_states.append(source.get_state())
            noise, next_state = self._replay_noise(like, segment, index)
            source.set_state(next_state)
            noises.append(noise)
        return noises

    def _replay_noise(self, like: Tensor, segment: _Segment, index: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().set_state(segment.generator_states[index])
        shape = segment.stop - segment.start, self._batch_size, self._step.noises[index].size
        noise = like.new_empty(shape).normal_(generator=generator)
        return noise.transpose(0, 1), generator.get_state()

    def _replay_noises(self, like: Tensor, segment: _Segment) -> list[Tensor]:
        return [self._replay_noise(like, segment, i)[0] for i in range(len(self._step.noises))]

    def iterate_draws(self, like: Tensor) -> Iterator[Tensor]:
        """Yield the `(batch, size)` draws of the forward pass, step by step."""
        for segment in self._segments:
            for draws in zip(
                *(x.unbind(1) for x in self._replay_noises(like, segment)), strict=True
            ):
                yield from draws

    def run_backward(
        self, inputs: Tensors, saved: Tensors, cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Map the cotangents of the outputs and final states to the gradients of the sources."""
        step, like, factor_count = self._step, inputs[0], self._executor.factor_count
        states: States = [None, *cotangents[len(step.outputs) :]]
        input_gradients = [
            x.new_zeros(x.shape) if is_needed else None
            for x, is_needed in zip(inputs, self._needs_input_gradients, strict=True)
        ]
        totals: list[Tensor] = []
        for start, stop, tape, noises in self._iterate_tapes(inputs, saved):
            flags = self._schedule.is_observed[start:stop].tobytes()
            arguments = [_create_free_flags(flags, self._batch_size, like.dtype)]
            arguments += [x[:, start:stop] for x in inputs[1:]] + noises
            for cotangent, span in zip(cotangents, step.outputs, strict=False):
                arguments.append(self._slice_cotangent(like, cotangent, span.size, start, stop))
            schedule = Schedule.from_counts(stop - start)
            outputs, (*states, accumulators) = _run_step(
                self._backward_step, self._backward, tape, arguments, [*states, None], schedule, ()
            )
            sums = [accumulators.sum(0) if self._batch_size > 1 else accumulators]
            sums += map(_sum_outer_products, outputs[:factor_count:2], outputs[1:factor_count:2])
            totals = list(map(Tensor.add_, totals, sums)) if totals else sums
            gradients = (x[:, start:stop] for x in input_gradients if x is not None)
            for gradient, chunk in zip(gradients, outputs[factor_count:], strict=True):
                gradient.copy_(chunk[:, : gradient.shape[1]])
        return [*input_gradients, *states[1:], *self._executor.weight_gradients.evaluate(totals)]

    def _iterate_tapes(
        self, inputs: Tensors, saved: Tensors
    ) -> Iterator[tuple[int, int, Tensor, list[Tensor]]]:
        """Yield the bounds, the tape and the noises of each segment, from the last to the first."""
        (*segments, last), checkpoint_length = self._segments, 1 + len(self._step.states)
        tape, *noises = saved[len(segments) * checkpoint_length :]
        yield last.start, last.stop, tape.contiguous(), noises  # a hook may have copied the tape
        for index, segment in reversed(list(enumerate(segments))):
            checkpoint = saved[index * checkpoint_length : (index + 1) * checkpoint_length]
            start, stop, _ = segment
            if index == len(segments) - 1:  # the others are no longer, and reuse its memory
                buffer = self._allocate_tape(inputs[0], stop - start)
            tape, noises = buffer[:, : stop - start], self._replay_noises(inputs[0], segment)
            self._run_segment(inputs, checkpoint, tape, noises, start, stop)
            yield start, stop, tape, noises

    def _slice_cotangent(
        self, like: Tensor, cotangent: Tensor | None, width: int, start: int, stop: int
    ) -> Tensor:
        keep_from = self._schedule.keep_from
        if cotangent is None or stop <= keep_from:
            return like.new_zeros(width).expand(self._batch_size, stop - start, width)
        if self.is_checkpointed:
            cotangent = cotangent[:, max(0, start - keep_from) : stop - keep_from]
        if start >= keep_from:
            return cotangent.flatten(2).resolve_neg()
        padded = np.zeros((self._batch_size, stop - start, width), f"f{like.itemsize}")
        padded[:, keep_from - start :] = cotangent.flatten(2).numpy(force=True)  # faster than `pad`
        return torch.from_numpy(padded)


@lru_cache(16)
def _create_free_flags(is_observed: bytes, batch_size: int, dtype: torch.dtype) -> Tensor:
    is_free = torch.from_numpy(~np.frombuffer(is_observed, np.bool_))
    return is_free.to(dtype)[:, None].expand(batch_size, -1, -1)


def _run_step(
    step: Step,
    assembly: Assembly,
    tape: Tensor,
    inputs: Tensors,
    states: States,
    schedule: Schedule,
    noises: Tensors,
) -> Result:
    sources, outputs, final_states = step.prepare_tensors(inputs, states, schedule, noises)
    run_assembly(assembly, [*sources, *final_states, *outputs, tape], schedule, inputs[0].shape[0])
    return outputs, final_states


def _sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Sum over all axes of `(batch, time, matrix, row, size)` factors but the matrix and the size."""
    left, right = (x.movedim(2, 0).flatten(1, 3) for x in (left, right))
    return left.mT @ right
