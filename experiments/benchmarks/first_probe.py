"""One process of the benchmark `first`. It uses only public names, so that it runs on a release too."""

import contextlib
import importlib
import json
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pdajax

PARTS = {"tracing": "jaxpr_trace", "lowering": "jaxpr_to_mlir_module", "compiling": "backend_compile"}


def timed(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def regression(rows: int, count: int, inputs: int) -> tuple[pdajax.Problem, Any]:
    random, neuron = np.random.default_rng(0), pdajax.neurons.Bounded()
    x = np.float32(2 / inputs**0.5) * random.standard_normal((rows, inputs), np.float32)
    data = x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2]
    shapes = {"a": (count,), "b": (count, inputs), "c": (count,)}
    particles = {name: 0.1 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return pdajax.Problem(neuron=neuron, loss=pdajax.losses.squared, data=data, lambda1=2e-3, lambda2=4e-5), particles


def first(call: Callable[[], Any]) -> dict[str, float]:
    """A function that is traced inside another's trace counts once. Programs that compile side by side each count."""
    spans: list[tuple[str, float, float, int]] = []

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        spans.append((event, start_time, end_time, threading.get_ident()))

    jax.monitoring.register_event_time_span_listener(listen)
    seconds = timed(call)
    outermost = [
        s for s in spans if not any(o[1] <= s[1] and s[2] <= o[2] and o is not s and o[3] == s[3] for o in spans)
    ]
    parts = {name: sum(end - start for e, start, end, _ in outermost if event in e) for name, event in PARTS.items()}
    return {"first": seconds} | parts


def probe(name: str) -> dict[str, float]:
    if name.endswith(".md"):  # a page of the manual: its first example
        example = Path(name).read_text(encoding="utf-8").split("```python")[1].split("```")[0]
        with contextlib.redirect_stdout(None):
            return first(lambda: exec(example, {}))
    key = jax.random.key(0)
    if name == "status":
        problem, particles = regression(6000, 1536, 46)
        solution = pdajax.solve(problem, pdajax.MFLD(), particles, num_steps=5, key=key)
        return {"status": min(timed(lambda: pdajax.diagnose(problem, solution)) for _ in range(4))}
    problem, particles = regression(1000, 128, 8)
    if name == "estimator":
        model = importlib.import_module("pdajax.sklearn").MeanFieldRegressor(random_state=0)
        return first(lambda: model.fit(*problem.data).solution_)
    solver, steps = getattr(pdajax, name)(), 2 if name == "ConicDescent" else 30

    def solve(steps: int) -> Any:
        return pdajax.solve(problem, solver, particles, num_steps=steps, key=key)

    figures = first(lambda: solve(steps))
    short, long = (min(timed(lambda n=n: solve(n)) for _ in range(4)) for n in (steps, 6 * steps))  # type: ignore[misc]
    return figures | {"step": (long - short) / (5 * steps)}


if __name__ == "__main__":
    warnings.simplefilter("ignore", pdajax.ConvergenceWarning)
    print(json.dumps(probe(sys.argv[1])))
