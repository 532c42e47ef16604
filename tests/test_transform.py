"""`optax.transform`: any solver in the user's own loop."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import pdajax
from pdajax import MFLD, AugmentedPDA, Status
from pdajax.optax import transform
from support import KEY, LIKE, PROBLEM, assert_mean, short_run, start
from test_warm_up import FEW, MANY, STREAM, X, Y

START = start(count=64)


def trained(tx, params, steps, problem_at=lambda _: None, state=None):
    def body(k, carry):
        updates, state = tx.update(jax.tree.map(jnp.ones_like, params), carry[1], carry[0], problem=problem_at(k))
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, body, (params, tx.init(params) if state is None else state))


class Shrinker:
    class State(NamedTuple):
        particles: Any

    def init(self, problem, particles, *, key):
        return self.State(particles)

    def step(self, problem, state):
        return self.State(state.particles * 0.9), {}


@pytest.mark.parametrize(
    ("solver", "problem"),
    [
        (AugmentedPDA(), PROBLEM),
        (AugmentedPDA(), replace(MANY, lambda2=1e-4)),
        (MFLD(birth_death=True), STREAM),
        (pdajax.PDA(), PROBLEM),
        (pdajax.EFP(), PROBLEM),
        (pdajax.GradientDescent(step_size=0.5), PROBLEM),
        (Shrinker(), PROBLEM),
    ],
    ids=["augmented", "warm-up", "stream", "pda", "efp", "descent", "a user's"],
)
def test_takes_the_steps_of_solve(solver, problem):
    solution, (params, state) = short_run(problem, solver), trained(transform(solver, problem, key=KEY), START, 5)
    np.testing.assert_allclose(params, solution.particles, atol=1e-4)
    assert state.status == Status.OK and state.step == 5 and state.weights.tolist() == [1 / 64] * 64


def test_masses_and_a_domain_are_kept_whatever_another_link_does():
    box = pdajax.domains.Box(lower=-5, upper=5)
    mixture = pdajax.Mixture(log_likelihood=lambda m, x: -((x - m) ** 2) / 2, data=jnp.array([-3.0, 3, 3]), domain=box)
    tx, solver = transform(pdajax.ConicDescent(), mixture, key=KEY), pdajax.ConicDescent()
    params, state = trained(tx, jnp.zeros(8), 5)
    solution = pdajax.solve(mixture, solver, jnp.zeros(8), num_steps=5, key=KEY)
    np.testing.assert_allclose(state.weights @ (params > 0), 2 / 3, atol=1e-3)
    np.testing.assert_allclose(pdajax.energy(mixture, state), solution.trace["energy"][-1], rtol=1e-5)
    assert jnp.abs(trained(tx, params + 100, 1, state=state)[0]).max() <= 5 + 1e-5


@pytest.mark.parametrize("solver", [AugmentedPDA(), pdajax.PDA()], ids=["augmented", "pda"])
def test_it_trusts_nothing_that_it_cached(solver):
    """A step from other particles on other features is that of a run which had them all along, but for its memory."""
    other, moved = replace(PROBLEM, data=(-2 * X, Y)), START[::-1] + 0.5
    tx, own = transform(solver, PROBLEM, key=KEY), transform(solver, other, key=KEY)
    state, fresh = tx.init(START), own.init(moved)
    stale = fresh._replace(particles=state.particles, info=state.info)
    found = tx.update(None, stale, moved, problem=other)[0]
    np.testing.assert_allclose(
        moved + found, solver.step(other, solver.init(other, moved, key=KEY))[0].particles, 0, 1e-5
    )


@pytest.mark.heavy
def test_in_a_chain_a_partition_and_a_sweep():
    def run(lambda1):
        head = transform(MFLD(), replace(PROBLEM, lambda1=lambda1), key=KEY, like=LIKE)
        groups = {"head": optax.chain(optax.clip(1.0), head), "unused": head, "rest": optax.sgd(0.5)}
        tx = optax.apply_if_finite(optax.partition(groups, {"a": "rest", "b": "head"}), 1)
        return trained(tx, {"a": jnp.zeros(()), "b": {"kernel": START}}, 5)[0]

    swept = jax.vmap(run)(jnp.array([0.01, 0.1]))
    np.testing.assert_allclose(swept["b"]["kernel"][0], short_run(solver=MFLD()).particles, atol=1e-4)
    assert swept["a"].tolist() == [-2.5, -2.5] and swept["b"]["kernel"][1].std() < swept["b"]["kernel"][0].std()


def test_in_flax_and_through_both_serialisers(tmp_path):
    tx = transform(pdajax.PDA(), PROBLEM, key=KEY, like=LIKE)
    first = state = TrainState.create(apply_fn=None, params={"w": START}, tx=tx)
    step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    state = serialization.from_bytes(first, serialization.to_bytes(step(step(state))))
    with orbax.checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "saved", step(state))
        saver.wait_until_finished()
        state = step(step(saver.restore(tmp_path / "saved", first)))
    np.testing.assert_allclose(state.params["w"], short_run().particles, atol=1e-4)
    chex.assert_trees_all_close(
        pdajax.diagnose(PROBLEM, state.opt_state), pdajax.diagnose(PROBLEM, short_run()), rtol=1e-2, atol=1e-4
    )
    assert optax.tree.map_params(tx, jnp.zeros_like, state.opt_state).step == 5


def test_in_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # which lags behind the newest JAX

    class Head(nnx.Module):
        def __init__(self):
            self.theta = nnx.Param(START)

    model = Head()
    optimizer = nnx.Optimizer(model, transform(pdajax.PDA(), PROBLEM, key=KEY, like=LIKE), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(
            model, nnx.grad(lambda model: pdajax.energy(PROBLEM, model.theta[...]))(model), problem=PROBLEM
        )

    for _ in range(5):
        step(model, optimizer)
    np.testing.assert_allclose(model.theta[...], short_run().particles, atol=1e-4)


def batch_at(k, size=16):
    return replace(FEW, data=STREAM.data.sample(jax.random.fold_in(KEY, k), size))


@pytest.mark.parametrize("solver", [AugmentedPDA(), MFLD()], ids=["augmented", "mfld"])
@pytest.mark.heavy
def test_minibatches_reach_the_optimum_with_its_heat(solver):
    tx, exact = transform(solver, batch_at(0), key=KEY, batches=True), pdajax.quadrature.solve(FEW, like=LIKE)
    params, state = trained(tx, start(FEW, 512), 4000, batch_at)
    params, state = trained(tx, params, 1, lambda k: batch_at(k, 1), state)  # a loader's last batch may be one row
    points, mass = exact.points.reshape(-1, 2), exact.mass.ravel()
    assert state.status == pdajax.diagnose(FEW, params).status == Status.OK
    assert_mean(params, mass @ points)
    assert_mean((params - mass @ points) ** 2, mass @ (points - mass @ points) ** 2)


def test_a_bad_traced_batch_freezes_it():
    tx = transform(pdajax.GradientDescent(step_size=0.1), FEW, key=KEY, batches=True)
    params, state = trained(tx, START, 3, lambda k: replace(FEW, data=(X / k, Y)))
    assert state.status == Status.INVALID and (params == START).all()


def test_errors_say_what_to_do():
    plain, batched = (transform(pdajax.GradientDescent(step_size=0.1), FEW, key=KEY, batches=b) for b in (False, True))
    for solver in pdajax.PDA(), pdajax.EFP(), pdajax.ConicDescent():
        with pytest.raises(ValueError, match=r"can't take batches=True: use AugmentedPDA\(\)"):
            transform(solver, FEW, key=KEY, batches=True)
    with pytest.raises(ValueError, match=r"apply_gradients"):
        batched.update(START, batched.init(START), START)
    with pytest.raises(ValueError, match="pass batches=True"):
        plain.update(START, plain.init(START), START, problem=batch_at(0))
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        plain.update(START, plain.init(START))
    with pytest.raises(ValueError, match="state is for particles of shape"):
        plain.update(START, plain.init(START), START[:8])
    with pytest.raises(ValueError, match="leaves of like"):
        transform(MFLD(), FEW, key=KEY, like=jnp.zeros(3)).init(START)
    with pytest.raises(TypeError, match="one minibatch"):
        transform(MFLD(), STREAM, key=KEY, batches=True).init(START)


@pytest.mark.parametrize("weighted", [False, True])
def test_accumulate_takes_one_step_on_all_the_rows(weighted):
    """The batches differ in size, and the second is longer than the first that it was shown."""
    weights = np.linspace(0.1, 3, 32) if weighted else np.ones(32)

    def on(rows):
        return replace(PROBLEM, data=(X[rows], Y[rows]), sample_weight=weights[rows] if weighted else None)

    def energy(theta, rows):
        errors = jnp.tanh(theta @ X[rows].T).mean(axis=0) - Y[rows]
        return jnp.average(errors**2, weights=weights[rows]) / 2 + PROBLEM.lambda1 * jnp.sum(theta**2) / len(theta)

    tx = transform(pdajax.GradientDescent(step_size=0.5), on(slice(4)), key=KEY, batches=True, accumulate=3)
    params, state = START, tx.init(START)
    for ends in (0, 4, 10, 16), (16, 22, 28, 32):
        expected = params - 0.5 * len(params) * jax.grad(energy)(params, slice(ends[0], ends[-1]))
        for first, last in itertools.pairwise(ends):
            updates, state = jax.jit(tx.update)(params, state, params, problem=on(slice(first, last)))
            assert updates.any() == (last == ends[-1])
            params = optax.apply_updates(params, updates)
        np.testing.assert_allclose(params, expected, atol=1e-6)
    assert state.step == 2 and state.status == Status.OK


def test_accumulate_takes_the_steps_of_larger_batches():
    def batches_of(size, **options):
        def problem_at(k):
            return replace(PROBLEM, data=tuple(jax.lax.dynamic_slice_in_dim(a, k * size, size) for a in (X, Y)))

        tx = transform(MFLD(), problem_at(0), key=KEY, batches=True, **options)
        return trained(tx, START, 32 // size, problem_at)

    (params, state), (expected, _) = batches_of(4, accumulate=2), batches_of(8)
    np.testing.assert_allclose(params, expected, atol=1e-4)
    assert serialization.from_bytes(state, serialization.to_bytes(state)).step == 4


def test_multisteps_would_drop_batches():
    head = transform(MFLD(), PROBLEM, key=KEY, batches=True)
    with pytest.raises(ValueError, match="Pass accumulate="):
        optax.MultiSteps(optax.chain(optax.identity(), head), 2).init(START)
    with pytest.raises(ValueError, match="needs batches=True"):
        transform(MFLD(), PROBLEM, key=KEY, accumulate=2)
