"""Whether particles are too hot or too cold, and how much of what a descent gains is only heat.

Particles at equilibrium lie above the floors of their wells, so a quench always gains energy, and loses as much or more
in entropy. If the particles are `1/u` times as hot as they should be, cooling them to λ₂ gains `fall·(1 − u + u·log u)`
in all, where `fall` is the energy of the whole quench. Two thermometers give `u`.
"""

import math
from typing import Any

from pdajax._base.arrays import Array, namespace
from pdajax._base.trees import quotient
from pdajax._diagnostics.sample import Subsample

STEEPEST = 4  # the highest power of the distance that a well is taken to rise by
PROBE = 0.3  # of a well's thermal width: short enough to read its curvature, and long enough to cross some kinks
SAMPLER_BIAS = 0.2  # how much too hot a sound sampler may run: that costs under 2% of the heat
RARITY = 4  # chance passes its allowance in at most one run of e⁴
STANDARD_ERRORS = 3  # of a miss of Stein's identity, that are put down to chance
LARGEST_MISS = 0.999  # which keeps the gain finite where all the particles coincide


def _by_work(fall: Array, work: Array, heat: Array) -> Array:
    """Equipartition: at equilibrium `E ∇V·(θ − floor) = 2·heat`, in a well of any shape. That mean is the `work`.

    A well that rises as the power `k` of the distance has `work = k·fall`. From a plateau `k` is taken as 1.
    """
    return quotient(2 * heat, namespace(work).clip(work, fall, STEEPEST * fall), 1)


def probe_move(sample: Subsample, theta: Array, squared_forces: Array, normal: Array) -> Array:
    """A random move, shorter than the thermal width `λ₂/|∂ⱼV|` of each column. Walls would spoil its reading."""
    widths = sample.xp.where(sample.space.walled, 0, quotient(sample.lambda2, sample.xp.sqrt(squared_forces)))
    return sample.space.tangent(theta, PROBE * widths[None] * normal)


def reading(sample: Subsample, count: int, curvature: Array, scatter: Array) -> Array:
    """`u`, from the mean of the probe times the change in `∇V`, and the mean square of that product's terms.

    At equilibrium `E (∂ⱼV)² = λ₂·E ∂ⱼ²V` in each column, by parts. It errs by one standard error on the cool side.
    """
    columns = int((~sample.space.walled & ~sample.space.discrete).sum())
    return quotient(curvature + sample.xp.sqrt(scatter / count), PROBE**2 * sample.lambda2 * columns, 1)


def _cooling_gain(xp: Any, fall: Array, u: Array) -> Array:
    u = xp.maximum(xp.fmin(u, 1), 0)
    return fall * (1 - u + u * xp.log(xp.where(u > 0, u, 1)))


def beyond_heat(sample: Subsample, count: int, fall: Array, work: Array, coolness: Array) -> Array:
    """The part of a quench's `fall` that is left once the entropy is paid for.

    The work sees errors in every direction. Where it is more than a sampler's bias and chance explain, the rest is
    drift and not heat, and costs no entropy. But it reads low when particles are hot enough to leave their wells. The
    probe sees that, but reads high when only the stiffest directions are hot, so it can't claim the usual heat.
    """
    xp, u = sample.xp, _by_work(fall, work, sample.heat)
    doubt = SAMPLER_BIAS + 3 * math.sqrt(2 / max(count * sample.space.dimension, 1))  # three errors of a chi-squared
    by_work = xp.fmax(_cooling_gain(xp, fall, u), fall * (1 - (1 + doubt) * u))
    return xp.maximum(by_work, xp.minimum(_cooling_gain(xp, fall, coolness), fall - sample.heat))


def by_chance(lambda2: Array, count: int, freedom: int) -> Array:
    """What fitting `freedom` parameters may gain from `count` particles at equilibrium.

    It is `λ₂/2M` times a chi-squared of so many degrees, whose tail is bounded by Laurent and Massart (2000).
    """
    quantile = freedom + 2 * math.sqrt(freedom * RARITY) + 2 * RARITY
    return lambda2 / (2 * count) * quantile


def gain_by_spreading(sample: Subsample, theta: Array, gradient: Array) -> Array:
    """For particles that are too cold in a domain, where no stretch keeps them inside.

    Let a flow `f` that stays in the domain carry them apart. It adds entropy at the rate `E div f` and energy at the
    rate `E f·∇V`. At equilibrium `λ₂·E div f = E f·∇V`, by parts (Stein's identity). Each flow here has `div f = 1` in
    a tight cluster. So a Gaussian with a share `v` of its right variance misses the identity by `λ₂·(1 − v)`, and it
    lies `λ₂·(v − 1 − log v)/2` above the optimum for each dimension.
    """
    xp, space, gain = sample.xp, sample.space, 0 * sample.lambda2
    for domain, leaf, force in zip(space.domains, space.blocks(theta), space.blocks(gradient), strict=True):
        if (rates := domain._outflow(leaf, quotient(force, sample.lambda2))) is not None:
            entropy, energy = rates
            chance = STANDARD_ERRORS * (entropy - energy).std(axis=0) / math.sqrt(len(theta))
            miss = xp.clip(entropy.mean(axis=0) - xp.abs(energy.mean(axis=0)) - chance, 0, LARGEST_MISS)
            dimension = domain._dimension(leaf.shape[1]) / entropy.shape[1]  # that each flow stands for
            gain = gain + sample.lambda2 * dimension / 2 * xp.nansum(-miss - xp.log1p(-miss))
    return gain
