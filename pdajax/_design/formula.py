"""Linear models, by name or by formula. Each column of one is a product of some of a few variables."""

import ast
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pdajax._base.arrays import Array
from pdajax._base.trees import PyTree, flatten, take
from pdajax._design.factors import Factors, Level, values_of
from pdajax._geometry.simplex import Simplex
from pdajax._geometry.space import Space

NAMED = "linear", "interactions", "quadratic"
LINKS = {"binomial": jax.nn.sigmoid, "poisson": jnp.exp}  # their inverses: those that R's `glm` takes by default
FUNCTIONS: dict[str, Any] = {
    "I": lambda value: value,
    "poly": lambda value, degree: jnp.stack([value**power for power in range(1, degree + 1)]),
    **{name: getattr(jnp, name) for name in ("abs", "cos", "exp", "log", "log2", "log10", "sin", "sqrt", "tanh")},
}
MODULES = {"np": jnp, "jnp": jnp}
QUOTED = r"(`[^`]*`|'[^']*'|\"[^\"]*\")"

Variable = Callable[[PyTree], Any]  # from the solver's point to a `Level` or an array
Term = tuple[tuple[str, bool], ...]  # its variables, and whether each leaves out its first level


class Linear(NamedTuple):
    """
    Attributes:
        places: For each column, the places of its factors among the variables' values, which begin with a 1.
    """

    variables: tuple[Variable, ...]
    places: np.ndarray
    names: tuple[str, ...]

    def __call__(self, point: PyTree, coefficients: Array) -> Array:
        values = jnp.concatenate([jnp.ones(1), *(_values(variable(point)) for variable in self.variables)])
        columns = values[self.places[:, 0]]
        for places in self.places.T[1:]:
            columns = columns * values[places]
        return columns @ coefficients


def _values(value: Any) -> Array:
    return jnp.ravel(
        jnp.asarray(value.code == np.arange(len(value.names)) if isinstance(value, Level) else value, float)
    )


def _labels(name: str, variable: Variable, point: PyTree) -> tuple[list[str], bool]:
    """Of its values; and whether they are levels."""
    found = []
    size = jax.eval_shape(lambda point: found.append(value := variable(point)) or _values(value), point).size  # type: ignore[func-returns-value]
    if isinstance(found[0], Level):
        return [f"{name}[{level}]" for level in found[0].names], True
    return [f"{name}[{index}]" for index in range(size)] if np.ndim(found[0]) else [name], False


def _linear(variables: dict[str, Variable], terms: list[Term], point: PyTree) -> Linear:
    labels = {name: _labels(name, variable, point)[0] for name, variable in variables.items()}
    firsts = dict(zip(labels, itertools.accumulate(map(len, labels.values()), initial=1), strict=False))
    every = ["Intercept", *itertools.chain(*labels.values())]
    columns = [
        column
        for term in terms
        for column in itertools.product(
            *(range(firsts[v] + reduced, firsts[v] + len(labels[v])) for v, reduced in term)
        )
    ]
    if not columns:
        raise ValueError("The formula has no terms, so there is nothing to estimate.")

    def name_of(column: tuple[int, ...]) -> str:
        is_square = len(column) == 2 and column[0] == column[1]
        return f"{every[column[0]]}**2" if is_square else ":".join(every[place] for place in column or (0,))

    places = np.array([[*column, *[0] * (max(1, *map(len, columns)) - len(column))] for column in columns])
    return Linear(tuple(variables.values()), places, tuple(map(name_of, columns)))


def _named(order: str, factors: Factors, space: Space, like: PyTree) -> Linear:
    """With a mixture it is Scheffé's. The parts sum to 1, so they stand in for the intercept and their own squares."""
    columns, shares = factors.columns(like), np.repeat([isinstance(one, Simplex) for one in space.domains], space.sizes)
    places = factors.order(like)
    variables = {
        str(columns[i].name): lambda point, i=i: columns[i].read(flatten(take(point, None))[0, i]) for i in places
    }
    mains, values = {i: (str(columns[i].name), bool(columns[i].levels)) for i in places}, values_of(space)
    terms: list[Term] = [] if shares.any() else [()]
    terms += [(main,) for i, main in mains.items() if order == "linear" or shares[i] or not shares.any()]
    if order != "linear":
        terms += itertools.combinations(mains.values(), 2)
    if order == "quadratic":
        curves = [
            not (shares[i] or columns[i].levels or (one is not None and len(one) < 3)) for i, one in enumerate(values)
        ]
        terms += [(main, main) for i, main in mains.items() if curves[i]]
    return _linear(variables, terms, take(like, 0))  # type: ignore[arg-type]


def _factor(name: str, factors: Factors) -> Variable:
    if name not in factors.names:
        raise ValueError(
            f"The formula has {name!r}, which is no factor: they are {', '.join(map(repr, factors.names))}. Put a name "
            f"that holds spaces in backticks. The models that have names are {', '.join(map(repr, NAMED))}."
        )
    return lambda point: factors.read(point)[name] if factors.is_named else factors.read(point)


def _as_levels(name: str, factors: Factors, space: Space, like: PyTree) -> Variable:
    factor, columns = _factor(name, factors), dict(zip(factors.columns(like), values_of(space), strict=True))
    column, values = next(((column, one) for column, one in columns.items() if column.name == name), (None, None))
    if column is None or values is None:
        raise ValueError(f"The formula has C({name}), but {name!r} has no list of levels.")
    if column.levels:
        return factor
    return lambda point: Level(
        name, tuple(f"{one:g}" for one in values), np.arange(len(values)) @ (factor(point) == values)
    )


def _expression(code: str, factors: Factors, space: Space, like: PyTree) -> Variable:
    """A factor's name is looked up, and never evaluated. A name that is called is a function's, so `C` may be both."""
    quoted: dict[str, str] = {}
    read: dict[str, Variable] = {}

    def aliased(match: re.Match[str]) -> str:
        if not match[0].startswith("`"):
            return match[0]
        quoted[alias := f"_quoted_{len(quoted)}"] = match[0][1:-1]
        return alias

    tree = ast.parse(re.sub(QUOTED, aliased, code), mode="eval")
    match tree.body:
        case ast.Call(func=ast.Name(id="C"), args=[ast.Name(id=name)], keywords=[]):
            return _as_levels(quoted.get(name, name), factors, space, like)
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node in called:
            if node.id not in FUNCTIONS:
                raise ValueError(
                    f"The formula calls {node.id}, but has only C(factor), {', '.join(FUNCTIONS)} and np's."
                )
        elif isinstance(node, ast.Name) and (node.id not in MODULES or node.id in factors.names):
            read[alias := f"_factor_{len(read)}"] = _factor(quoted.get(node.id, node.id), factors)
            node.id = alias
    program = compile(tree, "<formula>", "eval")
    return lambda point: eval(program, FUNCTIONS | MODULES | {alias: one(point) for alias, one in read.items()})


def _parsed(formula: str) -> list[list[Any]]:
    """Each term's variables. `^` is a power, as in R, and anything before a `~` is the response."""
    import formulaic

    text = "".join(part if i % 2 else part.replace("^", "**") for i, part in enumerate(re.split(QUOTED, formula)))
    try:
        parsed = formulaic.Formula(text)
        terms = getattr(parsed, "rhs", parsed)
        return [[one for one in term.factors if one.expr != "1"] for term in terms]
    except (formulaic.errors.FormulaicError, SyntaxError, AttributeError) as error:
        raise ValueError(f"The formula {formula!r} can't be read: {str(error).splitlines()[0]}") from error


def _with_contrasts(terms: list[list[str]], has_levels: dict[str, bool]) -> list[Term]:
    """`formulaic` says where a first level must be left out, from a table with one column for each variable."""
    import formulaic
    import pandas as pd

    aliases = {name: f"v{place}" for place, name in enumerate(has_levels)}
    table = pd.DataFrame({aliases[name]: pd.Categorical([0, 1]) if one else [0, 1] for name, one in has_levels.items()})
    text = " + ".join(["0", *(":".join(map(aliases.__getitem__, term)) or "1" for term in terms)])
    names, structure = list(aliases), formulaic.Formula(text).get_model_matrix(table).model_spec.structure
    return [
        tuple((names[int(one.factor.expr[1:])], one.reduced) for one in scoped.factors)
        for term in structure
        for scoped in term.scoped_terms
    ]


def linear_model(formula: str, factors: Factors, space: Space, like: PyTree) -> Linear:
    if formula in NAMED:
        return _named(formula, factors, space, like)
    terms, variables, has_levels = _parsed(formula), {}, {}
    for one in itertools.chain(*terms):
        is_name = one.eval_method.value == "lookup"
        variables[one.expr] = _factor(one.expr, factors) if is_name else _expression(one.expr, factors, space, like)
        try:
            has_levels[one.expr] = _labels(one.expr, variables[one.expr], take(like, 0))[1]
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise ValueError(f"The formula's {one.expr} can't be worked out: {error}") from error
    return _linear(
        variables, _with_contrasts([[one.expr for one in term] for term in terms], has_levels), take(like, 0)
    )
