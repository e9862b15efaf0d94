"""The one loop on the host, which paces a job, reports its progress and saves checkpoints."""

import hashlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.run.threads import Report

SECONDS_BETWEEN_CHECKPOINTS = 20.0
_SECONDS_BETWEEN_REPORTS = 0.05
_MOST_ROUNDS_AT_ONCE = 2**30


class Checkpoint(Protocol):
    def load(self, key: str) -> list[np.ndarray] | None: ...

    def save(self, key: str, arrays: list[np.ndarray]) -> None: ...


class CheckpointError(OSError):
    """A failure of the disk, which must not be taken for one of the device."""


class Job(NamedTuple):
    """Some runs that advance in rounds until they have made so many `records` in all."""

    program: Callable[[], str]  # A checkpoint serves only the program that saved it.
    state: PyTree  # all the arrays that change
    # From the state and a number of rounds, to the next state and all the records made so far.
    advance: Callable[[PyTree, int], tuple[PyTree, int]]
    records: int
    # From the first state and a checkpoint's arrays, to the state that goes on from there.
    restore: Callable[[PyTree, PyTree], PyTree] = lambda _, saved: saved
    to_host: Callable[[Array], np.ndarray] = np.asarray


def in_place(state: PyTree, saved: PyTree) -> PyTree:
    """`Job.restore` for native code, which holds the addresses of its arrays."""
    jax.tree.map(np.copyto, state, saved)
    return state


class Monitor:
    def __init__(
        self, report: Report = lambda _: None, checkpoint: Checkpoint | None = None
    ) -> None:
        self.report, self._checkpoint = report, checkpoint

    def run(self, job: Job) -> PyTree:
        """Finish a job, from its checkpoint if there is one, and return its last state."""
        state, key = job.state, ""
        if self._checkpoint:
            leaves, structure = jax.tree.flatten(state)
            text = job.program() + repr([(leaf.shape, str(leaf.dtype)) for leaf in leaves])
            key = hashlib.sha256(text.encode()).hexdigest()
            if (saved := self._checkpoint.load(key)) is not None:
                state = job.restore(state, jax.tree.unflatten(structure, map(_like, saved, leaves)))

        rounds, reported, saved_at = 1, 0, time.monotonic()
        while True:
            started = time.monotonic()
            state, recorded = job.advance(state, rounds)
            if time.monotonic() - started < _SECONDS_BETWEEN_REPORTS / 2:
                rounds = min(2 * rounds, _MOST_ROUNDS_AT_ONCE)
            self.report(recorded - reported)
            if (reported := recorded) == job.records:
                return state
            if self._checkpoint and time.monotonic() - saved_at >= SECONDS_BETWEEN_CHECKPOINTS:
                arrays = [_as_bytes(job.to_host(_plain(x))) for x in jax.tree.leaves(state)]
                try:
                    self._checkpoint.save(key, arrays)
                except OSError as error:
                    raise CheckpointError(*error.args) from error
                saved_at = time.monotonic()


def _is_key(leaf: Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _as_bytes(array: np.ndarray) -> np.ndarray:
    """NumPy's files cannot hold JAX's own types, such as bfloat16."""
    return np.ravel(array).view(np.uint8)


def _like(content: np.ndarray, leaf: Array) -> Array:
    array: Any = content.view(_plain(leaf).dtype).reshape(_plain(leaf).shape)
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
    )
