"""The state-space model that is trained through its filter."""

import numpy as np
import pytest
import torch

import resdag as rd
from resdag.assimilation import filter_series, fit_state_space, smooth_series
from resdag.assimilation.state_space import filtering, training
from resdag.assimilation.state_space.cell import StateSpaceCell
from resdag.assimilation.state_space.filtering import Dataset, Parameters, Scaling


def create_parameters(rng, nonlinearity):
    """Three states, of which two are observed, one driver and four features."""
    output_weights = 0.2 * rng.normal(size=(3, 9)) * np.repeat([nonlinearity, 1], [4, 5])
    output_weights[:, 4:7] -= 0.4 * np.eye(3)
    variances = np.array([0.03, 0.01, 0.02]), np.array([0.2, 0.4])
    return Parameters(rng.normal(size=(5, 4)), output_weights, *variances, np.full(3, 50.0))


def build_model(parameters, scaling):
    inputs = [rd.reservoir_input(width, torch.float64) for width in (2, 1)]
    layer = rd.layers.BaseReservoirLayer(StateSpaceCell(parameters, scaling))
    return rd.ESNModel(inputs, layer(*inputs))


@pytest.fixture(scope="module")
def lorenz():
    truth = rd.datasets.lorenz(2600, seed=0, dtype=torch.float64)
    noise = torch.tensor(np.random.default_rng(0).normal(size=truth.shape))
    noisy = truth + 0.05 * truth.std(1) * noise
    noisy[:, 500:520] = noisy[:, 700:800, 1] = torch.nan
    return truth, noisy, fit_state_space(noisy[:, :2000], seed=0)


def test_linear_model_matches_the_closed_form():
    rng = np.random.default_rng(0)
    parameters, (values, drivers) = (
        create_parameters(rng, 0),
        np.hsplit(rng.normal(size=(8, 3)) / 2, [2]),
    )
    values[3] = values[5, 0] = np.nan
    matrix, offsets = (
        np.eye(3) + parameters.output_weights[:, 4:7],
        parameters.output_weights[:, 7:],
    )
    means, loadings = [np.zeros(3)], [np.eye(3, 24)]
    for step in range(1, 8):
        means.append(matrix @ means[-1] + offsets @ [drivers[step - 1, 0], 1])
        noise = np.sqrt(parameters.process_variance)[:, None] * np.eye(3, 24, 3 * step)
        loadings.append(matrix @ loadings[-1] + noise)
    mean, loading = np.array(means)[:, :2].ravel(), np.array(loadings)[:, :2].reshape(16, 24)
    covariance, rows = loading @ loading.T, np.flatnonzero(np.isfinite(values))
    observed = (covariance + np.diag(np.tile([0.2, 0.4], 8)))[np.ix_(rows, rows)]
    gain, errors = covariance[:, rows] @ np.linalg.inv(observed), values.ravel()[rows] - mean[rows]

    model = build_model(parameters, Scaling(np.zeros(3), np.ones(3)))
    inputs = torch.tensor(values[None]), torch.tensor(drivers[None])
    estimate = smooth_series(model, *inputs, observation_variance=[0.2, 0.4])
    np.testing.assert_allclose(estimate.mean.flatten(), mean + gain @ errors, atol=1e-10)
    variance = np.diag(covariance - gain @ covariance[rows])
    np.testing.assert_allclose(estimate.variance.flatten(), variance, atol=1e-10)
    loss = errors @ np.linalg.solve(observed, errors) + np.linalg.slogdet(2 * np.pi * observed)[1]
    assert estimate.log_likelihood.item() == pytest.approx(-loss / 2, abs=1e-10)


def test_cell_runs_the_filter_of_the_training():
    rng = np.random.default_rng(1)
    parameters, scaling = (
        create_parameters(rng, 1),
        Scaling(rng.normal(size=3), rng.uniform(1, 3, 3)),
    )
    values, drivers = rng.normal(size=(2, 40, 2)), rng.normal(size=(2, 40, 1))
    values[:, 10] += 30  # inflates the covariance until it saturates
    values[:, 15:20] = values[:, 35:] = np.nan
    record = filtering.run_filter(
        parameters, scaling.standardize(Dataset.from_runs(values, drivers))
    )
    predictions = record.means.reshape(2, 40, 3)[..., :2] * scaling.scale[:2] + scaling.center[:2]
    model, series, drivers = (
        build_model(parameters, scaling),
        torch.tensor(values),
        torch.tensor(drivers),
    )
    filled = model.windowed_forecast(series, drivers, predict_len=5, teacher_len=15)
    np.testing.assert_allclose(filled, np.where(np.isnan(values), predictions, values), atol=1e-9)

    noise = {"observation_variance": parameters.observation_variance * scaling.scale[:2] ** 2}
    estimate = filter_series(model, series[:, :35], drivers[:, :35], **noise)
    model.set_reservoir_states(estimate.states)
    warmup = estimate.mean[:, -1:], drivers[:, 34:35]
    forecast = model.forecast(warmup, drivers[:, 35:], horizon=5, reset=False)
    np.testing.assert_allclose(forecast, predictions[:, 35:], atol=1e-4)


def test_reordered_parameters_filter_reordered_columns():
    rng = np.random.default_rng(3)
    parameters, (values, drivers) = (
        create_parameters(rng, 1),
        np.dsplit(rng.normal(size=(1, 9, 3)) / 2, [2]),
    )
    expected = filtering.run_filter(parameters, Dataset.from_runs(values, drivers)).means
    reordered = parameters.reorder_columns(np.array([1, 0]), np.array([0]))
    means = filtering.run_filter(reordered, Dataset.from_runs(values[..., ::-1], drivers)).means
    np.testing.assert_allclose(means, expected[:, [1, 0, 2]], atol=1e-12)


def test_sensitivities_are_the_gradient_of_a_free_run():
    rng = np.random.default_rng(2)
    parameters, values = create_parameters(rng, 1), np.full((1, 6, 2), np.nan)
    values[0, -1, 0] = 0.5
    data, direction = Dataset.from_runs(values, rng.normal(size=(1, 6, 1))), rng.normal(size=47)
    record = filtering.run_filter(parameters, data, (np.zeros((47, 47)), vector := np.zeros(47)))
    moved = parameters._replace(
        output_weights=parameters.output_weights + 1e-7 * direction[:27].reshape(3, 9),
        input_weights=parameters.input_weights + 1e-7 * direction[27:].reshape(5, 4),
    )
    slope = (filtering.run_filter(moved, data).means - record.means)[-1, 0] / 1e-7
    expected = slope * record.innovations[-1, 0] / record.innovation_variances[-1, 0]
    assert vector @ direction == pytest.approx(expected, rel=1e-5)


def test_smoother_cuts_the_noise_threefold(lorenz):
    truth, noisy, model = lorenz
    estimate = smooth_series(model, noisy[:, 2000:])
    assert ((estimate.mean - truth[:, 2000:]) / truth.std(1)).square().mean().sqrt() < 0.05 / 3
    noise_std = estimate.observation_variance.sqrt()
    torch.testing.assert_close(noise_std, 0.05 * truth[0].std(0), rtol=0.1, atol=0)
    cleaner = truth[:, 2000:] + (noisy - truth)[:, 2000:] / 4
    estimate = smooth_series(model, cleaner)
    torch.testing.assert_close(
        estimate.observation_variance.sqrt(), noise_std / 4, rtol=0.3, atol=0
    )


def test_model_is_fused_and_saves(lorenz, tmp_path):
    truth, noisy, model = lorenz
    forecast = model.forecast(noisy[:, 2000:2300], horizon=20)
    assert ((forecast - truth[:, 2300:2320]) / truth.std(1)).abs().mean() < 0.05
    assert model.explain().startswith("fused")
    model.save_full(tmp_path / "model.resdag")
    loaded = rd.ESNModel.load_full(tmp_path / "model.resdag")
    assert torch.equal(loaded.forecast(noisy[:, 2000:2300], horizon=20), forecast)


def test_latent_state_is_detected_and_learned(monkeypatch):
    monkeypatch.setattr(training, "_STARTS", training._STARTS[:3])
    truth = rd.datasets.henon(700, seed=0, dtype=torch.float64)[..., :1]
    noisy = truth + 0.01 * torch.randn_like(truth)
    model = fit_state_space([noisy[:, :300], noisy[:, 300:600]], seed=0)
    errors = model.warmup(noisy[:, 600:-1], return_outputs=True) - truth[:, 601:]
    assert errors[:, 10:].std() < 0.03  # without a latent state, 0.2


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        (torch.ones(1, 50, 1), {}, "at least 100 observations .* got 49 in channel 0"),
        (torch.ones(1, 200, 17), {}, "at most 16 features together, got 17"),
        (torch.ones(1, 200, 1), {"latent_size": -1}, "latent_size must be at least 0"),
        (torch.ones(1, 200, 1), {"drivers": torch.ones(1, 199, 1)}, "driver 1 must have"),
        (torch.ones(1, 200, 1).long(), {}, "floating-point dtype"),
        ([torch.ones(1, 200, 1), torch.ones(1, 200, 2)], {}, "must have 1 features"),
        ([], {}, "at least one tensor"),
    ],
)
def test_invalid_input_raises(series, options, message):
    with pytest.raises(ValueError, match=message):
        fit_state_space(series, **options)


def test_constant_series_is_continued():
    series = torch.full((1, 150, 1), 3.0)
    torch.testing.assert_close(
        fit_state_space(series, seed=0).forecast(series, horizon=9), series[:, :9]
    )
