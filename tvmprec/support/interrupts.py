"""TVM turns a Ctrl-C that lands in one of its callbacks into an empty RuntimeError."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """A failure that follows a signal's exception is reported as that exception."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    current = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers: dict[int, Any] = {n: handler for n, handler in current.items() if callable(handler)}
    raised: list[BaseException] = []

    def remember(number: int, frame: object) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as interrupt:
            raised.append(interrupt)
            raise

    try:
        for number in handlers:
            signal.signal(number, remember)
        yield
    except Exception:
        if raised:
            raise raised[-1] from None
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
