"""The findings of a run, or of production traffic."""

from __future__ import annotations

from dataclasses import replace

from ranktrace_collector import Selection, Store
from ranktrace_evaluation.findings.changes import changes
from ranktrace_evaluation.findings.faults import faults
from ranktrace_evaluation.findings.model import Findings
from ranktrace_evaluation.findings.sample import read_samples


def findings_of(store: Store, selection: Selection) -> Findings:
    samples = read_samples(store, selection)
    found = [
        replace(finding, service=sample.service, pipeline=sample.pipeline)
        for sample in samples
        for finding in (*faults(sample), *changes(sample))
    ]
    summary = found[0].summary if found else "No check found anything."
    return Findings(summary, sum(each.n for each in samples), sum(len(each.searches) for each in samples), tuple(found))
