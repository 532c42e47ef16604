"""`optax.transform`: its step beside `solve`'s, and the manual's example beside the same model with an Adam head."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pdajax
import tasks
from benchmarks.measure import advance, header, row, seconds

PASSES, BATCH_SIZE, WIDTH = 15, 32, 32
RATES = 0.001, 0.003, 0.01, 0.03, 0.1  # of the Adam head, each with and without cosine decay
NEURON = pdajax.neurons.Bounded(scale=30.0)
EXTRACTOR = nn.Sequential(
    [
        nn.Conv(16, (3, 3)),
        nn.relu,
        nn.Conv(16, (3, 3), strides=2),
        nn.relu,
        lambda images: images.reshape(len(images), -1),
        nn.Dense(WIDTH),
        nn.LayerNorm(),
    ]
)


def step_ratio(solver: Any, steps: int) -> float:
    problem, like = tasks.friedman()
    particles = pdajax.init_particles(problem, like=like, num_particles=512, key=jax.random.key(0))
    problem, tx = jax.device_put(problem), pdajax.optax.transform(solver, problem, key=jax.random.key(1))

    @jax.jit
    def through_optax(problem: pdajax.Problem, carry: Any) -> Any:
        def step(_: Array, carry: Any) -> Any:
            updates, state = tx.update(None, carry[1], carry[0], problem=problem)
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, steps, step, carry)

    carry, state = (particles, tx.init(particles)), solver.init(problem, particles, key=jax.random.key(1))
    ours, plain = seconds(
        lambda: through_optax(problem, carry), lambda: advance(problem, solver, state, steps), rounds=5
    )
    return ours / plain


def head_problem(extractor: Any, images: Array, labels: Array) -> pdajax.Problem:
    data = EXTRACTOR.apply(extractor, images), labels
    return pdajax.Problem(
        neuron=NEURON, loss=pdajax.losses.softmax_cross_entropy, data=data, lambda1=1e-4, lambda2=2e-6
    )


def our_head(problem: pdajax.Problem, key: Array, *_: Any) -> Any:
    return pdajax.optax.transform(pdajax.AugmentedPDA(), problem, key=key, batches=True)


def adam_head(problem: pdajax.Problem, key: Array, steps: int, rate: Array, final_share: Array) -> Any:
    return optax.adam(lambda step: rate * (final_share + (1 - final_share) * jnp.cos(jnp.pi / 2 * step / steps) ** 2))


@functools.partial(jax.jit, static_argnames="head")
def test_accuracy(head: Callable[..., Any], key: Array, batches: Any, test: Any, *settings: float) -> Array:
    (images, labels), keys = batches, jax.random.split(key, 3)
    extractor = EXTRACTOR.init(keys[0], images[0])
    first = head_problem(extractor, images[0], labels[0])
    like = NEURON.like(WIDTH, num_outputs=10)
    params = {"extractor": extractor, "head": pdajax.init_particles(first, like=like, num_particles=128, key=keys[1])}
    own = head(first, keys[2], len(labels), *settings)
    optimisers = {"extractor": optax.adam(3e-3), "head": optax.with_extra_args_support(own)}

    def step(carry: Any, batch: Any) -> tuple[Any, None]:
        params, states = carry
        grads = jax.grad(lambda p: pdajax.energy(head_problem(p["extractor"], *batch), p["head"]))(params)
        problem = head_problem(params["extractor"], *batch)
        moves = {n: tx.update(grads[n], states[n], params[n], problem=problem) for n, tx in optimisers.items()}
        return ({n: optax.apply_updates(params[n], moves[n][0]) for n in moves}, {n: moves[n][1] for n in moves}), None

    params = jax.lax.scan(step, (params, {n: tx.init(params[n]) for n, tx in optimisers.items()}), batches)[0][0]
    logits = pdajax.predict(first, params["head"], EXTRACTOR.apply(params["extractor"], test[0]))
    return jnp.mean(logits.argmax(axis=1) == test[1])


def accuracies(head: Callable[..., Any], seeds: int, passes: int, *settings: float) -> np.ndarray:
    """Each seed has its own split, start and order of batches, which every head shares."""
    images, labels = load_digits(return_X_y=True)
    found = []
    for seed in range(seeds):
        x, x_test, y, y_test = train_test_split(images.reshape(-1, 8, 8, 1) / 16, labels, random_state=seed)
        random, whole = np.random.default_rng(seed), len(y) // BATCH_SIZE * BATCH_SIZE
        rows = np.concatenate([random.permutation(len(y))[:whole] for _ in range(passes)]).reshape(-1, BATCH_SIZE)
        found.append(test_accuracy(head, jax.random.key(seed), (x[rows], y[rows]), (x_test, y_test), *settings))
    return np.array(found)


def main(quick: bool) -> None:
    header("solver", "a step through transform ÷ a step of solve")
    solvers = {"AugmentedPDA": 30, "MFLD": 30, "PDA": 150, "EFP": 150, "ConicDescent": 2}
    for name, steps in list(solvers.items())[: 1 if quick else None]:
        row(name, step_ratio(getattr(pdajax, name)(), steps))
    print()
    header("head", "test accuracy", "ours above it", "standard error")
    seeds, passes = (2, 1) if quick else (6, PASSES)
    row("AugmentedPDA()", f"{(ours := accuracies(our_head, seeds, passes)).mean():.4f}", "", "")
    for rate in RATES[: 1 if quick else None]:
        for final_share, schedule in (1.0, "constant"), (0.0, "cosine"):
            theirs = accuracies(adam_head, seeds, passes, rate, final_share)
            figures = theirs.mean(), (ours - theirs).mean(), (ours - theirs).std(ddof=1) / seeds**0.5
            row(f"Adam, {rate}, {schedule}", *(f"{figure:.4f}" for figure in figures))
