"""Kalman filters and smoothers, against the joint Gaussian distribution of a linear model."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn

import resdag as rd
from resdag.assimilation import filter_series, smooth_series

pytestmark = pytest.mark.usefixtures("float64")

PROCESS, OBSERVATION = np.array([0.3, 0.05]), np.array([0.2, 0.7])
NOISE = {"process_variance": PROCESS, "observation_variance": OBSERVATION}


def build_linear_model():
    x, driver = rd.reservoir_input(2), rd.reservoir_input(1)
    states = rd.ESNLayer(5, 2, 1, activation="identity", leak_rate=0.7, seed=0)(x, driver)
    return rd.ESNModel([x, driver], nn.Linear(5, 2)(states)).requires_grad_(False)


def build_autoregression(coefficient):
    x = rd.reservoir_input(1)
    return rd.ESNModel(x, x * coefficient)


def compute_joint_distribution(model, first_sample, drivers):
    """Return the mean and covariance of the flattened series, given its first observation."""
    step_count = len(drivers)

    def simulate_series(noise):
        samples, states = [first_sample + noise[0]], None
        for step in range(1, step_count):
            output, states = model.run_step([samples[-1][None], drivers[step - 1][None]], states)
            samples.append(output[0] + noise[step])
        return torch.cat(samples)

    zeros = torch.zeros(step_count, 2)
    jacobian = torch.autograd.functional.jacobian(simulate_series, zeros).flatten(1).numpy()
    variances = np.concatenate([OBSERVATION, np.tile(PROCESS, step_count - 1)])
    return simulate_series(zeros).numpy(), jacobian * variances @ jacobian.T


def condition_on_observations(mean, covariance, observations):
    indices = 2 + np.flatnonzero(~np.isnan(observations[2:]))
    observed_covariance = covariance[np.ix_(indices, indices)] + np.diag(OBSERVATION[indices % 2])
    gain = covariance[:, indices] @ np.linalg.inv(observed_covariance)
    distribution = stats.multivariate_normal(mean[indices], observed_covariance)
    return (
        mean + gain @ (observations[indices] - mean[indices]),
        np.diag(covariance - gain @ covariance[indices]),
        distribution.logpdf(observations[indices]),
    )


@pytest.mark.parametrize("method", ["extended", "ensemble"])
def test_linear_gaussian_model_matches_the_closed_form(method):
    model, series, drivers = build_linear_model(), torch.randn(2, 12, 2), torch.randn(2, 12, 1)
    series[0, 3:5] = series[0, 7, 0] = series[1, 1:, 1] = series[1, -1] = torch.nan
    filtered = filter_series(model, series, drivers, method=method, **NOISE)
    smoothed = smooth_series(model, series, drivers, method=method, **NOISE)
    for member, observations in enumerate(series.flatten(1).numpy()):
        prior = compute_joint_distribution(model, series[member, 0], drivers[member])
        expected = condition_on_observations(*prior, observations)
        for actual, value in zip(smoothed, expected, strict=False):
            np.testing.assert_allclose(actual[member].flatten(), value, rtol=0, atol=1e-10)
        assert filtered.log_likelihood[member] == smoothed.log_likelihood[member]
        for step in range(1, 12):
            expected = condition_on_observations(*prior, observations[: 2 * step + 2])
            for actual, value in zip(filtered[:2], expected, strict=False):
                np.testing.assert_allclose(
                    actual[member, step], value.reshape(-1, 2)[step], rtol=0, atol=1e-10
                )


def test_states_continue_the_filter_and_the_model_keeps_its_own():
    model, series, drivers = build_linear_model(), torch.randn(2, 15, 2), torch.randn(2, 15, 1)
    series[:, 10:] = torch.nan
    expected = filter_series(model, series, drivers, **NOISE).mean[:, 10:]
    estimate = filter_series(model, series[:, :10], drivers[:, :10], **NOISE)
    assert model.get_reservoir_states() == {}
    model.set_reservoir_states(estimate.states)
    warmup = estimate.mean[:, -1:], drivers[:, 9:10]
    forecast = model.forecast(warmup, drivers[:, 10:], horizon=5, reset=False)
    torch.testing.assert_close(forecast, expected)


def test_estimated_variances_maximize_the_likelihood():
    rng, samples = np.random.default_rng(0), [0.0]
    for _ in range(119):
        samples.append(0.9 * samples[-1] + 20 * rng.normal())
    observations = np.array(samples) + 30 * rng.normal(size=120)

    def compute_loss(log_variances):
        process, observation = np.exp(log_variances)
        mean, variance, loss = observations[0], observation, 0
        for sample in observations[1:]:
            mean, variance = 0.9 * mean, 0.81 * variance + process
            total = variance + observation
            loss += (np.log(2 * np.pi * total) + (sample - mean) ** 2 / total) / 2
            mean, variance = (
                mean + variance / total * (sample - mean),
                variance * observation / total,
            )
        return loss

    optimum = optimize.minimize(compute_loss, [6, 6])
    series = torch.tensor(observations)[None, :, None]
    estimate = filter_series(build_autoregression(0.9), series, washout=1)
    variances = torch.cat([estimate.process_variance, estimate.observation_variance])
    assert estimate.log_likelihood.item() == pytest.approx(-compute_loss(variances.log().numpy()))
    assert estimate.log_likelihood.item() > -optimum.fun - 0.2
    np.testing.assert_allclose(variances, np.exp(optimum.x), rtol=0.25)


@pytest.mark.parametrize("method", ["extended", "ensemble"])
def test_truncated_smoother_denoises_a_chaotic_series(method):
    series = rd.datasets.lorenz(2300, seed=0)
    series = (series - series.mean(1)) / series.std(1)
    model = rd.models.classic_esn(60, 3, seed=0, alpha=1e-4)
    rd.ESNTrainer(model).fit(series[:, :100], series[:, 100:2000], series[:, 101:2001])
    truth = series[:, 2100:]
    noisy = truth + 0.05 * torch.randn_like(truth)
    noisy[:, 100:110] = noisy[:, 130:160, 1:] = torch.nan
    noise = {"process_variance": 1e-5, "observation_variance": 0.05**2}
    estimate = smooth_series(model, noisy, method=method, rank=10, **noise)
    assert (estimate.mean - truth)[:, 20:].square().mean().sqrt() < 0.05 / 3


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        ([1, 2], {"method": "unscented"}, "method must be one of"),
        ([1, 2], {"observation_variance": 0}, "observation_variance must be one or 1 positive"),
        ([1, 2], {"process_variance": [1, 2]}, "process_variance must be one or 1 non-negative"),
        ([1, 2], {"rank": 0}, "rank must be at least 1"),
        ([1, 2], {"washout": 0}, "washout must be at least 1"),
        ([1, 2], {"drivers": torch.ones(1, 2, 1)}, "expected 1 input"),
        ([1, np.inf], {}, "got inf at batch 0, step 1"),
        ([np.nan, np.nan], {}, "only NaN at batch index 0"),
        ([1, np.nan], {}, "an observed value after the washout"),
        ([1, *[np.nan] * 9, 1], {}, "diverged at step"),
    ],
)
def test_invalid_input_raises(series, options, message):
    series = torch.tensor(series, dtype=torch.float64)[None, :, None]
    with pytest.raises(ValueError, match=message):
        filter_series(build_autoregression(1e30), series, **options)
