"""Tuning on closed-loop error, with Optuna."""

from resdag.hpo import losses
from resdag.hpo.search import Tuned, tune

__all__ = ["Tuned", "losses", "tune"]
