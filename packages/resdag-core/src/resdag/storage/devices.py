"""The device that a loaded tensor goes to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

type MapLocation = torch.device | str | dict[str, str] | Callable[[Any, str], Any] | None


def move_tensor(tensor: Tensor, saved_device: str, map_location: MapLocation) -> Tensor:
    """Move a CPU tensor as `torch.load` would. An unavailable `saved_device` stands for the CPU."""
    device: torch.device | str | None
    if isinstance(map_location, dict):
        device = {str(key): value for key, value in map_location.items()}.get(saved_device)
    elif callable(map_location):
        values = tensor.values() if tensor.is_sparse else tensor
        storage = map_location(values.untyped_storage(), saved_device)
        device = None if storage is None else storage.device
    else:
        device = map_location
    return tensor.to(_find_available_device(saved_device) if device is None else device)


def _find_available_device(name: str) -> torch.device:
    device, accelerator = torch.device(name), torch.accelerator.current_accelerator()
    device_count = (
        torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    )
    return device if (device.index or 0) < device_count else torch.device("cpu")
