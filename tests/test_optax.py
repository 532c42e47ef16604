"""The optax transformations, alone and composed."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from sklearn.linear_model import Ridge

import pdajax
from pdajax.optax import Params, init_params, loss, mfld, pda, suggest
from support import KEY, PROBLEM, assert_mean, assert_optimal, published_pda, start
from test_pda import ridge

PLAIN = {"step_size": 0.02, "inner_steps": 20, "key": KEY}
UPDATES = 21 * 150


def train(tx, params, steps, problem=PROBLEM, batch=None):
    def body(carry, key):
        rows = None if batch is None else jax.random.choice(key, 32, (batch,))
        updates, state = tx.update(jax.grad(loss)(carry[0], problem, rows), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(body, (params, tx.init(params)), jax.random.split(KEY, steps))[0][0]


@pytest.mark.parametrize(
    ("tx", "steps", "batch"),
    [
        (pda(**PLAIN), UPDATES, None),
        (optax.chain(optax.clip(1e3), pda(**PLAIN)), UPDATES, None),
        (optax.apply_if_finite(pda(**PLAIN), 3), UPDATES, None),
        (optax.inject_hyperparams(pda, static_args="key")(**PLAIN), UPDATES, None),
        (optax.MultiSteps(pda(**PLAIN), 2), 2 * UPDATES, None),
        (pda(**PLAIN | {"step_size": lambda t: 0.01 + 0.03 / t}), UPDATES, None),
        (pda(**PLAIN | {"step_size": 0.01, "offset": 20}), 2 * UPDATES, 16),
    ],
    ids=["alone", "clip", "apply_if_finite", "inject_hyperparams", "MultiSteps", "schedule", "minibatches"],
)
def test_reaches_the_reference(tx, steps, batch):
    assert_optimal(train(tx, init_params(PROBLEM, start()), steps, batch=batch).particles)


def test_in_a_flax_train_state():
    state = TrainState.create(apply_fn=None, params=init_params(PROBLEM, start()), tx=pda(**PLAIN))
    state = jax.lax.fori_loop(
        0, UPDATES, lambda _, s: s.apply_gradients(grads=jax.grad(loss)(s.params, PROBLEM)), state
    )
    assert_optimal(state.params.particles)
    assert all(isinstance(np.asarray(leaf), np.ndarray) for leaf in jax.tree.leaves(state.opt_state))


def test_is_the_published_update_and_uses_its_gradients():
    params, tx = init_params(PROBLEM, start(count=64)), pda(0.02, inner_steps=3, key=KEY)
    np.testing.assert_allclose(
        train(tx, params, 20).particles, published_pda(PROBLEM, params.particles, 0.02, 3, 5, KEY), atol=1e-4
    )
    halved = train(optax.chain(optax.scale(0.5), tx), params, 1)
    z = np.tanh(params.particles @ PROBLEM.data[0].T).mean(axis=0)
    np.testing.assert_allclose(halved.dual, 0.5 * (z - PROBLEM.data[1]), atol=1e-6)
    energy = np.mean((z - PROBLEM.data[1]) ** 2) / 2 + 0.01 * np.sum(params.particles**2) / 64
    np.testing.assert_allclose(loss(params, PROBLEM), energy, rtol=1e-5)


def test_suggest_solves_ridge():
    problem, like = ridge()
    params = init_params(problem, start(problem, 256, like))
    fitted = train(pda(**suggest(params, problem, key=KEY), inner_steps=10, key=KEY), params, 11 * 600, problem)
    assert_mean(fitted.particles, Ridge(2 * 442 * 0.05, fit_intercept=False).fit(*problem.data).coef_)


@pytest.mark.parametrize("step", [0.1, 0.5])
def test_mfld_has_the_stationary_variance(step):
    tx, theta = mfld(step, lambda2=0.3, key=KEY), jnp.zeros(20_000)

    def body(_, carry):
        updates, state = tx.update(jax.grad(lambda t: jnp.mean(t**2) / 2)(carry[0]), carry[1])
        return carry[0] + updates, state

    assert_mean(jax.lax.fori_loop(0, 100, body, (theta, tx.init(theta)))[0] ** 2, 0.3 / (1 - step / 2))


def updates_of(tx, params, count, **extra):
    state, moves = tx.init(params), []
    for _ in range(count):
        updates, state = tx.update(jax.tree.map(jnp.ones_like, params), state, params, **extra)
        moves.append(updates)
    return moves


def test_a_schedule_at_zero_moves_nothing():
    """Ours count from 1, and injected ones from 0."""
    theta, injected = jnp.zeros(4), optax.inject_hyperparams(mfld, static_args="key")
    warm_up, decay = optax.linear_schedule(0, 0.1, 2), optax.cosine_decay_schedule(0.1, 2)
    for make, schedule, moving in [
        (mfld, decay, [1, 0, 0]),
        (injected, decay, [1, 1, 0]),
        (injected, warm_up, [0, 1, 1]),
    ]:
        moves = np.array(updates_of(make(schedule, lambda2=0.1, key=KEY), theta, 3))
        assert np.isfinite(moves).all() and moves.any(axis=1).tolist() == moving
    tx = optax.inject_hyperparams(pda, static_args="key")(decay, inner_steps=2, key=KEY)
    assert [move.particles.any() for move in updates_of(tx, Params(theta, theta), 3)] == [False, True, False]


def test_extra_arguments_and_an_empty_partition_are_taken_as_sgd_takes_them():
    theta, noisy = jnp.zeros(4), mfld(0.1, lambda2=0.1, key=KEY)
    np.testing.assert_array_equal(updates_of(noisy, theta, 1, value=1.0), updates_of(noisy, theta, 1))
    tx = optax.partition({"mfld": noisy, "pda": pda(**PLAIN), "sgd": optax.sgd(0.5)}, {"bias": "sgd", "layer": "pda"})
    (move,) = updates_of(tx, {"bias": theta, "layer": Params(theta, theta)}, 1, value=1.0)
    np.testing.assert_allclose([move["bias"], move["layer"].dual], [theta - 0.5, theta - 1])


@pytest.mark.parametrize("kind", ["Apart", "Whole"])
def test_in_an_nnx_optimizer(kind):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # which lags behind the newest JAX

    class Apart(nnx.Module):
        def __init__(self, params):
            self.particles, self.dual = nnx.Param(params.particles), nnx.Param(params.dual)

        def params(self):
            return Params(self.particles[...], self.dual[...])

    class Whole(nnx.Module):
        def __init__(self, params):
            self.layer = nnx.Param(params)

        def params(self):
            return self.layer.get_value()

    particles = start(count=64)
    model = {"Apart": Apart, "Whole": Whole}[kind](init_params(PROBLEM, particles))
    optimizer = nnx.Optimizer(model, pda(0.02, inner_steps=3, key=KEY), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: loss(model.params(), PROBLEM))(model))

    for _ in range(20):
        step(model, optimizer)
    np.testing.assert_allclose(model.params().particles, published_pda(PROBLEM, particles, 0.02, 3, 5, KEY), atol=1e-4)


def test_flax_serialises_a_state_as_the_first_release_wrote_it():
    tx = pda(**PLAIN)
    state = tx.init(Params(jnp.zeros(4), jnp.zeros(4)))
    written = serialization.msgpack_serialize({"step": np.array(7, np.int32), "seed": np.array([1, 2], np.uint32)})
    loaded = serialization.from_bytes(state, written)
    assert loaded.step == 7 and serialization.msgpack_restore(serialization.to_bytes(loaded))["seed"].tolist() == [1, 2]


def test_errors_say_what_to_do():
    params, tx = init_params(PROBLEM, start(count=8)), pda(**PLAIN)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match="init_params"):
        tx.update(params.particles, tx.init(params), params.particles)
    with pytest.raises(ValueError, match="out of range"):
        loss(params, PROBLEM, [0, 32])
    with pytest.raises(ValueError, match="domain: use solve"):
        init_params(dataclasses.replace(PROBLEM, domain=pdajax.domains.Sphere()), params.particles)
    with pytest.raises(ValueError, match="step_size"):
        pdajax.optax.pda(-1, inner_steps=1, key=KEY)


def test_groups_and_shards_get_their_own_noise_and_copies_the_same():
    theta, noisy = jnp.zeros(4000), mfld(0.1, lambda2=5.0, key=KEY)
    (move,) = updates_of(optax.partition({1: noisy, 2: noisy}, [1, 2]), [theta, theta], 1)
    assert_mean((move[0] + 400) * (move[1] + 400), 0)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("particles", "rows"))
    own, both = jax.P("particles"), jax.P(("particles", "rows"))
    for checked in True, False:
        step = jax.shard_map(
            lambda g: noisy.update(g, noisy.init(g))[0], mesh=mesh, in_specs=own, out_specs=both, check_vma=checked
        )
        shards = np.reshape(jax.jit(step)(jnp.linspace(0, 1e-9, 4000)), (2, 2, -1))
        np.testing.assert_array_equal(shards[:, 0], shards[:, 1])
        assert_mean(shards[0, 0] * shards[1, 0], 0)


def test_mfld_finds_the_particles_on_any_axis():
    rows = {"kernel": jnp.ones((5, 3)), "out": jnp.ones((5, 2))}
    (wanted,) = updates_of(mfld(0.1, lambda2=0.1, key=KEY), rows, 1)
    last = mfld(0.1, lambda2=0.1, key=KEY, axis={"kernel": -1, "out": 0})
    (found,) = updates_of(last, rows | {"kernel": rows["kernel"].T}, 1)
    np.testing.assert_array_equal(np.c_[found["kernel"].T, found["out"]], np.c_[wanted["kernel"], wanted["out"]])
    with pytest.raises(ValueError, match="has no axis 2"):
        mfld(0.1, lambda2=0.1, key=KEY, axis=2).init(rows)


def test_what_optax_does_to_any_transformation():
    params, tx = init_params(PROBLEM, start(count=8)), pda(**PLAIN)
    assert optax.tree.map_params(tx, jnp.zeros_like, tx.init(params)).step == 0
    assert updates_of(optax.partition({"pda": tx, "sgd": optax.sgd(1.0)}, "sgd"), jnp.zeros(()), 1) == [-1]
    injected = optax.inject_hyperparams(mfld, static_args="key")(0.1, lambda2=0.1, key=KEY)
    assert set(injected.init(params.particles).hyperparams) == {"step_size", "lambda2"}


def test_parameters_that_cannot_take_a_move_are_refused():
    noisy = mfld(1e-3, lambda2=0.1, key=KEY)
    with pytest.raises(ValueError, match=r"bfloat16.*Keep the particles in float32"):
        noisy.init(jnp.ones(4, jnp.bfloat16))
    with pytest.raises(ValueError, match=r"params\['gain'\] is a single number"):
        noisy.init({"gain": 1.0, "theta": jnp.ones(4)})


@pytest.mark.parametrize("in_context", [False, True])
def test_on_a_mesh(in_context):
    mesh = jax.make_mesh((4,), ("particles",))
    particles = jax.device_put(start(count=64), jax.NamedSharding(mesh, jax.P("particles")))
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        found = train(pda(0.02, inner_steps=3, key=KEY), init_params(PROBLEM, particles), 20)
    np.testing.assert_allclose(found.particles, published_pda(PROBLEM, particles, 0.02, 3, 5, KEY), atol=1e-4)
