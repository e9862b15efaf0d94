"""A loop that misses its kernel is still right, only many times slower, so check the structure."""

import re

import jax
import pytest

import cases
import dualtd_jax as dtd
from dualtd_jax import fusion


@pytest.mark.skipif(not fusion.on_cpu(), reason="kernels are for the CPU")
@pytest.mark.parametrize("kind", ["table", "dual table", "dual, step"])
def test_every_loop_of_the_built_in_learners_is_fused(arrays, problem, features, kind, monkeypatch):
    verdicts, is_fusable = [], fusion._is_fusable

    def watched(jaxpr):
        verdicts.append(is_fusable(jaxpr))
        return verdicts[-1]

    monkeypatch.setattr(fusion, "_is_fusable", watched)
    learner = cases.pair(kind, arrays, problem, features)[0]
    budget = {"episodes": 11, "max_steps": 11 + len(kind)}  # a shape that no cache holds
    dtd.sweep(problem, learner, gamma=[0.1, 0.2, 0.3, 0.4, 0.5], seeds=1, **budget)
    jax.eval_shape(
        lambda k: dtd.simulate(problem, learner, dtd.Hyper(0.9, 0.5), k, **budget),
        jax.random.key(0),
    )
    assert verdicts
    assert all(verdicts)


@pytest.mark.skipif(not fusion.on_cpu(), reason="reads the CPU's program")
@pytest.mark.parametrize("step_size", [0.1, None])
@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize(
    ("build", "table"), [(dtd.tabular_td, "101"), (dtd.dual_tabular_td, "101,101")]
)
def test_a_step_writes_a_row_and_not_the_table(problem, build, table, own_loop, step_size):
    learner, hyper = build(101), dtd.Hyper(0.9, 0, step_size)

    def learn(state, steps):
        if own_loop:
            return jax.lax.scan(lambda s, x: (learner.update(s, x, hyper), None), state, steps)[0]
        return dtd.learn(learner, steps, hyper, state)

    steps = dtd.sample(problem, jax.random.key(0), 5, 6)
    program = jax.jit(learn, donate_argnums=0).lower(learner.init(), steps).compile().as_text()
    assert f"f32[{table}]" in program
    assert not re.findall(rf"\[{table}\]\S* (?:copy|select)\(", program)
