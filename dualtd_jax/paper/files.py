"""The files that `dualtd paper` writes. They are checked before matplotlib is imported."""

from pathlib import Path

from dualtd_jax.reporting.page import Page

_ALWAYS = "figure1.nc", "figure1.png", "claims.csv", "claims.tex", "errors.csv", "errors.tex"
_IN_FULL = "controls.nc", "draws.nc", "figure1-unscaled.png"
_DATA_OF = {"figure1.png": ["figure1.nc"], "figure1-unscaled.png": ["controls.nc", "draws.nc"]}


def new_page(out: Path, full: bool) -> Page:
    """An empty page. Raises ValueError if its files would replace some of the user's."""
    return Page(out / "report.html", _ALWAYS + _IN_FULL * full, _DATA_OF)
