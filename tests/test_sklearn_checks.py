"""scikit-learn's own checks of an estimator."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor

CANNOT_PASS = {
    "check_sample_weight_equivalence_on_dense_data": "It asks two fits to agree to 1e-7. The solver works in float32, "
    "and draws its random samples from the rows, which differ in number and order between the two."
}


@parametrize_with_checks(
    [MeanFieldRegressor(num_steps=20, num_particles=16), MeanFieldClassifier(num_steps=20, num_particles=16)],
    expected_failed_checks=lambda _: CANNOT_PASS,
)
def test_check(estimator, check):
    check(estimator)
