"""The status of particles whose distance from the optimum is known in closed form, and the laws that it obeys."""

import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

import pdajax
from pdajax import Status
from pdajax._diagnostics.sample import FEW, MOST_ROWS
from pdajax._diagnostics.status import MOST_NOISE, TOLERANCE
from pdajax.domains import Box, Sphere, Torus
from support import KEY, PROBLEM, assert_mean, judged, may_end, start, white

COUNT = 256


def ridge(x, y, lambda2=1e-3):
    """A linear neuron's problem; and its optimum's mean, spread, and Hessian in the mean."""
    problem = pdajax.Problem(neuron=jnp.dot, loss=pdajax.losses.squared, data=(x, y), lambda1=1e-2, lambda2=lambda2)
    hessian = x.T @ x / len(y) + 2e-2 * np.eye(x.shape[1])
    return problem, np.linalg.solve(hessian, x.T @ y / len(y)), (lambda2 / 2e-2) ** 0.5, hessian


def table(random, rows=200):
    x = random.normal(size=(rows, 4))
    return x, x @ [1, -1, 0.5, 2] + 0.1 * random.normal(size=rows)


@pytest.mark.parametrize("seed", range(20))
def test_unsettled_is_most_of_the_gap(seed):
    """It can pass the gap only by taking excess heat for drift, and so by the entropy that cooling would cost."""
    random = np.random.default_rng(seed)
    x, y = table(random)
    problem, mean, spread, hessian = ridge(x * 10 ** random.uniform(-1, 1, 4), y, lambda2=10 ** random.uniform(-4, 0))
    shift, variances = 0.3 * random.normal(size=4), np.exp(random.normal(size=4))
    gap = shift @ hessian @ shift / 2 + problem.lambda2 * np.sum(variances - 1 - np.log(variances)) / 2
    status, figures = judged(problem, mean + shift + spread * variances**0.5 * white(random, 4))
    most = gap + problem.lambda2 * np.log(np.maximum(variances, 1)).sum() / 2
    assert gap / 2 - TOLERANCE * figures.scale < figures.unsettled + figures.trapped < most + 0.01 * figures.scale
    assert status == Status.NOT_CONVERGED or gap < 0.2 * figures.scale
    status, figures = judged(problem, mean + spread * white(random, 4))
    assert status == Status.OK and figures.unsettled < 1e-3 * figures.scale


@pytest.mark.parametrize("seed", range(4))
def test_a_few_particles_stand_for_many(seed):
    """They see a shift of them all, and one stray particle, whose energy is its penalty."""
    random, count = np.random.default_rng(seed), 8 * FEW
    problem, mean, spread, hessian = ridge(*table(random))
    cloud, shift = spread * white(random, 4, count), 0.3 * random.normal(size=4)
    status, figures = judged(problem, mean + cloud)
    assert status == Status.OK and figures.unsettled + figures.trapped < 0.01 * figures.scale
    status, figures = judged(problem, mean + cloud + shift)
    gap = shift @ hessian @ shift / 2
    assert status == Status.NOT_CONVERGED and abs(figures.unsettled - gap) < 0.01 * figures.scale
    cloud[random.integers(count), 0] = 100
    status, figures = judged(problem, mean + cloud - cloud.mean(axis=0))
    assert status == Status.NOT_CONVERGED and figures.unsettled > 0.5 * problem.lambda1 * 100**2 / count


@pytest.mark.parametrize(("times", "plus"), [(1, 2000), (1e3, 0), (1e4, 0)], ids=["year", "wide", "wider"])
def test_a_stiff_column_that_has_settled_hides_no_other(times, plus):
    random = np.random.default_rng(0)
    x, y = table(random)
    x[:, 0] = times * x[:, 0] + plus
    problem, mean, spread, hessian = ridge(x, y)
    stuck, cloud = np.array([x[:, 0] @ y / (x[:, 0] @ x[:, 0]), 0, 0, 0]), spread * white(random, 4)
    status, figures = judged(problem, stuck + cloud)
    assert status == Status.NOT_CONVERGED and figures.unsettled > 0.9 * (stuck - mean) @ hessian @ (stuck - mean) / 2
    assert judged(problem, mean + cloud)[0] == Status.OK


def test_an_exact_fit_is_ok():
    random = np.random.default_rng(0)
    x, cloud = table(random)[0], white(random, 4)
    problem = replace(ridge(x, x.sum(axis=1))[0], lambda1=0.0, lambda2=0.0)
    assert [judged(problem, 1 + error + cloud)[0] for error in (1e-5, 1e-2)] == [Status.OK, Status.NOT_CONVERGED]


def test_particle_noise_is_reported_and_set_aside_while_it_is_small():
    """The mean of `M` independent draws adds `trace(H)·variance/2M` to the energy. A dual that lags is no excuse."""
    random = np.random.default_rng(0)
    x, y = table(random)
    problem, mean, spread, hessian = ridge(x, y, lambda2=1e-2)
    clouds = mean + spread * random.normal(size=(40, 16, 4))
    statuses, figures = zip(*(judged(problem, cloud, x @ mean - y) for cloud in clouds), strict=True)
    expected = np.trace(hessian) * spread**2 / (2 * 16)
    shares = [one.particle_noise / (one.scale - one.particle_noise) for one in figures]
    assert {status for status, share in zip(statuses, shares, strict=True) if share < MOST_NOISE} == {Status.OK}
    assert {status for status, share in zip(statuses, shares, strict=True) if share > 2 * MOST_NOISE} == {
        Status.NOT_CONVERGED
    }
    assert sum(2 * TOLERANCE < share < MOST_NOISE for share in shares) > 5
    assert_mean([one.particle_noise for one in figures], expected)
    behind = mean + 0.3 + spread * white(random, 4, 16)
    assert judged(problem, behind, x @ (mean + 0.4) - y)[0] == Status.NOT_CONVERGED


def test_noise_that_drowns_the_objective_is_not_ok():
    random = np.random.default_rng(0)
    x, y = table(random)
    x[:, 0] *= 1e4
    problem, mean, spread, _ = ridge(x, y)
    assert judged(problem, mean + spread * random.normal(size=(16, 4)), x @ mean - y)[0] == Status.NOT_CONVERGED


def loss_in_units(times, plus, z, y):
    return times * (z - y) ** 2 / 2 + plus


def log_loss(times, plus, z, y):
    return -times * jnp.log(z + 1.1) * y**2 + plus


def two_wells(plus, theta):
    return jnp.sum((theta**2 - 1) ** 2) + plus


def with_wells(random, loss, times=1.0, loss_plus=0.0, regularizer_plus=0.0, order=slice(None)):
    x, shares = random.normal(size=(64, 1)), random.uniform(size=64)
    return pdajax.Problem(
        neuron=pdajax.neurons.Simple(),
        loss=Partial(loss, times, loss_plus),
        data=(x[order], 0.8 * np.tanh(x[order, 0])),
        sample_weight=shares[order],
        regularizer=Partial(two_wells, regularizer_plus),
        lambda1=times,
        lambda2=times * 1e-2,
    )


def in_wells(random, wrong_share, width=1.0):
    """Each well has a curvature of 8."""
    sides = np.where(np.arange(COUNT) < wrong_share * COUNT, -1, 1)[:, None]
    return sides + width * (1e-2 / 8) ** 0.5 * white(random, 1)


def test_mass_in_a_high_well_is_trapped():
    random = np.random.default_rng(0)
    problem = with_wells(random, loss_in_units)
    (x, y), shares = problem.data, problem.sample_weight
    risks = [np.average((side * np.tanh(x[:, 0]) - y) ** 2, weights=shares) / 2 for side in (0, 0.8)]
    status, figures = judged(problem, in_wells(random, 0.5))
    assert status == Status.NOT_MIXED and 0.5 * (risks[0] - risks[1]) < figures.trapped < risks[0] - risks[1]
    assert judged(problem, in_wells(random, 0.1))[0] == Status.OK


@pytest.mark.parametrize("loss", [loss_in_units, log_loss])
def test_constants_units_and_the_order_of_rows_change_nothing(loss):
    random, seen = np.random.default_rng(0), set()
    for seed in range(12):
        particles = in_wells(random, random.choice([0.1, 0.5]), random.choice([1, 8]))
        status, plain = judged(with_wells(np.random.default_rng(seed), loss), particles)
        seen.add(status)
        for change in [
            {"loss_plus": random.uniform(-100, 100)},
            {"regularizer_plus": random.uniform(-100, 100)},
            {"times": 10 ** random.uniform(-4, 4)},
            {"order": random.permutation(64)},
        ]:
            again, figures = judged(with_wells(np.random.default_rng(seed), loss, **change), particles)
            names = "unsettled", "trapped", "particle_noise", "scale"
            found, wanted = (np.array([getattr(one, name) for name in names]) for one in (figures, plain))
            assert again == status
            np.testing.assert_allclose(found / change.get("times", 1), wanted, rtol=0.15, atol=0.01 * plain.scale)
    assert len(seen) > 1


def spring(plus, a, b):
    return jnp.sum((a - b) ** 2) / 2 + plus


def half_variance(plus, particles):
    return particles.var(axis=0).sum() / 2 + plus


@pytest.mark.parametrize("plus", [0.0, 50.0])
@pytest.mark.parametrize("kind", [pdajax.Interaction, pdajax.Functional])
def test_particles_too_hot_or_too_cold_have_not_converged(kind, plus):
    """The optimum is Gaussian, of variance `λ₂/(1 + 2λ₁)`."""
    risk = {"kernel": Partial(spring, plus)} if kind is pdajax.Interaction else {"energy": Partial(half_variance, plus)}
    problem, cloud = kind(**risk, lambda1=0.5, lambda2=0.2), 0.1**0.5 * white(np.random.default_rng(0), 3)
    assert judged(problem, cloud)[0] == Status.OK
    for ratio in 0.3, 3:
        status, figures = judged(problem, ratio**0.5 * cloud)
        assert status == Status.NOT_CONVERGED
        np.testing.assert_allclose(figures.unsettled, 0.3 * (ratio - 1 - np.log(ratio)), rtol=0.15)


def tilted(tilt, plus, particles):
    return tilt * particles[:, 0].mean() + plus


@pytest.mark.parametrize("plus", [0.0, 50.0])
@pytest.mark.parametrize("size", [1, 6])
def test_a_functional_with_mass_in_a_high_well(size, plus):
    """The first coordinate's wells lie `2·tilt` apart in energy, and the others' are level."""
    random = np.random.default_rng(size)
    sides = random.choice([-1, 1], (COUNT, size))
    particles, high = sides + (1e-2 / 8) ** 0.5 * white(random, size), np.mean(sides[:, 0] > 0)

    def with_tilt(tilt):
        energy, regularizer = Partial(tilted, tilt, plus), Partial(two_wells, 0.0)
        return pdajax.Functional(energy=energy, regularizer=regularizer, lambda1=1.0, lambda2=1e-2)

    assert judged(with_tilt(0.0), particles)[0] == Status.OK
    status, figures = judged(with_tilt(0.2), particles - 0.2 / 8 * np.eye(size)[0])
    assert status == Status.NOT_MIXED and 0.3 < figures.trapped / (0.4 * high) < 1


def pole(a, b):
    return -1e-2 * jnp.log(jnp.abs(a - b)).sum()


@may_end("NOT_MIXED")
def test_charges_in_a_high_well():
    """Each well holds its charges for good, so the run keeps the shares that it starts with."""
    problem = pdajax.Interaction(
        kernel=pole, potential=lambda a: 0.3 * a[0], regularizer=Partial(two_wells, 0.0), lambda1=1.0, lambda2=1e-2
    )
    for low_share, expected in (0.5, Status.NOT_MIXED), (1.0, Status.OK):
        start = in_wells(np.random.default_rng(0), low_share)[::4]
        assert pdajax.solve(problem, pdajax.MFLD(), start, num_steps=50, key=jax.random.key(0)).status == expected


def pulled(strength, particles):
    return -strength * jnp.mean(jnp.cos(particles["angle"]) + particles["axis"][:, 0] + particles["level"])


def gibbs_draws(random, strength):
    """From the optimum of `pulled` at λ₂ = 1: von Mises, von Mises–Fisher, and an exponential between two walls."""
    return {
        "angle": random.vonmises(0, strength, COUNT) % (2 * np.pi),
        "axis": stats.vonmises_fisher([1, 0, 0], strength).rvs(COUNT, random_state=random),
        "level": 1 - stats.truncexpon(strength, scale=1 / strength).rvs(COUNT, random_state=random),
    }


@pytest.mark.parametrize(("strength", "wrong"), [(1e-3, 50), (2.0, 50), (20.0, 1e3), (20.0, 2)])
def test_in_domains(strength, wrong):
    random = np.random.default_rng(0)
    domain = {"angle": Torus(period=2 * np.pi), "axis": Sphere(), "level": Box(lower=0, upper=1)}
    problem = pdajax.Functional(energy=Partial(pulled, strength), lambda2=1.0, domain=domain)
    assert {judged(problem, gibbs_draws(random, strength))[0] for _ in range(10)} == {Status.OK}
    for leaf, misplaced in gibbs_draws(random, wrong).items():
        assert judged(problem, gibbs_draws(random, strength) | {leaf: misplaced})[0] == Status.NOT_CONVERGED, leaf


def ripples(particles):
    return -jnp.mean(jnp.cos(5 * particles).sum(axis=1))


def test_particles_that_are_too_hot_for_their_wells():
    """Spread evenly over a ripple, they do no more work in a quench than at equilibrium."""
    random, problem = (
        np.random.default_rng(0),
        pdajax.Functional(energy=ripples, lambda2=0.7, domain=Torus(period=2 * np.pi)),
    )
    wells = 2 * np.pi * random.integers(5, size=(COUNT, 2))
    assert judged(problem, (wells + random.vonmises(0, 1 / 0.7, (COUNT, 2))) / 5)[0] == Status.OK
    assert judged(problem, random.uniform(0, 2 * np.pi, (COUNT, 2)))[0] == Status.NOT_CONVERGED


def test_a_mixture_with_the_wrong_shares():
    rows, random = np.repeat([-3.0, 3.0], [10, 30]), np.random.default_rng(0)
    problem = pdajax.Mixture(log_likelihood=lambda mean, x: -((x - mean[0]) ** 2) / 2, data=rows, lambda2=1e-2)
    assert judged(problem, 3 * in_wells(random, 0.25))[0] == Status.OK
    status, figures = judged(problem, 3 * in_wells(random, 0.75))
    assert status == Status.NOT_MIXED and 0.8 < figures.trapped / stats.entropy([1, 3], [3, 1]) < 1


def teacher_rows(key, size):
    x = jax.random.normal(key, (size, 5))
    return x[:, :4], x[:, :4].sum(axis=1) + 0.5 * x[:, 4]


@pytest.mark.parametrize("streamed", [False, True], ids=["sorted rows", "stream"])
def test_a_sample_stands_for_all_the_data(streamed):
    x, y = map(np.asarray, teacher_rows(jax.random.key(0), 2 * MOST_ROWS))
    problem, mean, spread, _ = ridge(x[y.argsort()], np.sort(y))
    if streamed:
        problem = replace(problem, data=pdajax.Stream(sample=teacher_rows, batch_size=100))
    cloud = spread * white(np.random.default_rng(0), 4, 16)
    status, figures = judged(problem, mean + cloud)
    assert status == Status.OK and figures.unsettled < 0.01 * figures.scale
    status, figures = judged(problem, mean + 0.2 + cloud)
    assert status == Status.NOT_CONVERGED
    np.testing.assert_allclose(figures.unsettled, 4 * 0.2**2 * 1.02 / 2, rtol=0.2)


def test_bad_input_is_named():
    problem = ridge(*table(np.random.default_rng(0)))[0]
    with pytest.raises(ValueError, match="particles must be a rectangular array"):
        pdajax.diagnose(problem, "run.npz")
    with pytest.raises(TypeError, match="problem must be"):
        judged(None, np.zeros((8, 4)))
    with pytest.raises(ValueError, match="can't take one of the particles"):
        judged(problem, np.zeros((8, 3)))


def stuck_ridge(random, rows=200, count=COUNT):
    problem, mean, spread, _ = ridge(*table(random, rows))
    return problem, mean + 0.1 + spread * white(random, 4, count)


def stuck_mixture(random):
    rows = np.repeat([-3.0, 3.0], [10, 30])
    return pdajax.Mixture(log_likelihood=lambda mean, x: -((x - mean[0]) ** 2) / 2, data=rows), 3 + in_wells(
        random, 0
    ) / 9


def too_cold_in_domains(random):
    domain = {"angle": Torus(period=2 * np.pi), "axis": Sphere(), "level": Box(lower=0, upper=1)}
    return pdajax.Functional(energy=Partial(pulled, 2.0), lambda2=1.0, domain=domain), gibbs_draws(random, 50)


FORMS = {
    "ridge": stuck_ridge,
    "sampled and thinned": lambda random: stuck_ridge(random, 2 * MOST_ROWS, 4 * FEW),
    "wells": lambda random: (with_wells(random, loss_in_units), in_wells(random, 0.5)),
    "births": stuck_mixture,
    "domains": too_cold_in_domains,
}


@pytest.mark.parametrize("name", FORMS)
def test_the_host_and_a_trace_give_one_verdict(name):
    """They make the same draws, so only rounding parts their descents."""
    problem, particles = FORMS[name](np.random.default_rng(0))
    particles = jax.tree.map(np.float32, particles)
    host, traced = pdajax.diagnose(problem, particles), jax.jit(Partial(pdajax.diagnose, problem))(particles)
    assert host.status == traced.status != Status.OK
    np.testing.assert_allclose(jax.tree.leaves(host), jax.tree.leaves(traced), rtol=0.01, atol=0.01 * host.scale)


def test_a_run_that_skips_the_search_for_wells_has_the_status_of_the_whole():
    for steps, expected in (1, Status.NOT_CONVERGED), (60, Status.OK):
        with warnings.catch_warnings(action="ignore", category=pdajax.ConvergenceWarning):
            solution = pdajax.solve(PROBLEM, pdajax.MFLD(), 9 * start(count=64), num_steps=steps, key=KEY)
        assert solution.status == pdajax.diagnose(PROBLEM, solution).status == expected
