"""Reading CSV as people and spreadsheets save it. Cells stay strings until a column is needed."""

import csv
import io
import itertools
import re
import string
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from dualtd_jax.files import numerals
from dualtd_jax.files.columns import Columns, Naming, key, refuse_near_miss, shown
from dualtd_jax.files.reading import decoded

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 100
_LABELS = "state", "next_state", "action", "episode"
_FLAGS = {
    **dict.fromkeys(
        ["true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai", "verdadero"], True
    ),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux", "falso"], False),
    **dict.fromkeys(["", "na", "nan"], False),
}


class Sheet:
    """A CSV table. Its header is the first row that names all the `required` columns.

    A column's role is what it holds, such as "reward". Columns without a role are ignored, unless
    the name is close to that of a missing `optional` role. `columns` and `labels` are as in
    `Naming`.
    """

    def __init__(
        self,
        path: Path,
        required: Sequence[str],
        optional: Sequence[str] = (),
        columns: Columns | None = None,
        labels: Collection[str] = (),
    ) -> None:
        text, is_unicode = decoded(path)
        self._naming = naming = Naming([*required, *optional], columns, labels)
        self._separator, above, start, self.header = _find_header(text, required, naming)
        text = text[start:]
        spaced = _parse(text, self._separator, len(self.header), above)
        is_tight = text.isascii() and not any(x in text for x in {*' \t"'} - {self._separator})
        cells = spaced if is_tight else np.asarray(np.frompyfunc(str.strip, 1, 1)(spaced))
        blank = cells == ""
        comment = blank[:, 1:].all(1) & ~blank[:, 0]
        comment[comment] = [bool(re.match(r"#(\s|#|$)|```", cell)) for cell in cells[comment, 0]]
        # Joined files repeat the header.
        kept = ~(blank.all(1) | comment | (cells == cells[0]).all(1))
        self._cells, self.rows = cells[kept], above + 1 + np.flatnonzero(kept)
        self.empty_rows = above + 1 + np.flatnonzero(blank.all(1))
        if not len(self.rows):
            raise ValueError("it has a header and no rows")
        self._claims = naming.claims(self.header)
        absent = [role for role in optional if role not in self]
        for column in self.others():
            refuse_near_miss(self.header[column], absent)
        if not is_unicode and re.search("[\x85\xa0]", text):
            named = [x for role in _LABELS for x in self._claims.get(role, ())]
            _refuse_lost_letters(spaced[kept][:, named])

    def __contains__(self, role: str) -> bool:
        return role in self._claims

    def keep(self, chosen: np.ndarray) -> None:
        self._cells, self.rows = self._cells[chosen], self.rows[chosen]

    def name(self, column: str | int) -> str:
        """What the file calls a column, unless that is only another spelling of its role."""
        name = self.header[self._place(column)]
        return column if isinstance(column, str) and key(name) == key(column) else name

    def is_guess(self, role: str) -> bool:
        """Whether the role was assigned only because the column's name is an alias of it."""
        return role in self and self._naming.is_guess(role, self.name(role))

    def has_another(self, role: str) -> bool:
        """Whether an unread column's name is also an alias of the role."""
        return any(self._naming.may_mean(role, self.header[x]) for x in self.unread())

    def release(self, role: str) -> None:
        """Undo a guess, so that no column has this role."""
        del self._claims[role]

    def unread(self) -> list[int]:
        """The columns that have no role, and that the user has not said to ignore."""
        claimed = {*itertools.chain(*self._claims.values())}
        return [column for column in range(len(self.header)) if column not in claimed]

    def others(self) -> list[int]:
        """The unread columns that have a name."""
        row_numbers = re.compile(r"|index|unnamed:\d+")  # as pandas saves them
        return [x for x in self.unread() if not row_numbers.fullmatch(key(self.header[x]))]

    def text(self, column: str | int) -> np.ndarray:
        return self._cells[:, self._place(column)]

    def labels(self, column: str) -> np.ndarray:
        self.require(self.text(column) != "", column, "fill it in, or remove the row")
        return self.text(column)

    def numbers(
        self,
        columns: Sequence[str | int],
        missing: Collection[str] = (),
        unbounded: Collection[str] = (),
    ) -> np.ndarray:
        """Parse columns as numbers, (columns, rows). They must share one decimal mark.

        `missing` words give NaN, and the `unbounded` columns may hold −inf.
        """
        cells = np.stack([self.text(column) for column in columns])
        found, doubtful = numerals.read(cells, self._separator, missing)
        for column, numbers, doubts in zip(columns, found, doubtful, strict=True):
            cure = "its mark may be for decimals or for thousands, so add a 0 or remove the mark"
            self.require(~doubts, column, cure)
            wrong = numbers == np.inf if column in unbounded else np.isinf(numbers)
            self.require(~wrong, column, "write a finite number")
        return found

    def any_numbers(self, cells: np.ndarray) -> np.ndarray:
        """The cells as numbers, or all NaN if any of them is not a number."""
        for part in cells[:10], cells:  # trying a few first is faster for text
            if not np.isfinite(found := numerals.read(part, self._separator, ())[0]).all():
                return np.full(len(cells), np.nan)
        return found

    def flags(self, column: str) -> np.ndarray:
        """True or false for each row. An empty cell is false, and so is an absent column."""
        if column not in self:
            return np.zeros(len(self.rows), bool)
        flags = as_flags(self.text(column))
        self.require(~np.isnan(flags), column, "write true or false")
        return flags == 1

    def require(self, ok: np.ndarray, column: str | int, cure: str) -> None:
        """Raise a ValueError about the first row at which `ok` is false."""
        for at in np.flatnonzero(~ok)[:1]:
            cell = repr(self.text(column)[at][:60]) if self.text(column)[at] else "empty"
            raise ValueError(f"in row {self.rows[at]}, {self.name(column)} is {cell}; {cure}")

    def _place(self, column: str | int) -> int:
        if isinstance(column, int):
            return column
        first, *others = self._claims[column]
        for other in others:
            one, two = self.header[first], self.header[other]
            if key(one) == key(two):
                raise ValueError(f"two columns are called {one}; remove or rename one")
            if (self._cells[:, first] != self._cells[:, other]).any():
                raise ValueError(
                    f"the columns {one!r} and {two!r} may both be {column}; "
                    f"say which alone is, as in columns={ {one: column} }"
                )
        return first


def as_flags(cells: np.ndarray) -> np.ndarray:
    """1 for true, 0 for false, and NaN for any other word."""
    import pandas  # slow to import

    codes, words = pandas.factorize(cells)
    return np.array([_FLAGS.get(word.casefold(), np.nan) for word in words], float)[codes]


def _refuse_lost_letters(cells: np.ndarray) -> None:
    """Reject labels that differ by a Windows-1252 no-break space, a letter in DOS encodings."""
    seen = {"": ""}
    for cell in sorted({x.strip(string.whitespace) for x in cells.flat}):
        if (other := seen.setdefault(cell.strip(), cell)) != cell:
            raise ValueError(
                f"{cell!r} differs from {other!r} by a no-break space or by a letter, and the file "
                "does not say which encoding it has; save it as UTF-8"
            )


def _find_header(
    text: str, required: Sequence[str], naming: Naming
) -> tuple[str, int, int, list[str]]:
    """The separator, the numbers of lines and of characters above the header, and its names."""
    nearest, fewest = list[str](), len(required)
    lines = itertools.islice(re.finditer(r".*\n?", text), _MOST_TITLE_LINES)
    for (above, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        try:
            (names,) = csv.reader([line[0]], delimiter=separator, skipinitialspace=True)
        except csv.Error:  # a field too long to be a name
            continue
        names = [name.strip() for name in names]
        missing = len({*required} - naming.claims(names).keys())
        if not missing and sum(map(bool, names)) > 1:
            while not names[-1]:
                names.pop()
            naming.require_mapped(names)
            return separator, above, line.start(), names
        if missing < fewest:
            nearest, fewest = names, missing
    _refuse_header(text, required, nearest, naming)


def _refuse_header(
    text: str, required: Sequence[str], nearest: list[str], naming: Naming
) -> NoReturn:
    if not text.strip():
        raise ValueError("it is empty")
    missing = [name for name in required if name not in naming.claims(nearest)]
    if nearest and missing:
        naming.require_mapped(nearest)
        raise ValueError(
            f"its header has no column {' or '.join(map(repr, missing))}; its columns are "
            f"{shown(nearest)}, so rename one, or pass columns={ {'its name': missing[0]} }"
        )
    raise ValueError(
        f"it has no header; add a first row that names {', '.join(required)} and any other "
        "columns, with commas, semicolons or tabs between them, or map other names with columns="
    )


def _parse(text: str, separator: str, width: int, above: int) -> np.ndarray:
    """The cells, (rows, width), from the header on."""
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
    return frame.to_numpy()
