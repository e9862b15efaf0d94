"""How long a run lasts, and when its error is recorded."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dualtd_jax import checks

_BLOCK = 4096


class Limits(NamedTuple):
    """A budget as numbers that a kernel reads, so that a new budget needs no new kernel."""

    max_steps: Any
    records: Any
    spacing: Any  # steps from one record to the next, or None to record after each episode
    final_step: Any  # likewise None


@dataclass(frozen=True)
class Budget:
    """Either so many episodes, recorded after each, or so many steps, recorded at even spaces."""

    episodes: int | None
    total_steps: int | None
    max_steps: int
    most_records: int = 1000  # on a budget of steps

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

    @property
    def most_steps(self) -> int:
        return self.total_steps or (self.episodes or 0) * self.max_steps

    @property
    def block_size(self) -> int:
        return min(2 ** self.most_steps.bit_length(), _BLOCK)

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
    def limits(self) -> Limits:
        always = np.uint32(self.max_steps), np.int32(self.records)
        if self.episodes:
            return Limits(*always, None, None)
        return Limits(*always, np.uint32(self._spacing), np.uint32(self.most_steps - 1))

    @property
    def _spacing(self) -> int:
        return -(-self.most_steps // self.most_records)
