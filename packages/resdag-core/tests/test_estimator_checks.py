import pytest

pytest.importorskip("sklearn")

from sklearn.utils.estimator_checks import parametrize_with_checks

from resdag.sklearn import ESNClassifier, ESNRegressor, ESNTransformer

INDEPENDENT_ROW_CHECKS = [
    "check_methods_sample_order_invariance",
    "check_methods_subset_invariance",
    "check_sample_weight_equivalence_on_dense_data",
]


def get_expected_failures(estimator):
    names = INDEPENDENT_ROW_CHECKS if getattr(estimator, "per_step", False) else []
    return dict.fromkeys(names, "the rows are consecutive time steps")


@parametrize_with_checks(
    [
        ESNClassifier(per_step=False, seed=0),
        ESNRegressor(per_step=False, seed=0),
        ESNTransformer(5, 4, seed=0),
        ESNClassifier(5, per_step=True, seed=0),
        ESNRegressor(5, per_step=True, seed=0),
    ],
    expected_failed_checks=get_expected_failures,
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
