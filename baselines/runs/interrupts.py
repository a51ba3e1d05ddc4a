"""Turns the signals that ask a run to stop into one exception."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from manibench.envs.utils.files import STOP_SIGNALS


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = signal.Signals(number)


@contextlib.contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """The first SIGINT, SIGTERM or SIGUSR1 raises `Interrupted` at once. A second Ctrl-C breaks off the clean-up.

    Yields a function that raises it again, for Python drops an exception that happens to be raised in a finaliser.
    """
    caught: list[int] = []

    def handle(number: int, frame: Any) -> None:
        caught.append(number)
        if len(caught) == 1 or caught[-2:] == [signal.SIGINT] * 2:
            raise Interrupted(number)

    def check() -> None:
        if caught:
            raise Interrupted(caught[0])

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield check
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
