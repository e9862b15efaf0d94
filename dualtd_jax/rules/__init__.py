"""Update rules. Each is one step of one run, written once for every representation."""
