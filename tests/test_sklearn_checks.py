"""scikit-learn's own checks of an estimator."""

import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import pdajax.sklearn
from pdajax._tabular import encoding
from pdajax._tabular.encoding import encode
from pdajax._tabular.model import Model
from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor
from support import may_end

CANNOT_PASS = {
    "check_sample_weight_equivalence_on_dense_data": "It asks two fits to agree to 1e-7. The solver works in float32, "
    "and draws its random samples from the rows, which differ in number and order between the two."
}
ROWS, INPUTS = 300, 30  # the most in any check
AS_GIVEN = "check_fit2d_1sample", "check_fit2d_1feature"  # whose subject is the shape


def padded(array, size, axis=0):
    return np.pad(array, [(0, -length % size * (k == axis)) for k, length in enumerate(array.shape)])


@pytest.fixture(autouse=True)
def one_shape(request, monkeypatch):
    """The checks fit some 60 shapes, and each compiles for seconds. Inputs of 0 and more rows make them a few.

    With `--unpadded`, they get the estimators just as users do.
    """
    start = Model.start

    def padded_start(model, x, y, targets, key, weights=None):
        """Rows are repeated, so that a fit with no weights still has none."""
        size = len(padded(y, ROWS))
        x, y = (np.resize(array, (size, *array.shape[1:])) for array in (x, y))
        return start(model, x, y, targets, key, None if weights is None else padded(weights, ROWS))

    if not request.config.option.unpadded and not any(name in request.node.name for name in AS_GIVEN):
        monkeypatch.setattr(Model, "start", padded_start)
        for module in pdajax.sklearn, encoding:
            monkeypatch.setattr(module, "encode", lambda *arguments: padded(encode(*arguments), INPUTS, axis=1))


@parametrize_with_checks(
    [MeanFieldRegressor(num_steps=20, num_particles=16), MeanFieldClassifier(num_steps=20, num_particles=16)],
    expected_failed_checks=lambda _: CANNOT_PASS,
)
@may_end("NOT_MIXED")
def test_check(estimator, check):
    check(estimator)
