"""Multi-step fine-tuning, and the fit of an ensemble from one target."""

import copy

import pytest
import torch

import resdag as rd
from resdag.training import fine_tune

SERIES = rd.datasets.lorenz(1200, seed=0, dtype=torch.float64) / 20
SPLIT = SERIES[:, :700], SERIES[:, 700:950]
OPTIONS = {"horizon": 10, "warmup_steps": 20, "max_window_count": 100, "max_iterations": 12}


def fit_model(build=rd.models.classic_esn, **options):
    model = build(25, 3, alpha=0.1, spectral_radius=0.5, seed=0, dtype=torch.float64, **options)
    rd.ESNTrainer(model).fit(SERIES[:, :20], SERIES[:, 20:699], SERIES[:, 21:700])
    return model


def measure_test_error(model):
    windows = SERIES[0, 950:].unfold(0, 30, 5).mT
    return (model.forecast(windows[:, :20], horizon=10) - windows[:, 20:]).square().mean()


@pytest.mark.parametrize(
    "options", [{}, {"trainable": True}, {"build": rd.models.ensemble_esn, "members": 2}]
)
def test_tuning_lowers_error_on_unseen_data(options):
    model = fit_model(**options)
    initial_error, initial = measure_test_error(model), copy.deepcopy(model)
    result = fine_tune(model, *SPLIT, **OPTIONS)
    torch.testing.assert_close(model.get_reservoir_states(), initial.get_reservoir_states())
    for (name, tuned), weight in zip(model.named_parameters(), initial.parameters(), strict=True):
        assert torch.equal(tuned, weight) == ("cell" in name and "trainable" not in options)
        assert (tuned.requires_grad, tuned.grad) == (weight.requires_grad, None)
    assert measure_test_error(model) < initial_error / 3
    repeated = fine_tune(model, *SPLIT, **OPTIONS | {"max_iterations": 1})
    assert repeated.validation_losses[0] == pytest.approx(min(result.validation_losses))


def test_tuning_finds_the_rotation_that_noise_hides_from_one_step():
    angles = 0.3 * torch.arange(900, dtype=torch.float64)
    series = torch.stack([angles.cos(), angles.sin()], 1)[None]
    series += 0.2 * torch.randn_like(series)
    readout = rd.RidgeReadoutLayer(2, 2, dtype=torch.float64).fit(series[:, :-1], series[:, 1:])
    model = rd.ESNModel(x := rd.reservoir_input(2, torch.float64), readout(x))
    assert torch.linalg.eigvals(readout.weight).abs().max() < 0.94
    fine_tune(model, series[:, :600], series[:, 600:], horizon=30, warmup_steps=1)
    eigenvalues = torch.linalg.eigvals(readout.weight)
    assert eigenvalues.abs().max() == pytest.approx(1, abs=0.01)
    assert eigenvalues.angle().max() == pytest.approx(0.3, abs=0.01)


def test_early_stop_and_failure_keep_the_weights(monkeypatch):
    model = fit_model()
    weights = copy.deepcopy(model.state_dict())
    own_forecast = torch.cat([SERIES[:, :20], model.forecast(SERIES[:, :20], horizon=10)], 1)
    result = fine_tune(model, SPLIT[0], own_forecast, max_stalled_iterations=3, **OPTIONS)
    assert (result.best_iteration, len(result.validation_losses)) == (0, 4)
    monkeypatch.setattr(torch.autograd, "grad", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fine_tune(model, *SPLIT, **OPTIONS)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert not any(x.requires_grad for x in model.parameters())


def test_invalid_input_raises():
    model = rd.models.classic_esn(5, 3, dtype=torch.float64)
    for inputs, message in [
        (SPLIT, "must be fitted"),
        ((SERIES, SERIES[:, :29]), "validation_inputs must have at least .* 30 steps, got 29"),
        ((SERIES / 0, SERIES), "train_inputs: the feedback must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            fine_tune(model, *inputs, **OPTIONS)


def test_one_target_fits_every_member_of_an_ensemble():
    model = fit_model(rd.models.ensemble_esn, members=3)
    expected = copy.deepcopy(model.state_dict())
    targets = dict.fromkeys(model.readouts(), SERIES[:, 21:700])
    rd.ESNTrainer(model).fit(SERIES[:, :20], SERIES[:, 20:699], targets)
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
