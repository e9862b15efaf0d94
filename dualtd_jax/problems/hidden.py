"""The terminal state that a problem may add after the user's own, which their arrays leave out."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import checks


def with_hidden_row(rows: Any, states: int, hidden: bool) -> Any:
    """`rows` with zeros for the hidden state, if there is one and that is all that it lacks."""
    if not hidden or np.shape(rows)[:1] != (states - 1,):
        return rows
    module = jnp if checks.is_traced(rows) else np
    rows = module.asarray(rows)
    return module.concatenate([rows, module.zeros_like(rows[:1])])
