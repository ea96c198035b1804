"""Distributed fits with gloo on loopback. Each rank runs this file and saves its results."""

import datetime
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import distributed as dist

from resdag import ESNLayer, ESNModel, ESNTrainer, RidgeReadoutLayer, reservoir_input

WORLD_SIZE = 2
DATA = torch.randn(5, 200, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def build_model(seed=0, leak_rate=1.0, alpha=1e-4):
    """Two stages, the first fitted from a Gram matrix and the second from a triangular factor."""
    torch.manual_seed(0)
    x = reservoir_input(2)
    states = ESNLayer(20, 2, seed=seed, leak_rate=leak_rate)(x)
    hidden = RidgeReadoutLayer(20, 2, name="hidden", alpha=alpha)(states)
    output = RidgeReadoutLayer(10, 2, name="output", alpha=0)(ESNLayer(10, 2, seed=1)(hidden))
    return ESNModel(x, output).double()


def create_fit_arguments(runs):
    return runs[:, :20], runs[:, 20:-1], {"hidden": runs[:, 19:-2], "output": runs[:, 21:].clone()}


class Stream:
    """Yields `block_count` blocks, or blocks without end, and then calls `finish`."""

    def __init__(self, block_count, finish=lambda: None):
        self.block_count, self.finish = block_count, finish

    def __iter__(self):
        block = create_fit_arguments(DATA)[1:]
        yield from itertools.islice(itertools.repeat(block), self.block_count)
        self.finish()


def send_interrupt():
    signal.raise_signal(signal.SIGINT)


# The arguments of `Stream` on the interrupted rank, and on the others.
INTERRUPT_CASES = {
    "peer_waits": [(9, send_interrupt), (1,)],
    "peer_computes": [(1, send_interrupt), (None,)],
    "interrupted_while_waiting": [
        (1, lambda: threading.Timer(0.05, send_interrupt).start()),
        (None,),
    ],
}


def run_rank(rank, output_directory):
    timeout = datetime.timedelta(seconds=60)
    store = dist.FileStore(str(output_directory / "store"), WORLD_SIZE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD_SIZE, timeout=timeout)
    runs, results = DATA[rank::WORLD_SIZE], {}

    def record_fit(name, model, fit=lambda trainer: trainer.fit(*create_fit_arguments(runs))):
        try:
            fit(ESNTrainer(model, distributed=True))
            error = None
        except (Exception, KeyboardInterrupt) as exception:
            error = f"{type(exception).__name__}: {exception}"
        results[name] = error, model.state_dict(), model.get_reservoir_states()

    for failing_rank in range(WORLD_SIZE):
        warmup, train, targets = create_fit_arguments(runs)
        if rank == failing_rank:
            targets["output"][0, -1] = torch.nan
        name = f"nan_target_on_rank_{failing_rank}"
        record_fit(name, build_model(), lambda t: t.fit(warmup, train, targets))  # noqa: B023
    record_fit(
        "wrong_width", build_model(), lambda t: t.fit(*create_fit_arguments(runs[..., : 2 - rank]))
    )
    record_fit("seed", build_model(seed=rank))
    record_fit("leak_rate", build_model(leak_rate=1 - rank / 100))
    record_fit("alpha", build_model(alpha=1 + rank))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for interrupted_rank, case in itertools.product(range(WORLD_SIZE), INTERRUPT_CASES):
        stream = Stream(*INTERRUPT_CASES[case][rank != interrupted_rank])
        dist.barrier()  # this also requires that no collective of an earlier fit is pending
        name, start_time = f"{case}_{interrupted_rank}", time.monotonic()
        record_fit(name, build_model(), lambda t: t.fit_stream(stream, washout=20))  # noqa: B023
        results[f"{name}_seconds"] = time.monotonic() - start_time
    record_fit("fit", build_model())
    blocks = [
        (r[:, :-1], {"hidden": r.roll(1, 1)[:, :-1], "output": r[:, 1:]}) for r in runs.split(1)
    ]
    record_fit(
        "fit_stream", build_model(), lambda t: t.fit_stream(blocks, washout=20, independent=True)
    )
    if rank != WORLD_SIZE - 1:
        record_fit("peer_exit", build_model())
    torch.save(results, output_directory / f"{rank}.pt")
    os._exit(0)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, __file__, str(rank), str(output_directory)], env=env)
        for rank in range(WORLD_SIZE)
    ]
    try:
        assert [process.wait(180) for process in processes] == [0] * WORLD_SIZE
    finally:
        for process in processes:
            process.kill()
    return [torch.load(output_directory / f"{rank}.pt") for rank in range(WORLD_SIZE)]


@pytest.mark.parametrize("case", ["fit", "fit_stream"])
def test_every_rank_matches_single_process_fit(results, case):
    ESNTrainer(model := build_model()).fit(*create_fit_arguments(DATA))
    for error, weights, _ in (rank_results[case] for rank_results in results):
        assert error is None
        torch.testing.assert_close(weights, model.state_dict(), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("nan_target_on_rank_0", "must be finite"),
        ("nan_target_on_rank_1", "must be finite"),
        ("wrong_width", "2 features, got 1"),
        ("seed", "same model"),
        ("leak_rate", "same model"),
        ("alpha", "same model"),
    ],
)
def test_failure_on_one_rank_raises_on_all_and_preserves_models(results, case, message):
    for error, weights, states in (rank_results[case] for rank_results in results):
        assert message in error
        assert not states
        readouts = {k: v for k, v in build_model().state_dict().items() if "Readout" in k}
        assert len(readouts) == 6
        assert all(torch.equal(weights[key], value) for key, value in readouts.items())


@pytest.mark.parametrize("case", INTERRUPT_CASES)
@pytest.mark.parametrize("interrupted_rank", range(WORLD_SIZE))
def test_interrupt_on_one_rank_ends_the_fit_on_all(results, case, interrupted_rank):
    for rank, rank_results in enumerate(results):
        error, weights, states = rank_results[name := f"{case}_{interrupted_rank}"]
        assert error.startswith("KeyboardInterrupt" if rank == interrupted_rank else "RuntimeError")
        assert "KeyboardInterrupt" in error
        assert rank_results[f"{name}_seconds"] < 5  # the group's timeout is 60 s
        assert not states
        assert not any(value for key, value in weights.items() if key.endswith("fitted"))


def test_exited_rank_does_not_block_other_ranks(results):
    error, weights, states = results[0]["peer_exit"]
    assert error.startswith("RuntimeError")
    assert not states
    assert not any(value for key, value in weights.items() if key.endswith("fitted"))


def test_distributed_fit_requires_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ESNTrainer(build_model(), distributed=dist.group.WORLD).fit(*create_fit_arguments(DATA))


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
