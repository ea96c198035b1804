"""The hooks that a plugin, a module named by a `resdag` entry point, may implement."""

from collections.abc import Callable, Mapping
from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("resdag")
hookimpl = pluggy.HookimplMarker("resdag")

type Factory = Callable[..., Any]  # the signature and the result depend on the component kind
type Components = Mapping[str, Factory]

HOOK_NAMES = {
    "cell": "resdag_cells",
    "topology": "resdag_topologies",
    "initializer": "resdag_initializers",
    "activation": "resdag_activations",
    "readout": "resdag_readouts",
}


@hookspec
def resdag_cells() -> Components:  # type: ignore[empty-body]
    """Return subclasses of `ReservoirCell`, by name."""


@hookspec
def resdag_topologies() -> Components:  # type: ignore[empty-body]
    """Return functions `(size, *, rng, **options)` that generate a square matrix, by name."""


@hookspec
def resdag_initializers() -> Components:  # type: ignore[empty-body]
    """Return functions `(rows, columns, *, rng, **options)` that generate a matrix, by name."""


@hookspec
def resdag_activations() -> Components:  # type: ignore[empty-body]
    """Return torch functions `(x, **options)`, by name."""


@hookspec
def resdag_readouts() -> Components:  # type: ignore[empty-body]
    """Return subclasses of `ReadoutLayer`, by name."""
