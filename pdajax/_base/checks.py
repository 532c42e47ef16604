"""Users' numbers and arrays: put in one form, and checked where they are concrete.

The checks use NumPy, so that nothing compiles before an error. A traced value can't raise one, so `require` keeps
its verdict for whoever is `validating`.
"""

import contextlib
import contextvars
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdajax._base.trees import PyTree

_verdicts: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("verdicts", default=None)


def concrete(value: Any) -> np.ndarray | None:
    """The value, or `None` if it is being traced or lies partly in another process."""
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated):
        return None
    return np.asarray(value)


@contextlib.contextmanager
def validating() -> Iterator[Callable[[], Any]]:
    """Gives a function that says whether the traced values have met all that was required of them in the block."""
    verdicts: list[Any] = []
    token = _verdicts.set(verdicts)
    try:
        yield lambda: functools.reduce(jnp.logical_and, verdicts) if verdicts else True
    finally:
        _verdicts.reset(token)


def require(holds: Callable[..., Any], *values: Any, message: Callable[..., str]) -> None:
    """Raise unless `holds(*values)` is true throughout. `message` gets the first row where it isn't, and the values.

    `holds` must take NumPy's arrays and JAX's alike.
    """
    known = [concrete(value) for value in values]
    if any(value is None for value in known):
        if (verdicts := _verdicts.get()) is not None:
            verdicts.append(jnp.all(holds(*values)))
        return
    with np.errstate(all="ignore"):
        is_good = np.atleast_1d(holds(*known))
    if not is_good.all():
        raise ValueError(message(int(np.argwhere(~is_good)[0, 0]), *known))


def cast(array: Any, dtype: Any) -> Any:
    with np.errstate(over="ignore"):  # `check_finite` names the row
        return array if array.dtype == dtype and not getattr(array, "weak_type", False) else array.astype(dtype)


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer, since it fixes a shape; got {value!r}.")
    if int(value) <= 0:
        raise ValueError(f"{name} must be positive, got {value}.")


def check_optional_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if value is not None:
            check_count(name, value)


def check_switch(name: str, value: Any, *, optional: bool = False) -> None:
    if not (isinstance(value, bool | np.bool_) or (optional and value is None)):
        raise TypeError(f"{name} must be True or False{', or None' if optional else ''}; got {value!r}.")


def check_key(key: Any) -> None:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not typed and not (dtype == np.uint32 and np.ndim(key) == 1):
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0); got {key!r}.")


def as_scalar(name: str, value: Any, dtype: Any, *, allow_zero: bool = False) -> Any:
    """A positive finite number, in one dtype so that a new value never recompiles."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.dtype.kind in "OSUc":
        raise TypeError(f"{name} must be a real number, got {value!r}.")
    if array.ndim:
        raise ValueError(f"{name} must be one number, not of shape {array.shape}. To sweep it, use jax.vmap.")
    array = cast(array, dtype)
    message = f"{name} must be finite and {'zero or more' if allow_zero else 'positive'}, got {{}}."
    require(lambda v: (v >= 0 if allow_zero else v > 0) & (v < np.inf), array, message=lambda *_: message.format(value))
    return array


def _is_list_of_numbers(node: Any) -> bool:
    if not isinstance(node, list):
        return False
    entries = jax.tree.leaves(node, is_leaf=lambda item: not isinstance(item, list | tuple))
    return all(np.isscalar(item) or item is None or getattr(item, "ndim", None) == 0 for item in entries)


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """A pytree of arrays. Nested lists of numbers, and data frames, each become one array."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and leaf.dtype.kind != "c":
            return leaf
        if np.ma.is_masked(leaf):
            row = np.argwhere(np.atleast_1d(leaf.mask))[0, 0]
            raise ValueError(f"{name + jax.tree_util.keystr(path)} is missing in row {row}: it is masked.")
        try:
            traced = any(isinstance(item, jax.core.Tracer) for item in jax.tree.leaves(leaf))
            # A view, as JAX remembers the precision it first gave an array object, even if x64 is switched since.
            array = jnp.asarray(leaf) if traced else np.asarray(leaf).view()
            if array.dtype.kind == "c":
                raise TypeError("it is complex, so stack its real and imaginary parts on a last axis")
            if array.dtype.kind in "SUmM":
                raise TypeError(f"its dtype is {array.dtype}")
            return array.astype(float) if array.dtype == object else array
        except (TypeError, ValueError) as error:
            where = name + jax.tree_util.keystr(path)
            raise ValueError(f"{where} must be a rectangular array of real numbers: {error}.") from None

    return jax.tree.map_with_path(convert, tree, is_leaf=_is_list_of_numbers)


def named_leaves(name: str, tree: PyTree) -> list[tuple[str, Any]]:
    return [(name + jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def check_rows(**trees: PyTree) -> None:
    """Every leaf has the same, positive, number of rows."""
    leaves = [pair for name, tree in trees.items() for pair in named_leaves(name, tree)]
    if not leaves:
        raise ValueError(f"{next(iter(trees))} holds no arrays.")
    first, model = leaves[0]
    for name, leaf in leaves:
        if leaf.ndim == 0:
            raise ValueError(f"{name} is a single number, but must be stacked along axis 0.")
        if len(leaf) == 0:
            raise ValueError(f"{name} has no rows.")
        if len(leaf) != len(model):
            raise ValueError(f"{first} has {len(model)} rows but {name} has {len(leaf)}: their lengths must match.")


def check_finite(**trees: PyTree) -> None:
    def check(name: str, leaf: Any) -> None:
        message = f"{name} is not finite in row"
        require(_is_finite, leaf, message=lambda row, _: f"{message} {row}: it holds NaN or infinity as {leaf.dtype}.")

    for name, leaf in [pair for item in trees.items() for pair in named_leaves(*item)]:
        check(name, leaf)


def _is_finite(array: Any) -> Any:
    return jnp.isfinite(array) if isinstance(array, jax.Array) else np.isfinite(array)


def check_unrounded(name: str, leaf: Any, dtype: Any) -> None:
    """Integers, such as ids, are the same numbers in `dtype`."""
    if (
        not jnp.issubdtype(leaf.dtype, jnp.integer)
        or leaf.dtype == dtype
        or leaf.dtype.itemsize < np.dtype(dtype).itemsize
    ):
        return

    def message(row: int, known: np.ndarray) -> str:
        return (
            f"{name} holds the integer {max(np.ravel(known[row]), key=abs)} in row {row}, which {np.dtype(dtype)} "
            "can't hold exactly. Renumber ids from 0, or enable float64. If rounding does no harm, pass floats."
        )

    require(lambda whole: whole.astype(dtype).astype(whole.dtype) == whole, leaf, message=message)


def check_same_form(found: PyTree, expected: PyTree, problem: str) -> None:
    """The same leaves, with the same shapes and dtypes."""
    have, want = ({name: f"{a.dtype}{list(a.shape)}" for name, a in named_leaves("", t)} for t in (found, expected))
    for name in have | want:
        if have.get(name) != want.get(name):
            raise ValueError(
                f"{problem}: {name} is {have.get(name, 'missing')}, but should be {want.get(name, 'absent')}."
            )


def float_dtype(array: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(array.dtype if is_float(array) else float)


def prepare_particles(particles: PyTree) -> PyTree:
    particles = as_arrays("particles", particles)
    check_rows(particles=particles)
    particles = jax.tree.map(lambda leaf: cast(leaf, float_dtype(leaf)), particles)
    check_finite(particles=particles)
    return particles


def prepare_weights(name: str, weights: Any, count: int, each: str, *, may_vanish: bool = False) -> Any:
    """A vector of finite numbers, none of them negative."""
    weights = as_arrays(name, list(weights) if isinstance(weights, tuple) else weights)
    if getattr(weights, "shape", None) != (count,):
        raise ValueError(f"{name} must have one number for each {each}, shape ({count},); got {np.shape(weights)}.")
    check_finite(**{name: weights})
    require(
        lambda w: w >= 0, weights, message=lambda row, w: f"{name} must be zero or more, but is {w[row]} in row {row}."
    )
    if not may_vanish:
        require(lambda w: w.any(), weights, message=lambda *_: f"{name} is zero for every {each}.")
    return weights if (known := concrete(weights)) is None else known.astype(float)
