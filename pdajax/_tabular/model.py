"""The network fitted to a table, and its default settings."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdajax import losses, neurons
from pdajax._base import limits
from pdajax._base.activations import relu, tanh
from pdajax._base.checks import as_scalar, check_count
from pdajax._base.trees import PyTree
from pdajax._objectives import Problem
from pdajax._objectives.particles import init_particles
from pdajax._solvers.solution import predict_with
from pdajax._tabular.encoding import Targets

NEURONS = {"bounded": neurons.Bounded, "paired": neurons.Paired, "simple": neurons.Simple}
ACTIVATIONS = {"tanh": tanh, "relu": relu}
NUM_STEPS = 200  # of `MFLD()` or `AugmentedPDA()`, whose outer steps hold ten updates
TOLERANCE = 0.04  # a finer one takes up to four times as long, for the same score on new rows


@dataclass(frozen=True, kw_only=True)
class Model:
    neuron: str = "bounded"
    activation: str = "tanh"
    scale: float = 10.0
    num_particles: int = 128
    lambda1: float | None = None
    lambda2: float | None = None

    def resolved(self, num_rows: float, targets: Targets) -> Self:
        """With both λ set. A fixed prior counts for less as rows are added, so they fall like `1/n`."""
        lambda1 = (0.2 if targets.num_classes else 2.0) / max(num_rows, 100) if self.lambda1 is None else self.lambda1
        as_scalar("lambda1", lambda1, float)
        as_scalar("scale", self.scale, float)
        check_count("num_particles", self.num_particles)
        limits.NEURONS.check("num_particles", self.num_particles)
        return replace(self, lambda1=lambda1, lambda2=lambda1 / 50 if self.lambda2 is None else self.lambda2)

    def make_neuron(self, targets: Targets) -> Any:
        return NEURONS[self.neuron](activation=ACTIVATIONS[self.activation], scale=self.scale * targets.gain)

    def start(self, x: Any, y: Any, targets: Targets, key: Array, weights: Any = None) -> tuple[Problem, PyTree]:
        """The problem on encoded rows, and particles drawn from its prior."""
        assert self.lambda1 is not None and self.lambda2 is not None
        neuron = self.make_neuron(targets)
        if targets.num_outputs and self.neuron != "bounded":
            raise ValueError(
                f"The {self.neuron} neuron has one output, so it can't tell {targets.num_classes} classes apart."
            )
        options = {"num_outputs": targets.num_outputs} if targets.num_outputs else {}
        like = jax.tree.map(
            lambda form: np.zeros(form.shape, form.dtype), jax.eval_shape(lambda: neuron.like(x.shape[1], **options))
        )
        problem = Problem(
            neuron=neuron,
            loss=loss_for(targets),
            data=(x, y),
            lambda1=self.lambda1,
            lambda2=self.lambda2,
            sample_weight=weights,
        )
        return problem, init_particles(problem, like=like, num_particles=self.num_particles, key=key)


def loss_for(targets: Targets) -> Any:
    if targets.num_classes > 2:
        return losses.softmax_cross_entropy
    return losses.logistic if targets.num_classes else losses.squared


def score(targets: Targets, neuron: Any, particles: PyTree, x: Any, y: Any, weights: Any = None) -> tuple[Array, Array]:
    """The accuracy or R² on encoded rows, and the risk."""
    mean = functools.partial(jnp.average, weights=weights)
    z = predict_with(neuron, particles, x)
    risk = mean(jax.vmap(loss_for(targets))(z, y))
    if not targets.num_classes:
        return 1 - 2 * risk / mean((y - mean(y)) ** 2), risk
    return mean((z.argmax(axis=1) if targets.num_outputs else jnp.where(z > 0, 1, -1)) == y), risk
