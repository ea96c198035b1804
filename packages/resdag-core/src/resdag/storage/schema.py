"""The class and field names that files hold. They are part of the format, and never change.

A class binds itself to its stored name with `stored_as`, so it can be moved or renamed, and so can
its attributes. Names of parameters, buffers and submodules are also `state_dict` keys, and stay.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

type StoredFields = Mapping[str, Any]  # as decoded from a file, and not yet validated

# The fields that each class adds to those of its base classes.
_FIELDS = {
    "ESNModel": "graph input_widths",
    "Graph": "input_count nodes outputs",
    "Node": "",  # tuples are stored by position
    "Operand": "",
    "Operation": "name reflected has_constant constant",
    "Method": "name",
    "Call": "function args options",
    "ReservoirFeatureExtractor": "reservoirs output_size _trainable stateful",
    "BaseReservoirLayer": "cell detach_state_between_calls _holder",
    "StateHolder": "state program is_explicit",
    "ESNLayer": "",
    "NGReservoirLayer": "",
    "Delay": "",
    "ReservoirCell": "state_size feedback_size input_size output_size anchor",
    "NetworkCell": "reservoir_size activation weight_hh weight_feedback weight_input bias",
    "ESNCell": "leak_rate noise noise_source",
    "NoiseSource": "seed states",
    "ES2NCell": "proximity weight_skip",
    "ResidualCell": "response_gain skip_gain weight_skip",
    "EulerCell": "diffusion dt",
    "GatedCell": "weight_gates weight_reset weight_update",
    "ContinuousCell": "time_constant substeps",
    "OscillatorCell": "dt stiffness damping",
    "SpikingCell": "membrane_time trace_time threshold surrogate_slope",
    "DelayCell": "lags",
    "NGCell": "factors",
    "LegendreCell": "weight_hh weight_input",
    "ConceptorCell": "cell matrices",
    "TorchCell": "module",
    "RNNCell": "",
    "GRUCell": "",
    "LSTMCell": "",
    "BaselineCell": "slope taps level_gain slope_gain season season_gain",
    "SmoothingCell": "level_gain season_gain slope slope_gain damping threshold is_seasonal "
    "taps season coefficients",
    "WidenBounds": "low high weight",
    "EnvelopeCell": "low high growth",
    "StateSpaceCell": """input_weights output_weights process_variance observation_variance limits
        center scale""",
    "ReadoutLayer": "in_features out_features weight bias name statistics fitted",
    "RidgeReadoutLayer": "alpha",
    "ScaledRidgeReadoutLayer": "",
    "CGReadoutLayer": "max_iter tol",
    "ElasticNetReadoutLayer": "l1",
    "PatchReadoutLayer": "groups columns places",
    "RLSReadoutLayer": "alpha forgetting",
    "LMSReadoutLayer": "learning_rate normalized",
    "SklearnReadoutLayer": "estimator regressor",
    "Statistics": "features alpha count mean gram factor gram_trace",
    "PatchStatistics": "groups",
    "RecursiveLeastSquares": "weights rows centred alpha forgetting root mean count",
    "LeastMeanSquares": "weights rows rate normalized",
    "KeptRows": "blocks weighted",
    "Concatenate": "",
    "Average": "kind",
    "Standardize": "mean std inverted",
    "Select": "units",
    "Power": "exponent units",
    "SplitPatches": "columns",
    "StackPatches": "patches",
    "Compress": "strength inverse",
    "Confine": "",
}

CLASSES: dict[str, type] = {}
CLASS_NAMES: dict[type, str] = {}
_field_names: dict[type, Mapping[str, str]] = {}


def stored_as[C: type](name: str, /, **field_names: str) -> Callable[[C], C]:
    """Bind a class to a stored name, and each renamed attribute (keyword) to its stored field."""
    if unknown_fields := set(field_names.values()).difference(_FIELDS[name].split()):
        raise KeyError(f"The schema of {name} has no fields {sorted(unknown_fields)}")

    def register_class(cls: C) -> C:
        CLASSES[name], CLASS_NAMES[cls], _field_names[cls] = cls, name, field_names
        return cls

    return register_class


def get_class_name(cls: type) -> str:
    """Return the stored name of a declared class, and the Python name of any other."""
    return CLASS_NAMES.get(cls, cls.__name__)


@lru_cache(256)
def get_declared_fields(cls: type) -> frozenset[str]:
    """Return the stored fields of a class and its base classes."""
    names = (CLASS_NAMES[base] for base in cls.__mro__ if base in CLASS_NAMES)
    return frozenset(field for name in names for field in _FIELDS[name].split())


def is_undeclared_attribute(cls: type, name: str) -> bool:
    """Return True if `cls` itself has a stored name, and its schema lacks the attribute `name`."""
    return cls in CLASS_NAMES and (
        _get_field_names(cls).get(name, name) not in get_declared_fields(cls)
    )


@lru_cache(256)
def _get_field_names(cls: type) -> dict[str, str]:
    return {k: v for base in cls.__mro__ for k, v in _field_names.get(base, {}).items()}


def convert_to_fields[V](cls: type, attributes: Mapping[str, V]) -> dict[str, V]:
    """Rename an instance's attributes to stored fields. Undeclared attributes keep their names."""
    names = _get_field_names(cls)
    return {names.get(k, k): v for k, v in attributes.items()} if names else dict(attributes)


def convert_to_attributes[V](cls: type, fields: Mapping[str, V]) -> dict[str, V]:
    """Invert `convert_to_fields`."""
    names = {field: attribute for attribute, field in _get_field_names(cls).items()}
    return {names.get(k, k): v for k, v in fields.items()} if names else dict(fields)
