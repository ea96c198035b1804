"""Reservoir cells."""

from resdag.layers.cells.base import ReservoirCell
from resdag.layers.cells.delays import DelayCell, LegendreCell, NGCell
from resdag.layers.cells.esn import ESNCell
from resdag.layers.cells.gated import GatedCell
from resdag.layers.cells.network import NetworkCell
from resdag.layers.cells.physical import ContinuousCell, OscillatorCell, SpikingCell
from resdag.layers.cells.residual import ES2NCell, EulerCell, ResidualCell
from resdag.layers.cells.wrapped import GRUCell, LSTMCell, RNNCell, TorchCell

BY_NAME: dict[str, type[ReservoirCell]] = {
    "esn": ESNCell,
    "es2n": ES2NCell,
    "residual": ResidualCell,
    "euler": EulerCell,
    "gated": GatedCell,
    "oscillators": OscillatorCell,
    "continuous": ContinuousCell,
    "spiking": SpikingCell,
    "ngrc": NGCell,
    "delay": DelayCell,
    "legendre": LegendreCell,
    "rnn": RNNCell,
    "gru": GRUCell,
    "lstm": LSTMCell,
}

__all__ = [
    "ContinuousCell",
    "DelayCell",
    "ES2NCell",
    "ESNCell",
    "EulerCell",
    "GRUCell",
    "GatedCell",
    "LSTMCell",
    "LegendreCell",
    "NGCell",
    "NetworkCell",
    "OscillatorCell",
    "RNNCell",
    "ReservoirCell",
    "ResidualCell",
    "SpikingCell",
    "TorchCell",
]
