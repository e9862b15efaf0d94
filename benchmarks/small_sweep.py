"""A user's first script, which is timed from the start of its process."""

import dualtd_jax as dtd

problem = dtd.problems.random_mdp(seed=0, states=100, actions=5)
bases = dtd.bases.random(problem, k=5, seed=0)
dual = dtd.dual_td(dtd.dual_features(bases, problem), project="step")
learners = {"dual": dual, "table": dtd.tabular_td(problem)}
grid = {"gamma": [0.9, 0.99], "lam": [0, 0.5], "step_size": [0.01, 0.1]}
results = dtd.sweep(problem, learners, **grid, seeds=30, episodes=100)
print(results["error"].isel(episode=-1).mean("seed").values)
