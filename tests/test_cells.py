"""Numbers, dates and totals as people write them read as the plain table does, or are refused by name."""

import numpy as np
import pandas as pd
import pytest

from shops import SIZE, TABLE, TEXT, column, said, with_cells

SIGNED = TABLE.assign(area=(TABLE.area - 100).round(1))
NUMBERS = {
    "$97.63": "${:.1f}".format,
    "-$1,200.50": lambda value: f"{'-' * (value < 0)}${abs(value):,.2f}",
    "48.8%": "{}%".format,
    "59 kg": "{} kg".format,
    "12m²": "{}m²".format,
    "5 km/h": "{}\xa0km/h".format,
    "20 °C": "{} °C".format,
    "800 sq ft": "{} sq ft".format,
    "CHF 889": "CHF {}".format,
    "−0.14": lambda value: str(value).replace("-", "−"),
    "zeros first": "{:030.2f}".format,
}


@pytest.mark.parametrize("form", NUMBERS)
@pytest.mark.parametrize("name", ["area", "rent"])
def test_a_whole_column_in_one_dress_is_numbers(form, name, load):
    table = SIGNED.assign(rent=TABLE.rent.round(1))
    assert load(table.assign(**{name: table[name].map(NUMBERS[form])})).fingerprint == load(table).fingerprint


def test_units_with_decimal_commas_gaps_and_plurals(load):
    plain = with_cells(area=np.nan)
    dressed = plain.assign(
        area=[f"{value} €".replace(".", ",").replace("nan €", "n/a") for value in plain.area],
        floors=[f"{count} floor{'s' * (count > 1)}" for count in plain.floors],
        rent=[f"{value:,} €".translate(str.maketrans(",.", ".,")) for value in plain.rent],
    )
    dataset = load(dressed.to_csv(index=False, sep=";"))
    assert dataset.fingerprint == load(plain).fingerprint and said(dataset, "'area' holds numbers in '€'")


@pytest.mark.parametrize(("usual", "other"), [("{} kg", "130 lb"), ("${}", "€12"), ("{}%", "0.5"), ("{}", "12 kg")])
def test_mixed_units_are_refused(usual, other, load):
    with pytest.raises(ValueError, match=r"Column 'area', row 5: .* mixes units"):
        load(with_cells(TABLE.assign(area=TABLE.area.map(usual.format)), area=other))


@pytest.mark.parametrize(
    "levels",
    [
        ["1st", "2nd", "3rd", "4th", "5th"],
        ["1A", "1B", "2A", "2B"],
        ["Room 1", "Room 2"],
        ["SKU 1", "SKU 2"],
        ["1 low", "2 high"],
        ["studio", "2 rooms", "3 rooms"],
        ["18-24", "25-34"],
        ["1.2.10", "1.3.11"],
        ["2011-12", "2012-13"],
        ["Jan", "Feb"],
    ],
    ids="|".join,
)
def test_names_that_hold_digits_stay_levels(levels, load):
    assert column(load(TABLE.assign(kind=np.resize(levels, SIZE))), "kind")["levels"] == sorted(levels)


WHOLE = pd.DataFrame({"a": np.arange(150) * 10 + 10, "rent": np.arange(150) % 29})  # the first 1.000 is in row 101


@pytest.mark.parametrize("sep", [";", "\t", ","])
@pytest.mark.parametrize(("mark", "decimal"), [(".", ","), (",", ".")])
def test_a_mark_that_may_be_for_thousands_needs_the_option_or_another_cell(sep, mark, decimal, load):
    table = WHOLE.assign(a=[f"{value:,}".replace(",", mark) for value in WHOLE.a])
    with pytest.raises(ValueError, match=rf"Column 'a', row 101: '1[{mark}]000'.*--decimal"):
        load(table.to_csv(index=False, sep=sep))
    assert load(table.to_csv(index=False, sep=sep), decimal=decimal).fingerprint == load(WHOLE).fingerprint
    settled = with_cells(table, row=149, rent=f"4{decimal}0")
    assert load(settled.to_csv(index=False, sep=sep)).fingerprint == load(WHOLE).fingerprint


def test_three_decimals_between_commas_are_decimals(load):
    table = WHOLE.assign(a=1 + WHOLE.a / 1000)
    assert 1 < column(load(table.to_csv(index=False, float_format="%.3f")), "a")["mean"] < 2.5


MOMENTS = pd.Series(pd.date_range("2023-11-05", periods=SIZE, freq="37h"))


def with_days(moments):
    return TABLE.assign(day=(moments - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1))


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m/%d/%y"),
        *("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%A, %d %B %Y", "%Y-%m", "%b %Y", "%m/%Y"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S UTC", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M +0100"),
    ],
)
def test_dates(form, load):
    written = MOMENTS.dt.strftime(form)
    exact = pd.to_datetime(written, format=form.replace("+0100", "%z"), utc=True).dt.tz_localize(None)
    assert load(TABLE.assign(day=written)).fingerprint == load(with_days(exact)).fingerprint


@pytest.mark.parametrize(("form", "order"), [("%d/%m/%Y", "dmy"), ("%m/%d/%Y", "mdy"), ("%y.%m.%d", "ymd")])
def test_an_order_that_no_cell_settles_needs_the_option(form, order, load):
    months = pd.Series(pd.date_range("2015-01-01", periods=SIZE, freq="MS"))
    with pytest.raises(ValueError, match=r"Column 'day', row 2: .*--date-order"):
        load(TABLE.assign(day=months.dt.strftime(form)))
    found = load(TABLE.assign(day=months.dt.strftime(form)), date_order=order)
    assert found.fingerprint == load(with_days(months)).fingerprint


@pytest.mark.parametrize("stray", ["01/31/2024", "30/02/2024", "soon"])
def test_a_date_in_another_order_or_none_is_refused(stray, load):
    with pytest.raises(ValueError, match=f"Column 'day', row 5: '{stray}' is not a date"):
        load(with_cells(TABLE.assign(day=MOMENTS.dt.strftime("%d/%m/%Y")), day=stray))


@pytest.mark.parametrize(
    ("name", "code", "written"),
    [
        ("area", "-200", "-200.0"),
        ("area", "-200", "−200"),
        ("area", "tbd", " tbd"),
        ("rent", "-200", "-200"),
        ("town", "unknown", "unknown"),
        ("day", "9999-12-31", "9999-12-31 23:59:59"),
        ("day", "9999-12-31", "31/12/9999"),
    ],
)
def test_a_code_for_a_missing_value(name, code, written, load):
    table = TABLE.assign(day=MOMENTS.astype(str))
    coded = load(with_cells(table, **{name: written}), missing=[code])
    assert coded.fingerprint == load(with_cells(table, **{name: ""})).fingerprint


RENT, AREA = TABLE.rent.sum(), TABLE.area.sum()
FEET = {
    "a name, among numbers": f"Total,,,,{RENT:.0f}",
    "a name and another figure": ",,Total,,45027",
    "no name": f",,,,{RENT:.2f}",
    "any name, and no gap": f"{AREA:.1f},{TABLE.floors.mean():.1f},Alle,alle,{RENT:.2f}",
    "a sum, then a mean": f",,Sum,,{RENT:.2f}\n,,Average,,{RENT / SIZE:.2f}",
    "a mean, then a sum": f",,Mean:,,{RENT / SIZE:.2f}\n\n,,,,{RENT:.2f}",
}


@pytest.mark.parametrize("name", FEET)
def test_totals_are_left_out(name, load):
    dataset = load(TEXT + FEET[name] + "\n")
    assert dataset.fingerprint == load(TEXT).fingerprint and said(dataset, "Left out totals of other rows, in row 62")


def test_subtotals_and_a_total_on_top_are_left_out(load):
    parts = [pd.DataFrame({"town": ["All"], "rent": [RENT]})]
    for town, rows in TABLE.groupby("town"):
        parts += [rows, pd.DataFrame({"town": [f"{town} Total"], "rent": [rows.rent.sum()]})]
    assert (
        load(pd.concat(parts)[TABLE.columns]).fingerprint == load(TABLE.sort_values("town", kind="stable")).fingerprint
    )


@pytest.mark.parametrize(
    "table",
    [
        with_cells(row=SIZE - 1, town="Total"),
        with_cells(TABLE.assign(kind=np.resize(["poor", "good", "average"], SIZE)), row=SIZE - 1, area=np.nan),
        TABLE.assign(rent=2.0 ** np.arange(SIZE)),
        with_cells(row=SIZE - 1, area=np.nan, town=np.nan),
    ],
    ids=["a firm called Total", "a level called average", "doubling", "gaps"],
)
def test_an_ordinary_last_row_is_kept(table, load):
    dataset = load(table)
    assert len(dataset.train.y) + len(dataset.test.y) == SIZE
