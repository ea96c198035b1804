import copy
import json
import os
import pickle
import random
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import pytorch_symbolic as ps
import torch
from torch import nn

from resdag import (
    ESN,
    Concatenate,
    ESNLayer,
    ESNModel,
    ESNTrainer,
    RidgeReadoutLayer,
    reservoir_input,
)
from resdag.layers import NGReservoirLayer
from resdag.storage import container

SERIES = torch.sin(torch.arange(200.0)[None, :, None] * torch.tensor([0.2, 0.33]))


def build_model(seed=0, size=20, hidden_layer=lambda h: h, fit=True, **options):
    x = reservoir_input(2)
    features = hidden_layer(ESNLayer(size, 2, seed=seed, **options)(x))
    model = ESNModel(x, RidgeReadoutLayer(features.features, 2, name="out", alpha=1e-3)(features))
    if fit:
        ESNTrainer(model).fit(SERIES[:, :20], SERIES[:, 20:-1], SERIES[:, 21:])
    return model


def run_forecast(model):
    return model.forecast(SERIES[:, :30].to(next(model.parameters()).dtype), horizon=10)


def apply_symbolic_operations(h):
    a, b = ps.add_to_graph(torch.tanh, h), nn.Sequential(nn.Linear(20, 20), nn.GELU())(h)
    mixed = (2 - a * 3) / (b**2 + 1) - abs(-b) + 1.5 ** (a % 2) + torch.ones(20) * 0.5
    return Concatenate()(nn.LayerNorm(20)(mixed), h[..., ::2] @ torch.ones(10, 3), h.mean(-1, True))


class Doubler(nn.Module):
    def forward(self, x):
        return 2 * x


def apply_scaled_tanh(x):
    return torch.tanh(x / 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "directory" / "model.resdag"


def test_weights_states_and_metadata_round_trip(path):
    saved, other = build_model(), build_model(seed=1, fit=False)
    metadata = {
        "plain": [1, 2.5, None, True, "é", (1, {2: float("inf")})],
        "scalar": np.float32(0.1),
        "array": np.arange(6).reshape(2, 3).T,
        "tensor": torch.eye(2),
    }
    saved.save(path, include_states=True, **metadata)
    loaded = other.load(path, load_states=True)
    assert loaded["plain"] == metadata["plain"]
    assert loaded["scalar"] == metadata["scalar"]
    assert loaded["scalar"].dtype == np.float32
    assert (loaded["array"] == metadata["array"]).all()
    assert torch.equal(loaded["tensor"], metadata["tensor"])
    assert other.readouts()["out"].is_fitted
    assert torch.equal(other(SERIES), saved(SERIES))
    assert ESNModel.load_from_file(path, other) is other
    with pytest.raises(ValueError, match="model must be the ESNModel to load into"):
        ESNModel.load_from_file(path)


def test_load_keeps_states_that_the_file_lacks(path):
    build_model().save(path)
    model = build_model(seed=1)
    initial_states = model.get_reservoir_states()
    original_weight = model.ESNLayer_1.weight_hh.clone()
    with pytest.raises(ValueError, match="no reservoir states"):
        model.load(path, load_states=True)
    assert torch.equal(model.ESNLayer_1.weight_hh, original_weight)
    with pytest.warns(UserWarning, match="no reservoir states"):
        model.load(path, strict=False, load_states=True)
    assert not torch.equal(model.ESNLayer_1.weight_hh, original_weight)
    torch.testing.assert_close(model.get_reservoir_states(), initial_states)


@pytest.mark.parametrize(
    ("saved_options", "current_options", "message"),
    [
        ({"leak_rate": 0.3}, {}, r"leak_rate is 0\.3 in the file but 1\.0"),
        ({"activation": "relu"}, {}, "activation is 'relu'"),
        (
            {"activation": lambda x: (x * 2).tanh()},
            {"activation": lambda x: (x + 2).tanh()},
            "activation",
        ),
        (
            {"leak_rate": torch.linspace(0.1, 1, 20)},
            {"leak_rate": torch.full((20,), 0.5)},
            "leak_rate",
        ),
        ({"activation": lambda x, a=0.1: x * a}, {"activation": lambda x, a=0.2: x * a}, "0.1"),
        ({"hidden_layer": lambda h: h * 2}, {"hidden_layer": lambda h: h * 3}, "constant"),
    ],
)
def test_different_settings_raise_or_warn(path, saved_options, current_options, message):
    build_model(**saved_options).save(path)
    model = build_model(seed=1, **current_options)
    original_forecast = run_forecast(model)
    with pytest.raises(ValueError, match=message):
        model.load(path)
    assert torch.equal(run_forecast(model), original_forecast)
    with pytest.warns(UserWarning, match=message):
        model.load(path, strict=False)
    build_model(seed=1, **saved_options).load(path)


def test_load_allows_upcasting_and_rejects_downcasting(path):
    build_model().double().save(path)
    with pytest.raises(ValueError, match="lose precision"):
        build_model().load(path)
    build_model().save(path)
    (model := build_model(seed=1).double()).load(path)
    torch.testing.assert_close(
        run_forecast(model).float(), run_forecast(build_model()), atol=1e-3, rtol=0
    )


@pytest.mark.filterwarnings("ignore:.*loaded although")
def test_failed_load_leaves_the_model_unchanged(path):
    def build_with_linear(width, seed):
        return build_model(seed, hidden_layer=nn.Linear(20, width))

    build_with_linear(7, 0).save(path, include_states=True)
    model = build_with_linear(8, 1)
    weights, states = copy.deepcopy(model.state_dict()), model.get_reservoir_states()
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load(path, strict=False, load_states=True)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(model.get_reservoir_states(), states, rtol=0, atol=0)
    assert model.readouts()["out"].statistics is not None


def test_wrong_file_type_error_names_the_correct_loader(path):
    (model := build_model()).save(path)
    with pytest.raises(ValueError, match=r"model\.load"):
        ESNModel.load_full(path)
    model.save_full(path)
    with pytest.raises(ValueError, match="load_full"):
        model.load(path)
    with pytest.raises(FileNotFoundError):
        model.load(path.with_name("absent"))


def save_and_load(model, path):
    model.save_full(path)
    return ESNModel.load_full(path)


@pytest.mark.parametrize(
    "copy_model",
    [save_and_load, lambda m, _: copy.deepcopy(m), lambda m, _: pickle.loads(pickle.dumps(m))],
    ids=["file", "deepcopy", "pickle"],
)
class TestCopies:
    def test_a_copy_works_and_is_independent(self, copy_model, path):
        model = build_model(
            hidden_layer=apply_symbolic_operations,
            leak_rate=0.7,
            activation=("leaky_relu", {"negative_slope": 0.3}),
        )
        model_copy = copy_model(model, path)
        assert type(model_copy) is ESNModel
        assert model_copy.output_shape == model.output_shape
        assert torch.equal(model_copy(SERIES), model(SERIES))  # from the same state
        expected = run_forecast(model)
        assert torch.equal(run_forecast(model_copy), expected)
        model_copy.readouts()["out"].weight.zero_()
        assert torch.equal(run_forecast(model), expected)
        assert not torch.equal(run_forecast(model_copy), expected)
        model_copy.summary()

    def test_shared_layers_stay_shared_in_a_deep_graph(self, copy_model, path):
        layer, x = nn.Linear(2, 2), reservoir_input(2)
        y = x
        for _ in range(300):
            y = layer(y) * 0.5
        model_copy = copy_model(model := ESNModel(x, y), path)
        assert len(list(model_copy.parameters())) == 2
        assert torch.equal(model_copy(SERIES), model(SERIES))

    def test_recurrent_torch_layers_and_sparse_weights(self, copy_model, path):
        x = reservoir_input(2)
        outputs, _ = nn.GRU(4100, 3, batch_first=True)(ESNLayer(4100, 2, spectral_radius=None)(x))
        model_copy = copy_model(model := ESNModel(x, outputs), path)
        assert model_copy.ESNLayer_1.weight_hh.is_sparse
        assert torch.equal(model_copy(SERIES[:, :5]), model(SERIES[:, :5]))


def test_tensor_methods_on_symbols_load_without_trusted(path):
    model = build_model(hidden_layer=lambda h: h.tanh().clamp(min=-0.5))
    assert torch.equal(run_forecast(save_and_load(model, path)), run_forecast(model))


def test_full_model_loads_in_a_new_process(path):
    (model := build_model(hidden_layer=apply_symbolic_operations)).save_full(
        path, series=SERIES, expected=run_forecast(model)
    )
    script = (
        "import sys, torch, resdag; m, d = resdag.ESNModel.load_full(sys.argv[1], True, 'cpu');"
        "assert torch.equal(m.forecast(d['series'][:, :30], horizon=10), d['expected'])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_format_version_1_model_and_weights_load():
    directory = Path(__file__).parent / "formats"
    model, metadata = ESNModel.load_full(directory / "1-model.resdag", return_metadata=True)
    torch.testing.assert_close(model(SERIES[:, :5]), metadata["continued"], atol=1e-4, rtol=0)
    torch.testing.assert_close(run_forecast(model), metadata["forecast"], atol=1e-3, rtol=0)
    model = build_model(seed=5, hidden_layer=apply_symbolic_operations, leak_rate=0.7, fit=False)
    model.load(directory / "1-weights.resdag", load_states=True)
    torch.testing.assert_close(model(SERIES[:, :5]), metadata["continued"], atol=1e-4, rtol=0)


def test_format_version_1_esn_and_catalogue_load():
    directory = Path(__file__).parent / "formats"
    _, metadata = ESNModel.load_full(directory / "1-catalogue.resdag", return_metadata=True)
    for iteration in range(2):  # the second adds to each readout's saved statistics
        model = ESNModel.load_full(directory / "1-catalogue.resdag")
        for readout in model.readouts().values() if iteration else ():
            readout.partial_fit(
                torch.ones(1, readout.in_features), torch.ones(1, readout.out_features)
            )
        outputs = model(metadata["series"])
        torch.testing.assert_close(outputs, metadata["outputs"][iteration], atol=1e-6, rtol=0)
    esn = ESN.load(directory / "1-esn.resdag")
    torch.testing.assert_close(
        torch.tensor(esn.forecast(20)), metadata["esn"][0], atol=1e-6, rtol=0
    )
    torch.testing.assert_close(
        torch.tensor(esn.forecast_interval(20)[1]), metadata["esn"][1], atol=1e-6, rtol=0
    )


def test_format_version_2_model_loads():
    path = Path(__file__).parent / "formats" / "2-model.resdag"
    model, metadata = ESNModel.load_full(path, return_metadata=True)
    torch.testing.assert_close(model(metadata["series"]), metadata["outputs"][0])
    model.reset_reservoirs()
    model.readouts()["out"].partial_fit(torch.ones(1, 64).double(), torch.ones(1, 2))
    torch.testing.assert_close(model(metadata["series"]), metadata["outputs"][1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_masked_tensors_are_compact_and_round_trip_bitwise(path, dtype):
    ESNModel(x := reservoir_input(1, dtype), ESNLayer(1000, 1, dtype=dtype)(x)).save_full(path)
    assert path.stat().st_size < 250_000
    model, rng = build_model(size=5), np.random.default_rng(0)
    for density in (0, 0.01, 0.6, 0.8):
        values = rng.choice([-0.0, np.nan, -np.inf, 1e-40, 3.0], (7, 41, 9))
        tensor = torch.tensor(np.where(rng.random(values.shape) < density, values, 0), dtype=dtype)
        for view in (tensor, tensor.transpose(0, 2), tensor[1:, ::2], tensor[:1].expand(5, -1, -1)):
            model.save(path, view=view)
            loaded = model.load(path)["view"]
            assert (loaded.shape, loaded.dtype) == (view.shape, dtype)
            assert loaded.numpy().tobytes() == view.numpy().tobytes()


@pytest.mark.parametrize("shape", [[10**6, 10**6], [64, 65], [-1, 3], ["64", 64], [8, 8]])
def test_mask_shape_mismatch_raises(path, shape):
    build_model(size=64, fit=False).save_full(path)
    document, tensors = container.read_container(path)
    text = json.dumps(document).replace('"shape": [64, 64]', f'"shape": {json.dumps(shape)}')
    container.write_container(
        path, json.loads(text), {key: x.clone() for key, x in tensors.items()}
    )
    with pytest.raises(ValueError, match="Cannot load"):
        ESNModel.load_full(path)


@pytest.mark.parametrize(
    "options", [{"hidden_layer": Doubler()}, {"activation": apply_scaled_tanh}]
)
def test_user_defined_code_requires_trusted(path, options):
    (model := build_model(**options)).save_full(path)
    with pytest.raises(ValueError, match="trusted=True"):
        ESNModel.load_full(path)
    assert torch.equal(run_forecast(ESNModel.load_full(path, trusted=True)), run_forecast(model))


def test_torch_save_file_requires_trusted(tmp_path):
    torch.save(model := build_model(), path := tmp_path / "bare.pt")
    with pytest.raises(ValueError, match="trusted=True"):
        ESNModel.load_full(path)
    assert torch.equal(run_forecast(ESNModel.load_full(path, trusted=True)), run_forecast(model))


class DirectoryCreatingPayload:
    def __init__(self, directory):
        self.directory = directory

    def __reduce__(self):
        return os.mkdir, (str(self.directory),)


def test_loading_runs_no_code(tmp_path):
    marker, path, model = tmp_path / "ran", tmp_path / "model", build_model()

    def save_with_embedded_pickle():
        model.ESNLayer_1.extra = DirectoryCreatingPayload(marker)
        model.save_full(path)

    for write in (
        lambda: torch.save(DirectoryCreatingPayload(marker), path),
        save_with_embedded_pickle,
    ):
        write()
        for load in (ESNModel.load_full, build_model().load):
            with pytest.raises(ValueError, match="load_full"):
                load(path)
    model = build_model()  # pytorch-symbolic would execute this attribute on unpickling
    model._enable_forward_codegen = True
    model._generated_forward_source = f"import os; os.mkdir({str(marker)!r})"
    model.save_full(path)
    ESNModel.load_full(path)
    assert not marker.exists()


def test_saving_unserializable_objects_raises(path):
    with pytest.raises(ValueError, match="activation.*lambda"):
        build_model(activation=lambda x: x.tanh()).save_full(path)
    with pytest.raises(TypeError, match="metadata.extra.*Doubler"):
        build_model().save(path, extra=Doubler())
    assert not path.exists()


def test_failed_save_preserves_the_existing_file(path):
    resource = pytest.importorskip("resource")
    build_model().save_full(path)
    original_bytes, larger_model = path.read_bytes(), build_model(size=200)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            larger_model.save_full(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == original_bytes
    assert list(path.parent.iterdir()) == [path]


def test_save_uses_default_permissions_and_preserves_existing_ones(path, tmp_path):
    build_model().save(path)
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    build_model().save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_newer_format_version_raises(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", container.FORMAT_VERSION + 1)
        build_model().save_full(path)
    with pytest.raises(ValueError, match="format version"):
        ESNModel.load_full(path)


def test_truncated_and_corrupted_files_raise_value_error(path):
    build_model(size=5).save_full(path)
    valid_bytes, rng = path.read_bytes(), random.Random(0)
    tracemalloc.start()
    for iteration in range(600):
        damaged, index = (
            bytearray(valid_bytes),
            iteration if iteration < 24 else rng.randrange(len(valid_bytes)),
        )
        if iteration % 3:
            damaged[index] = rng.choice(
                [b for b in range(256) if b not in (valid_bytes[index], *b" \t\r\n")]
            )
        else:
            del damaged[index:]
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged|format version"):
            ESNModel.load_full(path)
    assert tracemalloc.get_traced_memory()[1] < 20e6
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("map_location", "expected_device"),
    [
        (torch.device("meta"), "meta"),
        ({"cuda:7": "meta"}, "meta"),
        ({"cuda:7": "cpu"}, "cpu"),
        ({"cpu": "meta"}, "cpu"),
        (lambda storage, _: storage, "cpu"),
        (lambda _storage, _location: None, "cpu"),
        (lambda _, location: {"cuda:7": torch.UntypedStorage(device="meta")}[location], "meta"),
    ],
)
def test_load_full_accepts_each_form_of_map_location(path, map_location, expected_device):
    build_model(size=5).save_full(path)
    document, tensors = container.read_container(path)
    text = json.dumps(document).replace('"cpu"', '"cuda:7"')
    container.write_container(path, json.loads(text), {k: x.clone() for k, x in tensors.items()})
    model = ESNModel.load_full(path, map_location=map_location)
    assert {x.device.type for x in model.state_dict().values()} == {expected_device}


def test_loading_changes_no_state_statistics_or_global_generator(path):
    def apply_training_layers(h):
        return nn.Dropout()(nn.BatchNorm1d(20)(h.transpose(1, 2)).transpose(1, 2))

    x = ps.Input((7, 2))
    model = ESNModel(x, apply_training_layers(ESNLayer(20, 2, noise=0.1)(x)))
    model(SERIES)
    generator_state, loaded = torch.get_rng_state(), save_and_load(model, path)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert all(module.training for module in loaded.modules())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded.get_reservoir_states(), model.get_reservoir_states())


def test_models_that_need_a_length_or_integer_inputs_load(path):
    x, tokens = ps.Input((7, 2)), ps.Input((7, 1), dtype=torch.int64)
    tokens.v.zero_()
    outputs = [nn.Conv1d(7, 3, 1)(x), nn.Embedding(4, 2)(tokens)]
    model, inputs = ESNModel([x, tokens], outputs), (SERIES[:, :7], torch.ones(1, 7, 1).long())
    torch.testing.assert_close(save_and_load(model, path)(*inputs), model(*inputs))


def test_weights_with_out_of_range_indices_raise(path):
    x = reservoir_input(2)
    model = ESNModel(x, NGReservoirLayer(2)(x))
    (damaged := copy.deepcopy(model)).NGReservoirLayer_1.cell.factors.add_(100)
    damaged.save(path)
    with pytest.raises(ValueError, match="test run"):
        model.load(path)
    assert model(SERIES).isfinite().all()
