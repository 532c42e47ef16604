"""Posteriors under the smooth priors: against quadrature, against their own draws, and against the truth."""

import pickle

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import effects
from pdajax import empirical_bayes
from pdajax._priors.tempering import Table, at_temperature
from pdajax.domains import Box, Finite

SPARSE = effects.DEVELOPED["10% N(0, 9)"]


def drawn(family, law=SPARSE, count=250, seed=0):
    return effects.FAMILIES[family](np.random.default_rng(seed), law, count)


def test_tempered_masses_are_the_gibbs_law_of_their_own_first_variation():
    random = np.random.default_rng(0)
    table, reference = Table(random.random((40, 9)) ** 8, random.uniform(1, 9, 40)), random.dirichlet(np.ones(9))
    masses = at_temperature(table, reference, 30.0)
    gains = table.weights / (table.likelihoods @ masses) @ table.likelihoods
    np.testing.assert_allclose(masses, special.softmax(np.log(reference) + gains / 30), atol=2e-3)


@pytest.mark.parametrize(
    ("family", "log_density"),
    [
        ("normal", lambda value, x, s: stats.norm.logpdf(x, value, s)),
        ("student", lambda value, x, s: stats.t.logpdf(x, effects.FREEDOM, value, s)),
        ("poisson", lambda rate, count, exposure: stats.poisson.logpmf(count, rate * exposure)),
        ("binomial", lambda chance, successes, trials: stats.binom.logpmf(successes, trials, chance)),
        ("waiting_times", lambda rate, events, time: stats.gamma.logpdf(time, events, scale=1 / rate)),
    ],
)
def test_a_posterior_is_the_prior_times_the_likelihood(family, log_density):
    rows = drawn(family, effects.DEVELOPED["N(0, 1)"])
    fit = rows.fit(*rows.columns, null=rows.null)
    ends = {"binomial": (0, 1), "normal": (-40, 40), "student": (-40, 40)}.get(family, (0, 40))
    edges = np.linspace(*ends, 400_001)
    values, posterior = np.r_[(edges[1:] + edges[:-1]) / 2, rows.null], fit.posterior()
    with np.errstate(all="ignore"):
        masses = np.r_[fit._smooth.main.density(values[:-1, None]) * np.diff(edges), fit.null_share * 250 / 251]
    for row in np.argsort(np.abs(rows.scores))[[60, 200, -1]]:
        chances = masses * np.exp(log_density(values, *(column[row] for column in rows.columns)))
        chances /= chances.sum()
        sign = min(chances @ (values >= rows.null), chances @ (values <= rows.null))
        known = [chances @ values, np.sqrt(np.cov(values, aweights=chances, ddof=0)), sign, chances[-1]]
        found = [posterior.mean, posterior.std, posterior.false_sign_rate, posterior.false_discovery_rate]
        np.testing.assert_allclose([figure[row] for figure in found], known, atol=2e-4)  # the grid's spacing
        assert abs(chances @ (values <= posterior.quantile(0.999)[row]) - 0.999) < 1e-4 or chances[-1] > 0.99


@pytest.mark.parametrize("smooth", [True, False])
@pytest.mark.parametrize("family", ["normal", "poisson", "vectors"])
def test_draws_follow_the_distribution_and_quantiles_invert_it(family, smooth):
    rows, count = drawn(family, count=60), 4000
    posterior = rows.fit(*rows.columns, null=rows.null).posterior(smooth=smooth)
    draws, (lower, upper) = posterior.sample(count, seed=1), posterior.interval(0.8)
    assert draws.shape == (count, *rows.truth.shape) and (draws == posterior.sample(count, seed=1)).all()
    assert (np.abs(draws.mean(axis=0) - posterior.mean) < 5 * posterior.std / count**0.5 + 20 / count).all()
    for level in 0.1, 0.5, 0.9:
        value = posterior.quantile(level)
        assert (posterior.cdf(value) > level - 1e-8).all() and (posterior.cdf(value - 1e-4) < level).all()
        assert (np.abs((draws <= value).mean(axis=0) - posterior.cdf(value)) < 5 * 0.5 / count**0.5).all()
        assert (lower <= value + 1e-9).all() and (value <= upper + 1e-9).all()


def test_a_likelihood_of_ones_own_gives_the_normal_family_s_posterior_of_vectors():
    rows = drawn("vectors", effects.DEVELOPED["N(±2, 0.25)"], 100)
    own = empirical_bayes.fit(
        lambda mean, row: -(((row[0] - mean) / row[1]) ** 2).sum() / 2, rows.columns, like=[0.0, 0.0], null=0
    ).posterior()
    known = empirical_bayes.normal(*rows.columns).posterior()
    np.testing.assert_allclose(
        [own.mean, own.std, *own.interval()], [known.mean, known.std, *known.interval()], atol=1e-6
    )
    assert [ax.get_title() for ax in empirical_bayes.normal(*rows.columns).plot()] == ["Prior", "Shrinkage"]
    plt.close()


def logistic_noise(mean, x):
    return -2 * jax.numpy.logaddexp((x - mean) / 2, (mean - x) / 2).sum()


def test_a_posterior_of_vectors_under_other_noise_is_that_of_a_grid():
    random = np.random.default_rng(0)
    x = random.normal(0, 2, (100, 2)) + random.logistic(size=(100, 2))
    fit = empirical_bayes.fit(logistic_noise, x, like=[0.0, 0.0])
    grid = np.stack(np.meshgrid(*[np.linspace(-15, 15, 241)] * 2), axis=-1).reshape(-1, 2)
    logs = stats.logistic.logpdf(x[:20, None] - grid).sum(axis=2) + np.log(fit._smooth.main.density(grid))
    mean = (chances := special.softmax(logs, axis=1)) @ grid
    std, posterior = np.sqrt(chances @ grid**2 - mean**2), fit.posterior(x[:20])
    # The mean of 64 independent nodes would have a standard error of an eighth of a deviation. No row is off by that.
    np.testing.assert_array_less(np.abs([posterior.mean - mean, posterior.std - std]) / std, 1 / 8)


def test_every_value_of_a_finite_domain_stays_possible():
    fit = empirical_bayes.fit(lambda mean, x: -((x - mean) ** 2) / 2, [0.1, -0.3, 5], domain=Finite(values=[0, 5, 20]))
    assert np.array_equal(fit.posterior([0.0, 21]).interval(), [[0, 20], [0, 20]])


def test_s_values_and_q_values_are_the_mean_rates_of_those_picked():
    x, weights = np.array([0.0, 0.5, 2, 2, -3, 4, 6]), np.array([40, 20, 3, 2, 1, 2, 1])
    posterior = empirical_bayes.normal(x, 1, weights).posterior()
    for rates, found in (
        (posterior.false_sign_rate, posterior.s_value),
        (posterior.false_discovery_rate, posterior.q_value),
    ):
        np.testing.assert_allclose(found, [np.average(rates, weights=weights * (rates <= rate)) for rate in rates])
    repeated = empirical_bayes.normal(x.repeat(weights), 1).posterior()
    np.testing.assert_allclose(repeated.s_value, posterior.s_value.repeat(weights), rtol=1e-6)


def test_a_frame_has_the_index_and_a_pickle_the_same_figures():
    rows = drawn("normal")
    x, s = (pd.Series(column, [f"gene {i}" for i in range(250)]) for column in rows.columns)
    fit = empirical_bayes.normal(x, s)
    frame = fit.posterior().to_frame()
    assert frame.index.equals(x.index) and frame["upper"].tolist() == fit.posterior().interval()[1].tolist()
    for posterior in pickle.loads(pickle.dumps(fit)).posterior(), pickle.loads(pickle.dumps(fit.posterior())):
        pd.testing.assert_frame_equal(posterior.to_frame(), frame)
    plain = empirical_bayes.normal(x, s, null=None)
    assert plain.null_share is None and "q_value" not in plain.posterior().to_frame()
    with pytest.raises(ValueError, match="needs a null"):
        _ = plain.posterior().q_value
    with pytest.raises(ValueError, match=r"t must be one number, or fit the shape \(250,\)"):
        plain.posterior().cdf([1, 2])


def test_units_and_origins_change_nothing():
    x, s = drawn("normal").columns
    usual, moved = (empirical_bayes.normal(a + b * x, b * s, null=a).posterior() for a, b in [(0, 1), (3e-5, 1e-9)])
    np.testing.assert_allclose((np.array(moved.interval()) - 3e-5) / 1e-9, usual.interval(), atol=1e-3)
    np.testing.assert_allclose(moved.q_value, usual.q_value, atol=1e-4)


def test_the_signs_picked_from_sparse_effects_are_right():
    rows = drawn("normal", count=2000)
    fit = empirical_bayes.normal(*rows.columns)
    is_picked = fit.posterior().false_sign_rate < 0.05
    assert is_picked.sum() > 30 and np.mean((np.sign(rows.truth) != np.sign(fit.posterior().mean))[is_picked]) <= 0.05
    assert 0.85 < fit.null_share < 0.97  # 0.9, to within its standard error of 0.015, and on the high side


def test_normal_effects_get_the_posterior_of_the_true_prior():
    random = np.random.default_rng(0)
    x = random.normal(truth := random.normal(size=10_000))
    posterior = empirical_bayes.normal(x, 1).posterior()
    lower, upper = posterior.interval()
    assert np.mean((lower < truth) & (truth < upper)) > 0.95 - 3 * np.sqrt(0.95 * 0.05 / len(x))
    assert np.mean(upper - lower) < 1.05 * 2 * 1.96 * np.sqrt(0.5)
    is_picked = posterior.s_value < 0.02
    assert np.mean((np.sign(x) != np.sign(truth))[is_picked]) < 0.02 + 3 * np.sqrt(0.02 / is_picked.sum())


@pytest.mark.parametrize("smooth", [True, False])
def test_a_far_row_takes_no_other_s_sign_away(smooth):
    assert (empirical_bayes.normal([-5, 5, 5, 1e8], 1).posterior(smooth=smooth).false_sign_rate < 1e-3).all()


def test_a_new_row_that_is_unlike_the_others_is_believed():
    rows, errors = drawn("normal", effects.DEVELOPED["20% at 3"]), np.array([0.1, 1e-6, 1])
    posterior = empirical_bayes.normal(*rows.columns).posterior(x := np.array([10, 1.5, -1e7]), errors)
    np.testing.assert_allclose([(posterior.mean - x) / errors, posterior.std / errors], [[0] * 3, [1] * 3], atol=0.1)
    rates = empirical_bayes.poisson([0, 1, 1, 2, 0]).posterior([10**6], [10])
    np.testing.assert_allclose(np.ravel(rates.interval()), stats.gamma.interval(0.95, 10**6, scale=0.1), atol=1)


def test_an_interval_reaches_a_wall_that_many_true_values_lie_on():
    random = np.random.default_rng(0)
    truth = {"rate": (random.random(250) < 0.5) * random.gamma(3, 1, 250)}
    counts, domain = random.poisson(truth["rate"]), Box(lower=0, upper=100)

    def log_likelihood(value, count):
        return jax.scipy.special.xlogy(count, value["rate"]) - value["rate"]

    lower, upper = (
        empirical_bayes.fit(log_likelihood, 1.0 * counts, like={"rate": 0.0}, domain=domain).posterior().interval()
    )
    assert (lower["rate"][counts == 0] == 0).all() and np.mean(truth["rate"] <= upper["rate"]) > 0.93


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "law"),
    [("normal", "10% N(0, 9)"), ("normal", "N(0, 0.09)"), ("normal", "N(±2, 0.25)"), ("poisson", "20% at 3")],
)
def test_calibration(family, law):
    """To within three standard errors, of 2,000 rows in all and of those picked."""
    found = np.array([effects.judged(drawn(family, effects.DEVELOPED[law], seed=seed)) for seed in range(8)])
    mean, picked = effects.Verdict(*found.mean(axis=0)), effects.Verdict(*found.T).picked
    assert mean.coverage > 0.95 - 3 * np.sqrt(0.95 * 0.05 / 2000)
    assert picked @ effects.Verdict(*found.T).wrong_signs <= stats.binom.ppf(0.999, picked.sum(), 0.05)
