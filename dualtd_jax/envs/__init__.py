"""Built-in environments with continuous observations."""

from dualtd_jax.envs.classics import acrobot, cart_pole, mountain_car, puddle_world

__all__ = ["acrobot", "cart_pole", "mountain_car", "puddle_world"]
