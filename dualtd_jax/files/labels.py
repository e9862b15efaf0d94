"""Turning the labels in a file into the numbers of states and actions."""

import re
from typing import Any

import numpy as np

from dualtd_jax.files.sheets import Sheet

_PLAIN = re.compile(r"0|-?[1-9][0-9]{0,17}")
# As pandas writes a column that has a gap, and as NumPy writes any. "1.000" may be a thousand.
_AS_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]{0,14})[.,](?:00?|0{4,})|-?[0-9]\.[0-9]{6,}e\+[01][0-9]")


def listed(*columns: np.ndarray, as_spelled: bool = True) -> np.ndarray:
    """The columns' labels: as they come, or in rising order if all are whole numbers.

    A column of 1.0 and 2.0 has the states of a column of 1 and 2. Within one column, they differ.
    """
    import pandas  # slow to import

    found = [pandas.unique(column) for column in columns]
    found = [labels[labels != ""] for labels in found]
    labels, numbers = pandas.unique(np.concatenate(found)), list(map(_whole_numbers, found))
    if any(x is None for x in numbers):
        return labels
    distinct, first = np.unique(np.concatenate(numbers), return_index=True)
    if as_spelled and len(distinct) == len(labels):
        return np.concatenate(found)[first]
    return distinct.astype(str).astype(object) if as_spelled else distinct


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
    wholes = [None if (x := _from_float(words[at])) is None else str(x) for at in unknown]
    places[unknown] = index.get_indexer(pandas.Index(wholes, object))
    return places


def examples(labels: np.ndarray) -> str:
    more = f" and {len(labels) - 4:,} more" if len(labels) > 4 else ""
    return ", ".join(repr(str(label)) for label in labels[:4]) + more


def _whole_numbers(labels: np.ndarray) -> Any:
    """The labels as numbers, if all are written in one way and no two are the same number."""
    if all(map(_PLAIN.fullmatch, labels)):
        return labels.astype(np.int64)
    numbers = list(map(_from_float, labels))
    return None if len(set(numbers) - {None}) < len(labels) else np.array(numbers)


def _from_float(label: str) -> int | None:
    number = float(label.replace(",", ".")) if _AS_FLOAT.fullmatch(label) else 0.5
    return int(number) if number.is_integer() and abs(number) < 2**53 else None
