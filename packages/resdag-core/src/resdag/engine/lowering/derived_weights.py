"""Tensors that a step computes from trainable weights alone, such as `sigmoid(self.rate)`.

An ordinary trace folds their values into the step. An optimizer would then force a new trace at
each iteration, so the trace of an adjoint lists the operations, and repeats them after an update.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from resdag.engine import _torch
from resdag.engine.fallback import LoweringError
from resdag.engine.lowering.recorder import Args, Kwargs, map_nested
from resdag.engine.lowering.tracer import Tracer, get_value_storages
from resdag.engine.schedule import find_tensors
from resdag.engine.storage_versions import register_alias


class Operation(NamedTuple):
    operator: _torch.Operator
    args: Args
    kwargs: Kwargs
    results: list[Tensor]


def create_alias(value: object) -> object:
    """Return a tensor's memory without its autograd graph, and any other value as it is."""
    return register_alias(value.detach()) if isinstance(value, Tensor) else value


class DerivedWeights:
    """The operations on trainable weights, in order.

    Attributes:
        storages: The storages of the trainable weights, and of the tensors derived from them.
    """

    def __init__(self) -> None:
        self.storages: set[torch.UntypedStorage] = set()
        self._operations: list[Operation] = []

    def contains(self, tensor: Tensor) -> bool:
        return not self.storages.isdisjoint(get_value_storages(tensor))

    def record(
        self, tracer: Tracer, operator: _torch.Operator, args: Args, kwargs: Kwargs
    ) -> object:
        """Run an operation that reads some of `storages`, and no traced tensor."""
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise LoweringError(f"it draws random numbers ({operator})")
        if is_in_place := _torch.is_mutating(operator):
            self._prepare_write(tracer, operator, args[0])
        result, tensors = operator(*args, **kwargs), find_tensors(args, kwargs)
        results = find_tensors(result)
        if (
            results
            and not is_in_place
            and get_value_storages(*results) <= get_value_storages(*tensors)
        ):
            return result  # a view
        has_variable_shape = "to_sparse" in operator.name() or (
            torch.Tag.dynamic_output_shape in operator.tags
            and any(x.dtype == torch.bool and self.contains(x) for x in tensors)
        )
        has_indices = not all(x.is_floating_point() or x.dtype == torch.bool for x in results)
        if not results or has_variable_shape or has_indices:
            raise LoweringError(f"its structure depends on a trainable weight ({operator})")
        for x in tensors:
            if x.is_floating_point() or self.contains(x):
                tracer.referenced_storages |= get_value_storages(x)
        self.storages |= get_value_storages(*results)
        options = {name: map_nested(create_alias, value) for name, value in kwargs.items()}
        aliases = map_nested(create_alias, args), options, [x.detach() for x in results]
        self._operations.append(Operation(operator, *aliases))
        return result

    def _prepare_write(self, tracer: Tracer, operator: _torch.Operator, target: Tensor) -> None:
        """Turn a new constant into a derived tensor, as autograd's `1 - weight` requires."""
        storage, name = target.untyped_storage(), operator.overloadpacket.__name__
        is_new = storage in tracer.created_storages and storage not in tracer.referenced_storages
        if not (is_new and name.endswith("_")) or torch.Tag.inplace_view in operator.tags:
            raise LoweringError(f"it modifies a trainable weight, or a result of one ({operator})")
        tracer.created_storages.remove(storage)
        tracer.constant_folded_storages.discard(storage)  # those reads preceded the write
        restore = torch.ops.aten.alias.default, (target.clone(),), dict[str, object]()
        self._operations.append(Operation(*restore, [target.detach()]))

    @torch.no_grad()
    def refresh(self) -> None:
        """Recompute the derived tensors in place, from the current weights."""
        for operator, args, kwargs, results in self._operations:
            for pair in zip(results, find_tensors(operator(*args, **kwargs)), strict=True):
                target, source = (_torch.get_sparse_values(x) if x.is_sparse else x for x in pair)
                target.copy_(source)
