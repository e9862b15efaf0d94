"""Users' code is known by what it computes, and means the same on every path."""

import collections
import dataclasses
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualtd_jax as dtd
from dualtd_jax.run.kernels.cache import warn_once
from dualtd_jax.translator import arithmetic, native, primitives
from learners.test_extending import PlainTable, State

# One state that pays 1, at γ = 0 and α = 1: a step from 0 with a gain g leaves the value g.
STILL = dtd.Problem.from_arrays([[[1]]], [1])
HYPER, STEP, KEY = dtd.Hyper(0, 0, 1), dtd.Transition(0, 1.0, 0), jax.random.key(0)
LOG = dtd.Transition([0], [1.0], [0])
GAIN = 1.0


class Gained(dtd.Rule):
    def increment(self, memory, weights, sample, hyper):
        error = sample.signal - dtd.dot(sample.features, weights)
        return dtd.Increment(sample.features, self.gain_of(hyper) * error), memory


class InASlot(Gained):
    __slots__ = ("gain",)

    def gain_of(self, hyper):
        return self.gain


class InAMapping(Gained):
    def __init__(self, settings):
        self.settings, self.lock = settings, threading.Lock()

    def gain_of(self, hyper):
        return self.settings["gain"]


class InTheClass(Gained):
    def gain_of(self, hyper):
        return self.gain


class InAGlobal(Gained):
    def gain_of(self, hyper):
        return GAIN


def global_branch():
    return GAIN


class InABranch(Gained):
    """JAX remembers a branch by its identity. Only a step without a trace reads the global."""

    def gain_of(self, hyper):
        return jax.lax.cond(hyper.gamma < 1, global_branch, lambda: 0.0) if hyper.traceless else 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered(dtd.Learner):
    def init(self):
        return State(jnp.zeros(1))

    def update(self, state, step, hyper):
        return State(jnp.where(step.valid, GAIN, state.weights))

    def values(self, state, hyper):
        return state.weights


def global_schedule(count):
    return GAIN


def global_features(observation):
    return jnp.full(1, GAIN**0.5)


def unit_features(observation):
    return jnp.ones(1)


def with_gain(place, gain, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", gain)
    monkeypatch.setattr(InTheClass, "gain", gain, raising=False)
    slotted = InASlot()
    slotted.gain = gain
    rules = {
        "slot": slotted,
        "mapping": InAMapping(collections.UserDict(gain=gain)),
        "read-only mapping": InAMapping(types.MappingProxyType({"gain": gain})),
        "class attribute": InTheClass(),
        "global": InAGlobal(),
        "branch": InABranch(),
    }
    if place in rules:
        return dtd.tabular_td(1, rule=rules[place])
    others = {
        "schedule": lambda: dtd.tabular_td(1, schedule=global_schedule),
        "features": lambda: dtd.td(global_features),
        "learner": Registered,
        "rule on a function": lambda: dtd.td(unit_features, rule=InTheClass()),
    }
    return others[place]()


@jax.jit
def in_own_jit(learner):
    return learner.value(learner.update(learner.init_for(0), STEP, HYPER), 0, HYPER)


CALLS = {
    "update": lambda x: x.value(x.update(x.init_for(0), STEP, HYPER), 0, HYPER),
    "learn": lambda x: x.value(dtd.learn(x, LOG, HYPER), 0, HYPER),
    "simulate": lambda x: 1 - dtd.simulate(STILL, x, HYPER, KEY, 1, 1).error[0],
    "sweep": lambda x: (
        1 - dtd.sweep(STILL, x, gamma=0, step_size=1, seeds=1, total_steps=1)["error"].item()
    ),
    "own jit": in_own_jit,
}
PLACES = ["slot", "mapping", "read-only mapping", "class attribute", "global", "schedule"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "call"),
    [(place, call) for place in PLACES for call in ("update", "own jit")]
    + [(place, "learn") for place in ("slot", "features", "learner")]
    + [("features", "update"), ("global", "simulate"), ("learner", "sweep")]
    + [("branch", "simulate"), ("branch", "own jit"), ("rule on a function", "own jit")],
)
def test_learners_that_compute_differently_are_not_taken_for_one(place, call, monkeypatch):
    for gain in 0.25, 0.5625, 0.25:
        assert CALLS[call](with_gain(place, gain, monkeypatch)) == pytest.approx(gain)


def test_a_learner_keeps_its_rule_as_it_was_when_built():
    slotted, mapped = InASlot(), InAMapping(collections.OrderedDict())
    learners = []
    for gain in 0.25, 0.5:
        slotted.gain = mapped.settings["gain"] = gain
        learners += [dtd.tabular_td(1, rule=rule) for rule in (slotted, mapped)]
    assert [CALLS["learn"](learner) for learner in learners] == [0.25, 0.25, 0.5, 0.5]


def test_a_tiny_change_counts_in_float64(monkeypatch, x64):
    for gain in 0.5, 0.5 + 1e-13:
        assert CALLS["learn"](with_gain("global", gain, monkeypatch)) == gain


def test_a_logs_judge_follows_a_learners_values(monkeypatch):
    class Scaled(Registered):
        def update(self, state, step, hyper):
            return State(jnp.ones(1))

        def values(self, state, hyper):
            return GAIN * state.weights

    log = dtd.Log.from_arrays([0] * 4, 0, terminated=True)
    for gain in 2.0, 3.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert dtd.sweep_log(log, Scaled(), gamma=0, held_out=log, records=1)["error"] == gain


def test_a_rule_can_be_debugged_without_jit():
    class Curious(Gained):
        def gain_of(self, hyper):
            return float(hyper.gamma + 0.25)

    with jax.disable_jit():
        assert CALLS["update"](dtd.tabular_td(1, rule=Curious())) == 0.25


def test_an_error_function_follows_its_globals(monkeypatch):
    def error(learner, state, hyper, values):
        return GAIN * state.weights[0]

    for gain in 2.0, 3.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        run = dtd.simulate(STILL, dtd.tabular_td(1), HYPER, KEY, 1, 1, error=error)
        assert run.error[0] == gain


class CallsBack(Gained):
    def gain_of(self, hyper):
        return jax.pure_callback(lambda: np.float32(GAIN), np.float32(0), vmap_method="sequential")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pure_callback")
@pytest.mark.parametrize("place", ["slot", "global", "callback"])
def test_a_folder_tells_them_apart_too(place, monkeypatch, tmp_path):
    def sweep(gain, seeds):
        learner = with_gain("slot" if place == "slot" else "global", gain, monkeypatch)
        learner = dtd.tabular_td(1, rule=CallsBack()) if place == "callback" else learner
        grid = {"gamma": 0, "step_size": 1, "total_steps": 1}
        return dtd.sweep(STILL, learner, **grid, seeds=seeds, out=tmp_path)["error"]

    np.testing.assert_allclose(sweep(0.25, 2), 0.75)
    with pytest.raises(ValueError, match=r"'learner' has changed|Its code has changed"):
        sweep(0.5, 4)
    np.testing.assert_allclose(sweep(0.25, 4), 0.75)


FEATURES = np.array([[1.0, 0], [0.5, 2], [0, 0]])
SCALE, TENTH = np.array([0.5, 0.1]), np.array(0.1)
STATES = np.random.default_rng(0).integers(3, size=1100)
CUT = np.arange(1100) % 7 == 6


def is_positive(x):
    return (x > 0).astype(float)


class Tricky(dtd.Rule):
    """Normalised TD(0) that skips truncated steps, by ways that once depended on the path."""

    def increment(self, memory, weights, sample, hyper):
        f, square = sample.features, dtd.dot(sample.features, sample.features)
        error = sample.signal + dtd.dot(hyper.gamma * sample.next_features - f, weights)
        memory = jax.lax.cond(sample.truncated, lambda x: x, lambda x: x, memory)
        error = ~sample.truncated * (jax.jit(is_positive)(square) * (error / square))
        return dtd.Increment(SCALE * f, TENTH * error), memory


@pytest.mark.optimized
def test_a_step_means_the_same_on_every_path_and_in_both_precisions():
    log, expected = dtd.Log.from_arrays(STATES, STATES, np.roll(STATES, -1), truncated=CUT), 0.0
    for state, reward, after, _, cut in zip(*log.steps[:5], strict=True):
        if (f := FEATURES[state]).any() and not cut:
            error = reward + np.sum((0.9 * FEATURES[after] - f) * expected)
            expected = expected + 0.1 * SCALE * f * error / (f @ f)
    learner, hyper = dtd.td(FEATURES, rule=Tricky()), dtd.Hyper(0.9, step_size=1.0)

    def by_scan(size):
        step = lambda state, x: (learner.update(state, x, hyper.replace(step_size=size)), None)  # noqa: E731
        return jax.lax.scan(step, learner.init(), log.steps.broadcast())[0].weights

    np.testing.assert_allclose(dtd.learn(learner, log, hyper).weights, expected, 1e-5)
    np.testing.assert_allclose(jax.vmap(by_scan)(jnp.ones(2)), [expected] * 2, 1e-5)
    score = lambda learner, state, hyper: state.weights[1]  # noqa: E731
    results = dtd.sweep_log(log, learner, gamma=0.9, step_size=1, score=score, records=1)
    assert results["kernel"].all()
    assert results["error"].item() == pytest.approx(expected[1], 1e-12)


class Bent(dtd.Rule):
    def increment(self, memory, weights, sample, hyper):
        error = sample.signal - dtd.dot(sample.features, weights)
        return dtd.Increment(sample.features, jnp.tanh(error)), memory


def after_bent_steps(count):
    value = 0.0
    for _ in range(count):
        value += 0.001 * np.tanh(1 - value)
    return value


def by_every_call(call):
    """The value after 1024 bent steps."""
    learner, settings = dtd.tabular_td(1, rule=Bent()), {"gamma": 0, "step_size": 0.001}
    log = dtd.Log.from_arrays(np.zeros(1024, int), 1, np.zeros(1024, int))
    if call == "learn":
        return dtd.learn(learner, log, dtd.Hyper(**settings)).weights[0]
    if call == "simulate":
        run = dtd.simulate(STILL, learner, dtd.Hyper(**settings), KEY, total_steps=1024)
        return run.state.weights[0]
    if call == "sweep_log":
        results = dtd.sweep_log(log, learner, **settings, held_out=log)
    else:
        learner = dtd.q_learning(STILL, rule=Bent()) if call == "control" else learner
        results = dtd.sweep(STILL, learner, **settings, seeds=1, total_steps=1024)
    assert not results["kernel"].any()
    return 1 - results["error"].values.ravel()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "call", "reason"),
    [
        *[("wrong", x, "other numbers") for x in ("learn", "simulate", "sweep_log", "sweep")],
        ("wrong", "control", "other numbers"),
        ("crash", "sweep", "compiling tanh failed with ZeroDivisionError"),
        ("no compiler", "learn", "no executable memory"),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_scan(fault, call, reason, monkeypatch):
    def refuse(source):
        raise OSError("no executable memory")

    def translate(out, x, **_):
        return primitives.elementwise(arithmetic.ELEMENTWISE["sin"], out, x) if wrong else 1 / 0

    wrong = fault == "wrong"
    monkeypatch.setitem(primitives.PRIMITIVES, "tanh", translate)
    if fault == "no compiler":
        monkeypatch.setitem(primitives.PRIMITIVES, "tanh", primitives.PRIMITIVES["sin"])
        monkeypatch.setattr(native, "_compile", refuse)
    monkeypatch.setitem(globals(), "Bent", type("Bent", (Bent,), {}))  # which no cache has seen
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=f"Bent runs as a scan.*{reason}") as caught:
        assert by_every_call(call) == pytest.approx(after_bent_steps(1024), 1e-4)
    assert len(caught) == 1


def test_a_learner_that_acts_is_not_run_on_the_problems_policy(problem):
    class Acts(PlainTable):
        def act(self, state, observation, key, hyper):
            return 0

    with pytest.raises(ValueError, match="no action_values"):
        dtd.sweep(problem, Acts(), gamma=0.9, episodes=1)
    with pytest.raises(ValueError, match="no action_values"):
        dtd.simulate(problem, Acts(), HYPER, KEY, 1)
    with pytest.raises(ValueError, match="cannot judge control"):
        dtd.sweep_log(dtd.Log.from_arrays([0, 1] * 9, 1, terminated=[0, 1] * 9), Acts(), gamma=0.5)


class Undeclared(Gained):
    def gain_of(self, hyper):
        return hyper.gain if hyper.traceless else hyper.gain * hyper.with_a_trace


class Wrapper(dtd.Learner):
    """Hands all of its settings to a built-in learner."""

    def init(self):
        return dtd.tabular_td(1).init()

    def update(self, state, step, hyper):
        return dtd.tabular_td(1).update(state, step._replace(reward=hyper.gain), hyper)

    def values(self, state, hyper):
        return state.weights


@pytest.mark.parametrize(
    "call",
    [
        lambda learner, hyper: dtd.learn(learner, LOG, hyper).weights[0],
        lambda learner, hyper: dtd.simulate(STILL, learner, hyper, KEY, 1, 1).state.weights[0],
    ],
)
def test_a_setting_must_be_read(call):
    with pytest.raises(ValueError, match="no setting 'lamba'; did you mean 'lam'"):
        call(dtd.tabular_td(1), HYPER.replace(lamba=0.5))
    own = dtd.tabular_td(1, rule=Undeclared())
    for learner, hyper in (own, HYPER.replace(with_a_trace=1.0)), (Wrapper(), HYPER):
        assert call(learner, hyper.replace(gain=0.25)) == 0.25
        with pytest.raises(ValueError, match="no setting 'trace_decay'"):
            call(learner, hyper.replace(gain=0.25, trace_decay=0.5))


def test_other_settings_that_nothing_reads(problem):
    table, wrapper = dtd.tabular_td(problem), Wrapper()
    assert wrapper.update(wrapper.init(), STEP, HYPER.replace(gain=0.25)).weights[0] == 0.25
    with pytest.raises(ValueError, match="no setting 'epsilon'"):
        table.update(table.init(), STEP, HYPER.replace(epsilon=0.1))
    with pytest.raises(ValueError, match="no setting 'lamba'"):
        dtd.exact.fixed_point(problem, table, HYPER.replace(lamba=0.5))
    with pytest.raises(ValueError, match="a table is never projected"):
        dtd.dual_sarsa(problem, project="episode")
