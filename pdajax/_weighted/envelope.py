"""A smooth loss below one that may have kinks, for the method of multipliers.

At a kink the slope that makes a bound tight is neither of the two that differentiation can give. The envelope

    ℓ̃(z) = min over u of  ℓ(u) + g·(z − u) + (z − u)²/2τ

is convex, smooth and never above `ℓ`, so a bound for it holds for `ℓ` too. Moving `g` to its slopes at its own optimum,
again and again, brings that optimum to the true one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pdajax import losses
from pdajax._objectives.network import Network
from pdajax._objectives.objective import Objective
from pdajax._trees import unwrap

SOFTNESS = 0.3  # of a typical error, over which a kink is rounded off
HALVINGS = 24  # the digits of a float32


def may_have_kinks(objective: Objective, outputs: Any) -> bool:
    """Whether the loss is a user's own, of a scalar. The envelope of a vector's loss is no bisection."""
    smooth = losses.squared, losses.logistic, losses.huber
    return isinstance(objective, Network) and outputs.ndim == 1 and unwrap(objective.problem.loss) not in smooth


def softness(objective: Network, z: Array) -> Array:
    """τ, in units of a prediction over a slope."""
    return jnp.nan_to_num(SOFTNESS * objective.slack(z) / objective.mean(objective.slopes(z) ** 2), posinf=0.0)


class Enveloped(Network):
    """Each example's `g` goes beside its target, so that tiles keep them together."""

    def __init__(self, objective: Network, dual: Array, tau: Array) -> None:
        super().__init__(objective.problem, objective.like)
        self.y, self.tau = (objective.y, dual), tau
        self.reach = tau * jnp.sqrt(objective.mean(dual**2)) / 2 + jnp.finfo(tau.dtype).tiny

    def slopes(self, z: Array) -> Array:
        """The `s` at which `s = ℓ′(z − τ·(s − g))`. It lies between `g` and `ℓ′(z)`."""
        (y, dual), evaluate = self.y, jax.vmap(jax.value_and_grad(self.problem.loss))
        whole = evaluate(z, y)[1] - dual

        def halve(index: Array, share: Array) -> Array:
            trial = share + 0.5 ** (index + 1).astype(z.dtype)
            value, slope = evaluate(z - self.tau * trial * whole, y)
            return jnp.where(jnp.isfinite(value) & ((slope - dual - trial * whole) * whole >= 0), trial, share)

        return dual + whole * lax.fori_loop(0, HALVINGS, halve, jnp.zeros_like(z))

    def losses(self, z: Array) -> Array:
        (y, dual), slopes = self.y, self.slopes(z)
        shift = self.tau * (slopes - dual)
        return jnp.asarray(jax.vmap(self.problem.loss)(z - shift, y), z.dtype) + shift * (slopes + dual) / 2

    def bend(self, z: Array) -> Callable[[Array], Array]:
        """A secant, which also sees a kink that is near."""
        below, above = jax.vmap(self.slopes)(jnp.stack([z - self.reach, z + self.reach]))
        return lambda change: jnp.maximum(above - below, 0) / (2 * self.reach) * change
