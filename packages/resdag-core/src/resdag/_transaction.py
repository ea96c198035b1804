"""Atomic changes to modules."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def restore_on_failure(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Restore the weights and attributes of `modules` if the block raises."""
    snapshots = [
        (
            module,
            copy.deepcopy(module.state_dict()),
            [(m, vars(m).copy()) for m in module.modules()],
        )
        for module in modules
    ]
    try:
        yield
    except BaseException:
        for module, state_dict, attributes in snapshots:
            module.load_state_dict(state_dict)
            for submodule, values in attributes:
                vars(submodule).update(values)
        raise
