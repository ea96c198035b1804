"""Benettin's method as a cell that wraps a tangent system, so that the engine can fuse it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from resdag.engine import CellSystem, JvpFunction, Schedule, build_tangent, compute_jvp
from resdag.layers import ReservoirCell

type StepFunction = Callable[[Tensor], tuple[Tensor, Tensor]]

# Gram-Schmidt can be fused, but its trace grows with k * k * state_size. Above this value of that
# product, LAPACK's QR between fused segments is faster.
_MAX_GRAM_SCHMIDT_COST = 10_000
# The QR of a segment loses this factor in accuracy: the largest over the smallest growth.
_MAX_GROWTH_RATIO = 1e5
_MAX_SEGMENT_LENGTH = 64


def approximate_jvp(
    step: StepFunction, state: Tensor, direction: Tensor, relative_offset: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Approximate the result of `compute_jvp` by central differences."""
    offset = relative_offset * (1 + state.abs().amax(1, keepdim=True))
    forward, backward = (step(state + sign * offset * direction)[1] for sign in (1, -1))
    return *step(state), (forward - backward) / (2 * offset)


def select_jvp(step: StepFunction, state: Tensor, direction: Tensor) -> JvpFunction:
    """Select finite differences if autograd fails or misses a path, such as one through NumPy."""
    state = state + 0.01 * direction  # the step may not be differentiable at a zero state
    fine, coarse = (approximate_jvp(step, state, direction, offset)[2] for offset in (1e-6, 1e-5))
    try:
        exact = compute_jvp(step, state, direction)[2]
    except RuntimeError:
        return approximate_jvp
    is_mismatch = (exact - fine).norm() > 100 * (coarse - fine).norm() + 1e-6 * fine.norm()
    return approximate_jvp if is_mismatch else compute_jvp


class BenettinCell(ReservoirCell):
    """Orthonormalizes the tangents of `tangent_system` at each step, and outputs their log growth.

    If not `orthonormalizes`, the output is to be ignored.

    `initial_basis` has shape `(k, state_size)`. Its all-zero columns stay zero in every tangent.
    """

    def __init__(
        self, tangent_system: CellSystem, initial_basis: Tensor, orthonormalizes: bool
    ) -> None:
        feedback_size, *driver_sizes = tangent_system.input_sizes
        state_size = tangent_system.cell.state_size
        super().__init__(state_size, feedback_size, sum(driver_sizes), len(initial_basis))
        self.cell, self.initial_basis = tangent_system.cell, initial_basis
        zero_mask = ~initial_basis.any(0)
        self.zero_mask = zero_mask if zero_mask.any() else None
        self.orthonormalizes = orthonormalizes
        self.to(initial_basis)

    def project_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.cell.project_inputs(inputs)

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        k, size = self.initial_basis.shape
        base_state, tangents = self.cell(drive, state)[1].split([size, k * size], 1)
        tangents = tangents.unflatten(1, (k, size))
        if self.zero_mask is not None:
            tangents = tangents.masked_fill(self.zero_mask, 0)
        growth = tangents[:, :, 0]
        if self.orthonormalizes:
            growth, tangents = self._apply_gram_schmidt(tangents)
        return growth.log(), torch.cat([base_state, tangents.flatten(1)], 1)

    def _apply_gram_schmidt(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        # Written as products with ones, a sum and a broadcast each compile to one instruction.
        ones = self.initial_basis.new_ones(vectors.shape[2], 1)
        norms, unit_vectors = [], []
        for initial_vector in self.initial_basis:
            first = vectors[:, :1]
            norm = ((first * first) @ ones).sqrt()
            is_zero = (norm == 0).to(norm.dtype)  # a zero tangent is reset to `initial_vector`
            unit = first / ((norm + is_zero) @ ones.T) + is_zero @ initial_vector[None]
            norms.append(norm)
            unit_vectors.append(unit)
            if vectors.shape[1] > 1:
                vectors = vectors[:, 1:] - ((vectors[:, 1:] * unit) @ ones @ ones.T) * unit
        return torch.cat(norms, 1)[..., 0], torch.cat(unit_vectors, 1)


def measure_growth(
    system: CellSystem,
    jvp: JvpFunction,
    inputs: Sequence[Tensor],
    initial_state: Tensor,
    basis: Tensor,
    transient: int,
) -> tuple[Tensor, Tensor]:
    """Return each tangent's mean log growth per step after `transient`, and the final state."""
    (k, size), step_count = basis.shape, inputs[0].shape[1]
    is_fused = k == 1 or k * k * size <= _MAX_GRAM_SCHMIDT_COST
    cell = BenettinCell(build_tangent(system, k, jvp), basis, is_fused)
    plan = CellSystem(cell).get_plan(inputs)
    state = torch.cat([initial_state, basis.flatten().expand(len(initial_state), -1)], 1)
    if is_fused:
        (log_growth,), (state,) = plan.run(
            inputs, Schedule.from_counts(step_count, 0, transient), [state]
        )
        return log_growth.mean(1), state
    max_length = _MAX_SEGMENT_LENGTH if jvp is compute_jvp else 1  # differences need unit vectors
    total, time, length = state.new_zeros(len(state), k), 0, 1
    while time < step_count:
        length = min(length, (transient if time < transient else step_count) - time)
        segment = [x[:, time : time + length] for x in inputs]
        (next_state,) = plan.run(segment, Schedule.from_counts(length, 0, length), [state])[1]
        tangents = next_state[:, size:].unflatten(1, (k, size))
        q, r = torch.linalg.qr(tangents.mT)
        log_growth = r.diagonal(0, 1, 2).abs().log()
        # A whole segment must also stay far from overflow and underflow.
        highest, lowest = float(r.abs().max().log()), float(log_growth.min())
        loss = max(highest - lowest, abs(highest) / 10) / math.log(_MAX_GROWTH_RATIO)
        if length > 1 and not loss <= 1:
            length //= 2
            continue
        tangents.copy_(q.mT)
        total += log_growth if time >= transient else 0
        state, time = next_state, time + length
        length = min(2 * length if loss < 0.4 else length, max_length)
    return total / (step_count - transient), state
