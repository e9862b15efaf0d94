"""The sweeps and the saved states in this folder, which the released commit 747c5a3 wrote.

Running this file with that commit's package wrote them. Never write them again with a later one.
"""

from pathlib import Path

import numpy as np
import optax

import dualtd_jax as dtd

HERE = Path(__file__).parent
STATES, ACTIONS = 5, 2  # the last state is terminal


def numbers(*shape):
    """Positive numbers that depend on no random generator."""
    return (np.arange(1, np.prod(shape) + 1) ** 2 % 11 + 1).reshape(shape) / 8


def distributions(*shape):
    return numbers(*shape) / numbers(*shape).sum(-1, keepdims=True)


PROBLEM = dtd.Problem.from_arrays(
    transitions=distributions(STATES, ACTIONS, STATES),
    rewards=numbers(STATES, ACTIONS) - 0.5,
    policy=np.tile([0.4, 0.6], (STATES, 1)),
    behavior=np.full((STATES, ACTIONS), 0.5),
    terminal=np.arange(STATES) == STATES - 1,
)
FEATURES = numbers(STATES, 3) * (numbers(STATES, 3) > 0.3)
PAIR_FEATURES = numbers(STATES, ACTIONS, 3)


class Residual(dtd.Rule):
    extra_settings = {"mix": 0.5}

    def increment(self, memory, weights, sample, hyper):
        ahead = hyper.gamma * sample.next_features
        error = sample.signal + dtd.dot(ahead - sample.features, weights)
        return dtd.Increment(sample.ratio * (sample.features - hyper.mix * ahead), error), memory


def representations():
    return {
        "table": dtd.tabular_td(PROBLEM),
        "dual_table": dtd.dual_tabular_td(PROBLEM),
        "successor": dtd.successor_td(PROBLEM),
        "linear": dtd.td(FEATURES),
        **{f"dual_{when}": dtd.dual_td(FEATURES, when) for when in ("step", 3, "episode", "end")},
        "dual_never": dtd.dual_td(FEATURES, None),
    }


def rules():
    return {
        "replacing": dtd.tabular_td(PROBLEM, rule=dtd.ReplacingTD()),
        "true_online": dtd.td(FEATURES, rule=dtd.TrueOnlineTD()),
        "emphatic": dtd.tabular_td(PROBLEM, rule=dtd.EmphaticTD()),
        "gtd2": dtd.td(FEATURES, rule=dtd.GTD2()),
        "tdc": dtd.dual_td(FEATURES, rule=dtd.TDC()),
        "tdrc": dtd.td(FEATURES, rule=dtd.TDRC()),
        "lstd": dtd.td(FEATURES, rule=dtd.LSTD()),
    }


def own_code():
    return {
        "schedule": dtd.td(FEATURES, schedule=optax.exponential_decay(1.0, 10, 0.5)),
        "adam": dtd.td(FEATURES, optimizer=optax.adam(1.0)),
        "own_rule": dtd.tabular_td(PROBLEM, rule=Residual()),
    }


def control():
    return {
        "sarsa": dtd.sarsa(PROBLEM),
        "q_learning": dtd.q_learning(PROBLEM, PAIR_FEATURES),
        "dual_sarsa": dtd.dual_sarsa(PROBLEM),
        "dual_q_learning": dtd.dual_q_learning(PROBLEM, PAIR_FEATURES),
    }


def learners():
    return representations() | rules() | own_code() | control()


def transitions(start, stop):
    """Part of one trajectory, with an episode that terminates and one that is cut off."""
    t = np.arange(start, stop)
    ends = t % 9 == 8
    return dtd.Transition(
        state=t**2 % 7 % 4,
        reward=np.cos(t),
        next_state=np.where(ends, STATES - 1, (t + 1) ** 2 % 7 % 4),
        terminated=ends,
        truncated=t == 12,
        ratio=np.where(t % 3 == 0, 0.8, 1.2),
        action=t // 2 % 2,
        next_action=(t + 1) // 2 % 2,
    )


def _simulated(learners, **fixed):
    def sweep(grown=False, **where):
        grid = {"gamma": 0.9, "lam": 0.5, "seeds": 3 if grown else 2, "episodes": 4, "max_steps": 8}
        return dtd.sweep(PROBLEM, learners(), **grid, **fixed, **where)

    return sweep


def _logged(grown=False, **where):
    t = np.arange(60)
    log = dtd.Log.from_arrays(t**2 % 7 % 4, np.cos(t), terminated=t % 6 == 5, states=STATES)
    learners = {"table": dtd.tabular_td(log), "dual": dtd.dual_td(FEATURES)}
    grid = {"gamma": 0.9, "lam": 0.5, "step_size": [0.05, 0.1, 0.2][: 3 if grown else 2]}
    return dtd.sweep_log(log, learners, **grid, folds=2, records=3, **where)


# By folder, a function of `out` and `shard`. With `grown`, it asks for more runs than are stored.
SWEEPS = {
    "default_steps": _simulated(representations, keep_weights=True),
    "rules": _simulated(rules, step_size=0.05, eta=[1, 2]),
    "own_code": _simulated(own_code, step_size=0.05, mix=[0, 0.5]),
    "control": _simulated(control, step_size=0.1, epsilon=0.3, keep_weights=True),
    "log": _logged,
    "unfinished": _simulated(lambda: {"table": dtd.tabular_td(PROBLEM)}, step_size=[0.1, 0.2]),
}
# A state is saved within an episode, so that its trace matters to the steps that follow.
BEFORE, AFTER = transitions(0, 15), transitions(15, 30)
HYPERS = {"given": dtd.Hyper(0.9, 0.5, 0.05), "default": dtd.Hyper(0.9, 0.5)}


def hyper_of(name):
    return HYPERS["given" if name in ("linear", "tdc", "adam", "q_learning") else "default"]


def write():
    for name, sweep in SWEEPS.items():
        sweep(out=HERE / name, shard=(0, 2) if name == "unfinished" else None)
    for lock in HERE.rglob("*.lock"):
        lock.unlink()
    (HERE / "states").mkdir()
    continued = {}
    for name, learner in learners().items():
        state = dtd.learn(learner, BEFORE, hyper_of(name))
        dtd.save_state(HERE / "states" / f"{name}.npz", state)
        continued[name] = dtd.learn(learner, AFTER, hyper_of(name), state).weights
    np.savez(HERE / "continued_weights.npz", **continued)


if __name__ == "__main__":
    write()
