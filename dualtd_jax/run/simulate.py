"""One run, as a pure function."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.core import checks, interrupts
from dualtd_jax.core.bits import one_key
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.programs import is_tracing
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.xla import any_in_batch, can_fill_on_host, fill_on_host, on_cpu
from dualtd_jax.exact import control
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.state import step_shape
from dualtd_jax.learners.user_code import checked_hyper, signed
from dualtd_jax.problems.pairs import sampled_by_pair
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.run import scan
from dualtd_jax.run.acting import Actor, acts, check_discount, example_step, ready_to_run
from dualtd_jax.run.dispatch import (
    closes_over_tracers,
    over_settings_and_keys,
    with_derivative_of,
)
from dualtd_jax.run.divergence import as_reported
from dualtd_jax.run.kernels import traced
from dualtd_jax.run.metrics import Measure, own_error
from dualtd_jax.run.reference import exact_reference
from dualtd_jax.run.task import Reference, Task
from dualtd_jax.sources import stream
from dualtd_jax.sources.budget import Budget

# A call of a kernel costs about as much as these steps of one run among many in a scan.
_FEWEST_STEPS_FOR_A_CALL_EACH = 2**14
_BLOCKS_BETWEEN_CHECKS = 16  # for Ctrl-C, in a scan


class Run(NamedTuple):
    """What `simulate` returns."""

    state: Any  # finalized
    error: jax.Array  # (records,); +inf from where the run diverged, or where it is not finite
    initial_error: jax.Array
    diverged: jax.Array


class ControlRun(NamedTuple):
    """What `simulate` returns for a learner that chooses its actions."""

    state: Any
    error: jax.Array
    initial_error: jax.Array
    diverged: jax.Array
    greedy_value: jax.Array  # the last greedy policy's return from the start; −inf if diverged
    optimal_value: jax.Array  # an optimal policy's


@on_any_mesh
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
    error: Any = "rms",
    record_every: int | None = None,
) -> Any:
    """Sample and learn, and record the error after each episode.

    Args:
      problem, learner, hyper: what to learn, how, and with which settings.
      key: one JAX key. `jax.random.key(i)` gives seed i of a sweep.
      episodes: how many episodes to run.
      max_steps: where an episode is truncated.
      total_steps: in place of `episodes`, a budget of steps, with up to 1000 errors evenly spaced.
      state: the learner's state to start from. Default: `learner.init()`.
      error: "rms", the D-weighted RMS error of the values; "unweighted", "max", "bellman", "limit"
        or "occupancy"; or a JAX function of `(learner, state, hyper, true_values)`. For
        control, "rms" and "max" are against q*, and "regret" is that of the greedy policy.
      record_every: how many episodes, or steps of `total_steps`, lie between records. The end is
        always recorded.

    Returns:
      A `Run`, or for control a `ControlRun`.

    >>> import dualtd_jax as dtd
    >>> problem = dtd.problems.random_mdp(states=10)
    >>> run = simulate(problem, dtd.tabular_td(problem), Hyper(0.9), jax.random.key(0), episodes=20)
    >>> run.error.shape, bool(run.error[-1] < run.initial_error / 2)
    ((20,), True)
    """
    require_problem(problem)
    budget = Budget.of(episodes, total_steps, max_steps, record_every)
    learner, measure = ready_to_run(learner, problem), Measure.of(error)
    hyper = checked_hyper(learner, hyper, judged := callable(measure.kind))
    check_discount(problem, learner, hyper.gamma)
    measure.check(problem, learner)
    if step_shape(state):
        raise ValueError("state has parallel streams; pass learner.init(weights=state.weights)")
    values = np.zeros(problem.policy.size if acts(learner) else problem.states)
    learner = signed(_whole_run, learner, hyper, state, values, measure, own_error=judged)
    sampled = sampled_by_pair(problem) if acts(learner) else problem
    given = sampled, learner, hyper, one_key(key), state, measure.sized(problem), budget
    if is_tracing():
        interrupts.listen()  # for good, as the program may run at any later time
    with interrupts.listening():
        run = jax.block_until_ready(_simulate(*given))
    if acts(learner) and not checks.is_traced(run) and hyper.gamma == 1:
        control.require_bounded(run.optimal_value)
    return run


@partial(jax.jit, static_argnames="budget")
def _simulate(
    problem: Problem,
    learner: Learner,
    hyper: Hyper,
    key: jax.Array,
    state: Any,
    measure: Measure,
    budget: Budget,
) -> Run | ControlRun:
    untrained = jax.tree.map(jnp.asarray, learner.init())
    reference, optimal_value = exact_reference(problem, learner, hyper, measure, budget.max_steps)
    task = Task(learner, hyper, reference)
    scale, initial_error = task.begin(untrained)
    task = task.with_scale(scale)
    if state is None:
        state, already_diverged = untrained, False
    else:
        state = _restarted(learner, state, hyper)
        reading = task.reading(state)
        initial_error, already_diverged = reading.alone(), reading.too_large

    run: Callable[..., Any] = partial(_by_scan, budget, _bounded_loop)
    if not closes_over_tracers(task, state, example_step(learner)):
        run = with_derivative_of(run, partial(_fastest, budget))
    state, errors = run(problem, task, state, key)

    errors, diverged = as_reported(jnp.where(already_diverged, jnp.inf, errors))
    final = learner.finalize(state)
    if optimal_value is None:
        return Run(final, errors, initial_error, diverged)
    greedy_value = control.value_of_start(problem, hyper.gamma, task.greedy_actions(state))
    greedy_value = jnp.where(diverged, -jnp.inf, greedy_value)
    return ControlRun(final.learned, errors, initial_error, diverged, greedy_value, optimal_value)


def _restarted(learner: Learner, state: Any, hyper: Hyper) -> Any:
    own = learner.original if isinstance(learner, Actor) else learner
    state = own.restarted(own.checked_state(state), hyper)
    return learner.resumed(state) if isinstance(learner, Actor) else state


def _whole_run(learner: Learner, hyper: Hyper, state: Any, values: Any, measure: Measure) -> Any:
    """All the users' code that `_simulate` reaches, without the exact solution and the loop."""
    untrained = jax.tree.map(jnp.asarray, learner.init())
    state = untrained if state is None else _restarted(learner, state, hyper)
    task = Task(learner, hyper, Reference(values, values, values[0]))
    step = jax.tree.map(jnp.asarray, example_step(learner))
    own = callable(measure.kind) and own_error(measure.kind, learner, state, hyper, values)
    return untrained, task.everything(state, step), own


def _fastest(budget: Budget, problem: Problem, task: Task, state: Any, key: jax.Array) -> Any:
    one = problem, task.as_batch(), state, key[None]
    if not (on_cpu() and traced.simulator(budget, *one)):
        return _by_scan(budget, _loop_until_done, problem, task, state, key)

    def many(fewest_steps: int, problem: Problem, task: Task, state: Any, keys: jax.Array) -> Any:
        long = task.settings * len(keys) * budget.most_steps >= fewest_steps
        if long and (kernel := traced.simulator(budget, problem, task, state, keys)):
            return kernel(problem, task, state, keys)
        run = partial(_by_scan, budget, _loop_until_done, problem)
        return scan.over_settings(lambda task: jax.vmap(partial(run, task, state))(keys), task)

    run = over_settings_and_keys(partial(many, 0), partial(many, _FEWEST_STEPS_FOR_A_CALL_EACH))
    return jax.tree.map(lambda leaf: leaf[0, 0], run(*one))


def _by_scan(
    budget: Budget, loop: Callable[..., Any], problem: Problem, task: Task, state: Any, key: Any
) -> tuple[Any, jax.Array]:
    over_steps: Any = scan.in_stretches if loop is _bounded_loop else lax.scan

    def advance(carry: Any) -> Any:
        drawn, state, readings = carry
        if acts(task.learner):
            given = problem, task, stream.block_clock(drawn.blocks, budget), budget
            position, _, *rest = scan.act(*given, drawn.position, state, readings, over_steps)
            return stream.Stream(position, drawn.blocks + 1), *rest
        drawn, block = stream.next_block(problem, drawn, budget)
        block = jax.tree.map(lambda field: field[0], block)
        return drawn, *scan.fold(problem, task, state, readings, block, over_steps)

    def unfinished(carry: Any) -> jax.Array:
        return any_in_batch(carry[0].position.records < budget.records)

    drawn = stream.start(problem, key[None], budget)
    if acts(task.learner):
        drawn = drawn._replace(position=jax.tree.map(lambda field: field[0], drawn.position))
        state = task.arrived(state, drawn.position, None)
    first = drawn, state, scan.no_readings((budget.records,))
    _, state, readings = loop(unfinished, advance, first, budget)
    return state, readings.marked()


def _loop_until_done(unfinished: Any, advance: Any, carry: Any, budget: Budget) -> Any:
    if not (on_cpu() and can_fill_on_host() and budget.most_blocks > _BLOCKS_BETWEEN_CHECKS):
        return lax.while_loop(unfinished, advance, carry)

    interruptions = fill_on_host(lambda count: count.fill(interrupts.count()), np.int32(0))

    def check(going: np.ndarray, interruptions: np.ndarray) -> None:
        interrupts.check(int(interruptions))
        going.fill(True)

    def unfinished_and_wanted(carry: Any) -> jax.Array:
        going, due = unfinished(carry), any_in_batch(carry[0].blocks % _BLOCKS_BETWEEN_CHECKS == 1)
        return going & lax.cond(
            due, partial(fill_on_host, check, going, interruptions), lambda: going
        )

    return lax.while_loop(unfinished_and_wanted, advance, carry)


def _bounded_loop(unfinished: Any, advance: Any, carry: Any, budget: Budget) -> Any:
    @jax.checkpoint  # a gradient then keeps one state per block, not one per step
    def block(carry: Any, _: None) -> tuple[Any, None]:
        return lax.cond(unfinished(carry), advance, lambda carry: carry, carry), None

    return lax.scan(block, carry, length=budget.most_blocks)[0]
