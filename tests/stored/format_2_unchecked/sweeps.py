"""The folders beside this file are these sweeps as 747c5a3 stored them. Never write them again."""

import dualtd_jax as dtd


def with_own_rule(out, seeds=2, gain=1.0):
    class Gained(dtd.TD):
        def increment(self, memory, weights, sample, hyper):
            change, memory = super().increment(memory, weights, sample, hyper)
            return change.times(gain), memory

    walk = dtd.problems.random_walk()
    learner = dtd.tabular_td(walk, rule=Gained())
    return dtd.sweep(walk, learner, gamma=1, step_size=0.1, seeds=seeds, episodes=5, out=out)


def with_unseen_blow_ups(out, seeds=4, shard=None):
    walk, steps = dtd.problems.random_walk(), {"total_steps": 20_000, "record_every": 20_000}
    grid = {"gamma": 1, "lam": 1, "step_size": 0.4}
    return dtd.sweep(walk, dtd.tabular_td(walk), **grid, **steps, seeds=seeds, out=out, shard=shard)
