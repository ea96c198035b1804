import numpy as np
import pytest

from resdag._data.origins import Origins


@pytest.mark.parametrize("seed", range(10))
def test_windows_and_baselines_match_reference_loop(seed):
    rng = np.random.default_rng(seed)
    runs = [rng.normal(size=(length, 2)) for length in rng.integers(9, 30, 3)]
    season, horizon = rng.integers(1, 9, 2)
    origins = Origins.from_runs([np.arange(season, len(run)) for run in runs]).select_evenly(7)
    windows = origins.extract_windows(runs, 0, horizon, np.nan)
    baselines = origins.repeat_last_season(runs, season, horizon)
    for (run_index, start), window, baseline in zip(origins, windows, baselines, strict=True):
        rows = [*runs[run_index], *[[np.nan] * 2] * horizon]
        np.testing.assert_array_equal(window, rows[start : start + horizon])
        np.testing.assert_array_equal(
            baseline, np.resize(rows[start - season : start], (horizon, 2))
        )
