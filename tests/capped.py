"""Input past each limit. Run as a script, in an empty folder, it tries each under a cap on memory and time."""

import contextlib
import dataclasses
import io
import json
import resource
import sys
import zipfile
from pathlib import Path

MEMORY, SECONDS = 2 * 10**9, 120  # the second is of processor time, for all the cases together
if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))

import jax  # noqa: E402
import numpy as np  # noqa: E402

import pdajax  # noqa: E402
from pdajax._cli.main import main  # noqa: E402
from pdajax.sklearn import MeanFieldClassifier, MeanFieldRegressor  # noqa: E402
from released import FOLDER, STREAM  # noqa: E402
from shops import SHOPS  # noqa: E402
from support import KEY, PROBLEM  # noqa: E402

PARTICLES, X = np.zeros((8, 2), np.float32), np.random.default_rng(0).normal(size=(4000, 3))


def command(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        assert main([*map(str, arguments)]) == 2
    assert not Path("runs").exists()
    raise ValueError(said.getvalue())


def with_config(text):
    Path("c.toml").write_text(text)
    command("run", "c.toml", "--data", SHOPS, "--target", "rent")


def with_table(text):
    Path("t.csv").write_text(text)
    command("run", "--data", "t.csv", "--target", "y")


def with_arrays(**arrays):
    np.savez_compressed("t.npz", **arrays)
    command("run", "--data", "t.npz", "--target", "y")


def huge_file():
    with Path("t.csv").open("wb") as file:
        file.truncate(10**10)
    command("run", "--data", "t.csv", "--target", "y")


def lying_header():
    with zipfile.ZipFile("t.npz", "w") as archive, archive.open("__pdajax__.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(entry, {"descr": "<f8", "fortran_order": False, "shape": (10**11,)})
    pdajax.load("t.npz")


def nested_record():
    Path("r").mkdir()
    Path("r/config.toml").write_bytes((FOLDER / "run-rent/config.toml").read_bytes())
    Path("r/model.json").write_text("[" * 5000 + "]" * 5000)
    command("predict", "r", SHOPS)


def solve(solver=None, problem=PROBLEM, **options):
    pdajax.solve(problem, solver or pdajax.PDA(), PARTICLES, key=KEY, **{"num_steps": 1} | options)


def zeros(*shape):
    return np.broadcast_to(np.uint8(0), shape)


HUNDRED = list(range(1, 101))
CUBIC = dataclasses.replace(PROBLEM, data=(X[:8], X[:8, 0]))
HUGE_BATCHES = dataclasses.replace(STREAM, data=dataclasses.replace(STREAM.data, batch_size=10**8))
LEVELS = "".join(f"{i}" + f",c{i % 100}" * 101 + "\n" for i in range(10_000))
CASES = {  # by what the message must say
    "trace is too large: 6,000,000,000": lambda: solve(num_steps=10**9, tolerance=0.01),
    "trace is too large: 2,200,000,000": jax.jit(
        lambda: solve(num_steps=10**8, metrics=lambda theta: {"theta": theta})
    ),
    "num_steps is too large": lambda: MeanFieldClassifier(num_steps=10**10).fit(X, X[:, 0] > 0),
    "sampler's num_steps is too large": lambda: solve(pdajax.MFLD(sampler=pdajax.Langevin(num_steps=2 * 10**9))),
    "history.*too large": lambda: solve(pdajax.PDA(history=10**8), STREAM),
    "inner_batch_size.*too large": lambda: solve(pdajax.PDA(inner_batch_size=10**8)),
    "Stream's batch_size.*too large": lambda: solve(pdajax.MFLD(), HUGE_BATCHES),
    "num_particles × the 2 .*too large": lambda: pdajax.init_particles(
        PROBLEM, like=X[0, :2], num_particles=2 * 10**9, key=KEY
    ),
    "num_points.*64,481,201 points": lambda: pdajax.quadrature.solve(CUBIC, like=X[0], num_points=401),
    "6,000 examples × outputs": lambda: pdajax.quadrature.solve(
        dataclasses.replace(PROBLEM, data=(zeros(6000, 2), zeros(6000))), like=X[0, :2]
    ),
    "not as long as its header says": lying_header,
    "2,000 classes": lambda: MeanFieldClassifier().fit(X, np.arange(4000) // 2),
    "2,000 classes or targets": lambda: MeanFieldRegressor().fit(X[:8], np.ones((8, 2000))),
    "21,000,000 rows × outputs": lambda: MeanFieldClassifier().fit(zeros(21_000, 1), np.arange(21_000) % 1000),
    "X is too large: 1,000,000,000 cells": lambda: MeanFieldRegressor().fit(zeros(10**6, 1000), zeros(10**6)),
    "num_particles is too large: 2,000,000,000": lambda: MeanFieldRegressor(num_particles=2 * 10**9).fit(X, X[:, 0]),
    "num_particles is too large: 1,000,000,000": lambda: with_config("[model]\nnum_particles = 1_000_000_000"),
    "sweep is too large: 100,000,000 members": lambda: with_config(
        "[sweep]\n" + "".join(f"{key} = {HUNDRED}\n" for key in ("lambda1", "lambda2", "scale", "friction"))
    ),
    "trace is too large.*solver.num_steps": lambda: with_config(
        "[solver]\nname = 'pda'\nnum_steps = 1_000_000_000\n[sweep]\nscale = [1]"
    ),
    "c.toml is too large": lambda: with_config("#" * 2 * 10**6),
    "c.toml: Its brackets are nested": lambda: with_config("seed = " + "[" * 5000 + "]" * 5000),
    "c.toml: A key has too many": lambda: with_config("a." * 20_000 + "a = 1"),
    "too many dotted parts": lambda: with_config("[" + '"a b" . ' * 20_000 + "a]"),
    "lambda1 must be above 0 and below": lambda: with_config("[model]\nlambda1 = " + "9" * 400),
    "model.json is damaged": nested_record,
    "t.csv is too large: 10,000,000,000 bytes": huge_file,
    "read of /dev/zero is too large": lambda: command("run", "--data", "/dev/zero", "--target", "y"),
    "t.csv is too large.*columns": lambda: with_table("y" + ",x" * 10**7 + "\n"),
    "t.csv is too large.*cells": lambda: with_table("y" + ",x" * 999 + "\n" + "1\n" * 10**6),
    "encoded table is too large": lambda: with_table("y," + ",".join(map("x{}".format, range(101))) + "\n" + LEVELS),
    "t.npz is too large: 182,000,000 cells": lambda: with_arrays(x=zeros(2 * 10**6, 90), y=zeros(2 * 10**6)),
    "t.npz, unpacked, is too large": lambda: with_arrays(y=zeros(21 * 10**7)),
    "t.npz is too large: 1,000,000,000 columns": lambda: with_arrays(y=zeros(0, 10**9)),
}

if __name__ == "__main__":
    for expected, case in CASES.items():
        try:
            case()
        except Exception as error:
            print(json.dumps([expected, f"{type(error).__name__}: {error}"]), file=sys.stderr, flush=True)
