"""A whole experiment file."""

import os
import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import BASIC_SETTINGS, meant_setting
from dualtd_jax.experiments import keys, learners, problems, rules
from dualtd_jax.files.logs import load_log
from dualtd_jax.files.reading import read_text
from dualtd_jax.problems import Problem
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sweeps.simulations import Simulations
from dualtd_jax.sweeps.sweep_log import Replays
from dualtd_jax.sweeps.work import Work

MOST_IN_A_RANGE = 10**6
_FOR_A_PROBLEM = (
    "problem",
    "seeds",
    "episodes",
    "total_steps",
    "max_steps",
    "dtype",
    "error",
    "metrics",
    "record_every",
    "keep_weights",
)
_KEYS = *_FOR_A_PROBLEM, "log", "grid", "learners"
_LOG_KEYS = "file", "held_out", "states", "columns", "autoreset", "folds", "records"
_DEFAULT_AXES = {"gamma": None, "lam": 0.0, "step_size": None}


def load(path: Path) -> "Experiment":
    with checks.naming(path):
        return Experiment(read_text(path), path)


def named_problem(name: str, **files: Path | None) -> Problem:
    """The problem in a file, or the built-in one or the Gymnasium environment of this name."""
    path, keyed = Path(name), {key: file for key, file in files.items() if file}
    if path.suffix.lower() == ".toml":
        with checks.naming(path):
            given = tomllib.loads(read_text(path)).get("problem", {})
            with checks.naming("[problem]"):
                return _finite(keys.table(given) | keyed, path.parent)
    is_file = name not in problems.BUILT_IN and (path.suffix or path.exists())
    source = "file" if is_file else "gymnasium" if name[:1].isupper() else "name"
    return _finite({source: name} | keyed, Path())


def _finite(given: dict[str, Any], folder: Path) -> Problem:
    if not isinstance(problem := problems.read(given, folder)[0](0), Problem):
        raise ValueError("an environment has no exact values; name a finite problem")
    return problem


class Experiment:
    def __init__(self, text: str, path: Path) -> None:
        self._text, self._path = text, path
        self._given = given = _checked(tomllib.loads(text), _KEYS)
        if ("problem" in given) == ("log" in given):
            raise ValueError("it needs exactly one of the tables [problem] and [log]")
        if "log" in given:
            for key in sorted(given.keys() & _FOR_A_PROBLEM):
                raise ValueError(f"{key} does not apply to a log; remove it")
            with checks.naming("[log]"):
                self._log = _checked(given["log"], _LOG_KEYS)
        else:
            with checks.naming("[problem]"):
                self._problem, self._fresh = problems.read(
                    _checked(given["problem"], None), path.parent
                )
        with checks.naming("[learners]"):
            if not (tables := keys.table(given.get("learners", {}))):
                raise ValueError('there are none; add a table [learners.NAME] with kind = "td"')
        recipes, self._learners = {}, {}
        for name, table in tables.items():
            with checks.naming(f"learner {name!r}"):
                if not name.strip():
                    raise ValueError("its name is empty; give it one")
                recipes[name] = learners.read(_checked(table, None), path.parent)
        # The grids come after the rules, as a missing rule explains its unknown settings.
        with checks.naming("[grid]"):
            self._axes = _DEFAULT_AXES | _axes(given.get("grid", {}))
        for name, table in tables.items():
            with checks.naming(f"learner {name!r}"):
                with checks.naming("grid"):
                    self._learners[name] = recipes[name], _axes(table.get("grid", {}))
                if (
                    "optimizer" in table
                    and (self._axes | self._learners[name][1])["step_size"] is None
                ):
                    raise ValueError(
                        "an optimizer needs a learning rate; write grid.step_size = ..."
                    )

    def work(self) -> Work:
        """Read the files, and build the problem and the learners."""
        with checks.naming(self._path):
            return self._replays() if "log" in self._given else self._simulations()

    def record(self, out: Path) -> dict[str, str]:
        """What `recorded` needs to find the experiment again from its folder."""
        return {"experiment_toml": self._text, "experiment_path": os.path.relpath(self._path, out)}

    @classmethod
    def recorded(cls, attrs: Any, out: Path) -> "Experiment":
        return cls(attrs["experiment_toml"], Path(os.path.normpath(out / attrs["experiment_path"])))

    def _simulations(self) -> Simulations:
        given = self._given
        budget = Budget.of(
            given.get("episodes"),
            given.get("total_steps"),
            given.get("max_steps", 1000),
            given.get("record_every"),
        )
        with checks.naming("[problem]"):
            problem = self._problem if self._fresh else self._problem(0)
        seeds, dtype = given.get("seeds", 30), given.get("dtype")
        return Simulations(
            problem,
            self._built(problem),
            self._axes,
            seeds,
            budget,
            dtype,
            given.get("error"),
            given.get("keep_weights", False),
            given.get("metrics"),
        )

    def _replays(self) -> Replays:
        options, folder = dict(self._log), self._path.parent
        with checks.naming("[log]"):
            path = keys.path("file", options.pop("file", None), folder)
            states = options.pop("states", None)
            how = {key: options.pop(key, None) for key in ("columns", "autoreset")}
            log = load_log(path, folder / states if isinstance(states, str) else states, **how)
            if "held_out" in options:
                own = keys.file("held_out", options["held_out"], folder)
                options["held_out"] = load_log(own.pop("file"), log, **how | own)
        return Replays(log, self._built(log), self._axes, **options)

    def _built(self, source: Any) -> dict[str, Any]:
        built = {}
        for name, (recipe, axes) in self._learners.items():
            with checks.naming(f"learner {name!r}"):
                later = recipe.fresh or callable(source)
                if later and "log" in self._given:
                    raise ValueError("a log has no seeds; remove fresh")
                built[name] = recipe.build if later else recipe.build(source, 0), axes
        return built


def _checked(given: Any, known: Any) -> dict[str, Any]:
    """A table, without the keys that TOML makes it easy to put in the wrong one."""
    given = keys.table(given)
    for key in (key for key in given if key not in (known or ())):
        if meant := meant_setting(key):
            cure = (
                f"did you mean {meant!r}?"
                if known and meant in known
                else f"write grid.{meant} = ..."
            )
            raise ValueError(f"there is no key {key!r} here; {cure}")
        if key in rules.extra_settings() and known is None and "kind" in given:
            raise ValueError(f"there is no key {key!r} here; write grid.{key} = ...")
        if key in _FOR_A_PROBLEM[1:]:
            raise ValueError(f"there is no key {key!r} here; put it above the file's first table")
        if key.isdigit():
            raise ValueError(f"there is no key {key!r} here; put a name that has a dot in quotes")
    return keys.table(given, known)


def _axes(given: Any) -> dict[str, Any]:
    axes: dict[str, Any] = {}
    for name, values in _checked(given, [*BASIC_SETTINGS, *rules.extra_settings()]).items():
        if isinstance(values, dict):
            with checks.naming(name):
                axes[name] = _range(values)
        elif (name, values) == ("step_size", "default"):
            axes[name] = None
        elif {*map(type, values if isinstance(values, list) else [values])} <= {int, float}:
            axes[name] = values
        else:
            default = ', or "default" alone' * (name == "step_size")
            raise ValueError(f"{name} is {values!r}; write numbers without quotes{default}")
    return axes


def _range(given: dict[str, Any]) -> np.ndarray:
    cure = "write a range as { from = 0, to = 1, count = 11 }"
    if "step" in given:
        raise ValueError(f"step is not a key; {cure}")
    keys.table(given, ["from", "to", "count", "scale"])
    for key in "from", "to", "count":
        if key not in given:
            raise ValueError(f"{key} is missing; {cure}")
    ends = [checks.finite_number(key, given[key]) for key in ("from", "to")]
    count = checks.whole_number("count", given["count"], 2, MOST_IN_A_RANGE)
    space = keys.choice(
        "scale", given.get("scale", "linear"), {"linear": np.linspace, "log": np.geomspace}
    )
    if space is np.geomspace and min(ends) <= 0:
        raise ValueError("a log scale cannot reach 0; write positive ends")
    return space(*ends, count)
