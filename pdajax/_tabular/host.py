"""An estimator's outputs, in NumPy.

scikit-learn asks that a row's prediction not depend on the rows beside it, which takes float64. Some accelerators
lack that, and the host never does. Nor is anything compiled for each new number of rows.
"""

import numpy as np

from pdajax._solvers.solution import Solution

BLOCK_ENTRIES = 2**20  # rows × particles at a time: 8 MB


def outputs_on_host(solution: Solution, x: np.ndarray) -> np.ndarray:
    """The outputs of a network of `neurons.Bounded` with its default activation, `scale·tanh(a)·tanh(b·x + c)`."""
    a, b, c = (np.asarray(solution.particles[name], float) for name in "abc")
    masses = 1 / len(a) if solution._moved_weights is None else np.asarray(solution.weights, float)
    readout = float(solution._neuron.scale) * (masses * np.tanh(a).T).T
    rows = max(BLOCK_ENTRIES // len(a), 1)
    return np.concatenate([np.tanh(x[start : start + rows] @ b.T + c) @ readout for start in range(0, len(x), rows)])
