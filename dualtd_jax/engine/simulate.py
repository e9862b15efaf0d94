"""One run, as a pure function."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dualtd_jax import exact
from dualtd_jax.engine.dispatch import closes_over_tracers, with_derivative_of
from dualtd_jax.engine.fold import by_scan, by_segments
from dualtd_jax.engine.task import Reference, Task
from dualtd_jax.fusion import any_in_batch, on_cpu
from dualtd_jax.hyper import Hyper, one_setting
from dualtd_jax.learners.adapter import as_learner
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.sampling import stream
from dualtd_jax.sampling.budget import Budget

_MOST_KEYS_AT_ONCE = 64


class Run(NamedTuple):
    state: Any  # finalized
    error: jax.Array  # (records,); +inf from where the run diverged
    initial_error: jax.Array
    diverged: jax.Array


def simulate(
    problem: Problem,
    learner: Any,
    hyper: Hyper,
    key: jax.Array,
    episodes: int | None = None,
    max_steps: int = 1000,
    *,
    total_steps: int | None = None,
    state: Any = None,
) -> Run:
    """Sample and learn, and record the D-weighted RMS error of the values after each episode.

    Args:
      problem, learner, hyper: what to learn, how, and with which settings.
      key: one JAX key. `jax.random.key(i)` gives seed i of a sweep.
      episodes: how many episodes to run.
      max_steps: where an episode is truncated.
      total_steps: in place of `episodes`, a budget of steps, with up to 1000 errors evenly spaced.
      state: the learner's state to start from. Default: `learner.init()`.

    >>> import dualtd_jax as dtd
    >>> problem = dtd.problems.random_mdp(states=10)
    >>> run = simulate(problem, dtd.tabular_td(problem), Hyper(0.9), jax.random.key(0), episodes=20)
    >>> run.error.shape, bool(run.error[-1] < run.initial_error / 2)
    ((20,), True)
    """
    require_problem(problem)
    budget, hyper = Budget.of(episodes, total_steps, max_steps), one_setting(hyper)
    learner = as_learner(learner).on_states(problem.states)
    learner.check(hyper)
    problem.check_discount(hyper.gamma)
    return _simulate(problem, learner, hyper, stream.one_key(key), state, budget)


@partial(jax.jit, static_argnames="budget")
def _simulate(
    problem: Problem, learner: Learner, hyper: Hyper, key: jax.Array, state: Any, budget: Budget
) -> Run:
    untrained = jax.tree.map(jnp.asarray, learner.init())
    values = jnp.where(problem.reachable, exact.values(problem, hyper.gamma), 0)
    scale = jnp.maximum(jnp.abs(values).max(), jnp.abs(problem.outcomes.reward).max())
    weights = exact.state_distribution(problem, budget.max_steps)
    task = Task(learner, hyper, Reference(values, weights, scale, jnp.zeros(())))
    scale, initial_error = task.begin(untrained)
    task = task.with_scale(scale)
    if state is None:
        state = untrained
    else:
        state = learner.restarted(learner.checked_state(state), hyper)
        initial_error = task.error(state)

    run = partial(_run, budget=budget, loop=_bounded_loop, fast=False)
    if not closes_over_tracers(task, state, stream.decode(problem, jnp.int32(0))):
        fast = partial(_run, budget=budget, loop=_loop_until_done, fast=on_cpu())
        run = with_derivative_of(run, _batched_by_keys(fast) if on_cpu() else fast)  # type: ignore[assignment]
    state, errors = jax.tree.map(lambda leaf: leaf[0], run(problem, task, state, key[None]))

    diverged = jnp.isinf(initial_error) | (lax.cummax(jnp.isinf(errors).astype(jnp.int32)) > 0)
    errors = jnp.where(diverged, jnp.inf, errors)
    return Run(learner.finalize(state), errors, initial_error, diverged[-1])


def _run(
    problem: Problem,
    task: Task,
    state: Any,
    keys: jax.Array,
    *,
    budget: Budget,
    loop: Callable[..., Any],
    fast: bool,
) -> tuple[Any, jax.Array]:
    """The last state and the errors for each row of `keys`."""
    fold = by_segments if fast else jax.vmap(by_scan, (None, None, None, 0, 0, 0))

    def advance(carry: Any) -> Any:
        position, block = stream.next_block(problem, carry[0], budget, fused=fast)
        return position, *fold(problem, budget, task, carry[1], carry[2], block)

    def unfinished(carry: Any) -> jax.Array:
        return any_in_batch(carry[0].records < budget.records)

    states = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(keys), *leaf.shape)), state)
    carry = (stream.start(problem, keys, budget), states, jnp.zeros((len(keys), budget.records)))
    return loop(unfinished, advance, carry, budget)[1:]


def _loop_until_done(unfinished: Any, advance: Any, carry: Any, budget: Budget) -> Any:
    return lax.while_loop(unfinished, advance, carry)


def _bounded_loop(unfinished: Any, advance: Any, carry: Any, budget: Budget) -> Any:
    @jax.checkpoint  # a gradient then keeps one state per block, not one per step
    def block(carry: Any, _: None) -> tuple[Any, None]:
        return lax.cond(unfinished(carry), advance, lambda carry: carry, carry), None

    return lax.scan(block, carry, length=budget.most_blocks)[0]


def _batched_by_keys(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, which under `vmap` samples keys together and takes anything else one at a time."""
    batched = jax.custom_batching.custom_vmap(run)
    in_turn = jax.custom_batching.sequential_vmap(run)

    @batched.def_vmap
    def rule(size: int, mapped: Any, *args: Any) -> tuple[Any, Any]:
        *rest, keys = args
        if any(jax.tree.leaves(mapped[:-1])):
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            results = jax.vmap(in_turn, axes)(*args)
        elif size * keys.shape[1] > _MOST_KEYS_AT_ONCE:
            together = max(_MOST_KEYS_AT_ONCE // keys.shape[1], 1)
            results = lax.map(partial(batched, *rest), keys, batch_size=together)
        else:
            flat = batched(*rest, keys.reshape(-1, 2))
            results = jax.tree.map(lambda x: x.reshape(keys.shape[:2] + x.shape[1:]), flat)
        return results, jax.tree.map(lambda _: True, results)

    return batched
