"""What a run returns."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax._base.checks import concrete
from pdajax._base.compile import PER_PARTICLE
from pdajax._base.named import names_of, register_with_status
from pdajax._base.trees import PyTree, take, working_dtype
from pdajax._objectives.particles import masses, predicted, prepare_prediction
from pdajax._solvers.response import Response, evaluated
from pdajax._solvers.state import State


def equal_masses(particles: PyTree, sweep_axes: int) -> Array:
    shape = jax.tree.leaves(particles)[0].shape[: sweep_axes + 1]
    return jnp.full(shape, 1 / shape[-1], working_dtype(particles))


def predict_with(predictor: Any, particles: PyTree, x: PyTree, weights: Any = None, response: Any = None) -> Array:
    particles, inputs = prepare_prediction(predictor, particles, x)
    return evaluated(predicted, particles, masses(weights, particles), response, inputs)


@register_with_status
@dataclass(frozen=True, kw_only=True, repr=False)
class Solution:
    """The result of `solve` or `resume`. It is a pytree, so `jax.vmap` can return it.

    A sweep's has a `len`, and takes any index on the sweep's axes: `solutions[2]` is one member's `Solution`.

    Attributes:
        particles: The final particles.
        state: The solver's final state, for `resume`.
        status: A `Status`, as an integer array. Outside `jit` it prints by name.
        trace: Arrays with one row for each outer step, describing the particles after it: `risk`, `regularizer` (its
            mean, without λ₁), `energy`, the `temperature` under `anneal`, the solver's `info`, and your `metrics`.
    """

    particles: PyTree = field(metadata=PER_PARTICLE)
    state: Any
    status: Array
    trace: dict[str, Array]
    _neuron: Any
    _response: Response | None = None

    @property
    def weights(self) -> Array:
        """Each particle's mass: `1/M`, unless the solver moves it. The axes of a sweep come first."""
        if (moved := self._moved_weights) is not None:
            return moved
        equal = equal_masses(self.particles, self.status.ndim)
        return equal if self._response is None else self._response.carried_by(equal)

    @property
    def _moved_weights(self) -> Array | None:
        return self.state.weights if isinstance(self.state, State) else None

    def predict(self, x: PyTree) -> Array:
        """The network's outputs, or a mixture's log density, for each row of `x`. The axes of a sweep come first."""

        def predict(neuron: Any, particles: PyTree, weights: Array | None, response: Any) -> Array:
            return predict_with(neuron, particles, x, weights, response)

        for _ in range(self.status.ndim):
            predict = jax.vmap(predict)
        return predict(self._neuron, self.particles, self._moved_weights, self._response)

    def summary(self) -> dict[str, list[Any]]:
        """Columns for `pandas.DataFrame`: each member's `status` by name, its `steps`, and its trace's last row.

        A sweep with several axes is listed as `ravel` would, and a single run as one member.
        """
        sweep = self.status.shape

        def last(rows: Any) -> list[Any]:
            rows = np.asarray(rows).reshape(math.prod(sweep), *rows.shape[len(sweep) :])[:, -1]
            return rows.tolist() if rows.ndim == 1 else list(rows)

        paths = jax.tree.leaves_with_path(self.trace)
        columns = {jax.tree_util.keystr(path, simple=True, separator="/"): last(rows) for path, rows in paths}
        own = {"status": names_of(np.ravel(self.status)), "steps": np.ravel(self._steps).tolist()}
        return own | {f"trace/{name}" if name in own else name: values for name, values in columns.items()}

    @property
    def _steps(self) -> Any:
        """A user's solver need not count them."""
        if isinstance(self.state, State):
            return self.state.step
        return np.full(self.status.shape, self.trace["risk"].shape[-1] if self.trace else 0)

    def _sweep_shape(self) -> tuple[int, ...]:
        if not self.status.ndim:
            raise TypeError("This Solution is one run, not a sweep from jax.vmap: it has no members.")
        return self.status.shape

    def __len__(self) -> int:
        return self._sweep_shape()[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Solution":
        sweep = self._sweep_shape()
        members: Any = np.arange(math.prod(sweep)).reshape(sweep)  # NumPy refuses an index that JAX would clamp
        is_traced = any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(index))
        chosen = (jnp.asarray(members) if is_traced else members)[index]
        return take(jax.tree.map(lambda leaf: leaf.reshape(members.size, *leaf.shape[len(sweep) :]), self), chosen)

    def __repr__(self) -> str:
        if not isinstance(self.status, np.ndarray) or concrete(self._steps) is None:
            return f"Solution(status={self.status!r})"
        with np.printoptions(precision=6, threshold=8, linewidth=10**6):
            figures = {"steps": self._steps} | {
                name: self.trace[name][..., -1] for name in ("energy",) if np.ndim(self.trace.get(name))
            }
            lines = [f"{name}={' '.join(str(np.asarray(value)).split())}" for name, value in figures.items()]
        names, counts = np.unique(np.ravel(names_of(self.status)), return_counts=True)
        tally = ", ".join(f"{count} {name}" for name, count in zip(names, counts, strict=True))
        status = f"{tally}, in a sweep of shape {self.status.shape}" if self.status.ndim else self.status
        lines = [f"status={status}", *lines, f"particles={jax.tree.map(np.shape, self.particles)}"]
        return "\n  ".join(["Solution(", *lines, f"trace={list(self.trace)}"]) + "\n)"


class Interrupted(KeyboardInterrupt):
    """What Ctrl-C raises during the steps of `solve` or `resume`, outside `jit`.

    Attributes:
        solution: The run so far, whose `state` `resume` takes. It has not been judged, so it is `NOT_CONVERGED`.
    """

    def __init__(self, solution: Solution) -> None:
        super().__init__(solution)
        self.solution = solution

    def __str__(self) -> str:
        return "the run so far is in this error's .solution, and resume() goes on from its state."
