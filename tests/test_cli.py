"""`pdajax run` and `pdajax predict`, end to end."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import pdajax
from pdajax._cli import cache, certificates, config, run
from pdajax._cli.advice import describe_noise, remedies
from pdajax._cli.build import make_solver
from pdajax._cli.main import main
from support import ROOT

SHOPS = ROOT / "tests/data/shops.csv"
SMALL = "certify = false\n[model]\nnum_particles = 16\n"
LAMBDA = "lambda1 = 0.02"  # which spares the search for one


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text):
    Path("c.toml").write_text(text)
    return "c.toml"


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


@pytest.mark.heavy
def test_the_default_run(capsys):
    assert main(["run"]) == 0
    out, found = capsys.readouterr().out, metrics("runs/breast_cancer-1")
    assert found["test_accuracy"] >= 0.95 and found["status"] == "OK"
    assert f"test accuracy: {found['test_accuracy']:.4f}" in out and "status: OK" in out and "certificate: " in out
    bound = found["bound"]
    assert 0 < bound["lower_bound"] <= bound["best_energy"] <= bound["energy"] == pytest.approx(found["energy"], 1e-4)
    assert bound["heat"] == pytest.approx(32 * 1e-4 / 2) and f"an energy below {bound['lower_bound']:.4g}" in out
    assert found["majority_accuracy"] == 90 / 143 and "majority class: 0.6294" in out  # 357 of 569 are benign
    assert "particle noise: the jitter of 256 particles" in out
    assert Path("runs/breast_cancer-1/curves.png").read_bytes().startswith(b"\x89PNG")
    assert config.read(Path("runs/breast_cancer-1/config.toml")).sampler.num_steps == 2
    assert run.DEFAULT.read_text() == (ROOT / "configs/breast_cancer.toml").read_text()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.stem)
def test_the_examples_are_valid(path):
    example = config.read(path)
    assert type(make_solver(example)) is config.SOLVERS[example.solver.name]


@pytest.mark.parametrize(
    ("text", "solver", "tolerance"),
    [
        ("[model]\nscale = 3\n[sweep]\nlambda1 = [1]", pdajax.AugmentedPDA(), 0.04),
        ("[solver]\ntolerance = 0.1", pdajax.AugmentedPDA(), 0.1),
        ("[sampler]\nnum_steps = 5", pdajax.AugmentedPDA(sampler=pdajax.KineticLangevin(num_steps=5)), 0.04),
        ("[solver]\nname = 'mfld'", pdajax.MFLD(), None),
        ("[solver]\nname = 'mfld'\nbirth_death = true\ntolerance = 0.1", pdajax.MFLD(birth_death=True), 0.1),
        ("[solver]\nname = 'augmented'\nrank = 3\ntolerance = 0", pdajax.AugmentedPDA(rank=3), None),
        ("[solver]\nname = 'pda'\nlead = false\nrescue = true", pdajax.PDA(lead=False, rescue=True), None),
    ],
    ids=range(7),
)
def test_the_solver_that_a_config_gets(text, solver, tolerance):
    settings = config.read(Path(write(text)))
    assert make_solver(settings) == solver and settings.tolerance == tolerance


def test_advice_names_only_keys_that_can_be_set():
    keys = {
        f"{name}.{key}" for name, table in asdict(config.Config()).items() if isinstance(table, dict) for key in table
    }
    for name in config.SOLVERS:
        words = " ".join(remedies(config.Config(solver=config.SolverKeys(name=name)), Path("r")).values())
        assert set(re.findall(r"(?:model|solver|sampler)\.\w+", words)) <= keys and "standardise" not in words
        assert ("step_size" in words) == (name == "gradient_descent") and ("tolerance" in words) == (
            name == "augmented"
        )
    assert "num_particles = 1024" in describe_noise(0.05, 128) and "num_particles" not in describe_noise(0.005, 128)


def test_a_bound_in_words():
    words = certificates.describe_bound(energy=2.0, lower_bound=1.5, best_energy=1.6, heat=0.2)
    assert re.findall(r"[\d.]+%", words) == ["25.0%", "20.0%", "10.0%"]
    assert "none" in certificates.describe_bound(energy=2.0, lower_bound=-np.inf, best_energy=1.6, heat=0.2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model]\nlamda1 = 1", "'model.lamda1'. Did you mean 'lambda1'"),
        ("[model]\nnum_particles = 'many'", "model.num_particles must be a whole number"),
        ("[model]\nlambda1 = -1", "model.lambda1 must be above 0"),
        ("[solver]\nname = 'adam'", "solver.name can't be 'adam'"),
        ("[sweep]\nlambda1 = 1", "sweep.lambda1 must be a list"),
        ("model = 1", "model must be a table"),
        ("[model", "c.toml: "),
        ("[data]\nfile = 'gone.csv'\ntarget = 'y'", "gone.csv: No such file"),
        ("[data]\nname = 'circles'\n[solver]\noffset = 3", "solver.offset doesn't apply to the solver 'augmented'"),
        ("[data]\nname = 'circles'\n[sampler]\nname = 'mala'", "MALA needs a fixed potential"),
        (None, "c.toml: No such file"),
    ],
)
def test_a_bad_config_gets_one_line(text, message, capsys):
    assert main(["run", write(text) if text else "c.toml"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not Path("runs").exists()


def test_a_diverged_run_fails_and_no_run_is_overwritten_unasked(capsys):
    path = write(SMALL + "[data]\nname = 'circles'\n[solver]\nname = 'gradient_descent'\nstep_size = 1e9")
    assert [main(["run", path]), main(["run", path])] == [1, 1]
    assert metrics("runs/c-1")["status"] == metrics("runs/c-2")["status"] == "DIVERGED"
    assert main(["run", path, "--out", "runs/c-1"]) == 2 and "--overwrite" in capsys.readouterr().err
    assert main(["run", path, "--out", "runs/c-1", "--overwrite"]) == 1


def test_a_sweep_in_chunks_picks_on_validation_rows():
    grid = "[data]\nname = 'circles'\n[solver]\nname = 'mfld'\n[sweep]\nlambda1 = [10, 1e-3]\nstep_size = [0.3, 1e6]"
    assert main(["run", write("memory_mb = 1\n" + SMALL + grid), "--out", "s"]) == 0
    table = pd.read_csv("s/sweep.csv")
    assert list(table.status == "DIVERGED") == [False, True, False, True] and table.validation_accuracy.idxmax() == 2
    assert metrics("s")["sweep_winner"] == {"lambda1": 1e-3, "step_size": 0.3} and Path("s/sweep.png").exists()


@pytest.mark.as_users
def test_a_killed_run_resumes_to_the_unbroken_result():
    path = write(SMALL + "[data]\nname = 'circles'\n[solver]\nname = 'mfld'\nnum_steps = 1500")

    def command(*arguments):
        devices = {"JAX_NUM_CPU_DEVICES": str(jax.device_count())}  # another number would round sums differently
        notebook = {"MPLBACKEND": "module://not_installed.backend_inline"}
        environment = os.environ | devices | notebook
        return subprocess.Popen([sys.executable, "-m", "pdajax", "run", *arguments], env=environment)

    def steps():
        return pdajax.load("cut/checkpoint.npz")["state"]["step"] if Path("cut/checkpoint.npz").exists() else 0

    for arguments, stop, code in (
        ((path, "--out", "cut"), signal.SIGKILL, -9),
        (("--resume", "cut"), signal.SIGINT, 130),
    ):
        before, process = steps(), command(*arguments)
        while steps() == before and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(stop)
        assert process.wait() == code and before < steps() < 1500
    assert main(["run", "--resume", "cut"]) == main(["run", path, "--out", "whole"]) == 0
    chex.assert_trees_all_equal(pdajax.load("cut/checkpoint.npz"), pdajax.load("whole/checkpoint.npz"))


ENDLESS_SAVE = """
import os, signal, pathlib, jax
from pdajax._cli.interrupt import exit_on_signal, on_signal
from pdajax._io.atomic import atomic_write, remove_drafts

def step(count):
    jax.lax.cond(count == 0, lambda: jax.debug.callback(lambda: os.kill(os.getpid(), signal.SIGTERM)), lambda: None)
    return count + 1.0

with exit_on_signal(), on_signal(lambda: remove_drafts(pathlib.Path())), atomic_write(pathlib.Path("a.npz")):
    jax.lax.while_loop(lambda count: count >= 0, step, 0.0).block_until_ready()
"""


SLOW_TO_COMPILE = """
import jax, jax.numpy as jnp
from pdajax._cli.cache import kept_programs

with kept_programs():
    jax.jit(lambda x: [jnp.tanh(x[:i]).sum() for i in range(60)])(jnp.ones(60))
assert jax.config.values["jax_compilation_cache_dir"] is None
"""


def compile_with_cache(home, **variables):
    """What a fresh process writes to standard error."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "PDAJAX_"))}
    environment |= {"XDG_CACHE_HOME": str(home), "HOME": str(home)} | variables
    command = [sys.executable, "-c", SLOW_TO_COMPILE]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr


def test_compiled_programs_are_kept_in_the_users_cache_which_recovers_from_a_killed_write(tmp_path):
    compile_with_cache(tmp_path)
    entry = next(tmp_path.rglob("pdajax/jit__lambda*-cache"))
    entry.write_bytes(entry.read_bytes()[:10])
    entry.with_name(entry.name.replace("-cache", "-atime")).unlink()
    (other := entry.with_name("jit_other-cache")).touch()
    assert "cache" not in compile_with_cache(tmp_path) and not other.exists()
    assert entry.stat().st_size > 1000 and entry.with_name(entry.name.replace("-cache", "-atime")).exists()


def test_the_cache_can_be_turned_off(tmp_path):
    compile_with_cache(tmp_path, PDAJAX_NO_CACHE="1")
    assert not any(tmp_path.rglob("pdajax"))


@pytest.mark.parametrize(
    ("mode", "is_ours", "is_used"),
    [(0o755, True, True), (0o770, True, False), (0o1707, True, False), (0o755, False, False)],
)
def test_a_cache_that_others_can_write_to_is_not_used(mode, is_ours, is_used, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "pdajax").mkdir()
    folder.chmod(mode)
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda name: folder)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + (not is_ours))
    monkeypatch.delenv("PDAJAX_NO_CACHE", raising=False)
    usual = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        with cache.kept_programs():
            assert jax.config.values["jax_compilation_cache_dir"] == (str(folder) if is_used else None)
    finally:
        jax.config.update("jax_compilation_cache_dir", usual)
    assert ("Others can write" in capsys.readouterr().err) != is_used


def test_a_signal_stops_compiled_code_and_clears_a_save_in_progress():
    assert subprocess.run([sys.executable, "-c", ENDLESS_SAVE], timeout=120).returncode == 128 + signal.SIGTERM
    assert not list(Path().iterdir())


def predictions(capsys, *arguments):
    capsys.readouterr()
    assert main(["predict", *map(str, arguments)]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out), dtype=str)


def test_a_regression_on_a_file_predicts_in_its_units(capsys):
    shutil.copy(SHOPS, "shops.csv")
    assert main(["run", write(SMALL + LAMBDA), "--data", "shops.csv", "--target", "rent", "--out", "r"]) == 0
    assert "task: regression" in capsys.readouterr().out
    table = pd.read_csv(SHOPS)
    table[table.columns[::-1]].assign(extra=1).to_csv("new.csv", index=False)
    error = predictions(capsys, "r", "new.csv").rent.astype(float) - table.rent
    assert np.sqrt(np.mean(error**2)) < 0.3 * table.rent.std()
    table.assign(town="Ulm").to_csv("new.csv", index=False)
    assert main(["predict", "r", "new.csv"]) == 0 and "Column 'town', row 2: 'Ulm'" in capsys.readouterr().err


def test_a_run_stops_at_its_tolerance_however_often_it_saves(capsys):
    arguments = "--data", str(SHOPS), "--target", "rent", "--out"
    assert main(["run", write(SMALL + LAMBDA), *arguments, "r"]) == 0
    assert main(["run", write("checkpoint_every = 1\n" + SMALL + LAMBDA), *arguments, "s"]) == 0
    assert main(["run", "--resume", "s"]) == 0
    whole, in_steps = pdajax.load("r/checkpoint.npz"), pdajax.load("s/checkpoint.npz")
    chex.assert_trees_all_equal(whole, in_steps)
    assert len(whole["trace"]["risk"]) == metrics("r")["steps"] < 200
    capsys.readouterr()
    assert main(["predict", "s", str(SHOPS)]) == 0 and not capsys.readouterr().err


def test_certifying_is_skipped_where_it_would_outlast_a_few_fits(capsys, monkeypatch):
    monkeypatch.setattr(certificates, "START_UP", 0)  # as on a large table, beside which compiling is nothing
    path = write(SMALL.removeprefix("certify = false") + LAMBDA)
    assert main(["run", path, "--data", str(SHOPS), "--target", "rent", "--out", "r"]) == 0
    assert "bound: skipped" in capsys.readouterr().out and metrics("r")["bound"] is None


@pytest.mark.heavy
def test_the_final_figures_of_a_large_table_count_every_row():
    x = np.random.default_rng(0).normal(size=(20_000, 3))
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": np.sin(x[:, 0]) + x[:, 1] + x[:, 2] / 2})
    table.to_csv("t.csv", index=False)
    assert main(["run", write(SMALL + "[solver]\nnum_steps = 3"), "--data", "t.csv", "--target", "y"]) == 0
    assert main(["predict", "runs/c-1", "t.csv", "--out", "p.csv"]) == 0
    found, errors = metrics("runs/c-1"), (pd.read_csv("p.csv").iloc[:, -1] - table.y) ** 2
    train, test = (pdajax.load("runs/c-1/rows.npz")[part] for part in ("train", "test"))
    assert found["test_r2"] == pytest.approx(1 - errors[test].mean() / table.y[test].var(ddof=0), abs=1e-4)
    assert found["risk"] == pytest.approx(errors[train].mean() / table.y[train].var(ddof=0) / 2, abs=1e-4)
