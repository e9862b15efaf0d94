"""Learners with a weight per feature: the paper's GT(λ)v and GT(λ)M."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.hyper import Hyper, check_dual_discount
from dualtd_jax.core.labelled import labels_of
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.vectors import row, rows, when
from dualtd_jax.core.xla import full_precision
from dualtd_jax.learners.adapter import as_pytree
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.incremental import Incremental, Schedule
from dualtd_jax.learners.options import as_built, shared_options
from dualtd_jax.learners.projections import onto_simplex
from dualtd_jax.learners.state import LearnerState
from dualtd_jax.rules.rule import Rule
from dualtd_jax.rules.step_sizes import for_features
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.validation import checked_entry


def td(
    features: Any,
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: Any = None,
    weights: Any = None,
) -> "Linear":
    """Learn w so that φw approximates v (equations 2 and 5).

    Args:
      features: φ, as (S, k) or as a JAX function from one observation to (k,).
      schedule: an optax schedule, which multiplies the step size. It counts updates from 0.
      rule: the update rule. Default: TD(λ).
      optimizer: an optax optimiser in place of the plain step. A step size multiplies its updates.
      weights: where to start, (k,). Default: 0.

    >>> learner, hyper = td([[1.0], [2.0]]), Hyper(gamma=0.9, lam=0.5, step_size=0.5)
    >>> state = learner.update(learner.init(), Transition(0, reward=1, next_state=1), hyper)
    >>> learner.values(state, hyper).tolist()
    [0.5, 1.0]
    """
    options = shared_options(weights, rule, schedule, optimizer)
    return as_built(Linear(*options, *_read_features(features), state_labels=labels_of(features)))


def dual_td(
    features: Any,
    project: str | int | None = "step",
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: Any = None,
    weights: Any = None,
) -> "DualLinear":
    """Learn w on the simplex so that Γw approximates (1−γ)v (equations 4 and 6).

    Args:
      features: Γ, from `dual_features` or as a function of one observation.
      project: when to project onto the simplex: every "step", every so many steps, at the end of
        each "episode", at the "end" of the experiment (in `finalize`), or never (None).

    The weights start at 1/k. The other arguments are those of `td`.

    >>> learner, hyper = dual_td([[1.0, 0.0]]), Hyper(gamma=0.5, step_size=1.0)
    >>> learner.update(learner.init(), Transition(0, 1.5, 0), hyper).weights.tolist()
    [0.75, 0.25]
    """
    project = checked_timing(project)
    options = shared_options(weights, rule, schedule, optimizer)
    labels = labels_of(features)
    return as_built(DualLinear(*options, *_read_features(features), project, state_labels=labels))


def checked_timing(project: Any) -> str | int | None:
    if isinstance(project, str):
        if project not in ("step", "episode", "end"):
            raise ValueError(
                f"project is {project!r}; pass 'step', 'episode', 'end', a number of steps or None"
            )
    elif project is not None:
        project = checks.whole_number("project", project)
    return project


def _read_features(features: Any) -> tuple[Any, Any]:
    if callable(features):
        return as_pytree(features), None
    features = checks.finite_array("features", features)
    if features.ndim != 2 or 0 in features.shape:
        raise ValueError(
            f"features has shape {features.shape}; pass (S, k), a row of features per state"
        )
    return features, abs(features).max(0)


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class Linear(Incremental):
    features: Any
    extent: Any  # each feature's largest size, or None for a function
    state_labels: Any = field(default=None, kw_only=True, metadata=pytrees.UNSEEN)

    stored_name = "Linear"

    def _stored_attributes(self) -> dict[str, object] | None:
        if callable(self.features):
            return None
        return {"features": self.features, "extent": self.extent}

    @property
    def _default_step(self) -> Any:
        return for_features(self.rule, self._on_simplex)

    @property
    def _on_simplex(self) -> bool:
        return False

    def state_count(self) -> int | None:
        return None if callable(self.features) else self.features.shape[-2]

    def check_log(self, log: Log) -> None:
        log.require_labels(self.state_labels)

    def on_states(self, states: int) -> Learner:
        if not callable(self.features):
            return super().on_states(states)
        return self.tabulated(jnp.arange(states))

    def tabulated(self, observations: Any) -> Learner:
        """The learner whose states are these observations of its function features."""
        with full_precision():
            table, extent = _read_features(jax.vmap(self._features)(observations))
        return replace(self, features=table, extent=extent)

    def feature_table(self) -> Any:
        return None if callable(self.features) else self.features

    def with_feature_table(self, features: Any) -> Learner:
        return replace(self, features=features)

    def values(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        if callable(self.features):
            raise ValueError(
                "features is a function, so the learner has no list of states; "
                "use learner.value(state, observation, hyper), with jax.vmap for many"
            )
        return self._read_out(self.features, state.weights, hyper)

    def value(self, state: LearnerState, observation: Any, hyper: Hyper) -> jax.Array:
        if callable(self.features):
            return self._read_out(self._features(observation), state.weights, hyper)
        return self._read_out(checked_entry(self.features, observation), state.weights, hyper)

    def block_values(self, state: LearnerState, first: Any, count: int, hyper: Hyper) -> jax.Array:
        return self._read_out(rows(self.features, first, count), state.weights, hyper)

    def magnitude(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        bound = self._read_out(self.extent, self._largest_weights(state), hyper)
        return jnp.maximum(bound, self._as_values(state.peak_error / 2, hyper))

    def magnitude_at(self, state: LearnerState, observations: Any, hyper: Hyper) -> jax.Array:
        return (self.tabulated(observations) if callable(self.features) else self).magnitude(
            state, hyper
        )

    def _extent(self) -> Any:
        return self.extent

    def _largest_weights(self, state: LearnerState) -> jax.Array:
        return jnp.abs(state.weights)

    def _read_out(self, features: Any, weights: jax.Array, hyper: Hyper) -> jax.Array:
        total = jnp.matmul(jnp.asarray(features, weights.dtype), weights, precision="highest")
        return self._as_values(total, hyper)

    def _as_values(self, estimate: jax.Array, hyper: Hyper) -> jax.Array:
        return estimate

    def _weights_shape(self) -> tuple[int, ...] | None:
        return None if callable(self.features) else self.features.shape[-1:]

    def _default_weights(self, observation: Any) -> jax.Array:
        if not callable(self.features):
            return jnp.zeros(self.features.shape[-1])
        if observation is None:
            raise ValueError("features is a function; pass an example as init(observation=...)")
        return jnp.zeros(jax.eval_shape(self._features, observation).shape)

    def _features(self, observation: Any) -> jax.Array:
        if not callable(self.features):
            return row(jnp.asarray(self.features, float), observation)
        features = jnp.asarray(self.features(observation), float)
        if features.ndim != 1:
            raise ValueError(f"features returned shape {features.shape}; return a vector, (k,)")
        return features


class Projections(NamedTuple):
    """The dual learner's `state.extra`."""

    peak: jax.Array  # the largest |w| that a projection has been given
    steps_since: jax.Array


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class DualLinear(Linear):
    project: str | int | None = field(metadata=pytrees.STATIC)

    is_dual = True
    stored_name = "DualLinear"

    def _stored_attributes(self) -> dict[str, object] | None:
        attributes = super()._stored_attributes()
        return attributes and attributes | {"project": self.project}

    def _check_discount(self, hyper: Hyper) -> None:
        check_dual_discount(hyper.gamma)

    def finalize(self, state: LearnerState) -> LearnerState:
        return _projected(state) if self.project == "end" else state

    def after_steps(self, state: LearnerState, steps: Transition) -> LearnerState:
        ended = ((steps.terminated | steps.truncated) & steps.valid).any()
        return self._after_step(state, Transition(0, 0, 0, ended, valid=steps.valid.any()))

    @property
    def _on_simplex(self) -> bool:
        return self.project not in (None, "end")

    def _largest_weights(self, state: LearnerState) -> jax.Array:
        return jnp.maximum(jnp.abs(state.weights), state.extra.peak)

    def _as_values(self, estimate: jax.Array, hyper: Hyper) -> jax.Array:
        self._check_discount(hyper)
        return estimate / (1 - hyper.gamma)

    def _default_weights(self, observation: Any) -> jax.Array:
        zeros = super()._default_weights(observation)
        return zeros + 1 / len(zeros)

    def _signal(self, state: LearnerState, step: Transition, hyper: Hyper) -> jax.Array:
        return (1 - hyper.gamma) * step.reward

    def _init_extra(self, weights: jax.Array) -> Projections:
        return Projections(jnp.zeros((), weights.dtype), jnp.zeros((), jnp.int32))

    def _after_step(self, state: LearnerState, step: Transition) -> LearnerState:
        due: Any = self.project == "step"
        if self.project == "episode":
            due = step.terminated | step.truncated
        elif isinstance(self.project, int):
            since = when(step.valid, lambda since: since + 1, state.extra.steps_since)
            due = since == self.project
            state = state._replace(extra=state.extra._replace(steps_since=jnp.where(due, 0, since)))
            return jax.lax.cond(due & step.valid, _projected, lambda state: state, state)
        return when(due & step.valid, _projected, state)


def _projected(state: LearnerState) -> LearnerState:
    weights, largest = onto_simplex(state.weights)
    peak = jnp.where(largest > state.extra.peak, largest, state.extra.peak)  # a NaN is in weights
    residue = state.residue
    if residue is not None:
        # The weights that stay positive should all move alike; any difference is rounding.
        positive, moved = weights > 0, state.weights - weights
        common = jnp.where(positive, moved, 0).sum() / positive.astype(weights.dtype).sum()
        residue = jnp.where(positive, residue + (moved - common), 0)
    return state._replace(weights=weights, residue=residue, extra=state.extra._replace(peak=peak))
