"""Compile the GPU's kernels without a GPU, and print what each needs for a step.

A step's instructions are those on the shortest way round the kernel's time loop, which is the way
that a step takes when no episode ends. Loops inside a step count once.
"""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from scipy.sparse import csgraph, dok_array

import dualtd_jax as dtd
from dualtd_jax.run.kernels import gpu_launch
from dualtd_jax.run.outputs import Recording
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sweeps.batches import batches
from dualtd_jax.sweeps.simulations import Simulations

COMPILERS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
ARCHITECTURES = {12: [70, 75, 80, 86, 89, 90], 13: [75, 80, 86, 89, 90]}  # CUDA 13 dropped sm_70.
GRID = {"gamma": [0.8, 0.9], "lam": [0.3, 0.6], "step_size": [0.01, 0.02]}


def _dual(problem, k=5, project="episode"):
    return dtd.dual_td(dtd.dual_features(dtd.bases.random(problem, k), problem), project)


# Each kernel's learner, and what it changes in the grid.
LEARNERS = {
    "dual": (_dual, {}),
    "dual, per step": (lambda problem: _dual(problem, project="step"), {}),
    "primal": (lambda problem: dtd.td(dtd.features.random(problem)), {}),
    "dual, k=50": (lambda problem: _dual(problem, 50), {}),
    "LSTD, k=20": (lambda problem: dtd.td(dtd.features.random(problem, 20), rule=dtd.LSTD()), {}),
    "Ov": (dtd.tabular_td, {"lam": 0}),
    "Ov with traces": (dtd.tabular_td, {}),
    "OM": (dtd.dual_tabular_td, {"lam": 0}),
    "q_learning": (dtd.q_learning, {"lam": 0}),
    "dual_sarsa": (dtd.dual_sarsa, {"lam": 0}),
}


class Compiled(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int
    cubin: bytes


def kernel(name):
    """A learner's kernel for a grid on the paper's random MDP, or the "sampler" of that."""
    problem, budget = dtd.problems.random_mdp(), Budget.of(100, None, 1000)
    build, own = LEARNERS["dual" if name == "sampler" else name]
    work = Simulations(problem, build(problem), GRID | own, 1, budget, "float32")
    truth = work._solved(problem, work.grid)
    recording = Recording(budget, work.dtype, {"error": (), **work.series})
    if name == "sampler":
        return gpu_launch.sampling_kernel(truth.sampler, recording, [work.dtype])
    (batch,) = batches(truth, work.grid, budget, work.dtype, work.metrics)
    return gpu_launch.learning_kernel(truth.sampler, recording, batch)


def compilers():
    """The versions of CUDA whose NVRTC is installed."""
    return [cuda for cuda, name in COMPILERS.items() if any(metadata.distributions(name=name))]


def compiled(source, cuda=12, architecture=90) -> Compiled:
    nvrtc, program = _nvrtc(cuda), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"entry.cu", 0, None, None)
    # The first two are what CuPy passes.
    options = [b"--std=c++17", b"-ftz=true", b"--ptxas-options=-v", b"-arch=sm_%d" % architecture]
    failed = nvrtc.nvrtcCompileProgram(program, 4, (ctypes.c_char_p * 4)(*options))

    def result(name):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{name}")(
            program, content := ctypes.create_string_buffer(size.value)
        )
        return content.raw

    log, cubin = result("ProgramLog").decode(), result("CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(log)
    counts = "registers", "bytes spill stores", "bytes stack frame"
    return Compiled(*(int(re.search(rf"(\d+) {what}", log)[1]) for what in counts), cubin)


def assembly(cubin):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "entry.cubin")).write_bytes(cubin)
        command = [_file("nvidia-cuda-nvdisasm", "nvdisasm"), "--print-code", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def step_instructions(cubin):
    """The instructions of the shortest way round the longest loop."""
    lines, labels = [], {}
    for label, line in re.findall(
        r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/ +(.*?) ?;", assembly(cubin), re.M
    ):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)
    ways = dok_array((len(lines) + 1,) * 2)
    for at, line in enumerate(lines):
        if not re.match(r"(BRA `|EXIT|RET)", line):
            ways[at, at + 1] = 1
        if jump := re.search(r"BRA.*\((\.L_\w+)\)", line):
            ways[at, labels[jump[1]]] = 1
    _, parts = csgraph.connected_components(ways, connection="strong")
    loop = np.flatnonzero(parts == np.bincount(parts).argmax())
    # Every step passes the instruction at which the loop is entered.
    head = next(to for at, to in sorted(ways.keys()) if at not in loop and to in loop)
    distances, before = csgraph.shortest_path(ways.tocsr(), indices=head, return_predecessors=True)
    way = [min((at for at in loop if ways[at, head]), key=distances.__getitem__)]
    while way[-1] != head:
        way.append(before[way[-1]])
    return [lines[at] for at in reversed(way)]


@cache
def _nvrtc(cuda):
    # NVRTC opens this library by name, which works only if it has been loaded already.
    ctypes.CDLL(_file(COMPILERS[cuda], f"libnvrtc-builtins.so.{cuda}.*"))
    return ctypes.CDLL(_file(COMPILERS[cuda], f"libnvrtc.so.{cuda}"))


def _file(package, pattern):
    return str(next(x.locate() for x in metadata.files(package) if x.match(pattern)))


@click.command(help=__doc__)
@click.option("--show", type=click.Choice(["sampler", *LEARNERS]), help="Print this kernel's step.")
@click.option("--everywhere", is_flag=True, help="Also compile each for every CUDA and card.")
def main(show, everywhere) -> None:
    cuda = max(compilers())
    if show:
        return click.echo("\n".join(step_instructions(compiled(kernel(show).source, cuda).cubin)))
    click.echo(f"NVRTC {cuda}, for sm_90\n")
    click.echo("| Kernel | Threads a run | Registers | Spilled bytes | Instructions a step |")
    click.echo("|---|---|---|---|---|")
    for name in ["sampler", *LEARNERS]:
        found = kernel(name)
        registers, spilled, _, cubin = compiled(found.source, cuda)
        numbers = found.code.threads_per_slot, registers, spilled, len(step_instructions(cubin))
        click.echo("| {} | {} | {} | {} | {} |".format(name, *numbers))
        for other in compilers() if everywhere else ():
            for architecture in ARCHITECTURES[other]:
                compiled(found.source, other, architecture)


if __name__ == "__main__":
    main()
