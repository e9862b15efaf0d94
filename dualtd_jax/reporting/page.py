"""The report's files, and the page that shows them all."""

from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from matplotlib.figure import Figure

from dualtd_jax.reporting import text
from dualtd_jax.results.storage import replacing

_MOST_ROWS_SHOWN = 200
_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>dualtd report</title>
<style>
body { font: 16px/1.45 system-ui, sans-serif; max-width: 68em; margin: 2em auto; padding: 0 1em }
figure { display: inline-block; vertical-align: top; margin: 0 1em 1.5em 0 }
figcaption { font-size: 90%; width: 0; min-width: 100% }
img { max-width: 100% }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: 0.15em 0.7em; border-bottom: 1px solid #ccc; white-space: nowrap }
pre { overflow-x: auto; background: #f4f4f4; padding: 1em }
.l { text-align: left } .r { text-align: right }
</style>
<h1>dualtd report</h1>"""


class Page:
    """All text is escaped here. Names of files are never the user's."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._parts = folder, [_HEAD]

    def add(self, tag: str, content: str) -> None:
        self._parts.append(f"<{tag}>{escape(content)}</{tag}>")

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # or each format would lay it out again
        for suffix, metadata in ("png", {}), ("pdf", {"CreationDate": None}):
            with replacing(self._folder / f"{name}.{suffix}") as draft:
                figure.savefig(draft, dpi=200, metadata=metadata)
        width = round(figure.get_figwidth() * 110)
        image = f'<img src="{name}.png" width="{width}" alt="{escape(caption)}">'
        links = _links(name, "pdf", "png")
        self._parts.append(
            f"<figure>{image}<figcaption>{escape(caption)} {links}</figcaption></figure>"
        )

    def table(self, name: str, data: pandas.DataFrame, shown: pandas.DataFrame | None) -> None:
        """`data` in full as CSV, and `shown`, which is text, as LaTeX and on the page."""
        exact = data.astype(object).where(data.notna(), "")
        self._write(f"{name}.csv", text.as_csv(list(data), exact.to_numpy().tolist()))
        if shown is not None:
            header, rows = list(shown), shown.to_numpy().tolist()
            alignment = "".join(
                "l" if x in ("Learner", "First", "Second", "Better") else "r" for x in header
            )
            self._write(f"{name}.tex", text.as_latex(header, rows, alignment))
            self._parts.append(text.as_html(header, rows[:_MOST_ROWS_SHOWN], alignment))
            if len(rows) > _MOST_ROWS_SHOWN:
                self.add("p", f"The files have all {len(rows):,} rows.")
        self._parts.append(f"<p>{_links(name, 'csv', *['tex'] * (shown is not None))}</p>")

    def finish(self) -> Path:
        return self._write("index.html", "\n".join([*self._parts, "</html>\n"]))

    def _write(self, name: str, content: str) -> Path:
        with replacing(self._folder / name) as draft:
            draft.write_text(content, "utf-8", newline="")
        return self._folder / name


def best_as_text(best: pandas.DataFrame) -> pandas.DataFrame:
    rows = [
        {
            "γ": f"{row.gamma:.12g}",
            "Learner": row.learner,
            "λ": f"{row.lam:.4g}",
            "α": "default" if np.isnan(row.step_size) else f"{row.step_size:.3g}",
            "Score": _number(row.score),
            "95% interval": _interval(row),
            "Diverged": f"{row.diverged:,} of {row.seeds:,}",
            "Diverged in grid": f"{row.grid_diverged:,} of {row.grid_runs:,}",
        }
        for row in best.itertuples()
    ]
    return pandas.DataFrame(rows)


def differences_as_text(differences: pandas.DataFrame) -> pandas.DataFrame:
    rows = [
        {
            "γ": f"{row.gamma:.12g}",
            "First": row.first,
            "Second": row.second,
            "First − second": _number(row.difference),
            "95% interval": _interval(row),
            "Diverged": f"{row.diverged} of {row.seeds}",
            "Test": row.test,
            "Adjusted p": _number(row.adjusted_p, ".2g"),
            "Better": row.better,
        }
        for row in differences.itertuples()
    ]
    return pandas.DataFrame(rows)


def _number(number: float, form: str = "#.4g") -> str:
    if np.isnan(number):
        return "n/a"
    written = format(abs(number), form).replace("inf", "∞").replace("e-", "e−").rstrip(".")
    return "−" * (number < 0) + written


def _interval(row: Any) -> str:
    return f"{_number(row.low)} to {_number(row.high)}" if np.isfinite(row.low) else "n/a"


def _links(name: str, *suffixes: str) -> str:
    return " ".join(f'<a href="{name}.{suffix}">{name}.{suffix}</a>' for suffix in suffixes)
