"""`empirical_bayes.normal` beside mixsqp (in R, run by `Rscript`) and npeb. Each of ours is a fresh process.

mixsqp gets 300 even points and its defaults, and then no low-rank approximation. Its time includes building
its matrix. Every log-likelihood is worked out here, from the atoms and their weights.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import special, stats

from benchmarks.measure import header, row

TABLES = (1000, 1, 6), (1000, 2, 6), (10**5, 1, 6), (10**5, 1, 2), (10**6, 1, 6)
GRID = 300
MILLION = 0  # its `tol.svd` there: on a tenth as many rows, as fast as the default and more accurate
MIXSQP = """
library(mixsqp)
rows <- matrix(readBin("{path}", "double", 2 * {count}), ncol = 2)
grid <- seq(min(rows[, 1]), max(rows[, 1]), length.out = {grid})
spent <- system.time({{
    L <- vapply(grid, function(atom) dnorm(rows[, 1], atom, rows[, 2]), numeric({count}))
    found <- mixsqp(L, control = list(verbose = FALSE, tol.svd = {tolerance}))
}})
cat(spent[["elapsed"]], sprintf("%.17g", found$x))
"""
OURS = """
import sys, time
import numpy as np
from pdajax import empirical_bayes
saved = np.load(sys.argv[1])
began = time.perf_counter()
fit = empirical_bayes.normal(saved["x"], saved["s"])
spent = time.perf_counter() - began
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) / 1024
np.savez(sys.argv[1], atoms=fit.atoms, weights=fit.weights, figures=[spent, peak, fit.gap])
"""


def estimates(count: int, size: int, freedom: int) -> tuple[np.ndarray, np.ndarray]:
    """Most true values are 0, and the rest follow Student's t, with so many degrees of freedom."""
    random = np.random.default_rng(1)
    truth = 2 * random.standard_t(freedom, (count, size)) * (random.random((count, 1)) < 0.3)
    errors = random.uniform(0.5, 2, (count, size))
    return (truth + errors * random.normal(size=truth.shape)).squeeze(), errors.squeeze()


def log_likelihood(x: np.ndarray, s: np.ndarray, atoms: np.ndarray, weights: np.ndarray) -> float:
    logs = [
        np.log(w) + stats.norm.logpdf(x, atom, s).reshape(len(x), -1).sum(axis=1)
        for atom, w in zip(atoms, weights, strict=True)
        if w > 0
    ]
    return float(special.logsumexp(logs, axis=0).sum() - len(x) * np.log(np.sum(weights)))


def ours(x: np.ndarray, s: np.ndarray, folder: Path) -> tuple[float, ...]:
    """The log-likelihood, seconds, peak megabytes and gap."""
    np.savez(path := folder / "rows.npz", x=x, s=s)
    subprocess.run([sys.executable, "-c", OURS, path], check=True)
    found = np.load(path)
    return log_likelihood(x, s, found["atoms"], found["weights"]), *found["figures"]


def mixsqp(x: np.ndarray, s: np.ndarray, folder: Path, tolerance: float) -> tuple[float, float]:
    np.r_[x, s].tofile(path := folder / "rows.bin")
    script = MIXSQP.format(path=path.as_posix(), count=len(x), grid=GRID, tolerance=tolerance)
    printed = subprocess.run(["Rscript", "-e", script], capture_output=True, check=True, text=True).stdout
    spent, *weights = map(float, printed.split())
    return log_likelihood(x, s, np.linspace(x.min(), x.max(), GRID), np.array(weights)), spent


def npeb(x: np.ndarray, s: np.ndarray) -> tuple[float, float]:
    """Atoms at the rows, weighed by CVXPY, and then moved by EM."""
    with contextlib.redirect_stdout(io.StringIO()):
        from npeb import GLMixture

        model, began = GLMixture(prec_type="diagonal"), time.perf_counter()
        model.fit(x, 1 / s**2, max_iter_em=1000, weight_thresh=1e-6, row_condition=True, score_every=None)
        spent = time.perf_counter() - began
    return log_likelihood(x, s, *model.get_params()), spent


def main(quick: bool) -> None:
    header("rows", "peer", "ours above its", "our gap", "our time", "its time", "speed-up", "our megabytes")
    with tempfile.TemporaryDirectory() as folder:
        for count, size, freedom in TABLES[: 1 if quick else None]:
            x, s = estimates(count, size, freedom)
            value, spent, peak, gap = ours(x, s, Path(folder))
            tolerances = (1e-6, 0) if count < 10**6 else (MILLION,)
            tries = [npeb(x, s)] if size > 1 else [mixsqp(x, s, Path(folder), tolerance) for tolerance in tolerances]
            for peer_value, peer_spent in tries:
                name, peer = f"{count:,} × {size}, t{freedom}", "npeb" if size > 1 else "mixsqp"
                row(name, peer, value - peer_value, gap, spent, peer_spent, peer_spent / spent, peak)
