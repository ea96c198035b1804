"""A model's DAG, drawn by Graphviz."""

import html
import shutil
import sys
import warnings
from itertools import cycle
from os import PathLike
from pathlib import Path
from tempfile import mkdtemp

import graphviz
from torch import nn

from resdag.core import ESNModel
from resdag.layers import ReadoutLayer

_LAYER_COLOURS = (
    "#a5d8ff #ffd8a8 #b2f2bb #eebefa #ffec99 #ffc9c9 #99e9f2 #d0bfff #d8f5a2 #fcc2d7".split()
)
_IO_STYLE = {"shape": "ellipse", "style": "filled", "fillcolor": "#30343b", "fontcolor": "white"}


def _escape_text(text: str) -> str:
    printable = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    # Graphviz expands backslash escapes even in HTML-like labels.
    return html.escape(printable).replace("\\", "\\\\")


def _format_label(title: str, *details: str) -> str:
    """Return an HTML-like label with a bold title, and a line for each non-empty detail."""
    title, *lines = map(_escape_text, (title, *details))
    return f"<<b>{title}</b>" + "".join(f"<br/>{line}" for line in lines if line) + ">"


def _describe_trainability(layer: nn.Module) -> str:
    grad_flags = {weight.requires_grad for weight in layer.parameters()}
    if len(grad_flags) != 1:
        return "partly trainable" if grad_flags else ""
    return "trainable" if True in grad_flags else "frozen"


def _build_digraph(
    model: ESNModel, show_shapes: bool, show_trainable: bool, rankdir: str
) -> graphviz.Digraph:
    graph, layers = model.graph, dict(model.named_children())
    class_names = list(dict.fromkeys(layer._get_name() for layer in layers.values()))
    colours = dict(zip(class_names, cycle(_LAYER_COLOURS)))
    font = {"fontname": "Helvetica", "fontsize": "11"}
    box = {"shape": "box", "style": "filled,rounded"}
    digraph = graphviz.Digraph(graph_attr={"rankdir": rankdir}, node_attr=font | box)
    for index, (name, parents, shape) in enumerate(graph.nodes):
        shape_text = ""
        if show_shapes and shape:
            shape_text = f"({', '.join(['batch', 'time', *map(str, shape[2:])])})"
        if index < graph.input_count:
            role = f"driver {index}" if index else "feedback"
            digraph.node(str(index), _format_label(name, role, shape_text), **_IO_STYLE)
            continue
        class_name = (layer := layers[name])._get_name()
        title = (layer.name if isinstance(layer, ReadoutLayer) else None) or name
        details = (
            "" if title.startswith(class_name) else class_name,
            shape_text,
            _describe_trainability(layer) if show_trainable else "",
        )
        digraph.node(str(index), _format_label(title, *details), fillcolor=colours[class_name])
        digraph.edges((str(parent), str(index)) for parent in parents)
    for position, index in enumerate(graph.outputs, 1):
        label = _format_label(f"Output_{position}")
        digraph.node(f"output{position}", label, peripheries="2", **_IO_STYLE)
        digraph.edge(str(index), f"output{position}")
    return digraph


def _is_interactive_terminal() -> bool:
    """Return True in a terminal REPL. A notebook kernel also sets `sys.ps1`."""
    return hasattr(sys, "ps1") and "ipykernel" not in sys.modules and sys.stdin.isatty()


def plot_model(
    model: ESNModel,
    show_shapes: bool = False,
    show_trainable: bool = False,
    rankdir: str = "TB",
    save_path: str | PathLike[str] | None = None,
    format: str | None = None,
) -> "graphviz.Source | str":
    """Draw the model's DAG, with one colour per layer class.

    At an interactive prompt, a viewer opens unless `save_path` is given.

    Args:
        model: The model to draw.
        show_shapes: If True, label each node with its output shape.
        show_trainable: If True, label each layer that has parameters as frozen or trainable.
        rankdir: Layout direction: `"TB"`, `"LR"`, `"BT"` or `"RL"`.
        save_path: File to write. Missing parent directories are created.
        format: `"svg"`, `"png"` or `"pdf"`. Defaults to the suffix of `save_path`, else `"svg"`.

    Returns:
        A `graphviz.Source`. If the `dot` program is not installed and `save_path` is None, the DOT
        text is returned with a `UserWarning`.

    Raises:
        TypeError: If `model` is not an `ESNModel`.
        ValueError: If `rankdir` or `format` is not supported.
        RuntimeError: If `save_path` is given and the `dot` program is not installed.

    Example:
        >>> model = resdag.models.classic_esn(20, feedback_size=3)
        >>> diagram = resdag.viz.plot_model(model, show_shapes=True, save_path="model.svg")
    """
    if not isinstance(model, ESNModel):
        raise TypeError(f"model must be an ESNModel, got {type(model).__name__}")
    if rankdir not in ("TB", "LR", "BT", "RL"):
        raise ValueError(f"rankdir must be 'TB', 'LR', 'BT' or 'RL', got {rankdir!r}")
    if format is None:
        format = Path(save_path or "").suffix[1:].lower() or "svg"
    if format not in ("svg", "png", "pdf"):
        raise ValueError(
            f"format, or the suffix of save_path, must be 'svg', 'png' or 'pdf', got {format!r}"
        )
    dot_text: str = _build_digraph(model, show_shapes, show_trainable, rankdir).source
    if shutil.which("dot") is None:
        message = (
            "Graphviz's dot program was not found. Install it with `apt install graphviz`, "
            "`brew install graphviz` or `conda install graphviz`."
        )
        if save_path is not None:
            raise RuntimeError(f"Cannot write {save_path}. {message}")
        warnings.warn(f"{message} The DOT text is returned instead.", UserWarning, stacklevel=2)
        return dot_text
    source = graphviz.Source(dot_text, format=format)
    if save_path is not None:
        # `render` would write and then delete a file at `save_path` without its suffix.
        image_bytes = source.pipe()
        Path(save_path).parent.mkdir(parents=True, exist_ok=True)
        Path(save_path).write_bytes(image_bytes)
    elif _is_interactive_terminal():
        try:
            source.view(directory=mkdtemp(prefix="resdag-"), cleanup=True)
        except OSError as error:
            warnings.warn(
                f"No viewer opened; pass save_path instead: {error}", UserWarning, stacklevel=2
            )
    return source
