"""Determines how a model factory receives a candidate's seed."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from resdag import models
from resdag._registry.components import parameters_of
from resdag.weights import WeightSource, resolve


def get_seed_arguments(
    build: Callable[..., object], arguments: Mapping[str, Any], seed: int
) -> dict[str, int] | None:
    """Return the keywords that seed `build`, or None if only the global generators can seed it."""
    if "seed" in inspect.signature(build).parameters:
        return {"seed": seed}
    if isinstance(build, partial):
        arguments, build = {**build.keywords, **arguments}, build.func
    if build is models.ngrc:  # it has no random weights
        return {}
    is_premade = any(build is getattr(models, name) for name in models.__all__)
    if not is_premade or "seed" not in parameters_of(
        resolve("cell", arguments.get("cell") or "esn")[0]
    ):
        return None
    # A study stores only `seed`, from which its best model is rebuilt, so this must not change.
    generator = torch.Generator().manual_seed(WeightSource(seed).draw_seed())
    return {"seed": int(torch.randint(2**62, (), generator=generator, device="cpu"))}
