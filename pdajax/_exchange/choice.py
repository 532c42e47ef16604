"""Which kind of program a problem gets, and where it runs."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdajax._base.arrays import like_jax
from pdajax._base.checks import is_float
from pdajax._base.compile import float64_on_cpu, suits_host
from pdajax._base.trees import PyTree, flatten, length, row_size, working_dtype
from pdajax._exchange.dense import Dense
from pdajax._exchange.kernels import traits_of
from pdajax._exchange.program import Iterate, Program
from pdajax._exchange.search import MOST_STARTS
from pdajax._exchange.tiled import BLOCK, Tiled
from pdajax._objectives.prepare import prepare

MOST_WIDTH = 12  # dimensions, for Newton's method. Each costs a gradient, for every point of a search
MOST_ENTRIES = 2**23  # in a pool's columns and their derivatives
FEWEST_STARTS = 32  # of a tiled search. Up to `MOST_STARTS`, it has one for each particle


def one_of(particles: PyTree) -> PyTree:
    """A stack of one, of zeros in the working dtype."""
    return jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), working_dtype(particles)), particles)


def suits_newton(problem: Any, particles: PyTree, aims: bool) -> bool:
    """A network's neurons and loss often have kinks, where L-BFGS does better. It takes Newton's only for a gap."""
    offers, count, width = problem._offers, length(particles), row_size(particles)
    if not offers.own_dual or getattr(problem, "free_mass", False) or width > MOST_WIDTH or count > BLOCK:
        return False
    is_network = offers.rows and not offers.mixture and not problem.constraints
    entries = math.prod(problem._dual_shape(particles)) * (count + MOST_STARTS) * (1 + width)
    if entries > MOST_ENTRIES or (is_network and not aims):
        return False
    traits = traits_of(problem, one_of(particles))
    return not traits.has_opaque_loop and not (is_network and traits.has_branches)


def _tiled(xp: Any, problem: Any, particles: PyTree, aims: bool, starts: int | None) -> Tiled:
    starts = starts or (MOST_STARTS if aims else min(max(length(particles), FEWEST_STARTS), MOST_STARTS))
    return Tiled(xp, problem, particles, starts, ends_weighed=aims)


def traced_program(problem: Any, particles: PyTree, *, aims: bool, starts: int | None = None) -> Program:
    if suits_newton(problem, particles, aims):
        return Dense(jnp, problem, one_of(particles))
    return _tiled(jnp, problem, particles, aims, starts)


def widened(tree: PyTree) -> PyTree:
    """On the host, with every float in float64."""

    def widen(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(leaf, float if is_float(leaf) else None) if is_array else leaf

    return jax.tree.map(widen, tree)


@contextlib.contextmanager
def on_host(x64: bool = True) -> Iterator[None]:
    with float64_on_cpu(), jax.enable_x64(x64), like_jax():
        yield


def running(program: Program) -> contextlib.AbstractContextManager[None]:
    """For a host's program. A tiled one's kernels stay on the user's device."""
    return on_host(program.space.dtype == np.float64) if isinstance(program, Dense) else like_jax()


def host_program(
    stated: Any, prepared: Any, particles: PyTree, *, aims: bool, starts: int | None = None
) -> Program | None:
    """Unless the problem is traced or sharded. Use it `running`.

    A dense one is in float64, as constraints such as those on θ and θ² may cancel every digit of a float32. But a
    point at the brink of a jump must be one of the user's own floats, and a function may insist on those.
    """
    if not suits_host((prepared, particles)):
        return None
    if not suits_newton(prepared, particles, aims):
        return _tiled(np, prepared, particles, aims, starts)
    problem, like = jax.device_get(prepared), one_of(particles)
    if working_dtype(like) != np.float64 and not traits_of(prepared, like).may_jump:
        with on_host(), contextlib.suppress(TypeError, ValueError):
            problem, like = prepare(widened(stated), widened(like), constrained=True)
    with on_host(jax.tree.leaves(like)[0].dtype == np.float64):
        program = Dense(np, problem, like)
    program.precision = np.finfo(working_dtype(particles)).eps
    return program


def iterate_of(program: Program, particles: PyTree, weights: Any, multipliers: Any) -> Iterate:
    """Multipliers that aren't known are taken as 0, which gives a bound that is only weaker."""
    xp, dtype = program.xp, program.space.dtype
    values = xp.zeros_like(program.lower) if multipliers is None else xp.asarray(multipliers.values, dtype)
    theta = flatten(jax.tree.map(lambda leaf: xp.asarray(leaf, dtype), particles))
    return program.iterate(program.space.project(theta), xp.asarray(weights, dtype), values)
