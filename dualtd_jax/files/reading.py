"""The bytes of a file, as text or as arrays."""

import re
import unicodedata
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

MOST_TEXT_BYTES = 2**31
MOST_ARRAY_BYTES = 2**34


class Text(NamedTuple):
    text: str
    is_unicode: bool  # or else its encoding is only taken to be Windows-1252


def read_text(path: Path) -> str:
    return decoded(path).text


def decoded(path: Path) -> Text:
    """Unicode with a byte-order mark, UTF-8 or Windows-1252, with one spelling of each accent."""
    from bs4 import UnicodeDammit  # slow to import

    _require_size(path.stat().st_size, MOST_TEXT_BYTES)
    content, encodings = path.read_bytes() or b"\n", ["utf-8", "windows-1252", "latin-1"]
    found = UnicodeDammit(content, user_encodings=encodings)
    text = found.unicode_markup or ""
    if "\0" in text:
        raise ValueError("it has NUL characters, so it is not plain text; save it as UTF-8 text")
    for ending in "\r\r\n", "\r\n", "\r":  # the first is Python's csv module's, on Windows
        text = text.replace(ending, "\n")
    text = _composed(text.replace("\ufeff", ""))  # joined files have several
    return Text(text, str(found.original_encoding).startswith("utf"))


def _composed(text: str) -> str:
    """Letters joined with their accents. NFC alone would also merge, say, two Japanese names."""
    if unicodedata.is_normalized("NFC", text):
        return text
    alone = {x: unicodedata.normalize("NFC", x) for x in set(text)}
    kept = re.escape("".join(x for x, other in alone.items() if x != other and len(other) == 1))
    return re.sub(f"[^\0{kept}]+", lambda run: unicodedata.normalize("NFC", run[0]), text)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an .npz file by name, or the one of an .npy file."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                _require_size(path.stat().st_size, MOST_ARRAY_BYTES)
                file.seek(0)
                return {"array": np.lib.format.read_array(file, allow_pickle=False)}
            members = zipfile.ZipFile(file).infolist()
            _require_size(sum(member.file_size for member in members), MOST_ARRAY_BYTES)
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, ValueError) as error:
        raise ValueError(
            f"it cannot be read ({error}); write arrays of numbers or text with numpy.save or savez"
        ) from None


def _require_size(size: int, most: int) -> None:
    if size > most:
        raise ValueError(f"it holds {size:,} bytes, and the most is {most:,}")
