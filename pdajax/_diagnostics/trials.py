"""Three short descents from a run's particles, one after another. What they gain, the run has yet to gain.

They share one loop, so the objective's gradient is compiled once. `cloud` says what each descends.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdajax._base.trees import select
from pdajax._diagnostics.cloud import QUENCH, REWEIGHT, STRETCH, Cloud, Seen, joined
from pdajax._diagnostics.heat import probe_move, reading
from pdajax._diagnostics.reach import FIRST_REACH, inner, integrals, next_move
from pdajax._numerics.quasi_newton import Descent, Place

MEMORY = 5  # steps remembered
GRADIENTS = {STRETCH: 5, QUENCH: 24, REWEIGHT: 9}
QUENCH_START, REWEIGHT_START, END = np.cumsum(list(GRADIENTS.values())).tolist()
PROBE_AT = QUENCH_START + 1  # this gradient goes on a random move, which reads the curvature and is then undone
KICK_AT = QUENCH_START + 4  # if nothing is gained by then, a random move is kept: the top of a hill is flat too


class Trials(NamedTuple):
    """
    Attributes:
        gains: Of each descent. They are infinite if the particles' energy or forces are.
        theta: The particles as the quench began.
        gradient: `∇V` there.
        work: The gain that this gradient promised for the quench's whole move.
        coolness: λ₂ over the temperature that the probe read there.
        quenched: The particles as the quench left them, with any angles unwrapped.
        outputs: The predictions at the very start and after the quench, on axis 0; or `None`.
    """

    gains: Array
    theta: Array
    gradient: Array
    work: Array
    coolness: Array
    quenched: Array
    outputs: Any


class _Carry(NamedTuple):
    descent: Descent
    seen: Seen  # at the descent's point
    gained: Array  # over all the descents so far
    unquenched: Place
    outputs: Any


def _step(cloud: Cloud, normal: Array, carry: _Carry, t: Array) -> tuple[_Carry, Array]:
    """One gradient. A descent's first stays where it is, to take the new objective's gradient there."""
    stage = jnp.where(t < QUENCH_START, STRETCH, jnp.where(t < REWEIGHT_START, QUENCH, REWEIGHT))
    first, old, at = (t == 0) | (t == QUENCH_START) | (t == REWEIGHT_START), carry.descent, carry.descent.at
    probe = probe_move(cloud.guide, cloud.shares, at.position[:, :-1], at.gradient[:, :-1], normal)
    kicked = (t == KICK_AT) & (carry.gained <= at.rounding)
    shake = jnp.where(kicked, FIRST_REACH * cloud.size * cloud.space.tangent(at.position[:, :-1], normal), probe)
    downhill = next_move(old, cloud.masses, carry.seen.sizes)
    move = jnp.where(kicked | (t == PROBE_AT), joined(shake, jnp.zeros_like(probe[:, :1])), downhill)
    trial, seen, outputs = cloud.evaluate(stage, cloud.inside(at.position + jnp.where(first, 0, move)))
    kicked &= jnp.isfinite(trial.value)

    step, bend = trial.position - at.position, trial.gradient - at.gradient
    bends = step * bend
    slope, curvature, scatter = jnp.stack(integrals(cloud.masses, step * at.gradient, bends, bends**2)).sum(axis=1)
    new, fall = old.learn(trial, bend, slope, curvature)
    descent = select(first | kicked, Descent.start(trial, MEMORY), select(t == PROBE_AT, old, new))
    moved = kicked | ~first & (t != PROBE_AT) & (fall > 0)
    # A kick is charged for the rounding of every later step, so that rolling back down gains nothing.
    fall = jnp.where(kicked, at.value - trial.value - END * jnp.maximum(trial.rounding - at.rounding, 0), fall)
    gained = carry.gained + jnp.where(moved, fall if cloud.judge is cloud.guide else carry.seen.judged - seen.judged, 0)

    slots = jnp.stack([t == 0, t == REWEIGHT_START])
    outputs = jax.tree.map(
        lambda z, kept: jnp.where(slots.reshape(2, *[1] * z.ndim), z[None], kept), outputs, carry.outputs
    )
    unquenched = select(t == QUENCH_START, trial, carry.unquenched)
    carry = _Carry(descent, select(first | moved, seen, carry.seen), gained, unquenched, outputs)
    return carry, jnp.stack([gained, curvature, scatter])


def try_moves(cloud: Cloud, normal: Array) -> Trials:
    forms = jax.eval_shape(cloud.evaluate, jnp.int32(STRETCH), cloud.origin)
    blank, seen, outputs = jax.tree.map(lambda form: jnp.zeros(form.shape, form.dtype), forms)
    outputs = jax.tree.map(lambda z: jnp.stack([z, z]), outputs)
    start = _Carry(Descent.start(blank._replace(position=cloud.origin), MEMORY), seen, blank.value, blank, outputs)
    steps = np.arange(END if cloud.guide.offers.first_variation else REWEIGHT_START, dtype=np.int32)
    end, rows = lax.scan(functools.partial(_step, cloud, normal), start, jnp.asarray(steps))

    # The judge's gain falls again once a descent overfits, so each descent has the best that it reached.
    so_far = steps[None] < np.array([QUENCH_START, REWEIGHT_START, END])[:, None]
    best = jnp.where(so_far, rows[None, :, 0], 0).max(axis=1)
    before = end.unquenched
    work = inner(cloud.masses, before.gradient, before.position - end.descent.at.position)
    theta, gradient = before.position[:, :-1], before.gradient[:, :-1]
    sound = jnp.isfinite(before.value + inner(cloud.masses, gradient, gradient))
    gains = jnp.where(sound, jnp.diff(best, prepend=0), jnp.inf)
    coolness = reading(cloud.guide, len(theta), *rows[PROBE_AT, 1:])
    return Trials(gains, theta, gradient, work, coolness, end.descent.at.position[:, :-1], end.outputs)
