"""Whether the posteriors of `empirical_bayes` are calibrated, for each family, and beside ashr (in R, by `Rscript`).

ashr is tried with each kind of component that its likelihood takes, and is credited with the best for each law and
size. Rates are means over a law's runs.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import header, row
from effects import CHANCE, DEVELOPED, FAMILIES, FREEDOM, HELD_BACK, NOT_UNIMODAL, RATE, Rows, Verdict, judged
from pdajax import empirical_bayes

LAWS = DEVELOPED | HELD_BACK
SEEDS = {200: 16, 2000: 4, 20_000: 1}  # for each number of rows
MOST_VECTORS = 2000  # rows, but for the laws that were held back. A fit of 20,000 takes three minutes
UNIFORMS = "uniform", "halfuniform"
CALLS = {
    "normal": ("ash(a, b, mixcompdist = kind)", (*UNIFORMS, "normal")),
    "student": (f"ash(a, b, df = {FREEDOM}, mixcompdist = kind)", UNIFORMS),
    "poisson": (f"ash(0 * a, 1, lik = lik_pois(a, scale = b), mode = {RATE}, mixcompdist = kind)", UNIFORMS),
    "binomial": (f"ash(0 * a, 1, lik = lik_binom(a, b), mode = {CHANCE}, mixcompdist = kind)", UNIFORMS),
}
ASHR = """
suppressMessages(library(ashr))
given <- array(readBin("{path}", "double", 2 * {count} * {tables}), c({count}, 2, {tables}))
out <- file("{path}", "wb")
for (table in 1:{tables}) for (kind in c({kinds})) {{
    a <- given[, 1, table]; b <- given[, 2, table]
    spent <- system.time(fit <- suppressWarnings({call}))[["elapsed"]]
    writeBin(c(spent, get_loglik(fit), get_pm(fit)), out)
}}
close(out)
"""
OURS = """
import sys, time
import numpy as np
from pdajax import empirical_bayes
x, s = np.load(sys.argv[1])
began = time.perf_counter()
posterior = empirical_bayes.normal(x, s).posterior()
posterior.mean, posterior.std, posterior.s_value, posterior.q_value
spent = time.perf_counter() - began
posterior.interval()
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) / 1024
print(spent, time.perf_counter() - began - spent, peak)
"""


def drawn(family: str, law: str, count: int, seeds: int, first: int = 0) -> list[Rows]:
    randoms = (np.random.default_rng([seed, count, list(LAWS).index(law)]) for seed in range(first, first + seeds))
    return [FAMILIES[family](random, LAWS[law], count) for random in randoms]


def ashr(tables: list[Rows], call: str, kinds: tuple[str, ...]) -> np.ndarray:
    """For each table and each kind: the seconds, the log-likelihood, and then the posterior means."""
    with tempfile.TemporaryDirectory() as folder:
        np.array([rows.columns for rows in tables], float).tofile(path := Path(folder) / "rows.bin")
        names = {"count": len(tables[0].truth), "tables": len(tables), "kinds": ", ".join(map(repr, kinds))}
        subprocess.run(["Rscript", "-e", ASHR.format(path=path.as_posix(), call=call, **names)], check=True)
        return np.fromfile(path).reshape(len(tables), len(kinds), -1)


def peer_errors(family: str, tables: list[Rows]) -> np.ndarray:
    """ashr's squared error with each kind of component. The first is its default."""
    means, truths = ashr(tables, *CALLS[family])[..., 2:], np.array([rows.truth for rows in tables])
    return np.mean((means - truths[:, None]) ** 2, axis=(0, 2))


def calibrate(family: str, laws: list[str], sizes: dict[int, int], has_peer: bool) -> None:
    for law in laws:
        is_spared = family == "vectors" and law in DEVELOPED
        seeds = {count: runs for count, runs in sizes.items() if count <= MOST_VECTORS or not is_spared}
        tables = [drawn(family, law, *size) for size in seeds.items()]
        by_size = np.array([np.mean([judged(rows) for rows in each], axis=0) for each in tables])
        each_size, whole = Verdict._make(by_size.T), Verdict._make(np.average(by_size, 0, list(seeds.values())))
        strong = whole.strong_covered / max(whole.strong_rows, 1e-9)
        ratios = ["", ""]
        if has_peer:
            errors = np.array([peer_errors(family, each) for each in tables])
            ratios = [_each(each_size.squared_error / peer, ".2f") for peer in (errors[:, 0], errors.min(axis=1))]
        rates = (f"{rate:.3f}" for rate in (strong, whole.wrong_signs, whole.false_discoveries))
        row(
            family,
            law,
            _each(each_size.coverage, ".3f"),
            whole.width,
            *rates,
            _each(each_size.squared_error, ".3g"),
            *ratios,
        )


def _each(figures: object, form: str) -> str:
    return ", ".join(format(figure, form) for figure in np.ravel(np.array(figures)))


def agree(laws: list[str], count: int) -> None:
    """With `shape="unimodal"`. ashr's half uniforms are the same model, and with no penalty the same estimate."""
    header("law", "log-likelihood above ashr's", "means from its plain fit's", "default means from its default's")
    for law in laws:
        [rows] = tables = drawn("normal", law, count, 1)
        fit = empirical_bayes.normal(*rows.columns, shape="unimodal")
        [[plain]] = ashr(tables, 'ash(a, b, mixcompdist = kind, prior = "uniform", gridmult = 1.1)', UNIFORMS[1:])
        [[usual]] = ashr(tables, CALLS["normal"][0], UNIFORMS[1:])
        pairs = (fit.posterior(smooth=False), plain), (fit.posterior(), usual)
        row(law, fit.log_likelihood - plain[1], *(np.sqrt(np.mean((ours.mean - its[2:]) ** 2)) for ours, its in pairs))


def race(counts: tuple[int, ...]) -> None:
    """Ours is a fresh process. ashr gives no intervals unless it is asked, so those are timed apart."""
    header("rows", "our time", "ashr's, default", "ashr's, normal", "our intervals", "our megabytes")
    for count in counts:
        [rows] = tables = drawn("normal", "30% t₃", count, 1)
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := Path(folder) / "rows.npy", rows.columns)
            printed = subprocess.run([sys.executable, "-c", OURS, path], capture_output=True, check=True).stdout
        spent, *others = map(float, printed.split())
        row(f"{count:,}", spent, *ashr(tables, CALLS["normal"][0], ("uniform", "normal"))[0, :, 0], *others)


def main(quick: bool) -> None:
    figures = "coverage", "width", "coverage, |z| > 3", "wrong signs", "false discoveries", "squared error"
    header("family", "law", *figures, "over ashr's default", "over its best")
    unimodal = [law for law in LAWS if law not in NOT_UNIMODAL]
    if quick:
        return calibrate("normal", unimodal[1:2], {200: 2}, has_peer=False)
    for family in FAMILIES:
        calibrate(family, unimodal if family == "unimodal" else list(LAWS), SEEDS, family in CALLS)
    print()
    agree(unimodal, 2000)
    print()
    race((2000, 20_000, 100_000, 1_000_000))
