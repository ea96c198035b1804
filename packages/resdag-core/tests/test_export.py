"""Exported C and ONNX steps against plain torch."""

import ctypes
import json
import random
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from resdag import ESN, Concatenate, ESNLayer, ESNModel, models, plugins, reservoir_input
from resdag.engine import torch_only
from resdag.engine.lowering.recorder import FUNCTIONS
from resdag.export import export_c, export_onnx
from resdag.layers import BaseReservoirLayer, NetworkCell, cells
from resdag.weights import source

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:Readout")]
PLUGIN_PATH = Path(__file__).parents[3] / "tests-integration/example-plugin/adapting_reservoir.py"
STRICT_OPTIONS = "-std=c99 -pedantic -Wall -Wextra -Wdouble-promotion -Werror".split()


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("anchor", torch.zeros(1))  # gives the model a dtype

    def forward(self, x):
        return self.function(x)


class OffsetCell(NetworkCell):
    def create_initial_state(self, batch_size):
        return torch.linspace(-1, 1, self.state_size).expand(batch_size, -1)

    def forward(self, drive, state):
        return state, self.respond(drive, state)


def build_function_model(function, width=2, dtype=None):
    return ESNModel(x := reservoir_input(width, dtype), FunctionLayer(function)(x)).to(dtype)


def build_cell_model(cell, size=12, **options):
    options |= {"reservoir_size": size} if "seed" in plugins.parameters_of(cell) else {}
    h = BaseReservoirLayer(cell, feedback_size=2, **options)(x := reservoir_input(2))
    return ESNModel(x, nn.Linear(h.shape[-1], 2)(h))


def build_deep_model():
    x, u, v = map(reservoir_input, (2, 3, 1))
    first = ESNLayer(16, 2, 3, leak_rate=np.linspace(0.1, 1, 16))(x, u)
    second = ESNLayer(9, 16, 1, noise=0.1)(nn.Dropout()(first), v)
    features = Concatenate()(u, second**2, first[..., ::3])
    return ESNModel([x, u, v], [nn.Linear(18, 2)(features), second, u])


def run_reference(model, inputs):
    with torch_only():
        outputs = model.warmup(*inputs.split(model.input_widths, 2), return_outputs=True)
    return torch.cat([y.flatten(2) for y in outputs], 2) if type(outputs) is tuple else outputs


def compile_model(model, directory):
    export_c(model, path := directory / "model.c", prefix="my_Net")
    command = ["cc", *STRICT_OPTIONS, "-shared", "-fPIC", path, "-lm", "-o", directory / "model.so"]
    subprocess.run(command, check=True)
    sizes = {k: int(v) for k, v in re.findall(r"#define MY_NET_(\w+)_SIZE (\d+)", path.read_text())}
    return ctypes.CDLL(str(directory / "model.so")), sizes


def run_c(model, inputs, directory):
    (library, sizes), inputs = compile_model(model, directory), inputs.numpy()
    assert inputs.dtype == model.create_zero_inputs()[0].numpy().dtype
    assert sizes["INPUT"] == inputs.shape[2]
    state = np.full(sizes["STATE"], np.nan, inputs.dtype)
    outputs = np.empty((*inputs.shape[:2], sizes["OUTPUT"]), inputs.dtype)
    for series, results in zip(inputs, outputs, strict=True):
        library.my_Net_reset(state.ctypes)
        for sample, result in zip(series, results, strict=True):
            library.my_Net_step(state.ctypes, sample.ctypes, result.ctypes)
    return torch.from_numpy(outputs)


def run_onnx(model, inputs, directory):
    export_onnx(model, directory / "model.onnx")
    onnx.checker.check_model(graph := onnx.load(directory / "model.onnx"), full_check=True)
    initial_state = json.loads(graph.metadata_props[0].value)
    evaluator, outputs = ReferenceEvaluator(graph), []
    state = np.tile(np.array(initial_state, inputs.numpy().dtype), (len(inputs), 1))
    for frame in inputs.unbind(1):
        with np.errstate(all="ignore"):
            output, state = evaluator.run(None, {"inputs": frame.numpy(), "state": state})
        outputs.append(output)
    return torch.from_numpy(np.stack(outputs, 1))


BOTH_FORMATS = pytest.mark.parametrize("run_exported", [run_c, run_onnx])
MODELS = {
    **{name: lambda cell=cell: build_cell_model(cell) for name, cell in cells.BY_NAME.items()},
    "plugin": lambda: build_cell_model(runpy.run_path(PLUGIN_PATH)["AdaptingCell"]),
    "initial_state": lambda: build_cell_model(OffsetCell),
    "diagonals": lambda: build_cell_model(cells.ESNCell, 61),
    "random_graph": lambda: build_cell_model(
        cells.ESNCell, 300, topology=("erdos_renyi", {"p": 0.02})
    ),
    "one_unit": lambda: build_cell_model(cells.ESNCell, 1),
    "deep": build_deep_model,
    "ensemble": lambda: models.ensemble_esn(10, 2, members=3, average="median"),
    "patches": lambda: models.parallel_esn(10, 6, 2, 1),
    "esn": lambda: ESN(10, seed=0).fit(np.sin(np.arange(60) * np.pi / 3) + np.arange(60) / 9).model,
}


@pytest.mark.parametrize("name", MODELS)
def test_exported_steps_match_torch(name, tmp_path):
    model = MODELS[name]()
    expected = run_reference(model, inputs := torch.randn(2, 200, sum(model.input_widths)))
    torch.testing.assert_close(run_c(model, inputs, tmp_path), expected, atol=1e-9, rtol=0)
    result = run_onnx(model, inputs[:, :20], tmp_path)
    torch.testing.assert_close(result, expected[:, :20], atol=1e-9, rtol=0)


def apply_primitives(x):
    a, b, names = x[..., :1], x[..., 1:], sorted(FUNCTIONS - {"where", "lerp"})
    binary = "add sub mul div pow fmod maximum minimum atan2 lt le gt ge eq ne".split()
    results = [getattr(torch, name)(*(a, b)[: 1 + (name in binary)]).to(x) for name in names]
    return torch.cat(
        [*results, torch.where(a > 0, b, -torch.inf), a.cos().abs().lerp(b.abs(), 0.3)], -1
    )


@BOTH_FORMATS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_primitive_matches_torch(run_exported, dtype, tmp_path):
    values = torch.tensor([0.0, -0.0, 1e-12, -0.3, 1, -1, 2.5, -7, 40, 1e8, torch.nan], dtype=dtype)
    inputs = torch.cartesian_prod(values, values)[:, None]
    result = run_exported(build_function_model(apply_primitives, 2, dtype), inputs, tmp_path)
    if run_exported is run_onnx:  # the reference evaluator computes erf in float32
        index = sorted(FUNCTIONS - {"where", "lerp"}).index("erf")
        torch.testing.assert_close(result[..., index], inputs[..., 0].erf(), equal_nan=True)
        result[..., index] = inputs[..., 0].erf()
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        result, apply_primitives(inputs), atol=0, rtol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_c_tanh_is_accurate_to_rounding(dtype, tmp_path):
    values = torch.cat([torch.linspace(-25, 25, 9898), torch.logspace(-30, 30, 100)])
    inputs = torch.cat([values, torch.tensor([torch.inf, -torch.inf])]).to(dtype).view(1, -1, 100)
    result = run_c(build_function_model(torch.tanh, 100, dtype), inputs, tmp_path)
    assert (result / inputs.double().tanh() - 1).abs().max() < 4 * torch.finfo(dtype).eps


@BOTH_FORMATS
def test_large_sparse_weights_stay_sparse(run_exported, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_DENSE_SIZE", 8)
    model = build_cell_model(cells.ESNCell, 2000, topology="cycle", spectral_radius=None)
    inputs = torch.randn(2, 5, 2)
    torch.testing.assert_close(run_exported(model, inputs, tmp_path), run_reference(model, inputs))
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 500_000


def test_c_outputs_may_overwrite_the_inputs(tmp_path):
    library, _ = compile_model(build_function_model(lambda x: x.roll(1, -1), 3), tmp_path)
    state, frame = np.zeros(1), np.arange(3.0)
    library.my_Net_step(state.ctypes, frame.ctypes, frame.ctypes)
    assert frame.tolist() == [2, 0, 1]


def test_layer_names_do_not_become_code(tmp_path):
    model = models.classic_esn(5, 1)
    model.readouts()["output"].name = "*/ #error injected\n"
    export_c(model, tmp_path / "model.c")
    assert "injected" not in (tmp_path / "model.c").read_text()


@pytest.mark.parametrize("prefix", ["", "1a", "a b", "a;b", "a\n", "é", None])
def test_invalid_prefix_raises(prefix, tmp_path):
    with pytest.raises(ValueError, match="prefix must be a C identifier"):
        export_c(models.classic_esn(5, 1), tmp_path / "model.c", prefix)


@pytest.mark.parametrize("export", [export_c, export_onnx])
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * random.random(), "random.*test_export.py"),
        (lambda x: x.cumsum(1), "time"),
        (lambda x: x + torch.randn_like(x), "draws random numbers"),
    ],
)
def test_model_that_is_not_lowered_raises_and_keeps_the_file(export, function, reason, tmp_path):
    (path := tmp_path / "model").write_text("previous")
    with pytest.raises(ValueError, match=reason):
        export(build_function_model(function), path)
    assert path.read_text() == "previous"
