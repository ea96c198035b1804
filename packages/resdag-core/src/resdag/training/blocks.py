"""Validation of training data as blocks of consecutive steps, which are read in chunks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from resdag._checks import (
    check_finite,
    check_inputs,
    check_sequence,
    convert_to_tuple,
    get_input_name,
)
from resdag._data.arrays import read_tensor
from resdag.core.model import ESNModel
from resdag.layers import Average

type TensorOrArray = Tensor | NDArray[np.generic]
type Inputs = TensorOrArray | Sequence[TensorOrArray]
type Targets = TensorOrArray | Mapping[str, TensorOrArray]
type StreamItem = tuple[Inputs, Targets] | tuple[Inputs, Targets, TensorOrArray | None]


class Block(NamedTuple):
    """Consecutive steps, of which the first `washout` only update the reservoir states."""

    label: str  # identifies the block in error messages
    inputs: tuple[TensorOrArray, ...]
    targets: Mapping[str, TensorOrArray] = {}
    sample_weight: TensorOrArray | None = None
    washout: int = 0
    resets_states: bool = False
    is_continuation: bool = False  # if True, the boundary before it must not affect the result

    @property
    def batch_size(self) -> int:
        return self.inputs[0].shape[0]

    @property
    def step_count(self) -> int:
        return self.inputs[0].shape[1]


def read_steps(x: TensorOrArray, steps: slice, reference: Tensor | None = None) -> Tensor:
    """Return `x[:, steps]` as a tensor. A NumPy array takes the dtype and device of `reference`."""
    if isinstance(x, Tensor):
        return x[:, steps]
    chunk = read_tensor("The data", x[:, steps])
    return chunk if reference is None else chunk.to(reference)


def check_chunk(
    label: str, inputs: Sequence[Tensor], example_inputs: Sequence[Tensor], first_step: int
) -> None:
    """Require finite `inputs` that match `example_inputs`, for which the executor was selected."""
    for index, (x, example) in enumerate(zip(inputs, example_inputs, strict=True)):
        name = f"{label}: {get_input_name(index)}"
        if x.dtype != example.dtype or x.device != example.device:
            raise ValueError(
                f"{name} must be {example.dtype} on {example.device}, as in the first training "
                f"step, got {x.dtype} on {x.device}"
            )
        check_finite(name, x, first_step)


def _create_shape_proxy(label: str, x: TensorOrArray) -> Tensor:
    """Replace a NumPy array, which may exceed memory, with a zero-stride tensor of its shape."""
    if not isinstance(x, np.ndarray):
        return x
    if x.dtype.kind not in "biuf" or np.ma.is_masked(x):
        raise ValueError(f"{label} must contain real numbers and no masked values, got {x.dtype}")
    return torch.empty(()).expand(x.shape)


def create_warmup_blocks(model: ESNModel, inputs: Inputs | None, next_block: Block) -> list[Block]:
    """Validate the warmup inputs, and return one block, or no block if they have no steps."""
    proxies = [_create_shape_proxy("warmup_inputs", x) for x in convert_to_tuple(inputs)]
    if all(check_sequence("warmup_inputs", x)[1] == 0 for x in proxies):
        return []
    check_inputs("warmup_inputs", proxies, model.input_widths)
    batch_size, step_count, _ = proxies[0].shape
    if batch_size != next_block.batch_size:
        raise ValueError(
            f"warmup_inputs must have the batch size of {next_block.label}, "
            f"{next_block.batch_size}, got {batch_size}"
        )
    return [Block("warmup_inputs", convert_to_tuple(inputs), washout=step_count)]


def _is_ensemble(model: ESNModel) -> bool:
    """Return True if one `Average` reads every readout directly, so that all estimate its value."""
    nodes, readouts = model.graph.nodes, set(model.readouts().values())
    layers = [model._modules[node.name] if node.parents else None for node in nodes]
    return any(
        isinstance(layer, Average) and readouts <= {layers[parent] for parent in node.parents}
        for layer, node in zip(layers, nodes, strict=True)
    )


def create_training_block(
    model: ESNModel,
    label: str,
    inputs: Inputs,
    targets: Targets,
    sample_weight: Tensor | ArrayLike | None = None,
) -> Block:
    """Validate the shapes and the target names against `model`, without reading the values."""
    inputs = convert_to_tuple(inputs)
    check_inputs(label, [_create_shape_proxy(label, x) for x in inputs], model.input_widths)
    readouts, expected_shape = model.readouts(), tuple(inputs[0].shape[:2])
    if not readouts:
        raise ValueError("model has no readout to fit; apply one directly to a symbolic tensor")
    if not isinstance(targets, Mapping):
        if len(readouts) > 1 and not _is_ensemble(model):
            raise ValueError(
                f"targets must be a dict with the keys {list(readouts)}, "
                f"got {type(targets).__name__}"
            )
        targets = dict.fromkeys(readouts, targets)
    missing_names = [
        name
        for name, readout in readouts.items()
        if name not in targets and not (readout.trainable and targets)
    ]
    if missing_names or targets.keys() - readouts:
        raise ValueError(
            f"targets must name the readouts {list(readouts)}: missing {missing_names}, "
            f"unknown {[name for name in targets if name not in readouts]}"
        )
    for name, target in targets.items():
        target_label = f"The target of {name!r}"
        proxy = _create_shape_proxy(target_label, target)
        shape = check_sequence(target_label, proxy, readouts[name].out_features)
        if shape[:2] != expected_shape:
            raise ValueError(
                f"{target_label} must have the (batch, time) of {label}, {expected_shape}, "
                f"got {tuple(shape[:2])}"
            )
    if sample_weight is None:
        return Block(label, inputs, targets)
    weights = sample_weight if isinstance(sample_weight, Tensor) else np.asanyarray(sample_weight)
    if (shape := _create_shape_proxy("sample_weight", weights).shape) != expected_shape:
        raise ValueError(f"sample_weight must have shape {expected_shape}, got {tuple(shape)}")
    return Block(label, inputs, targets, weights)


def iterate_blocks(
    model: ESNModel, items: Iterable[StreamItem], washout: int, independent: bool
) -> Iterator[Block]:
    """Validate each item of a stream lazily, and assign the washout steps to its block."""
    target_names, batch_size, remaining_washout = None, None, washout
    for index, item in enumerate(items):
        label = f"block {index}"
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise TypeError(
                f"{label} must be (inputs, targets) or (inputs, targets, sample_weight), got "
                f"{type(item).__name__}"
            )
        block = create_training_block(model, label, *item)
        if set(block.targets) != (target_names := target_names or set(block.targets)):
            raise ValueError(
                f"{label} must have the targets of block 0, {sorted(target_names)}, "
                f"got {sorted(block.targets)}"
            )
        step_count = block.step_count
        if independent:
            if step_count <= washout:
                raise ValueError(
                    f"{label} must be longer than washout={washout}, got {step_count} steps"
                )
            yield block._replace(washout=washout, resets_states=True)
            continue
        if block.batch_size != (batch_size := batch_size or block.batch_size):
            raise ValueError(
                f"{label} must have the batch size of block 0, {batch_size}, got "
                f"{block.batch_size}. For separate runs, pass independent=True."
            )
        yield block._replace(washout=min(remaining_washout, step_count), is_continuation=index > 0)
        remaining_washout = max(0, remaining_washout - step_count)
