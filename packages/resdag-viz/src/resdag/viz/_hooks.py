"""The hook implementation behind `ESNModel.plot_model`."""

from os import PathLike

import graphviz

from resdag.core import ESNModel
from resdag.plugins import hookimpl
from resdag.viz.diagram import plot_model

# show_shapes, show_trainable, rankdir, save_path, format
type _PlotOptions = tuple[bool, bool, str, str | PathLike[str] | None, str | None]


@hookimpl
def resdag_plot_model(model: ESNModel, options: _PlotOptions) -> "graphviz.Source | str":
    return plot_model(model, *options)
