"""The benchmark's claim that both sides learn the same thing, and that its check can fail."""

import pytest

import product
from agreement import require_same_learning
from peers import plain_jax
from peers.workload import random_workload


@pytest.mark.parametrize("learner", ["td", "dual_td", "tabular_td", "dual_tabular_td"])
def test_a_peer_agrees_and_another_step_size_does_not(learner):
    lams = (0,) if "tabular" in learner else (0.5,)
    work = random_workload(states=10, lams=lams, step_sizes=(0.002,), episodes=15, steps=500)
    theirs = getattr(plain_jax, learner)(work)()
    require_same_learning("peer", getattr(product, learner)(work)(), theirs)

    hasty = getattr(product, learner)(work._replace(step_sizes=2 * work.step_sizes))()
    with pytest.raises(RuntimeError, match="peer learns something else"):
        require_same_learning("peer", hasty, theirs)
