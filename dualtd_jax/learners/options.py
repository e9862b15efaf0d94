"""The arguments that every learner takes."""

from typing import Any

from dualtd_jax import checks
from dualtd_jax.learners.incremental import Schedule
from dualtd_jax.learners.rules import TD, Rule
from dualtd_jax.snapshots import snapshot


def shared_options(
    weights: Any, rule: Rule | None, schedule: Schedule | None, optimizer: Any
) -> tuple[Any, Rule, Schedule | None, Any]:
    """The fields of `Incremental`, checked."""
    if rule is not None and not isinstance(rule, Rule):
        raise ValueError(
            f"rule is {rule!r}; pass an instance of a subclass of dtd.Rule, such as dtd.TDC()"
        )
    if schedule is not None and not callable(schedule):
        raise ValueError(
            f"schedule is {schedule!r}; pass a function of the step count, such as an optax "
            "schedule, and give a constant as step_size"
        )
    rule = TD() if rule is None else snapshot(rule)
    if optimizer is not None:
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            raise ValueError(f"optimizer is {optimizer!r}; pass one such as optax.adam(0.01)")
        if rule.applies_step_size:
            raise ValueError(
                f"{rule} sizes its own steps; remove the optimizer, or change the rule"
            )
    if schedule is not None and rule.applies_step_size and not rule.reads_step_size:
        raise ValueError(f"{rule} has no step size; remove the schedule")
    start = None if weights is None else checks.finite_array("weights", weights)
    return start, rule, schedule, optimizer
