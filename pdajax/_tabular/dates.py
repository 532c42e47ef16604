"""Dates as people write them, in days since 1970. pandas parses them; here it is told which formats it may try."""

import re

import numpy as np
import pandas as pd

ORDERS = "dmy", "mdy", "ymd"  # of the day, the month and the year
DAY, EPOCH = np.timedelta64(1, "D"), np.datetime64("1970-01-01")

YEAR_FIRST = r"\d{4}[-/]\d\d?[-/]\d"
DATE_AND_TIME = r"^(?:[A-Za-z]+,\s+)?(?P<date>\w[-/.,\w ]{4,20}?)(?:[T,\s]+(?P<time>\d\d?:\d\d.{0,30}))?$"
# Each says what every part is. The parts are separated by spaces, whatever stood between them.
PLAIN_FORMATS = (
    *("%Y %m %d", "%Y %m", "%m %Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y", "%b %Y", "%B %Y"),
)
ORDERED_FORMATS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
# A version such as 1.2.10 is no date, so a short year needs slashes or two digits in each part.
NEEDS_ORDER = r"\d\d?[-/. ]+\d\d?[-/. ]+\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"


def _moments(written: pd.Series, *formats: str) -> np.ndarray:
    """By the first format that fits each cell, in UTC and whole microseconds."""
    moments = np.full(len(written), np.datetime64("NaT", "us"))
    for form in formats:
        if (unread := np.isnat(moments) & written.notna().to_numpy()).any():
            moments[unread] = pd.to_datetime(written[unread], format=form, errors="coerce", utc=True).dt.tz_localize(
                None
            )
    return moments


def _times_of_day(written: pd.Series) -> np.ndarray:
    codes, distinct = pd.factorize(written.fillna("00:00"))
    return (_moments(f"{EPOCH} " + pd.Series(distinct, dtype=object), "ISO8601", "mixed") - EPOCH)[codes]


def _written_moments(written: pd.Series, order: str | None) -> np.ndarray:
    moments = _moments(written.where(written.str.match(YEAR_FIRST)), "ISO8601")
    parts = written[unread := np.isnat(moments)].str.extract(DATE_AND_TIME).astype(object)
    codes, dates = pd.factorize(parts["date"].fillna(""))
    dates = pd.Series(dates, dtype=object)
    spaced, needs_order = dates.str.replace(r"[-/., ]+", " ", regex=True), dates.str.fullmatch(NEEDS_ORDER)
    plain = _moments(spaced, *PLAIN_FORMATS)
    midnights = np.where(needs_order, _moments(spaced, *ORDERED_FORMATS.get(order or "", ())), plain)
    moments[unread] = midnights[codes] + _times_of_day(parts["time"])
    return moments


def days(cells: pd.Series, order: str | None = None) -> np.ndarray:
    """Dates as days since 1970, durations in days, and NaN for a cell that is neither, or that needs an `order`."""
    if cells.dtype.kind == "m":
        return cells.to_numpy() / DAY
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.start_time
    if cells.dtype.kind == "M":
        return (pd.to_datetime(cells, utc=True).dt.tz_localize(None).to_numpy() - EPOCH) / DAY
    codes, distinct = pd.factorize(cells.astype(str).fillna(""))
    return ((_written_moments(pd.Series(distinct, dtype=object).str.strip(), order) - EPOCH) / DAY)[codes]


def in_any_order(cells: pd.Series) -> np.ndarray:
    """Which cells are dates, if their order is granted."""
    return np.any([~np.isnan(days(cells, order)) for order in ORDERS], axis=0)


def patterns(cells: pd.Series) -> list[str]:
    """The patterns, such as `d/m/y`, that read the most of the cells that need an order. Two may read them alike."""
    if cells.dtype.kind != "O":
        return []
    written = pd.Series(cells.dropna().astype(str).unique(), dtype=object).str.strip()
    written = written.str.extract(f"^({NEEDS_ORDER})", expand=False).dropna().drop_duplicates()
    if written.empty:
        return []
    readings = {order: days(written, order) for order in ORDERS}
    most = max(np.isfinite(values).sum() for values in readings.values())
    best = {values.tobytes(): order for order, values in readings.items() if np.isfinite(values).sum() == most}
    return [re.findall(r"\D", written.iloc[0])[0].join(order) for order in best.values()]


def order_of(pattern: str | None) -> str | None:
    return pattern and pattern[::2]
