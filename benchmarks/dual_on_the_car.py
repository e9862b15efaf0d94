"""The dual form on the continuous mountain car, beside tile-coded TD on the same samples."""

import jax
import jax.numpy as jnp

import dualtd_jax as dtd

EPISODES_FOR_BASES = 30


def pump(observation):
    """Mostly push the way that the car is moving."""
    return 0.1 + 0.7 * (jnp.arange(3) == 2 * (observation[1] >= 0))


car = dtd.envs.mountain_car().with_policy(pump)
log = dtd.sample(car, jax.random.key(2**32 - 1), EPISODES_FOR_BASES)  # a seed that no run has
bases = dtd.bases.kernel(log, gammas=[0.9, 0.97, 0.99, 0.997], widths=[0.02, 0.05], anchors=2000)
tiles = dtd.features.tile_coding(car, tilings=8, tiles=8)
learners = {
    "dual": (dtd.dual_td(bases.apply()), {"step_size": [0.03, 0.3]}),
    "tiles": (dtd.td(tiles), {"step_size": [0.003, 0.01, 0.03]}),
}
results = dtd.sweep(car, learners, gamma=0.99, lam=0.9, seeds=4, episodes=200, record_every=10)

errors = results["error"].mean("seed").squeeze().min("step_size")
print(f"The RMS error after so many episodes. The bases took {EPISODES_FOR_BASES} more.")
print(errors.sel(episode=[10, 40, 200]).to_pandas().to_string(float_format="{:.1f}".format))
