"""From a problem and a key to transitions."""
