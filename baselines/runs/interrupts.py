"""Turns the signals that ask a run to stop into one exception."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from manibench.envs.utils.files import STOP_SIGNALS


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = signal.Signals(number)


class Signals:
    """The first SIGINT, SIGTERM or SIGUSR1 raises `Interrupted` unless it is held back. A second Ctrl-C always does."""

    def __init__(self) -> None:
        self.caught: int | None = None
        """The first signal's number."""
        self._last: int | None = None
        self._raises_at_once = True

    def hold_back(self) -> None:
        """From now on the first signal is only noted in `caught`, so that the run can stop where it can be saved."""
        self._raises_at_once = False

    def release(self) -> None:
        """Raise for any signal that has come meanwhile, and from now on at once."""
        self._raises_at_once = True
        if self.caught is not None:
            raise Interrupted(self.caught)

    def handle(self, number: int, frame: Any) -> None:
        is_first, is_second_ctrl_c = self.caught is None, number == self._last == signal.SIGINT
        self.caught = self.caught or number
        self._last = number
        if (is_first and self._raises_at_once) or is_second_ctrl_c:
            raise Interrupted(number)
        if is_first and number == signal.SIGINT:  # `print` may not be entered twice.
            os.write(2, b"\nStopping after this iteration. Ctrl-C again stops now, back at the last checkpoint.\n")


@contextlib.contextmanager
def interruptible() -> Iterator[Signals]:
    signals = Signals()
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, signals.handle) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
