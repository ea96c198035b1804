"""Generates the fixed weights of reservoirs."""

from resdag.weights.source import Spec, WeightSource, resolve

__all__ = ["Spec", "WeightSource", "resolve"]
