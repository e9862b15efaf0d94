"""The rules that an experiment can name: the built-in ones, and those of imported files."""

import sys
import traceback
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import isclass
from pathlib import Path
from types import ModuleType

from dualtd_jax.core import checks
from dualtd_jax.learners.policies import POLICIES
from dualtd_jax.rules.rule import Rule, built_in_rules

_imported = ContextVar[dict[str, type[Rule]] | None]("imported rules", default=None)


def known() -> dict[str, type[Rule]]:
    return built_in_rules() | (_imported.get() or {})


def extra_settings() -> list[str]:
    """The settings that a grid may have besides the basic ones."""
    of_rules = {name for rule in known().values() for name in rule.extra_settings}
    return sorted(of_rules.union(*(policy.extra_settings for policy in POLICIES.values())))


def named(name: object) -> Rule:
    try:
        checks.require_known("rule", [name], rules := known())
    except ValueError as error:
        raise ValueError(f"{error} A rule of your own needs --import FILE.py") from None
    try:
        return rules[str(name)]()
    except TypeError as error:
        raise ValueError(f"the rule {name!r} cannot be built without arguments ({error})") from None


@contextmanager
def importing(files: Iterable[Path]) -> Iterator[None]:
    """Run these Python files. Within the block, experiments can name the rules that they hold."""
    rules = known()
    for path in {file.resolve(): file for file in files}.values():
        with checks.naming(path):
            for name, rule in _named_rules(_run(path)):
                if rules.setdefault(name, rule) is not rule:
                    raise ValueError(
                        f"{rule.__name__} and {rules[name].__name__} are both named {name!r}; "
                        f"give {rule.__name__} another name"
                    )
    token = _imported.set(rules)
    try:
        yield
    finally:
        _imported.reset(token)


def _run(path: Path) -> ModuleType:
    """The file as a module. Like a script, it can import the modules beside it."""
    source, folder = path.read_bytes(), str(path.resolve().parent)
    module = ModuleType(f"imported_{uuid.uuid4().hex}")  # its own name could hide a real module
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    sys.path.insert(0, folder)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        where = "".join(lines[-1:])
        raise ValueError(f"it raised {type(error).__name__}{where}: {error}") from None
    finally:
        sys.path.remove(folder)
    return module


def _named_rules(module: ModuleType) -> list[tuple[str, type[Rule]]]:
    """The user's rules that have a name of their own. An inherited name still means the parent."""
    classes = [x for x in vars(module).values() if isclass(x) and issubclass(x, Rule)]
    own = [rule for rule in classes if rule not in (Rule, *built_in_rules().values())]
    rules = [(vars(rule)["name"], rule) for rule in own if vars(rule).get("name") is not None]
    for name, rule in rules:
        if not isinstance(name, str):
            raise ValueError(f"the name of {rule.__name__} is {name!r}; write text in quotes")
    if not rules:
        raise ValueError(
            'it has no rule with a name of its own; add name = "mine" to a subclass of dtd.Rule'
        )
    return rules
