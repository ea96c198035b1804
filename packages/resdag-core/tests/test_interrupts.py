"""An interrupt ends each time loop, and dividing a loop into slices changes no bit."""

import _thread
import signal
import threading
import time
from itertools import count

import numpy as np
import pytest
import torch

from resdag import ESNLayer, ESNTrainer, _threads, datasets, models
from resdag._kernels import time_loop
from resdag.datasets import _series
from resdag.engine.backends.cpu import executor
from resdag.weights import spectrum

pytestmark = pytest.mark.filterwarnings("ignore:.*not fitted")


@pytest.fixture
def thread_count(request, monkeypatch):
    original_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    for module in (_threads, executor):
        monkeypatch.setattr(module, "CORE_COUNT", request.param)
    yield request.param
    torch.set_num_threads(original_count)


def assert_interrupt_ends(call):
    """`call` must take much longer than the 2 s that it may take here."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer, start_time = threading.Timer(0.1, _thread.interrupt_main), time.monotonic()
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start_time < 2


@pytest.mark.parametrize(
    ("thread_count", "size", "batch_size"),
    [(1, 500, 1), (2, 500, 2), (2, 100, 40), (2, 3000, 1)],
    indirect=["thread_count"],
)
def test_interrupt_ends_a_forecast_and_its_workers(monkeypatch, thread_count, size, batch_size):
    model = models.classic_esn(size, 1, spectral_radius=None, seed=0)
    series, run, active_calls = torch.rand(batch_size, 5, 1), time_loop.run, []
    expected, states = model.forecast(series, horizon=5), model.get_reservoir_states()

    def record_call(*arguments):
        active_calls.append(thread := threading.current_thread())
        try:
            return run(*arguments)
        finally:
            active_calls.remove(thread)

    monkeypatch.setattr(time_loop, "run", record_call)
    assert_interrupt_ends(lambda: model.forecast(series, horizon=4 * 10**7 // batch_size))
    assert set(active_calls) <= {threading.main_thread()}
    torch.testing.assert_close(model.get_reservoir_states(), states, rtol=0, atol=0)
    assert torch.equal(model.forecast(series, horizon=5), expected)


@pytest.mark.parametrize("thread_count", [2], indirect=True)
def test_interrupt_ends_a_fit(thread_count):
    model, series = models.classic_esn(300, 1, seed=0), torch.rand(1, 3000, 1)
    (trainer := ESNTrainer(model)).fit(None, series, series)
    weight, states = model.readouts()["output"].weight.clone(), model.get_reservoir_states()
    long_series = series[:, :1].expand(1, 10**7, 1)
    assert_interrupt_ends(lambda: trainer.fit(None, long_series, long_series))
    assert torch.equal(model.readouts()["output"].weight, weight)
    torch.testing.assert_close(model.get_reservoir_states(), states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [("lorenz", {"dt": 1e5}), ("mackey_glass", {"dt": 1e6}), ("narma", {"order": 10**7})],
)
def test_interrupt_ends_a_generator(name, options):
    getattr(datasets, name)(1)
    assert_interrupt_ends(lambda: getattr(datasets, name)(1000, **options))


def iterate_short_slices(start, stop, _initial_length):
    lengths = count(1, 3)
    while start < stop:
        yield start, (start := min(stop, start + next(lengths)))


@pytest.mark.parametrize("batch_size", [1, 9, 150])
def test_sliced_run_is_bit_identical(monkeypatch, batch_size):
    model, series = models.classic_esn(30, 2, seed=0), torch.rand(batch_size, 4, 2)
    expected = model.forecast(series, horizon=3), model.get_reservoir_states()
    monkeypatch.setattr(executor, "_INITIAL_SLICE_COST", 0)
    monkeypatch.setattr(executor, "iterate_slices", iterate_short_slices)
    actual = model.forecast(series, horizon=3), model.get_reservoir_states()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["lorenz", "lorenz96", "mackey_glass", "henon", "narma"])
def test_sliced_generator_is_bit_identical(monkeypatch, name):
    results = []
    for iterate_slices in (lambda start, stop, _: [(start, stop)], iterate_short_slices):
        monkeypatch.setattr(_series, "iterate_slices", iterate_slices)
        results.append(getattr(datasets, name)(200, seed=0, dtype=torch.float64))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_sliced_spectral_radius_is_bit_identical(monkeypatch):
    matrix = ESNLayer(100, 1, seed=0).weight_hh.double().numpy()
    expected = spectrum.compute_spectral_radius(matrix)
    monkeypatch.setattr(spectrum, "_radius_cache", {})
    monkeypatch.setattr(spectrum, "iterate_slices", iterate_short_slices)
    assert spectrum.compute_spectral_radius(matrix) == expected
    assert expected == pytest.approx(np.abs(np.linalg.eigvals(matrix)).max(), rel=1e-3)
