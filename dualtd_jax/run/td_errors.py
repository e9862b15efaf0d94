"""A learner that notes each step's TD error, so that it takes the same fast paths as any other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from dualtd_jax.core import pytrees
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.vectors import row, with_row
from dualtd_jax.learners.contract import Learner


class Noted(NamedTuple):
    state: Any
    errors: Any


@pytrees.register
@dataclass(frozen=True, eq=False)
class Noting:
    """Its steps come from `timed`."""

    learner: Learner

    @staticmethod
    def timed(steps: Transition) -> Transition:
        times = jnp.arange(len(steps.reward), dtype=jnp.int32)
        return steps._replace(next_action=(steps.next_action, times))

    def user_code(self) -> dict[str, Any]:
        return self.learner.user_code()

    def state_count(self) -> int | None:
        return self.learner.state_count()

    def feature_table(self) -> Any:
        return self.learner.feature_table()

    def checked_state(self, noted: Noted) -> Noted:
        return noted._replace(state=self.learner.checked_state(noted.state))

    def update_unchecked(self, noted: Noted, step: Transition, hyper: Hyper) -> Noted:
        (state, errors), (next_action, time) = noted, step.next_action
        now, then = (self.learner.value(state, x, hyper) for x in (step.state, step.next_state))
        error = step.reward + hyper.gamma * jnp.where(step.terminated, 0, then) - now
        errors = with_row(errors, time, jnp.where(step.valid, error, row(errors, time)))
        step = step._replace(next_action=next_action)
        return Noted(self.learner.update_unchecked(state, step, hyper), errors)
