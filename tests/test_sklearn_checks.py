"""scikit-learn's own checks of an estimator. None is skipped or expected to fail."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor


@parametrize_with_checks(
    [MeanFieldRegressor(num_steps=20, num_particles=16), MeanFieldClassifier(num_steps=20, num_particles=16)]
)
def test_check(estimator, check):
    check(estimator)
