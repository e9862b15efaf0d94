"""The interface of an update rule: one step of one run, on any representation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from inspect import getattr_static
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.snapshots import ComparedByContents
from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.core.vectors import length
from dualtd_jax.rules.increments import Increments
from dualtd_jax.rules.sample import Sample
from dualtd_jax.rules.standard_form import StandardForm
from dualtd_jax.rules.step_sizes import DefaultStep, DriftStep, NormalizedStep, RootStep, VisitStep

# A subclass can override these and still take its parent's step.
_DESCRIPTIONS = {
    *("name", "stored_name", "version", "extra_settings", "check_settings", "needs_linear_values"),
    *("default_step", "direction_is_trace", "uses_random_bits", "_reach", "_abc_impl"),
    *("standard_form", "shares_trace", "changes_only_visited_row", "_defers_trace"),
}


class Rule(ComparedByContents, ABC):
    """An update rule. Subclass it, and pass an instance to any learner as `rule=`.

    A subclass inherits every attribute. The last three are claims about the step, so they lapse in
    a subclass that changes the step, unless it states them again.

    Attributes:
      name: what an experiment file calls the rule.
      extra_settings: the rule's own settings and their defaults. It reads them from `hyper`, and
        `sweep` takes each as an axis.
      reads_step_size: whether it needs `sample.step_size`.
      applies_step_size: whether its increment is the change itself, which nothing may scale.
      uses_random_bits: whether it needs `sample.uniform()` or `sample.random_bits`.
      shared_memory: the fields of its memory, a named tuple, that parallel streams have in common.
      direction_is_trace: whether its increment is a TD error times an eligibility trace. If so, it
        gets the default step size of TD(λ).
      needs_linear_values: whether it is refused on a network. By default it is refused if it reads
        the weights, since their product with the features is not a network's value.
      standard_form: the `StandardForm` that determines its exact limit, or None.
      shares_trace: whether its memory is the same at every step size, so that runs can share it.
      changes_only_visited_row: whether a step at λ = 0 leaves a table's other rows as they are.
    """

    name: ClassVar[str | None] = None
    extra_settings: ClassVar[Mapping[str, float]] = {}
    reads_step_size = False
    applies_step_size = False
    uses_random_bits = False
    shared_memory: ClassVar[tuple[str, ...]] = ()
    direction_is_trace = False
    needs_linear_values: ClassVar[bool | None] = None

    standard_form: ClassVar[StandardForm | None] = None
    shares_trace = False
    changes_only_visited_row = False
    # The claim that its memory is a trace that may be `Scaled`, and its one increment along that.
    _defers_trace = False

    # Stored results know a built-in rule by these two. Raise the version when its numbers change.
    stored_name: ClassVar[str | None] = None
    version = 1

    def init(self, weights: jax.Array) -> Any:
        """What the rule remembers between steps. Default: a trace of zeros."""
        return jnp.zeros(len(weights), weights.dtype)

    @abstractmethod
    def increment(
        self, memory: PyTree, weights: jax.Array, sample: Sample, hyper: Hyper
    ) -> tuple[Increments, Any]:
        """This step's increment, or a list of them to add up, and the memory for the next step."""

    def flush(self, memory: PyTree, weights: jax.Array, sample: Sample, hyper: Hyper) -> Increments:
        """Further increments to add at an episode's last step. Default: none.

        `memory` is what `increment` returned at that step, and the other arguments are the same.
        """
        return []

    def restart(self, memory: PyTree, hyper: Hyper) -> Any:
        """The memory after an episode's last step. Default: zeros."""
        return jax.tree.map(jnp.zeros_like, memory)

    def check_settings(self, hyper: Hyper) -> None:
        """Raise ValueError for extra settings, each a number or an array, that it cannot use."""

    def default_step(self, tabular: bool, on_simplex: bool) -> DefaultStep:
        """The step sizes that apply when none is given."""
        if self.direction_is_trace:
            return VisitStep() if tabular else DriftStep(on_simplex and not self.reads_step_size)
        if self.reads_step_size:
            return RootStep(self._reach)
        return VisitStep(is_td=False) if tabular else NormalizedStep()

    def claim(self, attribute: str) -> Any:
        """The attribute's value, or None if a subclass changed the step after it was stated."""
        if attribute in vars(self):
            return vars(self)[attribute]
        author = next(cls for cls in type(self).__mro__ if attribute in vars(cls))
        parts = {name for name in dir(author) if not name.startswith("__")} - _DESCRIPTIONS
        for name in parts:
            replaced_method = callable(getattr(author, name)) and name in vars(self)
            if replaced_method or getattr_static(type(self), name) is not getattr_static(
                author, name
            ):
                return None
        return getattr(self, attribute)

    def stored_identity(self) -> str | None:
        """The rule's name in stored results, which no subclass inherits."""
        name = vars(type(self)).get("stored_name")
        return name if name is None or self.version == 1 else f"{name}, version {self.version}"

    def first_memory(self, weights: jax.Array, extent: Array | None) -> Any:
        """`init`, given each feature's largest magnitude if that is known."""
        return isolated(self.init, weights)

    def _reach(self, memory: PyTree, sample: Sample, hyper: Hyper) -> jax.Array:
        """How far a step of size 1 can move a value, per unit of error. It caps the default α."""
        return jnp.maximum(sample.ratio, 1) * length(sample.features) ** 2


def built_in_rules() -> dict[str, type[Rule]]:
    """The package's rules, by their names in experiment files."""
    found = Rule.__subclasses__()
    for rule in found:  # the list grows as it is read
        found += rule.__subclasses__()
    ours = [rule for rule in found if rule.__module__.startswith(f"{__package__}.")]
    named = {vars(rule)["name"]: rule for rule in ours if "name" in vars(rule)}
    return dict(sorted(named.items()))
