"""Learners: an update rule on a table or on features, in primal or dual form."""
