"""The two model file types: weights for an existing model, and a whole model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from resdag._memory import require_memory
from resdag._transaction import restore_on_failure
from resdag.core.persistence import names, validation
from resdag.core.persistence.settings import PYTHON_VERSION, collect_settings, find_differences
from resdag.core.stateful import StatefulModel
from resdag.storage import container, limits
from resdag.storage.codec import Decoder, Encoder
from resdag.storage.container import FilePath
from resdag.storage.devices import MapLocation
from resdag.storage.names import UntrustedError

_WRONG_KIND_MESSAGES = {
    "weights": "contains weights only. Build the model, and call model.load(path)",
    "model": "contains a whole model. Open it with ESNModel.load_full(path)",
}


class _WeightMismatchError(ValueError, RuntimeError):
    """A `ValueError`, as for any unusable file, and a `RuntimeError`, as `load_state_dict` raises."""


@contextmanager
def report_invalid_file(path: FilePath) -> Iterator[None]:
    """Raise `ValueError` for any error that the contents of `path` cause in the block."""
    try:
        yield
    except (UntrustedError, _WeightMismatchError, Warning):
        raise
    except Exception as error:
        reason = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"Cannot load {path}: {reason}") from error


def _write_file(path: FilePath, kind: str, content: object, metadata: dict[str, object]) -> None:
    encoder = Encoder(names)
    encoder.is_data_only = kind == "weights"  # `load` has no way to trust a file
    document = {"kind": kind, "content": encoder.encode(content, "model")}
    encoder.is_data_only = True
    document["metadata"] = encoder.encode(metadata, "metadata")
    try:
        limits.check_document(document, encoder.tensors)
    except ValueError as error:
        raise ValueError(f"Cannot save {path}, which could not be loaded: {error}") from None
    container.write_container(path, document, encoder.tensors)


def _read_file(
    path: FilePath, kind: str, map_location: MapLocation, trusted: bool
) -> tuple[Any, dict[str, Any]]:
    document, tensors = container.read_container(path)
    if document.get("kind") != kind:
        raise ValueError(
            f"{path} {_WRONG_KIND_MESSAGES.get(str(document.get('kind')), 'is damaged')}."
        )
    check_state = (lambda _class, _state: None) if trusted else validation.check_object_state
    decoder = Decoder(tensors, names, map_location, trusted, check_state)
    with report_invalid_file(path):
        require_memory("its content", limits.check_document(document, tensors))
        decoder.is_data_only = kind == "weights"
        content = decoder.decode(document["content"])
        decoder.is_data_only = True
        metadata = decoder.decode(document["metadata"])
        validation.check_mapping("metadata", metadata)
    return content, metadata


def save_model(model: StatefulModel, path: FilePath, metadata: dict[str, object]) -> None:
    _write_file(path, "model", model, metadata)


def load_model(
    path: FilePath, map_location: MapLocation, trusted: bool
) -> tuple[object, dict[str, Any]]:
    if not container.is_pickle(path):
        model, metadata = _read_file(path, "model", map_location, trusted)
        if isinstance(model, StatefulModel) and not trusted:
            with report_invalid_file(path):
                validation.check_model(model)
        return model, metadata
    if not trusted:
        raise UntrustedError("unpickling (it was not written by save_full)")
    return torch.load(path, map_location, weights_only=False), {}


def save_weights(
    model: StatefulModel, path: FilePath, include_states: bool, metadata: dict[str, object]
) -> None:
    content = {
        "weights": dict(model.state_dict()),
        "settings": collect_settings(model),
        "python": PYTHON_VERSION,
        "states": model.get_reservoir_states() if include_states else {},
    }
    _write_file(path, "weights", content, metadata)


def load_weights(
    model: StatefulModel, path: FilePath, strict: bool, load_states: bool
) -> dict[str, Any]:
    if container.is_pickle(path):
        raise ValueError(
            f"{path} was written by torch.save or pickle, not by model.save. For a whole model "
            "from a source that you trust, use ESNModel.load_full(path, trusted=True)."
        )
    content, metadata = _read_file(path, "weights", None, trusted=False)
    with report_invalid_file(path):
        validation.check_weights_content(content)
        differences = "; ".join(_find_incompatibilities(model, content, strict))
    if differences:
        if strict:
            raise ValueError(
                f"{path} is incompatible with this model: {differences}. Build the model as it was "
                "saved, or pass strict=False to load regardless."
            )
        warnings.warn(f"{path} is loaded although {differences}", UserWarning, stacklevel=3)
    if load_states and not content["states"]:
        message = (
            f"{path} contains no reservoir states; save with include_states=True to store them"
        )
        if strict:
            raise ValueError(f"{message}, or pass strict=False to keep the current states")
        warnings.warn(message, UserWarning, stacklevel=3)
    with report_invalid_file(path), restore_on_failure([model]):
        has_new_indices = validation.has_new_indices(model, content["weights"])
        try:
            model.load_state_dict(content["weights"], strict)
        except RuntimeError as error:
            raise _WeightMismatchError(f"Cannot load {path}: {error}") from error
        if has_new_indices:
            validation.check_model_runs(model)
        if load_states:
            model.set_reservoir_states(content["states"], strict=False)
    return metadata


def _find_incompatibilities(
    model: StatefulModel, content: dict[str, Any], strict: bool
) -> list[str]:
    saved_settings, current_settings = content["settings"], collect_settings(model)
    differences = find_differences(saved_settings, current_settings, content.get("python"))
    if (
        strict
        and not differences
        and (missing_keys := sorted(saved_settings.keys() - current_settings.keys()))
    ):
        differences.append(f"the model lacks {', '.join(missing_keys[:3])}")
    for key, current_weight in model.state_dict().items():
        saved_weight = content["weights"].get(key)
        are_tensors = isinstance(saved_weight, Tensor) and isinstance(current_weight, Tensor)
        if (
            are_tensors
            and torch.promote_types(saved_weight.dtype, current_weight.dtype)
            != current_weight.dtype
        ):
            differences.append(
                f"{key} would lose precision, from {saved_weight.dtype} to {current_weight.dtype}"
            )
            break
    return differences
