"""Putting queries to a callable, a service or a TREC run, and storing the answers."""
