"""The choice and the names of an NG-RC's terms."""

import itertools

import pytest
import torch

from resdag import ESNTrainer, datasets, models
from resdag.layers import NGReservoirLayer

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(
    ("constant", "linear", "degree"),
    list(itertools.product([False, True], [False, True], [3, [2]])),
)
def test_each_name_evaluates_to_its_feature(constant, linear, degree):
    layer = NGReservoirLayer(2, 1, stride=3, degree=degree, constant=constant, linear=linear)
    features = layer(x := torch.randn(1, 6, 2), u := torch.randn(1, 6, 1))[0, -1]
    names, values = (
        layer.get_feature_names(),
        {"x0": x[0, :, 0], "x1": x[0, :, 1], "u0": u[0, :, 0], "t": 5},
    )
    assert [float(eval(name.replace("^", "**"), values)) for name in names] == pytest.approx(
        features.tolist()
    )
    has_linear = linear and degree == 3
    assert len(set(names)) == len(names) == constant + 6 * has_linear + 21 + 56 * (degree == 3)


def test_henon_map_is_recovered():
    series = datasets.henon(500, seed=0, dtype=torch.float64)
    model = models.ngrc(2, delays=1, alpha=1e-12)
    ESNTrainer(model).fit(series[:, :1], series[:, 1:-1], series[:, 2:])
    (layer,), readout = model.reservoirs().values(), model.readouts()["output"]
    expected = torch.tensor([[1, 0, 1, -1.4, 0, 0], [0, 0.3, 0, 0, 0, 0]])
    coefficients = torch.cat([readout.bias[:, None], readout.weight], 1)
    torch.testing.assert_close(coefficients, expected, atol=1e-6, rtol=0)
    assert layer.format_equations(readout, "xy", 1e-6) == ["1 + 1 y[t] - 1.4 x[t]^2", "0.3 x[t]"]
    assert layer.format_equations(readout, "xy", 1.2) == ["-1.4 x[t]^2", "0"]


def test_model_without_a_constant_has_no_bias():
    assert models.ngrc(2, constant=False).readouts()["output"].bias is None


def test_no_remaining_term_raises():
    with pytest.raises(ValueError, match="above 1 if linear=False"):
        NGReservoirLayer(1, degree=1, linear=False)
