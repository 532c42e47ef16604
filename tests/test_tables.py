"""A table as people save it gives the same rows, or a message that names the cause. Nothing here is fitted."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from pdajax._cli.config import Config, Data, to_toml
from pdajax._cli.dataset import load_dataset
from shops import BODY, HEADER, SIZE, TABLE, TEXT, column, said, with_cells

IN_THOUSANDS = TABLE.assign(rent=TABLE.rent.map("{:,}".format)).to_csv(index=False, sep=";")
SAME = {
    "byte-order mark": "\ufeff" + TEXT,
    "CRLF": TEXT.replace("\n", "\r\n"),
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "semicolons, and a comma in a name": TEXT.replace(",", ";").replace("area", "area, m2"),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "thousands commas": IN_THOUSANDS,
    "thousands points": IN_THOUSANDS.translate(str.maketrans(",.", ".,")),
    "thousands spaces": IN_THOUSANDS.replace(",", "\xa0"),
    "all quoted": TABLE.to_csv(index=False, quoting=1),
    "trailing commas": TEXT.replace("\n", ",\n"),
    "trailing commas but for the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "spaces": TEXT.replace(",", " , "),
    "an empty line first": "\n" + TEXT,
    "index column": TABLE.to_csv(),
    "row names with no header cell": TABLE.rename(index="shop {}".format).to_csv(index_label=False),
    "the target in capitals": TEXT.replace("rent", "RENT"),
    "a name on two lines": TEXT.replace("area", '"area\n(m2)"'),
    "commas, and a semicolon in a name": TEXT.replace("area", "size (m;cm)"),
    "Excel's line for the separator": "sep=~\r\n" + TEXT.replace(",", "~"),
    "R's row names": TABLE.rename(index=lambda i: str(97 - i)).to_csv(index_label=False, quoting=2),
    "an accent saved two ways": TEXT.replace("ö", "o\u0308", 1),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_rows(name, load):
    assert load(SAME[name]).fingerprint == load(TEXT).fingerprint


TITLES = {
    "a title": "Shops\n\n",
    "padded by a spreadsheet": "Shops,,,,\n,,,,\n",
    "the target's name": "Rent\n",
    "the target's name, padded": "rent,,,,\n",
    "keys and values": "Target,rent\nExported,2024-01-31\n",
    "groups of columns": "Size,,Place,,Money\n",
    "other separators": "Shops; all|any\tsize, a, b, c, d, e, f\n",
    "on two lines": '"Shops\nof 2024"\n',
    "comments": "# Shops\n# by rent\n",
}


@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize("name", TITLES)
def test_the_header_is_the_first_line_with_the_wanted_names(name, sep, load):
    dataset, lines = load((TITLES[name] + TEXT).replace(",", sep)), TITLES[name].count("\n")
    assert dataset.fingerprint == load(TEXT).fingerprint and said(dataset, f"Skipped {lines} line(s) above the header")


def test_rows_under_a_title_keep_their_numbers_and_their_decimal_mark(load):
    assert load("Shops, 2024\n" + SAME["decimal commas"]).fingerprint == load(TEXT).fingerprint
    assert load("a\nb\n" + TEXT, skip_rows=1).fingerprint == load(TEXT).fingerprint
    with pytest.raises(ValueError, match="Column 'area', row 7: 'tbd'"):
        load("Shops\n\n" + with_cells(area="tbd").to_csv(index=False))


@pytest.mark.parametrize("content", [TEXT, BODY, "Shops\n" + TEXT, SAME["index column"]], ids=range(4))
@pytest.mark.parametrize("cell", ["small", "3"])
def test_a_row_that_holds_the_targets_name_is_no_header(content, cell, load):
    with pytest.raises(ValueError, match=f"no column '{cell}'"):
        load(content, target=cell)


def test_empty_rows_are_reported(load):
    dataset = load(TEXT.replace("\n", "\n\n,,,,\n", 1))
    assert dataset.fingerprint == load(TEXT).fingerprint and said(dataset, "Skipped 2 empty row(s)")


@pytest.mark.parametrize(
    ("content", "flag", "options"),
    [
        (TEXT.replace(",", "~"), "--sep", {"sep": "~"}),
        (TEXT.encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        (TEXT.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        ("Shops,of,the,year,2024\n" + TEXT, "--skip-rows", {"skip_rows": 1}),
        (BODY, "--no-header", {"header": False, "target": "5"}),
    ],
    ids=range(5),
)
def test_the_message_names_the_option_that_fixes_it(content, flag, options, load):
    with pytest.raises(ValueError, match=flag):
        load(content)
    assert load(content, **options).fingerprint == load(TEXT).fingerprint


def test_a_mark_that_might_be_either_is_not_guessed(load):
    table = pd.DataFrame({"floors": TABLE.floors, "rent": [f"1,{i:03}" for i in range(SIZE)]})
    with pytest.raises(ValueError, match=r"'1,000'.*--decimal"):
        load(table)
    assert load(table, decimal=".").targets.mean == pytest.approx(1000 * load(table, decimal=",").targets.mean)


@pytest.mark.parametrize("gap", ["", "NA", "?", "n/a", " NaN "])
def test_a_missing_number_is_filled_from_the_training_rows_and_marked(gap, load):
    dataset = load(TABLE.assign(area=TABLE.area.astype(object).mask(TABLE.index % 6 == 0, gap)))
    value, is_missing = np.concatenate([dataset.train.x, dataset.test.x]).T[:2]
    assert np.count_nonzero(is_missing) == SIZE // 6 and not value[is_missing > 0].any()
    assert abs(dataset.train.x[:, 0].mean()) < 1e-6 < abs(value.mean())
    assert said(dataset, f"{SIZE // 6} in 'area'")


def test_missing_text_is_a_level(load):
    dataset = load(with_cells(with_cells(town=""), row=4, town="NA"))
    assert column(dataset, "town")["levels"] == ["Bern", "Graz", "Köln", None] and said(dataset, "missing in 2 row(s)")


@pytest.mark.parametrize("target", ["rent", "kind", "floors"])
@pytest.mark.parametrize("gap", ["", "NA"])
def test_a_row_with_no_target_is_skipped(target, gap, load):
    dataset = load(with_cells(**{target: gap}), target=target)
    assert dataset.fingerprint == load(TABLE.drop(index=3), target=target).fingerprint
    assert said(dataset, f"Skipped 1 row(s) whose {target!r} is missing, the first being row 5")


def test_ids_and_free_text_are_left_out(load):
    dataset = load(TABLE.assign(name=[f"shop {i % 50}" for i in range(SIZE)], shop_id=range(SIZE), empty=""))
    assert dataset.fingerprint == load(TEXT).fingerprint
    assert all(said(dataset, f"Left out column {name!r}") for name in ("name", "shop_id", "empty"))
    assert column(load(TABLE.assign(paid=range(SIZE))), "paid")["std"] > 0


def test_letter_case_is_ignored_where_only_one_thing_can_be_meant(load):
    dataset = load(TEXT.replace("Bern", "bern", 1))
    assert dataset.fingerprint == load(TEXT).fingerprint and said(dataset, "'bern' as 'Bern' in 1 row(s)")
    apart = load(TEXT.replace("Bern", "bern", 1), text=["town"])
    towns = np.concatenate([apart.train.x, apart.test.x])[:, 2:6]
    assert np.count_nonzero(towns, axis=0).tolist() == [*(TABLE.town.value_counts().sort_index() - [1, 0, 0]), 1]
    both = TABLE.rename(columns={"rent": "RENT", "area": "Rent"})
    assert load(both, target="Rent").targets.mean < TABLE.area.max()
    with pytest.raises(ValueError, match="no column 'rent'"):
        load(both)


@pytest.mark.parametrize("labels", [["1.1", "1.10"], [str(2**53), str(2**53 + 1)], ["1.1", "1.10", "1.2"]])
def test_labels_that_are_one_float_are_kept_apart(labels, load):
    table = TABLE.assign(rent=np.resize(labels, SIZE))
    dataset = load(table, task="classification" if len(labels) > 2 else None)
    assert dataset.classes == labels and len(np.unique(dataset.train.y)) == len(labels)


@pytest.mark.parametrize("rate", [0.1, [0.3, 0.1 + 0.2] * (SIZE // 2)], ids=["exactly", "but for rounding"])
def test_a_constant_column_is_zeros(rate, load):
    np.testing.assert_array_equal(load(TABLE.assign(rate=rate)).train.x, np.pad(load(TEXT).train.x, ((0, 0), (0, 1))))


def with_notes(place):
    """Two cells that are a lone quote, as a ditto mark is typed."""
    notes = ["note", *('"' if i in (10, 30) else "fine" for i in range(SIZE))]
    rows = [line.split(",") for line in TEXT.splitlines()]
    return "\n".join(",".join([*row[:place], note, *row[place:]]) for row, note in zip(rows, notes, strict=True))


FAULTS = {
    "Column 'area', row 5: 'tbd'.*Column 'floors', row 5: 'two'": with_cells(area="tbd", floors="two"),
    "Column 'rent', row 5: 'ask'": with_cells(rent="ask"),
    "Column 'area', row 5: 'inf'": with_cells(area="inf"),
    "Column 'area', row 5: '1,2'": with_cells(area="1,2"),
    "two columns named 'area'": TEXT.replace("floors", "area"),
    "no rows": HEADER,
    "is empty": "\n",
    r"row 12: a stray quote \(": with_notes(5),
    "row 12: a stray quote": with_notes(2),
    "row 3: it has 4 cell": TEXT.replace("68.6,", "", 1),
    "row 2: it has 4 cell.*not 3": "a,b,rent\n" + "".join(f"{20 + 3 * i},{i % 2},{26 + i},89\n" for i in range(20)),
    "row 2: it has 3 cell.*not 2": "name,rent\n" + "".join(f"shop{i},{26 + i},5\n" for i in range(20)),
    "row 4: it has 6 cell": "sep=,\n" + TEXT.replace("area", '"a\nb"').replace("27.4", "27,4"),
    "'rent' is constant": TABLE.assign(rent="same"),
    "too seldom to be classes": TABLE.assign(rent=[f"shop {i}" for i in range(SIZE)]),
    "No column is left": pd.DataFrame({"id": range(SIZE), "rent": TABLE.rent}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message, load):
    with pytest.raises(ValueError, match=message):
        load(FAULTS[message])


def test_a_cell_may_hold_several_lines(load):
    dataset = load(with_cells(TABLE.assign(note="fine"), note='one, "two"\nthree'), drop=["note"])
    assert dataset.fingerprint == load(TEXT).fingerprint


def test_a_row_where_pandas_begins_a_chunk_is_checked_too(load):
    rows = [",".join([str(i % 20)] * 100) for i in range(8200)]
    lines = [",".join(["rent", *map("x{}".format, range(99))]), *rows]
    with pytest.raises(ValueError, match="row 8193: it has 101 cell"):
        load("\n".join([*lines[:8192], "1," + rows[0], *lines[8192:]]))
    assert load("\n".join([*lines[:8192], "", *lines[8192:]])).fingerprint == load("\n".join(lines)).fingerprint


def test_the_task_is_judged_from_the_target_or_overridden(load):
    assert load(TEXT).task == "regression"
    assert load(TEXT, target="kind").classes == ["007", "=big", "small"]
    assert load(TEXT, target="floors").classes == ["1", "2", "3"]
    assert load(TEXT, target="floors", task="regression").task == "regression"
    with pytest.raises(ValueError, match="'rent' is constant, 5,"):
        load(TABLE.assign(rent=5), task="regression")


def test_npz(tmp_path, load):
    path = tmp_path / "t.npz"
    config = Config(data=Data(file=str(path), target="rent"))
    text = {name: np.array(TABLE[name], str) for name in ("town", "kind")}
    np.savez_compressed(path, x=TABLE[["area", "floors"]], **text, rent=TABLE.rent)
    assert load_dataset(config).fingerprint == load(TEXT).fingerprint
    whole = path.read_bytes()
    for place in range(60, 400, 20):  # in the first array's compressed bytes
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"can't be read as an \.npz"):
            load_dataset(config)
    np.savez(path, rent=np.array([{}]))
    with pytest.raises(ValueError, match="numbers and strings"):
        load_dataset(config)


def test_any_name_can_be_saved_in_a_config():
    name = "".join(map(chr, range(256))) + "😀"
    assert tomllib.loads(to_toml(Config(data=Data(target=name))))["data"]["target"] == name
