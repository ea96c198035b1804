"""The seed of a layer determines its state noise."""

import copy
import pickle

import pytest
import pytorch_symbolic as ps
import torch

from resdag import ESNLayer, ESNModel, ESNTrainer, models, reservoir_input
from resdag.engine import torch_only

ZEROS = torch.zeros(3, 30, 1)


def build_layer(seed=0, noise=1.0, **options):
    """The output for zero input is the noise itself."""
    return ESNLayer(21, 1, spectral_radius=0, bias=False, noise=noise, seed=seed, **options)


def build_model(**options):
    return ESNModel(x := reservoir_input(1), build_layer(**options)(x))


def test_seeded_noise_is_standard_normal_and_independent_of_the_global_generator():
    rng_state = torch.get_rng_state()
    noise = (layer := build_layer())(ZEROS)
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.manual_seed(5)
    assert torch.equal(build_layer()(ZEROS), noise)
    others = layer(ZEROS), build_layer(1)(ZEROS), noise.roll(1, 0), noise.roll(1, 1)
    covariance = torch.stack([noise, *others]).flatten(1).cov()
    torch.testing.assert_close(covariance, torch.eye(5), rtol=0, atol=0.12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", [0, None])
def test_noise_is_independent_of_backend_and_chunks(seed, dtype):
    def draw_noise(chunk_size, global_seed=0):
        layer = build_layer(seed, dtype=dtype)
        torch.manual_seed(global_seed)
        return torch.cat([layer(x) for x in ZEROS.to(dtype).split(chunk_size, 1)], 1)

    expected = draw_noise(30)
    torch.testing.assert_close(draw_noise(7), expected)
    with torch_only():
        torch.testing.assert_close(draw_noise(30), expected)
    assert torch.equal(draw_noise(30, global_seed=1), expected) == (seed is not None)


def test_noise_that_is_assigned_later_is_seeded():
    (layer := build_layer(noise=0.0))(ZEROS)
    layer.noise = 1.0
    assert torch.equal(layer(ZEROS), build_layer()(ZEROS))


def test_building_and_tracing_do_not_advance_the_noise():
    layer, x = build_layer(), ps.Input((9, 1))
    layer(reservoir_input(1))
    model = ESNModel(x, layer(x))
    assert model.system.get_plan([ZEROS]).fallback is None
    assert torch.equal(model(ZEROS), build_layer()(ZEROS))


def test_copies_continue_the_noise_independently(tmp_path):
    (model := build_model())(ZEROS)
    model.save_full(tmp_path / "model")
    copies = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        ESNModel.load_full(tmp_path / "model"),
    ]
    expected = model(ZEROS)
    assert all(torch.equal(clone(ZEROS), expected) for clone in copies)


def test_equally_seeded_models_have_equal_fits():
    x, weights = torch.randn(2, 200, 2), []
    for noise in (0.1, 0.1, 0.0):
        model = models.classic_esn(20, 2, noise=noise, seed=0)
        ESNTrainer(model).fit(x[:, :20], x[:, 20:-1], x[:, 21:])
        weights.append(model.readouts()["output"].weight)
    assert torch.equal(weights[0], weights[1])
    assert not torch.allclose(weights[0], weights[2], atol=1e-2)
