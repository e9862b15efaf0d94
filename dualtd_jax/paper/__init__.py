"""The experiment of Yang, Li and Schuurmans (2009), section 5, and what it says of their claims."""

from dualtd_jax.paper.experiment import CURVES, learners, run, summary

__all__ = ["CURVES", "learners", "run", "summary"]
