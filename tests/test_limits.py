"""Each limit is stated in the manual, and what passes it is refused before the memory or the time is spent."""

import json
import os
import pickle
import re
import subprocess
import sys

import pytest

from pdajax._base import limits as _limits
from pdajax.sklearn import MeanFieldRegressor
from shops import TABLE
from support import ROOT

capped = pytest.importorskip("capped", reason="caps need the resource module")


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    folder = tmp_path_factory.mktemp("capped")
    ended = subprocess.run(
        [sys.executable, capped.__file__], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return dict(json.loads(line) for line in ended.stderr.splitlines() if line.startswith('["'))


@pytest.mark.parametrize("expected", capped.CASES)
def test_a_refusal_names_its_cause_within_the_caps(expected, refusals):
    assert re.match(f"ValueError: .*{expected}", refusals[expected]) and len(refusals[expected]) < 400


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
    limits = [limit.most for limit in vars(_limits).values() if isinstance(limit, _limits.Limit)]
    assert re.findall(r"^\|.*\| ([\d,]+) \|$", page, re.M) == [f"{most:,}" for most in limits]


def test_steps_that_an_estimator_never_takes_cost_nothing():
    model = MeanFieldRegressor(num_steps=10**9, num_particles=16, lambda1=0.01, random_state=0)
    model.fit(TABLE[["area", "town"]][:40], TABLE.rent[:40])
    assert len(model.solution_.trace["risk"]) == model.solution_.state.step < 200 and len(pickle.dumps(model)) < 20_000
