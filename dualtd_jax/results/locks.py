"""File locks that are released when their process ends, and that no forked child inherits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Hold a lock. Yields whether it was acquired, which it always is after waiting."""
    # The fallback is a marker file, which a killed process would leave behind.
    lock = FileLock(path, -1 if wait else 0, fallback_to_soft=False, preserve_lock_file=True)
    with ExitStack() as held:
        try:
            held.enter_context(lock)
        except Timeout:
            pass
        except OSError as error:
            raise ValueError(
                f"{path} cannot be locked ({error.strerror}); "
                "choose another folder, on a file system that has flock"
            ) from None
        yield lock.is_locked
