"""Premade models. Each function returns an unfitted `ESNModel`."""

from resdag.models.parallel import parallel_esn
from resdag.models.premade import classic_esn, deep_esn, ensemble_esn, hybrid_esn, ngrc, ott_esn

__all__ = [
    "classic_esn",
    "deep_esn",
    "ensemble_esn",
    "hybrid_esn",
    "ngrc",
    "ott_esn",
    "parallel_esn",
]
