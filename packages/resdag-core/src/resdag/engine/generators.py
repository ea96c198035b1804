"""Runs the engine's checks without advancing any random generator."""

from typing import Any

import torch
from torch import Tensor

from resdag.engine import _torch
from resdag.engine.schedule import find_tensors


class DrawLog(_torch.DispatchMode):
    """Keeps the normal draws of a run, and on exit restores each generator that the run used.

    `fork_rng` would also rewind the draws of other threads when the run itself draws nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Tensor] = []
        self.has_explicit_generator = False
        self._states: list[tuple[torch.Generator, Tensor]] = []

    def __torch_dispatch__(
        self, operator: _torch.Operator, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in operator.tags:
            generator = kwargs.get("generator")
            self.has_explicit_generator |= generator is not None
            devices = [kwargs.get("device"), *(x.device for x in find_tensors(args))]
            device = next(filter(None, devices), torch.device("cpu"))
            if generator is None and device.type == "cuda":
                index = torch.cuda.current_device() if device.index is None else device.index
                generator = torch.cuda.default_generators[index]
            generator = generator or torch.default_generator
            self._states.append((generator, generator.get_state()))
        result = operator(*args, **kwargs)
        if operator.overloadpacket is torch.ops.aten.randn_like:
            self.draws.append(result.clone())
        return result

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        for generator, state in reversed(self._states):
            generator.set_state(state)
