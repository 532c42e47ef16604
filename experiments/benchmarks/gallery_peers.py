"""What people use today for the gallery's problems. Coreax and CVXPY come with the `benchmarks` extra."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from sklearn.linear_model import Lasso, LassoLars

from benchmarks.measure import once, seconds

STRIDE = 10  # a loop's updates between two looks at its error


class Run(NamedTuple):
    errors: np.ndarray  # after each stage; lower is better
    work: np.ndarray  # the gradients or iterations so far, where they can be counted
    time: Callable[[int], float]  # the seconds that so many stages take, with nothing left to compile


def one_go(solve: Callable[[], Any], error: Callable[[Any], Any]) -> Run:
    """A method that compiles nothing and is too slow to repeat."""
    results = []
    spent = once(lambda: results.append(solve()))
    return Run(np.array([error(results[0])]), np.array([np.nan]), lambda _: spent)


def loops(
    update: Callable[..., Any], error: Callable[[Any], Array], start: Any, settings: list, most: int
) -> list[Run]:
    """A compiled loop of `state = update(state, t, setting)`, for each setting. Its error is found off the clock."""

    @jax.jit
    def advance(state: Any, first: int, last: int, setting: Any) -> Any:
        return lax.fori_loop(first, last, lambda t, state: update(state, t, setting), state)

    def run(setting: Any) -> Run:
        state, errors, ends = start, [], np.arange(STRIDE, most + 1, STRIDE)
        for end in ends.tolist():
            state = advance(state, end - STRIDE, end, setting)
            errors.append(measure(state))

        def time(stages: int) -> float:
            return seconds(lambda: advance(start, 0, stages * STRIDE, setting), rounds=2)[0]

        return Run(np.nan_to_num(errors, nan=np.inf), ends, time)

    measure = jax.jit(error)
    return [run(setting) for setting in settings]


def noisy_descent(energy: Callable[[Any], Array], temperature: float) -> Callable[..., Any]:
    """The plain loop. Its setting is a step size, and the updates over which the temperature falls as `1/t`."""

    def update(particles: Any, t: Array, setting: tuple[float, float]) -> Any:
        (step, cooling), count = setting, len(jax.tree.leaves(particles)[0])
        noise = optax.tree.random_like(jax.random.fold_in(jax.random.key(0), t), particles)
        spread = jnp.sqrt(2 * step * temperature * jnp.maximum(cooling / (t + STRIDE), 1))
        gradient = jax.grad(energy)(particles)
        return jax.tree.map(lambda p, g, z: p - step * count * g + spread * z, particles, gradient, noise)

    return update


def adam(energy: Callable[[Any], Array], start: Any, rates: list[float], most: int) -> list[Run]:
    """With a rate that decays to 0 along a cosine."""

    def update(state: Any, _: Array, rate: float) -> Any:
        optimiser = optax.adam(lambda t: rate * optax.cosine_decay_schedule(1, most)(t))
        updates, memory = optimiser.update(jax.grad(energy)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), memory

    return loops(update, lambda state: energy(state[0]), (start, optax.adam(lambda _: 0).init(start)), rates, most)


def herding(sample: Array, count: int, bandwidth: float, error: Callable[[Array], Any]) -> Run:
    import coreax.data
    import coreax.kernels
    import coreax.solvers

    solver = coreax.solvers.KernelHerding(count, coreax.kernels.SquaredExponentialKernel(bandwidth))
    reduce = jax.jit(lambda sample: solver.reduce(coreax.Data(sample))[0].points.data)
    return Run(np.array([error(reduce(sample))]), np.array([np.nan]), lambda _: seconds(lambda: reduce(sample))[0])


def em(log_likelihoods: np.ndarray, most: int) -> Run:
    """On a grid's masses, from a matrix with a row for each example and a column for each point."""
    peaks = log_likelihoods.max(axis=1, keepdims=True)
    table = jnp.asarray(np.exp(log_likelihoods - peaks))

    def update(mass: Array, _: Array, table: Array) -> Array:
        return mass * ((1 / (table @ mass)) @ table) / len(table)

    uniform = jnp.full(table.shape[1], 1 / table.shape[1], table.dtype)
    return loops(update, lambda mass: -jnp.log(table @ mass).mean() - peaks.mean(), uniform, [table], most)[0]


def convex_mixture(log_likelihoods: np.ndarray) -> Run:
    """The same masses, by CVXPY's default interior-point solver."""
    import cvxpy

    peaks = log_likelihoods.max(axis=1, keepdims=True)
    table, mass = np.exp(log_likelihoods - peaks), cvxpy.Variable(log_likelihoods.shape[1], nonneg=True)
    sparse = np.where(table > 1e-9, table, 0)  # which it solves several times faster
    mean = cvxpy.sum(cvxpy.log(sparse @ mass)) / len(table)  # on the sum, the solver can fail
    program = cvxpy.Problem(cvxpy.Maximize(mean), [cvxpy.sum(mass) == 1])
    return one_go(
        program.solve, lambda _: -np.log(table @ mass.value / np.sum(np.asarray(mass.value))).mean() - peaks.mean()
    )


def lassos(features: np.ndarray, y: np.ndarray, penalty: float) -> dict[str, Run]:
    """Minimise `mean (features·w − y)²/2 + penalty·‖w‖₁` with scikit-learn."""

    def run(model: Any) -> Run:
        def value(w: np.ndarray) -> float:
            return np.mean((features @ w - y) ** 2) / 2 + penalty * np.abs(w).sum()

        return one_go(lambda: model.fit(features, y).coef_, value)

    return {
        "coordinate descent": run(Lasso(penalty, fit_intercept=False, max_iter=100_000)),
        "LARS": run(LassoLars(penalty, fit_intercept=False, max_iter=100_000)),
    }
