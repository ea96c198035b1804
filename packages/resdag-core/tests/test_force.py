"""FORCE learning against a plain loop, and on the task of Sussillo and Abbott (2009)."""

import copy

import pytest
import torch
from torch import nn

from resdag import ESNLayer, ESNModel, RidgeReadoutLayer, models, reservoir_input
from resdag.training import train_force

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(("washout", "interval", "bias"), [(0, 1, True), (3, 2, False)])
def test_force_matches_a_ridge_refit_at_each_step(washout, interval, bias):
    x, u, layer = reservoir_input(2), reservoir_input(1), ESNLayer(8, 2, 1, seed=0)
    model = ESNModel([x, u], (readout := RidgeReadoutLayer(8, 2, bias))(layer(x, u)))
    series, driver, reference = torch.randn(1, 30, 2), torch.randn(1, 30, 1), copy.deepcopy(layer)
    result = train_force(
        model, series, driver, alpha=0.5, washout=washout, update_interval=interval
    )
    expected, weights, rows, targets = series.clone(), torch.zeros(8 + bias, 2), [], []
    for time in range(29):
        state = reference(expected[:, time, None], driver[:, time, None])[0, 0]
        if time >= washout:
            expected[0, time + 1] = (row := torch.cat([state, torch.ones(int(bias))])) @ weights
        if time >= washout and (time - washout) % interval == 0:
            rows.append(row)
            targets.append(series[0, time + 1])
            gram = (features := torch.stack(rows)).T @ features + 0.5 * torch.eye(8 + bias)
            weights = torch.linalg.solve(gram, features.T @ torch.stack(targets))
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(readout(state), row @ weights)
    torch.testing.assert_close(layer.state, reference.state)
    assert readout.is_fitted


@pytest.mark.parametrize("seed", range(3))
def test_chaotic_network_generates_a_sum_of_sines_for_twenty_periods(seed):
    period, phase = 100, 2 * torch.pi / 100 * torch.arange(100 * 50.0).view(1, -1, 1)
    series = sum(torch.sin(k * phase) / d for k, d in [(1, 1), (2, 2), (3, 6), (4, 3)])
    layer = ESNLayer(200, 1, spectral_radius=1.5, leak_rate=0.2, bias_scale=0.5, seed=seed)
    model = ESNModel(x := reservoir_input(1), RidgeReadoutLayer(200, 1)(layer(x)))
    generated = train_force(model, series[:, : 30 * period])
    forecast = model.forecast(generated[:, -1:], horizon=20 * period, reset=False)
    assert (forecast - series[:, 30 * period :]).square().mean().sqrt() < 0.05 * series.std()


def test_failed_run_leaves_the_model_unchanged():
    model = models.classic_esn(8, 1, activation="identity", spectral_radius=1e30, seed=0)
    weights = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="diverged"):
        train_force(model, torch.ones(1, 50, 1))
    torch.testing.assert_close(model.state_dict(), weights)
    assert not model.get_reservoir_states()


def test_unsupported_model_or_series_raises():
    model = ESNModel(x := reservoir_input(1), nn.Linear(5, 1)(ESNLayer(5, 1)(x)))
    with pytest.raises(ValueError, match="linear readout's, got Linear"):
        train_force(model, torch.ones(1, 9, 1))
    for shape in [(2, 9, 1), (1, 1, 1)]:
        with pytest.raises(ValueError, match="one CPU series of at least"):
            train_force(models.classic_esn(5, 1), torch.ones(shape))
