"""Reading the `[problem]` table of an experiment file."""

import difflib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from dualtd_jax import envs, problems
from dualtd_jax.core import checks
from dualtd_jax.experiments import keys
from dualtd_jax.files.problems import load_problem, with_files
from dualtd_jax.problems import Problem
from dualtd_jax.sources.environment import Environment

BUILT_IN = {name: getattr(problems, name) for name in problems.__all__ if name.islower()}
_ENVIRONMENTS = {name: getattr(envs, name) for name in envs.__all__}
_SOURCES = "name", "file", "gymnasium", "environment", "gymnax"
_POLICIES = "policy", "behavior", "initial"


def read(given: object, folder: Path) -> tuple[Callable[[int], Problem | Environment], bool]:
    """Return a function from a seed to the problem, and whether the problem depends on the seed."""
    given = keys.table(given)
    if sum(source in given for source in _SOURCES) != 1:
        checks.require_known("key", [key for key in given if _is_like_a_source(key)], _SOURCES)
        raise ValueError(
            "it needs exactly one of the keys name, file, gymnasium, environment and gymnax"
        )
    if given.keys() & {"environment", "gymnax"}:
        return lambda _: _environment(given), False
    policies = {key: given[key] for key in _POLICIES if key in given}
    policies = {
        key: keys.file(key, x, folder) if isinstance(x, str | dict) else x
        for key, x in policies.items()
    }

    if "file" in given:
        checks.require_known("key", given, ["file", "terminal", "columns", *_POLICIES])
        path = keys.path("file", given["file"], folder)
        options = {key: given.get(key) for key in ("terminal", "columns")}
        return lambda _: load_problem(path, **policies, **options), False
    if "gymnasium" in given:
        make = _toy_text(given)
        return lambda _: with_files(Problem.from_gymnasium(make()), **policies), False
    build = keys.choice("problem", given["name"], BUILT_IN)
    arguments = keys.arguments(build, given, ["policy"], ["name", "fresh", *_POLICIES])
    fresh = keys.is_fresh(given, build)

    def drawn(seed: int) -> Problem:
        return with_files(build(**arguments, **{"seed": seed} if fresh else {}), **policies)

    return drawn, fresh


def _is_like_a_source(key: str) -> bool:
    return bool(difflib.get_close_matches(key.lower(), _SOURCES))


def _environment(given: dict[str, Any]) -> Environment:
    policies = {key: given.get(key) for key in ("policy", "behavior")}
    if "environment" in given:
        build = keys.choice("environment", given["environment"], _ENVIRONMENTS)
        env = build(**keys.arguments(build, given, also=["environment", *policies]))
        return env.with_policy(**policies)
    try:
        import gymnax  # optional, and slow to import
    except ImportError:
        raise ValueError("gymnax is not installed; install it") from None
    checks.require_known("gymnax environment", [given["gymnax"]], gymnax.registered_envs)
    env, params = gymnax.make(given["gymnax"])
    checks.require_known("key", given, [*vars(params), "gymnax", "low", "high", *policies])
    params = params.replace(**{key: given[key] for key in given.keys() & vars(params)})
    env = Environment.from_gymnax(env, params, given.get("low"), given.get("high"))
    return env.with_policy(**policies)


def _toy_text(given: dict[str, object]) -> Callable[[], object]:
    try:
        import gymnasium  # optional, and slow to import
    except ImportError:
        raise ValueError("Gymnasium is not installed; install the extra `gymnasium`") from None
    # Allow only these ids, since `gymnasium.make` would import any module that an id names.
    specs = {id: x for id, x in gymnasium.registry.items() if ".toy_text." in str(x.entry_point)}
    spec = keys.choice("toy-text environment", given["gymnasium"], specs)
    kind = gymnasium.envs.registration.load_env_creator(spec.entry_point)
    arguments = keys.arguments(kind, given, ["render_mode"], ["gymnasium", *_POLICIES])
    return partial(_made, kind, spec.id, spec.kwargs | arguments)


def _made(kind: Callable[..., object], name: str, arguments: dict[str, object]) -> object:
    try:
        return kind(**arguments)
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be made with {arguments}: {error!r}") from None
