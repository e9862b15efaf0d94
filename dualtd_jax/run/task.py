"""One run as pure functions: how it begins, takes a step, makes a record and ends.

The scan, the CPU's kernels and the GPU's kernel are only schedules for calling these.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core.bits import NO_BITS, Words
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Array, Flag, PyTree, Scalar
from dualtd_jax.core.xla import full_precision
from dualtd_jax.learners.agent import Choice
from dualtd_jax.run.distances import Prepared, root_of_squares
from dualtd_jax.run.divergence import NEVER, Watch
from dualtd_jax.run.episodes import Episodes
from dualtd_jax.run.outputs import BAD_ACTION, BAD_POLICY, BAD_STEP, Ending
from dualtd_jax.run.unsolved import Vetting
from dualtd_jax.sources import walk


class Step(NamedTuple):
    """What a source gives a run."""

    transition: Transition
    due: Any = False  # whether a record follows the step
    eventful: Any = True  # if not, the step is valid, ends no episode and has no record
    bits: Words | None = None  # with which a learner that acts chooses its next action


class RunState(NamedTuple):
    """What changes during a run. The last four fields are for learners that act."""

    learned: PyTree  # the learner's state
    watch: Any = None  # a Watch, in a run that makes records
    vetting: Any = None  # a Vetting, on a user's source
    choice: Any = None  # the Choice that the next step takes
    cache: PyTree = None
    episodes: Any = None
    chose_badly: Any = None  # whether a user's code has chosen an action that is not offered


class Reference(NamedTuple):
    """The exact solution that a run is compared with. A user's source has only a `probe`."""

    values: Any  # v, or q* by pair
    weights: Any  # the distribution D that weights the RMS error
    scale: Any  # the largest true value or reward
    floor: Any = 0.0  # the part of the RMS error that no weights can remove
    features: Any = None  # to read the estimate through, in place of the learner's own
    # What is recorded, by name. None stands for the RMS error.
    metrics: dict[str, Prepared | None] = {"error": None}  # noqa: RUF012
    probe: Any = None  # an observation, (1, ...), at which the size of the estimates is watched
    probability: Any = None  # any number, if the source's steps have their actions' probabilities


class Task(NamedTuple):
    """What stays the same through a run."""

    learner: Any  # a Learner
    hyper: Hyper
    reference: Any = None  # a Reference, unless the run is on a log

    @property
    def acts(self) -> bool:
        """Whether the learner chooses the run's actions. On a log, the actions are given."""
        return self.learner.acts and self.reference is not None

    @property
    def shares_trajectory(self) -> bool:
        """Runs that act cannot, and the events of a user's source may be too large for a block."""
        return not self.acts and self.reference.probe is None

    @property
    def settings(self) -> int:
        """In a batch's task, how many settings there are."""
        return max(leaf.shape[-1] for leaf in jax.tree.leaves((self.hyper, self.reference)))

    @property
    def has_own_metric(self) -> bool:
        metrics = self.reference.metrics.values() if self.reference else ()
        return any(metric and metric.is_own for metric in metrics)

    def map_settings(self, function: Callable[[Array], object]) -> "Task":
        """Apply a function to each array that, in a batch's task, ends in an axis of settings."""
        return Task(self.learner, *jax.tree.map(function, (self.hyper, self.reference)))

    def as_batch(self) -> "Task":
        """One run's task, as that of a batch with one setting."""
        return self.map_settings(lambda x: x[..., None])

    def begin(self, learned: PyTree, key: jax.Array | None = None) -> RunState:
        """A run's first state.

        Without a key, the run continues an earlier one. Its learner has then been seeded already,
        and its scale is the reference's.
        """
        if self.reference is None:
            return RunState(learned)
        size: Scalar = 0.0
        if key is not None:
            learned = _typed_like(learned, self.learner.seeded(learned, walk.learner_bits(key)))
            size = self._size(learned)
        vetting = None if self.reference.probe is None else Vetting.begin()
        state = RunState(learned, Watch.begin(self.reference.scale, size), vetting)
        if not self.acts:
            return state
        # The first action waits for the first state, so for now only its type matters.
        choice = jax.eval_shape(
            self._choose, learned, self.example_step().transition.state, NO_BITS
        )
        return state._replace(
            choice=jax.tree.map(jnp.zeros_like, choice),
            cache=self.learner.first_cache(learned),
            episodes=Episodes.begin(),
            chose_badly=None if choice.is_valid is None else jnp.bool_(False),
        )

    def begin_episode(self, state: RunState, observation: jax.Array, bits: Words) -> RunState:
        """The state of a learner that acts, with an episode's first action."""
        return state._replace(choice=self._choose(state.learned, observation, bits))

    def step(self, state: RunState, step: Step) -> RunState:
        if state.vetting is not None:
            vetting = state.vetting.after(step.transition, self.learner.state_count())
            state = state._replace(vetting=vetting)
        if not self.acts:
            return state._replace(learned=self.update(state.learned, step.transition))
        action, probability, is_valid = state.choice
        taken = step.transition._replace(
            action=action, target_probability=None, behavior_probability=probability
        )
        with full_precision():
            learned, cache, choice = self.learner.choose_and_update(
                state.learned, state.cache, taken, step.bits, self.hyper
            )
        chose_badly = None if is_valid is None else state.chose_badly | (taken.valid & ~is_valid)
        episodes = state.episodes.after(taken)
        return _typed_like(
            state,
            RunState(learned, state.watch, state.vetting, choice, cache, episodes, chose_badly),
        )

    def update(self, learned: PyTree, transition: Transition) -> PyTree:
        with full_precision():
            moved = self.learner.update_unchecked(learned, transition, self.hyper)
        return _typed_like(learned, moved)

    def td_error(self, learned: PyTree, step: Transition) -> jax.Array:
        """r + γv(s′) − v(s) before the step's update, or 0 for padding."""
        now, then = (
            self.learner.value(learned, x, self.hyper) for x in (step.state, step.next_state)
        )
        error = step.reward + self.hyper.gamma * jnp.where(step.terminated, 0, then) - now
        return jnp.where(step.valid, error, 0).astype(float)

    def record(self, state: RunState, due: Flag = True) -> tuple[RunState, dict[str, jax.Array]]:
        """The state after a record, if one is due, and each series' entry by name."""
        watch = state.watch
        if state.vetting is not None:
            watch = watch._replace(scale=jnp.maximum(watch.scale, state.vetting.largest_reward))
        entries = self._metrics(state, watch.scale)
        state = state._replace(watch=watch.after(self._size(state.learned), due))
        if not self.acts:
            return state, entries
        episodes, means = state.episodes.recorded(due)
        return state._replace(episodes=episodes), entries | means

    def error_alone(self, state: RunState) -> jax.Array:
        """The error of a state that no record has seen, or +inf if it is too large."""
        state, entries = self.record(state)
        return jnp.where(state.watch.too_large, jnp.inf, entries["error"])

    def end(self, state: RunState, wanted: Ending) -> Ending:
        """What the run leaves behind, in those fields of `wanted` that are not None."""
        ending = Ending(learned=None if wanted.learned is None else state.learned)
        if wanted.diverged_from is None:
            return ending
        diverged_from, final = state.watch.diverged_from, self.learner.finalize(state.learned)
        if state.chose_badly is not None:  # A run that has diverged may choose anything.
            at_fault = state.chose_badly & (diverged_from == NEVER)
            diverged_from = jnp.where(at_fault, BAD_ACTION, diverged_from)
        if state.vetting is not None:
            diverged_from = jnp.where(state.vetting.has_ratios, diverged_from, BAD_POLICY)
            diverged_from = jnp.where(state.vetting.is_sound, diverged_from, BAD_STEP)
        if wanted.greedy_actions is not None:
            ending = ending._replace(greedy_actions=self.learner.policy(final, self.hyper))
        if wanted.weights is not None:
            ending = ending._replace(weights=_padded(final.weights, wanted.weights.shape[-1]))
        return ending._replace(diverged_from=diverged_from)

    def everything(self, learned: PyTree, step: Step) -> PyTree:
        """A run of one step, which reaches all the users' code that a longer run does."""
        state = self.step(self.begin(learned, jnp.zeros(2, jnp.uint32)), step)
        if self.reference is None:
            return state
        has_policy = self.acts and self.reference.probe is None
        greedy = self.learner.policy(state.learned, self.hyper) if has_policy else None
        return self.record(state), self.learner.finalize(state.learned), greedy

    def example_step(self) -> Step:
        """A step with the fields and shapes that the run's steps have, for tracing the learner."""
        probe, has_policy = self.reference.probe, self.reference.probability is not None
        return example_step(self.acts, None if probe is None else probe[0], has_policy)

    def with_scale(self, scale: jax.Array) -> "Task":
        return self._replace(reference=self.reference._replace(scale=scale))

    def _size(self, learned: PyTree) -> jax.Array:
        with full_precision():
            if self.reference.probe is None:
                return self.learner.magnitude(learned, self.hyper)
            return self.learner.magnitude_at(learned, self.reference.probe, self.hyper)

    def _choose(self, learned: PyTree, observation: jax.Array, bits: Words) -> Choice:
        with full_precision():
            return self.learner.choose(learned, observation, bits, self.hyper)

    def _metrics(self, state: RunState, scale: jax.Array) -> dict[str, jax.Array]:
        """Each metric as it would be if the experiment ended now."""
        learner, hyper, found = self.learner, self.hyper, {}
        with full_precision():
            final = learner.finalize(state.learned)
            for name, metric in self.reference.metrics.items():
                if metric is None:
                    found[name] = self._rms_error(final, scale)
                elif metric.of_episodes:
                    found[name] = metric.measure(state.episodes)
                else:
                    found[name] = metric.measure(metric.numbers, learner, final, hyper, scale)
        # In results, an error of NaN means that the run was not made.
        found["error"] = jnp.where(jnp.isfinite(found["error"]), found["error"], jnp.inf)
        return {name: x.astype(float) for name, x in found.items()}

    def _rms_error(self, final: PyTree, scale: jax.Array) -> jax.Array:
        values, weights, _, floor, features, *_ = self.reference
        reader = self.learner if features is None else self.learner.with_feature_table(features)
        estimate = reader.estimates(final, self.hyper)
        if estimate.shape != values.shape:
            raise ValueError(
                f"learner.values returned shape {estimate.shape}; "
                f"return {values.shape}, a value for each of the problem's states"
            )
        return root_of_squares(estimate - values, weights, scale, floor)


def example_step(acts: bool, observation: Array | None = None, has_policy: bool = False) -> Step:
    """A step like a problem's or, given one of its observations, like a user's source's."""
    step = Transition(0, 0.0, 0, action=0, target_probability=1.0, behavior_probability=1.0)
    if observation is not None:
        step = step._replace(state=observation, next_state=observation)
        if acts or not has_policy:
            step = Transition(observation, 0.0, observation, action=0 if acts else None)
    return Step(step, bits=NO_BITS if acts else None)


def _typed_like(old: PyTree, new: PyTree) -> PyTree:
    """A loop needs its state to keep its types, and users' code may promote them."""
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new, old)


def _padded(weights: PyTree, width: int) -> jax.Array:
    parts = [leaf.ravel().astype(float) for leaf in jax.tree.leaves(weights)]
    if missing := width - sum(map(len, parts)):
        parts.append(jnp.full(missing, jnp.nan, float))
    return jnp.concatenate(parts)
