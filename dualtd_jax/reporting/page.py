"""The report's files, and the page that shows them all."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas

from dualtd_jax.reporting import text
from dualtd_jax.reporting.outputs import Outputs, is_plain_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SECONDS_TO_FINISH = 5  # from writing a page's last file to writing the page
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
    """Collects an HTML page and its files, and writes them all in `finish`.

    It escapes all text. File names are not escaped, so they must never come from the user.
    """

    def __init__(
        self, path: Path, files: Iterable[str], data_of: Mapping[str, list[str]] | None = None
    ) -> None:
        """Raises ValueError if the user has a file where the page or one of its `files` may go.

        `data_of` names the data files that come with a figure.
        """
        self._path, self._parts, self._files = path, [_HEAD], dict[str, bytes]()
        unrecorded = partial(_untouched_files, path, data_of or {})
        self._outputs = Outputs(path.with_suffix(".sha256"), unrecorded)
        self._outputs.require_free([path.name, *files])

    def data(self, name: str, content: bytes) -> None:
        """Add a netCDF file, which later reports do not remove."""
        self._files[f"{name}.nc"] = content

    def add(self, tag: str, content: str) -> None:
        self._parts.append(f"<{tag}>{escape(content)}</{tag}>")

    def figure(self, name: str, figure: "Figure", caption: str, quickly: bool = False) -> None:
        """Add a figure as PDF and PNG or, `quickly`, only as a PNG at its own resolution."""
        formats: dict[str, Any] = {"png": {}}
        if not quickly:
            formats = {"pdf": {"metadata": {"CreationDate": None}}, "png": {"dpi": 200}}
            figure.draw_without_rendering()
            figure.set_layout_engine("none")  # or each format would lay it out again
        for suffix, options in formats.items():
            figure.savefig(buffer := io.BytesIO(), format=suffix, **options)
            self._files[f"{name}.{suffix}"] = buffer.getvalue()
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
        """Add `data` as CSV, and its formatted version `shown` as LaTeX and on the page."""
        exact = data.astype(object).where(data.notna(), "")
        self._text(f"{name}.csv", text.as_csv(list(data), exact.to_numpy().tolist()))
        if shown is not None:
            header, rows = list(shown), shown.to_numpy().tolist()
            alignment = "".join("l" if name in _TEXT_COLUMNS else "r" for name in header)
            self._text(f"{name}.tex", text.as_latex(header, rows, alignment, notes))
            self._parts.append(text.as_html(header, rows[:_MOST_ROWS_SHOWN], alignment))
            if len(rows) > _MOST_ROWS_SHOWN:
                self.add("p", f"The files have all {len(rows):,} rows.")
        links = _links(name, "csv", *["tex"] * (shown is not None))
        self._parts.append(f"<p>{escape(' '.join(notes))} {links}</p>")

    def finish(self) -> Path:
        """Write the page and its files, and remove the earlier report's other files."""
        self._parts.append(f"<p>Checksums of these files: {_links(self._path.stem, 'sha256')}</p>")
        self._text(self._path.name, "\n".join([*self._parts, "</html>\n"]))
        self._outputs.write(self._files, keep=(".nc",))
        return self._path

    def _text(self, name: str, content: str) -> None:
        self._files[name] = content.encode()


def _untouched_files(page: Path, data_of: Mapping[str, list[str]]) -> list[str]:
    """The files of an older report with no checksums, if their times show them to be unedited.

    They were written in the order of their links, after their data and just before the page.
    """
    content = page.read_text("utf-8", "replace") if is_plain_file(page) else ""
    if not (content.startswith(_HEAD) and content.endswith("</html>\n")):
        return []
    linked, finished = _LINK.findall(content), page.stat().st_mtime
    paths = map(page.with_name, [*(x for name in linked for x in data_of.get(name, ())), *linked])
    times = {path.name: path.stat().st_mtime for path in paths if is_plain_file(path)}
    times = {name: time for name, time in times.items() if time <= finished}
    in_order = [*times.values()] == sorted(times.values())  # a copied folder seldom keeps it
    just_before = bool(times) and finished - max(times.values()) < _MOST_SECONDS_TO_FINISH
    # Writing the page changed the folder's modification time, and editing it in place does not.
    unedited = just_before and finished <= page.parent.stat().st_mtime
    return [*times, *[page.name] * unedited] if in_order else []


def _links(name: str, *suffixes: str) -> str:
    return " ".join(f'<a href="{name}.{suffix}">{name}.{suffix}</a>' for suffix in suffixes)
