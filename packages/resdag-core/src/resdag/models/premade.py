"""Published architectures."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from pytorch_symbolic.symbolic_data import SymbolicTensor
from torch import Tensor, nn

from resdag._checks import validate_integer
from resdag.core import ESNModel, reservoir_input
from resdag.engine import Call, Operand
from resdag.layers import (
    Average,
    BaseReservoirLayer,
    Concatenate,
    ESNLayer,
    NGReservoirLayer,
    Power,
    RidgeReadoutLayer,
    ScaledRidgeReadoutLayer,
)
from resdag.weights import Spec

type _Options = dict[str, Any]  # keyword arguments of a cell


def create_inputs(
    feedback_size: int, input_size: int | None, options: _Options
) -> list[SymbolicTensor]:
    """Return the symbolic feedback and any driver, with the dtype in `options`."""
    sizes = [feedback_size, input_size] if input_size else [feedback_size]
    return [reservoir_input(size, options.get("dtype")) for size in sizes]


def add_reservoir(
    size: int, inputs: Sequence[SymbolicTensor], cell: Spec = None, **options: Any
) -> SymbolicTensor:
    """Apply a new reservoir layer to the symbolic feedback and any driver."""
    sizes = [x.shape[-1] for x in inputs]
    options |= dict(zip(("feedback_size", "input_size"), sizes, strict=False), reservoir_size=size)
    layer = ESNLayer(**options) if cell is None else BaseReservoirLayer(cell, **options)
    states: SymbolicTensor = layer(*inputs)
    return states


def square_odd_units(states: SymbolicTensor) -> SymbolicTensor:
    """Square the units at odd indices."""
    features: SymbolicTensor = Power(2, slice(1, None, 2))(states)
    return features


def _get_feature_count(symbol: SymbolicTensor) -> int:
    feature_count = symbol.shape[-1]
    assert feature_count is not None  # only the batch size can be unknown
    return feature_count


def _add_readout(
    inputs: Sequence[SymbolicTensor],
    feature_groups: Sequence[SymbolicTensor],
    output_size: int | None,
    alpha: float,
    options: _Options,
    name: str = "output",
    readout_class: Callable[..., RidgeReadoutLayer] = RidgeReadoutLayer,
) -> SymbolicTensor:
    features = Concatenate()(*feature_groups) if len(feature_groups) > 1 else feature_groups[0]
    in_features = _get_feature_count(features)
    out_features = _get_feature_count(inputs[0]) if output_size is None else output_size
    readout = readout_class(
        in_features, out_features, name=name, alpha=alpha, dtype=options.get("dtype")
    )
    output: SymbolicTensor = readout(features)
    return output


def _spawn_options(options: _Options, reservoir_count: int) -> list[_Options]:
    """Return the options of each reservoir, with distinct seeds derived from any given seed."""
    if options.get("seed") is None:
        return [options] * reservoir_count
    seed_sequence = np.random.SeedSequence(validate_integer("seed", options["seed"], 0))
    return [options | {"seed": int(seed)} for seed in seed_sequence.generate_state(reservoir_count)]


def classic_esn(
    reservoir_size: int,
    feedback_size: int,
    output_size: int | None = None,
    *,
    input_size: int | None = None,
    alpha: float = 1e-6,
    **options: Any,
) -> ESNModel:
    """Build an ESN whose readout reads the inputs and the reservoir (Jaeger 2001).

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        output_size: Number of output features, or None for `feedback_size`.
        input_size: Number of driver features, or None for no driver.
        alpha: Ridge penalty of the readout.
        **options: Keyword arguments of `ESNLayer`, or `cell` and that cell's arguments.

    Returns:
        An unfitted model with a ridge readout named `"output"`.

    Example:
        >>> series = resdag.datasets.lorenz(500, seed=0) / 20
        >>> model = resdag.models.classic_esn(50, 3, seed=0)
        >>> _ = resdag.ESNTrainer(model).fit(series[:, :50], series[:, 50:-1], series[:, 51:])
        >>> model.forecast(series, horizon=10).shape
        torch.Size([1, 10, 3])
    """
    inputs = create_inputs(feedback_size, input_size, options)
    features = [*inputs, add_reservoir(reservoir_size, inputs, **options)]
    return ESNModel(inputs, _add_readout(inputs, features, output_size, alpha, options))


def ott_esn(
    reservoir_size: int,
    feedback_size: int,
    output_size: int | None = None,
    *,
    input_size: int | None = None,
    alpha: float = 1e-6,
    **options: Any,
) -> ESNModel:
    """Build a `classic_esn` with every other unit squared (Pathak, Hunt, Girvan, Lu and Ott 2018).

    The squares break the odd symmetry of tanh.

    Args:
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        output_size: Number of output features, or None for `feedback_size`.
        input_size: Number of driver features, or None for no driver.
        alpha: Ridge penalty of the readout.
        **options: Keyword arguments of `ESNLayer`, or `cell` and that cell's arguments.

    Returns:
        An unfitted model with a ridge readout named `"output"`.

    Example:
        >>> model = resdag.models.ott_esn(50, 3, spectral_radius=0.8)
        >>> model.readouts()["output"].in_features
        53
    """
    inputs = create_inputs(feedback_size, input_size, options)
    features = [*inputs, square_odd_units(add_reservoir(reservoir_size, inputs, **options))]
    return ESNModel(inputs, _add_readout(inputs, features, output_size, alpha, options))


def deep_esn(
    reservoir_sizes: Sequence[int],
    feedback_size: int,
    output_size: int | None = None,
    *,
    input_size: int | None = None,
    alpha: float = 1e-6,
    **options: Any,
) -> ESNModel:
    """Build a stack of reservoirs (Gallicchio, Micheli and Pedrelli 2017).

    Each reservoir drives the next. The readout reads the inputs and every reservoir.

    Args:
        reservoir_sizes: Number of units of each reservoir.
        feedback_size: Number of feedback features.
        output_size: Number of output features, or None for `feedback_size`.
        input_size: Number of driver features, or None for no driver.
        alpha: Ridge penalty of the readout.
        **options: Keyword arguments of `ESNLayer`, or `cell` and that cell's arguments. Those
            named `feedback_*` or `input_*` apply only to the first reservoir. Each reservoir gets a
            distinct seed derived from `seed`.

    Returns:
        An unfitted model with a ridge readout named `"output"`.

    Raises:
        ValueError: If `reservoir_sizes` is empty or not a sequence.

    Example:
        >>> model = resdag.models.deep_esn([30, 20], 3, seed=0)
        >>> model.readouts()["output"].in_features
        53
    """
    if not isinstance(reservoir_sizes, Iterable) or not len(reservoir_sizes):
        raise ValueError(
            f"reservoir_sizes must list a size for each layer, got {reservoir_sizes!r}"
        )
    inputs = create_inputs(feedback_size, input_size, options)
    first_options, *later_options = _spawn_options(options, len(reservoir_sizes))
    features = [*inputs, add_reservoir(reservoir_sizes[0], inputs, **first_options)]
    for size, layer_options in zip(reservoir_sizes[1:], later_options, strict=True):
        hidden_options = {
            k: v for k, v in layer_options.items() if not k.startswith(("feedback_", "input_"))
        }
        features.append(add_reservoir(size, features[-1:], **hidden_options))
    return ESNModel(inputs, _add_readout(inputs, features, output_size, alpha, options))


def ngrc(
    feedback_size: int,
    output_size: int | None = None,
    *,
    input_size: int | None = None,
    alpha: float = 1e-4,
    constant: bool = True,
    **options: Any,
) -> ESNModel:
    """Build a readout on an `NGReservoirLayer` (Gauthier, Bollt, Griffith and Barbosa 2021).

    Args:
        feedback_size: Number of feedback features.
        output_size: Number of output features, or None for `feedback_size`.
        input_size: Number of driver features, or None for no driver.
        alpha: Ridge penalty on standardised features. Monomials differ so much in scale that an
            unscaled penalty lets forecasts diverge. If they still diverge, increase it.
        constant: If True, the readout has a bias, which is the constant term.
        **options: Keyword arguments of `NGReservoirLayer`.

    Returns:
        An unfitted model with a `ScaledRidgeReadoutLayer` named `"output"`.

    Example:
        >>> model = resdag.models.ngrc(3, delays=2, degree=2)
        >>> model.readouts()["output"].in_features
        27
    """
    inputs = create_inputs(feedback_size, input_size, options)
    features = [NGReservoirLayer(feedback_size, input_size, **options)(*inputs)]
    return ESNModel(
        inputs,
        _add_readout(
            inputs,
            features,
            output_size,
            alpha,
            options,
            readout_class=partial(ScaledRidgeReadoutLayer, bias=constant),
        ),
    )


def hybrid_esn(
    physical_model: Callable[..., Tensor],
    reservoir_size: int,
    feedback_size: int,
    output_size: int | None = None,
    *,
    input_size: int | None = None,
    alpha: float = 1e-6,
    **options: Any,
) -> ESNModel:
    """Build an ESN that corrects an imperfect physical model (Pathak et al. 2018).

    The physical model's prediction is an input of both the reservoir and the readout. Every other
    unit is squared, as in `ott_esn`.

    Args:
        physical_model: A torch module or function that maps the feedback and any driver to an
            estimate of the next sample, independently for each time step.
        reservoir_size: Number of units.
        feedback_size: Number of feedback features.
        output_size: Number of output features, or None for `feedback_size`.
        input_size: Number of driver features, or None for no driver.
        alpha: Ridge penalty of the readout.
        **options: Keyword arguments of `ESNLayer`, or `cell` and that cell's arguments.

    Returns:
        An unfitted model with a ridge readout named `"output"`.

    Example:
        >>> model = resdag.models.hybrid_esn(torch.nn.Identity(), 50, 3)
        >>> model.readouts()["output"].in_features
        56
    """
    inputs = create_inputs(feedback_size, input_size, options)
    if not isinstance(physical_model, nn.Module):
        physical_model = Call(physical_model, [Operand(i) for i in range(len(inputs))], {})
    estimate = physical_model(*inputs)
    augmented_inputs = [Concatenate()(inputs[0], estimate), *inputs[1:]]
    features = [
        *augmented_inputs,
        square_odd_units(add_reservoir(reservoir_size, augmented_inputs, **options)),
    ]
    return ESNModel(inputs, _add_readout(inputs, features, output_size, alpha, options))


def ensemble_esn(
    reservoir_size: int,
    feedback_size: int,
    output_size: int | None = None,
    *,
    members: int = 5,
    average: str = "mean",
    input_size: int | None = None,
    alpha: float = 1e-6,
    **options: Any,
) -> ESNModel:
    """Build several `classic_esn` models whose average is the feedback (Jaeger and Haas 2004).

    Args:
        reservoir_size: Number of units of each member.
        feedback_size: Number of feedback features.
        output_size: Number of output features, or None for `feedback_size`.
        members: Number of members, at least 1.
        average: `"mean"` or `"median"`.
        input_size: Number of driver features, or None for no driver.
        alpha: Ridge penalty of each readout.
        **options: Keyword arguments of `ESNLayer`, or `cell` and that cell's arguments. Each
            member gets a distinct seed derived from `seed`.

    Returns:
        An unfitted model with one ridge readout per member. One target tensor fits them all.

    Example:
        >>> list(resdag.models.ensemble_esn(20, 3, members=2).readouts())
        ['output_0', 'output_1']
    """
    inputs, outputs = create_inputs(feedback_size, input_size, options), []
    member_count = validate_integer("members", members)
    for index, member_options in enumerate(_spawn_options(options, member_count)):
        features = [*inputs, add_reservoir(reservoir_size, inputs, **member_options)]
        outputs.append(
            _add_readout(inputs, features, output_size, alpha, options, f"output_{index}")
        )
    return ESNModel(inputs, Average(average)(*outputs))
