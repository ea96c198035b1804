"""The built-in components, as a plugin."""

import torch
from torch.nn import functional

from resdag._registry.hooks import Components, hookimpl


@hookimpl
def resdag_cells() -> Components:
    from resdag.layers import cells

    return cells.BY_NAME


@hookimpl
def resdag_topologies() -> Components:
    from resdag.weights import topologies

    return {name: getattr(topologies, name) for name in topologies.__all__}


@hookimpl
def resdag_initializers() -> Components:
    from resdag.weights import initializers

    return {name: getattr(initializers, name) for name in initializers.__all__}


@hookimpl
def resdag_readouts() -> Components:
    from resdag.layers import readouts

    return readouts.BY_NAME


@hookimpl
def resdag_activations() -> Components:
    names = ("relu", "leaky_relu", "elu", "gelu", "silu", "softplus", "softsign", "hardtanh")
    return {
        "tanh": torch.tanh,
        "sigmoid": torch.sigmoid,
        "sin": torch.sin,
        "identity": torch.positive,
        "linear": torch.positive,
        **{name: getattr(functional, name) for name in names},
    }
