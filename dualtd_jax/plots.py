"""Figures from a sweep's results. Each function draws on matplotlib `Axes` and returns them.

`results` is whatever `compare` takes, or what it returns. `gamma` picks one of several discounts,
whose errors cannot be compared. A cross at the top edge stands for diverged runs.
"""

from dualtd_jax.reporting.curves import differences, heat_map, learning_curves, sensitivity
from dualtd_jax.reporting.maps import occupancy, values

__all__ = ["differences", "heat_map", "learning_curves", "occupancy", "sensitivity", "values"]
