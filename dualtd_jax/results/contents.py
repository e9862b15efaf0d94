"""Which runs a folder holds, in `results.nc` and in pieces that are not yet merged."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dualtd_jax.results import additions, growth, share, storage
from dualtd_jax.results.frame import Frame, Labels, Piece
from dualtd_jax.results.stored_runs import StoredRuns

Masked = tuple[Labels, np.ndarray | bool]  # some settings and seeds, and a mask of their runs


class Contents:
    """A folder's runs, compared with those that a sweep requests.

    Attributes:
      done: the mask of the requested runs that are stored, (places, seeds).
      grown: a frame with room for every run, whether stored or requested.
      unmerged: whether `results.nc` must be written again even if no run is added.
    """

    def __init__(self, results: Path, pieces: Sequence[Path], request: Frame) -> None:
        heads = list(share.heads(pieces))
        self.pieces = {path: request.with_defaults(labels) for path, labels, _ in heads}
        self._provenances = {path: provenance for path, _, provenance in heads}
        self._results, self._request = results, request
        self._stored = stored = StoredRuns(results, request) if results.exists() else None
        self.attrs: dict[str, Any] = stored.attrs if stored else {}  # of `results.nc`

        self._masks: list[Masked] = [(labels, True) for labels in self.pieces.values()]
        if stored:
            self._masks.insert(0, _masked(stored.frame, stored.whole))
        self.done = _union(request, self._masks)
        held = replace(stored.frame, wanted=stored.present.any(1)) if stored else None
        self.grown = growth.extended(request, held, self.labels())
        self.unmerged = bool(self.pieces) or bool(held and growth.moves_runs(held, self.grown))

    def labels(self) -> list[Labels]:
        """The settings and seeds of `results.nc` and of each piece."""
        return [labels for labels, _ in self._masks]

    def additions(self) -> additions.Additions:
        """The user's additions to `results.nc`. Raises ValueError if growth would lose anything."""
        storage.require_replaceable(self._results)
        if not (stored := self._stored):
            return additions.Additions()
        if (partial := stored.present & ~stored.whole).any():
            request = self._request
            asked = _masked(request, np.broadcast_to(request.wanted, request.size[::-1]).T)
            lost = _union(self.grown, [_masked(stored.frame, partial)])
            if count := (lost & ~_union(self.grown, [asked, *self._masks])).sum():
                raise ValueError(
                    f"{self._results} was saved again without {stored.missing}, so {count:,} runs "
                    "that are not in this sweep cannot be kept; add them to the sweep to have "
                    "them computed again, or move the file away"
                )
        return additions.read(self._results, stored.variables, self.grown)

    def provenance(self) -> dict[str, str]:
        """Each device and version that some run was computed with."""
        found = {
            key: [
                part
                for one in (self.attrs, *self._provenances.values())
                for part in one.get(key, "").split(", ")
                if part
            ]
            for key in share.PROVENANCE
        }
        found["device"].sort()  # the pieces come in no fixed order
        return {key: ", ".join(dict.fromkeys(parts)) for key, parts in found.items()}

    def read(self) -> Iterator[Piece]:
        if self._stored:
            yield from self._stored.pieces()
        for path, labels in self.pieces.items():
            yield Piece(labels, share.read_runs(path, self._provenances[path]))


def _masked(frame: Frame, runs: np.ndarray) -> Masked:
    places = np.flatnonzero(runs.any(1))
    return frame.labels(places, np.arange(len(frame.seeds))), runs[places]


def _union(frame: Frame, masks: Iterable[Masked]) -> np.ndarray:
    """The mask of the frame's runs that are in any of these, (places, seeds)."""
    union = np.zeros(np.add(frame.size, 1), bool)  # index −1 takes the runs outside the frame
    for labels, runs in masks:
        places, seeds = np.broadcast_arrays(*np.ix_(*frame.locate(labels)))
        union[places[runs], seeds[runs]] = True  # an older folder may hold a setting twice
    return union[:-1, :-1]
