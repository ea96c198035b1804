"""Construction of a reservoir layer from any cell, passing only the settings that it accepts."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from resdag._registry.components import installed, parameters_of
from resdag.layers import BaseReservoirLayer
from resdag.weights import Spec, WeightSource, resolve
from resdag.weights.seeding import is_library_callable

DEFAULT_RESERVOIR_SIZE = 500
CELL_SETTINGS = (
    "reservoir_size spectral_radius leak_rate feedback_scale input_scale bias_scale".split()
)


def _resolve_cell(cell: Spec) -> tuple[Any, dict[str, Any]]:
    """Return the cell's factory and options. The arguments of a `partial` count as options."""
    factory, options = resolve("cell", cell)
    if isinstance(factory, torch.nn.Module) or not callable(factory):
        raise TypeError(f"cell must be a name, a class or a (name, options) pair, got {cell!r}")
    if not isinstance(factory, partial):
        return factory, dict(options)
    positional = inspect.signature(factory.func).bind_partial(*factory.args).arguments
    return factory.func, {**positional, **factory.keywords, **options}


def _is_plain_data(value: object) -> bool:
    if isinstance(value, list | tuple | range | dict):
        return all(map(_is_plain_data, value.values() if isinstance(value, dict) else value))
    scalar_types = int | float | str | np.generic | torch.dtype
    return value is None or isinstance(value, scalar_types | np.ndarray | torch.Tensor)


def encode_cell(cell: Spec) -> Spec:
    """Return `cell` as a name or a `(name, options)` pair, which a file's metadata can store."""
    if _is_plain_data(cell):
        return cell
    factory, options = _resolve_cell(cell)
    for option, value in options.items():
        if not _is_plain_data(value):
            raise ValueError(
                f"Cannot save the option {option!r} of cell: expected names, numbers or arrays, got "
                f"{value!r}. Register it with resdag.plugins.register, and pass its name."
            )
    registered_names = (c.name for c in installed("cell") if c.factory is factory)
    name = next(registered_names, getattr(factory, "__name__", type(factory).__name__))
    return (name, options) if options else name


class CellConfig:
    """A cell's name, class or `(name, options)` pair, and the settings that are not None."""

    def __init__(self, cell: Spec, seed: int | None, **settings: object) -> None:
        self.factory, options = _resolve_cell(cell)
        self._seed = seed
        self.parameter_names = set(parameters_of(self.factory))
        specified = {name: value for name, value in settings.items() if value is not None}
        if unsupported := sorted(specified.keys() - self.parameter_names):
            raise ValueError(f"cell={cell!r} has no setting {', '.join(unsupported)}")
        if duplicates := sorted(specified.keys() & options.keys()):
            raise ValueError(
                f"{', '.join(duplicates)} must be passed as a keyword or in the options of cell, "
                "got both"
            )
        self.fixed_settings = {**options, **specified}
        self._defaults = {
            "reservoir_size": DEFAULT_RESERVOIR_SIZE,
            "seed": seed,
            "dtype": torch.float64,
        }

    @property
    def has_array_settings(self) -> bool:
        """True if a fixed setting is an array, whose shape determines the reservoir size."""
        values = self.fixed_settings.values()
        return any(isinstance(value, torch.Tensor | np.ndarray | list) for value in values)

    @property
    def has_column_settings(self) -> bool:
        """True if the fixed settings may give the positions of the input columns a meaning."""
        return self.has_array_settings or any("initializer" in name for name in self.fixed_settings)

    def is_tunable(self, name: str) -> bool:
        """Return True if the cell accepts the setting `name` and the user did not fix it."""
        return name in self.parameter_names and name not in self.fixed_settings

    def build_layer(
        self, feedback_size: int, input_size: int, settings: Mapping[str, object]
    ) -> BaseReservoirLayer:
        """Build a frozen float64 layer with the entries of `settings` that the cell accepts."""
        merged = {
            **self._defaults,
            **self.fixed_settings,
            **{name: settings[name] for name in CELL_SETTINGS if name in settings},
        }
        options = {
            name: value
            for name, value in merged.items()
            if name in self.parameter_names or name in self.fixed_settings
        }
        options |= {"input_size": input_size} if input_size else {}
        is_seeded = "seed" in options or is_library_callable(self.factory)
        with nullcontext() if is_seeded else WeightSource(self._seed).seed_global_generators():
            return BaseReservoirLayer(self.factory, feedback_size=feedback_size, **options).double()
