"""Imports point one way: down the table of `docs/contributing.md`."""

import ast
import re

from support import ROOT


def layers():
    """Each part of the package, with its row in the table."""
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (`.*?) \|", page, re.M)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module == "pdajax":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("pdajax."):
            yield node.module.split(".")[1]


def test_imports_point_down():
    rows, package = layers(), ROOT / "pdajax"
    for path in package.rglob("*.py"):
        part = path.relative_to(package).parts[0].removesuffix(".py")
        if part not in ("__init__", "__main__", "_cli"):
            assert all(rows[other] >= rows[part] for other in imported_parts(path)), path
