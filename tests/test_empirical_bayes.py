"""The most likely prior, against SciPy's densities and the condition that no new atom would raise the likelihood."""

import pickle

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pdajax
from pdajax import empirical_bayes

DRIVERS = np.array([7840, 1317, 239, 42, 14, 4, 4, 1])  # who made 0 to 7 claims (Thyrion, 1961)


def assert_most_likely(fit, log_density, grid, weights=None):
    """`log_density(atom)` has an entry for each row."""
    logs = special.logsumexp([log_density(atom) for atom in fit.atoms], axis=0, b=fit.weights[:, None])
    weights = np.ones(len(logs)) if weights is None else weights
    np.testing.assert_allclose(fit.log_likelihood, weights @ logs, rtol=1e-11, atol=1e-11)
    rise = max(weights @ np.exp(log_density(atom) - logs) for atom in grid) - weights.sum()
    assert rise <= fit.gap + 1e-11 * weights.sum() and fit.gap < 1e-9 * weights.sum()


def test_the_insurance_claims():
    fit = empirical_bayes.poisson(range(8), weights=DRIVERS)
    assert len(fit.weights) == 4 and abs(fit.log_likelihood + 5340.703464) < 1e-6
    assert_most_likely(fit, lambda rate: stats.poisson.logpmf(range(8), rate), np.linspace(0, 8, 500), DRIVERS)
    chances = stats.poisson.pmf(np.arange(10)[:, None], fit.atoms) @ fit.weights
    np.testing.assert_allclose(
        fit.posterior(range(9), smooth=False).mean, np.arange(1, 10) * chances[1:] / chances[:-1]
    )
    np.testing.assert_allclose(pdajax.energy(fit.problem, fit.solution), 5340.703464 / DRIVERS.sum(), rtol=1e-5)
    proved = fit.prove()
    assert proved.proved and 0 < proved.gap < 1.01e-6 * DRIVERS.sum()

    again = pickle.loads(pickle.dumps(empirical_bayes.poisson(pd.Series(np.arange(8).repeat(DRIVERS)))))
    assert again.problem is None and "-5340.70346" in repr(again) and len(again.posterior().std) == DRIVERS.sum()
    assert [ax.get_title() for ax in again.plot()] == ["Prior", "Shrinkage"]
    plt.close()


@pytest.mark.parametrize(("counts", "exposures", "atom"), [([0] * 5, [1, 2, 3, 4, 5], 0), ([7], 2, 3.5)])
def test_counts_that_agree_have_one_atom(counts, exposures, atom):
    fit = empirical_bayes.poisson(counts, exposures)
    np.testing.assert_allclose([fit.atoms, fit.weights], [[atom], [1]], atol=1e-9)


def test_rows_that_each_rule_out_the_other_s_best_value():
    fit = empirical_bayes.binomial([0, 1], 1, weights=[48, 52])
    np.testing.assert_allclose([fit.weights @ fit.atoms, fit.log_likelihood], [0.52, -100 * stats.entropy([48, 52])])
    np.testing.assert_allclose(empirical_bayes.poisson([0, 1]).atoms, [0.5])


def test_huge_counts_lose_no_digits():
    counts = np.random.default_rng(0).poisson(1e10 * np.arange(1, 21))
    fit = empirical_bayes.poisson(counts)
    np.testing.assert_allclose(fit.atoms, counts, rtol=1e-9)
    assert fit.gap < 1e-7


def noisy(errors, seed=0):
    random = np.random.default_rng(seed)
    return random.choice([0, 0, 2.5, -3], len(errors)) + errors * random.normal(size=len(errors)), errors


@pytest.mark.parametrize(
    ("x", "s"),
    [
        noisy(np.linspace(0.5, 2, 200)),
        noisy(np.geomspace(1e-3, 1e3, 60)),
        (np.r_[noisy(np.ones(100))[0], 1e8, -1e4], np.ones(102)),
        (np.array([3.0]), np.array([2.0])),
    ],
    ids=["usual", "errors that differ by a million", "far outliers", "one row"],
)
def test_normal_estimates(x, s):
    fit = empirical_bayes.normal(x, s)
    assert_most_likely(
        fit, lambda mean: stats.norm.logpdf(x, mean, s), (x + s * np.linspace(-1, 1, 9)[:, None]).ravel()
    )
    chances = special.softmax(stats.norm.logpdf(x[:, None], fit.atoms, s[:, None]) + np.log(fit.weights), axis=1)
    posterior = fit.posterior(smooth=False)
    lower, upper = posterior.interval(0.9)
    for row in 0, len(x) // 2:
        law = stats.rv_discrete(values=(range(len(fit.atoms)), chances[row]))
        assert [lower[row], upper[row]] == list(fit.atoms[law.ppf([0.05, 0.95]).astype(int)])
        variance = np.cov(fit.atoms, aweights=chances[row], ddof=0)
        np.testing.assert_allclose(
            [posterior.mean[row], posterior.std[row] ** 2], [chances[row] @ fit.atoms, variance], atol=1e-12
        )


def test_the_false_sign_rate_is_the_chance_of_the_other_atom():
    fit = empirical_bayes.normal([-9, 9], 1)
    np.testing.assert_allclose(
        fit.posterior([0.1, -0.2], 1, smooth=False).false_sign_rate, special.expit([-1.8, -3.6]), rtol=1e-6
    )


@pytest.mark.heavy
def test_many_rows_are_binned_and_lose_nothing():
    x, s = noisy(np.random.default_rng(1).uniform(0.5, 2, 20_000))
    fit = empirical_bayes.normal(x, s)
    assert_most_likely(fit, lambda mean: stats.norm.logpdf(x, mean, s), np.linspace(-6, 6, 300))


def test_a_t_likelihood():
    (x, s), df = noisy(np.linspace(0.5, 2, 200)), np.resize([1, 4.5, np.inf], 200)
    fit = empirical_bayes.normal(x, s, df=df)
    assert_most_likely(fit, lambda mean: stats.t.logpdf(x, df, mean, s), np.linspace(-8, 8, 400))
    with pytest.raises(ValueError, match="new rows need theirs"):
        fit.posterior([1.0], 1)


@pytest.mark.parametrize("df", [None, 4])
def test_a_unimodal_prior_is_the_best_mixture_of_even_laws(df):
    (x, s), noise = noisy(np.linspace(0.5, 2, 200)), stats.norm() if df is None else stats.t(df)
    fit = empirical_bayes.normal(x, s, df=df, null=0.5, shape="unimodal")

    def chances(end, start=0.5):
        sides = np.sign(x - (start + end) / 2)
        return np.abs(noise.sf(sides * (x - end) / s) - noise.sf(sides * (x - start) / s))

    assert_most_likely(fit, lambda end: np.log(chances(end) / abs(end - 0.5)), np.linspace(-9, 9, 300))
    parts = np.array(
        [weight * chances(end) / abs(end - 0.5) for end, weight in zip(fit.atoms, fit.weights, strict=True)]
    )
    below = parts[fit.atoms < 0.5].sum(axis=0) / parts.sum(axis=0)
    np.testing.assert_allclose(fit.posterior(smooth=False).cdf(0.5), below, atol=1e-4)


def test_vectors_with_covariances():
    random = np.random.default_rng(0)
    roots = np.eye(2) + 0.4 * random.normal(size=(40, 2, 2))
    x, covariances = (
        3 * random.choice([-1, 1], (40, 2)) + (roots @ random.normal(size=(40, 2, 1)))[..., 0],
        roots @ roots.mT,
    )
    laws = [stats.multivariate_normal(*row) for row in zip(x, covariances, strict=True)]
    fit = empirical_bayes.normal(x, covariances)
    assert_most_likely(fit, lambda mean: np.array([law.logpdf(mean) for law in laws]), [*x, *fit.atoms + 0.01])
    assert fit.posterior().mean.shape == (40, 2)


def test_successes_in_trials_and_a_likelihood_of_ones_own():
    successes, trials = np.array([0, 1, 2, 9, 10, 0, 3]), np.array([10, 10, 12, 10, 10, 0, 30])
    fit = empirical_bayes.binomial(successes, trials)
    assert_most_likely(fit, lambda p: stats.binom.logpmf(successes, trials, p), np.linspace(0, 1, 500))

    times = np.array([0.1, 0.2, 0.15, 8, 20, 13])
    fit = empirical_bayes.fit(
        lambda r, t: jnp.log(r) - r * t, times, domain=pdajax.domains.Box(lower=0, upper=50), like=0.0
    )
    assert_most_likely(fit, lambda rate: stats.expon.logpdf(times, scale=1 / rate), np.geomspace(0.01, 50, 500))
    np.testing.assert_allclose(fit.posterior([0.1]).mean, fit.posterior().mean[0], rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        ("normal", ([1, None, 3], 1), "estimates is missing in row 1"),
        ("normal", (pd.Series([1, pd.NA], ["a", "b"], "Int64"), 1), r"missing in row 1 \(labelled 'b'\)"),
        ("normal", (np.ma.array([1, 2], mask=[0, 1]), 1), "missing in row 1"),
        ("normal", (pd.Series(["1", "n/a"]), 1), "must be real numbers, and is not in row 1"),
        ("normal", ([1, 2, 3], [1, 1, 0]), "standard_errors is 0 or less in row 2"),
        ("normal", ([1, 2, 3], [1, 1]), "one for each of 3 rows"),
        ("normal", ([], []), "at least one row"),
        ("normal", (np.ones((1, 2)), [[[1, 2], [2, 1]]]), "positive definite covariance in row 0"),
        ("normal", (1e3 * np.arange(3000), 1), "limit is 2,048"),
        ("poisson", ([1, 2.5],), "not a whole number in row 1"),
        ("poisson", ([1, 2], [1, -1]), "exposures is 0 or less in row 1"),
        ("poisson", ([1, 2], None, [0, 0]), "weights are all 0"),
        ("binomial", ([1, 5], [3, 4]), "successes is more than the trials in row 1"),
    ],
)
def test_errors_name_the_row(name, columns, message):
    with pytest.raises(ValueError, match=message):
        getattr(empirical_bayes, name)(*columns)


@pytest.mark.heavy
def test_heavy_tails_with_uneven_errors():
    random = np.random.default_rng(2)
    s = random.lognormal(0, 0.7, 20_000)
    x = (random.random(20_000) < 0.2) * random.standard_t(2, 20_000) + s * random.normal(size=20_000)
    grid = np.r_[np.linspace(-10, 10, 300), x[np.abs(x) > 10]]
    assert_most_likely(empirical_bayes.normal(x, s), lambda mean: stats.norm.logpdf(x, mean, s), grid)


@pytest.mark.parametrize("spread", [150, 400])
def test_any_likelihood_finds_rows_that_lie_far_apart(spread):
    x = np.random.default_rng(3).uniform(-spread, spread, 100)
    fit = empirical_bayes.fit(lambda mean, x: -((x - mean) ** 2) / 2 - np.log(2 * np.pi) / 2, x)
    assert_most_likely(fit, lambda mean: stats.norm.logpdf(x, mean), np.arange(-spread, spread, 0.2))
    assert abs(fit.log_likelihood - empirical_bayes.normal(x, 1).log_likelihood) < 1e-7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: empirical_bayes.normal([1, 2], 1, df=[3, 0]), "df is 0 or less in row 1"),
        (lambda: empirical_bayes.normal([[1, 2]], 1, df=3), "not vectors"),
        (lambda: empirical_bayes.normal([1, 2], 1, shape="convex"), '"any" or "unimodal"'),
        (lambda: empirical_bayes.normal([1, 2], 1, shape="unimodal", null=None), "needs a null"),
        (lambda: empirical_bayes.normal([1, 2], 1, null=[0, 0]), "null must be one number"),
        (lambda: empirical_bayes.normal([1, 2], 1, null=np.nan), "null must be a value"),
        (lambda: empirical_bayes.binomial([1, 2], 5, null=2), "null must be a value"),
        (lambda: empirical_bayes.fit(jnp.subtract, np.ma.masked_equal([1, -999], -999)), "data is missing in row 1"),
        (lambda: empirical_bayes.fit(jnp.subtract, pd.DataFrame({"x": [1, None]})), r"\['x'\] is not finite in row 1"),
    ],
    ids=range(9),
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_frame_is_a_dict_of_its_columns():
    frame = pd.DataFrame({"gene": ["a", "b", "c"], "x": [-4.0, 4, 4.2], "n": [1, 2, 3]}, index=[7, 5, 3])

    def log_likelihood(mean, row):
        return -row["n"] * (row["x"] - mean) ** 2 / 2

    fit = empirical_bayes.fit(log_likelihood, frame)
    np.testing.assert_allclose(fit.atoms, [-4, 4.12], atol=1e-6)
    assert list(fit.posterior().to_frame().index) == [7, 5, 3] and list(fit.posterior(frame[1:]).to_frame().index) == [
        5,
        3,
    ]
