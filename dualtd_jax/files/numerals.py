"""Parsing numbers as people write them: decimal commas, thousands marks, fractions, per cent."""

import math
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress

import numpy as np

_OTHER = {".": ",", ",": "."}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{_OTHER[mark]} '’]\d{{3}})+(?:[{mark}]\d*)?")
    for mark in _OTHER
}


def read(
    cells: np.ndarray, separator: str, missing: Collection[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Parse cells as numbers, and also return the mask of those that are ambiguous.

    `missing` words give NaN, and any other text gives +inf. "1.234" and "1,234" can each be read in
    two ways. The decimal mark is inferred from the unambiguous cells or, if there are none, from
    the file's separator.
    """
    with suppress(ValueError):  # a fast path for ordinary files
        text = "\n".join(cells.flat)
        usual = "," if separator == ";" else "."
        if _OTHER[usual] not in text and "_" not in text:
            plain = text.replace(",", ".").split("\n")
            numbers = np.fromiter(map(float, plain), float).reshape(cells.shape)
            if (numbers < math.inf).all():
                return numbers, np.zeros(cells.shape, bool)

    import pandas  # slow to import

    codes, words = pandas.factorize(cells.ravel())
    readings = np.array([_readings(word, missing) for word in words])
    point, comma = readings[:, 0], readings[:, 1]
    marks = [(np.isfinite(x) & np.isinf(y)).any() for x, y in ((point, comma), (comma, point))]
    ambiguous = np.isfinite(point) & np.isfinite(comma) & (point != comma)
    if marks[0] != marks[1]:
        by_point, doubtful = bool(marks[0]), ambiguous & False
    else:
        by_point = separator != ";"
        unusual = np.array([("," if by_point else ".") in word for word in words])
        doubtful = ambiguous & (unusual | marks[0])
    first, second = (point, comma) if by_point else (comma, point)
    numbers = np.where(np.isinf(first), second, first)
    return numbers[codes].reshape(cells.shape), doubtful[codes].reshape(cells.shape)


def _readings(word: str, missing: Collection[str]) -> tuple[float, float]:
    """The word's value if the decimal mark is a point, and its value if it is a comma."""
    if word.casefold() in missing:
        return math.nan, math.nan
    if not word.isascii():
        word = unicodedata.normalize("NFKC", word) if not set(word) & set("⁰¹²³⁴⁵⁶⁷⁸⁹") else ""
        word = word.replace("−", "-").replace("∞", "inf")
    return _number(word, "."), _number(word, ",")


def _number(word: str, mark: str) -> float:
    divisor = 1.0
    if word.endswith("%"):
        word, divisor = word[:-1].rstrip(), 100.0
    elif fraction := "/" in word and re.fullmatch(r"([+-]?\d+) ?/ ?([1-9]\d*)", word):
        word, divisor = fraction[1], float(fraction[2])
    if _GROUPED[mark].fullmatch(word):
        word = re.sub(f"[{_OTHER[mark]} '’]", "", word)
    if _OTHER[mark] in word or "_" in word:
        return math.inf
    try:
        number = float(word.replace(",", ".")) / divisor
    except ValueError:
        return math.inf
    return number if number < math.inf else math.inf
