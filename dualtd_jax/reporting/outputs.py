"""Writing a command's files among the user's, and replacing only those that it wrote."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from dualtd_jax.results import storage

_HEADER = "# dualtd replaces or removes a file only while it has one of these checksums.\n"
_ENTRY = re.compile(r"([0-9a-f]{64})  ([^/\\\n]+)\n")


class Outputs:
    """A command's files are those whose checksums are in `record`, a `sha256sum` file.

    If there is no record yet, `unrecorded()` names the files that an older version wrote.
    """

    def __init__(self, record: Path, unrecorded: Callable[[], Iterable[str]] = list) -> None:
        self._folder, self._record, self._unrecorded = record.parent, record, unrecorded

    def require_free(self, names: Iterable[str]) -> dict[str, str]:
        """Refuse if the user has a file of one of these names. Returns our files' checksums."""
        ours = self._ours()
        paths = (self._folder / name for name in names if name not in ours)
        if taken := [path.name for path in paths if os.path.lexists(path)]:
            raise self._refusal(taken)
        return ours

    def write(self, contents: Mapping[str, bytes], keep: tuple[str, ...] = ()) -> None:
        """Write these files, and remove our others unless their names end as in `keep`."""
        old = self.require_free(contents)
        new = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        names = {*old, *new, self._record.name}
        storage.remove_drafts(self._folder, "|".join(map(re.escape, names)))
        # Record both checksums first, as an interruption may leave either version of a file.
        self._save_record([*old.items(), *new.items()])
        for name, content in contents.items():
            storage.write(self._folder / name, content)
        kept = {name: checksum for name, checksum in old.items() if name.endswith(keep)} | new
        for name in old.keys() - kept.keys():
            storage.remove(self._folder / name)
        self._save_record(kept.items())

    def _ours(self) -> dict[str, str]:
        if not os.path.lexists(self._record):
            return {name: self._checksum(name) for name in self._unrecorded()}
        text = self._record.read_text("utf-8", "replace") if is_plain_file(self._record) else ""
        if _ENTRY.sub("", text) != _HEADER:
            raise self._refusal([self._record.name])
        return {
            name: checksum
            for checksum, name in _ENTRY.findall(text)
            if is_plain_file(self._folder / name) and self._checksum(name) == checksum
        }

    def _checksum(self, name: str) -> str:
        with (self._folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _save_record(self, checksums: Iterable[tuple[str, str]]) -> None:
        lines = "".join(f"{checksum}  {name}\n" for name, checksum in checksums)
        storage.write(self._record, (_HEADER + lines).encode())

    def _refusal(self, names: list[str]) -> ValueError:
        return ValueError(
            f"{self._folder.absolute()} has files that dualtd did not write, or that may have been "
            f"edited since: {', '.join(names)}; move them away, or write somewhere else"
        )


def is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
