"""Capacities of recorded states, against closed forms."""

import numpy as np
import pytest
from scipy import signal

from resdag.metrics import information_processing_capacity, recorded_memory_capacity

RNG = np.random.default_rng(0)
INPUTS = RNG.uniform(-1, 1, 10_000)


def test_linear_reservoir_has_the_capacity_of_its_size():
    weights, states = 0.85 * np.linalg.qr(RNG.normal(size=(20, 20))).Q, np.zeros((10_000, 20))
    for time, value in enumerate(INPUTS):
        states[time] = weights @ states[time - 1] + value
    assert recorded_memory_capacity(INPUTS, states, max_delay=60).total == pytest.approx(
        20, rel=0.02
    )
    capacity = information_processing_capacity(INPUTS, states, max_degree=2, max_delay=40)
    assert capacity.total == pytest.approx(20, rel=0.05)
    assert (capacity.rank, capacity.by_degree[2]) == (20, 0)


def test_leaky_integrator_forgets_geometrically():
    capacity = recorded_memory_capacity(INPUTS, signal.lfilter([1], [1, -0.7], INPUTS), max_delay=4)
    np.testing.assert_allclose(capacity.by_delay, 0.51 * 0.49 ** np.arange(5), atol=0.02)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 5e-9), (1e6, -3e7)])
def test_terms_do_not_depend_on_units_or_redundant_states(scale, offset):
    cubic, product = (
        5 * np.roll(INPUTS, 1) ** 3 - 3 * np.roll(INPUTS, 1),
        INPUTS * np.roll(INPUTS, 3),
    )
    states = np.column_stack([cubic + product, scale * product + offset, 2 * cubic, 0 * cubic + 7])
    capacity = information_processing_capacity(scale * INPUTS + offset, states, max_delay=3)
    expected = {((0, 0, 1), (3, 0, 1)): 1, ((1, 0, 3),): 1}
    assert {term: x for term, x in capacity.terms.items() if x > 0.01} == pytest.approx(
        expected, abs=0.01
    )
    assert capacity.rank == 2


@pytest.mark.parametrize("inputs", [RNG.integers(0, 2, (10_000, 2)), RNG.normal(size=(10_000, 2))])
def test_total_equals_the_rank_for_other_input_distributions(inputs):
    states = np.column_stack([inputs[:, 0] ** 2, inputs[:, 1] * np.roll(inputs[:, 0], 1)])
    capacity = information_processing_capacity(inputs, states, max_delay=1)
    assert capacity.total == pytest.approx(2, abs=0.05)


def test_unrelated_states_have_no_capacity():
    assert (
        information_processing_capacity(
            INPUTS[:1000], RNG.normal(size=(1000, 50)), max_delay=9
        ).total
        == 0
    )


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (INPUTS.cumsum(), {}, "independent from step to step"),
        (np.column_stack([INPUTS, INPUTS]), {}, "at delay 0"),
        (INPUTS[1:], {}, "equal lengths"),
        (0 * INPUTS, {}, "constant"),
        (np.where(np.arange(10_000) == 7, np.nan, INPUTS), {}, "NaN in row 7"),
        (INPUTS, {"max_degree": 10**9}, "limit of 1,000,000"),
    ],
)
def test_invalid_recording_raises(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        information_processing_capacity(inputs, INPUTS, **options)
