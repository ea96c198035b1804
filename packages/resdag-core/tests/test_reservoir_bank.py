import numpy as np
import pandas as pd
import pytest

pytest.importorskip("sklearn")

from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import recall_score

from resdag.sklearn import ESNClassifier, ESNRegressor, ESNTransformer, bank, casewise


def generate_cases(count, seed=0, positive_fraction=0.5, amplitude=1.0, length=30):
    """Return `(cases, time)` noise, to which the positive cases add a sinusoid of random phase."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) < positive_fraction * count
    signals = np.sin(0.7 * np.arange(length) + rng.uniform(0, 7, (count, 1)))
    return rng.normal(size=(count, length)) + amplitude * labels[:, None] * signals, labels


@pytest.mark.parametrize("width", [1, 3, 40])
def test_kernel_matches_numpy_reference(width, monkeypatch):
    rng = np.random.default_rng(width)
    X = [rng.normal(size=(length, width)) for length in [1, 2, 3, *rng.integers(4, 90, 18)]]
    training, transformer = (
        [x + rng.normal(size=x.shape) for x in X],
        ESNTransformer(10, 20, seed=0),
    )
    compiled = transformer.fit(training).transform(X)
    monkeypatch.setattr(bank, "is_jit_enabled", lambda: False)
    # Rounding decides the few comparisons in which a state equals its threshold.
    assert np.isclose(compiled, transformer.fit(training).transform(X), atol=1e-4).mean() > 0.999


def test_features_match_a_scalar_loop():
    X = np.random.default_rng(0).normal(size=(4, 40))
    transformer = ESNTransformer(1, 3, seed=0).fit(X[1:])
    fitted, state, states = transformer._bank, np.zeros(3), []
    for value in (X[0] - X[1:].mean()) / X[1:].std():
        drive = fitted.input_weights[0, :, 0] * value
        states.append(
            state := np.clip(fitted.recurrent_weights[0] * np.r_[0, state[:-1]] + drive, -1, 1)
        )
    features = dict(
        zip(transformer.get_feature_names_out(), transformer.transform(X[:1])[0], strict=True)
    )
    for unit, (values, threshold) in enumerate(
        zip(np.transpose(states), fitted.thresholds[0], strict=True)
    ):
        runs = "".join(np.where(is_above := values > threshold, "x", " ")).split()
        expected = {
            "fraction": is_above.mean(),
            "fraction_in_quarter2": is_above[10:20].sum() / 40,
            "run_length": is_above.sum() / (len(runs) + 0.5),
            "excess": (values - threshold)[is_above].sum() / max(1, is_above.sum()),
            "maximum": values.max(),
            "last": values[-1],
        }
        for name, value in expected.items():
            assert features[f"reservoir0_unit{unit}_{name}"] == pytest.approx(value, abs=1e-5)


def test_scores_do_not_depend_on_the_layout_order_or_unit():
    (X, y), (test, _) = generate_cases(24), generate_cases(8, seed=1)
    expected = ESNClassifier(per_step=False, seed=0).fit(X, y).decision_function(test)
    for convert, options in [
        (lambda x: x[..., None], {}),
        (lambda x: x[:, None], {"channels_first": True}),
        (lambda x: [pd.DataFrame({"value": row}) for row in x], {}),
        (lambda x: np.pad(x, ((0, 0), (0, 5)), constant_values=np.nan)[..., None], {}),
    ]:
        classifier = ESNClassifier(seed=0, **options).fit(convert(X[::-1]), y[::-1])
        np.testing.assert_allclose(classifier.decision_function(convert(test)), expected, atol=1e-6)
    classifier = ESNClassifier(per_step=False, seed=0).fit(1e-9 * X + 3e-9, y)
    np.testing.assert_allclose(
        classifier.decision_function(1e-9 * test + 3e-9), expected, atol=0.05
    )
    with pytest.raises(ValueError, match="channels_first=False"):
        ESNClassifier().fit(X[:, None], y)


def test_gaps_are_interpolated_and_an_absent_channel_takes_its_mean():
    X = np.random.default_rng(0).normal(size=(6, 20, 2))
    transformer, gapped, filled = ESNTransformer(5, 4, seed=0).fit(X), X[:1].copy(), X[:1].copy()
    gapped[0, 5, 0] = gapped[0, :, 1] = np.nan
    filled[0, 5, 0], filled[0, :, 1] = X[0, [4, 6], 0].mean(), X[..., 1].mean()
    np.testing.assert_allclose(
        transformer.transform(gapped), transformer.transform(filled), atol=1e-5
    )


def test_fill_value_in_one_training_case_does_not_hide_the_signal():
    X, y = generate_cases(80, amplitude=3)
    X[3, 7] = 1e36
    assert ESNClassifier(per_step=False, seed=0).fit(X[:50], y[:50]).score(X[50:], y[50:]) > 0.9


def test_one_informative_channel_among_many_is_found():
    signal, y = generate_cases(120, amplitude=3)
    X = np.random.default_rng(1).normal(size=(120, 30, 40))
    X[..., 17] = signal
    assert ESNClassifier(seed=0).fit(X[:80], y[:80]).score(X[80:], y[80:]) > 0.9


def test_rare_class_is_predicted_with_calibrated_probabilities():
    (X, y), (test, truth) = (generate_cases(n, n, 0.05) for n in (400, 1500))
    classifier = ESNClassifier(per_step=False, seed=0).fit(X, y)
    probabilities = classifier.predict_proba(test)[:, 1]
    assert probabilities.mean() == pytest.approx(0.05, abs=0.02)
    assert truth[probabilities > 0.3].mean() == pytest.approx(
        probabilities[probabilities > 0.3].mean(), abs=0.2
    )
    assert recall_score(truth, probabilities > 0.5) > 0.1
    assert (
        recall_score(truth, classifier.set_params(class_weight="balanced").fit(X, y).predict(test))
        > 0.7
    )


@pytest.mark.parametrize("alpha", [1e-12, 1e3])
def test_bank_is_accurate_at_an_extreme_alpha(alpha):
    X, y = generate_cases(140, amplitude=3)
    assert (
        ESNClassifier(alpha=alpha, per_step=False, seed=0)
        .fit(X[:100], y[:100])
        .score(X[100:], y[100:])
        > 0.9
    )


def test_random_labels_give_uncertain_probabilities():
    X, y = generate_cases(200, amplitude=0)
    probabilities = (
        ESNClassifier(per_step=False, seed=0).fit(X[:100], y[:100]).predict_proba(X[100:])
    )
    assert probabilities.max(1).mean() < 0.65


def test_one_case_of_each_class_is_enough():
    X = np.sin(np.array([[0.2], [0.6], [1.5]]) * np.arange(50))
    classifier = ESNClassifier(per_step=False, seed=0).fit(X, list("abc"))
    assert classifier.predict_proba(np.roll(X, 1, 1)).diagonal().min() > 0.8


@pytest.mark.parametrize("max_dual_cases", [2048, 10])
def test_single_reservoir_matches_weighted_ridge(max_dual_cases, monkeypatch):
    monkeypatch.setattr(casewise, "_MAX_DUAL_CASES", max_dual_cases)
    X, _ = generate_cases(60)
    y, weights = X[:, -3:].sum(1), np.random.default_rng(0).uniform(0.1, 3, 60)
    regressor = ESNRegressor(12, alpha=0.1, seed=0).fit(X[..., None], y, weights)
    features = regressor._extractor.compute_features(X[..., None]).T
    assert regressor.model_.output_shape[-1] == 13
    expected = Ridge(0.1).fit(features, y, weights).predict(features)
    np.testing.assert_allclose(regressor.predict(X[..., None]), expected, atol=1e-8)


def test_selected_alpha_matches_leave_one_out_search():
    X, _ = generate_cases(40)
    y = X[:, -3:].sum(1) + X[:, 0]
    regressor = ESNRegressor(12, seed=0).fit(X[..., None], y)
    features = regressor._extractor.compute_features(X[..., None]).T
    assert (
        regressor.alpha_ == RidgeCV(np.logspace(-10, 4, 29), gcv_mode="svd").fit(features, y).alpha_
    )


@pytest.mark.parametrize("limit", ["_MAX_UNSKETCHED_CASES", "_MAX_DUAL_CASES"])
def test_sketched_and_streamed_fits_are_accurate(limit, monkeypatch):
    for name, value in {limit: 100, "_STREAMED_SKETCH_SIZE": 211, "_FIT_BLOCK_SIZE": 48}.items():
        monkeypatch.setattr(casewise, name, value)
    X, y = generate_cases(400, amplitude=2)
    classifier = ESNClassifier(per_step=False, seed=0).fit(X[:250], y[:250])
    assert classifier.predict_proba(X[250:])[np.arange(150), y[250:] * 1].mean() > 0.9


def test_bank_regresses_several_outputs():
    rng = np.random.default_rng(0)
    y = rng.uniform([0.3, 1], [1.2, 2], (140, 2))
    X = [b * np.sin(a * np.arange(rng.integers(40, 60)) + rng.uniform(0, 7)) for a, b in y]
    assert ESNRegressor(seed=0).fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.98


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({}, [-1.0] + [1] * 7, "sample_weight must be non-negative"),
        ({}, [np.nan] * 8, "sample_weight must not contain NaN"),
        ({"class_weight": {True: -1}}, None, "class_weight must be"),
        ({"class_weight": "balance"}, None, "class_weight"),
    ],
)
def test_invalid_weights_raise(options, weights, message):
    with pytest.raises(ValueError, match=message):
        ESNClassifier(per_step=False, **options).fit(*generate_cases(8), weights)
