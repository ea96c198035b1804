"""Diagrams of models, and plots of forecasts and reservoirs."""

from resdag.viz.diagram import plot_model
from resdag.viz.forecasts import plot_attractors, plot_field, plot_forecast
from resdag.viz.panels import plot_panel
from resdag.viz.reservoirs import plot_reservoir

__all__ = [
    "plot_attractors",
    "plot_field",
    "plot_forecast",
    "plot_model",
    "plot_panel",
    "plot_reservoir",
]
