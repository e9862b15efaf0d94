"""The arguments that every learner takes."""

from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import Hyper, TracelessHyper
from dualtd_jax.core.snapshots import snapshot
from dualtd_jax.core.transition import Transition
from dualtd_jax.learners.incremental import Incremental, Optimizer, Schedule
from dualtd_jax.learners.user_code import signed
from dualtd_jax.rules.rule import Rule
from dualtd_jax.rules.td import TD

Built = TypeVar("Built", bound=Incremental)
Options: TypeAlias = tuple[np.ndarray | None, Rule, Schedule | None, Optimizer | None]


def shared_options(
    weights: ArrayLike | None,
    rule: Rule | None,
    schedule: Schedule | None,
    optimizer: Optimizer | None,
) -> Options:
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


def as_built(learner: Built) -> Built:
    """The learner with a signature of the user's code in it, from tracing a trial step.

    A user's own `jax.jit` consults its cache before any of our functions could sign the learner.
    The trial may fail, for example for lack of an undeclared setting, and is then skipped.
    """
    if not learner.user_code():
        return learner
    hyper = Hyper(0.5, 0.5, 0.5).with_defaults(learner.setting_defaults())
    with suppress(Exception):  # a real error is raised again by the first real step
        # Function features need an observation, so one made-up feature stands in for them.
        probe: Any = (
            learner if learner.state_count() else learner.with_feature_table(np.ones((1, 1)))
        )
        if signature := signed(_first_steps, probe, hyper, Transition(0, 0.0, 0)).signature:
            return learner.with_signature(signature)
    return learner


def _first_steps(learner: Incremental, hyper: Hyper, step: Transition) -> Any:
    state, kinds = learner.init(), (hyper, TracelessHyper.unchecked(**vars(hyper)))
    return state, [learner.update_unchecked(state, step, kind) for kind in kinds]
