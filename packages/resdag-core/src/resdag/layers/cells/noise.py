"""The random stream of a cell's state noise."""

from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from resdag.engine import Unwatched
from resdag.storage.schema import stored_as

# Torch's CPU sampler fills blocks of this size. With whole blocks, one draw for each step gives the
# same values as one draw for a run, so the noise depends on neither the backend nor the chunk size.
_BLOCK_SIZE = 16
# Separates the noise from the weights of the same seed, and from data after `torch.manual_seed(seed)`.
_SPAWN_KEY = (2**31,)


class _StoredFields(TypedDict):
    seed: int | None
    states: dict[str, bytes]


@stored_as("NoiseSource")
class NoiseSource(Unwatched):
    """Standard normal noise from one generator for each device. A copy continues independently.

    A traced step refers to the generators, so a cell must keep one source for its lifetime.

    Args:
        seed: A non-negative integer, or None to use torch's global generators.
    """

    def __init__(self, seed: int | None) -> None:
        if seed is not None:
            seed = int(np.random.SeedSequence(int(seed), spawn_key=_SPAWN_KEY).generate_state(1)[0])
        self.__setstate__({"seed": seed, "states": {}})

    def draw_like(self, state: Tensor) -> Tensor:
        """Return noise with the shape, dtype and device of `state`."""
        width = state.shape[-1]
        padded = state[..., :1].expand(*[-1] * (state.ndim - 1), width + -width % _BLOCK_SIZE)
        # An exported program cannot hold a generator.
        if self._seed is None or state.is_meta or torch.compiler.is_exporting():
            noise = torch.randn_like(padded, memory_format=torch.contiguous_format)
        else:
            generator = self._get_generator(str(state.device), self._seed)
            noise = torch.randn_like(
                padded, generator=generator, memory_format=torch.contiguous_format
            )
        return noise[..., :width]

    def _get_generator(self, device: str, seed: int) -> torch.Generator:
        if device in self._generators:
            return self._generators[device]
        generator = torch.Generator(device).manual_seed(seed)
        if (state := self._loaded_states.get(device)) is not None:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        return self._generators.setdefault(device, generator)

    def __getstate__(self) -> _StoredFields:
        generators = list(self._generators.items())
        states = {device: g.get_state().numpy().tobytes() for device, g in generators}
        return {"seed": self._seed, "states": self._loaded_states | states}

    def __setstate__(self, fields: _StoredFields) -> None:
        self._seed = None if fields["seed"] is None else int(fields["seed"])
        self._loaded_states = dict(fields["states"])
        self._generators: dict[str, torch.Generator] = {}
        # Other devices may be absent from this machine, so their states are restored on first use.
        if self._seed is not None and "cpu" in self._loaded_states:
            self._get_generator("cpu", self._seed)
