"""The best times to sample the blood, for a drug that passes to the tissues and back."""

import diffrax
import jax.numpy as jnp
from jax import Array

import pdajax


def flows(_: object, amounts: Array, rates: Array) -> Array:
    (blood, tissue), (cleared, out, back) = amounts, rates
    return jnp.stack([back * tissue - (cleared + out) * blood, out * blood - back * tissue])


def in_blood(hours: Array, rates: Array) -> Array:
    term, dose, control = diffrax.ODETerm(flows), jnp.array([1.0, 0]), diffrax.PIDController(rtol=1e-10, atol=1e-12)
    options = {"stepsize_controller": control, "adjoint": diffrax.ForwardMode()}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, hours, 0.01, dose, rates, **options).ys[0, 0]


def best_times() -> pdajax.design.Design:
    return pdajax.design.optimal(in_blood, parameters=[0.3, 1.1, 0.6], region=pdajax.domains.Box(lower=0, upper=24))
