"""The status and the bounds don't depend on how a problem is written down, or on whether it is traced."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pdajax
from pdajax import Functional, Status
from pdajax._base.random import Purpose, key_for, subkey
from pdajax.domains import Box, Torus
from support import KEY, LIKE, PROBLEM, assert_mean, judged, short_run, start, white

X, Y = PROBLEM.data
COUNT, SEEDS = 256, range(6)


def wells(origin, unit, particles):
    """Two of curvature about 8, at ±1, of which the first is 0.6 higher."""
    theta = (particles - origin) / unit
    return jnp.mean((theta**2 - 1) ** 2 + 0.3 * theta)


def pull(origin, unit, theta):
    return jnp.sum(((theta - origin) / unit + 1) ** 2)


def in_wells(origin=0.0, unit=1.0, domain=None):
    energy, regularizer = (Partial(f, np.float32(origin), np.float32(unit)) for f in (wells, pull))
    return Functional(energy=energy, regularizer=regularizer, lambda1=1e-2, lambda2=1e-2, domain=domain)


def clouds(seed):
    """Particles at the optimum and off it in each way, with the status of each."""
    random = np.random.default_rng(seed)
    floors, heat = np.sort(np.roots([4, 0, -4 + 0.02, 0.3 + 0.02]).real)[[0, 2]], 0.1 * white(random, 1)
    low, high = (floor + heat / (12 * floor**2 - 4) ** 0.5 for floor in floors)
    return [
        (low, Status.OK),
        (low + random.uniform(0.1, 0.5), Status.NOT_CONVERGED),
        (floors[0] + random.uniform(3, 6) * (low - floors[0]), Status.NOT_CONVERGED),
        (floors[0] + 0.1 * (low - floors[0]), Status.NOT_CONVERGED),
        (np.where(random.uniform(size=(COUNT, 1)) < 0.5, low, high), Status.NOT_MIXED),
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_origin_and_the_unit_change_no_verdict(seed):
    random = np.random.default_rng(seed)
    for theta, expected in clouds(seed):
        unit = 10 ** random.uniform(-4, 4)
        origin = unit * random.choice([-1, 1]) * 10 ** random.uniform(0, 3)
        (plain, before), (moved, after) = (
            judged(in_wells(), theta),
            judged(in_wells(origin, unit), origin + unit * theta),
        )
        assert plain == moved == expected
        # The wells' energy is about 0.3 and its slope 1, so rounding θ blurs it by this much.
        blur = np.finfo(np.float32).eps * (1 + abs(origin) / unit)
        np.testing.assert_allclose(after.scale, before.scale, atol=4 * blur)


@pytest.mark.parametrize("seed", SEEDS)
def test_walls_far_away_change_no_verdict(seed):
    for theta, expected in clouds(seed):
        for lower, upper in (-10, 10), (-1e7, 1e7), (-10, 1e7):
            assert judged(in_wells(domain=Box(lower=lower, upper=upper)), theta)[0] == expected


def height(origin, unit, theta):
    return wells(origin, unit, theta) + 1e-2 * pull(origin, unit, theta)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_empty_lower_well_is_seen_from_any_origin(seed):
    """The energy is linear, so a third of the mass gains a third of the 0.64 between the wells."""
    random = np.random.default_rng(seed)
    unit = np.float32(10 ** random.uniform(-4, 4))
    origin = np.float32(unit * random.normal() * 100)
    problem = pdajax.Moments(features=Partial(height, origin, unit), loss=jnp.sum, lambda2=1e-2)
    floors = np.sort(np.roots([4, 0, -4 + 0.02, 0.3 + 0.02]).real)[[0, 2]]
    low, high = (origin + unit * (floor + 0.1 * white(random, 1) / (12 * floor**2 - 4) ** 0.5) for floor in floors)
    status, figures = judged(problem, high)
    assert status == Status.NOT_MIXED and 0.1 < figures.trapped < 0.64 / 3
    assert judged(problem, low)[0] == Status.OK


def ripple(centre, particles):
    return jnp.mean(1 - jnp.cos(particles - centre))


@pytest.mark.parametrize(
    ("shift", "width", "expected"), [(0, 1, "OK"), (0.02, 1, "NOT_CONVERGED"), (0, 4, "NOT_CONVERGED")]
)
def test_turning_the_torus_changes_no_verdict(shift, width, expected):
    cloud, scales = shift + width * 1e-5**0.5 * white(np.random.default_rng(0), 1), []
    for centre in 0.0, np.pi, 1.0, 2 * np.pi - 1e-3:
        problem = Functional(energy=Partial(ripple, np.float32(centre)), lambda2=1e-5, domain=Torus(period=2 * np.pi))
        status, figures = judged(problem, (centre + cloud) % (2 * np.pi))
        assert status.name == expected
        scales.append(figures.scale)
    np.testing.assert_allclose(scales, scales[0], rtol=0.02)


def bowl(centre, particles):
    return jnp.mean((particles - centre) ** 2) / 2


@pytest.mark.parametrize("centre", [0, 1e5])
def test_particles_at_one_point_far_from_the_origin(centre):
    problem, solver = (
        Functional(energy=Partial(bowl, np.float32(centre)), lambda2=1e-5),
        pdajax.GradientDescent(step_size=1e-6),
    )
    for offset, expected in (2, Status.NOT_CONVERGED), (0, Status.OK):
        assert short_run(problem, solver, np.full(32, centre + offset, np.float32)).status == expected


def wrong_variance(unit, particles):
    return ((particles / unit).var() - 4) ** 2


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
def test_the_top_of_a_hill_is_not_ok(unit):
    problem = Functional(energy=Partial(wrong_variance, np.float32(unit)), lambda1=0.01 / unit**2, lambda2=0.01)
    solution = short_run(problem, pdajax.GradientDescent(step_size=0.01), np.zeros(32, np.float32))
    assert solution.trace["risk"][-1] == 16 and solution.status == Status.NOT_CONVERGED


def test_a_far_wall_costs_a_sampler_no_digits():
    """The law is exponential, of mean 1."""
    problem = Functional(energy=jnp.mean, lambda2=1, domain=Box(lower=0, upper=1e8))
    solution = pdajax.solve(problem, pdajax.MFLD(), np.ones(1024, np.float32), num_steps=300, key=KEY)
    assert (solution.particles > 0).all()
    assert_mean(solution.particles, 1)


def closeness(a, b):
    return jnp.exp(-2 * (a - b) ** 2)


def three_wells(theta):
    return -jnp.mean(closeness(theta, jnp.array([-2.0, 0, 2])))


@pytest.mark.parametrize("wall", [100, 1e6])
def test_wells_are_found_in_a_box_of_any_width(wall):
    """The optimum puts a third of the mass in each."""
    problem = pdajax.Interaction(
        kernel=closeness, potential=three_wells, convex=True, lambda2=0, domain=Box(lower=-wall, upper=wall)
    )
    optimum, particles = np.mean([three_wells(a) for a in (-2.0, 0.0, 2.0)]) / 2, start(problem, 32, 0.0)
    solution = pdajax.solve(problem, pdajax.ConicDescent(), particles, num_steps=10, key=KEY)
    assert solution.status == Status.OK and abs(solution.trace["risk"][-1] - optimum) < 1e-5
    unsolved = replace(solution, particles=particles, state=None)
    assert optimum - 1e-3 < pdajax.certify_energy(problem, unsolved, key=KEY, num_steps=300).lower_bound <= optimum


def bump(centre, theta, _):
    return jnp.exp(-((10 * (theta / centre - 1)) ** 2) / 2)


@pytest.mark.parametrize("centre", [50, 0.01, -2000])
def test_a_well_is_found_at_any_scale(centre):
    """The best network shares its mass between one point near the bump and the origin, which costs nothing."""
    mass, place = np.meshgrid(np.linspace(0.98, 1, 2001), np.linspace(0.97, 1, 2001))
    optimum = np.min((mass * np.exp(-50 * (place - 1) ** 2) - 1) ** 2 / 2 + 0.0025 * mass * place**2)
    neuron, lambda1 = Partial(bump, np.float32(centre)), 0.0025 / centre**2
    problem = pdajax.Problem(
        neuron=neuron, loss=pdajax.losses.squared, data=(np.zeros(1), np.ones(1)), lambda1=lambda1, lambda2=0
    )
    particles = np.random.default_rng(0).normal(size=32).astype(np.float32)
    solution = pdajax.solve(problem, pdajax.ConicDescent(), particles, num_steps=10, key=KEY)
    assert solution.status == Status.OK
    np.testing.assert_allclose(
        solution.trace["risk"][-1] + lambda1 * solution.trace["regularizer"][-1], optimum, rtol=1e-4
    )
    unsolved = replace(solution, particles=particles, state=None)
    assert pdajax.certify_energy(problem, unsolved, key=KEY, num_steps=300).lower_bound <= optimum


def log_gaussian(mean, x):
    return -((x - mean) ** 2) / 2


@pytest.mark.parametrize("rows", [[1990, 1990, 2000, 2000, 2000, 2010], [-8, -8, 0, 0, 0, 8]], ids=["far", "near"])
def test_a_mixture_is_found_wherever_its_rows_lie(rows):
    """The rows are so far apart that the optimum is their own distribution, whose energy is its entropy."""
    problem, optimum = pdajax.Mixture(log_likelihood=log_gaussian, data=np.float32(rows), lambda2=1e-3), 1.011404
    particles = np.random.default_rng(0).normal(size=32).astype(np.float32)
    solution = pdajax.solve(problem, pdajax.AugmentedPDA(), particles, num_steps=200, key=KEY)
    assert solution.status == Status.OK and solution.trace["risk"][-1] - optimum < 0.01
    for held in solution, replace(solution, particles=particles):
        assert optimum - 1e-3 < pdajax.certify_energy(problem, held, key=KEY, num_steps=300).lower_bound <= optimum
    exact = pdajax.solve(problem, pdajax.ConicDescent(), particles, num_steps=10, key=KEY)
    assert exact.status == Status.OK and abs(exact.trace["risk"][-1] - optimum) < 1e-5


def log_poisson(rate, count):
    return jax.scipy.stats.poisson.logpmf(count, rate)


def test_mass_on_a_wall_where_a_likelihood_is_zero():
    """The optimum has the rates 0 and 20, in the rows' own shares, to within `exp(−20)`."""
    problem = pdajax.Mixture(log_likelihood=log_poisson, data=np.float32([0, 0, 0, 20]), domain=Box(lower=0, upper=30))
    solver = pdajax.GradientDescent(step_size=0.1)
    for rate, expected in (20, Status.OK), (12, Status.NOT_CONVERGED):
        solution = short_run(problem, solver, np.float32([0, 0, 0, rate]))
        assert solution.status == expected and (solution.particles[:3] == 0).all()


def stated(values):
    """A classifier with one of each kind of value that is checked."""
    neuron, box = pdajax.neurons.Simple(), Box(lower=-5, upper=values["upper"])
    data, weights = (values["x"], values["y"]), values["weights"]
    problem = replace(PROBLEM, neuron=neuron, loss=pdajax.losses.logistic, data=data, sample_weight=weights, domain=box)
    solver = pdajax.EFP(step_size=values["alpha"], sampler=pdajax.Langevin(step_size=values["step"], num_steps=2))
    return replace(problem, lambda1=values["lambda1"], lambda2=values["lambda2"]), solver


def solved(values):
    particles = values["particles"]
    return pdajax.solve(*stated(values), particles, num_steps=3, key=KEY, tolerance=values["tolerance"])


GOOD = {"x": np.int32(3 * X), "y": np.sign(Y), "weights": np.ones(32), "particles": np.zeros((8, 2)), "upper": 5.0}
GOOD |= {"lambda1": 0.01, "lambda2": 0.01, "alpha": 0.5, "step": 0.01, "tolerance": 0.01}
BAD = [
    *[("x", np.int32(3 * X) + 2**24 + 1), ("y", 1.0 * (Y > 0)), ("y", np.nan * Y), ("weights", -Y), ("weights", 0 * Y)],
    *[("particles", np.full((8, 2), np.inf)), ("upper", -6.0), ("upper", np.inf), ("lambda1", -1.0), ("lambda2", 0.0)],
    *[("lambda2", np.nan), ("alpha", 2.0), ("step", 0.0), ("tolerance", -1.0)],
]


def test_what_is_refused_outside_jit_is_invalid_inside():
    members = [GOOD, *(GOOD | {name: value} for name, value in BAD)]
    for values in members[1:]:
        with pytest.raises(ValueError):
            solved(values)
    sweep = jax.vmap(solved)(jax.tree.map(lambda *values: np.stack(values), *members))
    assert (sweep.status == Status.INVALID).tolist() == [False] + [True] * len(BAD)
    assert sweep.state.step.tolist() == [3] + [0] * len(BAD)


def test_particles_that_could_not_be_drawn_are_nan_and_their_run_invalid():
    def run(lambda2):
        problem = replace(PROBLEM, lambda2=lambda2)
        return short_run(problem, pdajax.MFLD(), start(problem, 64, LIKE))

    sweep = jax.vmap(run)(jnp.array([0.01, 0.0]))
    assert sweep.status[0] != Status.INVALID == sweep.status[1] and np.isnan(sweep.particles[1]).all()


def test_an_invalid_problem_has_no_bound():
    solution = short_run()
    bound = jax.jit(
        lambda lambda1: pdajax.certify_energy(replace(PROBLEM, lambda1=lambda1), solution, key=KEY, num_steps=1)
    )
    assert bound(-1e-9).lower_bound == -np.inf < bound(0.01).lower_bound


@pytest.mark.parametrize("solver", [pdajax.AugmentedPDA(), pdajax.MFLD(birth_death=True), pdajax.PDA(rescue=True)])
def test_a_path_through_jumps_is_refused(solver):
    with pytest.raises(ValueError, match="birth_death=False"):
        run = functools.partial(short_run, solver=solver, derivative="path")
        jax.eval_shape(jax.grad(lambda a: run(replace(PROBLEM, lambda1=a)).particles.sum()), 0.01)


def test_no_two_paths_share_a_key():
    roots = [key_for(jnp.uint32([7, 9]), purpose) for purpose in Purpose]
    children = jax.vmap(jax.vmap(subkey, (None, 0)), (0, None))
    levels = [jnp.stack(roots)]
    for _ in range(3):
        levels.append(children(levels[-1], jnp.arange(12)).ravel())
    words = np.concatenate([jax.random.key_data(level) for level in levels])
    assert len(np.unique(words, axis=0)) == len(words)
