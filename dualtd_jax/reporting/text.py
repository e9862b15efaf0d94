"""Tables in each format, in which users' labels stay text."""

import csv
import html
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

_NUMBER = re.compile(r"[+-]?(?:inf|[0-9.]+(?:e[+-]?[0-9]+)?)")
_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*-`'"},  # options, and ligatures
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "−": "$-$",
    "∞": r"$\infty$",
    # pdfLaTeX has no Greek text. Unicode spells λ without its b.
    **{
        letter: f"$\\{name.title() if letter.isupper() else name.lower()}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
        for name in [unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")]
    },
}

Rows = Iterable[Sequence[Any]]


def as_csv(header: Sequence[str], rows: Rows) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def guarded(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky and len(cell) > 1 and not _NUMBER.fullmatch(cell) else cell

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([header, *(map(guarded, x) for x in rows)])
    return buffer.getvalue()


def as_latex(header: Sequence[str], rows: Rows, alignment: str) -> str:
    """A `tabular` that needs no package."""

    def line(cells: Sequence[str]) -> str:
        escaped = (" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in cells)
        return " & ".join(escaped) + r" \\"

    body = [r"\hline", line(header), r"\hline", *map(line, rows), r"\hline"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}", ""])


def as_html(header: Sequence[str], rows: Rows, alignment: str) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(alignment, map(html.escape, cells), strict=True)
        return f"<tr>{''.join(f'<{tag} class={side}>{cell}</{tag}>' for side, cell in pairs)}</tr>"

    return "\n".join(["<table>", line("th", header), *(line("td", x) for x in rows), "</table>"])


def for_matplotlib(label: Any) -> str:
    """Dollar signs would start mathematics, and a leading underscore hides a legend's entry."""
    text = " ".join(str(label).split()).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text
