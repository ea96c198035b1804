"""Scores for forecasts, and the Lyapunov analysis of reservoirs."""

from resdag.metrics.backtests import Backtest, backtest
from resdag.metrics.capacity import (
    Capacity,
    information_processing_capacity,
    recorded_memory_capacity,
)
from resdag.metrics.climate import distribution_distance, spectrum_distance
from resdag.metrics.horizon import valid_prediction_time
from resdag.metrics.memory import echo_state_index, memory_capacity
from resdag.metrics.panels import PanelBacktest, backtest_panel
from resdag.metrics.scores import mae, mase, nrmse, r2, rmse, smape
from resdag.metrics.spectra import closed_loop_lyapunov, kaplan_yorke_dimension, reservoir_lyapunov
from resdag.metrics.systems import largest_lyapunov
from resdag.metrics.units import (
    CANONICAL_LAMBDA_MAX,
    MACKEY_GLASS_LAMBDA,
    lyapunov_time,
    lyapunov_to_steps,
    steps_per_lyapunov_time,
    steps_to_lyapunov,
)

__all__ = [
    "CANONICAL_LAMBDA_MAX",
    "MACKEY_GLASS_LAMBDA",
    "Backtest",
    "Capacity",
    "PanelBacktest",
    "backtest",
    "backtest_panel",
    "closed_loop_lyapunov",
    "distribution_distance",
    "echo_state_index",
    "information_processing_capacity",
    "kaplan_yorke_dimension",
    "largest_lyapunov",
    "lyapunov_time",
    "lyapunov_to_steps",
    "mae",
    "mase",
    "memory_capacity",
    "nrmse",
    "r2",
    "recorded_memory_capacity",
    "reservoir_lyapunov",
    "rmse",
    "smape",
    "spectrum_distance",
    "steps_per_lyapunov_time",
    "steps_to_lyapunov",
    "valid_prediction_time",
]
