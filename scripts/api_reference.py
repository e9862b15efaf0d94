"""Write docs/api.md from the docstrings: uv run scripts/api_reference.py"""

import inspect
import re
from pathlib import Path

import dualtd_jax as dtd

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = "problems", "envs", "features", "bases", "exact", "plots"
FOR_THE_ENGINE = {
    *("block_values", "choose", "constrain_streams", "moved", "propose", "remembered"),
    *(
        "claim",
        "default_step",
        "first_memory",
        "stored_identity",
        "advance",
        "on_policy",
        "is_built_in",
    ),
}
INTRODUCTION = """# API reference

`scripts/api_reference.py` writes this page from the docstrings. Names are as after
`import dualtd_jax as dtd`.
"""


def reference() -> str:
    parts, seen = [INTRODUCTION], set()
    for prefix, module in {"dtd": dtd, **{f"dtd.{x}": getattr(dtd, x) for x in MODULES}}.items():
        parts.append(f"## {prefix}\n")
        for name in sorted(set(module.__all__) - set(MODULES), key=lambda x: (x.lower(), x)):
            if (thing := getattr(module, name)) not in seen:
                seen.add(thing)
                parts += entries(f"{prefix}.{name}", thing)
    return "\n".join(parts)


def entries(name: str, thing) -> list[str]:
    if not thing.__doc__ or re.fullmatch(r"\w+\(.*\)", thing.__doc__):
        raise ValueError(f"{name} has no docstring")
    # The other classes are made by the library, or take no arguments.
    is_called = not inspect.isclass(thing) or issubclass(thing, tuple | dtd.Hyper)
    parts = [f"### {name}\n", block(name.split(".")[-1] + signature(thing) * is_called, thing)]
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        function = getattr(value, "__func__", getattr(value, "fget", value))
        is_public = not member.startswith("_") and member not in FOR_THE_ENGINE
        if inspect.isfunction(function) and function.__doc__ and is_public:
            arguments = signature(function) * (not isinstance(value, property))
            parts.append(block(f"{thing.__name__}.{member}{arguments}", function))
    return parts


def signature(thing) -> str:
    parameters = inspect.signature(thing).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name not in ("self", "cls")]
    return re.sub("<function .*? at 0x\\w+>", "…", str(inspect.Signature(bare)))


def block(heading: str, thing) -> str:
    return f"`{heading}`\n\n```text\n{inspect.cleandoc(thing.__doc__)}\n```\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
