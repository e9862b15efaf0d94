"""The tables `[learners.NAME]`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from dualtd_jax import bases, checks, features
from dualtd_jax.experiments import keys
from dualtd_jax.files.problems import load_features, one_array
from dualtd_jax.learners.linear import dual_td, td
from dualtd_jax.learners.tables import dual_tabular_td, successor_td, tabular_td
from dualtd_jax.problems import Problem

KINDS = {x.__name__: x for x in (tabular_td, dual_tabular_td, successor_td, td, dual_td)}
FEATURES = {
    name: getattr(features, name)
    for name in ("random", "binary", "aggregation", "tile_coding", "boyan", "baird")
}
BASES = {
    name: getattr(bases, name)
    for name in ("random", "discounts", "powers", "policies", "aggregation")
}
_TIMINGS = {"step": "step", "episode": "episode", "end": "end", "never": None, "none": None}
_KEYS = "kind", "grid", "features", "bases", "project", "schedule", "weights"


def inverse_time(transition_steps: float, init_value: float = 1, power: float = 1) -> Any:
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
    build: Callable[[Any, int], Any]  # from a problem or a log, and a seed
    fresh: bool  # whether the seed matters


def read(given: dict[str, Any], folder: Path) -> Recipe:
    if "kind" not in given:  # perhaps mistyped
        checks.require_known("key", given, _KEYS)
    kind = keys.choice("kind", given.get("kind"), KINDS)
    inputs = {td: ["features"], dual_td: ["features", "bases"]}.get(kind, [])
    supplied, also = ["problem", "features", "rule"], ["kind", "grid", *inputs]
    options = keys.arguments(kind, given, supplied, also)
    if isinstance(options.get("project"), str):
        options["project"] = keys.choice("timing", options["project"], _TIMINGS)
    if "schedule" in options:
        with checks.naming("schedule"):
            options["schedule"] = _schedule(options["schedule"])
    if "features" in given and "bases" in given:
        raise ValueError("bases make the features; remove one of the two")
    first = Recipe(lambda problem, _: problem, False)
    if inputs:
        key = "features" if "features" in given else inputs[-1]
        with checks.naming(key):
            first = _features(key, given.get(key, {}), folder)

    def build(problem: Any, seed: int) -> Any:
        argument = first.build(problem, seed)
        if not isinstance(weights := options.get("weights"), int | float):
            return kind(argument, **options)
        shape = jax.eval_shape(kind(argument).init).weights.shape
        return kind(argument, **options | {"weights": np.full(shape, weights)})

    return Recipe(build, first.fresh)


def _features(key: str, given: Any, folder: Path) -> Recipe:
    if isinstance(given, str):
        given = {"file" if Path(given).suffix else "name": given}
    given = keys.table(given)
    if "file" in given:
        path = keys.path("file", keys.table(given, ["file"])["file"], folder)
        draw: Any = (lambda x: load_features(path, x)) if key == "features" else _from_file(path)
        arguments, fresh = {}, False
    else:
        draw = keys.choice(
            "name", given.get("name", "random"), BASES if key == "bases" else FEATURES
        )
        arguments = keys.arguments(draw, given, ["problem", "source"], ["name", "file", "fresh"])
        fresh = keys.is_fresh(given, draw)

    def build(problem: Any, seed: int) -> Any:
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


def _schedule(given: Any) -> Any:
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
