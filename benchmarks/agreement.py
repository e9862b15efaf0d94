"""Whether two implementations with different random streams learn the same thing."""

import numpy as np
from scipy import stats

FALSE_ALARMS = 1e-4  # the chance that a comparison of equal implementations fails


def require_same_learning(name: str, ours: np.ndarray, theirs: np.ndarray) -> None:
    """Compare errors, (seed, *grid, episode), at every setting, over doubling spans of episodes."""
    episodes = min(ours.shape[-1], theirs.shape[-1])
    starts = 2 ** np.arange(episodes.bit_length()) - 1
    spans = [np.add.reduceat(x[..., :episodes], starts, -1, float) for x in (ours, theirs)]
    chance = stats.ttest_ind(*spans, equal_var=False).pvalue
    if not np.all(chance > FALSE_ALARMS / chance.size):
        *setting, span = map(int, np.unravel_index(np.argmin(chance), chance.shape))
        raise RuntimeError(
            f"{name} learns something else: at setting {setting} from episode "
            f"{starts[span] + 1}, p = {chance.min():.1e}"
        )
