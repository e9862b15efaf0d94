"""A rule of your own for experiments. Run it with

dualtd sweep examples/clipped_td.toml --out DIR --import examples/clipped_td.py
"""

import jax.numpy as jnp

import dualtd_jax as dtd


class ClippedTD(dtd.TD):
    """TD(λ) with αδ clipped to ±clip, so that it survives large step sizes."""

    name = "clipped"
    extra_settings = {"clip": 0.1}
    reads_step_size = True
    standard_form = dtd.StandardForm()  # as α tends to 0 nothing is clipped, so TD's limit holds

    def increment(self, memory, weights, sample, hyper):
        (trace, error), memory = super().increment(memory, weights, sample, hyper)
        bound = hyper.clip / sample.step_size
        return dtd.Increment(trace, jnp.clip(error, -bound, bound)), memory
