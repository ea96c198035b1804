"""Reservoirs, readouts and the transforms between them."""

from resdag.layers.cells import ESNCell, NetworkCell, ReservoirCell
from resdag.layers.readouts import CGReadoutLayer, ReadoutLayer, RidgeReadoutLayer
from resdag.layers.reservoirs import BaseReservoirLayer, ESNLayer, NGReservoirLayer
from resdag.layers.transforms import Average, Concatenate, Delay, Power, Select, Standardize

__all__ = [
    "Average",
    "BaseReservoirLayer",
    "CGReadoutLayer",
    "Concatenate",
    "Delay",
    "ESNCell",
    "ESNLayer",
    "NGReservoirLayer",
    "NetworkCell",
    "Power",
    "ReadoutLayer",
    "ReservoirCell",
    "RidgeReadoutLayer",
    "Select",
    "Standardize",
]
