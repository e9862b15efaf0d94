"""Where transitions come from: sampling a problem, and logs."""
