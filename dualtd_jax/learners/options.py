"""The arguments that every learner takes."""

from typing import Any

from dualtd_jax import checks
from dualtd_jax.learners.incremental import Schedule
from dualtd_jax.learners.rules import TD, Rule
from dualtd_jax.snapshots import snapshot


def shared_options(
    weights: Any, rule: Rule | None, schedule: Schedule | None
) -> tuple[Any, Rule, Schedule | None]:
    """The fields of `Incremental`, checked."""
    if rule is not None and not isinstance(rule, Rule):
        raise ValueError(f"rule is {rule!r}; pass an instance of a subclass of dtd.Rule")
    if schedule is not None and not callable(schedule):
        raise ValueError(
            f"schedule is {schedule!r}; pass a function of the step count, such as an optax "
            "schedule, and give a constant as step_size"
        )
    start = None if weights is None else checks.finite_array("weights", weights)
    return start, TD() if rule is None else snapshot(rule), schedule
