"""One run, as a pure function."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.core import checks, interrupts
from dualtd_jax.core.bits import one_key
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.programs import is_tracing
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.types import PyTree
from dualtd_jax.core.xla import any_in_batch, can_fill_on_host, fill_on_host, on_cpu
from dualtd_jax.exact import control
from dualtd_jax.learners.adapter import LearnerLike
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.state import step_shape
from dualtd_jax.learners.user_code import checked_hyper, signed
from dualtd_jax.problems.problem import Problem
from dualtd_jax.run import scan, threads
from dualtd_jax.run.costs import Load
from dualtd_jax.run.dispatch import (
    closes_over_tracers,
    over_settings_and_keys,
    where_cheapest,
    with_derivative_of,
)
from dualtd_jax.run.divergence import NEVER
from dualtd_jax.run.kernels import traced
from dualtd_jax.run.machine import Device, Machine
from dualtd_jax.run.metrics import Kind, Kinds, read_metrics
from dualtd_jax.run.outputs import Ending, Recording, as_reported, require_good_steps
from dualtd_jax.run.reference import (
    check_discount,
    exact_reference,
    ready_to_run,
    unsolved_reference,
)
from dualtd_jax.run.results import ControlRun, Run
from dualtd_jax.run.task import Reference, Task
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sources.samplers import Sampler, SourceSampler, sampler_of
from dualtd_jax.sources.source import Simulator

# A call of a kernel costs about as much as these steps of one run among many in a scan.
_FEWEST_STEPS_FOR_A_CALL_EACH = 2**14
_BLOCKS_BETWEEN_CHECKS = 16  # for Ctrl-C, in a scan


Loop = Callable[..., PyTree]


@on_any_mesh
def simulate(
    problem: Problem | Simulator,
    learner: LearnerLike,
    hyper: Hyper,
    key: jax.Array,
    episodes: int | None = None,
    max_steps: int = 1000,
    *,
    total_steps: int | None = None,
    state: PyTree = None,
    error: Kind | None = None,
    metrics: Kinds | None = None,
    record_every: int | None = None,
    device: Device = None,
) -> Any:
    """Sample and learn, and record the error after each episode.

    Args:
      problem, learner, hyper: what to learn, how, and with which settings. The problem may be an
        `Environment` or a `Source`.
      key: one JAX key. `jax.random.key(i)` gives seed i of a sweep.
      episodes: how many episodes to run.
      max_steps: where an episode is truncated.
      total_steps: in place of `episodes`, a budget of steps, with up to 1000 errors evenly spaced.
      state: the learner's state to start from. Default: `learner.init()`.
      error: by default "rms", the D-weighted RMS error of the values, √MSVE; "bellman", √MSPBE;
        "unweighted", "max", "limit" or "occupancy"; or a JAX function of
        `(learner, state, hyper, true_values)`. For control, "rms" and "max" are against q*, and
        "regret" is that of the greedy policy. In an environment, "rms" is `monte_carlo_error()`,
        and the default for control is "negative_return", minus `episode_return`.
      metrics: more to record beside the error: a list of such names, or a mapping from your own
        names to names or functions. These functions may return a vector.
      record_every: how many episodes, or steps of `total_steps`, lie between records. The end is
        always recorded.
      device: "cpu" for the CPU's kernel, or "gpu" or one of JAX's accelerators for the scan there.
        Default: whichever is estimated to finish first.

    Returns:
      A `Run`, or for control a `ControlRun`.

    >>> import dualtd_jax as dtd
    >>> problem = dtd.problems.random_mdp(states=10)
    >>> run = simulate(problem, dtd.tabular_td(problem), Hyper(0.9), jax.random.key(0), episodes=20)
    >>> run.error.shape, bool(run.error[-1] < run.initial_error / 2)
    ((20,), True)
    """
    budget = Budget.of(episodes, total_steps, max_steps, record_every)
    learner, measured = ready_to_run(learner, problem, read_metrics(error, metrics))
    has_own_metric = any(metric.is_own for metric in measured.values())
    hyper = checked_hyper(learner, hyper, has_own_metric)
    check_discount(problem, learner, hyper.gamma)
    if step_shape(state):
        raise ValueError("state has parallel streams; pass learner.init(weights=state.weights)")
    sampler = sampler_of(problem, learner.acts)
    prepared: dict[str, Any]
    if isinstance(problem, Simulator):
        run_of = problem, hyper.gamma, budget.max_steps
        prepared = {name: x.on_simulator(name, *run_of) for name, x in measured.items()}
        reference = unsolved_reference(problem, prepared)
    else:  # Its numbers do not matter yet.
        values = np.zeros(problem.policy.size if learner.acts else problem.states)
        own = {name: x.unprepared(name, values) for name, x in measured.items() if x.is_own}
        reference = Reference(values, values, values[0], metrics={"error": None, **own})
        prepared = {name: metric.sized(problem) for name, metric in measured.items()}
    learner = signed(_short_run, learner, hyper, state, reference, own_metric=has_own_metric)
    if is_tracing():
        interrupts.listen()  # This lasts, as the traced program may run at any later time.
    given, machine = (sampler, learner, hyper, one_key(key), state, prepared), Machine.of(device)

    def load() -> Load:
        task = Task(learner, hyper, reference)
        return Load.of_run(task, jax.eval_shape(_untrained, task), budget.most_steps)

    with interrupts.listening(), machine.placing(load, given):
        run, diverged_from = jax.block_until_ready(_simulate(*given, budget, machine))
    if not checks.is_traced(run):
        require_good_steps(np.asarray(diverged_from))
        if isinstance(run, ControlRun) and hyper.gamma == 1:
            control.require_bounded(np.asarray(run.optimal_value))
    return run


@partial(jax.jit, static_argnames=("budget", "machine"))
def _simulate(
    sampler: Sampler,
    learner: Learner,
    hyper: Hyper,
    key: jax.Array,
    state: PyTree,
    metrics: dict[str, Any],  # each a Metric or, on a simulator, already Prepared
    budget: Budget,
    machine: Machine,
) -> tuple[Run | ControlRun, jax.Array]:
    if isinstance(sampler, SourceSampler):
        reference, optimal_value = unsolved_reference(sampler.source, metrics), None
    else:
        given = learner, hyper, metrics, budget.max_steps
        reference, optimal_value = exact_reference(sampler.problem, *given)
    task = Task(learner, hyper, reference)
    first = task.begin(_untrained(task), key)
    task = task.with_scale(first.watch.scale)
    if state is not None:
        first = task.begin(learner.restarted(learner.checked_state(state), hyper))
    recorded, entries = task.record(first)
    already_diverged, initial_error = recorded.watch.too_large, task.error_alone(first)

    shapes = {name: entry.shape for name, entry in entries.items()}
    run: Callable[..., PyTree] = partial(_by_scan, budget, _bounded_loop)
    if not closes_over_tracers(task, first.learned, task.example_step(), sampler):
        recording = Recording(budget, jnp.result_type(float), shapes)
        run = with_derivative_of(run, partial(_fastest, machine, recording))
    series, (diverged_from, *_, learned) = run(sampler, task, first.learned, key)

    diverged_from = jnp.where(already_diverged, 0, diverged_from)
    series, diverged = as_reported(series, diverged_from), diverged_from != NEVER
    final = learner.finalize(learned)
    fields = final, series.pop("error"), initial_error, diverged
    if (problem := sampler.problem) is None or optimal_value is None:
        return Run(*fields, metrics=series), diverged_from
    greedy_value = control.value_of_start(problem, hyper.gamma, task.learner.policy(final, hyper))
    greedy_value = jnp.where(diverged, -jnp.inf, greedy_value)
    return ControlRun(*fields, greedy_value, optimal_value, metrics=series), diverged_from


def _untrained(task: Task) -> PyTree:
    return jax.tree.map(jnp.asarray, task.learner.init_for(task.example_step().transition.state))


def _short_run(learner: Learner, hyper: Hyper, state: PyTree, reference: Reference) -> PyTree:
    """All the users' code that `_simulate` reaches, without the exact solution and the loop."""
    task = Task(learner, hyper, reference)
    untrained = _untrained(task)
    state = untrained if state is None else learner.restarted(learner.checked_state(state), hyper)
    return untrained, task.everything(state, jax.tree.map(jnp.asarray, task.example_step()))


def _fastest(
    machine: Machine,
    recording: Recording,
    sampler: Sampler,
    task: Task,
    state: PyTree,
    key: jax.Array,
) -> PyTree:
    """A kernel if there is one, which a `vmap` over keys or settings calls only once."""
    budget, given = recording.budget, (sampler, task, state, key)
    by_scan = partial(_by_scan, budget, _loop_until_done)
    if machine.insists or not traced.simulator(
        recording, sampler, task.as_batch(), state, key[None]
    ):
        return by_scan(*given)

    def many(
        fewest_steps: int, sampler: Sampler, task: Task, state: PyTree, keys: jax.Array
    ) -> PyTree:
        long = task.settings * len(keys) * budget.most_steps >= fewest_steps
        if long and (kernel := traced.simulator(recording, sampler, task, state, keys)):
            return kernel(sampler, task, state, keys)
        run = partial(by_scan, sampler)
        return scan.over_settings(lambda task: jax.vmap(partial(run, task, state))(keys), task)

    def by_kernel(sampler: Sampler, task: Task, state: PyTree, key: jax.Array) -> PyTree:
        run = over_settings_and_keys(partial(many, 0), partial(many, _FEWEST_STEPS_FOR_A_CALL_EACH))
        return jax.tree.map(lambda x: x[0, 0], run(sampler, task.as_batch(), state, key[None]))

    if not machine.accelerators:
        return by_kernel(*given)
    one = Load.of_run(task, state, budget.most_steps)

    def prefers_scan(runs: int) -> bool:
        load = one._replace(seeds=runs)
        return machine.prefers_scan(load, load.by_cpu_kernel(threads.cores()))

    return where_cheapest(by_kernel, by_scan, prefers_scan)(*given)


def _by_scan(
    budget: Budget, loop: Loop, sampler: Sampler, task: Task, state: PyTree, key: jax.Array
) -> tuple[dict[str, jax.Array], Ending]:
    over_steps: Any = scan.checkpointed_scan if loop is _bounded_loop else lax.scan

    def advance(carry: tuple[jax.Array, scan.Progress]) -> tuple[jax.Array, scan.Progress]:
        return carry[0] + 1, scan.advance(sampler, budget, task, *carry, over_steps)

    def unfinished(carry: tuple[jax.Array, scan.Progress]) -> jax.Array:
        return any_in_batch(carry[1].position.records < budget.records)

    first = jnp.uint32(0), scan.begin(sampler, budget, task, task.begin(state), key)
    _, progress = loop(unfinished, advance, first, budget)
    return progress.series, task.end(progress.state, Ending(diverged_from=0, learned=state))


def _loop_until_done(unfinished: Loop, advance: Loop, carry: PyTree, budget: Budget) -> PyTree:
    if not (on_cpu() and can_fill_on_host() and budget.most_blocks > _BLOCKS_BETWEEN_CHECKS):
        return lax.while_loop(unfinished, advance, carry)

    interruptions = fill_on_host(lambda count: count.fill(interrupts.count()), np.int32(0))

    def check(going: np.ndarray, interruptions: np.ndarray) -> None:
        interrupts.check(int(interruptions))
        going.fill(True)

    def unfinished_and_wanted(carry: PyTree) -> jax.Array:
        going, due = unfinished(carry), any_in_batch(carry[0] % _BLOCKS_BETWEEN_CHECKS == 1)
        return going & lax.cond(
            due, partial(fill_on_host, check, going, interruptions), lambda: going
        )

    return lax.while_loop(unfinished_and_wanted, advance, carry)


def _bounded_loop(unfinished: Loop, advance: Loop, carry: PyTree, budget: Budget) -> PyTree:
    """A loop of known length, which JAX can differentiate."""

    @jax.checkpoint  # A gradient then keeps one state per block, and not one per step.
    def block(carry: PyTree, _: None) -> tuple[PyTree, None]:
        return lax.cond(unfinished(carry), advance, lambda carry: carry, carry), None

    return lax.scan(block, carry, length=budget.most_blocks)[0]
