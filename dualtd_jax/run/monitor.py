"""What a running tile tells the outside: its progress and, now and then, its whole state."""

import hashlib
import time
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from dualtd_jax.run.threads import Report

SECONDS_BETWEEN_CHECKPOINTS = 20.0


class Checkpoint(Protocol):
    def load(self, key: str) -> list[np.ndarray] | None: ...

    def save(self, key: str, arrays: list[np.ndarray]) -> None: ...


class CheckpointError(OSError):
    """The disk's fault, and not the device's."""


class Monitor:
    """A job resumes once, naming its program, and then offers to keep the same pytree of arrays."""

    def __init__(
        self, report: Report = lambda _: None, checkpoint: Checkpoint | None = None
    ) -> None:
        self.report, self._checkpoint = report, checkpoint
        self._key, self._kept_at = "", time.monotonic()

    def resumed(self, program: str | Callable[[], str], state: Any) -> Any:
        """The state that the same program last kept for this tile, or else `state` itself."""
        if self._checkpoint is None:
            return state
        leaves, structure = jax.tree.flatten(state)
        text = program() if callable(program) else program
        text += repr([(leaf.shape, str(leaf.dtype)) for leaf in leaves])
        self._key = hashlib.sha256(text.encode()).hexdigest()
        kept = self._checkpoint.load(self._key)
        return state if kept is None else jax.tree.unflatten(structure, map(_like, kept, leaves))

    def resume_in_place(self, program: Callable[[], str], memory: Any) -> None:
        if (kept := self.resumed(program, memory)) is not memory:
            jax.tree.map(np.copyto, memory, kept)

    def keep(self, state: Any, to_host: Callable[[Any], np.ndarray] = np.asarray) -> None:
        if self._checkpoint and time.monotonic() - self._kept_at >= SECONDS_BETWEEN_CHECKPOINTS:
            arrays = [_as_bytes(to_host(_plain(leaf))) for leaf in jax.tree.leaves(state)]
            try:
                self._checkpoint.save(self._key, arrays)
            except OSError as error:
                raise CheckpointError(*error.args) from error
            self._kept_at = time.monotonic()


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _as_bytes(array: np.ndarray) -> np.ndarray:
    """NumPy's files know only NumPy's own types."""
    return np.ravel(array).view(np.uint8)


def _like(content: np.ndarray, leaf: Any) -> Any:
    array = content.view(_plain(leaf).dtype).reshape(_plain(leaf).shape)
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
    )
