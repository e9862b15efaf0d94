"""Meshes, signals and other versions of JAX, each in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest

START = """
import jax, numpy as np
import dualtd_jax as dtd
problem, key, hyper = dtd.problems.random_mdp(states=10), jax.random.key(0), dtd.Hyper(0.9, 0.5)
table = dtd.tabular_td(problem)
"""


def run(program, **environment):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_inputs_may_be_sharded_on_a_mesh_with_explicit_axes():
    program = """
mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
keys, steps = jax.random.split(key, 4), dtd.sample(problem, key, 2, 2).broadcast()
features = np.float32(dtd.features.random(problem, k=3))
for function, given in [
    (jax.jit(jax.vmap(lambda key: dtd.simulate(problem, table, hyper, key, 2, 9).error)), keys),
    (jax.jit(jax.vmap(lambda x: dtd.exact.start_value(problem, x))), np.float32([0.5, 0.9])),
    (jax.vmap(lambda key: dtd.sample(problem, key, 2, 2).reward), keys),
    (lambda steps: dtd.learn(table, steps, hyper).weights, steps),
    (lambda steps: table.update(table.init(streams=4), steps, hyper).weights, steps),
    (jax.jit(lambda x: dtd.exact.fixed_point(problem, dtd.td(x), hyper)), features),
]:
    found = function(jax.device_put(given, jax.NamedSharding(mesh, jax.P("x"))))
    np.testing.assert_allclose(jax.device_get(found), function(given), 1e-4)
"""
    run(START + program, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")


def test_the_package_works_without_jaxs_experimental_names():
    without = """
import sys
for name in "buffer_callback", "scheduling_groups", "xla_metadata":
    sys.modules["jax.experimental." + name] = None
"""
    program = """
found = dtd.simulate(problem, table, hyper, key, 3).error
swept = dtd.sweep(problem, table, gamma=0.9, lam=0.5, seeds=1, episodes=3)
assert swept["kernel"].all()
np.testing.assert_allclose(found, swept["error"].squeeze(), 1e-3)
large = dtd.problems.garnet(states=600)
values = jax.jit(dtd.exact.values)(large, 0.9)
backup = large.expected_reward + 0.9 * dtd.exact.chain(large) @ values
np.testing.assert_allclose(values, backup, 0, 1e-4)
"""
    assert "no buffer_callback" in run(without + START + program, JAX_PLATFORMS="cpu").stderr


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_stops_a_long_run():
    """Each run would take many minutes. The signal comes once it has looked for one."""
    program = """
import os, signal
from dualtd_jax.core import interrupts

check, looks = interrupts.check, []
def check_and_interrupt(count):
    looks.append(count)
    if len(looks) == 3:
        os.kill(os.getpid(), signal.SIGINT)
    check(count)
interrupts.check = check_and_interrupt

wide = dtd.problems.random_mdp(states=30)
def errors(key, **options):
    learner = dtd.dual_tabular_td(wide, **options)
    return dtd.simulate(wide, learner, hyper, key, total_steps=2 * 10**9).error

unusual = lambda count: jax.numpy.cumsum(count[None])[0] * 0 + 1  # so that it takes the scan
for call, expected in [
    (lambda: errors(key), KeyboardInterrupt),
    (lambda: errors(key, schedule=unusual), KeyboardInterrupt),
    (lambda: jax.jit(jax.vmap(errors))(jax.random.split(key)), BaseException),
]:
    looks.clear()
    try:
        np.asarray(call())
    except expected as error:
        assert "KeyboardInterrupt" in repr(error)
        print("stopped")
assert np.isfinite(dtd.simulate(problem, table, hyper, key, 2).error).all()
"""
    reset = f"import signal; signal.signal({signal.SIGINT}, signal.default_int_handler)"
    assert run(reset + START + program, JAX_PLATFORMS="cpu").stdout.split() == ["stopped"] * 3
