"""A table as people save it gives the same rows, or a message that names the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pdajax._cli.config import Config, Data
from pdajax._cli.dataset import load_dataset
from pdajax._cli.table import MOST_BYTES

SHOPS = Path(__file__).parent / "data" / "shops.csv"
TEXT, TABLE = SHOPS.read_text(encoding="utf-8"), pd.read_csv(SHOPS, dtype={"kind": str})


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(Config(data=Data(file=str(tmp_path / "t.csv"), **{"target": "rent"} | options)))

    return load


def with_cell(column, value):
    table = TABLE.astype(object)
    table.loc[3, column] = value
    return table.to_csv(index=False)


@pytest.mark.parametrize(
    "content",
    ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("\n", ",\n"), TEXT.replace(",", " , "), TABLE.to_csv()],
    ids=["byte-order mark", "CRLF", "trailing commas", "spaces", "index column"],
)
def test_the_same_rows(content, load):
    assert load(content).fingerprint == load(TEXT).fingerprint


def test_an_accent_saved_two_ways_is_one_level(load):
    dataset = load(TEXT.replace("ö", "o\u0308", 1))
    assert dataset.fingerprint == load(TEXT).fingerprint and "['Bern', 'Graz', 'Köln']" in dataset.notes[0]


def test_empty_rows_are_reported(load):
    dataset = load(TEXT.replace("\n", "\n\n,,,,\n", 1))
    assert dataset.fingerprint == load(TEXT).fingerprint and "Skipped 2 empty row(s)" in dataset.notes[0]


@pytest.mark.parametrize(
    ("content", "flag", "options"),
    [
        (TEXT.replace(",", ";"), "--sep", {"sep": ";"}),
        (TEXT.replace(",", "\t"), "--sep", {"sep": "tab"}),
        (TABLE.to_csv(index=False, sep=";", decimal=","), "--sep", {"sep": ";", "decimal": ","}),
        (TABLE.to_csv(index=False, decimal=","), "--decimal", {"decimal": ","}),
        (TEXT.encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (TEXT.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        ("Shops\n\n" + TEXT, "--skip-rows", {"skip_rows": 2}),
        ("Shops,,,,\n" + TEXT, "--skip-rows", {"skip_rows": 1}),
        ("\n" + TEXT, "--skip-rows", {"skip_rows": 1}),
    ],
    ids=range(9),
)
def test_the_message_names_the_option_that_fixes_it(content, flag, options, load):
    with pytest.raises(ValueError, match=flag):
        load(content)
    assert load(content, **options).fingerprint == load(TEXT).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_cell("area", ""), "Column 'area', row 5: the value is missing"),
        (with_cell("town", ""), "Column 'town', row 5: the value is missing"),
        (with_cell("area", "tbd"), "Column 'area', row 5: 'tbd'"),
        (with_cell("rent", "n/a"), "Column 'rent', row 5: 'n/a'"),
        (with_cell("area", "inf"), "Column 'area', row 5: 'inf'"),
        (TEXT.replace("floors", "area"), "two columns named 'area'"),
        (
            pd.concat([TABLE] * 2).assign(id=[f"id{i}" for i in range(120)]).to_csv(index=False),
            "'id' is text with 120 levels",
        ),
        (TEXT.splitlines()[0], "no rows"),
    ],
    ids=range(8),
)
def test_a_fault_is_named(content, message, load):
    with pytest.raises(ValueError, match=message):
        load(content)


def test_the_task_is_judged_from_the_target_or_overridden(load):
    assert load(TEXT).task == "regression"
    assert load(TEXT, target="kind").classes == ["007", "=big", "small"]
    assert load(TEXT, target="floors").classes == ["1", "2", "3"]
    assert load(TEXT, target="floors", task="regression").task == "regression"


def test_a_constant_column_is_zeros(load):
    x = load(TABLE.assign(rate=0.1).to_csv(index=False)).train.x
    np.testing.assert_array_equal(x, np.pad(load(TEXT).train.x, ((0, 0), (0, 1))))


def test_npz(tmp_path, load):
    path = tmp_path / "t.npz"
    np.savez(
        path,
        x=TABLE[["area", "floors"]],
        town=np.array(TABLE.town, str),
        kind=np.array(TABLE.kind, str),
        rent=TABLE.rent,
    )
    assert load_dataset(Config(data=Data(file=str(path), target="rent"))).fingerprint == load(TEXT).fingerprint
    np.savez(path, rent=np.array([{}]))
    with pytest.raises(ValueError, match="numbers and strings"):
        load_dataset(Config(data=Data(file=str(path), target="rent")))


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(ValueError, match="limit is 200 MB"):
        load_dataset(Config(data=Data(file=file.name, target="y")))
