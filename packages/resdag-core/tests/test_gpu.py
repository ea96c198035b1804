"""The GPU backends: on a CUDA device if there is one, and otherwise as far as a CPU can show.

Without a GPU, the kernel runs under Triton's interpreter and a substitute replaces graph capture.
"""

import copy
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from resdag import Concatenate, ESNLayer, ESNModel, ESNTrainer, models, plugins, reservoir_input
from resdag.engine import FallbackCause, Schedule, torch_only
from resdag.engine.backends import gpu_selection, selection
from resdag.engine.backends.cuda_graphs import executor as graphs
from resdag.engine.lowering.ir import Map
from resdag.engine.lowering.recorder import FUNCTIONS, record_step
from resdag.engine.passes import scan_on_torch
from resdag.layers import BaseReservoirLayer, Power, Select, cells

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:.*not fitted", "ignore:.*diverged"),
]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["single", "double"])
HAS_CUDA, IS_INTERPRETED = torch.cuda.is_available(), os.environ.get("TRITON_INTERPRET") == "1"
GRAPH_BACKENDS = ["graphs-cpu", *["graphs-cuda"] * HAS_CUDA]
KERNEL_BACKENDS = ["triton-interpreter"] * IS_INTERPRETED + ["triton-cuda"] * HAS_CUDA
ALL_BACKENDS = pytest.mark.parametrize("backend", GRAPH_BACKENDS + KERNEL_BACKENDS, indirect=True)
GRAPHS_ONLY = pytest.mark.parametrize("backend", GRAPH_BACKENDS, indirect=True)
PLUGIN_PATH = Path(__file__).parents[3] / "tests-integration/example-plugin/adapting_reservoir.py"


class HostAccessCheck(TorchDispatchMode):
    """Raises on the operations that copy from the host or synchronize with it on a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        is_uncoalesced = any(getattr(x, "is_sparse", False) and not x.is_coalesced() for x in args)
        is_transfer = name == "lift_fresh" and args[0].ndim
        if is_uncoalesced or is_transfer or name in ("_local_scalar_dense", "nonzero"):
            raise RuntimeError(f"{operator} cannot be captured")
        return operator(*args, **kwargs or {})


def capture_on_cpu(function, _device):
    """Like a graph, a replay reads and writes only the tensors of the capture."""
    function()
    with HostAccessCheck():
        buffers = function()

    def replay():
        outputs, states = function()
        for buffer, result in zip(buffers[0] + buffers[1], outputs + states, strict=True):
            buffer.copy_(result)

    return replay, buffers


class Backend:
    """Counts captures and replays, and compares one specific executor with the reference."""

    def __init__(self, name):
        self.device = "cuda" if name.endswith("cuda") else "cpu"
        self.description = "fused (Triton)" if name.startswith("triton") else "fused (CUDA graphs)"
        self.capture = graphs.capture_graph if self.device == "cuda" else capture_on_cpu
        self.capture_count = self.replay_count = 0

    def capture_graph(self, function, device):
        replay, result = self.capture(function, device)
        self.capture_count += 1

        def count_and_replay():
            self.replay_count += 1
            replay()

        return count_and_replay, result

    def create_inputs(self, model, batch_size, step_count):
        like = model.create_zero_inputs()[0]
        return [torch.randn(batch_size, step_count, n).to(like) for n in model.input_widths]

    def assert_agrees(self, model, call):
        assert model.explain().startswith(self.description), model.explain()
        reference = copy.deepcopy(model)
        result = call(model), model.get_reservoir_states()
        with torch_only():
            expected = call(reference), reference.get_reservoir_states()
        tolerance = 2000 * torch.finfo(model.create_zero_inputs()[0].dtype).eps
        torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance, equal_nan=True)

    def assert_forecast_agrees(self, model, batch_size=2):
        inputs = self.create_inputs(model, batch_size, 5)
        warmup, drivers = [x[:, :2] for x in inputs], [x[:, 2:] for x in inputs[1:]]
        self.assert_agrees(model, lambda m: m.forecast(warmup, drivers, horizon=3))


@pytest.fixture
def backend(request, monkeypatch):
    backend = Backend(request.param)
    monkeypatch.setattr(graphs, "capture_graph", backend.capture_graph)
    monkeypatch.setattr(selection, "GPU_DEVICE_TYPES", {backend.device})
    if request.param.startswith("graphs"):
        monkeypatch.setattr(gpu_selection, "MAX_KERNEL_OPERATIONS", 0)
    return backend


def build_model(size=40, **options):
    options = {"leak_rate": 0.5, "topology": ("erdos_renyi", {"p": 4 / size})} | options
    x, u = reservoir_input(2), reservoir_input(1)
    h = ESNLayer(size, 2, 1, **options)(x, u)
    output = nn.Linear(size // 2 + 2, 2)(Concatenate()(x, h[..., ::2])) / 2
    return ESNModel([x, u], [output, h]).requires_grad_(False)


def build_cell_model(cell):
    options = {"reservoir_size": 12} if "seed" in plugins.parameters_of(cell) else {}
    x = reservoir_input(2)
    h = BaseReservoirLayer(cell, feedback_size=2, **options)(x)
    return ESNModel(x, nn.Linear(h.shape[-1], 2)(h).tanh())


def build_indexing_model():
    x = reservoir_input(3)
    h = ESNLayer(8, 3, leak_rate=np.linspace(0.1, 1, 8))(x)
    return ESNModel(x, Select([5, 0, 2])(Power(2, [0, 5])(h)))


MODELS = {
    **{name: lambda cell=cell: build_cell_model(cell) for name, cell in cells.BY_NAME.items()},
    "plugin": lambda: build_cell_model(runpy.run_path(PLUGIN_PATH)["AdaptingCell"]),
    "classic_esn": lambda: models.classic_esn(20, 3, input_size=1),
    "ott_esn": lambda: models.ott_esn(20, 3),
    "deep_esn": lambda: models.deep_esn([20, 10], 3),
    "ngrc_model": lambda: models.ngrc(2),
    "hybrid_esn": lambda: models.hybrid_esn(torch.sin, 20, 3),
    "ensemble_esn": lambda: models.ensemble_esn(20, 3, members=3, average="median"),
    "parallel_esn": lambda: models.parallel_esn(10, 6, 2, 1),
    "indexing": build_indexing_model,
    "hubs": lambda: build_model(600, topology="barabasi_albert"),
    "sparse_tensor": lambda: build_model(4200, spectral_radius=None),
}


@ALL_BACKENDS
@DTYPES
@pytest.mark.parametrize("name", MODELS)
def test_model_agrees(name, dtype, backend):
    model = MODELS[name]().to(backend.device, dtype)
    backend.assert_forecast_agrees(model, 1 if IS_INTERPRETED else 3)


@ALL_BACKENDS
def test_gaps_and_recovery_agree(backend):
    model = build_model(600).to(backend.device)
    x, u = backend.create_inputs(model, 2, 9)
    model.set_reservoir_states({"ESNLayer_1": x.new_full((2, 600), torch.nan)})
    backend.assert_agrees(
        model, lambda m: m.windowed_forecast(x, u, predict_len=2, teacher_len=2, reset=False)
    )


@ALL_BACKENDS
def test_weight_updates_take_effect(backend):
    model = build_model().to(backend.device)
    backend.assert_forecast_agrees(model)
    model.ESNLayer_1.weight_hh.mul_(-0.5)
    backend.assert_forecast_agrees(model)


@GRAPHS_ONLY
def test_in_place_layer_does_not_overwrite_the_input(backend):
    x = reservoir_input(2)
    model = ESNModel(x, ESNLayer(8, 2)(nn.ReLU(inplace=True)(x))).to(backend.device)
    (series,) = backend.create_inputs(model, 3, 20)
    original = series.clone()
    backend.assert_agrees(model, lambda m: m.warmup(series, return_outputs=True))
    assert torch.equal(series, original)


@ALL_BACKENDS
@pytest.mark.parametrize("noise", [1e-4, 0.3])
@pytest.mark.parametrize("seed", [None, 0])
def test_noisy_model_is_checked_without_advancing_the_generator(noise, seed, backend):
    model = build_model(noise=noise, seed=seed).to(backend.device)
    unchecked = copy.deepcopy(model)
    inputs = backend.create_inputs(model, 2, 1)
    generator = torch.cuda if backend.device == "cuda" else torch
    generator_state = generator.get_rng_state()
    is_replayable = seed is None or "Triton" in backend.description
    expected = backend.description if is_replayable else "torch"
    assert model.system.get_plan(inputs).explain().startswith(expected)
    assert torch.equal(generator.get_rng_state(), generator_state)
    noisy = model.system.run(inputs, Schedule.from_counts(1))[0][1]
    if seed is not None:
        with torch_only():
            torch.testing.assert_close(noisy, unchecked(*inputs)[1])
    assert 0.6 * noise < (noisy - model.warmup(*inputs, return_outputs=True)[1]).std() < 1.5 * noise


@ALL_BACKENDS
@pytest.mark.parametrize("is_lowered", [False, True])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_numpy_draw_selects_the_reference(is_lowered, as_tensor, backend):
    rng = np.random.default_rng(0)

    def activation(x):
        draw = x.new_tensor(rng.normal(size=40)) if as_tensor else rng.normal()
        return (x.tanh() if is_lowered else x.i0()) + 1e-9 * draw

    model = build_model(activation=activation).to(backend.device)
    fallback = model.system.get_plan(model.create_zero_inputs()).fallback
    assert fallback.cause is FallbackCause.IMPURE_CODE


@GRAPHS_ONLY
def test_long_runs_need_few_launches(backend):
    model = build_model().to(backend.device)
    x, u = backend.create_inputs(model, 3, 420)
    model.explain()
    for call in (
        lambda m: m.forecast((x[:, :147], u[:, :147]), u[:, 147:], horizon=274),
        lambda m: m.windowed_forecast(x[:2], u[:2], predict_len=130, teacher_len=17),
        lambda m: m.warmup(x, u),
    ):
        backend.replay_count = 0
        backend.assert_agrees(model, call)
        assert 0 < backend.replay_count < 42


@GRAPHS_ONLY
@pytest.mark.parametrize("function", [torch.tanh, torch.special.i0e], ids=["lowered", "other"])
def test_graphs_are_captured_again_only_if_the_operations_change(function, backend):
    gain = [1.0]
    model = build_model(activation=lambda x: function(gain[0] * x)).to(backend.device)
    capture_counts = []
    for batch_size in (1, 5, 1, 5):
        backend.assert_forecast_agrees(model, batch_size)
        capture_counts.append(backend.capture_count)
    assert capture_counts[0] < capture_counts[1] == capture_counts[3]
    gain[0] = 0.5
    backend.assert_forecast_agrees(model, 5)
    assert backend.capture_count > capture_counts[3]


@GRAPHS_ONLY
def test_out_of_memory_in_a_capture_falls_back(backend):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    model = build_model().to(backend.device)
    model.explain()
    capture, backend.capture = backend.capture, run_out_of_memory
    with pytest.warns(RuntimeWarning, match="out of memory at batch size 9"):
        backend.assert_forecast_agrees(model, 9)
    backend.capture, backend.replay_count = capture, 0
    backend.assert_forecast_agrees(model, 9)
    assert backend.replay_count == 0
    backend.assert_forecast_agrees(model, 4)
    assert backend.replay_count > 0


@GRAPHS_ONLY
@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.parametrize("fault", ["failed", "disagrees"])
def test_faulty_graph_falls_back_with_a_warning(fault, noise, backend):
    def capture(function, _device):
        if fault == "failed":
            raise RuntimeError("no capture")
        return lambda: None, function()  # replays nothing

    model, backend.capture = build_model(noise=noise).to(backend.device), capture
    inputs = backend.create_inputs(model, 1, 9)
    with pytest.warns(RuntimeWarning, match=fault):
        assert model.system.get_plan(inputs).explain().startswith(f"torch: the CUDA graph {fault}")
    with pytest.warns(RuntimeWarning, match=fault):
        result = model.warmup(*inputs, return_outputs=True)
    with torch_only():
        torch.testing.assert_close(result, model.warmup(*inputs, return_outputs=True))


@ALL_BACKENDS
def test_tf32_causes_no_fallback(backend):
    model = build_model(64, topology="dense").to(backend.device, torch.float32)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert model.explain().startswith(backend.description)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    backend.assert_forecast_agrees(model)  # at full precision again


def test_time_loop_reads_no_value_on_the_host(monkeypatch):
    monkeypatch.setattr(graphs, "capture_graph", capture_on_cpu)
    model = build_model().to("meta")  # meta tensors have no values: reading one raises
    apply = model.system._get_cache().apply
    executor = graphs.GraphExecutor(lambda *args: apply(scan_on_torch, *args), [(1, 40)], "")
    inputs = [x.expand(2, 40, -1) for x in model.create_zero_inputs()]
    schedule = Schedule(torch.arange(40).remainder(20).lt(3).numpy())
    assert executor(inputs, [None], schedule)[0][0].shape == (2, 40, 2)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_cuda_cell_operations_are_lowered(name, bias):
    """On CUDA, torch's cells call a fused operation, which the trace can replace on any device."""
    cell = (nn.GRUCell if name == "gru" else nn.LSTMCell)(3, 5, bias).requires_grad_(False)

    class CudaCell(nn.Module):
        def forward(self, x):
            if not torch._C._len_torch_dispatch_stack():
                return run_cell(x)
            drive, hidden, memory = x.flatten(0, 1).split([3, 5, 5], 1)
            gates = drive @ cell.weight_ih.T, hidden @ cell.weight_hh.T
            operator = getattr(torch.ops.aten, f"_thnn_fused_{name}_cell")
            results = operator(
                *gates, hidden if name == "gru" else memory, cell.bias_ih, cell.bias_hh
            )
            return torch.cat(results[:-1], 1).unflatten(0, x.shape[:2])

    def run_cell(x):
        drive, hidden, memory = x.flatten(0, 1).split([3, 5, 5], 1)
        results = [cell(drive, hidden)] if name == "gru" else cell(drive, (hidden, memory))
        return torch.cat(results, 1).unflatten(0, x.shape[:2])

    model, series = ESNModel(x := reservoir_input(13), CudaCell()(x)), torch.randn(2, 4, 13)
    assert model.explain().startswith("fused")
    torch.testing.assert_close(model(series), run_cell(series))


@pytest.mark.skipif(not HAS_CUDA, reason="needs a CUDA device")
def test_cuda_fit_equals_a_cpu_fit():
    series = torch.randn(2, 1500, 3)
    on_cpu = models.classic_esn(300, 3, alpha=1e-3, leak_rate=np.linspace(0.1, 1, 300))
    on_gpu = copy.deepcopy(on_cpu).cuda()
    assert on_gpu.ESNLayer_1.leak_rate.is_cuda
    for model, x in ((on_cpu, series), (on_gpu, series.cuda())):
        ESNTrainer(model).fit(x[:, :50], x[:, 50:-1], x[:, 51:])
    torch.testing.assert_close(on_gpu(series.cuda()).cpu(), on_cpu(series))


def lower_model(model):
    cache = model.system._get_cache()
    return record_step(cache.apply, model.create_zero_inputs(), cache.state_count)


def compile_for_sm_90(step):
    triton = pytest.importorskip("triton")
    from resdag.engine.backends.triton.executor import COMPILE_OPTIONS, KernelExecutor

    executor, schedule = KernelExecutor(step), Schedule.from_counts(1)
    inputs = [torch.zeros(1, 1, span.size, dtype=step.dtype_and_device[0]) for span in step.inputs]
    tensors = step.prepare_tensors(inputs, [None] * len(step.states), schedule)
    arguments = executor.create_arguments(*tensors, schedule)
    names = {torch.float32: "*fp32", torch.float64: "*fp64", torch.int32: "*i32"}
    types = [names[x.dtype] if isinstance(x, torch.Tensor) else "i32" for x in arguments]
    signature = dict(zip(executor.kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(executor.kernel, signature)
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    return triton.compile(source, target, COMPILE_OPTIONS).asm


@DTYPES
def test_every_instruction_compiles_for_sm_90_with_exact_functions(dtype):
    step = lower_model(build_model(500, topology="barabasi_albert").to(dtype))
    step.instructions += [
        Map(step.inputs[0], name, (step.outputs[0],) * 3) for name in sorted(FUNCTIONS)
    ]
    assembly = compile_for_sm_90(step)
    assert "sm_90" in assembly["ptx"]
    assert assembly["cubin"]
    assert not re.search(r"arith\.(remf|divf)|math\.(exp|sqrt|log|sin|cos)", assembly["ttir"])
    suffix = "f" if dtype == torch.float32 else ""
    for name in ("fmod", "exp", "tanh", "pow"):
        assert f'"__nv_{name}{suffix}"' in assembly["ttir"]
    for instruction in ("div", "sqrt"):
        assert f"{instruction}.rn.f{torch.finfo(dtype).bits}" in assembly["ptx"]


def test_kernel_source_does_not_grow_with_the_patch_count():
    from resdag.engine.backends.triton.source import KernelSource

    few, many = (KernelSource(lower_model(models.parallel_esn(64, 4 * n, 4, 2))) for n in (4, 64))
    assert many.text.count("\n") <= few.text.count("\n") + 6


def test_rows_are_not_padded_to_the_longest():
    from resdag.engine.backends.triton.source import KernelSource

    layer = ESNLayer(10_000, 1, spectral_radius=None, topology="barabasi_albert")
    source = KernelSource(step := lower_model(ESNModel(x := reservoir_input(1), layer(x))))
    nonzero_count = len(layer.weight_hh.values())
    assert layer.weight_hh.indices()[0].bincount().max() > 100
    assert nonzero_count < source.weights.size < 2.5 * nonzero_count
    assert source.operation_count == step.size + source.weights.size - 1


@pytest.mark.parametrize(
    ("file_name", "keywords"),
    [
        ("test_engine.py", "fused_operations_match and double and not cuda"),
        ("test_gpu.py", "triton-interpreter and (hubs or not single)"),
    ],
    ids=["operations", "models"],
)
def test_kernel_agrees_in_a_subprocess_without_a_gpu(file_name, keywords, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-k",
        keywords,
        Path(__file__).with_name(file_name),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


def test_cpu_backend_imports_neither_triton_nor_the_compiler():
    script = (
        "import sys, resdag, torch; heavy = {'numba', 'scipy', 'pandas', 'sklearn', 'networkx'};"
        "assert not heavy & sys.modules.keys(); resdag.ESNLayer(9, 1)(torch.ones(1, 5, 1));"
        "assert not {'triton', 'torch._dynamo'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
