"""Detecting Ctrl-C from inside a compiled program.

Python raises KeyboardInterrupt only in the main thread, and not while that waits for XLA. It does
write each signal's number to a "wakeup" file at once, which a callback in any thread can read.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax

_lock = threading.RLock()
_pipe: list[int] = []  # the read and write descriptors, created on first use
_count = 0


def listen() -> bool:
    """Make our pipe the wakeup file if there is none, and return whether this call did so."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        return False
    with _lock:
        if not _pipe:
            _pipe.extend(os.pipe())
            for end in _pipe:
                os.set_blocking(end, False)
    if (earlier := signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)) not in (-1, _pipe[1]):
        signal.set_wakeup_fd(earlier)  # it belongs to an event loop, so put it back
    return earlier == -1


@contextmanager
def listening() -> Iterator[None]:
    """Listen for Ctrl-C while waiting for results, and raise it as KeyboardInterrupt.

    JAX would otherwise report it as the failure of a callback.
    """
    began = listen()
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if KeyboardInterrupt.__name__ in str(error):
            raise KeyboardInterrupt from None
        raise
    finally:
        if began:
            signal.set_wakeup_fd(-1)


def count() -> int:
    """The number of Ctrl-C presses so far, except those under a custom SIGINT handler."""
    global _count
    with _lock, suppress(BlockingIOError):
        while _pipe and (numbers := os.read(_pipe[0], 4096)):
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                _count += numbers.count(signal.SIGINT)
    return _count


def check(earlier_count: int) -> None:
    """Raise KeyboardInterrupt if Ctrl-C was pressed since `count()` returned `earlier_count`."""
    if count() > earlier_count:
        raise KeyboardInterrupt
