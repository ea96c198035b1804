"""Every built-in component conforms, and each rule detects its corresponding fault."""

import random
import re

import numpy as np
import pytest
import torch

from resdag import plugins
from resdag.engine import torch_only
from resdag.engine.backends.cpu.executor import CpuExecutor
from resdag.layers import BaseReservoirLayer, NetworkCell, RidgeReadoutLayer
from resdag.plugins import conformance

CHECK_ARGUMENTS = {
    ("cell", "es2n"): {"alternatives": {"skip": "cycle"}},
    ("cell", "residual"): {"alternatives": {"skip": "identity"}},
    ("topology", "erdos_renyi"): {"alternatives": {"p": 0.5}},
    ("readout", "cg"): {"options": {"alpha": 10.0}, "alternatives": {"max_iter": 1, "tol": 0.5}},
    ("readout", "lms"): {"options": {"learning_rate": 0.1}},
}
INHERITED_NAMES = {
    "cell": plugins.parameters_of(NetworkCell).keys()
    - {"reservoir_size", "feedback_size", "input_size", "seed", "dtype"},
    "readout": {"alpha", "bias"},
}
BUILT_IN_COMPONENTS = [
    (c.kind, c.name)
    for c in plugins.installed()
    if c.source == "resdag-core" and c.name != "sklearn"
]


@pytest.mark.parametrize(("kind", "name"), BUILT_IN_COMPONENTS)
def test_built_in_component_conforms(kind, name):
    arguments = dict(CHECK_ARGUMENTS.get((kind, name), {}))
    if kind in INHERITED_NAMES:  # built-in classes also use every inherited argument
        parameters = plugins.parameters_of(plugins.lookup(kind, name))
        inherited = {
            key: conformance._derive_alternative(key, parameters[key].default)
            for key in parameters.keys() & INHERITED_NAMES[kind]
        }
        arguments["alternatives"] = inherited | arguments.get("alternatives", {})
    getattr(conformance, f"check_{kind}")(name, **arguments)


def test_sklearn_readout_conforms():
    linear_model = pytest.importorskip("sklearn.linear_model")
    options, alternatives = (
        {"estimator": linear_model.BayesianRidge()},
        {"estimator": linear_model.Ridge()},
    )
    conformance.check_readout("sklearn", options, alternatives, plain=False)


def test_rls_forgetting_and_per_unit_leak_rate_conform():
    conformance.check_readout("rls", {"forgetting": 0.95})
    conformance.check_cell("esn", {"leak_rate": np.linspace(0.1, 1, 24)}, {"leak_rate": 0.5})


class FaultyCell(NetworkCell):
    fault = None

    def __init__(self, reservoir_size, feedback_size, input_size=None, *, gain=0.5, **options):
        if self.fault == "seeding":
            options["seed"] = None
        super().__init__(reservoir_size, feedback_size, input_size, **options)
        self.gain = 0.5 if self.fault == "arguments" else gain
        if self.fault == "saving":
            self.unpicklable_function = lambda x: x

    def forward(self, drive, state):
        next_state = self.gain * self.respond(drive, state)
        if self.fault == "shapes":
            return next_state[:, 1:], next_state
        if self.fault == "purity":
            next_state = next_state + state.mul_(0.5)
        if self.fault == "dtypes":
            return next_state.double(), next_state
        if self.fault == "fusion":
            next_state = next_state.lgamma().tanh()
        if self.fault == "gradients":
            next_state = next_state + state.detach()
        return next_state, next_state


def test_unregistered_cell_conforms_and_stays_unregistered():
    conformance.check_cell(FaultyCell)
    assert all(c.factory is not FaultyCell for c in plugins.installed("cell"))


@pytest.mark.parametrize(
    "rule", ["shapes", "purity", "seeding", "dtypes", "fusion", "gradients", "saving", "arguments"]
)
def test_faulty_cell_fails_corresponding_rule(rule, monkeypatch):
    monkeypatch.setattr(FaultyCell, "fault", rule)
    with pytest.raises(AssertionError, match=f"FaultyCell breaks the rule of {rule}"):
        conformance.check_cell(FaultyCell)


def test_time_dependent_projection_fails_chunks_rule():
    class CumulativeCell(FaultyCell):
        def project_inputs(self, inputs):
            return super().project_inputs(inputs).cumsum(1)

    with pytest.raises(AssertionError, match="rule of chunks"):
        conformance.check_cell(CumulativeCell)


class KuramotoCell(NetworkCell):
    """Chaotic phase oscillators, which use neither the inherited `activation` nor a zero state."""

    def __init__(self, reservoir_size, feedback_size, input_size=None, *, coupling=30.0, **options):
        super().__init__(reservoir_size, feedback_size, input_size, **options)
        self.coupling = coupling

    def create_initial_state(self, batch_size):
        return torch.linspace(-3, 3, self.state_size).expand(batch_size, -1)

    def forward(self, drive, state):
        sine, cosine = state.sin(), state.cos()
        torque = cosine * (sine @ self.weight_hh.T) - sine * (cosine @ self.weight_hh.T)
        phase = state + drive + self.coupling * torque
        return phase.sin(), torch.atan2(phase.sin(), phase.cos())


def find_violated_rules(check, *args, **kwargs):
    with pytest.raises(AssertionError) as error:
        check(*args, **kwargs)
    return re.findall(r"breaks the rule of (\w+)", str(error.value))


def test_chaotic_cell_conforms_although_its_runs_diverge():
    layer, x = (
        BaseReservoirLayer(KuramotoCell, 24, 2, seed=0).double(),
        torch.randn(3, 20, 2).double(),
    )
    fused = layer(x)
    layer.reset_state()
    with torch_only():
        assert (layer(x) - fused).abs().max() > 0.1
    conformance.check_cell(KuramotoCell)


def test_inherited_argument_must_have_an_effect_only_if_listed():
    with pytest.raises(AssertionError, match="activation='relu' has no effect"):
        conformance.check_cell(KuramotoCell, alternatives={"activation": "relu"})


def test_small_late_faults_of_a_chaotic_cell_are_detected(monkeypatch):
    class LateFaultCell(KuramotoCell):
        def project_inputs(self, inputs):
            drive = super().project_inputs(inputs)
            return drive + 1e-6 * (torch.arange(drive.shape[1])[:, None] > 17)

    assert "chunks" in find_violated_rules(conformance.check_cell, LateFaultCell)

    def run_with_state_error(*args, run=CpuExecutor.__call__):
        outputs, states = run(*args)
        return outputs, [state + 1e-6 for state in states]

    monkeypatch.setattr(CpuExecutor, "__call__", run_with_state_error)
    assert find_violated_rules(conformance.check_cell, KuramotoCell) == ["fusion"]


def test_initial_state_is_checked_and_may_define_the_domain():
    class PositiveCell(NetworkCell):
        def create_initial_state(self, batch_size):
            return torch.ones(batch_size, self.state_size)

        def forward(self, drive, state):
            return (next_state := self.respond(drive, state.log()).exp()), next_state

    class RandomStartCell(PositiveCell):
        def create_initial_state(self, batch_size):
            return 1 + torch.rand(batch_size, self.state_size)

    class SingleRowCell(PositiveCell):
        def create_initial_state(self, batch_size):
            return torch.ones(1, self.state_size)

    conformance.check_cell(PositiveCell)
    assert "purity" in find_violated_rules(conformance.check_cell, RandomStartCell)
    assert "shapes" in find_violated_rules(conformance.check_cell, SingleRowCell)


def test_every_violation_is_reported_and_global_generators_are_restored():
    class MultipleFaultCell(NetworkCell):
        def __init__(self, *args, first=1.0, second=1.0, **options):
            super().__init__(*args, **options)
            self.unused = np.random.random() + random.random() + torch.rand(()).item()  # noqa: NPY002

        def forward(self, drive, state):
            return (next_state := self.respond(drive, state.detach())), next_state

    before = conformance._serialize_global_rng_states()
    rules = find_violated_rules(conformance.check_cell, MultipleFaultCell)
    assert rules == ["seeding", "gradients", "saving", "arguments", "arguments"]
    assert find_violated_rules(conformance.check_cell, "esn", {"leak_rate": 2}) == ["shapes"]
    assert conformance._serialize_global_rng_states() == before


def test_faulty_topologies_and_initializers_fail():
    def draw_ignoring_rng(size, *, rng):
        return np.random.default_rng().random((size, size))

    def draw_ignoring_scale(rows, columns, scale=1.0, *, rng):
        return rng.random((rows, columns))

    with pytest.raises(AssertionError, match="rule of seeding"):
        conformance.check_topology(draw_ignoring_rng)
    with pytest.raises(AssertionError, match="rule of shapes"):
        conformance.check_topology(lambda size: np.ones((size, size + 1)))
    with pytest.raises(AssertionError, match="scale=0.75 has no effect"):
        conformance.check_initializer(draw_ignoring_scale)
    with pytest.raises(AssertionError, match="pass alternatives"):
        conformance.check_topology("erdos_renyi")


def test_faulty_readouts_and_activations_fail():
    class NonIncrementalReadout(RidgeReadoutLayer):
        def partial_fit(self, *data):
            return self.fit(*data)

    with pytest.raises(AssertionError, match="rule of chunks"):
        conformance.check_readout(NonIncrementalReadout)
    with pytest.raises(AssertionError, match="rule of shapes"):
        conformance.check_activation(torch.tanh_)
