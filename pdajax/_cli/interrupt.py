"""Stopping the command at once on Ctrl-C or SIGTERM.

A `KeyboardInterrupt` won't do. It waits until compiled code returns, and is lost if it lands in a finaliser or in a
callback of the garbage collector. So a thread hears the signal and ends the process. Every file is written
atomically, so that is safe at any moment.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

SIGNALS = signal.SIGINT, signal.SIGTERM
KILLED = 128  # plus the signal's number is the exit code, as shells have it

_tidy_ups: list[Callable[[], None]] = []


@contextlib.contextmanager
def on_signal(tidy_up: Callable[[], None]) -> Iterator[None]:
    """Call this if a signal ends the process within the block. Inner blocks' come first."""
    _tidy_ups.append(tidy_up)
    try:
        yield
    finally:
        _tidy_ups.remove(tidy_up)


def _watch(heard: socket.socket) -> None:
    while numbers := heard.recv(1):
        if numbers[0] in SIGNALS:
            with contextlib.ExitStack() as stack:  # which goes on to the next if one fails
                stack.callback(os._exit, KILLED + numbers[0])
                for tidy_up in _tidy_ups:
                    stack.callback(tidy_up)


@contextlib.contextmanager
def exit_on_signal() -> Iterator[None]:
    heard, told = socket.socketpair()
    told.setblocking(False)
    watcher = threading.Thread(target=_watch, args=(heard,), daemon=True)
    watcher.start()
    usual_listener = signal.set_wakeup_fd(told.fileno())  # Python writes each handled signal there as it arrives
    usual_handlers = {number: signal.signal(number, lambda *_: None) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in usual_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(usual_listener)
        told.close()
        watcher.join()
        heard.close()
