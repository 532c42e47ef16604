"""A fifth of the training labels are flipped. A weight for each row is learnt from a hundred rows that are trusted."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import make_moons

import pdajax

points, classes = make_moons(300, noise=0.15, random_state=0)
(x, x_trusted), (y, y_trusted) = np.split(points, [200]), np.split(2.0 * classes - 1, [200])
is_flipped = np.random.default_rng(0).uniform(size=200) < 0.2
neuron, loss = pdajax.neurons.Bounded(), pdajax.losses.logistic


def trusted_error(logits: Array, key: Array) -> Array:
    data, weights = (x, np.where(is_flipped, -y, y)), jax.nn.sigmoid(logits)
    problem = pdajax.Problem(neuron=neuron, loss=loss, data=data, sample_weight=weights, lambda1=3e-3, lambda2=3e-4)
    particles = pdajax.init_particles(problem, like=neuron.like(2), num_particles=64, key=key)
    solution = pdajax.solve(problem, pdajax.AugmentedPDA(), particles, num_steps=40, key=key)
    return jax.vmap(loss)(solution.predict(x_trusted), jnp.asarray(y_trusted)).mean()


def learn_weights(rounds: int = 10) -> Array:
    adam, logits = optax.adam(0.4), jnp.zeros(200)
    state = adam.init(logits)
    for key in jax.random.split(jax.random.key(0), rounds):
        change, state = adam.update(jax.grad(trusted_error)(logits, key), state)
        logits += change
    return jax.nn.sigmoid(logits)
