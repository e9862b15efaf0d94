"""Names for the types that recur in signatures."""

from typing import Any, TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray  # on a device, being traced, or on the host
Scalar: TypeAlias = Array | np.number | float  # one number, which may be traced
Index: TypeAlias = Array | np.integer | int
Flag: TypeAlias = Array | np.bool_ | bool
# Nested containers of arrays, such as a learner's state, which Python's types cannot describe.
PyTree: TypeAlias = Any
