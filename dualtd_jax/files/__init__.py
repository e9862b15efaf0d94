"""Reading users' files. Nothing in them is ever unpickled or evaluated."""
