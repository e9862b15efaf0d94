"""Eligibility traces whose cost follows the active features, and not the weights or λ.

After Wiering and Schmidhuber (1998), the trace and the weights are kept as

    z = scale · stored        w = base + stored · (owed − paid)

Decaying the trace then changes only `scale`, and adding αδz to the weights changes only `owed`. A
weight is paid into its base when its feature is active. The sums lose digits as `scale` leaves 1,
so from time to time each listed entry is *settled*: it is paid, and is dropped if its trace has
fallen below rounding.

Only kernels keep a state in this form, since XLA might copy the arrays at each of these writes.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Flag, PyTree
from dualtd_jax.core.vectors import Scaled, Sparse, row, when, with_row
from dualtd_jax.learners.state import LearnerState
from dualtd_jax.rules.increments import Increment, added

if TYPE_CHECKING:
    from dualtd_jax.learners.incremental import Incremental

_LISTED_ZERO = 1e-30  # An entry is on the list exactly if it is not 0.


class Ledger(NamedTuple):
    stored: jax.Array
    owed: jax.Array  # shaped like the signal
    paid: jax.Array  # shaped like the weights, so that one which nothing has changed stays exact
    listed: jax.Array  # the indices of the entries that are not 0, and room for one more
    length: jax.Array  # of that list
    settled: jax.Array  # how many of its entries have been, while that is under way
    kept: jax.Array  # how many of those stay on it
    # The last step's features join the arrays only after any settling, since `scale` may be 0.
    recent: Sparse
    recent_error: jax.Array  # αδ
    recent_stays: jax.Array  # in the trace, unless the episode has ended


class Deferring(LearnerState):
    """A state whose first field is `base`, whose `memory` is `scale` and whose `extra` a ledger."""

    __slots__ = ()

    @property
    def weights(self) -> jax.Array:
        stored, owed, paid, *_ = self.extra
        return self[0] + stored.reshape(-1, *[1] * owed.ndim) * (owed - paid)


class Chore(NamedTuple):
    """Work after each step, which is repeated while it `is_due` or, without that, done once."""

    work: Callable[[Any], Any]
    is_due: Callable[[Any], jax.Array] | None = None


def deferring(state: LearnerState, like: Sparse) -> Deferring:
    """`like` has as many entries as a step's features."""
    trace, none = state.memory, jnp.zeros((), jnp.int32)
    # If there is a trace, every entry is listed, and the scale has the first step settle them.
    has_trace, owed = (trace != 0).any(), jnp.zeros_like(state.weights[0])
    scale = jnp.where(has_trace, 2.0**-40, 1).astype(trace.dtype)
    listed = jnp.arange(len(trace) + 1, dtype=jnp.int32), jnp.where(has_trace, len(trace), none)
    sums = trace / scale, owed, jnp.zeros_like(state.weights)
    ledger = Ledger(*sums, *listed, none, none, _typed(like), owed, jnp.bool_(True))
    return Deferring(*state._replace(memory=scale, extra=ledger))


def caught_up(state: PyTree) -> Any:
    """The state in its usual form. Any other state is left as it is."""
    if not isinstance(state, Deferring):
        return state
    trace = state.memory * state.extra.stored
    return LearnerState(*state)._replace(weights=state.weights, memory=trace, extra=None)


def chores(state: PyTree) -> list[Chore]:
    if not isinstance(state, Deferring):
        return []
    return [Chore(_settle_one, _has_unsettled), Chore(_take_in_recent)]


def update(learner: "Incremental", state: Deferring, step: Transition, hyper: Hyper) -> Deferring:
    """The rule's step, for a rule whose one increment is along its trace. The chores finish it."""
    ledger: Ledger = state.extra
    plain = caught_up(state)._replace(memory=Scaled(state.memory))
    ((_, error),), after = learner.propose(plain, step, hyper)
    scale, recent, replaces = after.memory.scale, _typed(after.memory.recent), after.memory.replaces
    if replaces:
        recent = _less_what_it_replaces(recent, scale, ledger.stored)
    ended = step.terminated | step.truncated
    ledger = ledger._replace(
        owed=when(step.valid, lambda owed: owed + scale * error, ledger.owed),
        recent=when(step.valid, lambda _: recent, jax.tree.map(jnp.zeros_like, recent)),
        recent_error=when(step.valid, lambda _: error, jnp.zeros_like(error)),
        recent_stays=jnp.logical_not(ended),
    )
    scale = when(step.valid, lambda _: when(ended, jnp.zeros_like, scale), state.memory)
    after = after.counted(step.valid)._replace(weights=state[0], memory=scale, extra=ledger)
    return Deferring(*after)


def _less_what_it_replaces(recent: Sparse, scale: jax.Array, stored: jax.Array) -> Sparse:
    entries: list[tuple[Any, Any]] = []
    for number, (index, value) in enumerate(recent.entries):
        is_first: Flag = value != 0
        for other, its_value in () if recent.distinct else recent.entries[:number]:
            is_first &= (other != index) | (its_value == 0)
        entries.append((index, value - jnp.where(is_first, scale * row(stored, index), 0)))
    return Sparse(recent.size, tuple(entries), recent.distinct)


def _needs_settling(state: Deferring) -> jax.Array:
    """Whether the sums could lose more than a third of their digits."""
    least, size = jnp.finfo(state.memory.dtype).eps ** (1 / 3), jnp.abs(state.memory)
    return ~((size >= least) & (size <= 1 / least))


def _has_unsettled(state: Deferring) -> jax.Array:
    return _needs_settling(state) & (state.extra.settled < state.extra.length)


def _settle_one(state: Deferring) -> Deferring:
    ledger: Ledger = state.extra
    index = row(ledger.listed, ledger.settled)
    entry = row(ledger.stored, index)
    own = Sparse(len(ledger.stored), ((index, entry),))
    base, residue = added(
        (state[0], state.residue), [Increment(own, ledger.owed - row(ledger.paid, index))]
    )
    # The latest feature gives the trace's unit, below whose rounding an entry changes nothing.
    unit, trace = jnp.abs(ledger.recent.entries[0][1]), state.memory * entry
    stays = ~(jnp.abs(trace) <= jnp.finfo(trace.dtype).eps * unit + _LISTED_ZERO)
    ledger = ledger._replace(
        stored=with_row(ledger.stored, index, jnp.where(stays, trace, 0)),
        paid=with_row(ledger.paid, index, jnp.zeros_like(ledger.owed)),
        listed=with_row(ledger.listed, ledger.kept, index),
        settled=ledger.settled + 1,
        kept=ledger.kept + stays,
    )
    return state._replace(weights=base, residue=residue, extra=ledger)


def _take_in_recent(state: Deferring) -> Deferring:
    ledger: Ledger = state.extra
    was_settled, recent, none = _needs_settling(state), ledger.recent, jnp.zeros((), jnp.int32)
    scale = jnp.where(was_settled, 1, state.memory)
    owed = jnp.where(was_settled, 0, ledger.owed)
    length = jnp.where(was_settled, ledger.kept, ledger.length)

    factor = jnp.where(ledger.recent_stays, 1 / scale, 0)
    stored, paid, listed, changes = ledger.stored, ledger.paid, ledger.listed, []
    for index, value in recent.entries:
        tables = (ledger.stored, ledger.paid) if recent.distinct else (stored, paid)
        old, was_paid = (row(table, index) for table in tables)
        changes.append((index, old * (owed - was_paid) + value * ledger.recent_error))
        new = old + factor * value
        stored = with_row(stored, index, jnp.where((new == 0) & (old != 0), _LISTED_ZERO, new))
        paid, listed = with_row(paid, index, owed), with_row(listed, length, index)
        length += (old == 0) & (new != 0)
    change = Increment(Sparse(recent.size, tuple(changes), recent.distinct), jnp.ones((), float))
    base, residue = added((state[0], state.residue), [change])
    ledger = Ledger(stored, owed, paid, listed, length, none, none, *ledger[7:])
    return state._replace(weights=base, residue=residue, memory=scale, extra=ledger)


def _typed(vector: Sparse) -> Sparse:
    entries = ((jnp.asarray(i, jnp.int32), jnp.asarray(x, float)) for i, x in vector.entries)
    return Sparse(vector.size, tuple(entries), vector.distinct)
