"""Signatures that identify a loss, a target function or a model by what it computes.

Source code cannot identify them: a function's result may depend on any closure, default or global,
while an added log statement or call counter changes nothing. Studies store these signatures, so
the probe inputs must not change.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from resdag.core import ESNModel
from resdag.core.persistence.settings import collect_settings
from resdag.engine import Schedule, torch_only
from resdag.forecaster import ESN
from resdag.hpo.split import Loss, ValidationSplit

type Signature = dict[str, str | list[float]]
type TargetFunction = Callable[[Tensor, Tensor], Tensor | Mapping[str, Tensor]]

_PROBE_STEP_COUNT = 6  # too few for a chaotic reservoir to amplify rounding errors
_PROBE_ERRORS = np.geomspace(1e-3, 30, 12)  # in standard deviations
_PROJECTION_COUNT = 4
_TOLERANCE = 1e-4  # allows for float32 rounding on another machine


def encode_json(value: object) -> Any:
    """Convert `value` to JSON data, with a function's name in its place."""
    return json.loads(json.dumps(value, default=_encode_unsupported))


def _encode_unsupported(value: object) -> object:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor):
        value = value.detach().to_dense().to("cpu", copy=True).numpy()
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, set | frozenset) and any(isinstance(item, str) for item in value):
        return sorted(map(repr, value))  # the order of strings differs between processes
    qualified_name = getattr(value, "__qualname__", None)
    return qualified_name or (type(value).__qualname__ if " at 0x" in repr(value) else repr(value))


def compute_loss_signature(loss: Loss, split: ValidationSplit) -> Signature:
    """Evaluate `loss` on the validation data plus fixed errors, from tiny to large."""
    values = torch.cat(split.runs)[:, : split.feature_count].numpy()
    truth = split.extract_windows(0, split.horizon)[..., : split.feature_count].numpy()
    truth = np.where(np.isnan(truth), np.nanmean(values, 0), truth)
    pattern = np.sin(np.arange(1.0, truth.size + 1) ** 1.5).reshape(truth.shape) + 0.2
    growth = np.linspace(0, 1, split.horizon + 1)[1:, None] ** 2
    errors = pattern * growth * np.where((std := np.nanstd(values, 0)) > 0, std, 1)
    return {
        f"probe {index}": _encode_numbers(
            split.compute_loss(loss, torch.tensor(truth + size * errors))
        )
        for index, size in enumerate(_PROBE_ERRORS)
    }


def compute_targets_signature(targets: TargetFunction, split: ValidationSplit) -> Signature:
    """Evaluate `targets` on the first run."""
    series = split.runs[0][None, :, : split.feature_count]
    result = targets(series[:, :-1].clone(), series[:, 1:].clone())
    tensors = result if isinstance(result, Mapping) else {"targets": result}
    return {name: _project_values(torch.as_tensor(x)) for name, x in tensors.items()}


@torch.no_grad()
def compute_model_signature(model: ESNModel | ESN, rows: Tensor) -> Signature:
    """Describe an unfitted model's settings and its response to `rows`, without modifying it."""
    if isinstance(model, ESN):
        parameters = model.get_params() | {"device": None, "class": type(model)}
        return {name: json.dumps(encode_json(value)) for name, value in parameters.items()}
    # The response identifies a function; its bytecode differs between Python versions.
    signature: Signature = {
        name: text for name, text in collect_settings(model).items() if "a function " not in text
    }
    for name, readout in model.readouts().items():
        signature[f"the class of readout {name}"] = type(readout).__name__
        for key, value in vars(readout).items():
            if isinstance(value, int | float | str) and not key.startswith(("_", "training")):
                signature[f"readout {name}.{key}"] = repr(value)
    reference = model.create_zero_inputs()[0]
    inputs = list(rows[None, :_PROBE_STEP_COUNT].to(reference).split(model.input_widths, -1))
    with torch_only():  # too short to repay a trace
        schedule = Schedule.from_counts(inputs[0].shape[1])
        outputs, states = model.system.with_evaluation_mode().run(inputs, schedule)
    signature["dtype"] = str(reference.dtype)
    for kind, tensors in (("output", outputs), ("state", states)):
        for index, x in enumerate(tensors):
            if x is not None:
                signature[f"{kind} {index}"] = _project_values(x)
    return signature


def find_changed_entries(stored: Signature, current: Signature) -> list[str]:
    """Return the common entries that differ. Another release may have other entries."""
    return [key for key in stored if key in current and not _is_close(stored[key], current[key])]


def _is_close(stored: str | list[float], current: str | list[float]) -> bool:
    if isinstance(stored, str) or isinstance(current, str):
        return stored == current
    return bool(np.abs(np.subtract(stored, current)).max() <= _TOLERANCE * np.abs(stored).max())


def _project_values(x: Tensor) -> str | list[float]:
    """Reduce a tensor to a few numbers that depend on every element and on its position."""
    values = x.detach().cpu().double().flatten().numpy()
    phases = np.arange(1.0, len(values) + 1) ** 1.5
    with np.errstate(all="ignore"):
        return _encode_numbers(
            *(np.sin(phases * (k + 1)) @ values for k in range(_PROJECTION_COUNT))
        )


def _encode_numbers(*values: float) -> str | list[float]:
    return [float(value) for value in values] if np.isfinite(values).all() else "not finite"
