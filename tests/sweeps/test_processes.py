"""Real processes: killed, out of disk, side by side, and with several devices."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import xarray

from dualtd_jax import cli

pytestmark = pytest.mark.skipif(os.name != "posix", reason="signals")

EXPERIMENT = """
seeds = 96
episodes = 20
problem = { name = "random_mdp", states = 10 }
grid = { gamma = 0.9, lam = [0, 0.5], step_size = [0.01, 0.1] }
learners.dual.kind = "dual_td"
"""
# Tiles of a few seeds. While the file `hold` exists, a process stands still after its first two.
COMMAND = """
import itertools, os, sys, time
from dualtd_jax import cli
from dualtd_jax.sweeps import paths
from dualtd_jax.run.kernels import cpu

cpu.LIMIT, run, count = cpu.Limit(2**26, 1), paths.Runner.run, itertools.count()

def held(self, paths, tile, monitor):
    if next(count) >= 2:
        while os.path.exists("hold"):
            monitor.report(0)
            time.sleep(0.01)
    return run(self, paths, tile, monitor)

paths.Runner.run = held
sys.exit(cli.main())
"""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    (folder / "e.toml").write_text(EXPERIMENT)
    assert cli.main(["sweep", str(folder / "e.toml"), "--out", str(folder)]) == 0
    return xarray.load_dataset(folder / "results.nc")


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("e.toml").write_text(EXPERIMENT)
    started = []

    def launch(*options, before="", **environment):
        command = [
            sys.executable,
            "-c",
            before + COMMAND,
            "sweep",
            "e.toml",
            "--out",
            "out",
            *options,
        ]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, env=os.environ | environment, **output))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def wait_for(pattern, count, *processes):
    deadline = time.monotonic() + 120
    while len(list(Path("out/work").glob(pattern))) < count:
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def assert_finished_with(expected):
    xarray.testing.assert_equal(xarray.load_dataset("out/results.nc"), expected)


@pytest.mark.slow
def test_each_signal_in_turn_and_a_second_process(start, expected, capsys):
    Path("hold").touch()
    interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    for turn, (sent, status) in enumerate(
        [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)], 1
    ):
        process = start(before=interruptible)
        wait_for("*/piece-*", min(2 * turn, 5), process)
        if turn < 3:
            assert cli.main(["sweep", "e.toml", "--out", "out"]) == 2
            assert "another process is running this sweep" in capsys.readouterr().err
        process.send_signal(sent)
        assert process.wait(60) == status
        assert "Traceback" not in process.stdout.read()
    assert cli.main(["sweep", "e.toml", "--out", "out"]) == 0
    assert "384 runs, of which" in capsys.readouterr().out
    assert_finished_with(expected)


def test_a_disk_that_fills_while_the_results_are_written(start, expected):
    process = start(before="import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (55_000,) * 2)")
    said = process.communicate(timeout=120)[0]
    assert process.returncode == 1
    assert "100%" in said
    assert said.endswith("run the same command again\n")
    assert not Path("out/results.nc").exists()
    assert cli.main(["merge", "out"]) == 0
    assert_finished_with(expected)


@pytest.mark.slow
def test_two_distributed_processes_resume_after_one_dies(start, expected):
    def both():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        local = {"JAX_COORDINATOR_BIND_ADDRESS": address, "no_proxy": "127.0.0.1"}
        return [start("--coordinator", address, "--shard", f"{i}/2", **local) for i in range(2)]

    Path("hold").touch()
    first, second = both()
    wait_for("0-of-2/piece-*", 1, first, second)
    wait_for("1-of-2/piece-*", 1, first, second)
    second.kill()
    first.terminate()
    assert first.wait(60) == -15
    assert not Path("out/results.nc").exists()
    Path("hold").unlink()
    for process in both():
        said = process.communicate(timeout=120)[0]
        assert process.returncode == 0, said
        assert "192 runs, of which" in said
    assert_finished_with(expected)


ON_DEVICES = """
import jax, numpy as np, dualtd_jax as dtd
from dualtd_jax.run import machine, scan_tiles

machine.accelerators = lambda: tuple(machine.local_devices())  # The CPU's devices pose as those.
used, advance = set(), scan_tiles._advance

def watched(*args):
    results = advance(*args)
    used.update(results.series["error"].devices())
    return results

scan_tiles._advance = watched
problem = dtd.problems.random_mdp(states=10)
arguments = {"gamma": 0.9, "step_size": [0.1, 0.2], "seeds": 7, "episodes": 50, "device": "gpu"}
spread = dtd.sweep(problem, dtd.tabular_td(10), **arguments)
assert used == set(jax.devices()) and len(used) == 3, used
used.clear()
with jax.default_device(jax.devices()[2]):
    alone = dtd.sweep(problem, dtd.tabular_td(10), **arguments)
assert used == {jax.devices()[2]}, used
np.testing.assert_allclose(spread["error"], alone["error"], rtol=1e-6)
"""


@pytest.mark.slow
def test_a_sweep_spreads_over_the_local_devices():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", ON_DEVICES], env=environment, check=True)


# Stand-ins for Slurm's commands. `sbatch` notes its options, and runs a copy of the script at once.
SLURM = {
    "scontrol": """
echo 'MaxArraySize            = 1001'
echo 'SchedulerParameters     = bf_continue,max_array_tasks=2'""",
    "sbatch": """
options= last=0
until [[ $1 == *.sh ]]; do [[ $1 != --array=* ]] || last=${1##*-}; options+=" $1"; shift; done
echo $options >>submitted
cp "$1" spooled && shift
for task in $(seq 0 $last); do
  SLURM_CPUS_ON_NODE=2 SLURM_ARRAY_TASK_ID=$task bash spooled "$@" >&2
done
echo "$(grep -c . submitted);cluster" """,
    "srun": """
echo "$1 $2" >submitted && shift 2
export SLURM_JOB_ID=1 SLURM_STEP_NODELIST=127.0.0.1 SLURM_NTASKS=2
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@"
wait $!""",
}


def on_slurm(script, *arguments, commands=SLURM, **environment):
    """Run a script, and return the options of what it submitted and what it printed."""
    for name, body in commands.items():
        Path(name).write_text(f"#!/usr/bin/env bash\nset -eu\n{body}\n")
        Path(name).chmod(0o755)
    path = os.pathsep.join([os.getcwd(), str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [Path(__file__).parents[2] / "scripts" / script, *arguments]
    said = subprocess.check_output(
        command, env=os.environ | environment | {"PATH": path}, text=True
    )
    return Path("submitted").read_text().splitlines(), said


@pytest.mark.slow
def test_the_slurm_array_script(start, expected):
    Path("e.toml").rename("my $e.toml")
    on_slurm("slurm_array.sh", "my $e.toml", "out", "3")
    assert_finished_with(expected)


@pytest.mark.parametrize(
    ("shards", "merge", "expected"),
    [
        ("-p gpu --gpus=1 --gres gpu:1 -G2 --mem-per-gpu 4G --time=5", "", "-p gpu --time=5"),
        ("--partition=gpu -G 1", "", "--partition=gpu"),
        ("-p gpu --gpus 1", "-- -p cpu", "-p cpu"),
    ],
)
def test_slurm_arrays_fit_the_limit_and_the_merge_holds_no_gpu(start, shards, merge, expected):
    arguments = f"e.toml out 3 {shards} {merge}".split()
    submitted, _ = on_slurm("slurm_array.sh", *arguments, commands=SLURM | {"dualtd": ":"})
    assert submitted == [
        f"--array=0-1 --parsable {shards}",
        f"--array=0-0 --parsable {shards}",
        f"--kill-on-invalid-dep=yes {expected} --dependency=afterok:1:2",
    ]


@pytest.mark.slow
def test_the_distributed_slurm_script(start, expected):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    local = {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}", "no_proxy": "127.0.0.1"}
    job = {"JAX_COORDINATOR_PORT": port, "SLURM_CPUS_PER_TASK": "2"}
    submitted, said = on_slurm("slurm_distributed.sh", "e.toml", "out", **local, **job)
    assert submitted == ["--gpu-bind=none --cpus-per-task=2"]
    assert said.count("192 runs") == 2
    assert_finished_with(expected)
