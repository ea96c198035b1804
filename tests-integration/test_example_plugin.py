"""The example distribution is built and installed, and then used from fresh processes."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

PLUGIN_DIRECTORY = Path(__file__).parent / "example-plugin"
FIT_AND_SAVE_SCRIPT = """
import sys, torch, resdag
from resdag.plugins import conformance, installed

assert "adapting_reservoir" not in sys.modules
(component,) = [c for c in installed("cell") if c.name == "adapting"]
assert component.source == "adapting-reservoir" and "strength=0.5" in component.arguments
conformance.check_cell("adapting")

series = resdag.datasets.lorenz(2000, seed=0, dtype=torch.float64) / 20
model = resdag.models.classic_esn(100, 3, cell="adapting", seed=0, dtype=torch.float64)
resdag.ESNTrainer(model).fit(series[:, :200], series[:, 200:1899], series[:, 201:1900])
assert model.explain().startswith("fused")
forecast = model.forecast(series[:, :1900], horizon=20)
assert (forecast - series[:, 1900:1920]).abs().max() < 0.01
model.save_full("model.resdag", warmup=series[:, :1900], forecast=forecast)
"""
LOAD_SCRIPT = """
import torch, resdag

model, metadata = resdag.ESNModel.load_full("model.resdag", return_metadata=True)
assert model.explain().startswith("fused")
assert torch.equal(model.forecast(metadata["warmup"], horizon=20), metadata["forecast"])
"""


def run_python(working_directory, *arguments, path=None):
    paths = os.pathsep.join(filter(None, [path and str(path), os.environ.get("PYTHONPATH")]))
    command, env = [sys.executable, *arguments], os.environ | {"PYTHONPATH": paths}
    return subprocess.run(command, cwd=working_directory, env=env, capture_output=True, text=True)


def assert_succeeded(result):
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not (find_spec("pip") and find_spec("hatchling")):
        pytest.skip("building the example needs pip and hatchling")
    working_directory = tmp_path_factory.mktemp("plugin")
    shutil.copytree(PLUGIN_DIRECTORY, working_directory / "source")
    offline_options = (
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--disable-pip-version-check",
    )
    assert_succeeded(
        run_python(
            working_directory,
            "-m",
            "pip",
            "install",
            *offline_options,
            "--target",
            "site",
            "./source",
        )
    )
    return working_directory / "site"


def test_plugin_is_discovered_conforms_and_loads_untrusted(site, tmp_path):
    assert_succeeded(run_python(tmp_path, "-c", FIT_AND_SAVE_SCRIPT, path=site))
    assert_succeeded(run_python(tmp_path, "-c", LOAD_SCRIPT, path=site))
    assert "Unknown cell 'adapting'" in run_python(tmp_path, "-c", LOAD_SCRIPT).stderr


def test_plugin_source_is_short_and_matches_the_manual():
    source = (PLUGIN_DIRECTORY / "adapting_reservoir.py").read_text()
    assert len(source.splitlines()) <= 40
    assert "numba" not in source.lower()
    assert source in (PLUGIN_DIRECTORY.parents[1] / "docs" / "plugins.md").read_text(
        encoding="utf-8"
    )
