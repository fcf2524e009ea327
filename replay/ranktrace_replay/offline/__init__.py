"""Answering a change from the record alone."""
