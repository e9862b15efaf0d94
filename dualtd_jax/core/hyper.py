"""Hyperparameters: the settings of a run, which a sweep varies."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks

BASIC_SETTINGS = "gamma", "lam", "step_size"
# Other names that people give the basic settings.
_OTHER_NAMES = {
    **dict.fromkeys(["gamma", "γ", "discount", "discountfactor"], "gamma"),
    **dict.fromkeys(["lam", "λ", "lambda", "lambd", "lamb", "lamda", "lmbda"], "lam"),
    **dict.fromkeys(["stepsize", "stepsizes", "α", "alpha", "lr", "learningrate"], "step_size"),
}


@jax.tree_util.register_pytree_node_class
class Hyper:
    """A learner's hyperparameters, or "settings", as an immutable pytree of numbers.

    Args:
      gamma: the discount γ, in [0, 1].
      lam: the trace decay λ, in [0, 1]. A 0 that is not traced skips the eligibility trace.
      step_size: the base step size α, which the schedule scales. Default: the learner's own.
      **extra: a rule's other settings, read as attributes. An unused one raises an error.

    >>> Hyper(gamma=0.9, lam=0.5, beta=2.0).replace(step_size=0.1)
    Hyper(gamma=0.9, lam=0.5, step_size=0.1, beta=2.0)
    """

    gamma: Any
    lam: Any
    step_size: Any
    traceless = False  # whether an update may skip the eligibility trace
    _is_gentle = False  # whether, besides, αρ is known to be at most 1

    def __init__(
        self,
        gamma: ArrayLike | None,
        lam: ArrayLike | None = 0.0,
        step_size: ArrayLike | None = None,
        **extra: ArrayLike | None,
    ) -> None:
        for name in extra:
            if meant := meant_setting(name):
                raise ValueError(f"{name} is not a setting; pass it as {meant}")
        # None is let through so that a Hyper can describe the `in_axes` of `jax.vmap`.
        for name, value in [("gamma", gamma), ("lam", lam)]:
            if value is not None:
                check_unit_interval(name, value)
        if step_size is not None:
            check_step_size(step_size)
        vars(self).update(gamma=gamma, lam=lam, step_size=step_size, **extra)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this Hyper has no {name!r}; pass it as Hyper(..., {name}=...)")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Hyper cannot be changed; use hyper.replace({name}=...)")

    def __repr__(self) -> str:
        return f"Hyper({', '.join(f'{name}={value}' for name, value in vars(self).items())})"

    def replace(self, **changes: ArrayLike | None) -> "Hyper":
        """A copy with the given settings changed."""
        return Hyper(**vars(self) | changes)

    def with_traces(self) -> "Hyper":
        """A copy under which updates keep the eligibility trace even at λ=0."""
        return Hyper.unchecked(**vars(self))

    def with_defaults(self, defaults: Mapping[str, float]) -> "Hyper":
        """A copy in which each missing extra setting has its value from `defaults`."""
        given = {name: x for name, x in vars(self).items() if x is not None or name not in defaults}
        return self.unchecked(**{**defaults, **given})

    def undeclared(self, declared: Mapping[str, float]) -> list[str]:
        """The names of the extra settings that a learner has not `declared`."""
        return [name for name in vars(self) if name not in (*BASIC_SETTINGS, *declared)]

    @classmethod
    def unchecked(cls, **fields: object) -> "Hyper":
        """Build a Hyper without validation, as JAX needs when it puts placeholders in a pytree."""
        hyper = object.__new__(cls)
        vars(hyper).update(fields)
        return hyper

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(vars(self).keys() - ({"lam"} if self.traceless else set())))
        return [getattr(self, name) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[object]) -> "Hyper":
        return cls.unchecked(**dict(zip(names, values, strict=True)))


@jax.tree_util.register_pytree_node_class
class TracelessHyper(Hyper):
    """A Hyper whose λ=0 is part of the pytree's structure, so that it stays static under `jit`."""

    traceless = True

    @classmethod
    def unchecked(cls, **fields: object) -> Hyper:
        return super().unchecked(**fields | {"lam": 0.0})


@jax.tree_util.register_pytree_node_class
class GentleHyper(TracelessHyper):
    """Settings under which tabular TD only averages a value with its target, and cannot blow up."""

    _is_gentle = True


def meant_setting(name: str) -> str | None:
    """The setting for which `name` is a common alias, such as "step_size" for "alpha", or None."""
    return _OTHER_NAMES.get(name.lower().replace("_", ""))


def unread_setting(name: str, declared: Mapping[str, float]) -> ValueError:
    """The error for a setting that the learner does not use, which is probably a misspelling."""
    known = [*BASIC_SETTINGS, *declared]
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)
    cure = f"did you mean {nearest[0]!r}?" if nearest else "remove it."
    return ValueError(f"there is no setting {name!r}; {cure} This learner takes {', '.join(known)}")


def one_setting(
    hyper: Hyper, declared: Mapping[str, float] | None = None, allow_others: bool = False
) -> Hyper:
    """Validate one run's settings and convert them to float arrays.

    `declared` maps a learner's extra settings to their defaults. If λ is a concrete 0, the result
    is a `TracelessHyper`.
    """
    if not isinstance(hyper, Hyper):
        raise ValueError(
            f"hyper is a {type(hyper).__name__}; pass dtd.Hyper(gamma, lam, step_size)"
        )
    declared = declared or {}
    if not allow_others and (others := hyper.undeclared(declared)):
        raise unread_setting(others[0], declared)
    hyper = hyper.with_defaults(declared)
    numbers = {name: getattr(hyper, name) for name in (*BASIC_SETTINGS, *declared)}
    for name, value in numbers.items():
        checks.require_shape(name, value, (), "one number, and use sweep or jax.vmap for more")
        if value is None and name != "step_size":
            raise ValueError(f"{name} is None; pass a number from 0 to 1")
    check_representable(hyper.gamma)
    kind = Hyper if checks.is_traced(hyper.lam) or hyper.lam else TracelessHyper
    return kind.unchecked(**vars(hyper) | jax.tree.map(_as_float, numbers))


def check_unit_interval(name: str, value: object) -> None:
    if not checks.is_traced(value):
        array = checks.real_array(name, value)
        checks.require((array >= 0) & (array <= 1), name, array, "pass a number from 0 to 1")


def check_step_size(step_size: object) -> None:
    if callable(step_size):
        raise ValueError("step_size is a function; give it to the learner as schedule=")
    check_at_least_zero("step_size", step_size, "pass 0 or more, or None for the default")


def check_at_least_zero(name: str, value: object, cure: str = "pass 0 or more") -> None:
    if not checks.is_traced(value):
        array = checks.finite_array(name, value)
        checks.require(array >= 0, name, array, cure)


def check_positive(name: str, value: object) -> None:
    if not checks.is_traced(value):
        array = checks.finite_array(name, value)
        checks.require(array > 0, name, array, "pass more than 0")


def check_dual_discount(gamma: ArrayLike) -> None:
    """Require γ < 1, since the dual form divides by 1 − γ."""
    if not checks.is_traced(gamma):
        cure = "the dual form is undefined there, so use gamma below 1 or a primal learner"
        checks.require(np.asarray(gamma) < 1, "gamma", gamma, cure)


def check_representable(gamma: ArrayLike) -> None:
    """Reject a γ below 1 that JAX's current precision would round to 1."""
    if not checks.is_traced(gamma):
        kept = (_as_float(gamma) < 1) | (np.asarray(gamma) == 1)
        checks.require(kept, "gamma", gamma, "float32 rounds that to 1, so use jax.enable_x64")


def _as_float(value: object) -> Any:
    return (jnp if checks.is_traced(value) else np).asarray(value, jnp.result_type(float))
