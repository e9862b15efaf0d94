"""A rule of your own, with a setting of its own, in a sweep: Baird's residual algorithm."""

import dualtd_jax as dtd


class Residual(dtd.Rule):
    """TD(0) at mix=0, and the residual gradient at mix=1."""

    extra_settings = {"mix": 1.0}

    def increment(self, memory, weights, sample, hyper):
        ahead = hyper.gamma * sample.next_features
        error = sample.signal + dtd.dot(ahead - sample.features, weights)
        return dtd.Increment(sample.ratio * (sample.features - hyper.mix * ahead), error), memory


star = dtd.problems.baird_star()
learner = dtd.td(dtd.features.baird(star), rule=Residual(), weights=[1, 1, 1, 1, 1, 1, 10, 1])
results = dtd.sweep(star, learner, gamma=0.99, step_size=0.01, mix=[0, 0.5, 1], episodes=100)
print(results["error"].isel(episode=-1).mean("seed").squeeze().to_series())
