"""Fitting readouts."""

from resdag.training.conceptors import Conceptor, PatternMemory
from resdag.training.fine_tuning import FineTuningResult, fine_tune
from resdag.training.force import train_force
from resdag.training.trainer import ESNTrainer

__all__ = [
    "Conceptor",
    "ESNTrainer",
    "FineTuningResult",
    "PatternMemory",
    "fine_tune",
    "train_force",
]
