"""Measure what the dual form offers on mountain car, beyond the paper's comparison."""

import jax
import numpy as np

import dualtd_jax as dtd

CAR, HYPER, SEEDS = dtd.problems.mountain_car(), dtd.Hyper(0.9, 0.5), 30


def the_simplex():
    """With and without it, from the same start and on the same sampled bases."""
    log = dtd.Log.from_steps(dtd.sample(CAR, jax.random.key(2**32 - 1), 100), CAR)
    features = dtd.dual_features(dtd.bases.powers(log), log)
    learners = {"simplex": dtd.dual_td(features), "free": dtd.dual_td(features, None)}
    grid = {"gamma": HYPER.gamma, "lam": HYPER.lam, "seeds": SEEDS}
    errors = dtd.sweep(CAR, learners, **grid, episodes=1000)["error"].squeeze()
    for episode in 10, 1000:
        simplex, free = errors.sel(episode=episode)
        gap = dtd.mean_interval(simplex - free)
        print(
            f"After {episode} episodes: {simplex.mean():.2f} on the simplex, {free.mean():.2f} "
            f"free; the difference is {gap['low']:.2f} to {gap['high']:.2f}"
        )
    results = dtd.sweep(CAR, learners, **grid, episodes=1000, step_size=np.logspace(-5, 0, 11))
    for name in learners:
        own = results.sel(learner=name)
        print(
            f"{name}, α from 1e-5 to 1: {int(own['diverged'].sum())} of {own['ran'].size} runs "
            f"diverge, and the worst final error is {own['error'][..., -1].max():.3g}"
        )


def new_rewards():
    rewards = np.random.default_rng(0).normal(size=(CAR.states, 10))
    learner, share = dtd.dual_tabular_td(CAR), dtd.exact.state_distribution(CAR)
    run = dtd.simulate(CAR, learner, HYPER.replace(lam=0), jax.random.key(0), episodes=1000)
    truth = dtd.exact.discounted_sum(CAR, HYPER.gamma, rewards)
    gaps = learner.revalue(run.state, rewards, HYPER) - truth
    relative = np.sqrt(share @ gaps**2 / (share @ truth**2))
    print(f"Ten new rewards: errors are {relative.min():.1%} to {relative.max():.1%} of the values")


if __name__ == "__main__":
    the_simplex()
    new_rewards()
