"""Other implementations of the same learners, to time this library against."""
