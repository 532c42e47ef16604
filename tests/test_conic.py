"""`ConicDescent`, against convex programs on fine grids and conditions of optimality."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import pdajax
from grids import best_on_grid, squared_risk
from pdajax.domains import Box, Sphere, Torus
from support import KEY, PROBLEM, start

SOLVER = pdajax.ConicDescent()
MODES = np.arange(1.0, 9)


def waves(position, mode):
    return jnp.stack([jnp.cos(mode * position), jnp.sin(mode * position)])


def spike(theta, mode):
    return theta["sign"] * waves(theta["position"], mode)


def unit_cost(theta):
    return 1.0


def deconvolution(positions, heights, lambda1):
    y = np.einsum("r,crk->kc", heights, waves(positions[:, None], MODES[None]))
    domain = {"position": Torus(period=2 * np.pi), "sign": Box(lower=-1, upper=1)}
    loss, free = pdajax.losses.squared, {"regularizer": unit_cost, "free_mass": True}
    problem = pdajax.Problem(
        neuron=spike, loss=loss, data=(MODES, y), lambda1=lambda1, lambda2=0, domain=domain, **free
    )
    return problem, start(problem, 12, {"position": 0.0, "sign": 0.0})


def lasso_on_grid(problem):
    atoms = np.moveaxis(waves(np.linspace(0, 2 * np.pi, 4000)[None], MODES[:, None]), (0, 2), (2, 0)).reshape(-1, 16)
    features, y = np.concatenate([atoms, -atoms]).astype(float), problem.data[1].ravel()
    return best_on_grid(squared_risk(y, 2.0), features, np.full(8000, problem.lambda1), free_mass=True)


def energies(problem, solution):
    return np.asarray(solution.trace["risk"] + problem.lambda1 * solution.trace["regularizer"], float)


def steps(problem, particles, count):
    state = SOLVER.init(problem, particles, key=KEY)
    for _ in range(count):
        state = SOLVER.step(problem, state)[0]
    return state


@pytest.mark.parametrize("seed", range(3))
def test_signed_spikes_are_found_and_certified(seed, strict):
    random = np.random.default_rng(seed)
    positions = np.array([0.5, 2.0, 3.5, 5.0]) + random.uniform(0, 0.5, 4)
    heights = random.choice([-1, 1], 4) * random.uniform(1, 5, 4)
    problem, particles = deconvolution(positions, heights, 0.05)
    solution = pdajax.solve(problem, SOLVER, particles, num_steps=4, key=KEY)
    energy, optimum = energies(problem, solution), lasso_on_grid(problem)
    assert solution.status == pdajax.Status.OK and np.all(np.diff(energy) <= 1e-6 * energy[0])
    assert optimum * (1 - 1e-3) < energy[-1] < optimum * (1 + 1e-6)
    near = np.abs(np.subtract.outer(positions, solution.particles["position"])) < 0.05
    np.testing.assert_allclose(near @ (solution.weights * solution.particles["sign"]), heights, atol=0.15)
    np.testing.assert_allclose(
        np.mean((solution.predict(MODES) - problem.data[1]) ** 2), solution.trace["risk"][-1], 1e-3
    )
    early = dataclasses.replace(solution, state=SOLVER.init(problem, particles, key=KEY), particles=particles)
    bound = pdajax.certify_energy(problem, early, key=KEY, num_steps=500).lower_bound
    assert optimum * (1 - 2e-3) < bound <= optimum
    assert pdajax.certify_energy(problem, early, key=KEY, num_steps=1).lower_bound <= optimum


def test_a_cost_too_high_for_any_spike_leaves_no_mass():
    problem, particles = deconvolution(np.array([1.0]), np.array([1.0]), 2.0)
    solution = pdajax.solve(problem, SOLVER, particles, num_steps=4, key=KEY)
    assert solution.status == pdajax.Status.OK and not solution.weights.any()
    np.testing.assert_allclose(pdajax.certify_energy(problem, solution, key=KEY).lower_bound, 0.5, rtol=1e-5)


def test_a_saved_run_resumes_exactly(tmp_path):
    problem, particles = deconvolution(np.array([1.0, 1.3, 4.0]), np.array([1.0, -2.0, 1.0]), 0.01)
    first, whole = (pdajax.solve(problem, SOLVER, particles, num_steps=count, key=KEY) for count in (1, 3))
    pdajax.save(tmp_path / "run.npz", first.state)
    rest = pdajax.resume(problem, SOLVER, pdajax.load(tmp_path / "run.npz", like=first.state), num_steps=2)
    jax.tree.map(np.testing.assert_array_equal, (rest.particles, rest.weights), (whole.particles, whole.weights))


def test_a_mixture_in_fifty_dimensions_gives_each_row_its_own_point():
    """The rows lie 50 nats apart, so the optimum has the density 1/n at each."""
    x = np.random.default_rng(0).normal(size=(40, 50)) + 3
    mixture = pdajax.Mixture(log_likelihood=lambda mean, x: -jnp.sum((x - mean) ** 2) / 2, data=x)
    state = steps(mixture, np.zeros((48, 50)), 8)
    logs = -np.sum((x[None] - np.asarray(state.particles)[:, None]) ** 2, axis=2) / 2
    np.testing.assert_allclose(special.logsumexp(logs, 0, np.asarray(state.weights)[:, None]), -np.log(40), atol=1e-2)


def test_charges_on_a_sphere_cancel_their_targets():
    """The kernel discrepancy to three points, of unequal mass, is zero only there."""
    targets, shares = jnp.eye(3), jnp.array([0.5, 0.3, 0.2])
    problem = pdajax.Interaction(
        kernel=lambda a, b: jnp.exp(3 * a @ b),
        potential=lambda a: -shares @ jnp.exp(3 * targets @ a),
        lambda2=0,
        domain=Sphere(),
    )
    state = steps(problem, start(problem, 8, jnp.zeros(3)), 5)
    np.testing.assert_allclose(np.linalg.norm(state.particles, axis=1), 1, rtol=1e-6)
    np.testing.assert_allclose(state.weights @ (state.particles > 0.99), shares, atol=2e-3)


@pytest.mark.parametrize(
    ("problem", "error", "message"),
    [
        (pdajax.Functional(energy=jnp.var, lambda2=0), TypeError, "MFLD"),
        (pdajax.Interaction(kernel=lambda a, b: -jnp.log(abs(a - b).sum()), lambda2=0), ValueError, "finite"),
        (dataclasses.replace(PROBLEM, data=pdajax.Stream(sample=print, batch_size=32)), ValueError, "Stream"),
    ],
)
def test_what_has_no_masses_is_refused(problem, error, message):
    with pytest.raises(error, match=message):
        pdajax.solve(problem, SOLVER, start(count=64), num_steps=1, key=KEY)
