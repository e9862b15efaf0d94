"""Running learners on streams of steps: one run, or many seeds and settings at once."""
