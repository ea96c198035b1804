"""Trains only the connections that a sparse reservoir has."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from resdag.layers.cells import NetworkCell

_INPUT_WEIGHT_NAMES = ("weight_feedback", "weight_input")


class _SparseMatrix(nn.Module):
    """Builds a square sparse matrix from the values of its entries."""

    def __init__(self, indices: Tensor, size: int) -> None:
        super().__init__()
        self.indices, self.shape = nn.Buffer(indices), (size, size)

    def forward(self, values: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(
            self.indices, values, self.shape, is_coalesced=True, check_invariants=False
        )


@contextmanager
def keep_sparse(module: nn.Module) -> Iterator[None]:
    """Make the nonzero connections the only parameters of each recurrent matrix, for a while.

    Inside the context, a recurrent matrix that has zeros is a sparse tensor, and
    `module.parameters()` has a vector of its nonzero values in its place. Create the optimizer
    there. On exit, the values are written back to the original parameter.

    Args:
        module: A model, layer or cell. The square matrices of each `NetworkCell` in it are
            converted, except for input weights and those that are pruned or parametrized.

    Example:
        >>> layer = resdag.ESNLayer(100, 3, trainable=True, seed=0)
        >>> with resdag.layers.keep_sparse(layer):
        ...     optimizer = torch.optim.Adam(layer.parameters())
        ...     layer(torch.ones(1, 10, 3)).sum().backward()
        ...     optimizer.step()
        >>> int(layer.weight_hh.count_nonzero())
        1000
    """
    owners: dict[nn.Parameter, list[tuple[NetworkCell, str]]] = {}
    for cell in (x for x in module.modules() if isinstance(x, NetworkCell)):
        for name, weight in cell.named_parameters(recurse=False, remove_duplicate=False):
            is_square = weight.shape == (cell.reservoir_size,) * 2
            is_excluded = name in _INPUT_WEIGHT_NAMES or name.endswith("_orig")
            if is_square and not is_excluded and (weight.is_sparse or not weight.all()):
                owners.setdefault(weight, []).append((cell, name))
    with ExitStack() as stack:
        for weight, attributes in owners.items():
            entries = weight.detach().to_sparse_coo().coalesce()
            values = nn.Parameter(entries.values().clone(), weight.requires_grad)
            matrix = _SparseMatrix(entries.indices().clone(), len(weight))
            stack.callback(_write_values, weight, matrix, values)
            for cell, name in attributes:
                stack.enter_context(_replace_weight(cell, name, matrix, values))
        yield


@torch.no_grad()
def _write_values(weight: nn.Parameter, matrix: _SparseMatrix, values: Tensor) -> None:
    entries = matrix(values)
    if weight.is_sparse or (weight.dtype, weight.device) != (values.dtype, values.device):
        weight.data = entries.clone() if weight.is_sparse else entries.to_dense()
    else:
        weight.copy_(entries.to_dense())
    weight.requires_grad_(values.requires_grad)


@contextmanager
def _replace_weight(
    cell: nn.Module, name: str, matrix: _SparseMatrix, values: nn.Parameter
) -> Iterator[None]:
    weight, names = getattr(cell, name), list(cell._parameters)
    setattr(cell, name, values)
    parametrize.register_parametrization(cell, name, matrix, unsafe=True)
    try:
        yield
    finally:
        parametrize.remove_parametrizations(cell, name, leave_parametrized=False)
        setattr(cell, name, weight)
        for key in filter(cell._parameters.__contains__, names):  # optimizers rely on the order
            cell._parameters[key] = cell._parameters.pop(key)
