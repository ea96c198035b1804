"""`ESN` on noisy, partly observed and fragmented dynamics, and `smooth_series`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import resdag as rd
from resdag import ESN
from resdag.forecaster import candidates, dynamics, joint_search, state_space
from resdag.forecaster.runs import Run
from resdag.forecaster.search import DEFAULT_SETTINGS
from resdag.forecaster.task import Proposal


def compute_rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


@pytest.fixture(scope="module")
def lorenz():
    truth = rd.datasets.lorenz(4000, seed=0, dtype=torch.float64)[0].numpy()
    noisy = truth + 0.05 * truth.std(0) * np.random.default_rng(0).normal(size=truth.shape)
    return truth, noisy, ESN(30, seed=0).fit(noisy[:3000])


def test_noisy_flow_selects_the_filter(lorenz, tmp_path):
    truth, noisy, esn = lorenz
    assert (esn.settings["model"], esn.settings["latent_size"]) == ("state space", 0)
    assert esn.model.explain().startswith("fused")
    origins = np.arange(3200, 3900, 100)
    histories = np.stack([noisy[origin - 200 : origin] for origin in origins])
    histories[:, 150:170] = histories[:, -1, 0] = np.nan
    forecasts = esn.forecast(10, history=histories)
    assert compute_rms((forecasts - truth[origins[:, None] + np.arange(10)]) / truth.std(0)) < 0.04
    esn.save(tmp_path / "esn.resdag")
    updated = ESN.load(tmp_path / "esn.resdag").update_history(noisy[3000:3100])
    np.testing.assert_allclose(
        updated.forecast(5), esn.forecast(5, history=noisy[:3100]), atol=1e-8
    )


def test_smoothing_removes_noise_and_fills_an_absent_channel(lorenz):
    truth, noisy, esn = lorenz
    series = np.where([True, False, True], noisy[3000:], np.nan)
    errors = (esn.smooth_series(series) - truth[3000:]) / truth.std(0)
    assert max(map(compute_rms, errors.T)) < 0.05 / 3
    with pytest.raises(ValueError, match="only NaN in run 0"):
        esn.smooth_series(series * np.nan)


def test_smoothing_keeps_the_table_and_aligns_the_drivers():
    rng, dates = np.random.default_rng(0), pd.date_range("2020-01-01", periods=120)
    price = pd.Series(rng.normal(size=120), dates, name="price")
    truth = (50 - 3 * price).rename("sales")
    noisy = truth + 0.3 * rng.normal(size=120)
    esn = ESN(10, seed=0).fit(noisy, price)
    smoothed = esn.smooth_series(noisy.drop(dates[60:65])[::-1], price)
    assert smoothed.name == "sales"
    assert smoothed.index.equals(dates)
    assert compute_rms((smoothed - truth)[15:]) < 0.15


def test_drivers_of_the_state_space_model_describe_the_forecast_step(monkeypatch):
    rng, truth = np.random.default_rng(0), [0.0]
    force = rng.normal(size=420)
    for value in force[1:]:
        truth.append(0.8 * truth[-1] + 0.2 * value)
    noisy = truth + 0.05 * rng.normal(size=420)
    monkeypatch.setattr(state_space, "_MIN_SAMPLES", 100)
    monkeypatch.setattr(dynamics, "_MARGIN", -np.inf)
    esn = ESN(5, seed=0).fit(noisy[:400], force[:400])
    assert esn.settings["model"] == "state space"
    assert compute_rms(esn.forecast(20, drivers=force[400:]) - truth[400:]) < 0.03


def test_short_runs_give_a_model_without_memory():
    def iterate_map(x, length):
        return np.stack([x := x + 0.1 * (x - x**3) for _ in range(length)], 1)[..., None]

    rng = np.random.default_rng(0)
    runs, truth = iterate_map(rng.uniform(-2, 2, 60), 10), iterate_map(np.array([-0.2, 1.6]), 210)
    esn = ESN(30, seed=0).fit(runs)
    assert esn.settings["spectral_radius"] == 0
    np.testing.assert_allclose(esn.forecast(200, history=truth[:, :10]), truth[:, 10:], atol=1e-3)


@pytest.mark.parametrize(("second_score", "expected_decay"), [(-8, 1.0), (-2, 0.99)])
def test_unstable_free_run_disqualifies_a_model(monkeypatch, second_score, expected_decay):
    def propose_rotation(decay, score):
        layer, x = torch.nn.Linear(2, 2, False).double(), rd.reservoir_input(2, torch.float64)
        layer.weight.data = decay * torch.tensor([[0.8, -0.6], [0.6, 0.8]], dtype=torch.float64)
        fitted = SimpleNamespace(model=rd.ESNModel(x, layer(rd.layers.Standardize(0, 1)(x))))
        return Proposal(
            SimpleNamespace(decay=decay, fit_model=lambda: fitted), np.full(4, score), 1
        )

    results = {
        "propose_stable_reservoir": propose_rotation(0.99, -9),
        "propose_noisy_reservoirs": [propose_rotation(1.0, second_score)],
        "can_fit_state_space": True,
        "propose_state_space": None,
    }
    for name, result in results.items():
        monkeypatch.setattr(dynamics, name, lambda *arguments, result=result: result)
    angles = np.arccos(0.8) * np.arange(2000)
    run = Run.from_arrays(np.column_stack([np.cos(angles), np.sin(angles)]), np.empty((2000, 0)))
    best = dynamics.propose_dynamics(SimpleNamespace(runs=[run]), None, propose_rotation(0, 0))
    assert best.candidate.decay == expected_decay


def test_one_clean_coordinate_selects_training_noise(monkeypatch):
    def propose_weak_reservoir(task, backtest, best):
        return best._replace(candidate=candidates.ReservoirCandidate(task, DEFAULT_SETTINGS))

    monkeypatch.setattr(joint_search, "_ROUNDS", ((4, 1.0),))
    monkeypatch.setattr(dynamics, "can_fit_state_space", lambda *arguments: False)
    monkeypatch.setattr(dynamics, "propose_stable_reservoir", propose_weak_reservoir)
    series = rd.datasets.lorenz(2850, seed=0, dtype=torch.float64)[0, :, 0].numpy()
    esn = ESN(80, seed=0).fit(series[:2800])
    assert 0 < esn.settings["training_noise"] < 1e-3
    assert compute_rms(esn.forecast(50) - series[2800:]) < 0.05 * series.std()


def test_time_budget_ends_the_search(lorenz):
    _, noisy, unlimited = lorenz
    esn = ESN(30, seed=0, time_budget=1e-6).fit(noisy[:3000])
    assert esn.scores["trials"] <= 6 < unlimited.scores["trials"]
    assert esn.scores["error"] < esn.scores["naive_error"]
    with pytest.raises(ValueError, match="time_budget must be positive"):
        ESN(time_budget=0).fit(noisy)
