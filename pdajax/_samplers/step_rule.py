"""The rule for a step that the user didn't give. It keeps one number, the largest curvature Λ.

Each sampler turns Λ into a step. Before a scan, `probe` looks for stiffness that no move has met yet. After it,
`review` asks whether the moves were accurate. If not, the scan is undone and Λ grows fourfold, which at least
halves the step.
"""

import jax.numpy as jnp
from jax import Array, lax

from pdajax._base.trees import quotient, row_dots
from pdajax._samplers.target import Chain, Point, Target, Trip

FIRST_PROBES = 8  # power iterations from a random direction; later, one keeps up
PROBE_LENGTH = 0.25  # as a share of a typical move, √(τ/Λ)
SETTLING = 20  # outer steps, in which the potential changes fast and every scan is probed
UPDATES_PER_PROBE = 20  # after that
NOISE_MEMORY = 0.9  # one estimate of a variance is rough, so average about ten
SPARE = 0.1  # of what a step is sure to gain, which its noise may cost

GROWTH = 4.0  # of Λ, when a scan is undone
SECANT_LIMIT = 2.0  # times Λ: halfway to the curvature at which a step of 1/√Λ diverges
LARGEST_RISE = 100  # budgets, which is half of the objective's scale: no swing on the way down should cost more
NEGLIGIBLE = 0.1  # of the target's budget: motion with less energy is left alone, or a kink would stop it altogether
RELAXATION = 2.0  # outer steps that Λ takes to fall, at first; later it takes a tenth of the steps so far


def _thermal_energy(target: Target) -> Array:
    """A particle's mean kinetic energy at equilibrium, or a negligible energy if that is more."""
    return jnp.maximum(target.space.dimension * target.temperature / 2, NEGLIGIBLE * target.budget)


def probes_due(target: Target, chain: Chain, t: Array, num_steps: int) -> Array:
    """With one batch to a step, no secant holds Λ up between probes, so it must have few steps to fall in."""
    period = max(UPDATES_PER_PROBE // num_steps, 1) if target.halves is None else 2
    due = (t <= SETTLING) | (t % period == 0)
    return jnp.where(chain.curvature > 0, due, FIRST_PROBES).astype(jnp.int32)


def probe(target: Target, point: Point, chain: Chain, key: Array, count: Array) -> Chain:
    """Raise Λ to what `count` power iterations find, at the cost of one gradient each.

    The products are secants over part of a move rather than Hessian products, which are blind to a kink
    such as ReLU's. `key` is the one that gave `point`.
    """
    theta = point.theta
    rounding = jnp.finfo(theta.dtype).eps ** 0.5 * (jnp.sqrt(row_dots(theta, theta)) + jnp.sqrt(target.temperature))
    warmth = 2 * _thermal_energy(target) / max(target.space.dimension, 1)

    def iterate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        direction, curvature = target.space.tangent(theta, carry[0]), jnp.maximum(carry[1], chain.curvature)
        typical = jnp.sqrt(quotient(warmth, curvature))
        reach, sizes = jnp.maximum(PROBE_LENGTH * typical, rounding), jnp.sqrt(row_dots(direction, direction))
        if target.coupled:  # one direction for them all, so its rows keep their proportions
            reach, sizes = reach.mean(keepdims=True), sizes.max(keepdims=True)
        shift = quotient(reach, sizes)[:, None] * direction
        end = target.space.move(theta, shift)[0]  # a bounce is no curvature, so the gradient isn't carried along
        change = target.evaluate(end, key, point.extra).gradient - target.space.tangent(end, point.gradient)
        changes, lengths = row_dots(change, change), row_dots(shift, shift)
        if target.coupled:
            changes, lengths = changes.sum(keepdims=True), lengths.sum(keepdims=True)
        secant = jnp.sqrt(quotient(changes, lengths))
        seen = (secant > 0) & jnp.isfinite(secant)
        direction = jnp.where(seen[:, None], change * lax.rsqrt(jnp.where(seen, changes, 1))[:, None], direction)
        return direction, jnp.where(seen, secant, carry[1])

    direction, secants = lax.fori_loop(0, count, iterate, (chain.direction, target.confinement + 0 * rounding))
    curvature = jnp.maximum(secants.max(), jnp.maximum(chain.curvature, target.confinement))
    curvature = jnp.maximum(curvature, target.temperature / target.space.longest_move**2)
    # Where nothing curves, any first step will do: `review` corrects it.
    return chain._replace(direction=direction, curvature=jnp.where(curvature == 0, 1, curvature))


def measure_noise(target: Target, point: Point, chain: Chain, key: Array) -> Chain:
    """Update the gradient's variance from a second, independent, subsample.

    Far from the optimum more noise can be afforded, so the budget grows by a share of what one step is sure to gain.
    """
    if target.halves is None:
        one, other, share = point.gradient, target.evaluate(point.theta, key, point.extra).gradient, 1.0
    else:
        one, other, share = *target.halves(point.theta), 0.5
    variance = share * row_dots(other - one, other - one).mean() / 2
    gain = jnp.maximum(row_dots(other, one).mean() - variance, 0) / (2 * chain.curvature)
    noise = variance / (target.budget + SPARE * gain + jnp.finfo(variance.dtype).tiny)
    return chain._replace(noise=jnp.where(chain.noise > 0, noise + NOISE_MEMORY * (chain.noise - noise), noise))


def quiet_step(chain: Chain) -> Array:
    """The Langevin step `η` at which the gradient's noise, adding `η·Var/4` of energy, spends the budget."""
    return 4 / chain.noise


def _secant(target: Target, trip: Trip, count: int, curvature: Array) -> Array:
    """The largest `‖ΔG‖/‖Δθ‖`. No move counts as shorter than is usual, as a short one across a kink has any secant."""
    usual = jnp.maximum(trip.length.mean(), 2 * count * NEGLIGIBLE * target.budget / curvature)
    return jnp.sqrt(jnp.max(trip.change / (jnp.maximum(trip.length, usual) + jnp.finfo(usual.dtype).tiny)))


def relaxed(curvature: Array, t: Array) -> Array:
    """Λ falls when nothing holds it up, and ever more slowly: a step that follows the state would bias it."""
    return curvature * (1 - 1 / (RELAXATION + t / 10)).astype(curvature.dtype)


def review(
    target: Target, first: Point, last: Point, trip: Trip, count: int, curvature: Array, t: Array
) -> tuple[Array, Array]:
    """Whether to keep `count` moves from `first` to `last`, and the next Λ."""
    # A subsampled secant is mostly noise. The two ends share a subsample, so the rise is not.
    secant = jnp.zeros_like(curvature) if target.subsampled else _secant(target, trip, count, curvature)
    keep = (secant <= SECANT_LIMIT * curvature) & jnp.isfinite(last.theta).all()
    if target.coupled:
        kinetic = curvature * trip.length.mean() / (2 * count)
        swing = (_thermal_energy(target) + kinetic) * count**0.5  # errors of either sign add as a random walk
        keep &= last.value - first.value <= swing + LARGEST_RISE * target.budget
    return keep, jnp.where(keep, jnp.fmax(secant, relaxed(curvature, t)), GROWTH * curvature)
