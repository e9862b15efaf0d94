"""The runs that a folder holds, in `results.nc` and in pieces."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dualtd_jax.results import results_file, share, storage
from dualtd_jax.results.frame import Frame, Labels, Piece


class Holdings:
    def __init__(self, results: Path, pieces: Sequence[Path]) -> None:
        heads = list(share.heads(pieces))
        self.pieces = {path: labels for path, labels, _ in heads}
        self._provenances = [provenance for *_, provenance in heads]
        self._masks: list[tuple[Labels, np.ndarray | bool]] = [
            (x, True) for x in self.pieces.values()
        ]
        self._results = results if results.exists() else None
        self.attrs: dict[str, Any] = {}  # of `results.nc`
        if self._results:
            with storage.opened(results) as stored:
                frame = Frame.of(stored)
                self.attrs = stored.attrs
                ran = stored["ran"].values.reshape(frame.size)
                self._masks.insert(0, (frame.labels(*map(np.arange, frame.size)), ran))

    def done(self, frame: Frame) -> np.ndarray:
        """The mask of the frame's runs that are here, (places, seeds)."""
        done = np.zeros(np.add(frame.size, 1), bool)  # the last row and column are for the rest
        for labels, ran in self._masks:
            done[np.ix_(*frame.locate(labels))] |= ran
        return done[:-1, :-1]

    def extend(self, frame: Frame) -> Frame:
        return frame.extended([labels for labels, _ in self._masks])

    def provenance(self) -> dict[str, str]:
        """Each device and version that some run was computed with."""
        found = {
            key: [
                part
                for one in (self.attrs, *self._provenances)
                for part in one.get(key, "").split(", ")
                if part
            ]
            for key in share.PROVENANCE
        }
        return {key: ", ".join(dict.fromkeys(parts)) for key, parts in found.items()}

    def read(self) -> Iterator[Piece]:
        if self._results:
            with storage.opened(self._results) as stored:
                yield from results_file.pieces(stored)
        for path, labels in self.pieces.items():
            yield Piece(labels, share.read_runs(path))
