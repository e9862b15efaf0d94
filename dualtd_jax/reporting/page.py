"""The report's files, and the page that shows them all."""

import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas
from matplotlib.figure import Figure

from dualtd_jax.reporting import text
from dualtd_jax.results.storage import replacing

_MOST_ROWS_SHOWN = 200
_TEXT_COLUMNS = "Learner", "First", "Second", "Better", "Problem", "Claim", "About", "Verdict"
_LINK = re.compile(r'<a href="([a-z][a-z0-9.-]*\.(?:csv|pdf|png|tex))">')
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

    def __init__(self, folder: Path, name: str = "index.html") -> None:
        self._folder, self._name, self._parts = folder, name, [_HEAD]

    def add(self, tag: str, content: str) -> None:
        self._parts.append(f"<{tag}>{escape(content)}</{tag}>")

    def figure(self, name: str, figure: Figure, caption: str, quickly: bool = False) -> None:
        """As PDF and PNG or, `quickly`, only as a PNG at the figure's own resolution."""
        formats: dict[str, Any] = {"png": {}}
        if not quickly:
            formats = {"pdf": {"metadata": {"CreationDate": None}}, "png": {"dpi": 200}}
            figure.draw_without_rendering()
            figure.set_layout_engine("none")  # or each format would lay it out again
        for suffix, options in formats.items():
            with replacing(self._folder / f"{name}.{suffix}") as draft:
                figure.savefig(draft, **options)
        width = round(figure.get_figwidth() * 110)
        image = f'<img src="{name}.png" width="{width}" alt="{escape(caption)}">'
        links = _links(name, *formats)
        self._parts.append(
            f"<figure>{image}<figcaption>{escape(caption)} {links}</figcaption></figure>"
        )

    def table(
        self,
        name: str,
        data: pandas.DataFrame,
        shown: pandas.DataFrame | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """`data` in full as CSV, and `shown`, which is text, as LaTeX and on the page."""
        exact = data.astype(object).where(data.notna(), "")
        self._write(f"{name}.csv", text.as_csv(list(data), exact.to_numpy().tolist()))
        if shown is not None:
            header, rows = list(shown), shown.to_numpy().tolist()
            alignment = "".join("l" if name in _TEXT_COLUMNS else "r" for name in header)
            self._write(f"{name}.tex", text.as_latex(header, rows, alignment, notes))
            self._parts.append(text.as_html(header, rows[:_MOST_ROWS_SHOWN], alignment))
            if len(rows) > _MOST_ROWS_SHOWN:
                self.add("p", f"The files have all {len(rows):,} rows.")
        links = _links(name, "csv", *["tex"] * (shown is not None))
        self._parts.append(f"<p>{escape(' '.join(notes))} {links}</p>")

    def finish(self) -> Path:
        """Write the page, and remove the files that only the page before it had."""
        path, content = self._folder / self._name, "\n".join([*self._parts, "</html>\n"])
        before = path.read_text("utf-8", "replace") if path.exists() else ""
        self._write(path.name, content)
        if before.startswith(_HEAD[: _HEAD.index("<style>")]):
            for name in {*_LINK.findall(before)} - {*_LINK.findall(content)}:
                (self._folder / name).unlink(missing_ok=True)
        return path

    def _write(self, name: str, content: str) -> None:
        with replacing(self._folder / name) as draft:
            draft.write_text(content, "utf-8", newline="")


def _links(name: str, *suffixes: str) -> str:
    return " ".join(f'<a href="{name}.{suffix}">{name}.{suffix}</a>' for suffix in suffixes)
