"""Turning the labels in a file into the numbers of states and actions."""

import re
from typing import Any

import numpy as np

from dualtd_jax.files.sheets import Sheet

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_WHOLE_WITH_POINT = re.compile(r"(0|-?[1-9][0-9]{0,17})[.,]00?")


def listed(*columns: np.ndarray) -> np.ndarray:
    """The columns' labels: in rising order if all are whole numbers, and otherwise as they come."""
    import pandas  # slow to import

    found = [[label for label in pandas.unique(column) if label] for column in columns]
    numbers = [_whole_numbers(labels) for labels in found]
    # pandas writes 1.0 in a column that has a gap. Beside a column that writes 1, it is the same.
    if None not in numbers and any(_WHOLE.fullmatch(labels[0]) for labels in found if labels):
        return np.unique(np.concatenate(numbers).astype(np.int64)).astype(str).astype(object)
    return pandas.unique(np.array([label for labels in found for label in labels], object))


def numbered(sheet: Sheet, column: str, labels: np.ndarray) -> np.ndarray:
    """The place of each of the column's cells among `labels`, or −1 for an empty one."""
    import pandas

    codes, words = pandas.factorize(sheet.text(column))
    places = places_of(words, labels)[codes]
    known = (places >= 0) | (words == "")[codes]
    sheet.require(known, column, f"that is not one of {examples(labels)}")
    return places


def places_of(words: Any, labels: np.ndarray) -> np.ndarray:
    """The place of each word among `labels`, or −1."""
    import pandas

    index = pandas.Index(labels.astype(str) if labels.dtype.kind == "i" else labels, object)
    places = index.get_indexer(pandas.Index(words, object))
    unknown = np.flatnonzero(places < 0)
    wholes = [(x := _WHOLE_WITH_POINT.fullmatch(words[at])) and x[1] for at in unknown]
    places[unknown] = index.get_indexer(pandas.Index(wholes, object))
    return places


def examples(labels: np.ndarray) -> str:
    more = f" and {len(labels) - 4:,} more" if len(labels) > 4 else ""
    return ", ".join(repr(str(label)) for label in labels[:4]) + more


def _whole_numbers(labels: list[str]) -> Any:
    """The labels as numbers if no two are the same number, or None."""
    if all(map(_WHOLE.fullmatch, labels)):
        return list(map(int, labels))
    matches = list(map(_WHOLE_WITH_POINT.fullmatch, labels))
    numbers = [int(match[1]) for match in matches if match]
    return numbers if len(set(numbers)) == len(labels) else None
