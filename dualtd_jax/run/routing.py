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
        for number in chosen:
            on_gpu.add(batches[number])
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
    on_cpu = np.array([load.by_cpu_kernel(threads.cores()) for load in loads])
    is_short = on_cpu.sum() < costs.SECONDS_TO_START + costs.SECONDS_TO_PREPARE
    # Asking for the card's properties already takes the time to start.
    if (is_short and not machine.insists) or not (card := gpu.card(machine.accelerators[0])):
        return []
    if machine.insists:
        return list(range(len(loads)))

    on_gpu = np.array([load.by_gpu_kernel(card, len(machine.accelerators)) for load in loads])
    chosen: list[int] = []

    def seconds(chosen: list[int]) -> float:
        preparing = costs.SECONDS_TO_START + costs.SECONDS_TO_PREPARE * len(chosen)
        working = max(on_gpu[chosen].sum(), np.delete(on_cpu, chosen).sum())
        return preparing * bool(chosen) + working

    best = seconds([])
    for number in np.argsort((on_gpu + costs.SECONDS_TO_PREPARE) / on_cpu, kind="stable").tolist():
        if (found := seconds([*chosen, number])) < best:
            chosen, best = [*chosen, number], found
    return sorted(chosen)
