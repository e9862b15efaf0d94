"""How long a run lasts, and when its error is recorded."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dualtd_jax.core import checks

_BLOCK = 4096
_RECORDS_OF_STEPS = 1000


class Limits(NamedTuple):
    """A budget as numbers that a kernel reads, so that a new budget needs no new kernel."""

    max_steps: Any
    records: Any
    spacing: Any  # steps from one record to the next, or None to record after each episode
    final_step: Any  # likewise None
    every: Any  # episodes from one record to the next, or None for 1
    episodes: Any  # likewise None


@dataclass(frozen=True)
class Budget:
    """Either so many episodes, or so many steps, with errors recorded at even spaces."""

    episodes: int | None
    total_steps: int | None
    max_steps: int
    every: int | None = None  # episodes or steps from one record to the next

    @classmethod
    def of(
        cls,
        episodes: int | None,
        total_steps: int | None,
        max_steps: int,
        record_every: int | None = None,
    ) -> "Budget":
        every = None if record_every is None else checks.whole_number("record_every", record_every)
        max_steps = checks.whole_number("max_steps", max_steps)
        if (episodes is None) == (total_steps is None):
            raise ValueError(
                f"episodes is {episodes} and total_steps is {total_steps}; pass exactly one of them"
            )
        if episodes is None:
            return cls(None, checks.whole_number("total_steps", total_steps), max_steps, every)
        return cls(checks.whole_number("episodes", episodes), None, max_steps, every)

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
        return -(-self._length // self._spacing)

    @property
    def axis(self) -> tuple[str, np.ndarray]:
        """The name and the coordinates of the records."""
        times = np.minimum(np.arange(1, self.records + 1) * self._spacing, self._length)
        return "episode" if self.episodes else "step", times

    @property
    def limits(self) -> Limits:
        always, spacing = (np.uint32(self.max_steps), np.int32(self.records)), self._spacing
        if not self.episodes:
            return Limits(*always, np.uint32(spacing), np.uint32(self._length - 1), None, None)
        if spacing == 1:
            return Limits(*always, None, None, None, None)
        return Limits(*always, None, None, np.uint32(spacing), np.uint32(self.episodes))

    @property
    def _length(self) -> int:
        return self.episodes or self.most_steps

    @property
    def _spacing(self) -> int:
        usual = 1 if self.episodes else -(-self.most_steps // _RECORDS_OF_STEPS)
        return min(self.every or usual, self._length)
