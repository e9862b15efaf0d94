"""CSV as people and spreadsheets save it. Every cell is text until its column is asked for."""

import csv
import difflib
import io
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from dualtd_jax.files import numerals
from dualtd_jax.files.reading import read_text

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100
_FLAGS = {
    **dict.fromkeys(
        ["true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai", "verdadero"], True
    ),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux", "falso"], False),
    **dict.fromkeys(["", "na", "nan"], False),
}
# Names that may stand for an optional column, which it would be wrong to ignore.
_OTHER_NAMES = {
    "terminated": r"(?<!de)termin|dones?$|^(is|episode)?(end|ended|finished|last|final)$",
    "truncated": "trunc|timeout",
    "next_state": "^(statenext|snext|nextobs|newstate)",
    "step": "^timestep$",
    "ratio": "^rho$",
    "probability": "^(p|probs?|chance)$",
}


class Sheet:
    """The rows below a header, which is the first row that names the `required` columns.

    Other columns are ignored, unless their name is close to an `optional` one that is absent.
    """

    def __init__(self, path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> None:
        text = read_text(path)
        self._separator, above, start, self.header = _find_header(text, required)
        cells = _parse(text[start:], self._separator, len(self.header), above)
        blank = cells == ""
        comment = blank[:, 1:].all(1) & ~blank[:, 0]
        comment[comment] = [bool(re.match(r"#(\s|#|$)|```", cell)) for cell in cells[comment, 0]]
        kept = ~(blank.all(1) | comment | (cells == cells[0]).all(1))  # joined files repeat it
        self._cells, self.rows = cells[kept], above + 1 + np.flatnonzero(kept)
        self.empty_rows = above + 1 + np.flatnonzero(blank.all(1))
        if not len(self.rows):
            raise ValueError("it has a header and no rows")
        self._keys = [_key(name) for name in self.header]
        self._refuse_near_misses([*required, *optional])

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._keys

    def keep(self, chosen: np.ndarray) -> None:
        self._cells, self.rows = self._cells[chosen], self.rows[chosen]

    def others(self, *names: str) -> list[int]:
        """The columns that have a name, and not one of these."""
        row_numbers = re.compile(r"|index|unnamed:\d+")  # as pandas saves them
        left_out = {*filter(row_numbers.fullmatch, self._keys), *map(_key, names)}
        return [column for column, key in enumerate(self._keys) if key not in left_out]

    def text(self, column: str | int) -> np.ndarray:
        if isinstance(column, int):
            return self._cells[:, column]
        if self._keys.count(_key(column)) > 1:
            raise ValueError(f"two columns are called {column}; remove or rename one")
        return self._cells[:, self._keys.index(_key(column))]

    def labels(self, column: str) -> np.ndarray:
        self.require(self.text(column) != "", column, "fill it in, or remove the row")
        return self.text(column)

    def numbers(self, columns: Sequence[str | int], missing: Collection[str] = ()) -> np.ndarray:
        """(columns, rows), read together because they share a decimal mark. `missing` give NaN."""
        cells = np.stack([self.text(column) for column in columns])
        found, doubtful = numerals.read(cells, self._separator, missing)
        for column, numbers, doubts in zip(columns, found, doubtful, strict=True):
            cure = "its mark may be for decimals or for thousands, so add a 0 or remove the mark"
            self.require(~doubts, column, cure)
            self.require(~np.isinf(numbers), column, "write a finite number")
        return found

    def flags(self, column: str) -> np.ndarray:
        """True or false for each row. An empty cell is false, and so is an absent column."""
        import pandas  # slow to import

        if column not in self:
            return np.zeros(len(self.rows), bool)
        codes, words = pandas.factorize(self.text(column))
        flags = np.array([_FLAGS.get(word.casefold(), np.nan) for word in words], float)[codes]
        self.require(~np.isnan(flags), column, "write true or false")
        return flags == 1

    def require(self, ok: np.ndarray, column: str | int, cure: str) -> None:
        """Refuse the first row at which `ok` is false."""
        for at in np.flatnonzero(~ok)[:1]:
            name, cell = (
                self.header[column] if isinstance(column, int) else column,
                self.text(column)[at],
            )
            shown = repr(cell[:60]) if cell else "empty"
            raise ValueError(f"in row {self.rows[at]}, {name} is {shown}; {cure}")

    def _refuse_near_misses(self, known: Sequence[str]) -> None:
        absent: Mapping[str, str] = {_key(name): name for name in known if name not in self}
        for column in self.others(*known):
            key = self._keys[column]
            alike = [name for name in absent if name[0] == key[0]]
            vague = [x for x in absent if re.search(_OTHER_NAMES.get(absent[x], "^$"), key)]
            for meant in vague + difflib.get_close_matches(key, alike, cutoff=0.75):
                raise ValueError(
                    f"the column {self.header[column]!r} would be ignored; "
                    f"call it {absent[meant]!r} if it means that, and otherwise remove it"
                )


def _key(name: str) -> str:
    return re.sub(r"[\s_.#?\-]", "", name).casefold()


def _find_header(text: str, required: Sequence[str]) -> tuple[str, int, int, list[str]]:
    """The separator, the lines and the characters above the header, and the header's names."""
    wanted, nearest = set(map(_key, required)), list[str]()
    lines = itertools.islice(re.finditer(r".*\n?", text), _MOST_TITLE_LINES)
    for (above, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        try:
            (names,) = csv.reader([line[0]], delimiter=separator, skipinitialspace=True)
        except csv.Error:  # a field too long to be a name
            continue
        names = [name.strip() for name in names]
        if wanted <= set(map(_key, names)) and sum(map(bool, names)) > 1:
            while not names[-1]:
                names.pop()
            return separator, above, line.start(), names
        nearest = max(nearest, names, key=lambda x: len(wanted.intersection(map(_key, x))))
    _refuse_header(text, required, nearest)


def _refuse_header(text: str, required: Sequence[str], nearest: list[str]) -> NoReturn:
    if not text.strip():
        raise ValueError("it is empty")
    missing = [name for name in required if _key(name) not in map(_key, nearest)]
    if nearest and missing:
        raise ValueError(
            f"its header has no column {' or '.join(map(repr, missing))}; "
            f"its columns are {', '.join(map(repr, nearest[:12]))}"
        )
    raise ValueError(
        f"it has no header; add a first row that names {', '.join(required)} and any other "
        "columns, with commas, semicolons or tabs between them"
    )


def _parse(text: str, separator: str, width: int, above: int) -> Any:
    """The cells without their surrounding spaces, (rows, width), from the header on."""
    import pandas  # slow to import

    mark = re.escape(separator)
    if f"{separator}\n" in text or f"{separator} \n" in text or text.endswith(separator):
        text = re.sub(rf"(?m)(?<![{mark} ])[{mark} ]++$", "", text)
    try:
        frame = pandas.read_csv(
            io.StringIO(text),
            sep=separator,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pandas.errors.ParserError as error:
        if found := re.search(r"in line (\d+), saw (\d+)", str(error)):
            raise ValueError(
                f"row {above + int(found[1])} has {found[2]} cells and the header has {width}; "
                f"name every column, and put quotes around a cell that holds {separator!r}"
            ) from None
        raise ValueError(f"a quotation mark may be unmatched ({str(error).strip()})") from None
    if len(frame) < text.rstrip("\n").count("\n") + 1:  # some cell has several lines
        for (row, _), cell in np.ndenumerate(frame.to_numpy()):
            if "\n" in cell and cell.count(separator) >= width - 1:
                raise ValueError(
                    f"a quotation mark in row {above + row + 1} takes in the rows below it; "
                    "remove it, or close it"
                )
    is_tight = text.isascii() and not any(space in text for space in {*' \t"'} - {separator})
    return frame.to_numpy() if is_tight else np.frompyfunc(str.strip, 1, 1)(frame.to_numpy())
