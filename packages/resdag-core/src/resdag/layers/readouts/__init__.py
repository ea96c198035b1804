"""Layers that are fitted to targets without backpropagation."""

from resdag.layers.readouts.base import ReadoutLayer
from resdag.layers.readouts.elastic_net import ElasticNetReadoutLayer
from resdag.layers.readouts.online import LMSReadoutLayer, RLSReadoutLayer
from resdag.layers.readouts.regressor import SklearnReadoutLayer
from resdag.layers.readouts.ridge import CGReadoutLayer, RidgeReadoutLayer, ScaledRidgeReadoutLayer
from resdag.layers.readouts.statistics import Statistics

BY_NAME: dict[str, type[ReadoutLayer]] = {
    "ridge": RidgeReadoutLayer,
    "scaled_ridge": ScaledRidgeReadoutLayer,
    "cg": CGReadoutLayer,
    "rls": RLSReadoutLayer,
    "lms": LMSReadoutLayer,
    "elastic_net": ElasticNetReadoutLayer,
    "sklearn": SklearnReadoutLayer,
}

__all__ = [
    "CGReadoutLayer",
    "ElasticNetReadoutLayer",
    "LMSReadoutLayer",
    "RLSReadoutLayer",
    "ReadoutLayer",
    "RidgeReadoutLayer",
    "ScaledRidgeReadoutLayer",
    "SklearnReadoutLayer",
    "Statistics",
]
