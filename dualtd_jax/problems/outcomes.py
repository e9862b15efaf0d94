"""Validating a list of outcomes, and giving it a standard order and absorbing terminal states."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.problems.dense import read_terminal, require_an_action
from dualtd_jax.problems.labels import Labels, label_of
from dualtd_jax.problems.reachability import mask_of, reachable
from dualtd_jax.problems.terminal_rewards import refuse_lost_rewards

MOST_PAIRS = 10**8  # state-action pairs, for each of which a policy stores a probability


class Outcomes(NamedTuple):
    """All possible transitions of an MDP, sorted by state. Each field has shape (outcomes,)."""

    state: Any
    action: Any
    next_state: Any
    probability: Any  # given the state and the action
    reward: Any
    terminated: Any

    def where(self, chosen: np.ndarray) -> "Outcomes":
        return Outcomes(*(column[chosen] for column in self))


def read_outcomes(
    columns: Iterable[ArrayLike],
    terminal: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    labels: Labels = Labels(),  # noqa: B008
    actions: int = 1,
) -> tuple[Outcomes, np.ndarray, int, bool]:
    """Validate the columns of `Outcomes` and put them in standard form.

    Returns the outcomes, the mask of terminal states, the number of actions, and whether a hidden
    terminal state was added.
    """
    outcomes = _arrays(columns)
    last_marked = 0 if terminal is None else np.size(terminal) - 1
    states = max(outcomes.state.max(), outcomes.next_state.max(), last_marked) + 1
    states = _count("state", int(states), labels.states)
    actions = _count("action", max(actions, int(outcomes.action.max()) + 1), labels.actions)
    if states * actions > MOST_PAIRS:
        raise ValueError(
            f"{states:,} states and {actions:,} actions make over {MOST_PAIRS:,} pairs; "
            "let the states share their actions' names"
        )
    starts = np.zeros(states, bool)
    if initial is not None and np.shape(initial) == (states,):
        starts = checks.real_array("initial", initial) > 0
    marked, unavailable = read_terminal(terminal, states), _unavailable(outcomes, states, actions)
    possible = outcomes._replace(probability=np.where(unavailable, 0, outcomes.probability))
    terminal = _terminal(possible, marked, starts)
    live = ~terminal[outcomes.state]
    _check_numbers(outcomes.where(live), labels)
    listed = mask_of(outcomes.state[live], states)
    outcomes = _normalized(outcomes.where(live & ~unavailable), actions, labels)
    if (unclear := _may_hold_the_last_reward(possible, marked, terminal)).any():
        refuse_lost_rewards(possible.where(live | unclear), terminal, labels.states)

    dead_ends = ~terminal & ~mask_of(outcomes.state, states)
    require_an_action(dead_ends & listed, labels.states)
    for state in np.flatnonzero(dead_ends)[:1]:
        raise ValueError(
            f"state {label_of(labels.states, state)} has no outcomes; correct its name, list "
            "them, or, if episodes end there, mark the outcomes that lead to it as terminated"
        )
    diverted = outcomes.terminated & ~terminal[outcomes.next_state]
    if hidden := bool(diverted.any()):
        outcomes.next_state[diverted], terminal = states, np.append(terminal, True)
    return _absorbing(outcomes, terminal, actions), terminal, actions, hidden


def _arrays(columns: Iterable[ArrayLike]) -> Outcomes:
    given = dict(zip(Outcomes._fields, columns, strict=False))
    arrays = {name: checks.real_view(name, column) for name, column in given.items()}
    shape = (max((array.size for array in arrays.values() if array.ndim), default=1),)
    if not shape[0]:
        raise ValueError("there are no outcomes; list at least one")
    for name, array in arrays.items():
        if array.ndim:
            checks.require_shape(name, array, shape, "an entry per outcome")
        arrays[name] = np.broadcast_to(array, shape)
    for name in "state", "action", "next_state":
        index = arrays[name]
        whole = (index >= 0) & (index < np.int64(MOST_PAIRS)) & (index == np.floor(index))
        checks.require(whole, name, index, f"pass whole numbers from 0, below {MOST_PAIRS:,}")
        arrays[name] = index.astype(np.int32)
    arrays["terminated"] = checks.mask("terminated", arrays["terminated"], shape, "")
    reals = {name: arrays[name].astype(np.float64) for name in ("probability", "reward")}
    return Outcomes(**arrays | reals)


def _count(kind: str, used: int, labels: np.ndarray | None) -> int:
    if labels is not None and len(labels) < used:
        raise ValueError(f"{kind}_labels has {len(labels)} entries; pass {used}, one per {kind}")
    return used if labels is None else len(labels)


def _unavailable(outcomes: Outcomes, states: int, actions: int) -> np.ndarray:
    """The mask of outcomes whose action is marked as unavailable by a reward of −inf."""
    penalized, possible = np.isneginf(outcomes.reward), outcomes.probability > 0
    if not penalized.any():
        return penalized
    pair = outcomes.state * actions + outcomes.action

    def in_pair(chosen: np.ndarray) -> np.ndarray:
        return mask_of(pair[chosen], states * actions)[pair]

    # A −inf on an outcome of probability 0 counts only if the action has no possible outcome.
    return in_pair(penalized & (possible | ~in_pair(possible)))


def _terminal(outcomes: Outcomes, marked: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The mask of terminal states: those `marked`, and those that episodes only ever end in.

    The outcomes listed for a terminal state are ignored.
    """
    possible = outcomes.where((outcomes.probability > 0) & ~marked[outcomes.state])
    state, _, next_state, _, reward, ends = possible
    among = partial(mask_of, size=len(marked))
    marked = marked | ~(starts | among(outcomes.state) | among(next_state[~ends]))

    def continuing_from(sources: np.ndarray) -> np.ndarray:
        return reachable(sources & ~marked, state[~ends], next_state[~ends]) & ~marked

    ended_in = among(next_state[ends])
    ordinary = continuing_from(starts | ~ended_in)
    # Only outcomes of non-terminal states count here, as a goal's row may lead back to the start.
    entered = among(next_state[ends & ordinary[state]])
    idle = ended_in & ~among(state[(next_state != state) | (reward != 0)])
    terminal = ~continuing_from(ordinary | ~(entered | idle))
    return marked if terminal.all() else terminal


def _may_hold_the_last_reward(
    outcomes: Outcomes, marked: np.ndarray, terminal: np.ndarray
) -> np.ndarray:
    """The mask of terminal states' outcomes whose reward may be meant for reaching the state."""
    state, _, next_state, _, reward, ends = outcomes
    among = partial(mask_of, size=len(marked))
    # A transition flagged as terminating already gives the final reward, unless its reward is 0.
    flagged = ends & (state != next_state)
    entering = flagged & ~terminal[state]
    only_loops = terminal & ~among(state[state != next_state])
    unrewarded = only_loops & ~among(next_state[entering & (reward != 0)])
    return (unrewarded | (marked & ~among(next_state[entering])))[state] & ~flagged


def _check_numbers(outcomes: Outcomes, labels: Labels) -> None:
    _, _, _, probability, reward, _ = outcomes
    refuse = partial(_refuse, outcomes, labels)
    refuse(~(probability >= 0), "the probability", probability, "give a number from 0 to 1")
    cure = "give a finite number, or -inf if the action is not available"
    refuse(~(reward < np.inf) & (probability > 0), "the reward", reward, cure)


def _normalized(outcomes: Outcomes, actions: int, labels: Labels) -> Outcomes:
    """Drop impossible outcomes, and rescale each state and action's probabilities to sum to 1."""
    pair, probability = outcomes.state * actions + outcomes.action, outcomes.probability
    sums = np.bincount(pair, probability)[pair]
    wrong = np.abs(sums - 1) > checks.ROW_SUM_TOLERANCE
    _refuse(outcomes, labels, wrong, "probabilities that sum to", sums, "make them sum to 1")
    return outcomes._replace(probability=probability / sums).where(probability > 0)


def _refuse(
    outcomes: Outcomes, labels: Labels, wrong: np.ndarray, what: str, values: np.ndarray, cure: str
) -> None:
    for at in np.flatnonzero(wrong)[:1]:
        raise ValueError(
            f"in state {label_of(labels.states, outcomes.state[at])}, action "
            f"{label_of(labels.actions, outcomes.action[at])} has {what} {values[at]:.8g}; {cure}"
        )


def _absorbing(outcomes: Outcomes, terminal: np.ndarray, actions: int) -> Outcomes:
    """Add a self-loop for each action of each terminal state, and sort the outcomes."""
    state, action = np.nonzero(np.broadcast_to(terminal[:, None], (len(terminal), actions)))
    loops = np.broadcast_arrays(state, action, state, 1, 0, True)
    columns = zip(outcomes, loops, strict=True)
    outcomes = Outcomes(*(np.concatenate([old, new.astype(old.dtype)]) for old, new in columns))
    outcomes = outcomes._replace(terminated=terminal[outcomes.next_state])
    # Sampled trajectories depend on this order, so it must not depend on the user's row order.
    key = (outcomes.state * np.int64(actions) + outcomes.action) * len(terminal)
    order = np.argsort(key := key + outcomes.next_state, kind="stable")
    if not np.diff(key[order]).all():  # there are ties, which is rare and needs a much slower sort
        order = np.lexsort((outcomes.probability, outcomes.reward, key))
    return outcomes.where(order)
