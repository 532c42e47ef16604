"""What a user's statement of an objective must say of itself."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdajax._base.trees import PyTree, wrap_callables


def squared_norm(theta: PyTree) -> Array:
    return jnp.asarray(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(theta)))


class Offers(NamedTuple):
    """What can be asked of an objective. Solvers and diagnostics go by this, and never by its class."""

    dual: bool = False  # it is F(∫φ dq), so a slope of F defines a potential in which particles don't interact
    additive: bool = False  # its predictions are that mean itself, and not its logarithm
    rows: bool = False  # it is a mean over examples, of which a batch gives an estimate
    finite: bool = True  # false for a stream: nothing can be computed but on what is drawn from it
    one_batch: bool = False  # of a stream, is all that a step gets
    first_variation: bool = True  # false if only its gradient at the particles is known, and masses mean nothing
    convex: bool = True  # in the distribution
    mixture: bool = False  # its predictions are log densities, so each example suggests a place for a particle
    edged: bool = False  # its optimum may lie where its loss has no slope
    kernel: bool = False  # it is a mean over pairs

    @property
    def own_dual(self) -> bool:
        """Whether one dual of a fixed shape serves the whole objective."""
        return self.dual and self.finite


class Statement(abc.ABC):
    """A frozen dataclass that is a pytree, with the fields `lambda1`, `lambda2`, `regularizer` and `domain`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    lambda1: Any
    lambda2: Any
    regularizer: Any
    domain: PyTree
    constraints: Any = ()

    _functions: ClassVar[tuple[str, ...]]  # its other fields that hold a user's function

    def __post_init__(self) -> None:
        wrap_callables(self, *self._functions, "regularizer")

    @property
    @abc.abstractmethod
    def _offers(self) -> Offers: ...

    @abc.abstractmethod
    def _checked(self, particles: PyTree) -> dict[str, Any]:
        """Check its own fields against the particles, and return those that were converted or traced."""

    @abc.abstractmethod
    def _objective(self, like: PyTree) -> Any:
        """Its `Objective`, once it is checked, for particles shaped as these."""

    def _dual_shape(self, particles: PyTree) -> tuple[int, ...] | None:
        """If it offers its own dual."""
        return None

    def _is_larger_than(self, size: int, particles: PyTree) -> bool:
        """Whether a sample of this size would leave examples out."""
        shape: Any = self._dual_shape(particles)
        return not self._offers.finite or (self._offers.rows and shape[0] > size)

    def _predictor(self) -> Any:
        """The neuron or the `Features` that predictions come from, if it has inputs."""
        return None

    def _check_first_draw(self, key: Array) -> None:
        """Values drawn inside the loop can't be checked, so look at one draw beforehand."""
        return

    def _check_masses(self, particles: PyTree, user: str) -> None:
        """Raise unless particles can be given masses, as the `user` will."""
        return
