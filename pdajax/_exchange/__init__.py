"""The exchange method: the lowest energy over distributions, at no temperature, with a bound.

Each round searches for the minima of the first variation `V`, weighs them together with the present points, and moves
those. Moves only propose: the weighing and the energy judge. By convexity the lowest `V` also bounds the optimum, which
is Frank and Wolfe's gap, and for designs Kiefer and Wolfowitz's equivalence theorem.

A `Dense` program holds the columns of its points, and a `Tiled` one only their Gram matrix. Outside `jit` both run in
NumPy, around a few compiled kernels.
"""
