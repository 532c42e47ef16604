"""The runs behind the files in `data/release-2`.

`python tests/released_2.py`, with commit 697c7ed installed, wrote those files. Never write them again: they stand
for what users have saved.
"""

import contextlib
import dataclasses
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl

import pdajax
import released
from pdajax import EFP, MFLD, PDA, AugmentedPDA, ConicDescent, GradientDescent
from pdajax._cli.main import main
from pdajax.domains import Box, Sphere, Torus
from released import COUNT, LIKE, PROBLEM, STEPS, STREAM

FOLDER = Path(__file__).parent / "data" / "release-2"
ORDERS = FOLDER / "orders.csv"


def log_normal(mean, x):
    return -((x - mean) ** 2) / 2


def repulsion(a, b):
    return jnp.exp(a @ b)


def spike(theta, mode):
    return theta["sign"] * jnp.cos(mode * theta["position"])


def unit_cost(theta):
    return 1.0


def well(particles):
    return jnp.mean((particles - 1) ** 2) / 2


MODES = np.arange(1.0, 9)
MIXTURE = pdajax.Mixture(log_likelihood=log_normal, data=np.linspace(-2, 2, 16), lambda1=1e-2, lambda2=1e-2)
CHARGES = pdajax.Interaction(kernel=repulsion, convex=True, lambda2=0.01, domain=Sphere())
WELL = pdajax.Functional(energy=well, lambda2=0.1, domain=Box(lower=-5, upper=5))
SPIKES = pdajax.Problem(
    neuron=spike,
    loss=pdajax.losses.squared,
    data=(MODES, 2 * np.cos(MODES)),
    lambda1=1e-2,
    lambda2=0,
    regularizer=unit_cost,
    domain={"position": Torus(period=2 * np.pi), "sign": Box(lower=-1, upper=1)},
    free_mass=True,
)
WEIGHTED = dataclasses.replace(PROBLEM, sample_weight=np.full(32, 3.0))  # so it has the same optimum

# The problem, the solver, one particle, and how many.
RUNS = {
    "pda": (PROBLEM, PDA(), LIKE, COUNT),
    "pda-stream": (STREAM, PDA(history=203), LIKE, COUNT),
    "efp": (PROBLEM, EFP(), LIKE, COUNT),
    "mfld": (PROBLEM, MFLD(), LIKE, COUNT),
    "mfld-stream": (STREAM, MFLD(), LIKE, COUNT),
    "descent": (PROBLEM, GradientDescent(step_size=2.0), LIKE, COUNT),
    "augmented": (PROBLEM, AugmentedPDA(), LIKE, COUNT),
    "augmented-weighted-batches": (WEIGHTED, AugmentedPDA(batch_size=8), LIKE, COUNT),
    "conic-free-mass": (SPIKES, ConicDescent(), {"position": 0.0, "sign": 0.0}, 12),
    "mixture": (MIXTURE, AugmentedPDA(), 0.0, COUNT),
    "interaction": (CHARGES, MFLD(birth_death=True), np.zeros(3, np.float32), 64),
    "functional": (WELL, MFLD(), 0.0, COUNT),
}


def start(name):
    problem, _, like, count = RUNS[name]
    return pdajax.init_particles(problem, like=like, num_particles=count, key=jax.random.key(1))


def inputs(problem):
    """What to predict on, or `None` for an objective that makes no predictions."""
    if isinstance(problem, pdajax.Problem):
        return (PROBLEM if problem is STREAM else problem).data[0]
    return getattr(problem, "data", None)


def write_orders():
    """Much that this release read otherwise than later ones: day-first dates, units, repeats and a row of totals."""
    random = np.random.default_rng(2)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, 48), unit="D")
    volume, town = random.uniform(1, 9, 48).round(1), random.choice(["Bern", "Graz", "Köln"], 48)
    parcel = random.choice([5, 10, 20], 48)
    cost = (20 * volume + 3 * parcel + 30 * (town == "Bern") + random.normal(0, 3, 48)).round(2)
    table = pd.DataFrame(
        {
            "town": town,
            "ordered": days.strftime("%Y-%m-%d"),
            "due": (days + pd.Timedelta(days=9)).strftime("%d/%m/%Y"),
            "parcel": [f"{kg} kg" for kg in parcel],
            "volume": np.where(np.arange(48) % 12 == 5, np.nan, volume),
            "cost": cost,
        }
    )
    table = pd.concat([table, table[:11]])
    pd.concat([table, pd.DataFrame({"town": ["Total"], "cost": [table.cost.sum().round(2)]})]).to_csv(
        ORDERS, index=False
    )


SMALL = "certify = false\n[model]\nnum_particles = 16\nlambda1 = 0.02\n"
FOLDERS = {  # the config and the target
    "run-cost": (SMALL + "[solver]\nname = 'augmented'\nnum_steps = 4\n", "cost"),
    "run-parcel": (SMALL + "[solver]\nname = 'mfld'\nnum_steps = 4\n[sweep]\nscale = [5, 10]\n", "parcel"),
}


def orders(target):
    table = pd.read_csv(ORDERS)[:-1]
    return table.drop(columns=target), table[target]


def dated():
    """A polars frame with no text, whose dates this release took for plain numbers."""
    x, y = orders("cost")
    return pl.DataFrame({"ordered": x.ordered.to_numpy("datetime64[D]"), "volume": x.volume.to_numpy()}), y


def estimators():
    """Each one unfitted, its data, and its method that predicts."""
    from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor

    small = {"num_particles": 16, "random_state": 0}
    return {
        "regressor": (MeanFieldRegressor(**small), orders("cost"), "predict"),
        "regressor-polars": (MeanFieldRegressor(**small), dated(), "predict"),
        "classifier": (MeanFieldClassifier(**small), orders("parcel"), "predict_proba"),
        "classifier-mfld": (MeanFieldClassifier(solver=MFLD(), **small), orders("parcel"), "predict_proba"),
    }


def write():
    FOLDER.mkdir()
    predictions = {}
    for name, (problem, solver, *_) in RUNS.items():
        tolerance = 1e-9 if name == "augmented" else None  # so that one record holds energies
        key = jax.random.key(0)
        solution = pdajax.solve(problem, solver, start(name), num_steps=STEPS, key=key, tolerance=tolerance)
        pdajax.save(FOLDER / f"{name}.npz", solution)
        if (x := inputs(problem)) is not None:
            predictions[name] = solution.predict(x)
    write_orders()
    for name, (model, data, method) in estimators().items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(model.fit(*data)))
        predictions[name] = getattr(model, method)(data[0])
    np.savez(FOLDER / "predictions.npz", **predictions)
    with contextlib.chdir(FOLDER):
        for name, (config, target) in FOLDERS.items():
            Path("c.toml").write_text(config)
            assert main(["run", "c.toml", "--data", ORDERS.name, "--target", target, "--out", name]) == 0
            assert main(["predict", name, ORDERS.name, "--out", f"{name}.csv"]) == 0
        Path("c.toml").unlink()
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in released.interface().items())
    (FOLDER / "interface.json").write_text("{" + ",\n".join(lines).replace("]], ", "]],\n") + "}\n")


if __name__ == "__main__":
    write()
