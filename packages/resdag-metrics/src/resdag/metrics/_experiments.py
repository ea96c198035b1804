"""Setup for analyses that run on a copy of a model, so that the original is not modified."""

import copy
from collections.abc import Callable, Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from resdag._checks import check_finite, convert_to_tuple, get_input_name
from resdag.core import ReservoirFeatureExtractor
from resdag.layers import BaseReservoirLayer, ReservoirCell
from resdag.metrics._series import read_series
from resdag.weights import WeightSource

type ModelInputs = ArrayLike | Sequence[ArrayLike]


def copy_for_analysis[M: nn.Module](
    source: M, *, keep_noise: bool = False
) -> tuple[M, list[BaseReservoirLayer]]:
    """Return a frozen float64 copy in evaluation mode, and its reservoirs with reset states.

    With `keep_noise`, cells keep their mode, as they do in `ESNTrainer.fit`.
    """
    if not isinstance(source, nn.Module):
        raise TypeError(f"source must be a reservoir layer or a model, got {type(source).__name__}")
    source = copy.deepcopy(source).double().requires_grad_(False)
    cells = [m for m in source.modules() if keep_noise and isinstance(m, ReservoirCell)]
    training_cells = [cell for cell in cells if cell.training]
    source.eval()
    for cell in training_cells:
        cell.training = True
    reservoirs = [module for module in source.modules() if isinstance(module, BaseReservoirLayer)]
    for module in source.modules():
        if isinstance(module, ReservoirFeatureExtractor):
            module.stateful = True  # analyses set and read the stored states
    for layer in reservoirs:
        layer.reset_state()
    if not reservoirs:
        raise ValueError(
            f"Expected a module that contains a reservoir layer, got a {type(source).__name__} "
            "with no reservoir"
        )
    return source, reservoirs


class SeededNoiseMode(TorchFunctionMode):
    """Passes one seeded generator to `randn_like` and `torch.nn.init`, in this thread only."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = dict(kwargs or {})
        if function is torch.randn_like or "generator" in kwargs:
            kwargs["generator"] = self._generator
        return function(*args, **kwargs)


def read_first_member(
    name: str, inputs: ModelInputs | None, layer: BaseReservoirLayer
) -> list[Tensor]:
    """Return each input's first batch member, in the dtype and on the device of `layer`."""
    members = [read_series(name, x)[:1].to(layer.cell.anchor) for x in convert_to_tuple(inputs)]
    first_index = 1 if name == "forecast_inputs" else 0  # `forecast_inputs` omits the feedback
    for index, member in enumerate(members, first_index):
        check_finite(f"{name}: {get_input_name(index)}", member)
    return members


def sample_normal(shape: tuple[int, ...], seed: int | None, reference: Tensor) -> Tensor:
    """Draw standard normal values, in the dtype and on the device of `reference`."""
    return torch.from_numpy(WeightSource(seed).rng.standard_normal(shape)).to(reference)
