"""What every other package builds on: settings, transitions, checks and our uses of JAX."""
