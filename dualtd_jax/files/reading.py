"""Reading a file as text or as arrays."""

import codecs
import re
import unicodedata
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

MOST_TEXT_BYTES = 2**31
MOST_ARRAY_BYTES = 2**34
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's mark, with which it begins
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


class Text(NamedTuple):
    text: str
    is_unicode: bool  # if not, the encoding is unknown and was assumed to be Windows-1252


def read_text(path: Path) -> str:
    return decoded(path).text


def decoded(path: Path) -> Text:
    """A file's text, with Unix line endings and with accents composed."""
    _require_size(path.stat().st_size, MOST_TEXT_BYTES)
    text, is_unicode = _decode(path.read_bytes() or b"\n")
    if "\0" in text:
        raise ValueError("it has NUL characters, so it is not plain text; save it as UTF-8 text")
    for ending in "\r\r\n", "\r\n", "\r":  # Python's csv module can write the first on Windows
        text = text.replace(ending, "\n")
    text = _composed(text.replace("\ufeff", ""))  # concatenated files have several marks
    return Text(text, is_unicode)


def _decode(content: bytes) -> Text:
    """Decode as the byte-order mark says, or else as UTF-8, or else as Windows-1252.

    Nothing is guessed from the content and no byte is replaced, so distinct labels stay distinct.
    """
    mark = next(filter(content.startswith, _BYTE_ORDER_MARKS), b"")
    content = content.removeprefix(mark)
    for encoding in _BYTE_ORDER_MARKS.get(mark, "utf-8"), "windows-1252":
        with suppress(UnicodeDecodeError):
            return Text(content.decode(encoding), encoding.startswith("utf"))
    return Text(content.decode("latin-1"), False)  # Windows-1252 leaves five bytes undefined


def _composed(text: str) -> str:
    """Join letters with their combining accents.

    Plain NFC would also replace single characters, which can merge two distinct Japanese names.
    """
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
