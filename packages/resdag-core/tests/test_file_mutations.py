"""A mutated file gives a `ValueError` or a whole model. `MUTATION_COUNT` sets a longer run."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from resdag import ESN, ESNLayer, ESNModel, ESNTrainer, RidgeReadoutLayer, layers, reservoir_input
from resdag.storage import container, schema

pytestmark = pytest.mark.filterwarnings("ignore")

SERIES = torch.sin(torch.arange(40.0)[None, :, None] * torch.tensor([0.2, 0.33]))
KINDS = ["model", "weights", "esn"]
REPLACEMENTS = [
    *(None, True, -1, 0, 1, 3, 2**40, 10**30, 0.5, float("nan"), "", "0", "1", "x", "meta"),
    *([], {}, ["list"], ["tuple"], ["dict"], ["tuple", 1, 2], ["same", 0], ["same", 2]),
    ["range", 0, 10**12, 1],
    ["first", 0, "function", "torch:tanh"],
    ["first", 0, "function", "import:os:getcwd"],
    ["first", 0, "object", "torch.nn:Linear", ["dict"]],
    *("resdag:ESNCell", "resdag:Node", "resdag:Concatenate", "torch.nn:Identity"),
]
TENSOR_MUTATIONS = [
    lambda x: x.flatten()[1:],
    lambda x: x[None],
    lambda x: x.double(),
    lambda x: x.long(),
    lambda x: torch.full_like(x, 100),
]
run_examples = settings(
    max_examples=int(os.environ.get("MUTATION_COUNT", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def build_model():
    x = reservoir_input(2)
    states = nn.Linear(40, 3)(ESNLayer(40, 2, leak_rate=0.5, noise=0.01, seed=0)(x * 2)).tanh()
    features = layers.Concatenate()(layers.Power(2, [0])(states), layers.NGReservoirLayer(2)(x))
    return ESNModel(x, RidgeReadoutLayer(17, 2, name="out", alpha=1.0)(features))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mutations")
    torch.manual_seed(0)
    ESNTrainer(model := build_model()).fit(None, SERIES[:, :-1], SERIES[:, 1:])
    model.save_full(directory / "model", dt=0.1, array=np.ones(2))
    model.save(directory / "weights", include_states=True, dt=0.1)
    ESN.load(Path(__file__).parent / "formats" / "2-esn.resdag").save(directory / "esn")
    return directory


@pytest.fixture(scope="module")
def target_model():
    return build_model()


def assert_has_declared_fields(model):
    for module in model.modules():
        for value in (module, *vars(module).values()):
            fields = {name: name for name in schema.get_declared_fields(type(value))}
            for attribute in schema.convert_to_attributes(type(value), fields):
                is_present = hasattr(value, attribute) or attribute in value.__getstate__()
                assert is_present, (type(value), attribute)


def check_file(kind, path, model):
    """Load `path`, and use the result. Return False if it raises `ValueError`."""
    original_weights = copy.deepcopy(model.state_dict())
    try:
        if kind == "esn":
            model = (esn := ESN.load(path)).model
        elif kind == "model":
            model = ESNModel.load_full(path)
        else:
            model.load(path, load_states=True)
    except ValueError:
        torch.testing.assert_close(model.state_dict(), original_weights, rtol=0, atol=0)
        return False
    assert_has_declared_fields(model)
    series = model.create_zero_inputs()
    model(*series)
    if kind == "esn":
        assert len(esn.forecast_interval(3)[0]) == 3
        esn.summary()
    elif model.output_shape[-1] == model.input_widths[0]:
        model.forecast(series, horizon=2)
    return True


def iterate_positions(entry):
    """Yield `(container, key)` for each value in a JSON document."""
    for key in entry if isinstance(entry, dict) else range(len(entry)):
        yield entry, key
        if isinstance(entry[key], list | dict):
            yield from iterate_positions(entry[key])


@pytest.mark.parametrize("kind", KINDS)
def test_unmodified_file_loads(directory, target_model, kind):
    assert check_file(kind, directory / kind, target_model)


@run_examples
@given(
    kind=st.sampled_from(KINDS), rng=st.randoms(use_true_random=True), data=st.binary(max_size=8)
)
def test_mutated_bytes(directory, target_model, kind, rng, data):
    content = bytearray((directory / kind).read_bytes())
    start = rng.randrange(rng.choice([16, len(content), len(content)]))
    content[start : start + rng.choice([0, len(data), len(data), len(content)])] = data
    (path := directory / "mutated").write_bytes(content)
    check_file(kind, path, target_model)


@pytest.mark.parametrize("kind", KINDS)
@run_examples
@given(
    mutations=st.lists(
        st.sampled_from(["replace", "delete", "copy", "insert", "tensor"]), min_size=1, max_size=2
    ),
    rng=st.randoms(use_true_random=True),
)
def test_mutated_document_with_valid_checksum(directory, target_model, kind, mutations, rng):
    document, tensors = container.read_container(directory / kind)
    tensors = {key: tensor.clone() for key, tensor in sorted(tensors.items())}
    for mutation in mutations:
        positions = list(iterate_positions(document))
        (parent, key), (source, source_key) = rng.choices(positions, k=2)
        if mutation == "tensor":
            key = rng.choice(list(tensors))
            tensors[key] = rng.choice(TENSOR_MUTATIONS)(tensors[key]).clone()
        elif mutation == "delete":
            del parent[key]
        elif mutation == "insert" and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        else:
            value = source[source_key] if mutation == "copy" else rng.choice(REPLACEMENTS)
            parent[key] = json.loads(json.dumps(value))
    container.write_container(path := directory / "mutated", document, tensors)
    check_file(kind, path, copy.deepcopy(target_model) if kind == "weights" else target_model)
