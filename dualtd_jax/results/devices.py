"""Where runs were made: the variable `on_gpu`, and the attribute `device`, a list of kinds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_CPU = "cpu"


def used(offered: str, on_gpu: ArrayLike) -> str:
    """Those of the kinds of device that a sweep could use that made these runs."""
    gpus = [kind for kind in offered.split(", ") if kind != _CPU and np.any(on_gpu)]
    return ", ".join(gpus if np.all(on_gpu) else [*gpus, _CPU])


def only_gpus(attrs: Mapping[str, Any]) -> bool:
    """Stands in for `on_gpu` in a file that lacks it."""
    return _CPU not in (attrs.get("device") or _CPU).split(", ")
