"""State estimation from noisy and partial observations."""

from resdag.assimilation.estimation import StateEstimate, filter_series, smooth_series
from resdag.assimilation.state_space.fitting import fit_state_space

__all__ = ["StateEstimate", "filter_series", "fit_state_space", "smooth_series"]
