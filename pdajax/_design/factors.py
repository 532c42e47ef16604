"""A region in the user's words: ranges, levels by name, and candidates. The solver sees domains, and numbers alone."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from pdajax._base.checks import as_arrays, check_count, check_finite, check_rows
from pdajax._base.limits import SAMPLES
from pdajax._base.tables import columns_of
from pdajax._base.trees import PyTree, take, unflatten
from pdajax._geometry.box import Box
from pdajax._geometry.domain import Domain
from pdajax._geometry.finite import Finite
from pdajax._geometry.space import KINDS, Space, is_domain
from pdajax._objectives.forms import explained

FORMS = f"a range such as (0, 9), a list of levels, a data frame of candidates, or one of {KINDS}"


class Level:
    """A factor's level at one point, as a user's function sees it. It can only be compared by name."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, factor: str, names: tuple[Any, ...], code: Any) -> None:
        self.factor, self.names, self.code = factor, names, code

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Level):
            shared = [(self == name) & (other == name) for name in self.names if name in other.names]
            return jnp.any(jnp.array([False, *shared]))
        return self.code == _code(self.factor, self.names, other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self.factor!r} has levels, and is no number: compare it by name, as in == {self.names[0]!r}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __array__ = __bool__ = _refuse


def _code(factor: str, names: tuple[Any, ...], level: Any) -> int:
    if np.ndim(level) or level not in names:
        raise ValueError(f"{factor!r} has no level {level!r}: its levels are {', '.join(map(repr, names))}")
    return names.index(level)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | jax.Array) and not isinstance(value, bool) and not getattr(value, "ndim", 0)


def _is_range(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(map(_is_number, value))


def in_float64(name: str, tree: PyTree) -> PyTree:
    tree = jax.tree.map(lambda leaf: np.asarray(leaf, float), as_arrays(name, tree))
    check_finite(**{name: jax.tree.map(np.atleast_1d, tree)})
    return tree


def named_columns(points: PyTree) -> dict[Any, np.ndarray]:
    """Of points as the user sees them, in the order that the factors were given."""
    if not isinstance(points, dict):
        return columns_of(points, "x")
    return {name: column for key in points for name, column in columns_of({key: points[key]}, "x").items()}


class Coordinate(NamedTuple):
    """One of a point's numbers. It is the place of a level in `levels`, if there are any."""

    name: str
    levels: tuple[Any, ...] = ()

    def read(self, number: Any) -> Any:
        return Level(self.name, self.levels, number) if self.levels else number

    def shown(self, numbers: np.ndarray) -> np.ndarray:
        return np.array(self.levels, object)[numbers.astype(int)] if self.levels else numbers

    def described(self, number: float) -> str:
        return f"{self.name} = {self.levels[int(number)]!r}" if self.levels else f"{self.name} = {number:.6g}"

    def coded(self, cells: Any) -> Any:
        if not self.levels:
            return cells
        cells = np.asarray(cells, object)
        return np.reshape([_code(self.name, self.levels, cell) for cell in cells.ravel()], cells.shape)


def _column(name: str, cells: Any) -> Coordinate:
    """Text, truth values and pandas' categories are levels. Categories keep their order, as a factor's do in R."""
    values = np.asarray(cells, object).tolist()
    for row, value in enumerate(values):
        if value is None or (value == value) is not True:  # NaN, and pandas' NA
            raise ValueError(f"The region's {name!r} is missing in row {row}.")
    levels = dict.fromkeys(values)
    if str(getattr(cells, "dtype", "")) == "category":
        return Coordinate(name, tuple(one for one in cells.dtype.categories.tolist() if one in levels))
    return Coordinate(name, () if all(map(_is_number, values)) else tuple(levels))


@dataclass(frozen=True)
class RegionEntry:
    """An entry of the region.

    Attributes:
        columns: A factor of named levels has one, and a table of candidates one for each of its own. Others have none.
        is_schedule: Whether the domain is a tuple of one for each sample, whose times the user sees as a vector.
    """

    domain: PyTree
    columns: tuple[Coordinate, ...] = ()
    is_table: bool = False
    is_schedule: bool = False


def _range(name: str, ends: Any) -> Box:
    if not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(f"The range of {name!r} must be finite, with its lower end first; got {ends}.")
    return Box(lower=float(ends[0]), upper=float(ends[1]))


def _table(frame: Any) -> RegionEntry:
    columns = tuple(_column(name, frame[name]) for name in frame.columns)
    if not (len(frame) and columns) or len(set(frame.columns)) < len(columns):
        raise ValueError("The frame of candidates must have rows, and columns with different names.")
    rows = np.stack([np.asarray(column.coded(frame[column.name]), float) for column in columns], axis=1)
    return RegionEntry(Finite(values=rows), columns, is_table=True)


def _part(name: str, given: Any) -> RegionEntry:
    if hasattr(given, "columns"):
        return _table(given)
    if _is_range(given):
        return RegionEntry(_range(name, given))
    listed = given.values if isinstance(given, Finite) else given
    if isinstance(listed, list | range) or hasattr(listed, "dtype") or (isinstance(given, Finite) and np.ndim(listed)):
        if not np.size(cells := np.asarray(listed, object)):
            raise ValueError(f"The list of levels of {name!r} is empty.")
        if cells.ndim == 1 and not is_domain(cells[0]) and (column := _column(name, listed)).levels:
            return RegionEntry(Finite(values=np.arange(len(column.levels), dtype=float)), (column,))
        if all(map(_is_number, cells.ravel())):
            return RegionEntry(Finite(values=cells.astype(float)))
    leaves = jax.tree.leaves(given, is_leaf=is_domain)
    if not leaves or not all(isinstance(one, Domain) for one in leaves):
        raise TypeError(f"The region of {name!r} must be {FORMS}; got {given!r}.")
    return RegionEntry(given)


def _schedule(region: Any, samples: int) -> RegionEntry:
    check_count("samples", samples)
    SAMPLES.check("A subject's schedule", samples)
    is_several = isinstance(region, list | tuple) and len(region) and not _is_number(region[0])
    parts = [_part("x", one) for one in (region if is_several else [region] * samples)]
    if any(part.columns or not isinstance(part.domain, Box | Finite) or part.domain._shape(2) for part in parts):
        raise TypeError(
            "With samples, the region is a range of times or a list of them; or one of these for each sample."
        )
    if len(parts) != samples:
        raise ValueError(f"The region has {len(parts)} ranges, but there are {samples} samples.")
    return RegionEntry(tuple(part.domain for part in parts), is_schedule=True)


class Factors:
    """Between the user's points and the solver's.

    Attributes:
        domain: The solver's. It is a dict if the region is one.
        is_exchangeable: Whether a point is a schedule of samples that all have the same region.
    """

    def __init__(self, region: Any, samples: int | None) -> None:
        self._is_dict = isinstance(region, dict) and samples is None
        if self._is_dict and not region:
            raise ValueError("The region has no factors.")
        if self._is_dict:
            self._parts = {name: _part(name, given) for name, given in region.items()}
        else:
            self._parts = {"x": _part("x", region) if samples is None else _schedule(region, samples)}
        self.domain = self._joined({name: part.domain for name, part in self._parts.items()})
        self.is_exchangeable = samples is not None and len({repr(one) for one in self.domain}) == 1
        self.names = [name for key, part in self._parts.items() for name in _names(key, part)]
        self.is_named = self._is_dict or self._parts["x"].is_table
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            raise ValueError(f"The region has two factors named {repeated[0]!r}.")

    def _joined(self, entries: dict[Any, PyTree]) -> PyTree:
        return entries if self._is_dict else entries["x"]

    def _for_user(self, point: PyTree, convert: Callable[[Coordinate, Any], Any], stack: Callable[..., Any]) -> PyTree:
        found: dict[Any, Any] = {}
        for key, part in self._parts.items():
            value = point[key] if self._is_dict else point
            if part.is_table:
                found |= {column.name: convert(column, value[..., i]) for i, column in enumerate(part.columns)}
            elif part.is_schedule:
                found[key] = stack(value, axis=-1)
            else:
                found[key] = convert(part.columns[0], value) if part.columns else value
        return found if self.is_named else found["x"]

    def read(self, point: PyTree) -> PyTree:
        """One point, as the user's functions take it."""
        return self._for_user(point, Coordinate.read, jnp.stack)

    def shown(self, points: PyTree) -> PyTree:
        """A stack of points, with their levels' names."""
        return self._for_user(points, Coordinate.shown, np.stack)

    def taking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A user's function, as one of the solver's points."""

        def of_point(point: PyTree, *rest: Any) -> Any:
            try:
                return function(self.read(point), *rest)
            except KeyError as error:
                factors = f"the factors are {', '.join(map(repr, self.names))}"
                raise ValueError(explained(error) + f": {factors}" * self.is_named) from error

        return of_point

    def coded(self, what: str, points: Any) -> PyTree:
        """The solver's numbers, from the user's: a point, a stack of them, or a data frame."""
        given = points if self.is_named else {"x": points}
        found: dict[Any, Any] = {}
        present = getattr(given, "columns", given if isinstance(given, dict) else ())
        if missing := [name for name in self.names if name not in present]:
            raise ValueError(f"{what} must be a dict or a data frame with each factor, but lacks {missing[0]!r}.")
        for key, part in self._parts.items():
            if part.is_table:
                cells = [in_float64(what, column.coded(given[column.name])) for column in part.columns]
                found[key] = np.stack(cells, axis=-1)
                continue
            value = part.columns[0].coded(given[key]) if part.columns else given[key]
            is_vector = part.is_schedule or is_domain(part.domain)
            value = in_float64(what, list(value) if is_vector and isinstance(value, tuple) else value)
            found[key] = tuple(np.moveaxis(np.atleast_1d(value), -1, 0)) if part.is_schedule else value
        return self._joined(found)

    def stacked(self, what: str, points: Any, like: PyTree) -> PyTree:
        """`coded`, as a stack of points shaped as `like`. A run sheet has a column for each of their numbers."""
        columns, present = self.columns(like), {str(name): name for name in getattr(points, "columns", ())}
        if all(str(column.name) in present for column in columns):
            cells = [in_float64(what, column.coded(points[present[str(column.name)]])) for column in columns]
            check_rows(**{what: cells})
            return unflatten(np.stack(cells, axis=1), like)
        points, shapes = self.coded(what, points), jax.tree.map(lambda leaf: leaf.shape[1:], like)
        points = take(jax.tree.map(np.asarray, points), None) if jax.tree.map(np.shape, points) == shapes else points
        if (found := jax.tree.map(lambda leaf: leaf.shape[1:], points)) != shapes:
            raise ValueError(f"{what} must be points of shape {shapes}, stacked on axis 0; got {found}.")
        check_rows(**{what: points})
        return points

    def order(self, like: PyTree) -> list[int]:
        """The places of a point's numbers, in the order that the factors were given."""
        names = [str(column.name) for column in self.columns(like)]
        return [names.index(str(name)) for name in named_columns(self.shown(like))]

    def columns(self, like: PyTree) -> list[Coordinate]:
        """One for each of a point's numbers, in the solver's order."""

        def of_part(key: Any, part: RegionEntry) -> list[Coordinate]:
            names = columns_of({key: like[key]} if self._is_dict else like, "x")
            return list(part.columns or map(Coordinate, names))

        return [column for key in sorted(self._parts) for column in of_part(key, self._parts[key])]


def _names(key: Any, part: RegionEntry) -> list[Any]:
    return [column.name for column in part.columns] if part.is_table else [key]


def values_of(space: Space) -> list[np.ndarray | None]:
    """For each of a point's numbers, those that it can be, if they are finitely many."""
    return [
        np.unique(domain._values()[:, column]) if domain._discrete else None
        for domain, size in zip(space.domains, space.sizes, strict=True)
        for column in range(size)
    ]
