import numpy as np
import pytest

from resdag._data.digests import TrainingDigests

GENERATORS = {
    "continuous": lambda rng, length: rng.normal(size=(length, 2)),
    "binary": lambda rng, length: rng.integers(0, 2, (length, 1)) * 1.0,
    "intermittent": lambda rng, length: rng.poisson(0.1, (length, 1)) * 1.0,
    "gaps": lambda rng, length: rng.choice([np.nan, *rng.normal(size=5)], (length, 1)),
}


@pytest.mark.parametrize("generate", GENERATORS.values(), ids=GENERATORS)
def test_training_rows_are_found_in_slices_but_not_in_unrelated_series(generate):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        series = generate(rng, 1000)
        digests = TrainingDigests.from_runs([generate(rng, 50), series[100:700]])
        assert digests.find_training_rows(series) == [range(100, 700)]
        assert digests.find_training_rows(series[403:]) == [range(297)]
        assert digests.find_training_rows(series[150:500]) == [range(350)]
        assert digests.find_training_rows(series[700:]) == []
        assert digests.find_training_rows(generate(rng, 1000)) == []


def test_training_rows_are_found_after_rounding_and_a_few_edits():
    series = np.random.default_rng(0).normal(size=(100_000, 1))
    digests = TrainingDigests.from_runs([series[:90_000]])
    assert len(digests.windows) < 520
    edited = series.astype(np.float32).astype(np.float64)
    edited[::97] = np.nan
    assert digests.find_training_rows(edited) == [range(90_000)]


@pytest.mark.parametrize("period", [1, 7, 12])
def test_continuation_of_periodic_data_is_not_training_data(period):
    series = np.arange(600.0)[:, None] % period
    assert TrainingDigests.from_runs([series[:300]]).find_training_rows(series) == [range(300)]


def test_shortest_run_sets_the_window_length():
    series = np.random.default_rng(0).normal(size=(9, 1))
    assert TrainingDigests.from_runs([series[:5]]).find_training_rows(series) == [range(5)]
