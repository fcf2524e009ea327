"""Answering a change by running the real code."""
