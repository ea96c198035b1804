"""A cell whose state is filtered by conceptors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from resdag.layers.cells.base import ReservoirCell
from resdag.storage.schema import stored_as


@stored_as("ConceptorCell")
class ConceptorCell(ReservoirCell):
    """Multiplies each state of a cell by a weighted sum of matrices. The driver has the weights.

    Args:
        cell: A cell without a driver, which is shared and not copied.
        matrices: A tensor of shape `(count, state_size, state_size)`.
    """

    matrices: Tensor

    def __init__(self, cell: ReservoirCell, matrices: Tensor) -> None:
        super().__init__(cell.state_size, cell.feedback_size, len(matrices))
        self.to(cell.anchor)
        self.cell = cell
        self.register_buffer("matrices", matrices.flatten(0, 1).to(cell.anchor, copy=True))

    def project_inputs(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([inputs[1], self.cell.project_inputs(inputs[:1])], -1)

    def create_initial_state(self, batch_size: int) -> Tensor | None:
        return self.cell.create_initial_state(batch_size)

    def forward(self, drive: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        count = self.input_sizes[1]
        _, state = self.cell(drive[:, count:], state)
        filtered = linear(state, self.matrices).unflatten(-1, (count, -1))
        state = (drive[:, :count, None] * filtered).sum(1)
        return state, state
