"""Draw the pictures in docs/tutorial/, from the variables that the tutorial's own code leaves."""

import re
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
from matplotlib.colors import CenteredNorm, PowerNorm
from matplotlib.figure import Figure
from PIL import Image

import dualtd_jax as dtd

DOCS = Path(__file__).parents[1] / "docs"
STATE = 6  # the cell below A


def tutorial_variables():
    page, variables = (DOCS / "tutorial.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), variables)
    return SimpleNamespace(**variables)


def draw_map(ax, numbers, title, digits, **colors):
    """The 5×5 gridworld with a number in each cell, and a circle around STATE."""
    cells = np.reshape(numbers, (5, 5))
    image = ax.imshow(cells, **colors)
    for (row, column), number in np.ndenumerate(cells):
        dark = np.mean(image.to_rgba(number)[:3]) < 0.5
        text = f"{number:.{digits}f}".replace("-", "−") if round(number, digits) else "0"
        ax.text(column, row, text, ha="center", va="center", size=9, color="w" if dark else "k")
    ax.plot(STATE % 5, STATE // 5, "o", ms=ax.figure.get_figheight() * 10, mfc="none", mec="C1")
    ax.set(xticks=[], yticks=[], title=title)


def occupancy(page):
    figure = Figure((9, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    draw_map(left, page.M[STATE] * 100, "A row of M, in percent", 0, **in_percent())
    rewards = page.problem.expected_reward
    draw_map(middle, rewards, "Expected rewards Πr", 2, cmap="RdBu", norm=CenteredNorm())
    draw_map(right, page.values, "Values v = MΠr / (1 − γ)", 1, cmap="RdBu", norm=CenteredNorm())
    for name, column in {"A": 1, "B": 3}.items():
        middle.text(column - 0.44, -0.24, name, color="w", weight="bold")
    return figure


def in_percent():
    return {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 30)}


def bases(page):
    figure, weights = Figure((10, 2.6), layout="constrained"), page.run.state.weights
    rows = np.asarray(page.bases.matrices())[:, STATE]
    maps = {
        f"After {steps} steps\nweight {weight:.2f}": row
        for steps, weight, row in zip([0, 3, 8], weights, rows, strict=True)
    }
    maps |= {"Their mixture": weights @ rows, "The exact row of M": page.M[STATE]}
    for ax, (title, row) in zip(figure.subplots(1, 5), maps.items(), strict=True):
        draw_map(ax, row * 100, title, 0, **in_percent())
    return figure


def run(page):
    figure = Figure((9, 3.4), layout="constrained")
    simplex, curve = figure.subplots(1, 2)
    corners = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])

    def update(state, transition):
        return page.dual.update(state, transition, page.hyper), state.weights

    steps = dtd.sample(page.problem, jax.random.key(0), episodes=20, max_steps=1000)
    path = jax.lax.scan(update, page.dual.init(), steps.broadcast())[1][::20] @ corners
    limit = dtd.exact.fixed_point(page.problem, page.dual, page.hyper, 1000) @ corners
    simplex.fill(*corners.T, fc="0.96", ec="0.4")
    simplex.plot(*path.T, lw=0.6, color="#0072B2", label="The run")
    simplex.plot(*path[0], "o", color="k", label="Equal weights")
    simplex.plot(*limit, "*", ms=12, color="#D55E00", label="The exact limit")
    for corner, steps, side in zip(corners, [0, 3, 8], ["top", "top", "bottom"], strict=True):
        y = corner[1] + (0.02 if side == "bottom" else -0.02)
        simplex.text(corner[0], y, f"only {steps} steps", ha="center", va=side)
    simplex.set(aspect=1, xlim=(-0.35, 1.2), ylim=(-0.1, 0.96))
    simplex.legend(loc="upper left", frameon=False)
    simplex.axis("off")

    errors = np.append(page.run.initial_error, page.run.error)
    curve.plot(np.linspace(0, 20_000, len(errors)), errors, lw=1, color="#0072B2")
    curve.set(xlabel="Step", ylabel="RMS error", ylim=0, xticks=range(0, 20_001, 5000))
    return figure


def sweep(page):
    figure = Figure((9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    dtd.plots.learning_curves(page.results, left)
    dtd.plots.sensitivity(page.results, right).set_ylim(0.4, 2.3)
    right.legend(loc="upper left", fontsize="small")
    return figure


if __name__ == "__main__":
    variables = tutorial_variables()
    for draw in occupancy, bases, run, sweep:
        draw(variables).savefig(image := BytesIO(), dpi=100)
        small = Image.open(image).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)
        # A palette of 256 colours makes the file small.
        small.save(DOCS / "tutorial" / f"{draw.__name__}.png", optimize=True)
