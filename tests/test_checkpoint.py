"""Saving and loading."""

import dataclasses
import itertools
import os
import subprocess
import sys
from pathlib import Path

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import pdajax
from support import KEY, PROBLEM, short_run, start

FORMAT_1 = Path(__file__).parent / "data" / "solution-format-1.npz"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


@pytest.mark.as_users
def test_resuming_in_a_new_process_equals_the_unbroken_run(path):
    pdajax.save(path, short_run().state)
    script = f"""
import pdajax
from support import *
state = pdajax.load({str(path)!r}, like=pdajax.PDA().init(PROBLEM, start(count=64), key=jax.random.key(9)))
pdajax.save({str(path)!r}, pdajax.resume(PROBLEM, pdajax.PDA(), state, num_steps=5))
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    whole = pdajax.solve(PROBLEM, pdajax.PDA(), start(count=64), num_steps=10, key=KEY)
    loaded = pdajax.load(path, like=whole)
    chex.assert_trees_all_equal(loaded.state, whole.state)
    np.testing.assert_array_equal(loaded.trace["risk"], whole.trace["risk"][5:])
    np.testing.assert_array_equal(loaded.predict(PROBLEM.data[0]), whole.predict(PROBLEM.data[0]))


def test_format_1_opens_and_resumes():
    """The file is `short_run()`. Never write it again: it stands for what users have saved."""
    solution = pdajax.load(FORMAT_1, like=short_run())
    risk = np.mean((solution.predict(PROBLEM.data[0]) - PROBLEM.data[1]) ** 2) / 2
    np.testing.assert_allclose(risk, solution.trace["risk"][-1], rtol=1e-4)
    assert pdajax.resume(PROBLEM, pdajax.PDA(), solution.state, num_steps=5).state.step == 10


def test_awkward_leaves(path):
    tree = {"a/b": jnp.arange(3, dtype=jnp.bfloat16), "a": {"b": KEY}, "file": [1.5, np.arange(2)], "none": None}
    pdajax.save(path, tree)
    loaded = pdajax.load(path, like=tree)
    assert loaded["a/b"].dtype == jnp.bfloat16 and loaded["a/b"].tolist() == [0, 1, 2]
    assert loaded["a"]["b"] == KEY and loaded["file"][0] == 1.5
    assert pdajax.load(path)["file"]["1"].tolist() == [0, 1]
    with pytest.raises(TypeError, match="Only arrays"):
        pdajax.save(path, {"f": print})


def test_a_full_disk_leaves_the_last_file(path, monkeypatch):
    def fail(file, *_, **__):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    pdajax.save(path, {"a": 1})
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(OSError, match="No space"):
        pdajax.save(path, {"a": 2})
    assert pdajax.load(path) == {"a": 1} and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.99])
def test_a_truncated_file(path, share):
    path.write_bytes(FORMAT_1.read_bytes()[: int(share * FORMAT_1.stat().st_size)])
    with pytest.raises(ValueError, match="truncated"):
        pdajax.load(path)


def test_no_flipped_bit_loads_wrong_numbers(path):
    """The array is longer than the zip reader's buffer, so reading its header doesn't reach its checksum."""
    array = np.arange(2000.0)
    pdajax.save(path, {"a": array})
    whole, refused = path.read_bytes(), 0
    first = whole.index(array.tobytes())
    places = [*range(first + 8), *range(first + array.nbytes, len(whole))]
    for place, bit in itertools.product(places, range(8)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        try:
            chex.assert_trees_all_equal(pdajax.load(path), {"a": array})  # a timestamp, say, doesn't matter
        except ValueError as error:
            refused += "corrupt" in str(error)
    assert refused > 4 * len(places)


def test_a_leaf_named_like_another_leafs_entry(path):
    tree = {"a": 1, "a.npy": 2, "__pdajax__.npy": 3}
    pdajax.save(path, tree)
    assert pdajax.load(path) == tree


def test_a_newer_file(path):
    np.savez(path, __pdajax__='{"format": 5}')
    with pytest.raises(ValueError, match="version 5, newer"):
        pdajax.load(path)


def test_a_state_that_does_not_fit(path):
    state = short_run().state
    pdajax.save(path, state)
    with pytest.raises(ValueError, match=r"particles was saved with shape \(64, 2\)"):
        pdajax.load(path, like=dataclasses.replace(state, particles=jnp.zeros((8, 2))))
    fewer = dataclasses.replace(PROBLEM, data=tuple(array[:9] for array in PROBLEM.data))
    with pytest.raises(ValueError, match=r"doesn't fit.*dual is float32\[32\]"):
        pdajax.resume(fewer, pdajax.PDA(), state, num_steps=5)
    with pytest.raises(ValueError, match="doesn't fit this problem and solver"):
        pdajax.resume(PROBLEM, pdajax.MFLD(), state, num_steps=5)
    with pytest.raises(TypeError, match="like="):
        pdajax.resume(PROBLEM, pdajax.PDA(), pdajax.load(path), num_steps=5)
