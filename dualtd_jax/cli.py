"""The `dualtd` command."""

import json
import sys
from pathlib import Path

import click

from dualtd_jax import __version__, bench, checks


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="dualtd")
def dualtd() -> None:
    """Primal and dual temporal-difference learning."""


@dualtd.command()
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for figure1.png and its data, figure1.nc.",
)
@click.option("--seeds", default=30, help="Runs of each learner.")
@click.option("--episodes", default=1000, help="Episodes in each run, of up to 1000 steps.")
def paper(out: Path, seeds: int, episodes: int) -> None:
    """Run the paper's six learners on its two problems, and draw Figure 1."""
    checks.whole_number("--seeds", seeds)
    checks.whole_number("--episodes", episodes)
    checks.writable_folder("--out", out)

    # Imported here so that --help and mistakes are answered quickly.
    from dualtd_jax import paper as experiment
    from dualtd_jax.results import figure, storage

    results = experiment.run(seeds, episodes, progress=True)
    click.echo(experiment.summary(results))
    storage.save(results, out / "figure1.nc")
    with storage.replacing(out / "figure1.png") as draft:
        figure.figure1(results).savefig(draft)
    click.echo(f"Wrote {out / 'figure1.png'} and {out / 'figure1.nc'}")


@dualtd.command(name="bench")
@click.option("--seconds", default=1.0, help="About how long each row is timed, after compiling.")
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(list(bench.SWEEPS)),
    help="Time this row and not the others. May be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
def benchmark(seconds: float, only: tuple[str, ...], as_json: bool) -> None:
    """Measure updates per second on JAX's default device."""
    most = bench.MOST_SECONDS
    checks.require(0 < seconds <= most, "--seconds", seconds, f"pass more than 0, up to {most}")
    setup, rows = bench.setup(), (bench.measure(name, seconds) for name in only or bench.SWEEPS)
    if as_json:
        click.echo(json.dumps({**setup, "sweeps": list(rows)}, indent=2))
    else:
        for line in bench.table(setup, rows):
            click.echo(line)


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and report bad input in one line with exit status 2."""
    try:
        dualtd.main(arguments, prog_name="dualtd", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.ClickException as error:
        return _fail(error.format_message(), 2)
    except ValueError as error:
        return _fail(str(error), 2)
    except OSError as error:
        return _fail(str(error), 1)
    except click.Abort:
        return _fail("interrupted", 130)
    return 0


def _fail(message: str, status: int) -> int:
    print("dualtd:", *message.splitlines(), file=sys.stderr)
    return status
