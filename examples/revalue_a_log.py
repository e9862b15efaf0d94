"""Learn a successor representation from logged trajectories, then value a reward never seen."""

from pathlib import Path

import dualtd_jax as dtd

log = dtd.load_log(Path(__file__).with_name("machine_log.csv"))
learner, hyper = dtd.successor_td(log, rule=dtd.LSTD()), dtd.Hyper(gamma=0.9)
state = dtd.learn(learner, log, hyper)

failing = log.state_labels == "failing"  # a new reward: 1 for each step in that state
values, revalued = learner.values(state, hyper), learner.revalue(state, failing, hyper)
for label, value, steps in zip(log.state_labels, values, revalued, strict=True):
    print(f"{label:8} value {value:5.1f}, discounted steps spent failing {steps:.2f}")
