"""A comparison's tables as text that is narrow enough for a paper."""

import numpy as np
import pandas

from dualtd_jax.reporting.comparison import Comparison
from dualtd_jax.reporting.text import estimate, number, symbol

_VALUES = {"greedy_value": "Greedy value", "optimal_value": "Optimal"}
_NO_INTERVALS = "The seeds are folds of one log. They share data, so they give no interval or test."


def best(comparison: Comparison) -> pandas.DataFrame:
    rows = [
        {
            "γ": f"{row.gamma:.12g}",
            "Learner": row.learner,
            "λ": f"{row.lam:.3g}",
            "α": comparison.step_size_name(row.learner, row.step_size),
            **{symbol(x): _extra(getattr(row, x)) for x in comparison.extras},
            f"{comparison.metric.title()} error": estimate(row.score, row.high)
            + f" ({row.diverged:,}/{row.seeds:,})" * (row.diverged > 0),
            **{
                name: number(getattr(row, x), ".5g")
                for x, name in _VALUES.items()
                if hasattr(row, x)
            },
            "Diverged": f"{row.grid_diverged:,}/{row.grid_runs:,}",
        }
        for row in comparison.best.itertuples()
    ]
    return pandas.DataFrame(rows)


def _extra(setting: float) -> str:
    return "" if np.isnan(setting) else f"{setting:.3g}"


def best_notes(comparison: Comparison) -> list[str]:
    table = comparison.best
    notes = [_NO_INTERVALS if comparison.folds else "± is half of the 95% interval."]
    notes.append("Diverged counts runs of the whole grid; brackets count the scoring runs.")
    if comparison.infinite:
        notes.append(f"{comparison.infinite:,} more runs score ∞, though they did not diverge.")
    if "greedy_value" in table:
        notes.append("Greedy value is the last greedy policy's exact return from the start.")
    if (table["held_out"] & (table["grid_settings"] > 1)).any():
        notes.append("Each setting was chosen on half of the seeds and scored on the other half.")
    why = (
        "As the same folds choose and score"
        if comparison.folds
        else "With too few seeds to hold some out"
    )
    for flags, note in [
        (~table["held_out"], f"{why}, the score is optimistic for"),
        (table["at_edge"], "The best step size is at an end of the grid for"),
    ]:
        if flags.any():
            notes.append(f"{note} {', '.join(table['learner'][flags].unique())}.")
    if unfinished := comparison.unfinished:
        notes.append(
            f"{unfinished:,} settings have fewer seeds than the rest of their learner's grid, so "
            "they are neither chosen nor drawn. settings.csv has them."
        )
    return notes


def differences(comparison: Comparison) -> pandas.DataFrame:
    rows = [
        {
            "γ": f"{row.gamma:.12g}",
            "First": row.first,
            "Second": row.second,
            "Difference": estimate(row.difference, row.high)
            + f" ({row.first_diverged:,}, {row.second_diverged:,})"
            * (row.first_diverged + row.second_diverged > 0),
            "p": number(row.adjusted_p, ".1g" if row.adjusted_p < 0.001 else ".2g"),
            "Better": {row.first: "first", row.second: "second"}.get(row.better, ""),
        }
        for row in comparison.differences.itertuples()
    ]
    return pandas.DataFrame(rows).drop(columns=["p", "Better"] * comparison.folds, errors="ignore")


def differences_notes(comparison: Comparison) -> list[str]:
    if comparison.folds:
        return [
            f"First minus second in {comparison.metric} error, paired by fold. "
            "Brackets count each side's diverged runs.",
            _NO_INTERVALS,
        ]
    return [
        f"First minus second in {comparison.metric} error, paired by seed; ± is half of its 95% "
        "interval. Brackets count each side's diverged runs. A score of ∞ makes it a sign test.",
        "p is adjusted for the whole table by Benjamini and Yekutieli's method. Below 0.05 there "
        "is a winner, unless it diverged more often or its lead is within rounding.",
    ]
