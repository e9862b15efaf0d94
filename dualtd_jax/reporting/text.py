"""Tables as CSV, LaTeX and HTML, with users' labels escaped for each format."""

import csv
import html
import io
import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

TITLE_WIDTH = 32  # in characters, above one panel of several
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
    **{
        symbol: f"$\\{name}$"
        for symbol, name in zip(
            "∞≤≥≈≠∈∇∂→←ϵϕϑ′",
            "infty leq geq approx neq in nabla partial to gets epsilon phi vartheta prime".split(),  # noqa: SIM905
            strict=True,
        )
    },
    **{
        small: rf"${mark}{{{plain}}}$"
        for mark, smalls in [("_", "₀₁₂₃₄₅₆₇₈₉₊₋"), ("^", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻")]
        for small, plain in zip(smalls, "0123456789+-", strict=True)
    },
    "±": r"$\pm$",
    # pdfLaTeX has no Greek text. Unicode spells λ without its b.
    **{
        letter: f"$\\{name.title() if letter.isupper() else name.lower()}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
        for name in [unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")]
    },
}

Rows = Iterable[Sequence[str]]


def as_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def guarded(cell: object) -> object:
        if not isinstance(cell, str) or len(cell) < 2 or _NUMBER.fullmatch(cell):
            return cell
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([header, *(map(guarded, x) for x in rows)])
    return buffer.getvalue()


def as_latex(header: Sequence[str], rows: Rows, alignment: str, notes: Sequence[str]) -> str:
    """A `tabular` that needs no package. The notes come first, as comments for its caption."""

    def line(cells: Sequence[str]) -> str:
        escaped = (" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in cells)
        return " & ".join(escaped) + r" \\"

    body = [r"\hline", line(header), r"\hline", *map(line, rows), r"\hline"]
    comments = [f"% {' '.join(note.split())}" for note in notes]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}", ""])


def as_html(header: Sequence[str], rows: Rows, alignment: str) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(alignment, map(html.escape, cells), strict=True)
        return f"<tr>{''.join(f'<{tag} class={side}>{cell}</{tag}>' for side, cell in pairs)}</tr>"

    return "\n".join(["<table>", line("th", header), *(line("td", x) for x in rows), "</table>"])


def for_matplotlib(label: object, width: int = 60) -> str:
    """Wrap and escape a label, as `$` starts mathematics and a leading `_` hides a legend entry."""
    text = textwrap.fill(str(label), width, max_lines=5, placeholder="…").replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def symbol(setting: str) -> str:
    return {"beta": "β", "epsilon": "ε", "eta": "η"}.get(setting, setting)


def estimate(mean: float, high: float) -> str:
    """The text "mean ± half-width", rounded to two digits of the half-width."""
    if not math.isfinite(high) or not high > mean:
        return number(mean, ".4g")
    decimals = 1 - math.floor(math.log10(high - mean))
    if not -2 <= decimals <= 7:
        return f"{number(mean, '.4g')} ± {number(high - mean, '.1g')}"
    return " ± ".join(number(x, f".{max(decimals, 0)}f") for x in (mean, high - mean))


def number(value: float, form: str) -> str:
    return "n/a" if math.isnan(value) else format(value, form).replace("inf", "∞").replace("-", "−")
