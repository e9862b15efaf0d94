"""The few facts about a rule that determine its exact limit."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from dualtd_jax.core import checks
from dualtd_jax.core.types import Array


@dataclass(frozen=True)
class StandardForm:
    """A rule's declaration that, as α tends to 0, its mean update is that of a known family.

    `exact.fixed_point` takes the declaration on trust. `StandardForm()` describes TD(λ).

    Args:
      trace: the eligibility trace z, which is "accumulating", "replacing" or "emphatic".
      update: how the rule seeks E[δz] = 0. "td" follows δz, "gtd2" and "tdc" descend the projected
        Bellman error (MSPBE), and "lstd" solves the equation. A "tdc" rule has the setting `eta`.
      regularization: the name of the setting β by which a gradient rule's h decays, if it has one.
    """

    trace: Literal["accumulating", "replacing", "emphatic"] = "accumulating"
    update: Literal["td", "gtd2", "tdc", "lstd"] = "td"
    regularization: str | None = None

    def __post_init__(self) -> None:
        checks.require_known("trace", [self.trace], ["accumulating", "replacing", "emphatic"])
        checks.require_known("update", [self.update], ["td", "gtd2", "tdc", "lstd"])
        if self.update != "td" and self.trace != "accumulating":
            raise ValueError(
                f"the limit of {self.update!r} with {self.trace} traces is not known; "
                "use accumulating traces, or declare no standard form"
            )
        if self.regularization is not None and not self.is_gradient:
            raise ValueError(f"{self.update!r} has no h to regularise; remove regularization")

    @property
    def is_gradient(self) -> bool:
        return self.update in ("gtd2", "tdc")


def feature_units(extent: Array) -> jax.Array:
    """The unit in which an "lstd" rule measures each feature, given its largest magnitude."""
    return jnp.where(extent > 0, extent, 1)
