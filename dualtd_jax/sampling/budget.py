"""How long a run lasts, and when its error is recorded."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from dualtd_jax import checks

_BLOCK, _LONG_BLOCK = 4096, 8192  # any longer, and JAX 0.12 does not fuse float64 loops
_RECORDS_OF_STEPS = 1000


@dataclass(frozen=True)
class Budget:
    """Either so many episodes, recorded after each, or so many steps, recorded at even spaces."""

    episodes: int | None
    total_steps: int | None
    max_steps: int
    largest_block: int = _BLOCK

    @classmethod
    def of(cls, episodes: int | None, total_steps: int | None, max_steps: int) -> "Budget":
        max_steps = checks.whole_number("max_steps", max_steps)
        if (episodes is None) == (total_steps is None):
            raise ValueError(
                f"episodes is {episodes} and total_steps is {total_steps}; pass exactly one of them"
            )
        if episodes is None:
            return cls(None, checks.whole_number("total_steps", total_steps), max_steps)
        return cls(checks.whole_number("episodes", episodes), None, max_steps)

    def in_long_blocks(self, may_terminate: bool) -> "Budget":
        """With fewer calls, if the run is sure to be long enough to make up for the padding."""
        least_steps = self.episodes if self.episodes and may_terminate else self.most_steps
        return replace(self, largest_block=_LONG_BLOCK) if least_steps >= 10 * _LONG_BLOCK else self

    @property
    def most_steps(self) -> int:
        return self.total_steps or (self.episodes or 0) * self.max_steps

    @property
    def block_size(self) -> int:
        return min(2 ** self.most_steps.bit_length(), self.largest_block)

    @property
    def most_blocks(self) -> int:
        return -(-self.most_steps // self.block_size)

    @property
    def records(self) -> int:
        return self.episodes or -(-self.most_steps // self._spacing)

    @property
    def axis(self) -> tuple[str, np.ndarray]:
        """The name and the coordinates of the records."""
        counts = np.arange(1, self.records + 1)
        if self.episodes:
            return "episode", counts
        return "step", np.minimum(counts * self._spacing, self.most_steps)

    @property
    def _spacing(self) -> int:
        return -(-self.most_steps // _RECORDS_OF_STEPS)

    def is_due(self, ended: jax.Array, step: jax.Array) -> jax.Array:
        """Whether a record follows the step of this number, which may have ended an episode."""
        if self.episodes:
            return ended
        return ((step + 1) % self._spacing == 0) | (step + 1 == self.most_steps)
