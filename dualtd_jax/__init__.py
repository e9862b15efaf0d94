"""Primal and dual temporal-difference learning in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dualtd_jax import bases, envs, exact, features, problems
from dualtd_jax.bases import dual_features
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.vectors import dot
from dualtd_jax.core.version import __version__ as __version__
from dualtd_jax.files.logs import load_log, load_state, save_state
from dualtd_jax.files.problems import load_features, load_policy, load_problem
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.control import dual_q_learning, dual_sarsa, q_learning, sarsa
from dualtd_jax.learners.controller import Controller
from dualtd_jax.learners.dual import dual_td
from dualtd_jax.learners.incremental import Incremental
from dualtd_jax.learners.linear import td
from dualtd_jax.learners.mlp import mlp
from dualtd_jax.learners.network import Network
from dualtd_jax.learners.policies import EpsilonGreedy, Policy, Softmax
from dualtd_jax.learners.projections import project_hyperplane, project_simplex
from dualtd_jax.learners.state import LearnerState
from dualtd_jax.learners.tables import dual_tabular_td, successor_td, tabular_td
from dualtd_jax.problems import Problem
from dualtd_jax.results.statistics import mean_interval
from dualtd_jax.rules.bounded import ObGD
from dualtd_jax.rules.gradient import GTD2, TDC, TDRC
from dualtd_jax.rules.increments import Increment
from dualtd_jax.rules.least_squares import LSTD
from dualtd_jax.rules.rule import Rule
from dualtd_jax.rules.sample import Sample
from dualtd_jax.rules.standard_form import StandardForm
from dualtd_jax.rules.td import TD
from dualtd_jax.rules.traces import EmphaticTD, ReplacingTD, TrueOnlineTD
from dualtd_jax.run.learn import learn
from dualtd_jax.run.metrics import monte_carlo_error, occupancy_error
from dualtd_jax.run.results import ControlRun, Run
from dualtd_jax.run.simulate import simulate
from dualtd_jax.sources.environment import Environment
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.model import estimate_model
from dualtd_jax.sources.source import Random, Source
from dualtd_jax.sources.stream import sample
from dualtd_jax.sweeps.execution import merge
from dualtd_jax.sweeps.sweep import sweep
from dualtd_jax.sweeps.sweep_log import sweep_log

if TYPE_CHECKING:
    from dualtd_jax import plots
    from dualtd_jax.reporting.comparison import compare
    from dualtd_jax.reporting.report import report

__all__ = [
    "GTD2",
    "LSTD",
    "TD",
    "TDC",
    "TDRC",
    "ControlRun",
    "Controller",
    "EmphaticTD",
    "Environment",
    "EpsilonGreedy",
    "Hyper",
    "Increment",
    "Incremental",
    "Learner",
    "LearnerState",
    "Log",
    "Network",
    "ObGD",
    "Policy",
    "Problem",
    "Random",
    "ReplacingTD",
    "Rule",
    "Run",
    "Sample",
    "Softmax",
    "Source",
    "StandardForm",
    "Transition",
    "TrueOnlineTD",
    "bases",
    "compare",
    "dot",
    "dual_features",
    "dual_q_learning",
    "dual_sarsa",
    "dual_tabular_td",
    "dual_td",
    "envs",
    "estimate_model",
    "exact",
    "features",
    "learn",
    "load_features",
    "load_log",
    "load_policy",
    "load_problem",
    "load_state",
    "mean_interval",
    "merge",
    "mlp",
    "monte_carlo_error",
    "occupancy_error",
    "plots",
    "problems",
    "project_hyperplane",
    "project_simplex",
    "q_learning",
    "report",
    "sample",
    "sarsa",
    "save_state",
    "simulate",
    "successor_td",
    "sweep",
    "sweep_log",
    "tabular_td",
    "td",
]


def __getattr__(name: str) -> Any:
    """The parts that load matplotlib or xarray, which are slow to import."""
    if name == "plots":
        return import_module("dualtd_jax.plots")
    if module := {"compare": "comparison", "report": "report"}.get(name):
        return getattr(import_module(f"dualtd_jax.reporting.{module}"), name)
    raise AttributeError(f"module 'dualtd_jax' has no attribute {name!r}")
