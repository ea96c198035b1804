"""A trace stands for user code only on evidence, and only while what the code read is unchanged."""

import array
import contextvars
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import math
import os
import random
import sys
import threading
import time
import types
from collections import deque
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune

from resdag import (
    ESNLayer,
    ESNModel,
    ESNTrainer,
    models,
    plugins,
    reservoir_input,
)
from resdag.engine import FallbackCause, torch_only
from resdag.engine.lowering import recorder
from resdag.layers import BaseReservoirLayer, ESNCell, ReadoutLayer, ReservoirCell
from resdag.layers.cells import network

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore:.*not fitted")]
SERIES = torch.linspace(-1, 1, 48, dtype=torch.float64).view(2, 8, 3)
GAIN, CALL_COUNT = 0.5, 0


class FunctionCell(ReservoirCell):
    def __init__(self, update):
        super().__init__(3, 3)
        self.update = update

    def forward(self, drive, state):
        state = self.update(drive, state)
        return state, state


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def build_model(layer):
    return ESNModel(x := reservoir_input(3), layer(x))


def build_cell_model(update):
    return build_model(BaseReservoirLayer(FunctionCell(update)))


def run_model(model, series=SERIES):
    return model.warmup(series, return_outputs=True)


def run_plain_loop(update, series=SERIES):
    states = itertools.accumulate(
        series.unbind(1), lambda h, u: update(u, h), initial=series[:, 0] * 0
    )
    return torch.stack(list(states)[1:], 1)


def assert_matches_reference(model, series=SERIES):
    result = run_model(model, series)
    with torch_only():
        torch.testing.assert_close(result, run_model(model, series))
    return result


@pytest.fixture
def traces(monkeypatch):
    calls, record = [], recorder.record_step
    monkeypatch.setattr(recorder, "record_step", lambda *a: calls.append(None) or record(*a))
    return calls


@dataclasses.dataclass
class Settings:
    gain: float = 0.5
    logger: logging.Logger = dataclasses.field(default_factory=logging.getLogger)

    @property
    def double_gain(self):
        return 2 * self.gain

    @classmethod
    def get_default(cls):
        return cls.gain

    def __mul__(self, x):
        return self.gain * x


class SlottedSettings:
    __slots__ = ["gain"]

    def __init__(self):
        self.gain = 0.5


class Scheme(enum.Enum):
    EULER = 0.1


def integrate(u, h):
    def compute_slope(y):
        return torch.stack([y[..., 1], -y[..., 0], u[..., 2]], -1)

    slopes = []
    for factor in (0, 0.5, 0.5, 1):
        slopes.append(compute_slope(h + factor * slopes[-1] if slopes else h))
    return u + sum(w * k for w, k in zip((1, 2, 2, 1), slopes, strict=True)) / 60


def use_local_objects(u, h):
    import math

    local = types.SimpleNamespace(parts={"u": u})
    local.parts["h"] = h * SlottedSettings().gain
    return math.prod(local.parts[key] + 1 for key in sorted(local.parts)).tanh()


@torch.no_grad()
def use_decorator(u, h):
    return u + 0.5 * h


SETTINGS = Settings()
PURE_UPDATES = {
    "integrator": integrate,
    "local objects": use_local_objects,
    "unused logger": lambda u, h: (u + SETTINGS.double_gain * h).sin(),
    "decorator": use_decorator,
    "math": lambda u, h: u * math.sqrt(2) + h * float(np.exp(-1)) / np.pi,
    "width": lambda u, h: u + h / h.shape[-1] + h.chunk(3, -1)[0] / h.size(1),
    "batch size as a size": lambda u, h: u + h.view(len(h), -1) / 2 + h.new_ones(h.shape[0], 1),
    "dynamic name": lambda u, h, name="tanh": getattr(torch, name)(u + h),
    "partial": functools.partial(torch.lerp, weight=0.3),
    "enum": lambda u, h: u + Scheme.EULER.value * h,
    "reduce": lambda u, h: functools.reduce(torch.add, [u, h, h]) / 3,
    "unused impure branch": lambda u, h: u + (random.random() if GAIN < 0 else 0.5) * h,
    "functional": lambda u, h: functional.gelu(functional.layer_norm(u + h, (3,))),
}


@pytest.mark.parametrize("name", PURE_UPDATES)
def test_pure_code_is_fused_and_traced_once(name, traces):
    model = build_cell_model(update := PURE_UPDATES[name])
    assert model.explain().startswith("fused"), model.explain()
    for series in (SERIES, SERIES[:1], SERIES[:, :3]):
        torch.testing.assert_close(run_model(model, series), run_plain_loop(update, series))
    assert len(traces) == 1


def create_impure_updates():
    """Each update counts its calls in another place, and adds the count."""
    counter, items, queue, table = itertools.count(1), [], deque(), {"count": 0}
    settings, values, buffer, count = Settings(0), np.zeros(1), array.array("d", [0]), 0
    local, variable = threading.local(), contextvars.ContextVar("count", default=0)
    numbers = (i + 1 for i in range(10**6))

    class Counter:
        count = 0

    def use_global(u, h):
        global CALL_COUNT
        CALL_COUNT += 1
        return u + CALL_COUNT

    def use_nonlocal(u, h):
        nonlocal count
        count += 1
        return u + count

    def use_attribute(u, h):
        settings.gain += 1
        return u + settings.gain

    def use_class_attribute(u, h):
        Counter.count += 1
        return u + Counter.count

    def use_function_attribute(u, h):
        use_function_attribute.count += 1
        return u + use_function_attribute.count

    use_function_attribute.count = 0

    def use_item(container, key):
        def update(u, h):
            container[key] += 1
            return u + container[key]

        return update

    def use_thread_local(u, h):
        local.count = getattr(local, "count", 0) + 1
        return u + local.count

    def use_loop(u, h):
        for number in numbers:
            return u + number

    def catch_the_error(u, h):
        try:
            variable.set(variable.get() + 1)
            return u + variable.get()
        except Exception:
            return u

    return {
        "global": use_global,
        "nonlocal": use_nonlocal,
        "attribute": use_attribute,
        "class attribute": use_class_attribute,
        "function attribute": use_function_attribute,
        "dict": use_item(table, "count"),
        "ndarray": use_item(values, 0),
        "buffer": use_item(buffer, 0),
        "tensor": use_item(torch.zeros(1), 0),
        "thread local": use_thread_local,
        "generator": use_loop,
        "caught error": catch_the_error,
        "iterator": lambda u, h: u + next(counter),
        "list": lambda u, h: items.append(1) or u + len(items),
        "deque": lambda u, h: queue.append(1) or u + len(queue),
        "default argument": lambda u, h, calls=[]: calls.append(1) or u + len(calls),
    }


@pytest.mark.parametrize("name", create_impure_updates())
def test_side_effects_happen_once_for_each_real_step(name, monkeypatch):
    monkeypatch.setitem(globals(), "CALL_COUNT", 0)
    layer = BaseReservoirLayer(FunctionCell(create_impure_updates()[name]))
    counts = torch.cat([layer(torch.zeros(1, 4, 3))[0, :, 0] for _ in range(2)])
    assert counts.tolist() == list(range(1, 9))
    assert f"{__file__}:" in layer.get_cell_system().get_plan([SERIES]).explain()


RNG = np.random.default_rng(0)
IMPURE_VALUES = {
    "random": lambda: random.random() < 1e-9,
    "gauss": lambda: 0 * random.gauss(),
    "numpy": lambda: 0 * RNG.normal(),
    "clock": lambda: time.time() < 0,
    "map": lambda: 0 * sum(map(RNG.normal, [0])),
    "partial": lambda: 0 * functools.partial(RNG.normal, 0)(),
    "cache": functools.cache(lambda: 0),
    "grad mode": lambda: torch.is_grad_enabled(),
    "file": lambda: len(os.listdir(os.path.dirname(__file__))) < 0,
}


@pytest.mark.parametrize("name", IMPURE_VALUES)
def test_impure_call_selects_torch_and_names_the_line(name):
    get_value = IMPURE_VALUES[name]
    model = build_cell_model(lambda u, h: u + get_value())
    generator_states = random.getstate(), RNG.bit_generator.state
    fallback = model.system.get_plan([SERIES]).fallback
    assert fallback.cause is FallbackCause.IMPURE_CODE
    line_number = get_value.__code__.co_firstlineno if name != "cache" else ""
    assert f"{__file__}:{line_number}" in fallback.message
    assert (random.getstate(), RNG.bit_generator.state) == generator_states


def create_edits():
    """Each entry is a function that returns 0.5, and a context in which it returns another value."""
    settings, slotted, module = Settings(), SlottedSettings(), types.ModuleType("settings")
    nested, values, tensor, gain = {"a": [{"gain": 0.5}]}, np.full(2, 0.5), torch.tensor(0.5), 0.5
    linear, module.gain, keys = nn.Linear(1, 1).requires_grad_(False), 0.5, {0.5: None}
    linear.bias.fill_(0.5)

    def get_default(value=0.5):
        return value

    def set_gain():
        nonlocal gain
        gain = 0.1

    class Base:
        def get_gain(self):
            return 0.5

    class Derived(Base):
        def get_gain(self):
            return super().get_gain()

    base, derived, attribute_name = Base(), Derived(), "ga"
    patch = functools.partial(functools.partial, mock.patch.object)
    return {
        "global": (lambda: GAIN, patch(sys.modules[__name__], "GAIN", 0.1)),
        "closure": (lambda: gain, set_gain),
        "attribute": (lambda: settings.gain, patch(settings, "gain", 0.1)),
        "property": (lambda: settings.double_gain / 2, patch(settings, "gain", 0.1)),
        "operator": (lambda: settings * 1, patch(settings, "gain", 0.1)),
        "slot": (lambda: slotted.gain, patch(slotted, "gain", 0.1)),
        "class attribute": (lambda: Settings.get_default(), patch(Settings, "gain", 0.1)),
        "class method": (
            lambda: Settings.get_default(),
            patch(Settings, "get_default", lambda: 0.1),
        ),
        "method": (lambda: base.get_gain(), patch(Base, "get_gain", lambda _: 0.1)),
        "instance method": (lambda: base.get_gain(), patch(base, "get_gain", lambda: 0.1)),
        "inherited method": (lambda: derived.get_gain(), patch(Base, "get_gain", lambda _: 0.1)),
        "dynamic attribute": (
            lambda: getattr(module, attribute_name + "in"),
            patch(module, "gain", 0.1),
        ),
        "absent attribute": (
            lambda: getattr(base, "gain", 0.5),
            patch(Base, "gain", 0.1, create=True),
        ),
        "module": (lambda: module.gain, patch(module, "gain", 0.1)),
        "library function": (lambda: math.fabs(0.5), patch(math, "fabs", lambda _: 0.1)),
        "builtin": (lambda: abs(0.5), lambda: mock.patch.dict(globals(), abs=lambda _: 0.1)),
        "nested item": (lambda: nested["a"][0]["gain"], lambda: nested["a"][0].update(gain=0.1)),
        "key": (lambda: max(keys), lambda: keys.update({0.1: keys.pop(0.5)})),
        "ndarray": (lambda: values[1], lambda: values.fill(0.1)),
        "tensor": (lambda: tensor, lambda: tensor.data.fill_(0.1)),
        "outside module": (lambda: linear.bias, lambda: linear.bias.fill_(0.1)),
        "default": (lambda: get_default(), lambda: setattr(get_default, "__defaults__", (0.1,))),
        "code": (
            lambda: get_default(),
            lambda: setattr(get_default, "__code__", (lambda _: 0.1).__code__),
        ),
        "environment": (
            lambda: float(os.environ.get("GAIN", "0.5")),
            lambda: mock.patch.dict(os.environ, GAIN="0.1"),
        ),
    }


@pytest.mark.parametrize("name", create_edits())
def test_change_to_a_value_that_was_read_takes_effect(name, request):
    get_gain, edit = create_edits()[name]
    model = build_cell_model(lambda u, h: u + get_gain() * h)
    assert model.explain().startswith("fused") or name == "environment", model.explain()
    torch.testing.assert_close(run_model(model), run_plain_loop(lambda u, h: u + 0.5 * h))
    if hasattr(patcher := edit(), "start"):
        patcher.start()
        request.addfinalizer(patcher.stop)
    torch.testing.assert_close(run_model(model), run_plain_loop(lambda u, h: u + 0.1 * h))


LIBRARY_PATCHES = {
    "override": (ESNCell, "activate", lambda _, x: x.sin()),
    "base method": (
        network.NetworkCell,
        "project_inputs",
        lambda cell, x: x[0] @ cell.weight_feedback.T,
    ),
    "global": (network, "linear", lambda x, w, b=None: 2 * x @ w.T),
    "torch layer": (nn.Linear, "forward", lambda layer, x: x @ layer.weight.T * 2),
    "intermediate class": (ReadoutLayer, "forward", lambda _, x: x[..., :3]),
    "torch function": (functional, "linear", lambda x, w, b: 2 * x @ w.T),
    "tensor method": (torch.Tensor, "lerp", lambda a, b, _: (a + b) / 3),
    "layer": (BaseReservoirLayer, "forward", lambda _, x: x.repeat(1, 1, 2)),
}


@pytest.mark.parametrize("name", LIBRARY_PATCHES)
def test_patched_library_code_takes_effect(name):
    model = models.classic_esn(6, 3, leak_rate=0.5)
    nn.init.normal_(model.readouts()["output"].weight)
    original = assert_matches_reference(model)
    with mock.patch.object(*LIBRARY_PATCHES[name]):
        assert not torch.allclose(assert_matches_reference(model), original)
    torch.testing.assert_close(run_model(model), original)


def test_replaced_registry_entry_takes_effect(request):
    gain = [1.0]
    plugins.register("activation", "edited", torch.tanh)
    request.addfinalizer(lambda: plugins.unregister("activation", "edited"))
    results = [assert_matches_reference(model := build_model(ESNLayer(6, 3, activation="edited")))]
    plugins.register("activation", "edited", lambda x: (gain[0] * x).sin(), replace=True)
    results.append(assert_matches_reference(model))
    gain[0] = 2.0
    results.append(assert_matches_reference(model))
    assert model.explain().startswith("fused")
    assert len({float(result.sum()) for result in results}) == 3


SHAPE_DEPENDENT_UPDATES = {
    "len": lambda u, h: (u + h) / len(h),
    "numel": lambda u, h: u + h / math.sqrt(h.numel()),
    "rare branch": lambda u, h: u - h if h.shape[0] == 17 else u + h,
    "size of a constant": lambda u, h: u + h / torch.ones(h.size(0)).sum(),
    "member index": lambda u, h: u + h * (torch.arange(len(h)) < 10)[:, None],
}


@pytest.mark.parametrize("name", SHAPE_DEPENDENT_UPDATES)
def test_cell_sees_the_real_batch_size(name):
    model = build_cell_model(update := SHAPE_DEPENDENT_UPDATES[name])
    for batch_size in (6, 1, 17, 2):
        series = torch.randn(batch_size, 4, 3)
        torch.testing.assert_close(run_model(model, series), run_plain_loop(update, series))


LENGTH_DEPENDENT_FUNCTIONS = {
    "late branch": lambda x: -x if x.shape[1] > 5000 else x,
    "late steps": lambda x: x * (torch.arange(x.size(1)) < 5000)[:, None],
    "chunks": lambda x: torch.cat([part * (i + 1) for i, part in enumerate(x.split(5000, 1))], 1),
    "large batch": lambda x: x * (1 + (len(x) > 2)),
}


@pytest.mark.parametrize("name", LENGTH_DEPENDENT_FUNCTIONS)
def test_layer_sees_the_real_length(name):
    model = build_model(FunctionLayer(function := LENGTH_DEPENDENT_FUNCTIONS[name]))
    for shape in ((2, 3), (1, 5003), (3, 4)):
        series = torch.randn(*shape, 3)
        torch.testing.assert_close(model(series), function(series))


def test_closed_loop_sees_the_length_of_a_single_step():
    model = build_model(FunctionLayer(lambda x: x * (1.5 if x.shape[1] == 1 else 1.0)))
    with pytest.raises(ValueError, match="other time steps"):
        model.forecast(SERIES, horizon=3)


@pytest.mark.parametrize("size", [20, 700])
@pytest.mark.parametrize("export", ["parameter", "detached", "slice", "state_dict"])
@pytest.mark.parametrize("is_exported_first", [True, False])
def test_write_through_a_dlpack_view_takes_effect(export, size, is_exported_first):
    model = build_model(layer := ESNLayer(size, 3))
    results = [] if is_exported_first else [run_model(model)]
    view = np.from_dlpack(
        {
            "parameter": lambda: layer.weight_hh,
            "detached": lambda: layer.weight_hh.detach(),
            "slice": lambda: layer.weight_hh.data[5:],
            "state_dict": lambda: layer.state_dict()["cell.weight_hh"],
        }[export]()
    )
    for column in range(3):
        results.append(assert_matches_reference(model))
        view[2, column] += 0.5  # most of these entries were zero
    del view
    results.append(assert_matches_reference(model))
    assert len({float(result.sum()) for result in results}) == 4


def test_weights_are_not_compared_unless_they_are_exported():
    model, series = models.classic_esn(40, 3), torch.randn(1, 60, 3)
    view = np.from_dlpack(model.ESNLayer_1.weight_hh)
    run_model(model)
    assert not model.system._get_cache().snapshot._uses_only_flags
    del view
    for _ in range(2):
        ESNTrainer(model).fit(series[:, :9], series[:, 9:], series[:, 9:])
        model.ESNLayer_1.weight_hh.mul_(0.9)
        run_model(model), run_model(model)
        assert model.system._get_cache().snapshot._uses_only_flags


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("name", ["weight_hh", "weight_feedback", "bias"])
@pytest.mark.parametrize("method", ["prune", "parametrize"])
def test_reparametrized_weight_takes_effect_on_the_next_call(method, name):
    model, plain = (build_model(ESNLayer(12, 3, seed=0)) for _ in range(2))
    cell, weight = model.ESNLayer_1.cell, getattr(plain.ESNLayer_1.cell, name)
    run_model(model)
    if method == "prune":
        prune.l1_unstructured(cell, name, 0.5)
        weight.mul_(getattr(cell, f"{name}_mask"))
        original = getattr(cell, f"{name}_orig")
    else:
        parametrize.register_parametrization(cell, name, Doubling())
        weight.mul_(2)
        original = cell.parametrizations[name].original
    for _ in range(2):
        torch.testing.assert_close(run_model(model), run_model(plain))
        original.mul_(0.5), weight.mul_(0.5)


def test_tracing_leaves_no_monitoring_behind():
    update = PURE_UPDATES["math"]
    run_model(build_cell_model(update))
    tool_id = next(i for i in range(6) if sys.monitoring.get_tool(i) == "resdag")
    assert sys.monitoring.get_events(tool_id) == 0
    assert sys.monitoring.get_local_events(tool_id, update.__code__) == 0
    assert gc.isenabled()


def test_code_in_another_thread_is_not_part_of_the_trace():
    is_finished = threading.Event()

    def draw_until_finished():
        while not is_finished.wait(1e-4):
            random.random()

    (thread := threading.Thread(target=draw_until_finished)).start()
    try:
        descriptions = [build_cell_model(integrate).explain() for _ in range(5)]
    finally:
        is_finished.set()
        thread.join()
    assert all(description.startswith("fused") for description in descriptions)
