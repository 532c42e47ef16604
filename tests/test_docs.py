"""Every example in the README and the manual."""

import dataclasses
import re
import shlex
import shutil
import textwrap

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import pandas as pd
import pytest

import pdajax
from pdajax._cli import config
from pdajax._cli.build import make_solver
from pdajax._cli.main import main
from support import PROBLEM, ROOT, blocks, start

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda page: page.stem)


def example_of(public):
    return textwrap.dedent("".join(re.findall(r"```python\n(.*?) *```", public.__doc__ or "", re.S)))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pages_with("python")
def test_python(page, capsys):
    """The examples assert their own results, or show what they print. A page's blocks run in order."""
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": __name__})
    printed = capsys.readouterr().out
    for _, shown in re.findall(r"^```python\n([^`]*)```\n\n```text\n([^`]*)```", page.read_text("utf-8"), re.M):
        assert shown in printed


EXAMPLES = {name: found for name in pdajax.__all__ if (found := example_of(getattr(pdajax, name)))}


@pytest.mark.parametrize("name", EXAMPLES)
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, "pdajax": pdajax, "problem": PROBLEM, "particles": start(count=64)}
    exec(EXAMPLES[name], names | dict(zip("xy", PROBLEM.data, strict=True)))


@pages_with("toml")
def test_configs(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "c.toml").write_text(block)
        example = config.read(tmp_path / "c.toml")
        assert type(make_solver(example)) is config.SOLVERS[example.solver.name]


@pytest.mark.heavy
def test_commands_on_a_file(capsys):
    shutil.copy(ROOT / "tests/data/shops.csv", ".")
    for line in blocks(ROOT / "docs/files.md", "sh")[0].splitlines():
        assert main(shlex.split(line)[1:]) == 0
    assert "task: regression" in capsys.readouterr().out
    rent = pd.read_csv("shops.csv").rent
    assert (pd.read_csv("rents.csv").rent - rent).abs().mean() < 0.3 * rent.std()


def test_the_gallery_includes_each_example():
    included = re.findall(r'^--8<-- "(.*)"$', (ROOT / "docs/gallery.md").read_text(encoding="utf-8"), re.M)
    assert sorted(ROOT / name for name in included) == sorted(ROOT.glob("experiments/gallery/[a-z]*.py"))


def test_the_reference_pages_are_complete():
    api, keys = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "config.md"))
    assert all(f"::: pdajax.{name}\n" in api for name in pdajax.__all__)
    for name, value in dataclasses.asdict(config.Config()).items():
        assert all(f"`{key}`" in keys for key in (value if isinstance(value, dict) else [name]))
