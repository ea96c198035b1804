import copy
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

from resdag import (
    Concatenate,
    ESNLayer,
    ESNModel,
    ESNTrainer,
    RidgeReadoutLayer,
    _threads,
    reservoir_input,
)
from resdag._kernels import time_loop
from resdag.engine import torch_only
from resdag.training import trainer as trainer_module

F64 = torch.float64
ALPHA = 1e-3


def generate_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)


def create_reservoir(size, *widths, seed=0):
    return ESNLayer(size, *widths, leak_rate=0.7, seed=seed, dtype=F64)


def create_readout(features, width, name, **options):
    return RidgeReadoutLayer(features, width, name=name, alpha=ALPHA, dtype=F64, **options)


def build_single_stage_model():
    x = reservoir_input(2, F64)
    return ESNModel(x, create_readout(20, 2, "output")(create_reservoir(20, 2)(x)))


def build_two_stage_model():
    """The second reservoir reads the first readout's output and a driver."""
    x, u = reservoir_input(2, F64), reservoir_input(1, F64)
    hidden = create_readout(20, 3, "hidden")(create_reservoir(20, 2)(x))
    states = create_reservoir(15, 3, 1, seed=1)(hidden, u)
    return ESNModel([x, u], create_readout(17, 2, "a_output")(Concatenate()(x, states)))


X, Y = generate_normal(2, 130, 2), generate_normal(2, 130, 2, seed=1)
U, H = generate_normal(2, 130, 1, seed=2), generate_normal(2, 130, 3, seed=3)


def fit_single_stage(model, x=X, y=Y, **options):
    ESNTrainer(model, **options).fit(x[:, :30], x[:, 30:], y[:, 30:])
    return model


def fit_two_stages(model, y=Y, **options):
    targets = {"a_output": y[:, 30:], "hidden": H[:, 30:]}
    ESNTrainer(model, **options).fit((X[:, :30], U[:, :30]), (X[:, 30:], U[:, 30:]), targets)
    return model


def compute_reference_states(layer, x, u=None):
    cell = {name: weight.clone().numpy() for name, weight in layer.cell.named_parameters()}
    h, states = np.zeros((len(x), layer.output_size)), []
    for t in range(x.shape[1]):
        drive = x[:, t] @ cell["weight_feedback"].T + h @ cell["weight_hh"].T + cell["bias"]
        drive += 0 if u is None else u[:, t] @ cell["weight_input"].T
        states.append(h := 0.3 * h + 0.7 * np.tanh(drive))
    return np.stack(states, 1)


def solve_reference_ridge(features, targets):
    x, y = (np.reshape(a, (-1, a.shape[-1])) for a in (np.asarray(features), np.asarray(targets)))
    centered = x - x.mean(0)
    weight = np.linalg.solve(centered.T @ centered + ALPHA * np.eye(x.shape[1]), centered.T @ y)
    return weight, y.mean(0) - x.mean(0) @ weight


def assert_solution(layer, weight, bias):
    np.testing.assert_allclose(layer.weight.clone().T, weight, atol=1e-7)
    np.testing.assert_allclose(layer.bias.clone(), bias, atol=1e-7)


def assert_models_close(model, other, tolerance=1e-8):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=tolerance, rtol=0)
    states = model.get_reservoir_states(), other.get_reservoir_states()
    torch.testing.assert_close(*states, atol=tolerance, rtol=0)


def test_readouts_are_fitted_in_dependency_order():
    model = fit_two_stages(build_two_stage_model())
    first, second = model.reservoirs().values()
    states = compute_reference_states(first, X.numpy())
    weight, bias = solve_reference_ridge(states[:, 30:], H[:, 30:])
    assert_solution(model.readouts()["hidden"], weight, bias)
    second_states = compute_reference_states(second, states @ weight + bias, U.numpy())
    features = np.concatenate([X.numpy(), second_states], -1)
    assert_solution(
        model.readouts()["a_output"], *solve_reference_ridge(features[:, 30:], Y[:, 30:])
    )
    np.testing.assert_allclose(second.state, second_states[:, -1], atol=1e-8)


def test_second_fit_replaces_the_first():
    model = fit_single_stage(build_single_stage_model(), Y, X)
    model.set_random_reservoir_states(5)
    assert_models_close(fit_single_stage(model), fit_single_stage(build_single_stage_model()), 0)


def test_torch_and_fused_fits_match():
    with torch_only():
        reference = fit_two_stages(build_two_stage_model())
    assert_models_close(fit_two_stages(build_two_stage_model()), reference)


@pytest.mark.parametrize("row_count", [1, 7, 64])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_result_is_independent_of_chunk_size(monkeypatch, row_count, noise):
    expected = fit_two_stages(build_two_stage_model(), noise=noise, seed=1)
    monkeypatch.setattr(trainer_module, "get_block_row_count", lambda _width: row_count)
    assert_models_close(fit_two_stages(build_two_stage_model(), noise=noise, seed=1), expected)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_long_series_fit_matches_reference_within_thread_limit(monkeypatch, thread_count):
    """With two threads, the next chunk's states are computed during the statistics update."""
    x, y, thread_ids, original_run = (
        generate_normal(1, 4000, 2),
        generate_normal(1, 4000, 2, seed=1),
        set(),
        time_loop.run,
    )
    symbol, layer = reservoir_input(2, F64), create_reservoir(300, 2)
    model = ESNModel(symbol, (output := create_readout(300, 2, "output"))(layer(symbol)))
    monkeypatch.setattr(
        time_loop, "run", lambda *a: thread_ids.add(threading.get_ident()) or original_run(*a)
    )
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        fit_single_stage(model, x, y)
        x_with_nan = x.index_fill(1, torch.tensor(3500), torch.nan)
        with pytest.raises(ValueError, match="step 3470"):
            fit_single_stage(model, x_with_nan, y)
    finally:
        torch.set_num_threads(original_thread_count)
    states = compute_reference_states(layer, x.numpy())
    assert_solution(output, *solve_reference_ridge(states[:, 30:], y[:, 30:]))
    np.testing.assert_allclose(layer.state, states[:, -1], atol=1e-12)
    assert len(thread_ids) <= thread_count


def test_prefetch_runs_concurrently_and_close_waits_for_the_worker(monkeypatch):
    started, finished = threading.Event(), threading.Event()

    def generate_items():
        yield 1
        started.set()
        time.sleep(0.05)
        finished.set()
        yield 2

    monkeypatch.setattr(_threads, "get_thread_count", lambda: 2)
    prefetched = _threads.prefetch_items(generate_items())
    assert next(prefetched) == 1
    assert started.wait(60)
    prefetched.close()
    assert finished.is_set()


@pytest.mark.parametrize("was_fitted", [False, True])
def test_failure_in_later_stage_restores_the_model(was_fitted):
    model = build_two_stage_model()
    if was_fitted:
        ESNTrainer(model).fit(None, (Y, U), {"a_output": X, "hidden": -H})
    model.set_random_reservoir_states(3)
    snapshot, invalid_targets = copy.deepcopy(model), Y.clone()
    statistics = model.readouts()["hidden"].statistics
    invalid_targets[1, 100, 0] = torch.nan
    with pytest.raises(ValueError, match="'a_output'.* batch 1, step 70, feature 0"):
        fit_two_stages(model, invalid_targets)
    assert_models_close(model, snapshot, 0)
    assert [r.is_fitted for r in model.readouts().values()] == [was_fitted] * 2
    assert model.readouts()["hidden"].statistics is statistics


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, X, {"out": Y}), ValueError, r"missing \['output'\], unknown \['out'\]"),
        ((X, X, {}), ValueError, "missing"),
        ((X, X, Y[:, 1:]), ValueError, r"\(2, 130\), got \(2, 129\)"),
        ((X, X, H), ValueError, "2 features, got 3"),
        ((X, H, Y), ValueError, "train_inputs.*2 features, got 3"),
        ((H, X, Y), ValueError, "warmup_inputs.*2 features, got 3"),
        ((X[:1], X, Y), ValueError, "batch size of train_inputs, 2, got 1"),
        ((X, (X, U), Y), ValueError, "expected 1 input"),
        ((X, X[0], Y), ValueError, "3-D"),
        ((X, X[:, :0], Y[:, :0]), ValueError, "at least"),
        ((None, X.float(), Y), ValueError, "float64.*float32"),
        ((X.float(), X, Y), ValueError, "float64.*float32"),
        ((X, X / 0, Y), ValueError, "train_inputs.*finite"),
        ((X / 0, X, Y), ValueError, "warmup_inputs.*finite"),
        ((X, X.numpy() * 1j, Y), ValueError, "real numbers"),
        ((X, np.ma.masked_less(X.numpy(), 0), Y), ValueError, "masked"),
        ((X, X, Y.tolist()), TypeError, "got list"),
    ],
)
def test_invalid_data_raises_and_preserves_the_model(arguments, error, message):
    model = fit_single_stage(build_single_stage_model())
    with pytest.raises(error, match=message):
        ESNTrainer(model).fit(*arguments)
    assert_models_close(model, fit_single_stage(build_single_stage_model()), 0)


def test_invalid_model_raises():
    x, shared = reservoir_input(2, F64), create_readout(2, 2, "output")
    with pytest.raises(TypeError, match="ESNModel, got Linear"):
        ESNTrainer(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="no readout"):
        fit_single_stage(ESNModel(x, create_reservoir(5, 2)(x)))
    with pytest.raises(ValueError, match="used twice"):
        fit_single_stage(ESNModel(x, shared(shared(x))))
    with pytest.raises(ValueError, match="dict with the keys"):
        ESNTrainer(build_two_stage_model()).fit(None, (X, U), Y)


def test_trainable_readout_may_be_omitted_from_targets():
    x = reservoir_input(2, F64)
    states, trainable_readout = (
        create_reservoir(20, 2)(x),
        create_readout(20, 3, "trainable", trainable=True),
    )
    model = ESNModel(x, [create_readout(20, 2, "output")(states), trainable_readout(states)])
    initial_weight = trainable_readout.weight.clone()
    ESNTrainer(model).fit(X[:, :30], X[:, 30:], {"output": Y[:, 30:]})
    assert torch.equal(trainable_readout.weight, initial_weight)
    expected = fit_single_stage(build_single_stage_model()).readouts()["output"].weight
    torch.testing.assert_close(model.readouts()["output"].weight, expected)


def test_reservoir_after_last_readout_has_final_state():
    x, last_reservoir = reservoir_input(2, F64), create_reservoir(6, 2, seed=3)
    model = fit_single_stage(
        ESNModel(x, last_reservoir(create_readout(20, 2, "output")(create_reservoir(20, 2)(x))))
    )
    state = last_reservoir.get_state()
    model.warmup(X)
    torch.testing.assert_close(state, last_reservoir.state)


def test_zero_sample_weight_excludes_rows():
    weights, model = torch.ones(2, 130), build_single_stage_model()
    weights[:, :30] = 0
    ESNTrainer(model).fit(None, X, Y, sample_weight=weights)
    assert_models_close(model, fit_single_stage(build_single_stage_model()))
    with pytest.raises(ValueError, match=r"sample_weight.*\(2, 130\), got \(130,\)"):
        ESNTrainer(model).fit(None, X, Y, sample_weight=weights[0])


class CausalConvolution(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x.mT, (2, 0))).mT


def build_convolution_model():
    torch.manual_seed(0)
    x, convolution = reservoir_input(2, F64), CausalConvolution(20, 8, 3, dtype=F64)
    return ESNModel(
        x, create_readout(8, 2, "output")(convolution(create_reservoir(20, 2)(x)))
    ), convolution


def test_causal_convolution_receives_unchunked_training_series(monkeypatch):
    monkeypatch.setattr(trainer_module, "get_block_row_count", lambda _width: 16)
    model, convolution = build_convolution_model()
    states = compute_reference_states(*fit_single_stage(model).reservoirs().values(), X.numpy())
    features = convolution(torch.tensor(states[:, 30:])).detach()
    assert_solution(model.readouts()["output"], *solve_reference_ridge(features, Y[:, 30:]))


def test_noise_has_specified_std_and_is_not_added_to_targets():
    """Regressing x on x + noise shrinks the slope to 1 / (1 + noise^2)."""
    symbol, x = reservoir_input(2, F64), generate_normal(1, 100_000, 2)
    model, original = ESNModel(symbol, create_readout(2, 2, "output")(symbol)), x.clone()
    ESNTrainer(model, noise=[0.5, 0], seed=0).fit(None, x, x)
    np.testing.assert_allclose(model.readouts()["output"].weight, np.diag([0.8, 1]), atol=0.01)
    assert torch.equal(x, original)


def test_noise_uses_trainer_seed_or_global_seed():
    def fit_weight(global_seed, **options):
        model = build_single_stage_model()
        torch.manual_seed(global_seed)
        return fit_single_stage(model, noise=0.1, **options).readouts()["output"].weight

    assert torch.equal(fit_weight(0), fit_weight(0))
    assert not torch.equal(fit_weight(0), fit_weight(1))
    assert torch.equal(fit_weight(0, seed=5), fit_weight(1, seed=5))


@pytest.mark.parametrize("noise", [-1, float("nan"), [1, 2, 3]])
def test_invalid_noise_raises(noise):
    with pytest.raises(ValueError, match="noise must be 1 or 2"):
        ESNTrainer(build_single_stage_model(), noise=noise)


def split_steps(x, *boundaries):
    return x.tensor_split(list(boundaries), 1)


@pytest.mark.parametrize("boundaries", [(), (30,), (1, 2, 17, 99), range(1, 130)])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_fit_stream_matches_fit(boundaries, noise):
    model, blocks = (
        build_single_stage_model(),
        zip(split_steps(X, *boundaries), split_steps(Y, *boundaries), strict=True),
    )
    ESNTrainer(model, noise=noise, seed=0).fit_stream(blocks, washout=30)
    assert_models_close(model, fit_single_stage(build_single_stage_model(), noise=noise, seed=0))


def test_stream_may_reuse_its_buffer():
    def generate_blocks():
        buffer = np.empty((2, 10, 4))
        for chunk in torch.cat([X, Y], -1).split(10, 1):
            buffer[:] = chunk.numpy()
            yield buffer[..., :2], buffer[..., 2:]

    ESNTrainer(model := build_single_stage_model()).fit_stream(generate_blocks(), washout=30)
    assert_models_close(model, fit_single_stage(build_single_stage_model()))


def test_multiple_stages_require_reiterable_stream():
    chunks = zip(*(split_steps(x, 20, 70) for x in (X, U, Y, H)), strict=True)
    blocks = [((x, u), {"a_output": y, "hidden": h}) for x, u, y, h in chunks]
    trainer, shared_iterator = ESNTrainer(model := build_two_stage_model()), iter(blocks)

    class SinglePassIterable:
        def __iter__(self):
            return shared_iterator

    with pytest.raises(ValueError, match="2 passes.*only once"):
        trainer.fit_stream(iter(blocks), washout=30)
    with pytest.raises(ValueError, match="0 rows.*200 of the first pass"):
        trainer.fit_stream(SinglePassIterable(), washout=30)
    assert not any(r.is_fitted for r in model.readouts().values())
    trainer.fit_stream(blocks, washout=30)
    assert_models_close(model, fit_two_stages(build_two_stage_model()))


def test_independent_runs_may_differ_in_length_and_batch_size():
    model, runs = build_single_stage_model(), [(X[:1, :80], Y[:1, :80]), (Y, X)]
    ESNTrainer(model).fit_stream(runs, washout=30, independent=True)
    (layer,) = model.reservoirs().values()
    features = [compute_reference_states(layer, x.numpy())[:, 30:].reshape(-1, 20) for x, _ in runs]
    targets = [y[:, 30:].reshape(-1, 2) for _, y in runs]
    assert_solution(
        model.readouts()["output"], *solve_reference_ridge(np.vstack(features), np.vstack(targets))
    )


@pytest.mark.parametrize(
    ("blocks", "independent", "error", "message"),
    [
        ([], False, ValueError, "at least one block"),
        ([X], False, TypeError, r"block 0 must be \(inputs, targets\)"),
        ([(X[:, :30], Y[:, :30])], False, ValueError, "0 rows after its washout"),
        ([(X, Y), (X[:1], Y[:1])], False, ValueError, "block 1.*independent=True"),
        ([(X, Y), (X / 0, Y)], False, ValueError, "block 1.*finite"),
        ([(X, Y), (X[:, :30], Y[:, :30])], True, ValueError, "block 1.*longer than washout"),
    ],
)
def test_invalid_stream_raises_and_preserves_the_model(blocks, independent, error, message):
    model = fit_single_stage(build_single_stage_model())
    with pytest.raises(error, match=message):
        ESNTrainer(model).fit_stream(blocks, washout=30, independent=independent)
    assert_models_close(model, fit_single_stage(build_single_stage_model()), 0)


def test_fit_stream_rejects_time_dependent_layer():
    blocks = zip(split_steps(X, 50), split_steps(Y, 50), strict=True)
    with pytest.raises(ValueError, match="CausalConvolution.*other time steps"):
        ESNTrainer(build_convolution_model()[0]).fit_stream(blocks, washout=30)


@pytest.mark.filterwarnings("error")
def test_read_only_memory_map_is_converted_in_chunks(tmp_path, monkeypatch):
    np.save(tmp_path / "series.npy", X.float().numpy())
    memory_map, expected = (
        np.load(tmp_path / "series.npy", mmap_mode="r"),
        build_single_stage_model(),
    )
    fit_single_stage(expected, X.float().double())
    lengths, original_from_numpy = [], torch.from_numpy
    monkeypatch.setattr(trainer_module, "get_block_row_count", lambda _width: 20)
    model = fit_single_stage(
        build_single_stage_model()
    )  # tracing also calls from_numpy, so trace first
    monkeypatch.setattr(
        torch, "from_numpy", lambda a: lengths.append(a.shape[1]) or original_from_numpy(a)
    )
    assert_models_close(fit_single_stage(model, memory_map), expected)
    assert max(lengths) == 10
