"""A mean loss of predictions: `φᵢ(θ) = h(θ, xᵢ)`, under the user's loss."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.random import Purpose, key_for, raw_seed
from pdajax._base.trees import STATIC, PyTree, Scalar, length, working_dtype
from pdajax._objectives.composite import Composite
from pdajax._objectives.features import Neurons
from pdajax._objectives.forms import one_row, result_form
from pdajax._objectives.loss import Loss
from pdajax._objectives.objective import Objective
from pdajax._objectives.prepare_examples import prepare_examples, prepare_shares
from pdajax._objectives.statement import Offers, Statement, squared_norm
from pdajax._objectives.stream import Stream, Streamed, prepare_stream


@register_dataclass
@dataclass(frozen=True, kw_only=True)
class Problem(Statement):
    """Minimise `mean ℓ(E_q h(θ, x), y) + λ₁·E_q r(θ) + λ₂·E_q log q` over densities `q`.

    Attributes:
        neuron: `h(θ, x)` for one particle and one example, both any pytrees. Returns a scalar or a vector.
        loss: `ℓ(z, y)` for one prediction and one target. Returns a scalar, and is convex in `z`.
        data: `(x, y)` with examples on axis 0, where `y` may be `None`; or a `Stream`.
        lambda1: The weight of the regulariser.
        lambda2: The weight of the negative entropy.
        regularizer: `r(θ)` for one particle. The default is `‖θ‖²`.
        sample_weight: One weight for each example, zero or more. They count only relative to one another.
        domain: Where a particle lives: see `pdajax.domains`. The default is everywhere.
        free_mass: Let the particles' masses sum to anything. Only `ConicDescent` takes this.
        constraints: A list of `Constraint`.

    Example:
        ```python
        x, y = pdajax.datasets.teacher(jax.random.key(0), 32, weights=jnp.array([0.6, -0.8]))
        problem = pdajax.Problem(
            neuron=pdajax.neurons.Simple(), loss=pdajax.losses.squared, data=(x, y), lambda1=0.01, lambda2=0.01
        )
        ```
    """

    neuron: Callable[[PyTree, PyTree], Array]
    loss: Callable[[Array, PyTree], Array]
    data: PyTree
    lambda1: Scalar
    lambda2: Scalar
    regularizer: Callable[[PyTree], Scalar] = squared_norm
    sample_weight: Any = None
    domain: PyTree = None
    free_mass: bool = field(default=False, metadata=STATIC)
    constraints: Any = ()

    _functions: ClassVar[tuple[str, ...]] = "neuron", "loss"

    @property
    def _offers(self) -> Offers:
        return Offers(dual=True, additive=True, rows=True, finite=not isinstance(self.data, Stream))

    def _checked(self, particles: PyTree) -> dict[str, Any]:
        if self._offers.finite:
            parts = prepare_examples(self.neuron, self.loss, particles, self.data)
            shares = prepare_shares(self.sample_weight, length(parts["data"]), working_dtype(particles))
            return parts | {"sample_weight": shares}
        if self.sample_weight is not None:
            raise ValueError("sample_weight has one entry for each example, so it needs finite data, not a Stream.")
        return prepare_stream(self.data, self.neuron, self.loss, particles)

    def _objective(self, like: PyTree) -> Objective:
        if not self._offers.finite:
            return Streamed(self, like)
        (x, y), shares = self.data, self.sample_weight
        return Composite(self, like, Neurons(self.neuron), x, Loss(loss=self.loss, y=y, shares=shares))

    def _dual_shape(self, particles: PyTree) -> tuple[int, ...] | None:
        if not self._offers.finite:
            return None
        one, x = one_row(particles, working_dtype(particles)), self.data[0]
        return length(x), *result_form(self.neuron, one, one_row(x)).shape

    def _predictor(self) -> Any:
        return self.neuron

    def _check_first_draw(self, key: Array) -> None:
        if not self._offers.finite:
            self.data.sample(key_for(raw_seed(key), Purpose.BATCH), self.data.batch_size)
