"""Making compiled code follow what users' rules, learners and functions compute.

Before a call reaches a cache, we trace the user's code and put the program's signature in the
learner's pytree structure. Every cache then tells apart learners that compute different things.
"""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import jax
import numpy as np

from dualtd_jax.core import programs
from dualtd_jax.core.hyper import Hyper, one_setting, unread_setting
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.types import PyTree
from dualtd_jax.learners.contract import Learner, inside_users_learner

Signed = TypeVar("Signed", bound=Learner)


def checked_hyper(learner: Learner, hyper: Hyper, own_metric: bool = False) -> Hyper:
    """One run's settings. Users' code may read undeclared ones, which `signed` then checks."""
    declared = learner.setting_defaults()
    may_read_more = not declared and (own_metric or bool(learner.user_code()))
    hyper = one_setting(hyper, declared, may_read_more or inside_users_learner.get())
    learner.check(hyper)
    return hyper


def signed(
    run: Callable[..., PyTree],
    learner: Signed,
    hyper: Hyper,
    *args: PyTree,
    own_metric: bool = False,
) -> Signed:
    """The learner with the signature of `run(learner, hyper, *args)`, if that has users' code."""
    code = learner.user_code()
    if not code and not own_metric:
        return learner
    if jax.config.values["jax_disable_jit"]:  # the user is debugging, and the code may not trace
        return learner.with_signature(uuid.uuid4().hex)
    if not inside_users_learner.get():
        _require_read(run, learner, hyper, args)
    if list(code) == ["schedule"] and not own_metric:  # far quicker to trace than a whole step
        program = programs.trace(partial(isolated, code["schedule"]), np.int32(0))
    else:
        program = programs.trace(run, learner, hyper, *args)
    return learner.with_signature(programs.signature(program))


def jit_signed(run: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jax.jit` of `run(learner, hyper, *args)`, for a method that Python loops call at each step.

    Tracing takes far longer than a step, so such a loop traces each learner once.
    """
    compiled = jax.jit(run)
    known = WeakKeyDictionary[Learner, dict[Any, Learner]]()

    @wraps(run)
    def call(learner: Learner, *args: PyTree) -> Any:
        if not learner.user_code() or programs.is_tracing():
            return compiled(signed(run, learner, *args), *args)
        leaves, structure = jax.tree.flatten(args)
        by_shape = known.setdefault(learner, {})
        if (key := (structure, jax.enable_x64.value, *map(jax.typeof, leaves))) not in by_shape:
            by_shape[key] = signed(run, learner, *args)
        return compiled(by_shape[key], *args)

    return call


def _require_read(
    run: Callable[..., PyTree], learner: Learner, hyper: Hyper, args: tuple[PyTree, ...]
) -> None:
    """Refuse an undeclared setting that the code reads neither in a step nor for its values."""
    declared = learner.setting_defaults()
    unread = hyper.undeclared(declared)
    for kind in hyper, hyper.with_traces():
        unread = [name for name in unread if not _reads(run, learner, kind, args, name)]
    with suppress(Exception):  # a learner of observations has no list of values
        unread = [name for name in unread if not _reads(_values, learner, hyper, (), name)]
    if unread:
        raise unread_setting(unread[0], declared)


def _values(learner: Learner, hyper: Hyper) -> jax.Array:
    return learner.values(learner.init(), hyper)


def _reads(
    run: Callable[..., PyTree], learner: Learner, hyper: Hyper, args: tuple[PyTree, ...], name: str
) -> bool:
    def given(setting: PyTree, learner: Learner, hyper: Hyper, *args: PyTree) -> Any:
        return run(learner, hyper.unchecked(**vars(hyper) | {name: setting}), *args)

    setting = getattr(hyper, name)
    used = programs.used_inputs(programs.trace(given, setting, learner, hyper, *args))
    return setting is None or any(used[: len(jax.tree.leaves(setting))])
