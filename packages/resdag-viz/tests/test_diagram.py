import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import graphviz
import pytest
from torch import nn

import resdag as rd
from resdag import _wheels

# In CI, a missing `dot` program fails these tests instead of skipping them.
requires_dot = pytest.mark.skipif(not (shutil.which("dot") or "CI" in os.environ), reason="no dot")
FILE_SIGNATURES = {"svg": b"<?xml", "png": b"\x89PNG", "pdf": b"%PDF"}


def build_model(name="next"):
    x, u = rd.reservoir_input(3), rd.reservoir_input(2)
    first = rd.ESNLayer(20, 3, 2)(x, u)
    concatenated = rd.Concatenate()(first, rd.ESNLayer(10, 20, trainable=True)(first))
    return rd.ESNModel(
        [x, u], [rd.RidgeReadoutLayer(30, 3, name=name)(concatenated), nn.Tanh()(first)]
    )


def parse_layout(source):
    """Return the nodes by title, and the edges, from the JSON output of `dot`."""
    layout = json.loads(source.pipe(format="json"))
    for node in layout["objects"]:
        node["lines"] = [op["text"] for op in node["_ldraw_"] if op["op"] == "T"]
    titles = [node["lines"][0] for node in layout["objects"]]
    edges = {(titles[edge["tail"]], titles[edge["head"]]) for edge in layout["edges"]}
    return dict(zip(titles, layout["objects"], strict=True)), edges


@requires_dot
def test_draws_every_edge_with_a_colour_for_each_class():
    source = build_model().plot_model()
    assert (type(source), source.format) == (graphviz.Source, "svg")
    nodes, edges = parse_layout(source)
    assert edges == {
        ("Input_1", "ESNLayer_1"),
        ("Input_2", "ESNLayer_1"),
        ("ESNLayer_1", "ESNLayer_2"),
        ("ESNLayer_1", "Concatenate_1"),
        ("ESNLayer_2", "Concatenate_1"),
        ("Concatenate_1", "next"),
        ("ESNLayer_1", "Tanh_1"),
        ("next", "Output_1"),
        ("Tanh_1", "Output_2"),
    }
    assert nodes["ESNLayer_1"]["fillcolor"] == nodes["ESNLayer_2"]["fillcolor"]
    assert len({node["fillcolor"] for node in nodes.values()}) == 5
    io_titles = {title for title, node in nodes.items() if node["shape"] != "box"}
    assert io_titles == {"Input_1", "Input_2", "Output_1", "Output_2"}
    assert nodes["ESNLayer_1"]["lines"] == ["ESNLayer_1"]


@requires_dot
def test_options_add_shape_and_trainability_labels():
    nodes, _ = parse_layout(build_model().plot_model(show_shapes=True, show_trainable=True))
    assert nodes["ESNLayer_1"]["lines"][1:] == ["(batch, time, 20)", "frozen"]
    assert nodes["ESNLayer_2"]["lines"][1:] == ["(batch, time, 10)", "trainable"]
    assert nodes["Tanh_1"]["lines"][1:] == ["(batch, time, 20)"]


@requires_dot
@pytest.mark.parametrize(
    ("rankdir", "axis", "sign"), [("TB", 1, -1), ("BT", 1, 1), ("LR", 0, 1), ("RL", 0, -1)]
)
def test_rankdir_sets_edge_direction(rankdir, axis, sign):
    nodes, edges = parse_layout(build_model().plot_model(rankdir=rankdir))
    positions = {title: sign * float(node["pos"].split(",")[axis]) for title, node in nodes.items()}
    assert all(positions[tail] < positions[head] for tail, head in edges)


@requires_dot
@pytest.mark.parametrize(
    "name", ['a"b', "<b>x</b> &amp; y", "a:b -> {c}", r"\N\n\G", "end\\", "λ'"]
)
def test_layer_names_are_rendered_literally(name):
    assert (name, "Output_1") in parse_layout(build_model(name).plot_model())[1]


@requires_dot
def test_control_characters_are_escaped():
    assert r"a\nb\x00" in parse_layout(build_model("a\nb\0").plot_model())[0]


@requires_dot
@pytest.mark.parametrize(
    ("path", "format", "expected_format"),
    [
        ("model.png", None, "png"),
        ("model.PDF", None, "pdf"),
        ("diagram", None, "svg"),
        ("diagram", "png", "png"),
        (Path("new/model.v2.svg"), None, "svg"),
    ],
)
def test_save_path_is_the_only_file_written(path, format, expected_format, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").write_text("weights")
    assert build_model().plot_model(save_path=path, format=format).format == expected_format
    assert Path(path).read_bytes().startswith(FILE_SIGNATURES[expected_format])
    assert {file for file in Path().rglob("*") if file.is_file()} == {Path("model"), Path(path)}
    assert Path("model").read_text() == "weights"


@pytest.mark.parametrize(
    "options", [{"rankdir": "UP"}, {"format": "gif"}, {"save_path": "model.jpg"}]
)
def test_invalid_options_raise_value_error(options):
    with pytest.raises(ValueError, match="must be"):
        build_model().plot_model(**options)


@requires_dot
def test_viewer_opens_only_in_a_terminal_repl_without_save_path(tmp_path, monkeypatch, capsys):
    model, opened_paths = build_model(), []
    monkeypatch.setattr(graphviz.Source, "_view", lambda _, path, **__: opened_paths.append(path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    model.plot_model()
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    model.plot_model(save_path=tmp_path / "model.svg")
    with monkeypatch.context() as notebook:
        notebook.setitem(sys.modules, "ipykernel", object())
        assert list(model.plot_model()._repr_mimebundle_()) == ["image/svg+xml"]
    assert (opened_paths, capsys.readouterr().out) == ([], "")
    model.plot_model()
    assert [Path(path).parent.parent for path in opened_paths] == [tmp_path]

    monkeypatch.setattr(graphviz.Source, "_view", lambda *_, **__: (tmp_path / "none").stat())
    with pytest.warns(UserWarning, match="No viewer opened"):
        model.plot_model()


def test_missing_dot_warns_or_raises_with_save_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(UserWarning, match="install graphviz"):
        assert build_model().plot_model().startswith("digraph")
    with pytest.raises(RuntimeError, match="install graphviz"):
        build_model().plot_model(save_path=tmp_path / "figures" / "model.png")
    assert not list(tmp_path.iterdir())


def test_missing_wheel_is_named_in_import_error(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", list)
    _wheels.load_add_on_hooks.cache_clear()
    with pytest.raises(ImportError, match="resdag-viz"):
        build_model().plot_model()
