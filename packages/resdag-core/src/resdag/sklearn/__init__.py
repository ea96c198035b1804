"""Reservoirs as scikit-learn estimators."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError("resdag.sklearn needs scikit-learn: pip install scikit-learn")

from resdag.sklearn.estimators import ESNClassifier, ESNRegressor
from resdag.sklearn.transformer import ESNTransformer

__all__ = ["ESNClassifier", "ESNRegressor", "ESNTransformer"]
