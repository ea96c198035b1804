"""Random sequences of builds, edits, casts, saves, calls and gradients, fused and on torch.

For a longer run with new examples, set RESDAG_FUZZ_EXAMPLES to their number.
"""

import copy
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from torch import nn
from torch.nn.utils import prune

from resdag import Concatenate, ESNModel, ESNTrainer, RidgeReadoutLayer, plugins, reservoir_input
from resdag.engine import torch_only
from resdag.layers import BaseReservoirLayer, NetworkCell, Power, cells

pytestmark = pytest.mark.filterwarnings("ignore:.*not fitted", "ignore:.*diverged")
SETTINGS = {"gain": 0.5}
SEEDS = st.integers(0, 2**16)


class UserCell(NetworkCell):
    def forward(self, drive, state):
        state = state.lerp(self.respond(drive, state), SETTINGS["gain"])
        return state, state


class BatchDependentCell(NetworkCell):
    def forward(self, drive, state):
        state = self.respond(drive, state) * (0.5 if len(state) == 17 else 1.0)
        return state, state


class UserLayer(nn.Module):
    def forward(self, x):
        return (SETTINGS["gain"] * x).sin() / x.shape[-1]


# Spikes are discontinuous, so a rounding difference can change them.
CELLS = [
    *(c for name, c in cells.BY_NAME.items() if name != "spiking"),
    UserCell,
    BatchDependentCell,
]
LAYERS = [UserLayer, nn.Tanh, nn.Softsign, lambda: Power(2, [0]), Concatenate]


def build_model(nodes, seed):
    symbols, rng = [reservoir_input(2), reservoir_input(1)], np.random.default_rng(seed)
    for factory, size in nodes:
        parent = symbols[rng.integers(len(symbols))]
        if factory not in CELLS:
            symbols.append(
                factory()(parent, symbols[1]) if factory is Concatenate else factory()(parent)
            )
            continue
        is_random = "seed" in plugins.parameters_of(factory)
        options = {"reservoir_size": size, "seed": int(rng.integers(99))} if is_random else {}
        parent = parent if is_random else parent[..., :2].tanh()
        symbols.append(
            BaseReservoirLayer(factory, feedback_size=parent.shape[-1], **options)(parent)
        )
    features = Concatenate()(*symbols)
    readout = RidgeReadoutLayer(features.shape[-1], 2, name="output", alpha=1.0)
    readout.weight.copy_(torch.tensor(rng.normal(size=readout.weight.shape)) / features.shape[-1])
    readout.bias.zero_()
    return ESNModel(symbols[:2], readout(features).tanh())


def run_method(model, method, x, u, **options):
    calls = {
        "call": lambda: model(x, u),
        "warmup": lambda: model.warmup(x, u, return_outputs=True, **options),
        "forecast": lambda: model.forecast((x[:, :3], u[:, :3]), u[:, 3:], horizon=3, **options),
        "gaps": lambda: model.windowed_forecast(x, u, predict_len=2, teacher_len=1, **options),
        "fit": lambda: ESNTrainer(model).fit((x, u), (x, u), x.roll(-1, 1)),
    }
    return calls[method]()


class EngineMachine(RuleBasedStateMachine):
    """Each operation applies to both models. The second always runs on plain torch."""

    @initialize(
        nodes=st.lists(
            st.tuples(st.sampled_from(CELLS + LAYERS), st.sampled_from([3, 40])),
            min_size=1,
            max_size=3,
        ),
        seed=SEEDS,
    )
    def build(self, nodes, seed):
        SETTINGS["gain"] = 0.5
        self.models = [build_model(nodes, seed) for _ in range(2)]
        self.views = []

    def create_inputs(self, seed, batch_size, length):
        generator, like = (
            torch.Generator().manual_seed(seed),
            self.models[0].create_zero_inputs()[0],
        )
        return [torch.randn(batch_size, length, n, generator=generator).to(like) for n in (2, 1)]

    def compare(self, call):
        fused, reference = self.models
        result = call(fused)
        with torch_only():
            expected = call(reference)
        is_single = fused.create_zero_inputs()[0].dtype == torch.float32
        tolerance = {"atol": 2e-3, "rtol": 2e-3} if is_single else {"atol": 1e-8, "rtol": 1e-8}
        torch.testing.assert_close(result, expected, **tolerance)
        torch.testing.assert_close(*(m.state_dict() for m in self.models), **tolerance)
        torch.testing.assert_close(*(m.get_reservoir_states() for m in self.models), **tolerance)
        # Rounding must not accumulate from one operation to the next.
        for target, source in zip(reference.parameters(), fused.parameters(), strict=True):
            target.copy_(source)
        for target, source in zip(
            *(m.reservoirs().values() for m in (reference, fused)), strict=True
        ):
            target.store_state(source.get_state())

    @rule(
        seed=SEEDS,
        batch_size=st.sampled_from([1, 2, 17]),
        method=st.sampled_from(["call", "warmup", "forecast", "gaps", "fit"]),
    )
    def run(self, seed, batch_size, method):
        x, u = self.create_inputs(seed, batch_size, 6)
        self.compare(lambda model: run_method(model, method, x, u))

    @rule(
        seed=SEEDS,
        batch_size=st.sampled_from([1, 17]),
        method=st.sampled_from(["call", "forecast", "gaps"]),
        trains_all=st.booleans(),
        order=st.sampled_from([1, 1, 2]),
    )
    def descend_gradient(self, seed, batch_size, method, trains_all, order):
        def run_descent_step(model):
            x, u = self.create_inputs(seed, batch_size, 6)
            trained = model if trains_all else model.readouts()["output"]
            sources = [x.requires_grad_(), *trained.requires_grad_().parameters()]
            output = run_method(model, method, x, u, no_grad=False)
            gradients = [output]
            for remaining_count in reversed(range(order)):
                loss = gradients[0].square().mean()
                gradients = torch.autograd.grad(
                    loss, sources, create_graph=bool(remaining_count), materialize_grads=True
                )
            model.requires_grad_(False)
            for weight, gradient in zip(sources[1:], gradients[1:], strict=True):
                weight.sub_(0.01 * gradient.tanh())
            return output, gradients

        self.compare(run_descent_step)

    @rule(
        index=SEEDS, route=st.sampled_from(["torch", "data", "numpy", "dlpack", "rebind", "load"])
    )
    def edit_weight(self, index, route):
        for model in self.models:
            weights = list(model.parameters())
            weight = weights[index % len(weights)]
            match route:
                case "torch":
                    weight.mul_(0.8)
                case "data":
                    weight.data.add_(0.01)
                case "numpy":
                    self.views.append(weight.numpy())
                case "dlpack":
                    self.views.append(np.from_dlpack(weight.detach() if index % 2 else weight))
                case "rebind":
                    weight.data = -weight.data
                case "load":
                    state_dict = model.state_dict().items()
                    model.load_state_dict(
                        {k: -v if v.is_floating_point() else v for k, v in state_dict}
                    )
        self.run(index, 1, "forecast")

    @rule(seed=SEEDS)
    def write_through_earlier_views(self, seed):
        for view in self.views:
            view *= 0.7
        self.run(seed, 2, "forecast")

    @rule(index=SEEDS, edit=st.sampled_from(["activation", "global", "prune", "mode"]))
    def edit_settings(self, index, edit):
        SETTINGS["gain"] = (1 + index % 9) / 10 if edit == "global" else SETTINGS["gain"]
        for model in self.models:
            model.train(bool(index % 2)) if edit == "mode" else None
            for cell in [m for m in model.modules() if isinstance(m, NetworkCell)][:1]:
                if edit == "activation":
                    cell.activation = ["sin", "softsign", torch.tanh][index % 3]
                elif edit == "prune" and index % 4 == 0:
                    prune.l1_unstructured(cell, "weight_feedback", 0.3)
        self.run(index, 2, "warmup")

    @rule(dtype=st.sampled_from([torch.float32, torch.float64]))
    def cast(self, dtype):
        if dtype != self.models[0].create_zero_inputs()[0].dtype:
            self.views = []
        for model in self.models:
            model.to(dtype)

    @rule(route=st.sampled_from(["deepcopy", "pickle", "file"]))
    def replace_with_copy(self, route):
        self.views = []
        if route == "deepcopy":
            self.models[0] = copy.deepcopy(self.models[0])
        elif route == "pickle":
            self.models[0] = pickle.loads(pickle.dumps(self.models[0]))
        else:
            with tempfile.TemporaryDirectory() as directory:
                self.models[0].save_full(path := Path(directory, "model"))
                self.models[0] = ESNModel.load_full(path, trusted=True)
        self.run(0, 2, "call")


EXAMPLE_COUNT = os.environ.get("RESDAG_FUZZ_EXAMPLES")
TestEngineMachine = EngineMachine.TestCase
TestEngineMachine.settings = settings(
    max_examples=int(EXAMPLE_COUNT or 20),
    derandomize=EXAMPLE_COUNT is None,
    stateful_step_count=15,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
