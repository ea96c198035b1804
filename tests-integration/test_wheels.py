"""Builds the wheels, and runs each with nothing importable but what it declares."""

import subprocess
import sys
import zipfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PACKAGES = Path(__file__).parents[1] / "packages"
ADD_ONS = ("metrics", "dynamics", "viz", "hpo")
COMMON_SCRIPT = """
import torch, resdag as rd
series = torch.sin(torch.arange(300.0) / 5).view(1, -1, 1)
def build_model(radius=0.9):
    x = rd.reservoir_input(1)
    return rd.ESNModel(x, rd.RidgeReadoutLayer(30, 1)(rd.ESNLayer(30, 1, None, radius, seed=0)(x)))
rd.ESNTrainer(model := build_model()).fit(series[:, :50], series[:, 50:249], series[:, 51:250])
model.save_full("model")
forecast = rd.ESNModel.load_full("model").forecast(series[:, :250], horizon=50)
assert (forecast - series[:, 250:]).abs().max() < 0.1 and model.explain().startswith("fused")
def assert_requires_wheel(wheel, call):
    try:
        call()
    except ImportError as error:
        assert wheel in str(error), error
    else:
        raise AssertionError(wheel)
"""
PACKAGE_SCRIPTS = {
    "core": """
assert abs(rd.ESN(30, seed=0).fit(series[0, :250, 0].tolist()).forecast(1)[0] - series[0, 250]) < 0.1
assert_requires_wheel("resdag-viz", model.plot_model)
assert_requires_wheel("resdag-hpo", lambda: exec("from resdag import hpo"))
assert_requires_wheel("resdag-metrics", lambda: exec("import resdag.metrics"))
""",
    "metrics": """
assert rd.metrics.valid_prediction_time(forecast, series[:, 250:]) == 50
assert_requires_wheel(
    "resdag-dynamics", lambda: rd.metrics.largest_lyapunov(series, dt=1, from_="data")
)
""",
    "dynamics": 'assert rd.dynamics.orbit("Lorenz", 50).series.shape == (1, 50, 3)',
    "viz": """
assert "ESNLayer" in str(model.plot_model())
rd.viz.plot_forecast(forecast, series[:, 250:]).figure.savefig("forecast.png")
""",
    "hpo": "assert rd.hpo.losses.forecast_horizon(series[:, 250:], forecast) == -50",
}


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """A directory with one subdirectory for each unpacked wheel."""
    output_directory = tmp_path_factory.mktemp("wheels")
    for package in PACKAGES.iterdir():
        build_directory = tmp_path_factory.mktemp("built")
        command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", build_directory]
        subprocess.run(command, cwd=package, check=True)
        with zipfile.ZipFile(next(build_directory.iterdir())) as wheel:
            wheel.extractall(output_directory / package.name)
    return output_directory


def collect_distributions(name, wheels, distributions, extra=""):
    """Return a distribution and its transitive dependencies, with resdag's read from `wheels`."""
    if (name, extra) not in distributions:
        is_resdag = name.startswith("resdag")
        resolved = (
            Distribution.at(next((wheels / name).glob("*.dist-info")))
            if is_resdag
            else distribution(name)
        )
        distributions[name, extra] = resolved
        for requirement in map(Requirement, resolved.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                for required_extra in ("", *requirement.extras):
                    collect_distributions(requirement.name, wheels, distributions, required_extra)
    return distributions


@pytest.mark.parametrize("package_name", PACKAGE_SCRIPTS)
def test_wheel_runs_with_only_its_declared_dependencies(package_name, wheels, tmp_path):
    (site := tmp_path / "site").mkdir()
    paths = {str(site)}
    for (name, _), dependency in collect_distributions(
        f"resdag-{package_name}", wheels, {}
    ).items():
        if name.startswith("resdag"):
            paths.add(str(wheels / name))
            continue
        for top_level_name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if not (site / top_level_name).exists():
                (site / top_level_name).symlink_to(dependency.locate_file(top_level_name))
    missing_add_ons = [other for other in ADD_ONS if str(wheels / f"resdag-{other}") not in paths]
    script = (
        f"import sys; sys.path += {sorted(paths)}{COMMON_SCRIPT}{PACKAGE_SCRIPTS[package_name]}\n"
    )
    script += f"for name in {missing_add_ons}:\n"
    script += "    assert_requires_wheel('resdag-' + name, lambda: getattr(rd, name))"
    result = subprocess.run(
        [sys.executable, "-IS", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]


def test_wheels_have_disjoint_files(wheels):
    """Uninstalling one wheel must not remove a file of another."""
    files = [
        path.relative_to(wheels).parts[1:]
        for path in wheels.glob("*/resdag/**/*.py*")
        if path.suffix != ".pyc"
    ]
    assert len(files) == len(set(files)) > 50
    assert not (wheels / "resdag" / "resdag").exists()
    required = {name for name, _ in collect_distributions("resdag", wheels, {})}
    assert {f"resdag-{package_name}" for package_name in ("core", *ADD_ONS)} <= required
