"""Trajectories for the numba peers: alias tables and a counter-based generator."""

from functools import cache

import numba
import numpy as np

from peers.model import Model, in_rows

u64 = np.uint64
inline = numba.njit(inline="always", fastmath=True)


@cache
def alias_tables(model: Model, real: type) -> tuple[np.ndarray, ...]:
    """Walker's tables over outcomes, one row per state; then the starts and terminal states."""
    # Narrow numbers keep the tables in cache, so outcomes name their reward in place of holding it.
    rewards, paid = np.unique(model.reward, return_inverse=True)
    narrow = np.uint16 if max(model.states, len(rewards)) <= 2**16 else np.uint32
    mass, state, paid = in_rows(model.state, model.chance, model.next_state, paid)
    rows, width = np.arange(len(mass)), mass.shape[1]
    mass *= width
    accept, outcome = np.empty_like(mass), np.empty((*mass.shape, 2), int)
    for _ in range(width):  # the poorest open slot of each row is topped up from the richest
        poor, rich = np.nanargmin(mass, 1), np.nanargmax(mass, 1)
        accept[rows, poor], outcome[rows, poor] = mass[rows, poor], np.stack([poor, rich], 1)
        mass[rows, rich] -= 1 - mass[rows, poor]
        mass[rows, poor] = np.nan
    threshold = np.clip(accept * 2**32, 0, 2**32 - 1).astype(np.uint32)
    state, paid = (x[rows[:, None, None], outcome].astype(narrow) for x in (state, paid))
    if narrow is np.uint32:  # far larger than the cache, so a slot's fields should share a line
        slots = np.dstack([threshold, state, paid])
        threshold, state, paid = slots[..., 0], slots[..., 1:3], slots[..., 3:]
    return threshold, state, paid, rewards.astype(real), model.starts, model.terminal


@inline
def bits(seed, counter):
    x = (u64(seed) << u64(40) | u64(counter)) * u64(0x9E3779B97F4A7C15)
    x = (x ^ x >> u64(30)) * u64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> u64(27)) * u64(0x94D049BB133111EB)
    return x ^ x >> u64(31)


@inline
def _below(word, count):
    return (word >> u64(32)) * u64(count) >> u64(32)


@inline
def start(starts, seed, episode):
    return u64(starts[_below(bits(seed + 2**20, episode), len(starts))])


@inline
def step(threshold, state, paid, rewards, seed, counter, s):
    """The reward and the next state."""
    x = bits(seed, counter)
    i = _below(x, threshold.shape[1])
    side = u64(np.uint32(x) >= threshold[s, i])
    return rewards[paid[s, i, side]], u64(state[s, i, side])
