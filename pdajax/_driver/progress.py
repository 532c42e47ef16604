"""A progress bar, moved between the blocks of a run or from inside its one compiled loop."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from tqdm.auto import tqdm

UPDATES = 100


class _Display:
    """The open bar. It is made at the first report, so that a program traced once gets one on every run."""

    def __init__(self) -> None:
        self.bar: Any = None
        self.lock = threading.Lock()

    def show(self, total: int, done: Any, risk: Any) -> None:
        with self.lock, contextlib.suppress(Exception):  # an error in a callback would kill the run
            if done == 1 or self.bar is None:
                self.close()
                self.bar = tqdm(total=total, unit="step", disable=jax.process_index() != 0)
            self.bar.set_postfix(risk=f"{float(risk):.4g}", refresh=False)
            self.bar.update(int(done) - self.bar.n)
            if done == total:
                self.close()

    def close(self) -> None:
        bar, self.bar = self.bar, None
        if bar is not None:
            bar.close()


_DISPLAY = _Display()


@contextlib.contextmanager
def bar(total: int, shown: bool) -> Iterator[Callable[[int, Any], None]]:
    """Gives `update(steps done, risk)`, and closes the bar however the run ends."""
    display = _Display()
    try:
        yield functools.partial(display.show, total) if shown else lambda *_: None
    finally:
        display.close()


def report(done: Array, total: int, risk: Array) -> None:
    """From a compiled loop, show `done` of `total` steps, some hundred times a run. A sweep shows its median risk."""

    @custom_vmap
    def send(done: Array, risk: Array) -> Array:
        jax.debug.callback(functools.partial(_DISPLAY.show, total), done, risk)
        return done

    @send.def_vmap
    def send_once(size: int, batched: list[bool], done: Array, risk: Array) -> tuple[Array, bool]:
        return send(done, jnp.median(risk)), False

    due = (done == 1) | (done == total) | (done % -(-total // UPDATES) == 0)
    lax.cond(due, send, lambda done, _: done, done, lax.stop_gradient(risk))
