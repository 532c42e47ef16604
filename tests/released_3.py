"""The runs behind the files in `data/release-3`.

`python tests/released_3.py`, with commit 5be05f4 installed, wrote those files. Never write them again: they stand
for what users have saved.
"""

import contextlib
import json
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import pdajax
import released
from pdajax import MFLD, AugmentedPDA, ConicDescent, Constraint, Moments, empirical_bayes
from pdajax._cli.main import main
from pdajax.domains import Box
from released import COUNT, LIKE, PROBLEM, STEPS

FOLDER = Path(__file__).parent / "data" / "release-3"
LEASES = FOLDER / "leases.csv"
INTERVAL = Box(lower=-1, upper=1)


def first_two(theta):
    return jnp.stack([theta, theta**2])


def spread_about_a_mean(moments):
    return (moments[0] - 0.3) ** 2 - moments[1]


def negative(mean):
    return -mean


def parabolas_information(x):
    return jnp.outer(x ** jnp.arange(3), x ** jnp.arange(3))


def variance_at_a_point(information):
    return 0.3 ** np.arange(3) @ jnp.linalg.solve(information, 0.3 ** np.arange(3))


SPREAD = Moments(features=first_two, loss=spread_about_a_mean, domain=INTERVAL)
TWO_MOMENTS = Constraint(function=first_two, lower=[0.3, 0.15], upper=[0.3, 0.15])
WORST_CASE = Moments(features=jnp.exp, loss=negative, domain=Box(lower=0, upper=1), constraints=[TWO_MOMENTS])
SINGULAR = Moments(features=parabolas_information, loss=variance_at_a_point, domain=INTERVAL)
UNIT_VARIANCE = Constraint(function=jnp.square, lower=1, upper=1)
MOST_ENTROPY = Moments(features=jnp.zeros_like, loss=jnp.sum, lambda2=1.0, constraints=[UNIT_VARIANCE])


class Run(NamedTuple):
    problem: Any
    solver: Any
    like: Any = 0.0
    count: int = 16
    gap: float | None = None  # a run that has one is in float64
    steps: int = STEPS


RUNS = {
    "conic": Run(SPREAD, ConicDescent()),
    "conic-gap": Run(SPREAD, ConicDescent(), gap=1e-9),
    "conic-constrained": Run(WORST_CASE, ConicDescent(), gap=1e-9, steps=1),
    "conic-singular": Run(SINGULAR, ConicDescent(), gap=1e-9),
    "augmented": Run(PROBLEM, AugmentedPDA(), LIKE, COUNT),
    "mfld-constrained": Run(MOST_ENTROPY, MFLD(), count=COUNT),
}


def begin(name):
    problem, solver, like, count, gap, steps = RUNS[name]
    scale = {} if problem is PROBLEM else {"scale": 1}
    particles = pdajax.init_particles(problem, like=like, num_particles=count, key=jax.random.key(1), **scale)
    return pdajax.solve(problem, solver, particles, num_steps=steps, gap=gap, key=jax.random.key(0))


def write_leases():
    """This release gave an input to each level, even to one that is in a single row."""
    table = pd.read_csv(released.SHOPS).drop(columns="kind").assign(note="none")
    table.loc[[3, 8, 9], "note"] = "ask Ann Roe, 555-0101", "sublet", "sublet"
    table.to_csv(LEASES, index=False)


def leases(target):
    table = pd.read_csv(LEASES)
    return table.drop(columns=target), table[target]


SMALL = "certify = false\n[model]\nnum_particles = 16\nlambda1 = 0.02\n"
FOLDERS = {  # the config and the target
    "run-rent": (SMALL + "[solver]\nname = 'mfld'\nnum_steps = 4\n", "rent"),
    "run-town": (SMALL + "[solver]\nnum_steps = 4\n", "town"),
}


def estimators():
    """Each one unfitted, its data, and its method that predicts."""
    from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor

    small = {"num_particles": 16, "random_state": 0}
    return {
        "regressor": (MeanFieldRegressor(**small), leases("rent"), "predict"),
        "classifier": (MeanFieldClassifier(**small), leases("town"), "predict_proba"),
    }


def decay(x, p):
    return p["a"] * jnp.exp(-p["k"] * x)


def log_normal(mean, x):
    return -((x - mean) ** 2) / 2 - np.log(2 * np.pi) / 2


ESTIMATES = np.array([-2.6, -2.1, -1.7, -0.3, 0.2, 1.8, 2.4, 2.9, 3.3, 6.0])
ERRORS = np.linspace(0.6, 1.2, 10)
CLAIMS, DRIVERS = np.arange(8), [7840, 1317, 239, 42, 14, 4, 4, 1]
PRIORS = {
    "normal": lambda: empirical_bayes.normal(ESTIMATES, ERRORS),
    "poisson": lambda: empirical_bayes.poisson(CLAIMS, weights=DRIVERS),
    "fit": lambda: empirical_bayes.fit(log_normal, ESTIMATES),
}


def figures(name, result, **prior):
    """What a design, its runs or a prior says of itself."""
    fields = {
        "design": ("points", "weights", "information", "value", "efficiency_bound", "proved"),
        "runs": ("points", "counts", "efficiency"),
    }.get(name, ("atoms", "weights", "log_likelihood", "gap", "proved"))
    found = {field: getattr(result, field) for field in fields}
    if name in ("normal", "poisson"):
        posterior = result.posterior(**prior)
        found |= {"mean": posterior.mean, "std": posterior.std, "interval": posterior.interval(0.9)}
    return {f"{name}/{field}": np.asarray(value) for field, value in found.items()}


def write():
    FOLDER.mkdir()
    predictions = {}
    for name, run in RUNS.items():
        with jax.enable_x64(run.gap is not None):
            pdajax.save(FOLDER / f"{name}.npz", solution := begin(name))
        if run.problem is PROBLEM:
            predictions[name] = solution.predict(PROBLEM.data[0])
    write_leases()
    for name, (model, data, method) in estimators().items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(model.fit(*data)))
        predictions[name] = getattr(model, method)(data[0])
    design = pdajax.design.optimal(decay, parameters={"a": 1.0, "k": 0.5}, region=Box(lower=0, upper=10))
    results = {"design": design, "runs": design.round(5)} | {name: fit() for name, fit in PRIORS.items()}
    for name, result in results.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(result))
        predictions |= figures(name, result)
    (FOLDER / "posterior.pickle").write_bytes(pickle.dumps(results["normal"].posterior()))
    np.savez(FOLDER / "predictions.npz", **predictions)
    with contextlib.chdir(FOLDER):
        for name, (config, target) in FOLDERS.items():
            Path("c.toml").write_text(config)
            assert main(["run", "c.toml", "--data", LEASES.name, "--target", target, "--out", name]) == 0
            assert main(["predict", name, LEASES.name, "--out", f"{name}.csv"]) == 0
            for unread in "curves.png", ".lock":
                Path(name, unread).unlink(missing_ok=True)
        Path("c.toml").unlink()
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in released.interface().items())
    (FOLDER / "interface.json").write_text("{" + ",\n".join(lines).replace("]], ", "]],\n") + "}\n")


if __name__ == "__main__":
    write()
