"""The stored names are declared, and are independent of Python names."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from resdag import (
    ESN,
    ESNLayer,
    ESNModel,
    ReservoirFeatureExtractor,
    layers,
    models,
    reservoir_input,
)
from resdag.storage import container, schema

FORMATS_DIRECTORY = Path(__file__).parent / "formats"


def iterate_stored_objects(entry):
    """Yield `(stored class name, encoded state)` for each of resdag's objects in a document."""
    match entry:
        case ["first", _, "object", str(name), ["dict", *pairs]] if name.startswith("resdag:"):
            yield name.removeprefix("resdag:"), dict(pairs)
    for child in entry if isinstance(entry, list) else ():
        yield from iterate_stored_objects(child)


def read_stored_fields(path):
    fields_by_class = {}
    for name, state in iterate_stored_objects(container.read_container(path)[0]["content"]):
        tables = ["_parameters", "_buffers"] + ["_modules"] * (name != "ESNModel")
        fields = {key for table in tables for key, _ in state.get(table, ["dict"])[1:]}
        fields_by_class[name] = fields | state.keys() - vars(nn.Module()).keys()
    return fields_by_class


@pytest.mark.parametrize("name", ["1-catalogue", "1-model", "1-esn", "2-model", "2-esn"])
def test_released_and_resaved_files_have_only_declared_fields(name, tmp_path):
    ESNModel.load_full(FORMATS_DIRECTORY / f"{name}.resdag").save_full(tmp_path / "model")
    fields_by_class = read_stored_fields(FORMATS_DIRECTORY / f"{name}.resdag")
    assert len(fields_by_class) > 4
    resaved_fields = read_stored_fields(tmp_path / "model")
    assert resaved_fields.keys() == fields_by_class.keys()
    for class_name, fields in fields_by_class.items():
        declared_fields = schema.get_declared_fields(cls := schema.CLASSES[class_name])
        assert fields <= resaved_fields[class_name] <= declared_fields, class_name
        # A field that was added after the release requires a class-level default.
        added = schema.convert_to_attributes(cls, dict.fromkeys(declared_fields - fields))
        assert all(hasattr(cls, attribute) for attribute in added), class_name


def test_new_objects_have_the_declared_fields(tmp_path):
    """This fails if an attribute is added or renamed without a change to the schema."""
    x, series = reservoir_input(2), torch.randn(1, 30, 2)
    outputs = [
        layers.BaseReservoirLayer(
            cell,
            *[] if issubclass(cell, layers.DelayCell | layers.LegendreCell) else [4],
            feedback_size=2,
        )(x)
        for cell in layers.cells.BY_NAME.values()
    ]
    readouts = [cls(2, 2) for name, cls in layers.readouts.BY_NAME.items() if name != "sklearn"]
    outputs += [readout.fit(series, series)(x) for readout in readouts]
    others = [layers.Select([0]), layers.Power(), layers.Standardize(0, 1), layers.Delay(2)]
    outputs += [layer(x) for layer in others] + [layers.Average()(x, x * 2).tanh()]
    outputs.append(ReservoirFeatureExtractor(4, 2, stateful=True)(x))
    time = np.arange(90)
    seasonal = (50 + 0.3 * time) * (1 + 0.3 * np.sin(time * np.pi / 6))
    class_names = set()
    for model in (
        ESNModel(x, outputs),
        models.parallel_esn(4, 4, 2, 1),
        ESN(8, seed=0).fit(seasonal).model,
    ):
        model.save_full(tmp_path / "model")
        for class_name, fields in read_stored_fields(tmp_path / "model").items():
            assert fields == schema.get_declared_fields(schema.CLASSES[class_name]), class_name
            class_names.add(class_name)
    assert len(class_names) > 40


def test_a_renamed_class_and_attribute_read_and_write_the_same_file(tmp_path, monkeypatch):
    def build_model(layer):
        return ESNModel(x := reservoir_input(3), layer(x))

    original = build_model(layers.Select([2, 0]))
    original.save_full(tmp_path / "full")
    original.save(tmp_path / "weights")
    monkeypatch.setattr(schema, "CLASSES", dict(schema.CLASSES))
    monkeypatch.setattr(schema, "CLASS_NAMES", dict(schema.CLASS_NAMES))

    @schema.stored_as("Select", indices="units")
    class Renamed(nn.Module):
        def __init__(self, indices):
            super().__init__()
            self.indices = indices

        def forward(self, x):
            return x[..., self.indices]

    assert ESNModel.load_full(tmp_path / "full").Select_1.indices == [2, 0]
    (renamed := build_model(Renamed([2, 0]))).load(tmp_path / "weights")
    renamed.save_full(tmp_path / "again")
    assert (
        container.read_container(tmp_path / "again")[0]
        == container.read_container(tmp_path / "full")[0]
    )
    with pytest.raises(ValueError, match="Select_1.units"):
        build_model(Renamed([1, 0])).load(tmp_path / "weights")


def test_weights_and_an_esn_of_format_version_2_forecast_the_same():
    model = models.parallel_esn(40, 3, 1, 1, seed=1, dtype=torch.float64)
    metadata = model.load(FORMATS_DIRECTORY / "2-weights.resdag")
    torch.testing.assert_close(model.forecast(metadata["series"], horizon=10), metadata["forecast"])
    esn = ESN.load(FORMATS_DIRECTORY / "2-esn.resdag")
    np.testing.assert_allclose([esn.forecast(12), *esn.forecast_interval(12)], metadata["esn"])


def test_a_lambda_is_compared_only_within_one_python_version(tmp_path):
    def build_model(activation):
        return ESNModel(x := reservoir_input(1), ESNLayer(4, 1, activation=activation)(x))

    (saved := build_model(lambda x: x * 2)).save(path := tmp_path / "weights")
    other = build_model(lambda x: x + 2)
    with pytest.raises(ValueError, match="activation"):
        other.load(path)
    document, tensors = container.read_container(path)
    text = json.dumps(document).replace('["python", "3.', '["python", "2.')
    container.write_container(
        path, json.loads(text), {key: x.clone() for key, x in tensors.items()}
    )
    other.load(path)
    assert torch.equal(other.ESNLayer_1.weight_hh, saved.ESNLayer_1.weight_hh)
    with pytest.raises(ValueError, match="activation"):
        build_model("tanh").load(path)
