"""Whether two implementations learn the same thing."""

import numpy as np
from scipy import stats

FALSE_ALARMS = 1e-4  # the chance that a comparison of equal implementations fails
ROUNDING = 2e-5  # relative; it counts as noise, since seeds that all end on one vertex have none
WEIGHT_TOLERANCE = 1e-3  # of the largest weight


def require_same_learning(name: str, ours: np.ndarray, theirs: np.ndarray) -> None:
    """Compare errors, (seed, *grid, episode), at every setting, over doubling spans of episodes.

    The random streams differ, so this is Welch's test over seeds, with Bonferroni's correction.
    """
    episodes = min(ours.shape[-1], theirs.shape[-1])
    starts = 2 ** np.arange(episodes.bit_length()) - 1
    moments = []
    for errors in ours, theirs:
        spans = np.add.reduceat(errors[..., :episodes], starts, -1, float)
        mean = spans.mean(0)
        moments += [mean, np.hypot(spans.std(0, ddof=1), ROUNDING * mean), len(spans)]
    chance = stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue
    if not np.all(chance > FALSE_ALARMS / chance.size):
        *setting, span = map(int, np.unravel_index(np.argmin(chance), chance.shape))
        raise RuntimeError(
            f"{name} learns something else: at setting {setting} from episode "
            f"{starts[span] + 1}, p = {chance.min():.1e}"
        )


def require_same_weights(name: str, ours: np.ndarray, theirs: np.ndarray) -> None:
    """Compare what was learned from one log, which only rounding may change."""
    gap = np.abs(ours - theirs).max() / np.abs(ours).max()
    if not gap <= WEIGHT_TOLERANCE:
        raise RuntimeError(f"{name} learns something else: its weights are off by {gap:.1e}")
