"""An edit to a sparse weight has the effect that it has on a dense one, or raises."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from resdag import ESNLayer, ESNModel, reservoir_input
from resdag.weights import source

INPUTS = torch.randn(1, 6, 2, generator=torch.Generator().manual_seed(0))


def build_model():
    x = reservoir_input(2)
    return ESNModel(x, ESNLayer(24, 2, seed=0)(x))


def get_cell(model):
    return next(iter(model.reservoirs().values())).cell


def run_from_zero_state(model):
    model.reset_reservoirs()
    return model(INPUTS.to(get_cell(model).weight_hh.dtype)).float()


@pytest.fixture
def sparse_model(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(source, "MAX_DENSE_SIZE", 8)
        return build_model()


def assert_edit_matches_dense(sparse_model, edit):
    assert get_cell(sparse_model).weight_hh.is_sparse
    dense_model, before = build_model(), run_from_zero_state(sparse_model)
    for model in (sparse_model, dense_model):
        edit(get_cell(model))
    expected = run_from_zero_state(dense_model)
    assert not torch.allclose(expected, before, atol=1e-3)
    torch.testing.assert_close(run_from_zero_state(sparse_model), expected)


def edit_earlier_aliases(cell):
    weight = cell.weight_hh
    aliases = weight.data, weight.detach().data, cell.state_dict()["weight_hh"]
    values = weight.values() if weight.is_sparse else weight
    weight.mul_(0.9)
    values.mul_(0.9)
    weight.add_(weight.t().clone())  # changes the indices
    for alias in aliases:
        alias.mul_(0.8)


def replace_and_restore_data(cell):
    original = cell.weight_hh.data
    cell.weight_hh.data = original * 3
    cell.weight_hh.mul_(0)  # does not change `original`
    cell.weight_hh.data = original
    original.mul_(0.5)


def edit_assigned_parameter(cell):
    cell.weight_hh = parameter = nn.Parameter(cell.weight_hh.t(), requires_grad=False)
    parameter.data.mul_(0.5)


@pytest.mark.parametrize(
    "edit",
    [
        lambda cell: cell.weight_hh.data.mul_(0.1),
        lambda cell: cell.weight_hh.data.zero_(),
        lambda cell: torch.inference_mode()(lambda: cell.weight_hh.zero_())().mul_(2),
        lambda cell: cell.weight_hh.detach().add_(cell.weight_hh.t().clone()),
        lambda cell: torch.detach(cell.weight_hh).__imul__(0.1),
        lambda cell: cell.state_dict()["weight_hh"].copy_(cell.weight_hh * 0.1),
        lambda cell: torch.mul(cell.weight_hh, 0.1, out=cell.weight_hh.data),
        edit_earlier_aliases,
        replace_and_restore_data,
        edit_assigned_parameter,
    ],
)
def test_edit_matches_dense_weight(sparse_model, edit):
    assert_edit_matches_dense(sparse_model, edit)


def test_edit_of_a_row_or_transpose_raises(sparse_model):
    weight = get_cell(sparse_model).weight_hh
    for view in (weight[0], weight.T, weight.data.t(), next(iter(weight))):
        with pytest.raises(RuntimeError, match="is a copy"):
            view.mul_(0.5)
        view.clone().mul_(0.5)
    assert weight.to_dense().equal(get_cell(build_model()).weight_hh)


def test_copies_are_independent_and_editable(sparse_model, tmp_path):
    expected = run_from_zero_state(sparse_model)
    sparse_model.save_full(tmp_path / "model")
    sparse_model.save(tmp_path / "weights")
    torch.save(sparse_model.state_dict(), buffer := io.BytesIO())
    copies = [copy.deepcopy(sparse_model) for _ in range(3)]
    copies[0].load(tmp_path / "weights")
    copies[1].load_state_dict(torch.load(io.BytesIO(buffer.getvalue())), assign=True)
    copies[2].double().float()
    copies += [pickle.loads(pickle.dumps(sparse_model)), ESNModel.load_full(tmp_path / "model")]
    for model in copies:
        assert isinstance(get_cell(model).weight_hh, nn.Parameter)
        assert_edit_matches_dense(model, lambda cell: cell.weight_hh.data.mul_(0.1))
    torch.testing.assert_close(run_from_zero_state(sparse_model), expected)


def test_sparse_model_is_fused_after_edits_and_loading(sparse_model, tmp_path):
    assert sparse_model.explain().startswith("fused")
    get_cell(sparse_model).weight_hh.data.mul_(0.5)
    assert sparse_model.explain().startswith("fused")
    sparse_model.save_full(tmp_path / "model")
    assert ESNModel.load_full(tmp_path / "model").explain().startswith("fused")
