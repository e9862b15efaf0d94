"""In a user's own loop, XLA must update a table in place."""

import re

import jax
import pytest

import dualtd_jax as dtd
from dualtd_jax.core.xla import on_cpu

pytestmark = pytest.mark.optimized


@pytest.mark.skipif(not on_cpu(), reason="reads the CPU's program")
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
