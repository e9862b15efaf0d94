"""Checking a TOML table's keys against the parameters of a function."""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from dualtd_jax.core import checks


def table(given: object, known: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"it is {given!r}; write a table of keys and values")
    if known is not None:
        checks.require_known("key", given, known)
    return dict(given)


def arguments(
    function: Callable[..., object],
    given: Mapping[str, object],
    supplied: Collection[str] = (),
    also: Collection[str] = (),
) -> dict[str, Any]:
    """The entries of `given` that are parameters of `function`, after checking every key.

    `supplied` are parameters that the caller passes itself, and `also` are other keys that it
    reads.
    """
    parameters = inspect.signature(function).parameters
    own = [name for name in parameters if name not in supplied]
    checks.require_known("key", given, [*own, *also])
    for name in own:
        if parameters[name].default is inspect.Parameter.empty and name not in given:
            raise ValueError(f"{name} is missing; add it")
        is_flag = isinstance(parameters[name].default, bool)
        if name in given and isinstance(given[name], bool) != is_flag:
            cure = "write true or false, without quotes" if is_flag else "that is not a flag"
            raise ValueError(f"{name} is {given[name]!r}; {cure}")
    return {name: given[name] for name in own if name in given}


def choice(what: str, name: object, options: Mapping[str, object]) -> Any:
    if name is None:
        raise ValueError(f"the {what} is missing; choose from {', '.join(options)}")
    checks.require_known(what, [name], options)
    return options[str(name)]


def path(name: str, given: object, folder: Path) -> Path:
    if not isinstance(given, str):
        raise ValueError(f"{name} is {given!r}; write a file's name in quotes")
    return folder / given


def file(name: str, given: object, folder: Path) -> dict[str, Any]:
    """Read a file's name, or a table with the keys `file` and `columns`, as such a table."""
    with checks.naming(name):
        given = table(given, ["file", "columns"]) if isinstance(given, dict) else {"file": given}
        return given | {"file": path("file", given.get("file"), folder)}


def is_fresh(given: Mapping[str, object], function: Callable[..., object]) -> bool:
    """Whether the table has `fresh = true`, which asks for a new random draw for each seed."""
    if not isinstance(fresh := given.get("fresh", False), bool):
        raise ValueError(f"fresh is {fresh!r}; write true or false")
    if fresh and "seed" not in inspect.signature(function).parameters:
        raise ValueError("fresh is true, but nothing here is drawn at random; remove it")
    if fresh and "seed" in given:
        raise ValueError("fresh draws with each run's seed; remove seed or fresh")
    return fresh
