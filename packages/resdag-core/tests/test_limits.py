"""Inputs past a limit raise before they are allocated, with the limit in the message."""

import json
import sys
from functools import reduce

import psutil
import pytest
import torch
from torch import nn

from resdag import ESNLayer, ESNModel, _memory, datasets, layers, models, reservoir_input
from resdag.engine import torch_only
from resdag.storage import container

pytestmark = pytest.mark.filterwarnings("ignore:.*not fitted")

FRAME = torch.zeros(1, 1, 3)


@pytest.fixture
def _address_space_limit():
    """Leave the process 1 GB of address space."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces RLIMIT_AS")
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture(scope="module")
def model():
    (model := models.classic_esn(500, 3, seed=0)).forecast(FRAME, horizon=2)
    model.ESNLayer_1(FRAME)
    datasets.henon(1)
    return model


def repeat_frame(step_count, batch_size=1):
    return FRAME.expand(batch_size, step_count, 3)


OVERSIZED_CALLS = {
    "horizon": lambda m: m.forecast(FRAME, horizon=10**9),
    "horizon_beyond_float": lambda m: m.forecast(FRAME, horizon=10**400),
    "horizon_and_batch": lambda m: m.forecast(repeat_frame(1, 10**6), horizon=900),
    "horizon_on_torch": torch_only()(lambda m: m.forecast(FRAME, horizon=10**7)),
    "windowed": lambda m: m.windowed_forecast(repeat_frame(10**9), predict_len=1, teacher_len=1),
    "warmup": lambda m: m.warmup(repeat_frame(10**9), return_outputs=True),
    "model_call": lambda m: m(repeat_frame(10**9)),
    "layer_call": lambda m: m.ESNLayer_1(repeat_frame(4 * 10**6)),
    "layer_call_on_torch": torch_only()(lambda m: m.ESNLayer_1(repeat_frame(4 * 10**6))),
    "degree": lambda _: layers.NGReservoirLayer(3, degree=46),
    "degree_and_delays": lambda _: layers.NGReservoirLayer(3, delays=10**7, degree=10**7),
    "lags": lambda _: layers.Delay(3, range(10**9)),
    "n_timesteps": lambda _: datasets.lorenz(10**9),
    "n_variables": lambda _: datasets.lorenz96(1, n_variables=2 * 10**8),
    "n_points": lambda _: datasets.kuramoto_sivashinsky(1, n_points=10**7),
    "tau": lambda _: datasets.mackey_glass(1, tau=1e8),
    "order": lambda _: datasets.narma(1, order=3 * 10**8),
}


@pytest.mark.parametrize("name", OVERSIZED_CALLS)
@pytest.mark.usefixtures("_address_space_limit")
def test_oversized_call_raises(model, name):
    state = model.ESNLayer_1.state
    with pytest.raises(MemoryError, match=r"limit of [\d.,]+ GB"):
        OVERSIZED_CALLS[name](model)
    assert model.ESNLayer_1.state is state


@pytest.mark.usefixtures("_address_space_limit")
def test_address_space_limit_subtracts_the_current_usage(monkeypatch):
    monkeypatch.setattr(_memory, "_read_cgroup_limits", list)
    _memory.require_memory("An array", 0.5e9)
    with pytest.raises(MemoryError, match="RLIMIT_AS"):
        _memory.require_memory("An array", 1.2e9)


@pytest.mark.parametrize("dt", [1e-12, 1e300])
def test_unbounded_step_count_raises(dt):
    with pytest.raises(ValueError, match=r"limit is 1e\+12"):
        datasets.lorenz(10, dt)


@pytest.mark.parametrize("mount_root", ["/", "/jobs"])
@pytest.mark.parametrize(
    ("membership", "file_system", "limit_name", "usage_name", "statistic", "unlimited"),
    [
        ("0:", "cgroup2", "max", "current", "inactive_file", "max"),
        (
            "4:memory",
            "cgroup",
            "limit_in_bytes",
            "usage_in_bytes",
            "total_inactive_file",
            2**63 - 1,
        ),
    ],
)
def test_limit_of_an_ancestor_cgroup_applies(
    tmp_path,
    monkeypatch,
    mount_root,
    membership,
    file_system,
    limit_name,
    usage_name,
    statistic,
    unlimited,
):
    parent = tmp_path / "mount" / ("jobs" if mount_root == "/" else "")
    (parent / "task").mkdir(parents=True)
    for directory, limit in ((parent, 300_000_000), (parent / "task", unlimited)):
        (directory / f"memory.{limit_name}").write_text(f"{limit}\n")
        (directory / f"memory.{usage_name}").write_text("250000000\n")
        (directory / "memory.stat").write_text(f"anon 1\n{statistic} 50000000\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/other\n{membership}:/jobs/task\n")
    (tmp_path / "mountinfo").write_text(
        f"30 20 0:26 {mount_root} {tmp_path / 'mount'} rw shared:4 - {file_system} none rw,memory\n"
    )
    monkeypatch.setattr(_memory, "_PROCESS_DIRECTORY", tmp_path)
    _memory.require_memory("An array", 99e6)
    with pytest.raises(
        MemoryError, match=r"0\.10 GB is available under the limit of 0\.30 GB \(cgroup"
    ):
        _memory.require_memory("An array", 101e6)


def create_shared_lists(depth):
    """Return objects of which each refers twice to the previous one."""
    states = (["dict", ["x", ["list", *[["same", i - 1]] * 2 * bool(i)]]] for i in range(depth))
    return ["list", *(["first", i, "object", "torch.nn:ReLU", s] for i, s in enumerate(states))]


def encode_tensor(stored):
    return ["first", 0, "tensor", stored, "cpu", None]


OVERSIZED_CONTENTS = {
    "range": ["first", 0, "object", "resdag:Node", ["range", 0, 10**9, 1]],
    "empty_array": ["array", "<f8", [10**12, 0], "empty"],
    "tensor_references": ["list", *[encode_tensor("bytes")] * 10_000],
    "bytes_references": ["list", *[["bytes", "bytes"]] * 10_000],
    "object_references": create_shared_lists(60),
    "mask": encode_tensor({"shape": [10**5, 10**5], "mask": "bytes", "values": "values"}),
    "sparse": encode_tensor(["indices", "values", [10**10, 10**10]]),
    "nesting": reduce(lambda entry, _: ["list", entry], range(300), 0),
}


def write_content(path, content):
    tensors = {
        "bytes": torch.zeros(10**6, dtype=torch.uint8),
        "empty": torch.zeros(0, dtype=torch.uint8),
        "indices": torch.zeros(2, 1, dtype=torch.int64),
        "values": torch.zeros(1),
    }
    document = {"kind": "model", "content": content, "metadata": ["dict"]}
    container.write_container(path, document, tensors)


@pytest.mark.parametrize("name", OVERSIZED_CONTENTS)
@pytest.mark.usefixtures("_address_space_limit")
def test_oversized_document_raises(tmp_path, name):
    write_content(tmp_path / "file", OVERSIZED_CONTENTS[name])
    with pytest.raises(ValueError, match=r"limit (is|of) \d"):
        ESNModel.load_full(tmp_path / "file")


OVERSIZED_FIELDS = {
    "input_width": ('["tuple", 1, 1, 3]', '["tuple", 1, 1, 1000000000]'),
    "state_size": ('["state_size", 5]', '["state_size", 1000000000]'),
    "padding": ('["padding", ["tuple", 1, 1]]', '["padding", ["tuple", 1, 1000000000]]'),
    "substeps": ('["substeps", 2]', '["substeps", 1000000000]'),
}


def write_edited_model(path, old_text, new_text):
    x, layer = reservoir_input(3), layers.BaseReservoirLayer("continuous", 5, 3, substeps=2)
    ESNModel(x, nn.ZeroPad1d(1)(layer(x))).save_full(path)
    document, tensors = container.read_container(path)
    document = json.loads(json.dumps(document).replace(old_text, new_text))
    container.write_container(path, document, {key: x.clone() for key, x in tensors.items()})


@pytest.mark.parametrize("name", OVERSIZED_FIELDS)
@pytest.mark.usefixtures("_address_space_limit")
def test_oversized_field_raises(tmp_path, name):
    write_edited_model(tmp_path / "file", *OVERSIZED_FIELDS[name])
    with pytest.raises(ValueError, match=r"limit of \d"):
        ESNModel.load_full(tmp_path / "file")


def test_saving_applies_the_limits_of_loading(tmp_path):
    model = ESNModel(x := reservoir_input(3), ESNLayer(5, 3)(x))
    model.save_full(path := tmp_path / "file", steps=range(10**12))
    model.steps = range(10**12)
    with pytest.raises(ValueError, match="Cannot save.*limit is 1,048,576"):
        model.save_full(path)
    assert ESNModel.load_full(path, return_metadata=True)[1] == {"steps": range(10**12)}
