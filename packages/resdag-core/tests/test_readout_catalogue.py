"""The online, elastic-net and scikit-learn readouts."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

from resdag import ESNLayer, ESNModel, ESNTrainer, RidgeReadoutLayer, datasets, reservoir_input
from resdag.layers import (
    ElasticNetReadoutLayer,
    LMSReadoutLayer,
    RLSReadoutLayer,
    ScaledRidgeReadoutLayer,
    SklearnReadoutLayer,
    readouts,
)

pytestmark = pytest.mark.usefixtures("float64")


def make_linear_data(row_count=200, feature_count=6):
    x = torch.randn(row_count, feature_count) + 3
    return x, x @ torch.randn(feature_count, 2) + 5 + 0.1 * torch.randn(row_count, 2)


def make_reservoir_data(size=100, row_count=1500):
    """Return nearly collinear features and their targets."""
    series = datasets.lorenz(row_count + 101, seed=0) / 20
    return ESNLayer(size, 3, seed=0)(series)[0, 100:-1], series[0, 101:]


def fit_row_by_row(layer, *columns):
    for row in zip(*columns, strict=True):
        layer.partial_fit(*row)
    return layer


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("alpha", [1e-12, 1e-6, 10.0])
def test_rls_without_forgetting_equals_ridge(alpha, bias):
    x, y = make_reservoir_data(row_count=400)
    weights = torch.rand(400).where(torch.arange(400) % 7 > 0, 0)
    ridge = RidgeReadoutLayer(100, 3, bias, alpha=alpha).fit(x, y, weights)
    batch_fitted = RLSReadoutLayer(100, 3, bias, alpha=alpha).fit(x, y, weights)
    for rls in (
        batch_fitted,
        fit_row_by_row(RLSReadoutLayer(100, 3, bias, alpha=alpha), x, y, weights),
    ):
        assert_close(rls(x), ridge(x), rtol=0, atol=1e-8)
        assert (rls.weight - ridge.weight).norm() < 1e-5 * ridge.weight.norm()


@pytest.mark.parametrize("forgetting", [0.8, 0.99])
def test_forgetting_equals_exponential_sample_weights(forgetting):
    x, y = make_linear_data()
    ridge = RidgeReadoutLayer(6, 2).fit(x, y, forgetting ** torch.arange(199.0, -1, -1))
    assert_close(
        RLSReadoutLayer(6, 2, forgetting=forgetting).fit(x, y)(x), ridge(x), rtol=0, atol=1e-5
    )


def test_forgetting_tracks_target_change_and_is_stable_for_constant_features():
    x, y = make_linear_data(20_000)
    x[:, 4], x[:, 5] = 1.0, x[:, 0]
    y = torch.cat([x[:19_000, :2], -x[19_000:, :2]])
    rls = RLSReadoutLayer(6, 2, forgetting=0.95).fit(x, y)
    assert_close(rls(x[-50:]), y[-50:], rtol=0, atol=1e-5)
    assert rls.weight.abs().max() < 1.01


@pytest.mark.parametrize("normalized", [True, False])
def test_lms_matches_reference_loop(normalized):
    (x, y), sample_weight = make_linear_data(), torch.rand(200)
    weights, rate = torch.zeros(7, 2), 0.5 if normalized else 0.005
    for row, target, w in zip(torch.cat([x, torch.ones(200, 1)], 1), y, sample_weight, strict=True):
        weights += w * rate * row.outer(target - row @ weights) / (row @ row if normalized else 1)
    lms = LMSReadoutLayer(6, 2, learning_rate=rate, normalized=normalized)
    for fitted in (
        copy.deepcopy(lms).fit(x, y, sample_weight),
        fit_row_by_row(lms, x, y, sample_weight),
    ):
        assert_close(fitted.weight.T, weights[:6])
        assert_close(fitted.bias, weights[6])


def test_lms_continues_from_loaded_weights_at_a_new_rate():
    x, y = make_linear_data()
    lms, loaded = LMSReadoutLayer(6, 2).fit(x, y), LMSReadoutLayer(6, 2, learning_rate=1.0)
    loaded.load_state_dict(lms.state_dict())
    lms.learning_rate = 1.0
    assert_close(loaded.partial_fit(x[0], y[0]).weight, lms.partial_fit(x[0], y[0]).weight)
    assert_close(lms(x[0]), y[0])  # a full normalised step removes the error
    assert_close(lms.partial_fit(x[1], y[1], 50.0)(x[1]), y[1])


ONLINE_FACTORIES = [
    lambda n: RLSReadoutLayer(n, 2, forgetting=0.99),
    lambda n: LMSReadoutLayer(n, 2),
]


@pytest.mark.parametrize("build_readout", ONLINE_FACTORIES, ids=["rls", "lms"])
def test_trainer_passes_batch_rows_in_time_order(build_readout):
    x, y, symbol = torch.randn(3, 400, 600), torch.randn(3, 400, 2), reservoir_input(600)
    ESNTrainer(ESNModel(symbol, (trained := build_readout(600))(symbol))).fit(None, x, y)
    rows = [part.transpose(0, 1).flatten(0, 1) for part in (x, y)]
    assert_close(trained.weight, build_readout(600).fit(*rows).weight)


@pytest.mark.parametrize("build_readout", ONLINE_FACTORIES, ids=["rls", "lms"])
def test_extra_dimensions_are_flattened_in_time_order(build_readout):
    x, y, weights = torch.randn(2, 30, 4, 6), torch.randn(2, 30, 4, 2), torch.rand(2, 30)
    rows = [
        part.transpose(0, 1).flatten(0, 2) for part in (x, y, weights[..., None].expand(2, 30, 4))
    ]
    assert_close(build_readout(6).fit(x, y, weights).weight, build_readout(6).fit(*rows).weight)


@pytest.mark.parametrize("build_readout", ONLINE_FACTORIES, ids=["rls", "lms"])
def test_single_row_update_is_in_place_and_atomic(build_readout):
    x, y = make_linear_data()
    layer = build_readout(6).fit(x[:100], y[:100])
    statistics = layer.statistics
    for invalid_row in (x[0] * torch.nan, x[0, :5]):
        with pytest.raises(ValueError):
            layer.partial_fit(invalid_row, y[0])
    assert fit_row_by_row(layer, x[100:], y[100:]).statistics is statistics
    assert_close(layer.weight, build_readout(6).fit(x, y).weight)


@pytest.mark.parametrize("bias", [True, False])
def test_scaled_ridge_is_ridge_on_standardised_features(bias):
    x, y = make_linear_data()
    scale = (x - bias * x.mean(0)).square().mean(0).sqrt()
    expected = RidgeReadoutLayer(6, 2, bias, alpha=30).fit(x / scale, y)(x / scale)
    constant = torch.full((200, 1), 0.1 * bias)
    x = torch.cat([x * torch.logspace(-9, 9, 6), constant], 1)
    assert_close(ScaledRidgeReadoutLayer(7, 2, bias, alpha=30).fit(x, y)(x), expected)


def test_lms_divergence_raises():
    with pytest.raises(ValueError, match="diverged"):
        LMSReadoutLayer(6, 2, normalized=False).fit(*make_linear_data(2000))


@pytest.mark.parametrize(("alpha", "l1"), [(0, 1e-2), (1e-6, 1e-3), (1.0, 5.0), (1e-6, 1e9)])
def test_elastic_net_satisfies_optimality_conditions(alpha, l1):
    x, y = make_reservoir_data()
    x[:, 0], x[:, 1] = 0, x[:, 2]
    readout = ElasticNetReadoutLayer(100, 3, alpha=alpha, l1=l1).fit(x, y)
    errors, weights = y - readout(x), readout.weight.T
    subgradient = (2 * (x - x.mean(0)).T @ errors - 2 * alpha * weights) / l1
    assert (weights == 0).sum() > 100
    assert subgradient.abs().max() < 1 + 1e-4
    assert_close(subgradient[weights != 0], weights[weights != 0].sign(), rtol=0, atol=1e-4)
    assert errors.mean(0).abs().max() < 1e-12


@pytest.mark.parametrize("bias", [True, False])
def test_elastic_net_matches_sklearn(bias):
    linear_model, (x, y) = pytest.importorskip("sklearn.linear_model"), make_linear_data()
    reference = linear_model.ElasticNet(
        0.5, l1_ratio=0.8, fit_intercept=bias, tol=1e-14, max_iter=10**5
    )
    readout = ElasticNetReadoutLayer(6, 2, bias, alpha=200 * 0.5 * 0.2, l1=400 * 0.5 * 0.8).fit(
        x, y
    )
    assert_close(readout.weight, torch.tensor(reference.fit(x.numpy(), y.numpy()).coef_))


def test_sklearn_ridge_forecast_matches_ridge_readout():
    linear_model, series = (
        pytest.importorskip("sklearn.linear_model"),
        datasets.lorenz(600, seed=0) / 20,
    )
    estimator, forecasts = linear_model.Ridge(1e-3), []
    for readout in (SklearnReadoutLayer(40, 3, estimator), RidgeReadoutLayer(40, 3, alpha=1e-3)):
        model = ESNModel(x := reservoir_input(3), readout(ESNLayer(40, 3, seed=0)(x)))
        ESNTrainer(model).fit(series[:, :50], series[:, 50:-1], series[:, 51:])
        forecasts.append(model.forecast(series, horizon=20))
    assert_close(*forecasts, rtol=0, atol=1e-6)
    assert not hasattr(estimator, "coef_")


def test_sklearn_readout_supports_single_output_regressors():
    svm, (x, y) = pytest.importorskip("sklearn.svm"), make_linear_data()
    expected = torch.tensor(svm.SVR().fit(x.numpy(), y[:, 0].numpy()).predict(x.numpy()))
    for target_count in (1, 2):
        readout = SklearnReadoutLayer(6, target_count, svm.SVR()).fit(x, y[:, :target_count])
        assert_close(readout(x)[:, 0], expected)
    assert readout(x * torch.nan).isnan().all()
    with pytest.raises(RuntimeError, match="No gradient"):
        readout(x.requires_grad_())
    with pytest.raises(TypeError, match="regressor"):
        SklearnReadoutLayer(6, 1, svm.SVC())


def build_readout(name, /, *sizes, **options):
    if name == "sklearn":
        from sklearn.linear_model import LinearRegression

        options["estimator"] = LinearRegression()
    return readouts.BY_NAME[name](*sizes, **options)


@pytest.mark.parametrize("name", readouts.BY_NAME)
def test_frozen_readout_has_generic_weights_and_preserves_the_global_generator(name):
    rng_state = torch.get_rng_state()
    first, second = (build_readout(name, 100, 4, name=key).weight for key in "ab")
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert first.std() == pytest.approx(0.1 / 3**0.5, rel=0.1)
    assert (first != second).all()


def test_trainable_readout_is_initialized_like_linear():
    readout = RidgeReadoutLayer(5, 2, trainable=True)
    torch.manual_seed(0)
    assert_close(list(readout.parameters()), list(nn.Linear(5, 2).parameters()))
    readout.fit(torch.randn(9, 5), torch.randn(9, 2)).reset_parameters()
    assert not readout.is_fitted


@pytest.mark.parametrize("name", readouts.BY_NAME)
def test_readout_accepts_arrays_and_one_dimensional_targets(name):
    features = np.random.default_rng(0).normal(size=(300, 3))[::-1]
    targets = features @ [1.0, -2.0, 0.5] + 3
    readout = build_readout(name, 3, 1, dtype=torch.float32).fit(features, targets)
    np.testing.assert_allclose(readout(features), targets[:, None], atol=1e-3)
    with pytest.raises(ValueError, match=r"targets \(300, 2\)"):
        build_readout(name, 3, 2).fit(features, targets)


@pytest.mark.parametrize("name", ["ridge", "rls"])
@pytest.mark.parametrize(
    "reparametrize",
    [
        lambda readout: prune.l1_unstructured(readout, "weight", 0.5),
        lambda readout: prune.identity(readout, "bias"),
        lambda readout: parametrize.register_parametrization(readout, "weight", nn.Tanh()),
    ],
)
def test_fit_of_a_reparametrized_readout_raises_and_changes_nothing(name, reparametrize):
    x = torch.randn(1, 20, 2)
    reparametrize(readout := build_readout(name, 2, 2).fit(x, x))
    model = ESNModel(symbol := reservoir_input(2), readout(symbol))
    expected = readout(x), copy.deepcopy(readout.statistics.mean)
    for fit in (readout.fit, readout.partial_fit, lambda x, y: ESNTrainer(model).fit(None, x, y)):
        with pytest.raises(ValueError, match="pruned or parametrized"):
            fit(x, -x)
    assert_close((readout(x), readout.statistics.mean), expected)
