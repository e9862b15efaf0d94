"""An environment given by `reset` and `step`, with the policies under which it is predicted."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from itertools import accumulate
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.sources.samplers import first_observation
from dualtd_jax.sources.source import Random, Simulator

GivenPolicy: TypeAlias = Callable[[jax.Array], ArrayLike] | ArrayLike | None
_ACTION_DRAW = 2**31 - 1  # an index of `Random.uniform` that no use of the step's key shares
_UNBOUNDED = 1e30  # gymnax gives float32's largest number for a bound that does not exist


@dataclass(frozen=True, eq=False, repr=False)
class Environment(Simulator):
    """Two pure JAX functions, which `sample`, `simulate` and `sweep` take as their problem.

    The *world* is any pytree of arrays that holds the state of an episode.

    Attributes:
      reset: `reset(key)` returns an episode's first world and observation.
      step: `step(key, world, action)` returns the next world, its observation, the reward and
        `terminated`, and optionally `truncated`. It must not reset.
      actions: how many there are.
      low, high: the observations' bounds, for features and figures, or None.
      policy, behavior: see `with_policy`.
      name: what results and reports call it.
    """

    reset: Callable[..., tuple[PyTree, ...]]
    step: Callable[..., tuple[PyTree, ...]]
    actions: int
    low: Any = None
    high: Any = None
    _: KW_ONLY
    policy: Any = None
    behavior: Any = None
    name: str | None = None

    has_policy = True

    def __post_init__(self) -> None:
        for name in "reset", "step":
            if not callable(given := getattr(self, name)):
                raise ValueError(f"{name} is a {type(given).__name__}; pass a JAX function")
        checked: dict[str, Any] = {"actions": checks.whole_number("actions", self.actions)}
        if (self.low is None) != (self.high is None):
            raise ValueError("only one of low and high is given; pass both, or neither")
        if self.low is not None:
            shape = jax.eval_shape(lambda: jnp.asarray(first_observation(self))).shape
            for name in "low", "high":
                bound = checks.finite_array(name, getattr(self, name))
                checked[name] = bound if bound.ndim else np.full(shape, bound)
                checks.require_shape(name, checked[name], shape, "the shape of an observation")
            low, high = checked["low"], checked["high"]
            checks.require(low < high, "high", high, "pass more than low")
        vars(self).update(checked)

    def __repr__(self) -> str:
        name = self.name or f"Environment(actions={self.actions})"
        if self.policy is None and self.behavior is None:
            return name
        policies = (
            x.tolist()
            if isinstance(x, np.ndarray)
            else x
            if x is None
            else getattr(x, "__name__", "…")
            for x in (self.policy, self.behavior)
        )
        return "{}.with_policy({}, {})".format(name, *policies)

    @classmethod
    def from_gymnax(
        cls, env: Any, params: Any = None, low: Any = None, high: Any = None
    ) -> "Environment":
        """What `gymnax.make` returns. Its time limit truncates episodes, as `max_steps` does.

        `low` and `high` default to those of its observation space, if that is a finite box.
        """
        if not all(hasattr(type(env), name) for name in ("step_env", "is_truncated")):
            raise ValueError(
                f"env is a {type(env).__name__}; pass an environment of gymnax 1.0 or later, "
                "without wrappers"
            )
        params = env.default_params if params is None else params
        if (actions := getattr(env.action_space(params), "n", None)) is None:
            raise ValueError(f"{env.name} has continuous actions; choose one with discrete ones")
        space = env.observation_space(params)
        least, most = (np.asarray(getattr(space, name, 0), float) for name in ("low", "high"))
        if low is None and high is None and ((least < most) & (most - least < _UNBOUNDED)).all():
            low, high = least, most

        def reset(key: jax.Array) -> tuple[PyTree, ...]:
            return isolated(env.reset_env, key, params)[::-1]

        def step(key: jax.Array, world: PyTree, action: jax.Array) -> tuple[PyTree, ...]:
            # Unlike `env.step`, this neither resets nor pays for a reset at every step.
            seen, world, reward, terminated, _ = isolated(env.step_env, key, world, action, params)
            return world, seen, reward, terminated, env.is_truncated(world, params)

        return cls(reset, step, actions, low, high, name=f"gymnax's {env.name}")

    def with_policy(self, policy: GivenPolicy, behavior: GivenPolicy = None) -> "Environment":
        """The environment in which learners predict the values of `policy`.

        Args:
          policy: a JAX function from an observation to each action's probability, or the
            probabilities themselves if they never change. None is the uniform policy.
          behavior: likewise, the policy that chooses the actions. Default: `policy` itself.
        """
        given: dict[str, Any] = {"policy": policy, "behavior": behavior}
        for name, x in given.items():
            if x is not None and not callable(x) and not checks.is_traced(x):
                given[name] = checks.real_array(name, x)
        env, start = replace(self, **given), first_observation(self)
        found = [env._probabilities(name, start) for name in given]
        if not checks.is_traced(found):
            for name, x in zip(given, found, strict=True):
                checks.distributions(name, np.asarray(x, float))
            cure = "give it a chance of every action that the policy takes"
            checks.require((found[1] > 0) >= (found[0] > 0), "behavior", found[1], cure)
        return env

    def init(self, random: Random) -> PyTree:
        return _returned("reset", "world, observation", self.reset, random.key())

    def observe(self, world: PyTree) -> Array:
        return world[1]

    def advance(
        self, world: PyTree, action: jax.Array | None, random: Random
    ) -> tuple[PyTree, dict[str, Any]]:
        fields = {"action": action} if action is not None else self._choose(world[1], random)
        meaning = "world, observation, reward, terminated"
        given = random.key(), world[0], fields["action"]
        found = _returned("step", meaning, self.step, *given, optional=1)
        fields |= dict(zip(("reward", "terminated", "truncated"), found[2:], strict=False))
        return found[:2], fields

    def on_policy(self) -> "Environment":
        return replace(self, behavior=None)

    def is_built_in(self) -> bool:
        modules = (getattr(x, "__module__", None) or "" for x in (self.reset, self.step))
        is_ours = all(module.startswith("dualtd_jax.envs.") for module in modules)
        return is_ours and not (callable(self.policy) or callable(self.behavior))

    def _choose(self, observation: Array, random: Random) -> dict[str, Any]:
        """The behaviour's action, and its probabilities. Wrong ones make the ratio NaN."""
        target, behavior = (self._probabilities(x, observation) for x in ("policy", "behavior"))
        *totals, total = accumulate(behavior)
        threshold = random.uniform(_ACTION_DRAW) * total
        action = sum(((x <= threshold).astype(jnp.int32) for x in totals), jnp.int32(0))
        is_valid = ((behavior > 0) >= (target > 0)).all()
        for x in target, behavior:
            is_valid &= (x >= 0).all() & (abs(x.sum() - 1) <= checks.ROW_SUM_TOLERANCE)
        taken = jnp.arange(self.actions) == action
        ours, theirs = (jnp.where(taken, x, 0).sum() for x in (target, behavior))
        ratio = jnp.where(is_valid, 1.0 if self.behavior is None else ours / theirs, jnp.nan)
        chances = {"target_probability": ours, "behavior_probability": theirs}
        return {"action": action, "ratio": ratio.astype(float), **chances}

    def _probabilities(self, name: str, observation: Array) -> jax.Array:
        given = self.policy if getattr(self, name) is None else getattr(self, name)
        if callable(given):
            given = _called(name, given, observation)
        found = jnp.full(self.actions, 1 / self.actions) if given is None else jnp.array(given)
        checks.require_shape(name, found, (self.actions,), "a probability for each action")
        return found.astype(float)


def _called(name: str, function: Callable[..., Any], *args: PyTree) -> Any:
    try:
        return isolated(function, *args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"{name} cannot be traced; write it with jax.numpy, and jnp.where in place of if"
        ) from error


def _returned(
    name: str, meaning: str, function: Callable[..., Any], *args: PyTree, optional: int = 0
) -> tuple[PyTree, ...]:
    found, least = _called(name, function, *args), meaning.count(",") + 1
    if not isinstance(found, tuple | list) or not 0 <= len(found) - least <= optional:
        raise ValueError(f"the environment's {name} must return ({meaning})")
    return tuple(found)
