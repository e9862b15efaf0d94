"""The dual form with bases: the paper's GT(λ)M, equations 4 and 6.

It approximates the discounted visit distributions M by a mixture Σᵢ wᵢΥ⁽ⁱ⁾ of basis matrices. Then
(1−γ)v = MΠr ≈ Γw, where column i of Γ is Υ⁽ⁱ⁾Πr. With Γ as its features, it differs from linear
TD(λ) in three places:

    signal       δ = (1−γ)r + γΓ(s′)·w − Γ(s)·w
    constraint   w ← 𝒫₊(w + αδz),   with the usual trace z ← γλz + Γ(s)
    read-out     v = Γw / (1−γ)

The tabular dual form of equation 3, which learns M itself, is in `tables.py`.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dualtd_jax.core import pytrees
from dualtd_jax.core.bits import Words
from dualtd_jax.core.hyper import Hyper, check_dual_discount
from dualtd_jax.core.labelled import labels_of
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.learners import simplex
from dualtd_jax.learners.incremental import Optimizer, Schedule
from dualtd_jax.learners.linear import Features, Linear, read_features
from dualtd_jax.learners.options import as_built, shared_options
from dualtd_jax.learners.state import LearnerState
from dualtd_jax.rules.rule import Rule


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class DualLinear(Linear):
    project: simplex.Timing = field(metadata=pytrees.STATIC)

    is_dual = True
    stored_name = "DualLinear"

    def initial_weights(self, observation: PyTree, bits: Words) -> jax.Array:
        zeros = super().initial_weights(observation, bits)
        return zeros + 1 / len(zeros)

    def signal(self, state: LearnerState, step: Transition, hyper: Hyper) -> jax.Array:
        return (1 - hyper.gamma) * step.reward

    def constrain(self, state: LearnerState, step: Transition) -> LearnerState:
        return simplex.projected_if_due(self.project, state, step)

    def read_out(self, estimate: jax.Array, state: LearnerState, hyper: Hyper) -> jax.Array:
        self.check_discount(hyper)
        return estimate / (1 - hyper.gamma)

    # The rest is bookkeeping for the projection's timing, for divergence and for storage.

    def finalize(self, state: LearnerState) -> LearnerState:
        return simplex.projected(state) if self.project == "end" else state

    def constrain_streams(self, state: LearnerState, steps: Transition) -> LearnerState:
        return self.constrain(state, simplex.as_one_step(steps))

    @property
    def stays_on_simplex(self) -> bool:
        return self.project not in (None, "end")

    def initial_extra(self, weights: jax.Array) -> simplex.Projections:
        return simplex.Projections.none_yet(weights)

    def check_discount(self, hyper: Hyper) -> None:
        check_dual_discount(hyper.gamma)

    def stored_attributes(self) -> dict[str, object] | None:
        attributes = super().stored_attributes()
        return attributes and attributes | {"project": self.project}

    def _largest_weights(self, state: LearnerState) -> jax.Array:
        return jnp.maximum(jnp.abs(state.weights), state.extra.peak)


def dual_td(
    features: Features,
    project: simplex.Timing = "step",
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: Optimizer | None = None,
    weights: ArrayLike | None = None,
) -> DualLinear:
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
    project = simplex.checked_timing(project)
    options = shared_options(weights, rule, schedule, optimizer)
    labels = labels_of(features)
    return as_built(DualLinear(*options, *read_features(features), project, state_labels=labels))
