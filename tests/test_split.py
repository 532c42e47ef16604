"""Nothing about the test rows reaches training."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import train_test_split

import pdajax
from pdajax._tabular import search
from pdajax._tabular.encoding import Targets
from pdajax._tabular.model import Model
from shops import SIZE, TABLE, column


def as_set(rows):
    return {(*x, y) for x, y in zip(*rows, strict=True)}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("target", ["rent", "kind"])
def test_copies_fall_on_one_side(seed, target, load):
    """They differ in an id, which is left out, and in how a town is spelt."""
    table = TABLE.sample(3 * SIZE, replace=True, random_state=seed).assign(id=range(3 * SIZE))
    table["town"] = np.where(table.id % 3, table.town, table.town.str.upper())
    dataset = load(table, seed=seed, target=target)
    assert not as_set(dataset.train) & as_set(dataset.test)
    assert abs(len(dataset.test.y) - len(table) / 4) <= table.value_counts(["area", "rent"]).max() / 2
    assert sorted([*dataset.split.train, *dataset.split.test]) == list(range(len(table)))
    fit, held = ([array[rows] for array in dataset.train] for rows in dataset.validation_split(0.25, seed))
    assert not as_set(fit) & as_set(held)


def test_with_no_copies_it_is_scikit_learns_split(load):
    expected = train_test_split(np.arange(SIZE), test_size=0.25, random_state=0, stratify=TABLE.kind)
    np.testing.assert_equal(list(load(TABLE, target="kind").split[:2]), expected)


def test_a_few_distinct_rows_are_split_one_by_one(load):
    dataset = load(pd.DataFrame({"a": [0, 0, 1, 1] * 25, "b": [0, 1] * 50, "rent": [0, 1, 1, 0] * 25}))
    assert len(dataset.test.y) == 25 and len(as_set(dataset.train)) == len(as_set(dataset.test)) == 4


def test_the_test_rows_inputs_change_nothing_that_is_learnt(load):
    before = load(TABLE)
    changed = TABLE.copy()
    changed.loc[before.split.test, ["town", "kind", "floors"]] = ["Ulm", None, np.nan]
    after = load(changed)
    assert after.columns == before.columns and column(after, "town")["levels"] == ["Bern", "Graz", "Köln"]
    np.testing.assert_array_equal(after.train.x, before.train.x)


@pytest.mark.parametrize("seed", range(8))
def test_every_class_has_a_training_row(seed, load):
    dataset = load(TABLE.assign(rent=[*"abcd", *["e", "f"] * (SIZE // 2 - 2)]), seed=seed, min_frequency=1)
    assert len(np.unique(dataset.train.y)) == len(dataset.classes) == 6 and len(dataset.test.y) == SIZE / 4


def test_the_search_for_lambda1_judges_on_rows_that_it_has_not_fitted(monkeypatch):
    class Fit:
        status, particles = pdajax.Status.OK, None

        def __init__(self, problem, *_, **__):
            self.fitted = {*map(tuple, problem.data[0])}

        def predict(self, x):
            shared.append(self.fitted & {*map(tuple, x)})
            return np.zeros(len(x))

    shared, x = [], np.random.default_rng(0).normal(size=(40, 2)).repeat(3, axis=0)
    monkeypatch.setattr(search, "solve_briefly", Fit)
    search.search_lambdas(Model(), x, x[:, 0], Targets(), None, 1, jax.random.key(0))
    assert shared and not any(shared)
