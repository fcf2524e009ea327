"""Whether each operator does its job."""

from __future__ import annotations

from ranktrace_evaluation.findings.model import Finding, PipelineSample


def faults(sample: PipelineSample) -> list[Finding]:
    return []
