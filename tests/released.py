"""The runs behind the files in `data/release-1`, and a description of the public interface.

`python tests/released.py`, with commit 24151c4 installed, wrote those files. Never write them again: they stand
for what users have saved.
"""

import dataclasses
import importlib
import inspect
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import pdajax
import tasks
from pdajax import EFP, MALA, MFLD, PDA, GradientDescent, KineticLangevin, Langevin
from pdajax._cli import config, main

FOLDER = Path(__file__).parent / "data" / "release-1"
SHOPS = FOLDER.parent / "shops.csv"
PROBLEM, LIKE = tasks.planar()
STEPS, COUNT = 3, 256


def draw(key, size):
    """The planar examples, drawn with replacement: the expected risk is their mean."""
    rows = jax.random.randint(key, (size,), 0, 32)
    return tuple(jnp.asarray(array)[rows] for array in PROBLEM.data)


STREAM = dataclasses.replace(PROBLEM, data=pdajax.Stream(sample=draw, batch_size=16))
RUNS = {
    "pda": (PROBLEM, PDA()),
    "pda-langevin": (PROBLEM, PDA(offset=0, sampler=Langevin(step_size=0.02, num_steps=20))),
    "pda-mala": (PROBLEM, PDA(sampler=MALA())),
    "pda-batches": (PROBLEM, PDA(batch_size=8, inner_batch_size=8, sampler=KineticLangevin())),
    "pda-stream": (STREAM, PDA(history=203)),
    "efp": (PROBLEM, EFP()),
    "mfld": (PROBLEM, MFLD()),
    "mfld-stream": (STREAM, MFLD()),
    "descent": (PROBLEM, GradientDescent(step_size=2.0)),
}
SWEPT = np.float32([1e-2, 1e-3])  # λ₂


def begin(problem, solver):
    particles = pdajax.init_particles(problem, like=LIKE, num_particles=COUNT, key=jax.random.key(1))
    return pdajax.solve(problem, solver, particles, num_steps=STEPS, key=jax.random.key(0))


def begin_sweep():
    return jax.vmap(lambda value: begin(dataclasses.replace(PROBLEM, lambda2=value), MFLD()))(SWEPT)


def shops(target):
    table = pd.read_csv(SHOPS, dtype={"kind": str})
    return table.drop(columns=target), table[target]


def _parameters(function):
    def default(value):
        return repr(value) if isinstance(value, bool | int | float | str | None) else "some"

    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else default(p.default)] for p in found]


def _public(prefix, module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from _public(f"{prefix}{name}.", value)
        elif inspect.isclass(value) and issubclass(value, int | Warning):
            yield from ((f"{prefix}{name}.{k}={v.value}", []) for k, v in getattr(value, "__members__", {}).items())
            yield prefix + name, []
        else:
            yield prefix + name, _parameters(value)
            for method, function in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
                if not method.startswith("_") and function.__module__.startswith("pdajax"):
                    yield f"{prefix}{name}.{method}", _parameters(function)


def interface():
    """Each public callable's parameters, each command's flags, and each config key with its choices."""
    signatures = dict(_public("", pdajax))
    for name in "plot", "sklearn":
        signatures |= dict(_public(f"{name}.", importlib.import_module(f"pdajax.{name}")))
    commands = main._parser()._subparsers._group_actions[0].choices
    flags = [
        f"{name} {flag}" for name, p in commands.items() for a in p._actions for flag in a.option_strings or [a.dest]
    ]
    sections = dataclasses.asdict(config.Config())
    keys = [f"{s}.{k}" for s, v in sections.items() for k in (v if isinstance(v, dict) else [""])]
    keys += [f"{key}={choice}" for key, choices in config.CHOICES.items() for choice in choices]
    return {"signatures": signatures, "flags": flags, "keys": keys}


def write():
    from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor

    for name, run in RUNS.items():
        pdajax.save(FOLDER / f"{name}.npz", begin(*run))
    pdajax.save(FOLDER / "state.npz", begin(*RUNS["pda"]).state)
    pdajax.save(FOLDER / "sweep.npz", begin_sweep())
    regressor = MeanFieldRegressor(num_particles=16, random_state=0).fit(*shops("rent"))
    classifier = MeanFieldClassifier(solver=PDA(), num_steps=500, num_particles=16, random_state=0).fit(*shops("kind"))
    (FOLDER / "regressor.pickle").write_bytes(pickle.dumps(regressor))
    (FOLDER / "classifier.pickle").write_bytes(pickle.dumps(classifier))
    np.savez(
        FOLDER / "predictions.npz",
        regressor=regressor.predict(shops("rent")[0]),
        classifier=classifier.predict_proba(shops("kind")[0]),
    )
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in interface().items())
    (FOLDER / "interface.json").write_text("{" + ",\n".join(lines).replace("]], ", "]],\n") + "}\n")


if __name__ == "__main__":
    write()
