"""Batches of like instructions: their number, and their distribution over threads."""

import re

import pytest
import torch

import resdag as rd
from resdag.engine import build_tangent, torch_only
from resdag.engine.backends.cpu import executor
from resdag.engine.backends.cpu.partition import partition_step
from resdag.engine.lowering.ir import Product

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*not fitted")]


@torch.no_grad()
def get_step(system):
    return system.get_plan([torch.ones(1, 1, n) for n in system.input_sizes])._executor.step


def test_batch_count_does_not_grow_with_an_ensemble():
    few, many = (rd.models.ensemble_esn(8, 3, members=n, seed=0) for n in (2, 32))
    assert len({re.search(r"\d+ instructions", x.explain())[0] for x in (few, many)}) == 1
    phases, _ = partition_step(get_step(many.system), 2)
    products = [x for phase in phases for x in phase if isinstance(x.instruction, Product)]
    assert sum(x.thread_index for x in products) == len(products) / 2
    assert len(phases) <= 3


def test_tangents_share_the_step_of_their_point():
    system = build_tangent(rd.ESNLayer(20, 3, seed=0).get_cell_system(), 10)
    assert sum(isinstance(x, Product) for x in get_step(system).instructions) == 2 + 10


@pytest.mark.parametrize(
    "build",
    [
        lambda: rd.models.ensemble_esn(21, 3, members=8, seed=0),
        lambda: rd.models.ensemble_esn(21, 3, members=4, average="median", cell="gated", seed=0),
        lambda: rd.models.parallel_esn(21, 24, 3, 2, seed=0),
    ],
)
def test_batches_on_two_threads_match_torch(build, monkeypatch):
    monkeypatch.setattr(executor, "_MIN_STEP_COST_PER_THREAD", 1)
    monkeypatch.setattr(executor, "_MIN_RUN_COST_PER_THREAD", 1)
    monkeypatch.setattr(executor, "_CALIBRATION_COST", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = build()
    series = torch.randn(1, 70, model.input_widths[0])
    with torch_only():
        expected = model.forecast(series, horizon=5, return_warmup=True)
    result = model.forecast(series, horizon=5, return_warmup=True)
    torch.testing.assert_close(result, expected, atol=1e-12, rtol=1e-12)
