"""Figures of a number for each state: as a map if the states have positions, or else as a line."""

from typing import Any

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import Hyper, check_dual_discount, check_unit_interval
from dualtd_jax.core.types import PyTree
from dualtd_jax.exact import moves, sums
from dualtd_jax.learners.adapter import LearnerLike, as_learner
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.reporting.style import axes_or_new
from dualtd_jax.reporting.text import TITLE_WIDTH, for_matplotlib
from dualtd_jax.sources.environment import Environment

_MOST_NAMED_STATES = 25
_SURFACE_CELLS = 80


def values(problem: Problem, values: ArrayLike, ax: Axes | None = None, **style: object) -> Axes:
    """A value for each state, exact or learned. States that sampling cannot reach are left out.

    Args:
      **style: for `Axes.imshow` on a map, and otherwise for `Axes.plot`.
    """
    shown = np.where(problem.terminal, 0, _per_state("values", problem, values))
    return _draw(problem, np.where(problem.reachable, shown, np.nan), ax, "Value", style)


def value_surface(
    env: Environment,
    learner: LearnerLike,
    state: PyTree,
    hyper: Hyper,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A learner's values over an environment's two dimensions. For control, the best action's.

    Args:
      state: the learner's, such as `run.state`.
      **style: for `Axes.pcolormesh`.
    """
    if not has_surface(env):
        raise ValueError(f"env is {env!r}; pass an environment whose low and high have two entries")
    edges = np.linspace(env.low, env.high, _SURFACE_CELLS + 1).T
    points = np.stack(np.meshgrid(*(edges[:, 1:] + edges[:, :-1]) / 2), -1).reshape(-1, 2)
    found = jax.jit(jax.vmap(lambda x: as_learner(learner).value(state, x, hyper)))(points)
    ax, style = axes_or_new(ax), {"rasterized": True, **style}
    mesh = ax.pcolormesh(*edges, found.reshape(_SURFACE_CELLS, -1), **style)
    ax.figure.colorbar(mesh, ax=ax, label="Value", shrink=0.8)
    ax.set(xlabel="Observation 0", ylabel="Observation 1")
    return ax


def has_surface(env: object) -> bool:
    return np.shape(getattr(env, "low", ())) == (2,)


def occupancy(
    problem: Problem,
    state: int | str,
    ax: Axes | None = None,
    *,
    gamma: float | None = None,
    learned: ArrayLike | None = None,
    **style: object,
) -> Axes:
    """One state's row of M: the exact one at `gamma`, or that of a `learned` matrix.

    Args:
      state: its number or its label.
    """
    require_problem(problem)
    if isinstance(state, str):
        labels = list(map(str, problem.state_labels))
        checks.require_known("state", [state], labels)
        state = labels.index(state)
    state = checks.whole_number("state", state, 0, len(problem.state_labels) - 1)
    if (gamma is None) == (learned is None):
        raise ValueError("pass gamma for the exact row, or learned, a dual table's weights")
    if learned is None:
        row = occupancy_row(problem, checks.finite_number("gamma", gamma), state)
    else:
        checks.require_shape("learned", learned, (problem.states,) * 2, "a dual table's weights")
        row = np.asarray(learned)[state]
    if problem.positions is not None:  # on a linear scale, only the row's own state would show
        style = {"norm": PowerNorm(0.5, 0), "cmap": "magma_r"} | style
    ax = _draw(problem, row, ax, "Share of discounted time", style)
    if problem.positions is not None:
        ax.plot(*problem.positions[state][::-1], "o", mfc="none", mec="#56B4E9", mew=1.5)
    else:
        ax.set_ylim(bottom=min(row.min(), 0))
    ax.set_title(for_matplotlib(f"M from state {problem.state_labels[state]}", TITLE_WIDTH))
    return ax


def occupancy_row(problem: Problem, gamma: float, state: int) -> np.ndarray:
    """A row of `exact.occupancy`, at the cost of one solve."""
    check_unit_interval("gamma", gamma)
    check_dual_discount(gamma)
    start, gammas = np.eye(1, problem.states, state), np.array([gamma])
    visits = sums.require_found(sums.discounted_sums(problem, gammas, start, True), gammas)[0, :, 0]
    arrivals = (visits * ~problem.terminal) @ moves.matrix(problem, moves.chances(problem))
    return np.where(problem.terminal, start[0] + gamma * arrivals, (1 - gamma) * visits)


def _per_state(name: str, problem: Problem, numbers: ArrayLike) -> np.ndarray:
    require_problem(problem)
    numbers = checks.real_array(name, numbers)
    checks.require_shape(name, numbers, (problem.states,), "a number per state")
    return numbers


def _draw(
    problem: Problem, numbers: np.ndarray, ax: Axes | None, name: str, style: dict[str, Any]
) -> Axes:
    ax, labels = axes_or_new(ax), problem.state_labels
    numbers = numbers[: len(labels)]
    if (positions := problem.positions) is not None:
        cells = np.full(positions.max(0) + 1, np.nan)
        cells[tuple(positions.T)] = numbers
        colors = colormaps.get_cmap(style.get("cmap", "viridis")).with_extremes(bad="0.85")
        norm = None if {"vmin", "vmax"} & style.keys() else Normalize()
        style = {"norm": norm, "interpolation": "nearest", **style, "cmap": colors}
        image = ax.imshow(cells, **style)
        low, high = image.get_clim()
        beyond = ["neither", "min", "max", "both"][
            (numbers < low).any() + 2 * (numbers > high).any()
        ]
        ax.figure.colorbar(image, ax=ax, label=name, shrink=0.8, extend=beyond)
        ax.set(xticks=[], yticks=[])
        return ax
    few = len(labels) <= _MOST_NAMED_STATES
    if "label" in style:
        style = style | {"label": for_matplotlib(style["label"])}
    dots: Any = {"marker": "o", "ms": 4} if few else {"marker": ".", "ms": 2}
    ax.plot(numbers, **dots | {"lw": 1, "rasterized": len(labels) > 5000} | style)
    if few:
        names = [for_matplotlib(label) for label in labels]
        long = sum(map(len, names)) > 40
        ax.set_xticks(
            range(len(names)), names, rotation=60 * long, ha="right" if long else "center"
        )
    ax.set(xlabel="State", ylabel=name)
    return ax
