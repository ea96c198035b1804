"""The catalogue reproduces published results."""

import runpy
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pytest

published = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parent / "benchmarks/published.py"))
)
pytestmark = pytest.mark.filterwarnings("ignore:.*finite")
SEEDS = range(20, 25)


def test_linear_cycle_memory_capacity_equals_its_size():
    assert 97 < published.measure_cycle_memory(0) <= 100


def test_ngrc_forecasts_lorenz_from_400_samples():
    assert median(map(published.measure_ngrc_valid_time, SEEDS)) > 3.5


def test_narma10_error_is_below_threshold():
    assert median(map(published.measure_narma10_error, SEEDS)) < 0.03


def test_mackey_glass_error_is_below_threshold():
    assert median(map(published.measure_mackey_glass_error, SEEDS)) < 1e-4


def test_hybrid_outperforms_its_reservoir_and_its_physical_model():
    hybrid_time, *component_times = published.measure_hybrid_valid_times(SEEDS[0])
    assert hybrid_time > 1.5 * max(component_times)
