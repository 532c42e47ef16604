"""Keys and noise. Every draw is named by its purpose and its step, so a resumed run repeats it exactly."""

import enum
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from pdajax._base.trees import namespace

ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
GOLDEN = 0x9E3779B9  # 2³² over the golden ratio: odd, and its small multiples lie far apart
KEY_PARITY = np.uint32(0x1BD11BDA)


class Purpose(enum.IntEnum):
    START = 0
    OFFSET = 1
    BATCH = 2
    SAMPLER = 3
    RESTART = 4
    VERDICT = 5
    HOPS = 6
    SKETCH = 14


def random_bits(key: Array, count: int) -> Array:
    """So many words, from a user's key of any kind."""
    if (words := jax.random.key_data(key)).shape != (2,):
        return jax.random.bits(key, (count,), jnp.uint32)
    plain = jax.random.wrap_key_data(words, impl="threefry2x32")
    return threefry(plain, jnp.uint32(0), jnp.arange(count, dtype=jnp.uint32))


def raw_seed(key: Array) -> Array:
    """Unlike a typed key, it can be saved."""
    return random_bits(key, 2)


def key_for(seed: Array, purpose: Purpose, t: Array | int = 0) -> Array:
    """Threefry is a block cipher, so keys that differ at all give independent streams."""
    label = jnp.stack([jnp.uint32(purpose), jnp.asarray(t).astype(jnp.uint32)])
    return jax.random.wrap_key_data(seed ^ label, impl="threefry2x32")


def fixed_key(xp: Any, purpose: Purpose, draw: int = 0) -> Any:
    """One that is the same in every run. For NumPy it is the bare words, which give the same draws as JAX's key."""
    words: Any = np.array([purpose, draw], np.uint32)
    return words if xp is np else jax.random.wrap_key_data(words, impl="threefry2x32")


def subkey(key: Any, index: Any) -> Any:
    """One key for each `index`, at the cost of no hash. NumPy's generator can stand for a key, and moves on itself.

    The first word is multiplied before the index is added, so a path's order counts, as a number's digits' does.
    """
    if isinstance(key, np.random.Generator):
        return key
    xp, place = namespace(key), np.array([1, 0], np.uint32)
    words = _words(key) * np.array([GOLDEN, 1], np.uint32) + place * xp.asarray(index + 1).astype(np.uint32)
    return words if xp is np else jax.random.wrap_key_data(words, impl="threefry2x32")


def _words(key: Any) -> Any:
    return key if isinstance(key, np.ndarray) else jax.random.key_data(key)


def threefry(key: Any, a: Any, b: Any) -> Array:
    """32 random bits for each counter `(a, b)`, by Threefry-2x32 (Salmon et al., 2011).

    These are `jax.random`'s bits. On a CPU it runs the rounds as a loop over whole arrays, which made
    noise a third of a step's cost; written out, they fuse into one pass.
    """
    first, second = _words(key)
    words = first, second, first ^ second ^ KEY_PARITY
    a, b = a + words[0], b + words[1]
    for block in range(1, 6):
        for bits in ROTATIONS[(block - 1) % 2]:
            a = a + b
            b = (b << bits | b >> (32 - bits)) ^ a
        a, b = a + words[block % 3], b + words[(block + 1) % 3] + np.uint32(block)
    return a ^ b


def integers_below(key: Array, ends: np.ndarray) -> Array:
    """One integer below each of `ends`. Their chances differ by at most the end over 2³²."""
    bits = threefry(key, jnp.arange(len(ends), dtype=jnp.uint32), jnp.uint32(0))
    return lax.rem(bits, ends.astype(np.uint32)).astype(jnp.int32)


def _bits(key: Any, theta: Array) -> Any:
    """For each entry. They are fixed by its row and column, whatever the sharding or the precision."""
    if isinstance(key, np.ndarray):
        return threefry(key, *np.indices(theta.shape, np.uint32))
    return threefry(key, *(lax.broadcasted_iota(jnp.uint32, theta.shape, axis) for axis in (0, 1)))


def normal_from(bits: Any, dtype: Any) -> Any:
    uniform = ((bits >> 9).astype(np.float32) + 0.5) * 2.0**-22 - 1
    return (math.sqrt(2) * (scipy.special.erfinv if namespace(bits) is np else lax.erf_inv)(uniform)).astype(dtype)


def _normal(key: Any, theta: Array) -> Any:
    return normal_from(_bits(key, theta), theta.dtype)


_traced_normal = jax.jit(_normal)  # so that its hundred operations are traced once for each shape


def normal_like(key: Any, theta: Array) -> Any:
    """Standard normal draws."""
    if isinstance(key, np.random.Generator):
        return key.standard_normal(theta.shape, theta.dtype)
    return _normal(key, theta) if isinstance(key, np.ndarray) else _traced_normal(key, theta)


@jax.jit
def signs_like(key: Array, theta: Array) -> Array:
    """Those of `normal_like`."""
    return 2 * (_bits(key, theta) >> 31).astype(theta.dtype) - 1


def normal_beside(key: Array, theta: Array) -> Array:
    """Draws that replace `theta`. The zero term makes the compiler shard them as it shards `theta`."""
    return normal_like(key, theta) + 0 * theta
