"""Reference values, and assertions whose tolerances are standard errors."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
import tasks
from pdajax._base.random import Purpose, key_for, normal_like, raw_seed
from pdajax._samplers.sampler import step_keys

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
ERRORS = 4  # standard errors


class Row(NamedTuple):
    """An optimum of `tasks.planar`, from float64 quadrature done apart from this library."""

    classify: bool
    lambda1: float
    lambda2: float
    objective: float
    risk: float
    regularizer: float
    negative_entropy: float
    predictions: tuple[float, float]

    @property
    def task(self):
        return tasks.planar(classify=self.classify, lambda1=self.lambda1, lambda2=self.lambda2)


ROWS = [
    Row(False, 1e-2, 1e-2, 0.00831919, 0.00676450, 1.701689, -1.546220, (0.555632, -0.168426)),
    Row(False, 1e-2, 1e-3, 0.01541552, 0.00634085, 0.835693, 0.717732, (0.596231, -0.140224)),
    Row(False, 1e-3, 1e-3, 0.00394474, 0.00270158, 2.569361, -1.326198, (0.666587, -0.179955)),
    Row(True, 1e-2, 1e-2, 0.45562579, 0.43504679, 2.903949, -0.846049, (0.931449, -0.435193)),
]
PROBLEM, LIKE = PLANAR = ROWS[0].task


def may_end(status):
    """For a test that stops a run early, or breaks it. Any other warning of a failed run fails the test."""
    return pytest.mark.filterwarnings(f"ignore:{status}:pdajax.ConvergenceWarning")


def start(problem=PROBLEM, count=1024, like=LIKE):
    return pdajax.init_particles(problem, like=like, num_particles=count, key=jax.random.key(1))


def short_run(problem=PROBLEM, solver=None, particles=None, key=KEY, **options):
    """Small and always of one shape, so that most tests share one compilation."""
    particles = start(count=64) if particles is None else particles
    return pdajax.solve(problem, solver or pdajax.PDA(), particles, num_steps=5, key=key, **options)


class Held(NamedTuple):
    particles: Any
    dual: Any


def judged(problem, particles, dual=None):
    """The status and the figures, as for a user's solver that ended with these particles."""
    particles = jax.tree.map(np.float32, particles)
    figures = jax.device_get(pdajax.diagnose(problem, Held(particles, None if dual is None else np.float32(dual))))
    return pdajax.Status(int(figures.status)), figures


def white(random, size, count=256):
    """Normal draws whose mean is exactly 0, and whose covariance is exactly 1."""
    draws = random.normal(size=(count, size))
    return np.linalg.qr(draws - draws.mean(axis=0))[0] * count**0.5


def assert_mean(samples, expected, bias=0.0):
    """The mean over axis 0 is within four standard errors, and a known bias, of what is expected."""
    samples = np.asarray(samples, float)
    error = np.abs(samples.mean(axis=0) - np.asarray(expected))
    np.testing.assert_array_less(error, ERRORS * samples.std(axis=0) / len(samples) ** 0.5 + bias)


def assert_optimal(particles, row=ROWS[0], inflation=0.0):
    """`inflation` is the share by which a sampler is known to widen the particles."""
    theta = np.asarray(particles, float)
    assert_mean(np.tanh(theta @ PROBLEM.data[0][:2].T), row.predictions)
    assert_mean((theta**2).sum(axis=1), row.regularizer, inflation * theta.var(axis=0).sum())


def assert_stationary(particles):
    def energy(theta):
        z = jnp.tanh(theta @ PROBLEM.data[0].T).mean(axis=0)
        return jnp.mean((z - PROBLEM.data[1]) ** 2) / 2 + PROBLEM.lambda1 * jnp.sum(theta**2) / len(theta)

    assert jnp.linalg.norm(jax.grad(energy)(particles)) < 1e-2 * jnp.linalg.norm(
        jax.grad(energy)(start(count=len(particles)))
    )


def published_pda(problem, theta, step, inner, outer, key):
    """The published update in NumPy, for the tanh neuron and the squared loss. Only its noise is the library's."""
    (x, y), theta, w = problem.data, np.asarray(theta, float), 0
    for t in range(1, outer + 1):
        w = w + 2 * t * (np.tanh(theta @ x.T).mean(axis=0) - y)
        for k in range(inner):
            noise = normal_like(step_keys(key_for(raw_seed(key), Purpose.SAMPLER, t), k)[0], np.float32(theta))
            pull = ((1 - np.tanh(theta @ x.T) ** 2) * w) @ x
            shrink = 1 - 2 * step * problem.lambda1 * t / (problem.lambda2 * (t + 2))
            theta = shrink * theta - step / (len(y) * problem.lambda2 * (t + 2) * (t + 1)) * pull
            theta = theta + np.sqrt(2 * step) * np.asarray(noise)
    return theta


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program lowered in the block."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def blocks(page, heading):
    """The fenced blocks of a Markdown page that open with exactly this heading."""
    return re.findall(rf"^```{heading}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)
