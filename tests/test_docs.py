"""The manual's code runs and prints what the manual shows, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from dualtd_jax import cli

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return "\n".join(
        re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    )


def run_code(page):
    """Run a page's Python blocks in order, and return their variables."""
    variables = {"__name__": "manual"}
    exec(compile(blocks(page, "python"), page.name, "exec"), variables)
    return variables


def assert_printed_as_shown(page, printed, rounding):
    """The numbers that were printed are those of the page's text blocks, up to their last digit."""
    found, shown = (
        np.array(re.findall(r"\d+\.\d+|\binf\b", text), float)
        for text in (printed, blocks(page, "text"))
    )
    np.testing.assert_allclose(found, shown, rtol=1e-3, atol=1.01 * rounding)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[2:] if page != TUTORIAL and blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_a_pages_code_runs(page):
    run_code(page)


@pytest.mark.optimized
def test_the_readmes_example_shows_what_it_claims(capsys):
    variables = run_code(README)
    assert_printed_as_shown(README, capsys.readouterr().out, rounding=0.1)
    zero = variables["results"]["initial_error"].sel(learner="primal").mean()  # it starts at 0
    assert f"predicting zero has an error of {zero:.1f}" in prose(README)
    dual, primal = variables["final"].sel(learner=["dual", "primal"])
    assert (dual < zero / 2).all()
    assert dual.min() < primal.min() < 1.15 * dual.min()


@pytest.mark.optimized
def test_the_tutorial_prints_what_it_shows(capsys):
    run_code(TUTORIAL)
    assert_printed_as_shown(TUTORIAL, capsys.readouterr().out, rounding=0.01)


@pytest.mark.slow
def test_the_tutorials_commands_end_in_a_report():
    Path("corridor.toml").write_text(blocks(TUTORIAL, "toml"), "utf-8")
    for command in re.findall(r"^    dualtd (.*)", prose(TUTORIAL), re.M):
        assert cli.main(shlex.split(command)) == 0
    assert "dual" in Path("corridor/report/index.html").read_text("utf-8")


def test_every_relative_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_api_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["reference"](), "run that script again"
