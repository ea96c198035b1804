"""`ESN`: a forecaster with automatic scaling, hyperparameter search and prediction intervals."""

from resdag.forecaster.esn import ESN

__all__ = ["ESN"]
