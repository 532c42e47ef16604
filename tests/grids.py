"""The best distribution on a fixed grid, by SciPy in float64. Its energy is never below the true optimum."""

import numpy as np
from scipy.optimize import minimize


def square(radius, count):
    return np.stack(np.meshgrid(*[np.linspace(-radius, radius, count)] * 2), axis=-1).reshape(-1, 2)


def best_on_grid(risk, features, costs, *, free_mass=False):
    """Minimise `risk(w @ features) + w @ costs`. `risk` returns its value and its gradient.

    The grid point of lowest `V` joins a small set, whose masses SLSQP solves for, until none would help.
    """

    def energy(w, rows):
        value, slopes = risk(w @ features[rows])
        return value + w @ costs[rows], features[rows] @ slopes + costs[rows]

    whole = [] if free_mass else [{"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like}]
    rows = np.linspace(0, len(costs) - 1, 16).astype(int)
    w = np.full(len(rows), 1 / len(rows))
    for _ in range(300):
        bounds, options = [(0, None)] * len(w), {"ftol": 1e-15, "maxiter": 200}
        w = minimize(energy, w, (rows,), "SLSQP", True, bounds=bounds, constraints=whole, options=options).x
        v = features @ risk(w @ features[rows])[1] + costs
        if w @ v[rows] - v.min() < 1e-6:
            return energy(w, rows)[0]
        rows, w = np.append(rows[w > 1e-12], v.argmin()), np.append(w[w > 1e-12], 0)
    raise AssertionError("The grid's program did not converge.")


def squared_risk(y, shares=1.0):
    return lambda z: (np.mean(shares * (z - y) ** 2) / 2, shares * (z - y) / len(y))


def likelihood_risk(density):
    density = np.maximum(density, 1e-12)
    return -np.log(density).mean(), -1 / density / len(density)
