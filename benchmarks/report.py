"""Turn the files of `compare.py --json`, one for each JAX version, into tables and a plot."""

import json
from itertools import cycle
from pathlib import Path

import click
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

import tables


def by_case(runs: list[dict], kind: str) -> dict[str, list[dict | None]]:
    """Each case's row in every run."""
    indexed = [{row["case"]: row for row in run[kind]} for run in runs]
    return {name: [rows.get(name) for rows in indexed] for rows in indexed for name in rows}


def markdown(runs: list[dict]) -> str:
    """Precision, rates, compile times and memory are those of the last run that has the case."""
    versions = [f"JAX {run['jax']}" for run in runs]
    columns = "Million updates/s", "Fastest peer", *versions, "Target", "Compiling", "Peak memory"
    lines = [tables.heading("Case", "Bits", *columns)]
    for name, rows in by_case(runs, "cases").items():
        *_, last = filter(None, rows)
        ratios = (_judged(f"{tables.figure(row['ratio'])}×", row) if row else "" for row in rows)
        speed = tables.figure(last["rates"]["ours"] / 1e6), last["fastest"]
        cost = f"{last['compile_seconds']:.1f} s", tables.memory(last)
        lines.append(
            tables.line(name, last["precision"], *speed, *ratios, tables.targets(last), *cost)
        )
    if commands := by_case(runs, "commands"):
        lines += ["", tables.heading("Process", *versions, "Target", "Peak memory")]
    for name, rows in commands.items():
        *_, last = filter(None, rows)
        times = (_judged(f"{row['seconds']:.1f} s", row) if row else "" for row in rows)
        lines.append(tables.line(name, *times, tables.targets(last), tables.memory(last)))
    return "\n".join(lines)


def _judged(found: str, row: dict) -> str:
    return f"{found}: {tables.verdicts(row)}" if row["targets"] else found


def plot(runs: list[dict]) -> Figure:
    cases = by_case(runs, "cases")
    figure = Figure(figsize=(8, 1.5 + 0.2 * len(cases)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for run, rows, marker in zip(runs, zip(*cases.values(), strict=True), cycle("oDs")):
        ratios = [row["ratio"] if row else float("nan") for row in rows]
        axes.plot(ratios, [*cases], marker, markersize=5, alpha=0.8, label=f"JAX {run['jax']}")
    marks = {name: mark for name, rows in cases.items() if (mark := _mark(rows))}
    axes.plot([*marks.values()], [*marks], "k|", markersize=11, markeredgewidth=2, label="Target")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set(xscale="log", ylim=(len(cases) - 0.3, -0.7))
    axes.set_xlabel(f"Speed ÷ the fastest peer's ({runs[-1]['device']})")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(labelsize=9, labeltop=True)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper right", ncols=len(runs) + 1, frameon=False)
    return figure


def _mark(rows: list[dict | None]) -> float | None:
    """The ratio to the fastest peer at which the case's first target is just met."""
    *_, row = filter(None, rows)
    if not row["targets"]:
        return None
    target = row["targets"][0]
    return row["ratio"] * target["least"] / target["found"]


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.File())
@click.option("--plot", "picture", type=click.Path(dir_okay=False, path_type=Path), help="A PNG.")
def main(files, picture) -> None:
    runs = [json.load(file) for file in files]
    click.echo(markdown(runs))
    if picture:
        plot(runs).savefig(picture)


if __name__ == "__main__":
    main()
