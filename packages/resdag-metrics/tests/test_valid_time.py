import math
import statistics

import numpy as np
import pytest
import torch

from resdag import metrics
from resdag.metrics import valid_prediction_time

TRUTH = torch.tensor([1.0, -1.0], dtype=torch.float64).repeat(10)[None, :, None]  # std is 1


def make_pair_with_error_from(*steps):
    """Return `(pred, truth)`, where batch member `i` has an error of 1 from `steps[i]` on."""
    truth = TRUTH.expand(len(steps), -1, -1)
    return truth + (torch.arange(20) >= torch.tensor(steps)[:, None])[..., None], truth


def test_unit_conversions_and_tabulated_exponents():
    assert metrics.lyapunov_time(0.5) == 2
    assert metrics.steps_per_lyapunov_time(0.02, 0.5) == 100
    assert metrics.steps_to_lyapunov(357, 0.02, 0.9056) == pytest.approx(6.47, abs=0.005)
    steps = metrics.lyapunov_to_steps(np.float32(6.47), 0.02, 0.9056)
    assert (steps, type(steps)) == (357, int)
    assert metrics.lyapunov_to_steps(1.7, 1, 1) == 2
    assert metrics.CANONICAL_LAMBDA_MAX == {"lorenz": 0.9056, "rossler": 0.0714}
    assert metrics.MACKEY_GLASS_LAMBDA == {17: 0.0051, 23: 0.0097, 30: 0.0071}


@pytest.mark.parametrize("invalid_value", [0, -1, math.nan, math.inf])
def test_dt_and_exponent_must_be_positive_and_finite(invalid_value):
    with pytest.raises(ValueError, match="lambda_max"):
        metrics.lyapunov_time(invalid_value)
    for name in ("dt", "lambda_max"):
        options = {"dt": 1, "lambda_max": 1, name: invalid_value}
        for function, *args in [
            (metrics.steps_per_lyapunov_time,),
            (metrics.steps_to_lyapunov, 1),
            (metrics.lyapunov_to_steps, 1),
            (valid_prediction_time, TRUTH, TRUTH),
        ]:
            with pytest.raises(ValueError, match=name):
                function(*args, **options)


@pytest.mark.parametrize("seed", range(12))
def test_valid_time_matches_reference_loop(seed):
    rng = np.random.default_rng(seed)
    batch, width = rng.integers(1, 6, 2)
    units = 10 ** rng.uniform(-6, 6, width)
    truth = units * rng.normal(3, 1, (batch, 40, width))
    pred = truth + units * rng.normal(size=truth.shape) * np.linspace(0, 0.6, 40)[:, None]
    expected = 0
    for errors in ((pred - truth) / truth.std((0, 1))).swapaxes(0, 1):
        if statistics.median(math.sqrt(np.mean(row**2)) for row in errors) >= 0.3:
            break
        expected += 1
    result = valid_prediction_time(pred, truth)
    assert (result, type(result)) == (expected, float)


def test_counts_leading_steps_strictly_below_the_threshold():
    pred = TRUTH.clone()
    pred[0, 6] += 0.5
    assert valid_prediction_time(pred, TRUTH, threshold=0.5) == 6
    assert valid_prediction_time(pred, TRUTH, threshold=0.501) == 20
    assert valid_prediction_time(TRUTH + 1, TRUTH) == 0


def test_batch_median_per_member_and_scale_options():
    assert valid_prediction_time(*make_pair_with_error_from(2, 7, 15)) == 7
    assert valid_prediction_time(
        *make_pair_with_error_from(2, 7, 15), per_member=True
    ).tolist() == [2, 7, 15]
    assert valid_prediction_time(*make_pair_with_error_from(2), scale=10) == 20
    assert valid_prediction_time(*make_pair_with_error_from(2), scale=[3]) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_channel_constant_up_to_rounding_is_scaled_by_its_magnitude(dtype):
    truth = torch.cat([TRUTH, torch.full_like(TRUTH, 0.1)], 2).to(dtype)
    assert valid_prediction_time(truth + 0.04, truth) == 20
    assert valid_prediction_time(truth + 0.05, truth) == 0
    if dtype != torch.float16:
        truth[0, ::3, 1] = truth[0, 0, 1].nextafter(torch.ones((), dtype=dtype))
        assert valid_prediction_time(truth + 0.01, truth) == 20


def test_variation_above_rounding_error_is_not_constant():
    for truth in (1e-12 * TRUTH, 1e6 + 1e-3 * TRUTH, 1e7 + TRUTH):
        assert valid_prediction_time(truth + 0.4 * truth.std(), truth) == 0
        assert valid_prediction_time(truth + 0.2 * truth.std(), truth) == 20


def test_unequal_lengths_compare_the_common_prefix():
    assert valid_prediction_time(TRUTH[:, :8], TRUTH) == 8
    assert valid_prediction_time(TRUTH, TRUTH[:, :6]) == 6


@pytest.mark.parametrize("invalid_value", [math.nan, math.inf])
def test_non_finite_prediction_invalidates_later_steps_of_its_member(invalid_value):
    pred, truth = make_pair_with_error_from(20, 20, 20)
    pred[0, 3] = invalid_value
    assert valid_prediction_time(pred, truth) == 20
    pred[1, 9] = invalid_value
    assert valid_prediction_time(pred, truth) == 9


def test_valid_time_is_independent_of_input_type():
    pandas = pytest.importorskip("pandas")
    pred, truth = (x[0].numpy() for x in make_pair_with_error_from(7))
    for convert in (
        np.asarray,
        np.ravel,
        np.ndarray.tolist,
        pandas.DataFrame,
        lambda x: pandas.Series(x[:, 0], dtype="Int64"),
        lambda x: (x + 1).astype(np.uint8),
        lambda x: x[::-1].copy()[::-1],
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
    ):
        assert valid_prediction_time(convert(pred), convert(truth)) == 7


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"dt": 0.1, "lambda_max": 2}, 0.2),
        ({"dataset": "lorenz"}, 0.02 * 0.9056),
        ({"dataset": "rossler"}, 0.05 * 0.0714),
        ({"dataset": "lorenz", "dt": 0.01}, 0.01 * 0.9056),
        ({"dataset": "henon", "lambda_max": 0.42}, 0.42),
        ({"dataset": "mackey_glass"}, 0.0051),
        ({"dataset": "mackey_glass", "tau": 30}, 0.0071),
    ],
)
def test_lyapunov_units_use_given_or_tabulated_values(options, factor):
    result = valid_prediction_time(*make_pair_with_error_from(7), units="lyapunov", **options)
    assert result == pytest.approx(7 * factor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "mse"}, "metric"),
        ({"units": "seconds"}, "units"),
        ({"units": "lyapunov"}, "needs dt and lambda_max"),
        ({"units": "lyapunov", "dt": 1}, "needs dt and lambda_max"),
        ({"units": "lyapunov", "dataset": "henon"}, "No exponent"),
        ({"units": "lyapunov", "dataset": "lorentz"}, "no dataset"),
        ({"units": "lyapunov", "dataset": "mackey_glass", "tau": 18}, "tau=18"),
        ({"threshold": 0}, "threshold"),
        ({"threshold": math.nan}, "threshold"),
        ({"scale": 0}, "scale"),
        ({"scale": [1, 1]}, "scale"),
        ({"pred": TRUTH.expand(2, -1, -1)}, "same batch size"),
        ({"pred": TRUTH.expand(-1, -1, 2)}, "same width"),
        ({"pred": TRUTH[None]}, "got shape"),
        ({"pred": []}, "not empty"),
        ({"truth": [0, 1, math.nan]}, "truth must be finite.*step 2"),
        ({"truth": np.ma.masked_equal([0, -999], -999)}, "truth must be finite.*step 1"),
    ],
)
def test_invalid_arguments_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        valid_prediction_time(**{"pred": TRUTH, "truth": TRUTH} | options)


def test_unknown_keyword_and_complex_input_raise_type_error():
    with pytest.raises(TypeError, match="treshold"):
        valid_prediction_time(TRUTH, TRUTH, treshold=0.4)
    with pytest.raises(TypeError, match="complex"):
        valid_prediction_time(TRUTH * 1j, TRUTH)
