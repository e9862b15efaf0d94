"""Time this library beside its peers, after checking that they learn the same thing."""

import importlib
import json
import os
import platform
import re
from pathlib import Path

import click
import jax
import joblib

import suites
import tables

PEERS = {
    "cpu": [
        "numba_loops",
        "numba_simd",
        "numba_log",
        "numba_rules",
        "numba_control",
        "plain_jax",
        "plain_control",
    ],
    "gpu": ["plain_jax", "plain_control"],
}


def _pattern(text: str) -> re.Pattern:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(error) from None


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--suite", type=click.Choice(list(PEERS)), help="Default: that of JAX's device.")
@click.option("--only", type=_pattern, metavar="PATTERN", help="A regular expression for names.")
@click.option("--repeats", type=click.IntRange(1), help="For a median. Default: 3, or 1 if quick.")
@click.option("--quick", is_flag=True, help="A few cases, or those of --only, at tiny sizes.")
@click.option(
    "--json", "out", type=click.Path(dir_okay=False, path_type=Path), help="For report.py."
)
def main(suite, only, repeats, quick, out) -> None:
    # Not at the top, which every measured process imports too.
    import commands
    import race

    # The peers' process and the library's share a GPU, and a first call must really compile.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_ENABLE_COMPILATION_CACHE="false")
    suite = suite or ("cpu" if jax.default_backend() == "cpu" else "gpu")
    repeats = repeats or (1 if quick else 3)
    peers = {name: importlib.import_module(f"peers.{name}") for name in PEERS[suite]}
    chosen, processes = (suites.CPU, commands.CPU) if suite == "cpu" else (suites.GPU, commands.GPU)
    if only:
        chosen = [case for case in chosen if only.search(case.name)]
        processes = {name: measure for name, measure in processes.items() if only.search(name)}
        if not chosen and not processes:
            raise click.UsageError(f"no case matches {only.pattern!r}; see suites.py")
    if quick:
        chosen = [suites.shrunk(case) for case in chosen if only or case.quick]
        processes = processes if only or suite == "cpu" else {}

    results = {
        "jax": jax.__version__,
        "python": platform.python_version(),
        "device": f"{jax.devices()[0].device_kind}, {joblib.cpu_count()} cores",
        "cases": [],
        "commands": [],
    }

    def record(kind: str, row: dict, line: str) -> None:
        results[kind].append(row)
        click.echo(line)
        if out:  # after each row, so that a failure later on loses nothing
            out.write_text(json.dumps(results, indent=1))

    click.echo("Python {python}, JAX {jax} on {device}".format(**results))
    if quick:
        click.echo("These sizes check agreement. They are too small for rates or verdicts.")
    if chosen:
        click.echo("\n" + tables.heading(*tables.CASE_COLUMNS))
    for case in chosen:
        row = race.measure(case, peers, repeats)
        record("cases", row, tables.case_line(row))
    if processes:
        click.echo("\n" + tables.heading(*tables.COMMAND_COLUMNS))
    for name, measure in processes.items():
        row = {"case": name, **measure(peers, repeats, quick)}
        record("commands", row, tables.command_line(row))


if __name__ == "__main__":
    main()
