"""An encoding is saved and shared, so it holds nothing that only a few rows have. Nothing here is fitted."""

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import OneHotEncoder

from pdajax._tabular.encoding import encode
from shops import SIZE, TABLE, TEXT, column, said, with_cells

ANN = "Ann Roe 555-0101"


@pytest.fixture
def trained(load):
    """Rows that stay in training when only their inputs change."""
    return load(TEXT).split.train


def with_note(rows, cells, usual=""):
    table = TABLE.assign(note=usual).astype(object)
    table.loc[rows[: len(cells)], "note"] = cells
    return table


def in_order(dataset):
    return np.concatenate([dataset.train.x, dataset.test.x])[np.argsort(np.concatenate(dataset.split[:2]))]


@pytest.mark.parametrize("least", [None, 1, 4, 9])
def test_levels_are_pooled_as_scikit_learn_pools_them(least, trained, load):
    table = with_note(trained, [*"aaaaabbbbcc", ANN], "none")[["note", "rent"]]
    dataset = load(table, **{"min_frequency": least} if least else {})
    theirs = OneHotEncoder(min_frequency=least or 5, handle_unknown="infrequent_if_exist", sparse_output=False)
    theirs.fit(table[["note"]].iloc[dataset.split.train])
    new = pd.DataFrame({"note": [*table.note, "unseen"]})
    np.testing.assert_array_equal(encode(dataset.columns, new) > 0, theirs.transform(new))
    assert (ANN in str(dataset.columns)) == (least == 1) != said(dataset, "'note': pooled")


def test_levels_beyond_the_commonest_hundred_are_pooled_too(load):
    dataset = load(pd.DataFrame({"a": [f"c{i % 102}" for i in range(2040)], "rent": range(2040)}))
    assert len(column(dataset, "a")["levels"]) == 100 and (np.count_nonzero(dataset.train.x, axis=1) == 1).all()


def test_a_lone_cell_in_an_empty_column_leaves_only_its_mark(trained, load):
    dataset = load(with_note(trained, [ANN]))
    assert column(dataset, "note") == {"name": "note", "levels": [None], "infrequent": True}
    assert np.flatnonzero(in_order(dataset)[:, -1]).tolist() == [trained[0]]


@pytest.mark.parametrize("seed", range(4))
def test_the_copies_of_a_record_count_once(seed, load):
    table = with_note([3], [ANN], "none")
    dataset = load(pd.concat([table] * 8).assign(id=range(8 * SIZE)), seed=seed)
    assert column(dataset, "note")["levels"] == ["none"]


@pytest.mark.parametrize("others", [{}, {"floors": np.arange(480) // 12 % 2}], ids=["alone", "beside a count"])
def test_rows_that_are_equal_by_chance_all_count(others, load):
    """A price list, in which each article has one price."""
    articles = np.arange(480) % 12
    dataset = load(pd.DataFrame({"article": [f"a{i}" for i in articles], **others, "rent": articles + 0.5}))
    assert column(dataset, "article")["levels"] == sorted({f"a{i}" for i in articles[dataset.split.train]})


def test_a_few_different_rows_all_count(load):
    dataset = load(pd.DataFrame({"year": [2019, 2020, 2021] * 20, "rent": [1.5, 7.5, 2.5] * 20}))
    assert dataset.train.x.std() == pytest.approx(2)


@pytest.mark.parametrize(
    ("one", "other", "usual"),
    [
        ([52300], [52377], ""),
        ([52300, 52310], [52377, 52301], ""),
        ([52300], [52377], 0),
        ([52300, 7, 8, 9], [52377, 6, 5, 4], 100),
        (["1984-03-17"], ["1985-05-30"], ""),
        (["1984-03-17"], ["1984-03-19"], "2024-01-01"),
        ([1.6e308], [1.7e308], -1.5e308),
    ],
    ids=["one", "two", "one among zeros", "four among equals", "a date", "a date among equals", "huge"],
)
def test_a_scale_does_not_tell_the_few_numbers_that_differ(one, other, usual, trained, load):
    """Other numbers of the same size leave the very same record."""
    first, second = (load(with_note(trained, cells, usual)) for cells in (one, other))
    assert first.columns == second.columns
    differs = (in_order(first)[:, 8:] != in_order(first)[trained[-1], 8:]).any(axis=1)
    assert set(np.flatnonzero(differs)) == set(trained[: len(one)])
    if usual != "":  # the power of 2 is within a factor of 2, and each of five columns has 2/√5 of the row's length
        assert 1 <= np.sqrt(np.mean(first.train.x[:, 8] ** 2)) / (2 / 5**0.5) < 2


def test_five_numbers_get_their_mean_and_deviation(trained, load):
    found = column(load(with_note(trained, [1, 2, 3, 4, 5], 0)), "note")
    values = np.r_[1:6, np.zeros(len(trained) - 5)]
    assert (found["mean"], found["std"]) == pytest.approx((values.mean(), values.std()))


def test_one_rows_words_are_no_unit(trained, load):
    dataset = load(with_note(trained, ["12 Elm Street"]))
    assert dataset.columns == load(TEXT).columns and said(dataset, "Left out column 'note': fewer than 5 rows")


@pytest.mark.parametrize(("target", "label"), [("kind", ANN), ("floors", "5550101")])
@pytest.mark.parametrize("times", [1, 3])
def test_a_class_of_one_row_is_skipped(target, label, times, load):
    table = with_cells(**{target: label})
    dataset = load(pd.concat([table, *[table[3:4]] * (times - 1)]), target=target)
    without = load(TABLE.drop(index=3), target=target)
    assert dataset.classes == without.classes and dataset.fingerprint == without.fingerprint
    assert said(dataset, f"Skipped {times} row(s) whose {target!r} no other row has, the first being row 5")


def test_a_class_of_two_rows_stays_and_one_class_is_too_few(load):
    assert load(TABLE.assign(rent=["no"] * 58 + ["yes"] * 2)).classes == ["no", "yes"]
    with pytest.raises(ValueError, match=r"row 61, fewer than two classes.*min_frequency = 1"):
        load(table := TABLE.assign(rent=["no"] * 59 + ["yes"]))
    assert load(table, min_frequency=1).classes == ["no", "yes"]
