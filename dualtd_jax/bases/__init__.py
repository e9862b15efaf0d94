"""Bases for the dual form: k matrices Υ⁽ⁱ⁾, each row of which is a distribution over states."""

from dualtd_jax.bases.chains import aggregation, discounts, policies, powers
from dualtd_jax.bases.continuous import KernelBases, kernel
from dualtd_jax.bases.contract import Bases
from dualtd_jax.bases.features import dual_features
from dualtd_jax.bases.given import from_matrices, random

__all__ = [
    "Bases",
    "KernelBases",
    "aggregation",
    "discounts",
    "dual_features",
    "from_matrices",
    "kernel",
    "policies",
    "powers",
    "random",
]
