"""Model-predictive control of a plant, through a fitted model whose drivers are the controls."""

from resdag.control.predictive import ControlPlan, PredictiveController

__all__ = ["ControlPlan", "PredictiveController"]
