"""The rule for a step that the user didn't give. It keeps one number, the largest curvature Λ.

Each sampler turns Λ into a step. Before a scan, `probe` looks for stiffness that no move has met yet. After it,
`review` asks whether the moves were accurate. If not, the scan is undone and Λ grows fourfold, which at least
halves the step.
"""

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import row_dots
from pdajax._samplers.target import Chain, Point, Target, Trip

FIRST_PROBES = 8  # power iterations from a random direction; later, one keeps up
PROBE_LENGTH = 0.25  # as a share of a typical move, √(τ/Λ)
SETTLING = 20  # outer steps, in which the potential changes fast and every scan is probed
UPDATES_PER_PROBE = 20  # after that
NOISE_MEMORY = 0.9  # one estimate of a variance is rough, so average about ten

GROWTH = 4.0  # of Λ, when a scan is undone
SECANT_LIMIT = 2.0  # times Λ: halfway to the curvature at which a step of 1/√Λ diverges
ERROR_AIM = 0.1  # of the error that undoes a scan. The error goes as Λ^(−3/2), so at that limit Λ must grow by GROWTH
LARGEST_RISE = 100  # budgets, which is half of the objective's scale: no swing on the way down should cost more
OVERHEATING = 10  # budgets, at the most: an error's sign is mostly chance, so its mean is well below its size
NEGLIGIBLE = 0.1  # of the target's budget: motion with less energy is left alone, or a kink would stop it altogether
RELAXATION = 2.0  # outer steps that Λ takes to fall, at first; later it takes a tenth of the steps so far
ROUNDING = 16  # units in the last place, of a sum over examples


def _thermal_energy(target: Target) -> Array:
    """A particle's mean kinetic energy at equilibrium, or a negligible energy if that is more."""
    return jnp.maximum(target.space.dimension * target.temperature / 2, NEGLIGIBLE * target.budget)


def probes_due(chain: Chain, t: Array, num_steps: int) -> Array:
    due = (t <= SETTLING) | (t % max(UPDATES_PER_PROBE // num_steps, 1) == 0)
    return jnp.where(chain.curvature > 0, due, FIRST_PROBES).astype(jnp.int32)


def probe(target: Target, point: Point, chain: Chain, key: Array, count: Array) -> Chain:
    """Raise Λ to what `count` power iterations find, at the cost of one gradient each.

    The products are secants over part of a move rather than Hessian products, which are blind to a kink
    such as ReLU's. `key` is the one that gave `point`.
    """
    theta = point.theta
    rounding = jnp.finfo(theta.dtype).eps ** 0.5 * (jnp.sqrt(row_dots(theta, theta)) + jnp.sqrt(target.temperature))
    warmth = 2 * _thermal_energy(target) / target.space.dimension

    def iterate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        direction, curvature = target.space.tangent(theta, carry[0]), jnp.maximum(carry[1], chain.curvature)
        typical = jnp.where(curvature > 0, jnp.sqrt(warmth / curvature), 0)
        reach, sizes = jnp.maximum(PROBE_LENGTH * typical, rounding), jnp.sqrt(row_dots(direction, direction))
        if target.coupled:  # one direction for them all, so its rows keep their proportions
            reach, sizes = reach.mean(keepdims=True), sizes.max(keepdims=True)
        shift = jnp.where(sizes > 0, reach / sizes, 0)[:, None] * direction
        end = target.space.move(theta, shift)[0]  # a bounce is no curvature, so the gradient isn't carried along
        change = target.evaluate(end, key, point.extra).gradient - target.space.tangent(end, point.gradient)
        changes, lengths = row_dots(change, change), row_dots(shift, shift)
        if target.coupled:
            changes, lengths = changes.sum(keepdims=True), lengths.sum(keepdims=True)
        secant = jnp.sqrt(changes / lengths)
        seen = (secant > 0) & jnp.isfinite(secant)
        direction = jnp.where(seen[:, None], change * lax.rsqrt(changes)[:, None], direction)
        return direction, jnp.where(seen, secant, carry[1])

    direction, secants = lax.fori_loop(0, count, iterate, (chain.direction, target.confinement + 0 * rounding))
    curvature = jnp.maximum(secants.max(), jnp.maximum(chain.curvature, target.confinement))
    # Where nothing curves, any first step will do: `review` corrects it.
    return chain._replace(direction=direction, curvature=jnp.where(curvature == 0, 1, curvature))


def measure_noise(target: Target, point: Point, chain: Chain, key: Array) -> Chain:
    """Update the gradient's variance from a second, independent, subsample.

    Far from the optimum more noise can be afforded, so the budget grows by a share of what one step is sure to gain.
    """
    other = target.evaluate(point.theta, key, point.extra).gradient
    variance = row_dots(other - point.gradient, other - point.gradient).mean() / 2
    gain = jnp.maximum(row_dots(other, point.gradient).mean() - variance, 0) / (2 * chain.curvature)
    noise = variance / (target.budget + ERROR_AIM * gain + jnp.finfo(variance.dtype).tiny)
    return chain._replace(noise=jnp.where(chain.noise > 0, noise + NOISE_MEMORY * (chain.noise - noise), noise))


def quiet_step(chain: Chain) -> Array:
    """The Langevin step `η` at which the gradient's noise, adding `η·Var/4` of energy, spends the budget."""
    return 4 / chain.noise


def _secant(target: Target, trip: Trip, count: int, curvature: Array) -> Array:
    """The largest `‖ΔG‖/‖Δθ‖`. No move counts as shorter than is usual, as a short one across a kink has any secant."""
    usual = jnp.maximum(trip.length.mean(), 2 * count * NEGLIGIBLE * target.budget / curvature)
    return jnp.sqrt(jnp.max(trip.change / (jnp.maximum(trip.length, usual) + jnp.finfo(usual.dtype).tiny)))


def _energy_error(target: Target, first: Point, last: Point, trip: Trip) -> Array:
    """How far the change in `U` is from the work done, for each particle on average."""
    error = last.value - first.value - trip.work
    error = jnp.abs(error.mean()) if target.coupled else jnp.abs(error).mean()
    return jnp.maximum(error - ROUNDING * jnp.finfo(error.dtype).eps * jnp.abs(first.value).mean(), 0)


def _rise(target: Target, first: Point, last: Point) -> Array:
    """The rise in coupled particles' energy."""
    if not target.coupled:
        return jnp.zeros((), first.theta.dtype)
    return last.value - first.value if first.energy is None else last.energy - first.energy


def relaxed(curvature: Array, t: Array) -> Array:
    """Λ falls when nothing holds it up, and ever more slowly: a step that follows the state would bias it."""
    return curvature * (1 - 1 / (RELAXATION + t / 10)).astype(curvature.dtype)


def review(
    target: Target, first: Point, last: Point, trip: Trip, count: int, damping: Array, curvature: Array, t: Array
) -> tuple[Array, Array]:
    """Whether to keep `count` moves from `first` to `last`, and the next Λ."""
    kinetic = curvature * trip.length.mean() / (2 * count)
    allowed = (_thermal_energy(target) + kinetic) * count**0.5  # errors of either sign add as a random walk
    secant, error = _secant(target, trip, count, curvature), _energy_error(target, first, last, trip)
    if target.subsampled:  # both are then mostly noise. The two ends share a subsample, so `_rise` is not
        secant, error = jnp.zeros_like(secant), jnp.zeros_like(error)
    sound = _rise(target, first, last) <= allowed + LARGEST_RISE * target.budget
    keep = sound & (secant <= SECANT_LIMIT * curvature) & (error <= allowed) & jnp.isfinite(last.theta).all()
    aim = ERROR_AIM * allowed
    if target.coupled:  # errors heat the particles until friction takes the energy out as fast as they put it in
        descent = jnp.maximum(kinetic - _thermal_energy(target), 0)
        aim = jnp.minimum(aim, ERROR_AIM * descent + count * damping * OVERHEATING * target.budget)
    accurate = curvature * jnp.minimum((error / aim) ** (2 / 3), GROWTH)
    wanted = jnp.fmax(jnp.maximum(secant, relaxed(curvature, t)), accurate)
    return keep, jnp.where(keep, wanted, GROWTH * curvature)
