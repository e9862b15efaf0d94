"""Giving each batch the cheapest path that works."""

from collections.abc import Sequence

import numpy as np

from dualtd_jax.run import costs, scan_tiles, threads
from dualtd_jax.run.batch import Batch
from dualtd_jax.run.costs import Load
from dualtd_jax.run.kernels import cpu_acting, gpu
from dualtd_jax.run.machine import Machine
from dualtd_jax.run.outputs import Recording
from dualtd_jax.run.plan import Plan
from dualtd_jax.sources.samplers import Sampler


def plans_for(
    machine: Machine,
    sampler: Sampler,
    recording: Recording,
    batches: Sequence[Batch],
    seeds_per_worker: int,
    seeds: float = 0,
    steps: float = 0,
) -> list[Plan]:
    """Plans that have all the batches among them.

    Args:
      seeds_per_worker: about how many seeds of this problem a core will get.
      seeds, steps: the size of the whole request, by which a batch's device is chosen.
    """
    shares = batches[0].task.shares_trajectory
    loads = [Load.of(batch, seeds, steps, shares, recording.run_bytes) for batch in batches]
    plans: list[Plan] = []

    def is_left(batch: Batch) -> bool:
        return not any(batch is planned for plan in plans for planned in plan.batches)

    if chosen := for_gpu_kernels(machine, loads):
        on_gpu = gpu.Plan(sampler, recording, machine.accelerators[0])
        on_gpu.add([batches[number] for number in chosen])
        plans += [on_gpu] if on_gpu.batches else []
    if not machine.insists and (left := list(filter(is_left, batches))):
        plans += cpu_acting.plans_for(sampler, recording, left, seeds_per_worker)
    for batch, load in zip(batches, loads, strict=True):
        if is_left(batch):
            on_accelerator = machine.prefers_scan(load, load.by_cpu_scan(threads.cores()))
            plans.append(scan_tiles.Plan(sampler, recording, batch, on_accelerator))
    return plans


def for_gpu_kernels(machine: Machine, loads: Sequence[Load]) -> list[int]:
    """The loads that the GPUs should take, so that they and the cores finish soonest."""
    if not (machine.accelerators and gpu.is_cuda(machine.accelerators[0])):
        return []
    cores, device = threads.cores(), machine.accelerators[0]
    on_cpu = np.array([load.by_cpu_kernel(cores) for load in loads])
    # Asking for the card's properties would already take a part of that time.
    if on_cpu.sum() < costs.seconds_to_prepare(1, cores) and not machine.insists:
        return []
    if not (card := gpu.card(device)):
        return []
    if machine.insists:
        return list(range(len(loads)))

    on_gpu = np.array([load.by_gpu_kernel(card, len(machine.accelerators)) for load in loads])

    def seconds(chosen: list[int]) -> float:
        working = max(on_gpu[chosen].sum(), np.delete(on_cpu, chosen).sum())
        return costs.seconds_to_prepare(len(chosen), cores) + working

    # The GPUs get the loads that they speed up most, or those of them that save enough time.
    by_gain = np.argsort(on_gpu / on_cpu, kind="stable").tolist()
    choices = [
        [number for number in by_gain[:count] if on_cpu[number] >= least]
        for count in range(len(loads) + 1)
        for least in (0, costs.seconds_to_prepare(1, cores))
    ]
    return sorted(min(choices, key=seconds))
