import itertools

import numpy as np
import pytest
import torch

from resdag import ESNModel, ESNTrainer
from resdag.datasets import kuramoto_sivashinsky
from resdag.engine import torch_only
from resdag.models import parallel_esn

F64 = torch.float64
ALPHA = 1e-2


def draw_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)


def build_model(*args, **options):
    return parallel_esn(12, *args, alpha=ALPHA, seed=0, dtype=F64, **options)


def compute_reference(cell, x, u, y, weights, grid, patch, halo, periodic, channels, shared):
    """Return the fitted one-step predictions of one reservoir and one regression per patch."""
    w = {name: weight.clone().numpy() for name, weight in cell.named_parameters()}
    field, features, output_indices = x.reshape(*x.shape[:2], *grid, channels), [], []
    for corner in itertools.product(*map(range, [0] * len(grid), grid, patch)):
        patch_input = []
        for point in itertools.product(
            *(range(c - h, c + p + h) for c, p, h in zip(corner, patch, halo, strict=True))
        ):
            is_inside = all(w or 0 <= i < n for i, n, w in zip(point, grid, periodic, strict=True))
            patch_input.append(field[:, :, *np.mod(point, grid)] * is_inside)
        patch_input, h, states = np.concatenate(patch_input, -1), np.zeros((len(x), 12)), []
        for t in range(x.shape[1]):
            drive = patch_input[:, t] @ w["weight_feedback"].T + u[:, t] @ w["weight_input"].T
            states.append(h := np.tanh(drive + h @ w["weight_hh"].T + w["bias"]))
        states = np.stack(states, 1) ** np.tile([1, 2], 6)
        features.append(np.concatenate([patch_input, u, states, np.ones_like(u[..., :1])], -1))
        inner = tuple(slice(c, c + p) for c, p in zip(corner, patch, strict=True))
        output_indices.append(np.arange(x.shape[2]).reshape(*grid, channels)[inner].ravel())
    result, sqrt_weights = np.empty_like(y), np.sqrt(weights)[..., None]
    for patch_index, (patch_features, indices) in enumerate(
        zip(features, output_indices, strict=True)
    ):
        pooled_patches = range(len(output_indices)) if shared else [patch_index]
        a = np.vstack(
            [
                (features[p] * sqrt_weights).reshape(-1, patch_features.shape[-1])
                for p in pooled_patches
            ]
        )
        b = np.vstack(
            [
                (y[..., output_indices[p]] * sqrt_weights).reshape(-1, len(indices))
                for p in pooled_patches
            ]
        )
        penalty = np.diag([ALPHA] * (a.shape[1] - 1) + [0])
        result[..., indices] = patch_features @ np.linalg.solve(a.T @ a + penalty, a.T @ b)
    return result


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("grid", "patch", "halo", "periodic", "channels"),
    [
        ((12,), (3,), (2,), (True,), 1),
        ((12,), (4,), (5,), (False,), 2),
        ((6,), (6,), (0,), (True,), 1),
        ((4, 6), (2, 3), (1, 1), (True, True), 1),
        ((6, 4), (2, 2), (1, 2), (False, True), 2),
    ],
)
def test_parallel_esn_matches_per_patch_reference(grid, patch, halo, periodic, channels, shared):
    feature_count = np.prod(grid) * channels
    x, y, u = (
        draw_normal(2, 90, feature_count),
        draw_normal(2, 90, feature_count, seed=1),
        draw_normal(2, 90, 2, seed=2),
    )
    weights = draw_normal(2, 90, seed=3).abs()
    options = {"periodic": periodic, "channels": channels, "share_weights": shared}
    model = build_model(grid, patch, halo, input_size=2, **options)
    ESNTrainer(model).fit(None, (x, u), y, sample_weight=weights)
    (layer,) = model.reservoirs().values()
    data = (a.numpy() for a in (x, u, y, weights))
    expected = compute_reference(layer.cell, *data, grid, patch, halo, periodic, channels, shared)
    assert model.explain().startswith("fused")
    np.testing.assert_allclose(model.warmup(x, u, return_outputs=True), expected, atol=1e-8)
    fused = model.forecast((x, u), u, horizon=5)
    with torch_only():
        torch.testing.assert_close(model.forecast((x, u), u, horizon=5), fused)


def build_fitted_model(**options):
    model, x = build_model(12, 3, 2, **options), draw_normal(1, 200, 12)
    ESNTrainer(model).fit(x[:, :20], x[:, 20:-1], x[:, 21:])
    return model, x


def test_shared_weights_commute_with_a_shift_by_one_patch():
    model, x = build_fitted_model(share_weights=True)
    shifted = model.forecast(x.roll(3, 2), horizon=10)
    torch.testing.assert_close(shifted, model.forecast(x, horizon=10).roll(3, 2))


def test_forecast_continues_after_save_and_load(tmp_path):
    model, x = build_fitted_model()
    full_forecast, first_chunk = model.forecast(x, horizon=10), model.forecast(x, horizon=4)
    model.save_full(tmp_path / "field")
    second_chunk = ESNModel.load_full(tmp_path / "field").forecast(
        first_chunk[:, -1:], horizon=6, reset=False
    )
    torch.testing.assert_close(torch.cat([first_chunk, second_chunk], 1), full_forecast)


def test_patch_statistics_merge_and_sweep():
    layer = build_model(12, 3, 2).readouts()["output"]
    x, y = draw_normal(80, 4, layer.in_features), draw_normal(80, 12, seed=1)
    first, second = layer.new_statistics(), layer.new_statistics()
    layer.accumulate(first, x[:30], y[:30])
    layer.accumulate(second, x[30:], y[30:])
    first.merge(second)
    torch.testing.assert_close(first.sweep([5.0, ALPHA])[1].T, layer.fit(x, y).weight.detach())


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((10, 4, 1), {}, ValueError, "patch must divide"),
        (((8, 8), (4, 4, 4), 1), {}, ValueError, "patch must be one value"),
        ((8, 4, -1), {}, ValueError, "halo must be at least 0"),
        ((8, 2.5, 1), {}, TypeError, "patch must be an integer"),
        ((8, 4, 1), {"shared": True}, TypeError, "shared"),
    ],
)
def test_invalid_patch_layout_raises(arguments, options, error, message):
    with pytest.raises(error, match=message):
        build_model(*arguments, **options)


def test_training_noise_preserves_kuramoto_sivashinsky_spectrum():
    x = kuramoto_sivashinsky(12_000, seed=0, dtype=F64)
    settings = {"feedback_scale": 0.3, "spectral_radius": 0.1, "share_weights": True}
    model = parallel_esn(300, 64, 8, 8, seed=0, dtype=F64, **settings)
    ESNTrainer(model, noise=3e-3, seed=0).fit(x[:, :50], x[:, 50:4000], x[:, 51:4001])
    forecast = model.forecast(x[:, -50:], horizon=16_000)
    actual, expected = (torch.fft.rfft(u[0]).abs().square().mean(0)[1:9] for u in (forecast, x))
    assert (actual / expected).log().abs().max() < 0.5
