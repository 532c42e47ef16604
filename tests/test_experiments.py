"""Each experiment's quick mode, and the figures."""

import importlib
import json

import matplotlib.pyplot as plt
import numpy as np
import pytest

import common
from pdajax import plot
from support import ROOT

CLAIMS = {  # what even a quick run must show: the guarantee's rates of 1/T, 1/√M and cost^(−1/3)
    "adaptivity": lambda found: found["PDA"]["cosines"][0] > found["NTK regime"]["cosines"][0],
    "circles": lambda found: all(0.2552 < run["energy"] < np.log(2) for run in found.values()),
    "outer_rate": lambda found: all(run["slope"] < -1 for run in found.values()),
    "particles": lambda found: abs(found["slope"] + 1 / 2) < 0.25,  # four standard errors, with eight seeds
    "samplers": lambda found: (
        max(found["Langevin"]["bias_per_cent"].values()) > max(found["KineticLangevin"]["bias_per_cent"].values())
    ),
    "total_cost": lambda found: found["warm start, default sampler"]["slope"] < -1 / 3,
}


@pytest.mark.parametrize("name", sorted(path.stem for path in common.CONFIGS.glob("*.toml")))
def test_quick_mode(name, tmp_path):
    common.command(name, importlib.import_module(name).experiment, ["--quick", "--out", str(tmp_path)])
    found = json.loads((tmp_path / f"{name}.json").read_text(), parse_constant=pytest.fail)
    assert found.keys() == json.loads((ROOT / f"docs/figures/{name}.json").read_text()).keys()
    assert CLAIMS[name](found), found
    assert plt.imread(tmp_path / f"{name}.png").std() > 0


@pytest.mark.parametrize("part", ["steps"])
def test_quick_benchmarks(part, capsys):
    importlib.import_module(f"benchmarks.{part}").main(quick=True)
    table = capsys.readouterr().out.splitlines()
    assert len(table) > 2 and len({line.count("|") for line in table}) == 1


def test_the_report_on_a_device_finds_the_solvers_right(capsys):
    importlib.import_module("benchmarks.device").main(quick=True)
    assert [line.split()[-2] for line in capsys.readouterr().out.splitlines()[2:]] == ["right", "right"]


def test_a_heat_map_puts_each_score_at_its_values():
    ax = plt.subplots()[1]
    assert plot.sweep([[1, 2, 3], [4, 5, np.nan]], {"a": [0.1, 0.2], "b": [7, 8, 9]}, ax=ax) is ax
    assert (ax.get_ylabel(), ax.get_xlabel()) == ("a", "b")
    assert {text.get_position(): text.get_text() for text in ax.texts}[1, 1] == "5"
    plt.close()
