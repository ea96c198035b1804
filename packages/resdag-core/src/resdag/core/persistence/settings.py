"""The settings that, besides the weights, determine a model's behaviour.

Files store the keys and descriptions built here and compare them as text, so they must not change.
"""

import sys
import zlib
from functools import partial
from types import BuiltinFunctionType, FunctionType, NoneType

import numpy as np
from torch import Tensor

from resdag.core.stateful import StatefulModel
from resdag.engine import Unwatched
from resdag.layers import ReadoutLayer
from resdag.storage import schema

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_FUNCTION_PREFIX = "a function "
_IGNORED_ATTRIBUTES = {"training", "detach_state_between_calls", "inplace"}


def collect_settings(model: StatefulModel) -> dict[str, str]:
    """Describe the graph's connections, and each layer's class and public attributes, as text."""
    graph = model.graph
    settings = {"the outputs": ", ".join(graph.nodes[index].name for index in graph.outputs)}
    for node in graph.nodes:
        parents = ", ".join(graph.nodes[parent].name for parent in node.parents)
        key = f"the inputs of {node.name}"
        settings[key] = f"{settings[key]}; {parents}" if key in settings else parents
    for name, layer in model.named_modules():
        # A readout's settings affect how it is fitted, not its output.
        if layer is not model and not isinstance(layer, ReadoutLayer):
            settings[f"the class of {name}"] = schema.get_class_name(type(layer))
            for key, value in schema.convert_to_fields(type(layer), vars(layer)).items():
                if not (
                    key.startswith("_")
                    or key in _IGNORED_ATTRIBUTES
                    or isinstance(value, Unwatched)
                ):
                    settings[f"{name}.{key}"] = _describe_value(value)
    return settings


def find_differences(
    saved: dict[str, str], current: dict[str, str], saved_python_version: str | None
) -> list[str]:
    """Describe each setting that has another value in the file."""
    # A lambda is described by its bytecode, which only one Python version reproduces.
    can_compare_code = saved_python_version == PYTHON_VERSION
    return [
        f"{key} is {value} in the file but {current[key]} in the model"
        for key, value in saved.items()
        if value != current.get(key, value)
        and (
            can_compare_code or not (_FUNCTION_PREFIX in value and _FUNCTION_PREFIX in current[key])
        )
    ]


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu().clone().numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return f"an array with checksum {zlib.crc32(value.astype('<f4').tobytes())}"
    if isinstance(value, int | float | np.number):
        return repr(float(value))
    if isinstance(value, NoneType | str | slice | range):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_describe_value, value))})"
    if isinstance(value, dict):
        return _describe_value(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, partial):
        return _describe_value([value.func, value.args, value.keywords])
    if isinstance(value, FunctionType) and "<" in value.__qualname__:  # it has no unique name
        code = value.__code__
        closure_values = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        referenced_values = (*code.co_consts, *closure_values, *defaults)
        constants = [
            x for x in referenced_values if isinstance(x, int | float | str | BuiltinFunctionType)
        ]
        return _FUNCTION_PREFIX + _describe_value(
            [zlib.crc32(code.co_code), code.co_names, constants]
        )
    return str(getattr(value, "__name__", type(value).__name__))
