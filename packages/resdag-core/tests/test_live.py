import numpy as np
import pytest
import torch
from torch import nn

from resdag import Concatenate, ESNLayer, ESNModel, ESNTrainer, RidgeReadoutLayer, reservoir_input

pytestmark = pytest.mark.usefixtures("float64")
SERIES = torch.sin(torch.arange(80.0).double()[None, :, None] * torch.tensor([0.2, 0.33]))
TIME_DRIVER = torch.linspace(0, 1, 80).double().view(1, -1, 1)


def build_model():
    x, u = reservoir_input(2), reservoir_input(1)
    features = Concatenate()(ESNLayer(30, 2, 1, seed=0)(x, u), x)
    return ESNModel(
        [x, u], [RidgeReadoutLayer(32, 2, name="out", alpha=0.01)(features) * 1, features]
    )


def build_fitted_model(step_count=50):
    ESNTrainer(model := build_model()).fit(
        None, (SERIES[:, :step_count], TIME_DRIVER[:, :step_count]), SERIES[:, 1 : step_count + 1]
    )
    return model


@pytest.mark.parametrize("mode", ["fused", "learning", "hooked"])
def test_steps_equal_a_driven_run_and_then_a_forecast(mode):
    model = build_fitted_model()
    if mode == "hooked":
        model.ESNLayer_1.register_forward_hook(lambda *_: None)
    live = model.live(learning=mode == "learning")
    converters = [np.asarray, list, torch.as_tensor, np.asarray]
    step_outputs = [
        live.step(converters[t % 4](SERIES[0, t].numpy()), float(TIME_DRIVER[0, t]))
        for t in range(50, 60)
    ]
    assert [type(y) for y, _ in step_outputs[:2]] == [torch.Tensor, np.ndarray]
    step_outputs += [live.step(None, TIME_DRIVER[0, t]) for t in range(60, 65)]
    warmup = SERIES[:, 50:60], TIME_DRIVER[:, 50:60]
    expected = model.forecast(
        warmup, TIME_DRIVER[:, 60:], horizon=6, reset=False, return_warmup=True
    )
    for output, expected_output in zip(zip(*step_outputs, strict=True), expected, strict=True):
        np.testing.assert_allclose(np.stack(output), expected_output[0, 1:], atol=1e-12)
    torch.testing.assert_close(live.to_model().get_reservoir_states(), model.get_reservoir_states())


def test_learning_sample_by_sample_equals_one_fit():
    live = build_fitted_model(20).live(learning=True)
    for t in range(20, 50):
        live.step(SERIES[0, t], TIME_DRIVER[0, t])
        live.learn(SERIES[0, t + 1].numpy())
    model, expected = live.to_model(), build_fitted_model()(SERIES[:, 50:], TIME_DRIVER[:, 50:])
    assert model.explain().startswith("fused")
    torch.testing.assert_close(model(SERIES[:, 50:], TIME_DRIVER[:, 50:]), expected)
    torch.testing.assert_close(live.step(SERIES[0, 50], TIME_DRIVER[0, 50])[0], expected[0][0, 0])


def test_invalid_sample_raises_and_preserves_the_state():
    live, reference = build_fitted_model().live(), build_fitted_model().live()
    for samples, message in [
        (([0, 1],), "2 sample"),
        (([0, 1, 2], 0), r"\(2,\), got \(3,\)"),
        ((0.5, 0), r"\(2,\), got \(1,\)"),
        (([0, 1], np.nan), "driver 1 must be finite"),
        ((None, 0), "first step"),
    ]:
        with pytest.raises(ValueError, match=message):
            live.step(*samples)
    np.testing.assert_equal(live.step([0, 1], 0), reference.step(np.array([0.0, 1.0]), [0.0]))
    with pytest.raises(ValueError, match="learning=True"):
        live.learn([0, 1])


def test_unsupported_models_raise():
    (model := build_fitted_model()).set_random_reservoir_states(3)
    with pytest.raises(ValueError, match="batch size 3"):
        model.live()
    x = reservoir_input(2)
    with pytest.raises(ValueError, match="GRU"):
        ESNModel(x, nn.GRU(2, 2, batch_first=True)(x)[0]).live()
    with pytest.raises(ValueError, match="after a readout"):
        ESNModel(x, ESNLayer(2, 2)(RidgeReadoutLayer(2, 2)(x))).live(learning=True)
