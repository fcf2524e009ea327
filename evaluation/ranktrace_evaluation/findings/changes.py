"""Whether operators behave as they did before."""

from __future__ import annotations

from ranktrace_evaluation.findings.model import Finding, PipelineSample


def changes(sample: PipelineSample) -> list[Finding]:
    """Between its versions, its revisions and its stretches of time."""
    return []


def changes_between(before: PipelineSample, after: PipelineSample) -> list[Finding]:
    """From one run to another."""
    return []
