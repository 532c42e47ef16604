"""One batch from a user's own loader, which stands for the stream that it came from."""

from dataclasses import dataclass
from typing import Any

from jax import Array
from jax.tree_util import register_dataclass

from pdajax._base.trees import PyTree
from pdajax._objectives.composite import Composite
from pdajax._objectives.statement import Offers, Statement
from pdajax._objectives.stream import Streamed


@register_dataclass
@dataclass(frozen=True)
class Minibatch(Statement):
    problem: Statement  # on the batch's rows, and checked already

    def __post_init__(self) -> None:
        """Its functions are the problem's."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.problem, name)

    @property
    def constraints(self) -> Any:
        return self.problem.constraints

    @property
    def _offers(self) -> Offers:
        return self.problem._offers._replace(finite=False, mixture=False, one_batch=True)

    def _checked(self, particles: PyTree) -> dict[str, Any]:
        return {}

    def _objective(self, like: PyTree) -> "Delivered":
        return Delivered(self, like)


class Delivered(Streamed):
    """Every draw is the one batch, so only its two halves can show how noisy it is."""

    def __init__(self, problem: Minibatch, like: PyTree) -> None:
        super().__init__(problem, like)
        self.batch: Composite = problem.problem._objective(like)

    def draw(self, size: int | None, key: Array) -> Composite:
        return self.batch

    def sample(self, size: int, key: Array) -> Composite:
        return self.batch

    def halves(self) -> tuple[Composite, Composite]:
        """Two estimates with independent errors, each of twice the batch's variance. A single row is both."""
        return self.batch.take(slice(0, None, 2)), self.batch.take(slice(min(1, self.batch.count - 1), None, 2))
