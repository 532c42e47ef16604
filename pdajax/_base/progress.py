"""A counter for work of unknown length."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tqdm.auto import tqdm

LONG = 3  # seconds


@contextlib.contextmanager
def patience(unit: str) -> Iterator[Callable[..., None]]:
    """Gives `tick(units done since the last, **figures)`. It shows only while the work is long."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def counter() -> Any:
            """Its clock starts after the first piece of work, which may compile."""
            return stack.enter_context(tqdm(unit=unit, delay=LONG, leave=False))

        def tick(count: int = 1, **figures: float) -> None:
            counter().set_postfix({name: f"{value:.2g}" for name, value in figures.items()}, refresh=False)
            counter().update(count)

        yield tick
