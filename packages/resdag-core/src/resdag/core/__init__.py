"""Graph models: symbolic inputs, forecasting, live stepping and feature extraction."""

from resdag.core import symbolic as symbolic  # patches pytorch-symbolic before a module is created
from resdag.core.extractor import ReservoirFeatureExtractor
from resdag.core.live import LiveModel
from resdag.core.model import ESNModel
from resdag.core.symbolic import Input, reservoir_input

__all__ = ["ESNModel", "Input", "LiveModel", "ReservoirFeatureExtractor", "reservoir_input"]
