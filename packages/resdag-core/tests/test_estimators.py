import pickle

import numpy as np
import pytest
import torch

pytest.importorskip("sklearn")

from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from resdag import ESN
from resdag.datasets import lorenz
from resdag.sklearn import ESNClassifier, ESNRegressor


def generate_sinusoids(sequence_count, seed=0):
    """Return noisy sinusoids of random phase and length, their frequencies and class labels."""
    rng = np.random.default_rng(seed)
    frequencies = np.repeat([0.3, 0.8, 1.6], sequence_count // 3)
    times = [np.arange(rng.integers(20, 200)) for _ in frequencies]
    sequences = [
        np.sin(frequency * time + rng.uniform(0, 7)) + 0.1 * rng.normal(size=len(time))
        for frequency, time in zip(frequencies, times, strict=True)
    ]
    return sequences, frequencies, np.repeat(["low", "mid", "high"], sequence_count // 3)


def generate_delay_task(step_count, seed=0):
    X = np.random.default_rng(seed).uniform(-1, 1, (step_count, 2))
    lagged = np.r_[np.zeros((2, 2)), X[:-2]]
    return X, lagged[:, 0] + X[:, 1] ** 2


def test_per_step_regression_matches_ridge_on_features():
    X, y = generate_delay_task(3000)
    regressor = ESNRegressor(30, alpha=0.1, washout=7, seed=0).fit(X, y)
    features = regressor.model_(torch.tensor(X)[None])[0].numpy()
    expected = Ridge(0.1).fit(features[7:], y[7:]).predict(features)
    np.testing.assert_allclose(regressor.predict(X)[7:], expected[7:], atol=1e-9)


def test_selected_alpha_increases_with_noise():
    X, y = generate_delay_task(400)
    noise_free = ESNRegressor(100, seed=0).fit(X, y)
    noisy = ESNRegressor(100, seed=0).fit(X, y + np.random.default_rng(1).normal(size=400))
    assert noisy.alpha_ > 30 * noise_free.alpha_
    assert noise_free.score(*generate_delay_task(400, seed=1)) > 0.9


def test_per_step_targets_support_ragged_and_batched_sequences():
    X, y = zip(
        *(generate_delay_task(step_count, step_count) for step_count in (300, 40, 1500)),
        strict=True,
    )
    regressor = ESNRegressor(100, seed=0).fit(X, y)
    assert regressor.score(X, y) > 0.95
    np.testing.assert_allclose(regressor.predict(X)[1], regressor.predict(X[1]), atol=1e-6)
    batch = np.stack([x[:40] for x in X])
    assert regressor.predict(batch).shape == (3, 40)
    assert regressor.fit(batch, 2 * batch).predict(batch).shape == (3, 40, 2)
    assert regressor.set_params(per_step=False).fit(batch, batch[..., 0]).coef_.shape[0] == 40


def test_per_sequence_classification_and_regression():
    (X, frequencies, labels), (test_sequences, test_frequencies, test_labels) = (
        generate_sinusoids(60),
        generate_sinusoids(30, seed=1),
    )
    classifier = ESNClassifier(50, seed=0).fit(X, labels)
    np.testing.assert_array_equal(classifier.predict(test_sequences), test_labels)
    assert classifier.decision_function(test_sequences).shape == (30, 3)
    assert (
        ESNRegressor(50, seed=0).fit(X, frequencies).score(test_sequences, test_frequencies) > 0.98
    )


def test_state_is_reset_between_sequences():
    X, _, labels = generate_sinusoids(30)
    scores = (classifier := ESNClassifier(50, seed=0).fit(X, labels)).decision_function(X)
    individual_scores = np.concatenate([classifier.decision_function([x]) for x in X])
    np.testing.assert_allclose(individual_scores, scores, atol=1e-8)
    reversed_fit = clone(classifier).fit(X[::-1], labels[::-1])
    np.testing.assert_allclose(reversed_fit.decision_function(X), scores, atol=1e-6)


def test_per_step_classification():
    X, _ = generate_delay_task(600)
    labels = np.roll(X[:, 0], 1) > 0
    classifier = ESNClassifier(50, per_step=True, seed=0).fit(X[:400], labels[:400])
    assert classifier.score(X[400:], labels[400:]) > 0.9
    assert classifier.predict_proba(X[400:])[np.arange(200), labels[400:] * 1].mean() > 0.85
    with pytest.raises(ValueError, match="per_step=False for .cases, time."):
        ESNClassifier().fit(X, labels)


def test_estimators_support_pipelines_cross_validation_and_pickling():
    pipeline = make_pipeline(StandardScaler(), ESNRegressor(60, seed=0))
    assert cross_val_score(pipeline, *generate_delay_task(1200), cv=TimeSeriesSplit(2)).min() > 0.85
    X, _, labels = generate_sinusoids(30)
    classifier = ESNClassifier(30, seed=0)
    assert cross_val_score(classifier, X, labels, cv=2, n_jobs=2).min() > 0.9
    restored = pickle.loads(pickle.dumps(classifier.fit(X, labels)))
    np.testing.assert_array_equal(restored.decision_function(X), classifier.decision_function(X))
    assert repr(clone(ESN(20, seed=3))) == "ESN(reservoir_size=20, seed=3)"


def test_invalid_input_raises_and_preserves_previous_fit():
    X, _, labels = generate_sinusoids(9)
    with pytest.raises(NotFittedError):
        ESNClassifier().predict(X)
    classifier = ESNClassifier(20, seed=0).fit(X, labels)
    expected = classifier.predict(X)
    with pytest.raises(ValueError, match="y must have a target for each"):
        classifier.fit(X, labels[1:])
    with pytest.raises(ValueError, match=r"X\[1\] must contain a value"):
        classifier.fit([X[0], X[1] * np.nan], [0, 1])
    with pytest.raises(ValueError, match="leak_rate"):
        classifier.set_params(leak_rate=3).fit(X, np.arange(9) % 2)
    with pytest.raises(ValueError, match="has 2 features, but ESNClassifier is expecting 1"):
        classifier.predict([np.ones((5, 2))])
    with pytest.raises(ValueError, match="list or 3-D array"):
        classifier.predict(np.ones((5, 1)))
    np.testing.assert_array_equal(classifier.predict(X), expected)


@pytest.mark.parametrize("settings", [{}, {"washout": 50}, {"washout": 0}, {"leak_rate": 0.1}])
def test_predictions_from_a_reset_state_stay_accurate(settings):
    series = lorenz(1600, seed=0, dtype=torch.float64)[0].numpy()
    X, y = series[:, :1], series[:, 2]
    regressor = ESNRegressor(80, seed=0, **settings).fit(X[:1200], y[:1200])
    for start in (1200, 1250, 1300):
        assert regressor.score(X[start:], y[start:]) > 0.8
