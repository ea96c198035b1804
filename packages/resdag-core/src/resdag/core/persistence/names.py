"""The classes and functions that a model file may name without `trusted=True`."""

import operator
from functools import cache

import torch
from pytorch_symbolic import useful_layers
from torch import nn

from resdag._registry import components
from resdag.storage import schema

_FUNCTIONS = """abs cat concat cos exp log log1p mean median relu sigmoid sin sqrt square stack sum
    tanh""".split()
_SYMBOLIC_LAYERS = ("ConcatLayer", "StackLayer", "ReshapeLayer", "ViewCopyLayer")
_PLUGIN_KINDS = ("cell", "readout", "activation")


@cache
def _get_external_names() -> dict[str, object]:
    layers = [*vars(nn).values(), nn.modules.linear.NonDynamicallyQuantizableLinear]
    objects_by_name: dict[str, object] = {
        f"torch.nn:{cls.__name__}": cls
        for cls in layers
        if isinstance(cls, type) and cls.__module__.startswith("torch.nn.modules.")
    }
    objects_by_name |= {f"torch:{name}": getattr(torch, name) for name in _FUNCTIONS}
    objects_by_name["python:call"] = operator.call
    return objects_by_name | {
        f"symbolic:{name}": getattr(useful_layers, name) for name in _SYMBOLIC_LAYERS
    }


def _get_plugin_names() -> dict[str, object]:
    installed = (c for kind in _PLUGIN_KINDS for c in components.installed(kind))
    return {f"{c.kind}:{c.source}:{c.name}": c.factory for c in installed}


def find_name(value: object) -> str | None:
    if isinstance(value, type) and value in schema.CLASS_NAMES:
        return f"resdag:{schema.CLASS_NAMES[value]}"
    for get_names in (_get_external_names, _get_plugin_names):
        for name, entry in get_names().items():
            if entry is value:
                return name
    return None


def resolve_name(name: str) -> object:
    kind, _, suffix = name.partition(":")
    if kind == "resdag" and suffix in schema.CLASSES:
        return schema.CLASSES[suffix]
    known_objects = _get_plugin_names() if kind in _PLUGIN_KINDS else _get_external_names()
    if name in known_objects:
        return known_objects[name]
    if kind in _PLUGIN_KINDS:  # the same plugin may now have another source
        source, _, component = suffix.partition(":")
        try:
            return components.lookup(kind, component)
        except components.PluginError as error:
            raise ValueError(
                f"its {kind} was provided by {source}; install or register it. {error}"
            ) from None
    raise ValueError(f"it refers to {name!r}, which is not available in this installation")
