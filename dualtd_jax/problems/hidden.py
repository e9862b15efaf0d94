"""The hidden state: a terminal state that a problem may add last, and users' arrays leave out."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks


def with_hidden_row(rows: ArrayLike, states: int, hidden: bool) -> Any:
    """Append a row of zeros for the hidden state, if `rows` has one for every other state."""
    if not hidden or np.shape(rows)[:1] != (states - 1,):
        return rows
    module = jnp if checks.is_traced(rows) else np
    rows = module.asarray(rows)
    return module.concatenate([rows, module.zeros_like(rows[:1])])
