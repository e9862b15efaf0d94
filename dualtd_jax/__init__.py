"""Primal and dual temporal-difference learning in JAX."""

from dualtd_jax import bases, exact, features, problems
from dualtd_jax.bases import dual_features
from dualtd_jax.engine.execution import merge
from dualtd_jax.engine.learn import learn
from dualtd_jax.engine.simulate import Run, simulate
from dualtd_jax.engine.sweep import sweep
from dualtd_jax.files.problems import load_features, load_policy, load_problem
from dualtd_jax.hyper import Hyper
from dualtd_jax.learners.contract import Learner
from dualtd_jax.learners.incremental import LearnerState
from dualtd_jax.learners.linear import dual_td, td
from dualtd_jax.learners.projections import project_hyperplane, project_simplex
from dualtd_jax.learners.rules import TD, Increment, Rule, Sample
from dualtd_jax.learners.tables import dual_tabular_td, tabular_td
from dualtd_jax.learners.vectors import dot
from dualtd_jax.problems import Problem
from dualtd_jax.results.statistics import mean_interval
from dualtd_jax.sampling.stream import sample
from dualtd_jax.sampling.transition import Transition

__version__ = "0.1.0"

__all__ = [
    "TD",
    "Hyper",
    "Increment",
    "Learner",
    "LearnerState",
    "Problem",
    "Rule",
    "Run",
    "Sample",
    "Transition",
    "bases",
    "dot",
    "dual_features",
    "dual_tabular_td",
    "dual_td",
    "exact",
    "features",
    "learn",
    "load_features",
    "load_policy",
    "load_problem",
    "mean_interval",
    "merge",
    "problems",
    "project_hyperplane",
    "project_simplex",
    "sample",
    "simulate",
    "sweep",
    "tabular_td",
    "td",
]
