"""Bounds on a traced function over boxes, in float64, rounded outwards. It knows nothing of distributions.

A jaxpr is read as a formula in real numbers, with the infinities, NaN and integers of JAX. The bounds allow for
rounding and overflow at each step, so they hold JAX's own value too. The work is NumPy's, because XLA reorders sums and
flushes tiny numbers to 0.
"""
