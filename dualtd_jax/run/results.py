"""What `simulate` returns."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import jax

from dualtd_jax.core.types import PyTree


class _RunFields(NamedTuple):
    state: PyTree
    error: jax.Array
    initial_error: jax.Array
    diverged: jax.Array


class _ControlFields(NamedTuple):
    state: PyTree
    error: jax.Array
    initial_error: jax.Array
    diverged: jax.Array
    greedy_value: jax.Array
    optimal_value: jax.Array


class _WithMetrics:
    """Gives a named tuple the attribute `metrics`, which unpacking the tuple leaves out."""

    metrics: Mapping[str, jax.Array] = MappingProxyType({})

    def __new__(
        cls, *fields: PyTree, metrics: dict[str, jax.Array] | None = None, **named: PyTree
    ) -> Self:
        run = super().__new__(cls, *fields, **named)
        run.metrics = metrics or {}
        return run

    def __init_subclass__(cls) -> None:
        def flatten(run: Any) -> tuple[list[PyTree], None]:
            named = run._asdict() | {"metrics": dict(run.metrics)}
            return [(jax.tree_util.GetAttrKey(name), x) for name, x in named.items()], None

        def unflatten(_: None, children: Iterable[PyTree]) -> PyTree:
            *fields, metrics = children
            return cls(*fields, metrics=metrics)

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def _replace(self: Any, **changes: PyTree) -> Any:
        return type(self)(**self._asdict() | {"metrics": self.metrics} | changes)


class Run(_WithMetrics, _RunFields):
    """What `simulate` returns.

    Attributes:
      state: the learner's last state, finalized.
      error: (records,). It is +inf from where the run diverged, and where it is not finite.
      initial_error: the error before any learning.
      diverged: whether the run diverged.
      metrics: each further metric by name, (records,) or (records, n).
    """


class ControlRun(_WithMetrics, _ControlFields):
    """What `simulate` returns for a learner that chooses its actions: a `Run`, and more.

    Attributes:
      greedy_value: the last greedy policy's expected return from the start, or −inf if diverged.
      optimal_value: an optimal policy's.
      metrics: these always include "episode_return" and "episode_length".
    """
