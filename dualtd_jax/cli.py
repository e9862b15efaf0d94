"""The `dualtd` command."""

import atexit
import gc
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import click
import jax
import numpy as np

from dualtd_jax import __version__, bench, exact, experiments
from dualtd_jax.core import checks
from dualtd_jax.exact import traps
from dualtd_jax.experiments import rules
from dualtd_jax.problems import Problem
from dualtd_jax.problems.pairs import offers
from dualtd_jax.reporting import text
from dualtd_jax.run.machine import Machine
from dualtd_jax.sweeps import execution

_FILE = click.Path(dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)
_OWN_PROCESS = object()
_MOST_PAPER_EPISODES_FOR_THE_CPU = 100_000  # Even one core makes these before a GPU is ready.


def _import_rules(context: click.Context, _: click.Parameter, files: tuple[Path, ...]) -> None:
    context.with_resource(rules.importing(files))


_IMPORT = click.option(
    "--import",
    type=_FILE,
    multiple=True,
    expose_value=False,
    callback=_import_rules,
    help="Run this Python file, so that the experiment can name its rules. May be repeated.",
)


_DEVICE = click.option(
    "--device",
    type=click.Choice(["cpu", "gpu"]),
    help="Where all runs go.  [default: each learner's go where they should finish first]",
)


def _use(device: str | None) -> None:
    """Choose the devices for the rest of the command. JAX must not have computed anything yet."""
    context = click.get_current_context()
    if device == "cpu" and context.obj is _OWN_PROCESS:
        jax.config.update("jax_platforms", "cpu")  # or JAX would take the time to start the GPUs
    context.with_resource(Machine.of(device).in_use())


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="dualtd")
def dualtd() -> None:
    """Primal and dual temporal-difference learning."""


@dualtd.command()
@click.option(
    "--out",
    required=True,
    type=_FOLDER,
    help="The folder for figure1.png, its data and report.html.",
)
@click.option("--seeds", default=30, help="Runs of each learner.")
@click.option("--episodes", default=1000, help="Episodes in each run, of up to 1000 steps.")
@click.option(
    "--full",
    is_flag=True,
    help="Add the projection timings, the controls, the restarting goal and a fresh draw per seed.",
)
@_DEVICE
def paper(out: Path, seeds: int, episodes: int, full: bool, device: str | None) -> None:
    """Run the paper's six learners on its two problems, draw Figure 1, and judge its claims."""
    checks.whole_number("--seeds", seeds)
    checks.whole_number("--episodes", episodes)
    checks.writable_folder("--out", out)
    _use(device or ("cpu" if seeds * episodes <= _MOST_PAPER_EPISODES_FOR_THE_CPU else None))

    # Imported here so that --help and mistakes are answered quickly.
    from dualtd_jax.paper import experiment, files

    files.new_page(out, full)  # refuses now what writing would
    with ThreadPoolExecutor(1) as pool:  # matplotlib loads while the kernels compile
        report = pool.submit(import_module, "dualtd_jax.paper.report")
        results = experiment.run(seeds, episodes, progress=True, full=full)
    click.echo(experiment.summary(results))
    draws = experiment.fresh_draws(seeds, episodes, progress=True) if full else None
    page = report.result().write(out, results, draws)
    click.echo(f"Wrote {out / 'figure1.png'} and {page}")


@dualtd.command()
@click.argument("problem")
@click.option("--gamma", required=True, type=float, help="The discount.")
@click.option("--policy", type=_FILE, help="A CSV or .npy file.  [default: the problem's own]")
@click.option("--initial", type=_FILE, help="Likewise, the distribution that episodes start from.")
@click.option("--optimal", is_flag=True, help="Print optimal values and actions, not a policy's.")
def solve(
    problem: str, gamma: float, policy: Path | None, initial: Path | None, optimal: bool
) -> None:
    """Print a problem's exact values as CSV, and on stderr whose values they are.

    PROBLEM is a CSV, .npz or experiment file, the name of a built-in problem, or the id of one of
    Gymnasium's toy-text environments.
    """
    if optimal and policy:
        raise ValueError("--optimal finds its own policy and would ignore --policy; pass only one")
    _use("cpu")
    model = experiments.named_problem(problem, policy=policy, initial=initial)
    with jax.enable_x64(True):
        best = jax.device_get(exact.policy_iteration(model, gamma)) if optimal else None
        values = np.asarray(best.values if best else exact.values(model, gamma)) + 0.0
    columns = {"state": model.state_labels, "value": map("{:.15g}".format, values)}
    if best:
        # Taking the first of each state's best actions could give a policy that never terminates.
        actions = model.action_labels[traps.ways_out(model, best.policy > 0)]
        columns["action"] = np.where(model.terminal, "", actions.astype(object))
    whose = "an optimal policy" if optimal else _policy_name(model, policy)
    click.echo(f"These are the values of {whose} at gamma {gamma:.15g}.", err=True)
    rows = zip(*columns.values(), strict=False)  # a hidden state has no label
    click.echo(text.as_csv(list(columns), rows).encode(), nl=False)


def _policy_name(problem: Problem, file: Path | None) -> str:
    if file:
        return f"the policy in {file}"
    offered = offers(problem)
    is_uniform = np.allclose(problem.policy * offered.sum(1, keepdims=True), offered)
    return "the uniform policy" if is_uniform else "the problem's own policy"


@dualtd.command()
@click.argument("experiment", type=_FILE)
@click.option("--out", required=True, type=_FOLDER, help="The folder for results.nc.")
@click.option(
    "--shard",
    metavar="I/N",
    help="Run one of N shares, counted from 0 or from 1. Then join them with `dualtd merge`.",
)
@click.option(
    "--distributed",
    is_flag=True,
    help="Share the sweep through jax.distributed, which finds its peers under Slurm or MPI.",
)
@click.option(
    "--coordinator",
    metavar="HOST:PORT",
    help="Elsewhere, the address of process 0. --shard then gives this process's number.",
)
@_IMPORT
@_DEVICE
@click.option("--dry-run", is_flag=True, help="Check the experiment, print its size and stop.")
def sweep(
    experiment: Path,
    out: Path,
    shard: str | None,
    distributed: bool,
    coordinator: str | None,
    device: str | None,
    dry_run: bool,
) -> None:
    """Run a TOML experiment. Run it again to resume, or after adding seeds or grid values."""
    if shard is not None and not re.fullmatch(r"[0-9]{1,9}/[0-9]{1,9}", shard):
        raise ValueError(f"--shard is {shard!r}; pass a number and a count, such as 3/8")
    share = None if shard is None else execution.read_shard([*map(int, shard.split("/"))])
    description = experiments.load(experiment)
    if (distributed or coordinator) and not dry_run:
        _join_processes(coordinator, share)
        share = None
    _use("cpu" if dry_run else device)
    work = description.work()
    if dry_run:
        click.echo(execution.estimate(work, share))
        return
    try:
        execution.store(work, out, share, True, click.echo, description.record(out))
    except OSError as error:
        kept = "finished runs are kept, so cure that and run the same command again"
        raise OSError(f"{out} cannot be written ({error.strerror or error}); {kept}") from None
    if share is None:
        click.echo(f"The results are in {out / 'results.nc'}")
    else:
        click.echo(f"Shard {shard} is done. When all are, run dualtd merge on {out}")


@dualtd.command()
@click.argument("folder", type=_FOLDER)
def merge(folder: Path) -> None:
    """Join the finished shards in FOLDER into results.nc."""
    click.echo(f"The results are in {execution.merge(folder)}")


@dualtd.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--out", type=_FOLDER, help="Where to write.  [default: FOLDER/report]")
@click.option(
    "--metric",
    default="mean",
    type=click.Choice(["mean", "final"]),
    help="A run's score: its mean error over time, or its last.",
)
@click.option(
    "--gamma",
    type=float,
    multiple=True,
    help="Draw this discount. May be repeated.  [default: up to four]",
)
@_IMPORT
def report(folder: Path, out: Path | None, metric: str, gamma: tuple[float, ...]) -> None:
    """Write figures, tables and a page from the results in FOLDER."""
    from dualtd_jax.reporting.report import report as write

    _use("cpu")
    page = write(folder, out, metric=metric, gamma=gamma or None, say=click.echo)
    click.echo(f"The report is {page}")


@dualtd.command(name="bench")
@click.option("--seconds", default=1.0, help="About how long each row is timed, after compiling.")
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(list(bench.SWEEPS)),
    help="Time this row and not the others. May be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
@_DEVICE
def benchmark(seconds: float, only: tuple[str, ...], as_json: bool, device: str | None) -> None:
    """Measure the updates per second of some typical sweeps."""
    most = bench.MOST_SECONDS
    checks.require(0 < seconds <= most, "--seconds", seconds, f"pass more than 0, up to {most}")
    _use(device)
    setup, rows = bench.setup(), (bench.measure(name, seconds) for name in only or bench.SWEEPS)
    if as_json:
        click.echo(json.dumps({**setup, "sweeps": list(rows)}, indent=2))
    else:
        for line in bench.table(setup, rows):
            click.echo(line)


def _join_processes(coordinator: str | None, share: tuple[int, int] | None) -> None:
    if (coordinator is None) != (share is None):
        raise ValueError("pass --coordinator with --shard, or --distributed with neither")
    index, count = share or (None, None)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(coordinator, count, index)
    except ValueError as error:
        raise ValueError(
            f"--distributed found no cluster ({error}); pass --coordinator and --shard"
        ) from None


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and report bad input in one line with exit status 2."""
    if arguments is None:
        # As a program of its own, it collects garbage less often, saving a tenth of a short run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        sys.setswitchinterval(1e-4)  # or the compiler's thread waits 5 ms for each of its calls
    try:
        own = _OWN_PROCESS if arguments is None else None
        dualtd.main(arguments, prog_name="dualtd", standalone_mode=False, obj=own)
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
    print("dualtd:", *message.splitlines(), file=sys.stderr, flush=True)
    if jax.distributed.is_initialized():  # on the way out, JAX would wait for the other processes
        os._exit(status)
    return status
