"""Converting the labels in a file to the indices of states and actions."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from dualtd_jax.files.sheets import Sheet

MISSING = "", "na", "n/a", "#n/a", "nan", "null", "none"
_MOST_UNVISITED = 10**5
_PLAIN = re.compile(r"0|-?[1-9][0-9]{0,17}")
# Whole numbers written as floats, by pandas in a column with gaps, or by NumPy. "1.000" is left
# out, because it may mean a thousand.
_AS_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]{0,14})[.,](?:00?|0{4,})|-?[0-9]\.[0-9]{6,}e\+[01][0-9]")


def listed(*columns: np.ndarray, as_spelled: bool = True) -> np.ndarray:
    """The distinct labels in order of appearance, or sorted if they are all whole numbers.

    A column of 1.0 and 2.0 names the same states as a column of 1 and 2. With `as_spelled`, the
    labels stay strings, and 1 and 1.0 differ within one column. Without it, whole numbers become
    integers.
    """
    import pandas  # slow to import

    found = [pandas.unique(column) for column in columns]
    found = [labels[labels != ""] for labels in found]
    labels = pandas.unique(np.concatenate(found))
    numbers = [_whole_numbers(x, as_spelled) for x in found]
    if any(x is None for x in numbers):
        return labels
    distinct, first = np.unique(np.concatenate(numbers), return_index=True)
    if as_spelled and len(distinct) == len(labels):
        return np.concatenate(found)[first]
    return distinct.astype(str).astype(object) if as_spelled else distinct


def own_labels(columns: list[np.ndarray]) -> np.ndarray:
    """The labels in a canonical order, which does not depend on the order of the rows."""
    labels = listed(*columns, as_spelled=False)
    if labels.dtype.kind != "i":
        present = [label for label in labels if label.casefold() not in MISSING]
        numbers = listed(np.array(present, object), as_spelled=False)
        if numbers.dtype.kind != "i":
            return np.sort(labels)
        labels = numbers
    largest = labels.max(initial=0)
    are_indices = labels.min(initial=0) >= 0 and largest < len(labels) + _MOST_UNVISITED
    return np.arange(largest + 1) if are_indices else labels.astype(str).astype(object)


def numbered(
    sheet: Sheet, column: str, labels: np.ndarray, missing: Collection[str] = ("",)
) -> np.ndarray:
    """The index in `labels` of each of the column's cells, or −1 for a `missing` word."""
    import pandas

    codes, words = pandas.factorize(sheet.text(column))
    known = (places := places_of(words, labels)) >= 0
    known[~known] = [word.casefold() in missing for word in words[~known]]
    sheet.require(known[codes], column, f"that is not one of {examples(labels)}")
    return places[codes]


def places_of(words: Sequence[str] | np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The index in `labels` of each word, or −1 if it is not there."""
    import pandas

    index = pandas.Index(labels.astype(str) if labels.dtype.kind == "i" else labels, object)
    places = index.get_indexer(pandas.Index(words, object))
    unknown = np.flatnonzero(places < 0).tolist()
    wholes = [None if (x := _from_float(words[at])) is None else str(x) for at in unknown]
    places[unknown] = index.get_indexer(pandas.Index(wholes, object))
    return places


def examples(labels: np.ndarray) -> str:
    more = f" and {len(labels) - 4:,} more" if len(labels) > 4 else ""
    return ", ".join(repr(str(label)) for label in labels[:4]) + more


def _whole_numbers(labels: np.ndarray, as_spelled: bool) -> Any:
    """The labels as numbers, or None."""
    if all(map(_PLAIN.fullmatch, labels)):
        return labels.astype(np.int64)
    numbers = [int(x) if _PLAIN.fullmatch(x) else _from_float(x) for x in labels]
    merged = as_spelled and len(set(numbers)) < len(labels)
    return None if None in numbers or merged else np.array(numbers)


def _from_float(label: str) -> int | None:
    number = float(label.replace(",", ".")) if _AS_FLOAT.fullmatch(label) else 0.5
    return int(number) if number.is_integer() and abs(number) < 2**53 else None
