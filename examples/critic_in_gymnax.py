"""A critic for a random policy on CartPole, learned from 64 environments in one jitted rollout.

uv run --isolated --python 3.11 --with gymnax examples/critic_in_gymnax.py
"""

import gymnax
import jax
import optax

import dualtd_jax as dtd

STREAMS = 64
env, params = gymnax.make("CartPole-v1")
params = params.replace(max_steps_in_episode=15)  # so short that most episodes are cut off
hyper = dtd.Hyper(gamma=0.95, lam=0.8)
bounds = jax.numpy.array([0.5, 2.0, 0.25, 3.0])
critic = dtd.td(dtd.features.fourier(-bounds, bounds, order=2), optimizer=optax.adam(0.003))


def act(key, world, observation):
    action_key, key = jax.random.split(key)
    action = env.action_space(params).sample(action_key)
    following, world, reward, terminated, truncated, info = env.step(key, world, action, params)
    # After an ending, `following` is from the next episode. A time limit must still bootstrap,
    # and from where the step really led.
    step = dtd.Transition(observation, reward, info["final_observation"], terminated, truncated)
    return world, following, step


@jax.jit
def train(key):
    def advance(carry, key):
        state, worlds, observations = carry
        keys = jax.random.split(key, STREAMS)
        worlds, observations, steps = jax.vmap(act)(keys, worlds, observations)
        return (critic.update(state, steps, hyper), worlds, observations), None

    reset_key, key = jax.random.split(key)
    reset_keys = jax.random.split(reset_key, STREAMS)
    observations, worlds = jax.vmap(env.reset, (0, None))(reset_keys, params)
    state = critic.init(observation=observations[0], streams=STREAMS)
    return jax.lax.scan(advance, (state, worlds, observations), jax.random.split(key, 5000))[0][0]


state = train(jax.random.key(0))
upright = critic.value(state, jax.numpy.zeros(4), hyper)
print(f"Upright and at rest, the pole is worth {upright:.1f}")
