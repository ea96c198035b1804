"""Reservoir computing for PyTorch: build a DAG, fit it with one solve, run it closed-loop."""

import importlib
import pkgutil
from types import ModuleType

__path__ = pkgutil.extend_path(__path__, __name__)  # the other wheels add subpackages

from resdag import _wheels, models  # importing models declares its classes to the storage schema
from resdag.core import ESNModel, Input, ReservoirFeatureExtractor, reservoir_input
from resdag.forecaster import ESN
from resdag.layers import CGReadoutLayer, Concatenate, ESNLayer, RidgeReadoutLayer
from resdag.training import ESNTrainer

__version__ = "0.1.0"
__all__ = [
    "ESN",
    "CGReadoutLayer",
    "Concatenate",
    "ESNLayer",
    "ESNModel",
    "ESNTrainer",
    "Input",
    "ReservoirFeatureExtractor",
    "RidgeReadoutLayer",
    "models",
    "reservoir_input",
]


def __getattr__(name: str) -> ModuleType:
    if name in {module.name for module in pkgutil.iter_modules(__path__)} | _wheels.ADD_ONS:
        return importlib.import_module(f"resdag.{name}")
    raise AttributeError(f"module 'resdag' has no attribute {name!r}")
