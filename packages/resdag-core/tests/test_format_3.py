"""Files of format version 3 give the results that they gave when they were written."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from resdag import ESN, ESNModel

DIRECTORY = Path(__file__).parent / "formats"


def compute_results(name):
    """Load a file, and return the numbers that `3-results.npz` has for it."""
    path = DIRECTORY / f"3-{name}.resdag"
    if name == "model":  # it continues from its stored states and its noise stream
        inputs = torch.linspace(-1, 1, 10, dtype=torch.float64).view(1, 5, 2)
        return ESNModel.load_full(path)(inputs, inputs).numpy()
    esn = ESN.load(path)
    drivers = pd.DataFrame({"weather": ["rain", "sun", "sun"]}) if name == "table" else None
    results = [esn.forecast(3, drivers=drivers), *esn.forecast_interval(3, drivers=drivers)]
    if name in ("table", "panel"):
        return np.array([[x["y"], x["ds"].dt.day_of_year] for x in results], float)
    return np.array(results)


@pytest.mark.parametrize("name", ["model", "table", "panel", "reservoir", "state-space"])
def test_file_gives_the_recorded_results(name):
    with np.load(DIRECTORY / "3-results.npz") as expected:
        np.testing.assert_allclose(compute_results(name), expected[name], rtol=1e-5, atol=1e-7)
