"""The transform layers, and the premade models that use them."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from resdag import ESNModel, ESNTrainer, datasets, models, reservoir_input
from resdag.engine import torch_only
from resdag.layers import Average, Delay, Power, Select, Standardize

X = torch.tensor([[[1.0, -2, 4], [3, -6, 4], [5, -10, 4]]])


def run_fused(layer, x):
    model = ESNModel(symbol := reservoir_input(x.shape[-1], x.dtype), layer(symbol))
    assert model.explain().startswith("fused")
    return model(x)


def test_select_and_power_apply_to_selected_features():
    assert run_fused(Select([2, 0]), X)[0, 1].tolist() == [4, 3]
    assert run_fused(Select(-1), X).shape == (1, 3, 1)
    assert run_fused(Select(slice(1, None)), X)[0, 0].tolist() == [-2, 4]
    assert run_fused(Power(2, np.array([1])), X)[0, 1].tolist() == [3, 36, 4]
    assert run_fused(Power(3), X)[0, 0].tolist() == [1, -8, 64]
    x = X.clone().requires_grad_()
    Power(0.5, 2)(x).sum().backward()
    assert x.grad[0, 0].tolist() == [1, 1, 0.25]
    with pytest.raises(ValueError, match="integers"):
        Select([True, False, True])


def test_delay_carries_state_between_calls():
    layer = Delay(3, [0, 2])
    assert run_fused(layer, X)[0, :, 3].tolist() == [0, 0, 1]
    assert layer(X)[0, :, 3].tolist() == [3, 5, 1]


@pytest.mark.parametrize(
    "convert_data", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.long]
)
def test_standardize_accepts_array_likes_and_inverts(convert_data):
    layer = Standardize.from_data(convert_data(X))
    y = run_fused(layer, X)
    assert_close(y[0, 2], torch.tensor([1.5**0.5, -(1.5**0.5), 0]))
    assert_close(run_fused(layer.inverse(), y), X)
    assert_close(layer(X.long()), y)


def test_standardize_raises_for_invalid_arguments():
    with pytest.raises(ValueError, match="finite"):
        Standardize.from_data([1, np.nan])
    with pytest.raises(ValueError, match="positive"):
        Standardize(0, [1, 0])
    with pytest.raises(ValueError, match="expects 3 features, got 1"):
        Standardize.from_data(X)(X[..., :1])


@pytest.mark.parametrize("input_count", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["mean", "median"])
def test_average_matches_numpy(kind, input_count):
    x = torch.randn(2, 5, 2 * input_count)
    y = run_fused(
        lambda s: Average(kind)(*(s[..., 2 * i : 2 * i + 2] for i in range(input_count))), x
    )
    np.testing.assert_allclose(
        y, getattr(np, kind)(x.view(2, 5, input_count, 2).numpy(), 2), atol=1e-6
    )


class Persistence(nn.Module):
    def forward(self, x, *drivers):
        return x


MODEL_FACTORIES = {
    "classic": partial(models.classic_esn, 60, seed=0),
    "gated": partial(models.classic_esn, 60, seed=0, cell="gated"),
    "ott": partial(models.ott_esn, 60, seed=0),
    "deep": partial(models.deep_esn, [60, 20], seed=0, feedback_scale=[1, 1, 0.5]),
    "ngrc": models.ngrc,
    "hybrid": partial(models.hybrid_esn, Persistence(), 60, seed=0),
    "mean": partial(models.ensemble_esn, 60, seed=0, members=2),
    "median": partial(models.ensemble_esn, 60, seed=0, members=3, average="median"),
}


@pytest.mark.parametrize("has_driver", [False, True])
@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_premade_models_forecast_fused_and_reload(name, has_driver, tmp_path):
    series = datasets.lorenz(1200, seed=0, dtype=torch.float64) / 20
    inputs = [series, series[..., :1].cos()] if has_driver else [series]
    model = MODEL_FACTORIES[name](3, input_size=1 if has_driver else None, dtype=torch.float64)

    def slice_inputs(start, stop):
        return [x[:, start:stop] for x in inputs]

    def run_forecast(model):
        return model.forecast(
            slice_inputs(900, 1100), slice_inputs(1100, 1110)[1:] or None, horizon=10
        )

    targets = dict.fromkeys(model.readouts(), series[:, 101:1101])
    ESNTrainer(model).fit(slice_inputs(0, 100), slice_inputs(100, 1100), targets)
    assert model.explain().startswith("fused")
    assert_close(result := run_forecast(model), series[:, 1100:1110], rtol=0, atol=0.02)
    with torch_only():
        assert_close(run_forecast(model), result)
    model.save_full(tmp_path / "model")
    if name != "hybrid":
        assert_close(run_forecast(ESNModel.load_full(tmp_path / "model")), result)


def test_seed_gives_distinct_reproducible_weights_per_reservoir():
    for build_model in (
        partial(models.deep_esn, [9, 9]),
        partial(models.ensemble_esn, 9, members=2),
    ):
        first, second = (
            [r.weight_hh for r in build_model(1, seed=3).reservoirs().values()] for _ in "12"
        )
        assert_close(first, second)
        assert not torch.equal(*first)


def test_output_size_applies_and_invalid_arguments_raise():
    assert models.ott_esn(10, 3, 7).output_shape[-1] == 7
    with pytest.raises(ValueError, match="at least 1"):
        models.classic_esn(10, 3, 0)
    with pytest.raises(TypeError, match="radius"):
        models.classic_esn(10, 3, radius=1)
    with pytest.raises(ValueError, match="size for each layer"):
        models.deep_esn(100, 3)
    with pytest.raises(ValueError, match="'mean' or 'median'"):
        models.ensemble_esn(10, 3, average="mode")
