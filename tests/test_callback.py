"""Watching a run, stopping it, and going on from where it was stopped."""

import pickle

import jax
import numpy as np
import pytest

import pdajax
from pdajax import MFLD, Status
from support import KEY, PROBLEM, may_end, start


def run(num_steps=10, particles=None, **options):
    particles = start(count=64) if particles is None else particles
    return pdajax.solve(PROBLEM, MFLD(), particles, num_steps=num_steps, key=KEY, **options)


@may_end("NOT_CONVERGED")
def test_it_sees_the_run_so_far_and_changes_nothing():
    seen = []
    watched, plain = run(callback=seen.append, every=3), run()
    assert [int(one.state.step) for one in seen] == [len(one.trace["risk"]) for one in seen] == [3, 6, 9]
    assert all(one.status == Status.NOT_CONVERGED for one in seen)
    np.testing.assert_array_equal(seen[1].particles, run(6).particles)
    np.testing.assert_array_equal(watched.trace["risk"], plain.trace["risk"])


def test_only_true_stops_it_and_then_nothing_is_warned_of():
    far = 5 + start(count=64)
    stopped = run(particles=far, callback=lambda solution: solution.state.step == 1)
    assert stopped.state.step == 1 and len(stopped.trace["risk"]) == 10
    assert stopped.status == pdajax.diagnose(PROBLEM, stopped).status == Status.NOT_CONVERGED
    resumed = pdajax.resume(PROBLEM, MFLD(), stopped.state, num_steps=29, callback=lambda one: one.trace["risk"][-1])
    np.testing.assert_array_equal(resumed.particles, run(30, far).particles)


def test_an_interruption_loses_nothing():
    def interrupt(solution):
        raise KeyboardInterrupt

    with pytest.raises(pdajax.Interrupted, match="resume") as caught:
        run(30, callback=interrupt, every=4)
    so_far = pickle.loads(pickle.dumps(caught.value)).solution
    np.testing.assert_array_equal(
        pdajax.resume(PROBLEM, MFLD(), so_far.state, num_steps=26).particles, run(30).particles
    )


def test_bad_ones_are_refused():
    with pytest.raises(ValueError, match="can't be used under jit"):
        jax.jit(lambda: run(callback=print))()
    with pytest.raises(TypeError, match="callback must be a function"):
        run(callback=True)
    with pytest.raises(ValueError, match="every must be positive"):
        run(callback=print, every=0)
