"""Runs the example in which a learned controller holds the Lorenz system at a fixed point."""

import runpy
from pathlib import Path

import numpy as np


def test_controller_holds_unstable_fixed_point_within_bounds():
    path = Path(__file__).parents[1] / "docs/examples/lorenz_control.py"
    example = runpy.run_path(str(path), run_name="__main__")
    assert example["distances"][0] > 5
    assert max(example["distances"][-100:]) < 0.01
    assert np.abs(example["applied_forces"]).max() <= example["MAX_FORCE"]
