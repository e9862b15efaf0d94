"""Figures from a sweep's results. Each function draws on matplotlib `Axes` and returns them.

`results` is anything that `compare` takes or returns. If the sweep has several discounts, `gamma`
picks one, as their errors cannot be compared. A cross at the top edge marks diverged runs.
"""

from dualtd_jax.reporting.curves import differences, heat_map, learning_curves, sensitivity
from dualtd_jax.reporting.maps import occupancy, value_surface, values

__all__ = [
    "differences",
    "heat_map",
    "learning_curves",
    "occupancy",
    "sensitivity",
    "value_surface",
    "values",
]
