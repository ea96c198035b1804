"""Finding, listing and registering components."""

import sys

import pytest
import torch

from resdag import ESNLayer, plugins
from resdag._registry import components
from resdag.layers import BaseReservoirLayer, ESNCell
from resdag.plugins import PluginError

PLUGIN_TEMPLATE = """
import numpy
from resdag.plugins import hookimpl

@hookimpl
def resdag_topologies():
    return {{{name!r}: lambda size: numpy.full((size, size), {weight})}}
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """A function that writes a module and its dist-info to a directory on `sys.path`."""
    module_names = []

    def clear_registry_caches():
        for cached_function in (components.get_plugin_manager, components._load_components):
            cached_function.cache_clear()
        components._load_errors.clear()
        components._lookup_cache.clear()

    def install_plugin(name, source):
        module_names.append(name)
        (tmp_path / f"{name}.py").write_text(source)
        (dist_info := tmp_path / f"{name}-1.dist-info").mkdir()
        (dist_info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (dist_info / "entry_points.txt").write_text(f"[resdag]\nplugin = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        clear_registry_caches()

    yield install_plugin
    clear_registry_caches()
    for name in module_names:
        sys.modules.pop(name, None)


def get_first_weight(topology):
    return ESNLayer(2, 1, topology=topology, spectral_radius=None).weight_hh[0, 0]


@pytest.mark.parametrize(
    "source",
    [
        "import nonexistent_module",
        PLUGIN_TEMPLATE.format(name="other", weight=1).replace("topologies", "topologys"),
        PLUGIN_TEMPLATE.format(name="other", weight=1).replace("topologies()", "topologies(extra)"),
        PLUGIN_TEMPLATE.format(name="other", weight=1).replace("return", "raise"),
        PLUGIN_TEMPLATE.format(name="other", weight=1).replace(
            "lambda size:", "3, 'x': lambda size:"
        ),
    ],
    ids=["import", "hook name", "hook arguments", "hook raises", "not callable"],
)
def test_failing_plugin_is_reported_and_others_load(install_plugin, source):
    install_plugin("invalid_plugin", source)
    install_plugin("valid_plugin", PLUGIN_TEMPLATE.format(name="constant", weight=2))
    with pytest.warns(UserWarning, match="invalid_plugin"):
        assert get_first_weight("constant") == 2
    with pytest.raises(PluginError, match="invalid_plugin.*failed to load"):
        get_first_weight("other")


@pytest.mark.parametrize("decorator", ["", "@__import__('pytest').hookimpl"])
def test_hook_without_hookimpl_is_reported(install_plugin, decorator):
    source = PLUGIN_TEMPLATE.format(name="constant", weight=1).replace("@hookimpl", decorator)
    install_plugin("unmarked_plugin", source)
    message = "unmarked_plugin.*resdag_topologies must be a function decorated with @hookimpl"
    with pytest.warns(UserWarning, match=message), pytest.raises(PluginError, match=message):
        get_first_weight("constant")


def test_name_conflict_requires_qualified_name(install_plugin):
    install_plugin("first_plugin", PLUGIN_TEMPLATE.format(name="constant", weight=1))
    install_plugin("second_plugin", PLUGIN_TEMPLATE.format(name="constant", weight=2))
    with pytest.raises(PluginError, match="Several plugins.*first_plugin:constant"):
        get_first_weight("constant")
    assert (
        get_first_weight("first_plugin:constant"),
        get_first_weight("second_plugin:constant"),
    ) == (1, 2)


def test_name_conflict_with_built_in_does_not_affect_defaults(install_plugin):
    expected = ESNLayer(20, 1, seed=0).weight_hh
    install_plugin("conflicting_plugin", PLUGIN_TEMPLATE.format(name="diagonals", weight=1))
    with pytest.raises(PluginError, match="Several plugins"):
        get_first_weight("diagonals")
    assert torch.equal(ESNLayer(20, 1, seed=0).weight_hh, expected)


def test_unknown_name_suggests_close_matches():
    with pytest.raises(PluginError, match="Did you mean 'erdos_renyi'"):
        get_first_weight("erdos-reyni")
    with pytest.raises(PluginError, match="kind must be one of"):
        plugins.installed("cells")


def test_installed_lists_source_and_inherited_arguments():
    (euler,) = (c for c in plugins.installed("cell") if c.name == "euler")
    assert repr(euler).startswith("cell euler(reservoir_size, feedback_size, input_size=None, dt=")
    assert "spectral_radius=0.9" in euler.arguments
    assert euler.source == "resdag-core"
    assert "seed" not in plugins.parameters_of(plugins.lookup("cell", "ngrc"))
    assert all(map(repr, plugins.installed()))


def test_register_replace_and_unregister():
    class CustomCell(ESNCell):
        pass

    plugins.register("cell", "custom", ESNCell)
    try:
        assert type(BaseReservoirLayer("custom", 5, 1).cell) is ESNCell
        with pytest.raises(PluginError, match="replace=True"):
            plugins.register("cell", "custom", CustomCell)
        plugins.register("cell", "custom", CustomCell, replace=True)
        layer = BaseReservoirLayer(("custom", {"leak_rate": 0.5}), 5, 1)
        assert (type(layer.cell), layer.cell.leak_rate) == (CustomCell, 0.5)
    finally:
        plugins.unregister("cell", "custom")
    with pytest.raises(PluginError, match="Unknown cell"):
        plugins.lookup("cell", "custom")


@pytest.mark.parametrize(
    ("name", "factory", "message"),
    [
        ("esn", ESNCell, "resdag-core"),
        ("new", torch.nn.GRUCell, "subclass"),
        ("a:b", ESNCell, "colon"),
    ],
)
def test_invalid_registration_raises(name, factory, message):
    with pytest.raises(PluginError, match=message):
        plugins.register("cell", name, factory, replace=True)
