"""Reading the tables `[learners.NAME]` of an experiment file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from dualtd_jax import bases, features
from dualtd_jax.core import checks
from dualtd_jax.experiments import keys, rules
from dualtd_jax.files.problems import load_features, one_array
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.control import dual_q_learning, dual_sarsa, q_learning, sarsa
from dualtd_jax.learners.dual import dual_td
from dualtd_jax.learners.incremental import Optimizer, Schedule
from dualtd_jax.learners.linear import td
from dualtd_jax.learners.policies import POLICIES
from dualtd_jax.learners.tables import dual_tabular_td, successor_td, tabular_td
from dualtd_jax.problems import Problem
from dualtd_jax.sources.environment import Environment
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.samplers import first_observation

_CONTROL = sarsa, q_learning, dual_sarsa, dual_q_learning
KINDS = {x.__name__: x for x in (tabular_td, dual_tabular_td, successor_td, td, dual_td, *_CONTROL)}
OPTIMIZERS = {name: getattr(optax, name) for name in ("sgd", "adam", "adamw", "adagrad", "rmsprop")}


def fourier(problem: Environment, order: int = 3) -> Callable[..., jax.Array]:
    return features.fourier(problem.low, problem.high, order)


_OF_OBSERVATIONS = {"tile_coding": features.tile_coding, "fourier": fourier}
FEATURES = _OF_OBSERVATIONS | {
    name: getattr(features, name) for name in ("random", "binary", "aggregation", "boyan", "baird")
}
BASES = {
    name: getattr(bases, name)
    for name in ("random", "discounts", "powers", "policies", "aggregation")
}
_TIMINGS = {"step": "step", "episode": "episode", "end": "end", "never": None, "none": None}
_FOR_AN_ENVIRONMENT = 'features = "tile_coding" or "fourier"'
_KEYS = "kind", "grid", "features", "bases", "project", "rule", "optimizer", "schedule", "weights"


def inverse_time(transition_steps: float, init_value: float = 1, power: float = 1) -> Schedule:
    """init_value / (1 + t/transition_steps)^power, which optax lacks."""
    return lambda count: init_value / (1 + count / float(transition_steps)) ** float(power)


SCHEDULES = {
    "inverse_time": inverse_time,
    "exponential_decay": optax.exponential_decay,
    "linear_schedule": optax.linear_schedule,
    "polynomial_schedule": optax.polynomial_schedule,
    "cosine_decay_schedule": optax.cosine_decay_schedule,
    "warmup_cosine_decay_schedule": optax.warmup_cosine_decay_schedule,
}


class Recipe(NamedTuple):
    """How to build a learner, or its features, once the problem or the log has been read."""

    build: Callable[[Any, int], Any]  # takes the problem or the log, and a seed
    fresh: bool  # whether each seed gets a new random draw


def read(given: dict[str, Any], folder: Path) -> Recipe:
    if "kind" not in given:  # the key may be misspelt
        checks.require_known("key", given, _KEYS)
    kind = keys.choice("kind", given.get("kind"), KINDS)
    dual, acts = kind in (dual_td, dual_sarsa, dual_q_learning), kind in _CONTROL
    inputs = ["features", "bases"] if dual else ["features"] * (acts or kind is td)
    options = keys.arguments(kind, given, ["problem", "features"], ["kind", "grid", *inputs])
    if "rule" in options:
        options["rule"] = rules.named(options["rule"])
    if "policy" in options:
        options["policy"] = keys.choice("policy", options["policy"], POLICIES)()
    if "optimizer" in options:
        with checks.naming("optimizer"):
            options["optimizer"] = _optimizer(options["optimizer"])
    if isinstance(options.get("project"), str):
        options["project"] = keys.choice("timing", options["project"], _TIMINGS)
    if "schedule" in options:
        with checks.naming("schedule"):
            options["schedule"] = _schedule(options["schedule"])
    if "features" in given and "bases" in given:
        raise ValueError("bases make the features; remove one of the two")
    key = "features" if "features" in given or not dual else "bases"
    source = None
    if key in given or (inputs and not acts):  # control uses a table by default
        with checks.naming(key):
            source = _features(key, given.get(key, {}), folder)

    def build(problem: Problem | Environment | Log, seed: int) -> Learner:
        observation = first_observation(problem) if isinstance(problem, Environment) else 0
        if isinstance(problem, Environment) and (dual or source is None):
            raise ValueError(f"an environment needs a primal kind, with {_FOR_AN_ENVIRONMENT}")
        if acts and isinstance(problem, Log):
            raise ValueError("control needs a problem to act in; write [problem] in place of [log]")
        arguments = [problem] * (acts or source is None)
        if source is not None:
            of_pairs = acts and dual and isinstance(problem, Problem) and problem.over_pairs()
            arguments.append(source.build(of_pairs or problem, seed))
        if not isinstance(weights := options.get("weights"), int | float):
            return kind(*arguments, **options)
        shape = jax.eval_shape(kind(*arguments).init_for, observation).weights.shape
        return kind(*arguments, **options | {"weights": np.full(shape, weights)})

    return Recipe(build, source is not None and source.fresh)


def _features(key: str, given: object, folder: Path) -> Recipe:
    if isinstance(given, str):
        given = {"file" if Path(given).suffix else "name": given}
    given = keys.table(given)
    if "file" in given:
        keys.table(given, ["file", "columns"] if key == "features" else ["file"])
        path = keys.path("file", given["file"], folder)
        load = partial(load_features, path, columns=given.get("columns"))
        draw: Any = load if key == "features" else _from_file(path)
        arguments, fresh = {}, False
    else:
        draw = keys.choice(
            "name", given.get("name", "random"), BASES if key == "bases" else FEATURES
        )
        arguments = keys.arguments(draw, given, ["problem", "source"], ["name", "file", "fresh"])
        fresh = keys.is_fresh(given, draw)

    def build(problem: Problem | Environment | Log, seed: int) -> Any:
        if isinstance(problem, Environment):
            if draw not in _OF_OBSERVATIONS.values():
                raise ValueError(f"an environment needs {_FOR_AN_ENVIRONMENT}")
            if problem.low is None:
                raise ValueError("its features need bounds; write low and high in [problem]")
            with checks.naming(key):
                return draw(problem, **arguments)
        if draw is fourier:
            raise ValueError("fourier features are for an environment; choose others")
        from_a_model = "file" not in given and (key == "features" or draw is bases.random)
        if from_a_model and not isinstance(problem, Problem):
            raise ValueError('a log has no model to draw from; write features = "FILE.csv"')
        # In float64, every device gives the same features to well within their hash.
        with checks.naming(key), jax.enable_x64(True):
            drawn = draw(problem, **arguments, **{"seed": seed} if fresh else {})
            return np.asarray(bases.dual_features(drawn, problem) if key == "bases" else drawn)

    return Recipe(build, fresh)


def _from_file(path: Path) -> Callable[[Problem], bases.Bases]:
    def load(problem: Problem) -> bases.Bases:
        with checks.naming(path):
            return bases.from_matrices(one_array(path))

    return load


def _optimizer(given: object) -> Optimizer:
    given = keys.table({"name": given} if isinstance(given, str) else given)
    build = keys.choice("name", given.get("name"), OPTIMIZERS)
    if "learning_rate" in given:
        raise ValueError("its learning rate is the step size; write grid.step_size = ...")
    others = ["learning_rate", "mask", "mu_dtype", "accumulator_dtype"]
    arguments = keys.arguments(build, given, others, ["name"])
    for name, value in arguments.items():
        most = 1 if name in ("b1", "b2", "decay", "momentum") else np.inf
        if not isinstance(value, bool) and not 0 <= checks.finite_number(name, value) < most:
            raise ValueError(f"{name} is {value}; write 0 or more{', below 1' * (most == 1)}")
    return build(1.0, **arguments)


def _schedule(given: object) -> Schedule:
    given = keys.table(given)
    build = keys.choice("name", given.get("name"), SCHEDULES)
    first = 0.0 if build is optax.warmup_cosine_decay_schedule else 1.0
    arguments = keys.arguments(build, {"init_value": first} | given, also=["name"])
    if arguments.get("decay_rate") == 0:  # optax would take it to mean a constant
        raise ValueError("decay_rate is 0; write more than 0")
    for name, value in arguments.items():
        # optax takes a number of steps below 1 to mean a constant.
        least = 1 if name in ("transition_steps", "decay_steps") else 0
        checks.require(
            checks.finite_number(name, value) >= least, name, value, f"write {least} or more"
        )
        if name.endswith(("_steps", "_begin")):
            arguments[name] = checks.whole_number(name, value, least)
    return build(**arguments)
