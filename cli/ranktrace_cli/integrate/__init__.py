"""Instrumenting a project: plan, apply, verify and revert."""
