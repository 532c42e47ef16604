"""Bounds on a traced function over boxes, in float64, rounded outwards. It knows nothing of distributions.

A jaxpr is read as a formula in real numbers. Points at which it is undefined, such as `log` below 0, don't count.
The work is NumPy's, because XLA reorders sums and flushes tiny numbers to 0.
"""
