"""The public export functions."""

import copy
import re

import torch

from resdag.core import ESNModel
from resdag.core.rollout import warn_if_unfitted
from resdag.engine import Emitter, translate_step
from resdag.export.c import CEmitter
from resdag.storage.container import FilePath, replace_file


def export_c(model: ESNModel, path: FilePath, prefix: str = "resdag") -> None:
    """Write one step of a model, in evaluation mode, as a C99 file that needs only `math.h`.

    The file defines `void PREFIX_reset(T *state)`, `void PREFIX_step(T *state, const T *inputs,
    T *outputs)` and, in upper case, the array lengths `PREFIX_STATE_SIZE`, `PREFIX_INPUT_SIZE` and
    `PREFIX_OUTPUT_SIZE`. `T` is the model's dtype. Inputs and outputs are concatenated in the
    model's order, and may share one array. The step uses no heap and no mutable global.

    Args:
        model: A float32 or float64 model, such as `esn.model`. Its stored states are not exported.
        path: The file to replace atomically. Parent directories are created.
        prefix: The C identifier that starts each name in the file.

    Raises:
        TypeError: If `model` is not an `ESNModel`.
        ValueError: If `prefix` is not a C identifier, or the model does not run fused.

    Example:
        >>> model = resdag.ESN(20, seed=0).fit(np.sin(0.3 * np.arange(200))).model
        >>> resdag.export.export_c(model, "sine.c", prefix="sine")
    """
    if not (isinstance(prefix, str) and re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", prefix)):
        raise ValueError(f"prefix must be a C identifier, such as 'resdag', got {prefix!r}")
    emitter = CEmitter(prefix, _get_dtype(model))
    _emit_model(model, emitter)
    replace_file(path, emitter.source.encode())


def export_onnx(model: ESNModel, path: FilePath) -> None:
    """Write the step of `export_c` as an ONNX model, for any batch size.

    The graph maps `inputs` and `state`, both of shape `(batch, size)`, to `outputs` and
    `next_state`. A run starts from the JSON list in the metadata entry `initial_state`, which is
    all zeros unless a cell defines another initial state.

    Args:
        model: A float32 or float64 model, such as `esn.model`. Its stored states are not exported.
        path: The file to replace atomically. Parent directories are created.

    Raises:
        ImportError: If the `onnx` package is not installed.
        TypeError: If `model` is not an `ESNModel`.
        ValueError: If the model does not run fused.

    Example:
        >>> model = resdag.ESN(20, seed=0).fit(np.sin(0.3 * np.arange(200))).model
        >>> resdag.export.export_onnx(model, "sine.onnx")
    """
    from resdag.export.onnx import OnnxEmitter

    emitter = OnnxEmitter(_get_dtype(model))
    _emit_model(model, emitter)
    replace_file(path, emitter.model.SerializeToString())


def _get_dtype(model: ESNModel) -> torch.dtype:
    if not isinstance(model, ESNModel):
        raise TypeError(f"model must be an ESNModel, such as esn.model, got {type(model).__name__}")
    if (dtype := model.create_zero_inputs()[0].dtype) not in (torch.float32, torch.float64):
        raise ValueError(f"model must have dtype float32 or float64, got {dtype}")
    return dtype


def _emit_model[V](model: ESNModel, emitter: Emitter[V]) -> None:
    if not (reference := model.create_zero_inputs()[0]).is_cpu:
        model = copy.deepcopy(model).cpu()
    translate_step(model.system.with_evaluation_mode(), reference.dtype, emitter)
    warn_if_unfitted(model.modules())
