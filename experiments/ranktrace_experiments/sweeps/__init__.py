"""From a config to a set of runs."""
