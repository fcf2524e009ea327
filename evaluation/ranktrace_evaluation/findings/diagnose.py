"""The findings of a run, or of production traffic."""

from __future__ import annotations

from collections.abc import Sequence

from ranktrace_collector import Selection, Store, uncollected
from ranktrace_evaluation.acceptances import acceptances
from ranktrace_evaluation.findings.model import SEVERITIES, Finding, Findings, arranged
from ranktrace_evaluation.findings.sample import Checked, checked, read_samples
from ranktrace_evaluation.formats import counted, joined

_ENOUGH = 20
"""Searches. Among fewer, most checks cannot tell a habit from chance."""


def findings_of(store: Store, selection: Selection) -> Findings:
    with uncollected():
        return together(store, [checked(sample) for sample in read_samples(store, selection)])


def together(store: Store, pipelines: Sequence[Checked]) -> Findings:
    n, sampled = sum(each.n for each in pipelines), sum(each.sampled for each in pipelines)
    return summed_up(n, sampled, arranged((one for each in pipelines for one in each.findings), acceptances(store)))


def summed_up(n: int, sampled: int, found: tuple[Finding, ...]) -> Findings:
    standing = [each for each in found if not each.accepted]
    searches = counted(n, "search", "searches") + (f", of which {sampled:,} were read" if sampled < n else "")
    if standing and standing[0].severity != "notice":
        counts = ((sum(each.severity == severity for each in standing), severity) for severity in SEVERITIES)
        summary = f"{joined([counted(count, severity) for count, severity in counts if count])} in {searches}."
    else:
        further = "further " * any(each.accepted and each.severity != "notice" for each in found)
        notices = f"; {counted(len(standing), 'notice')} may be worth a look" if standing else ""
        few = f" Most checks need {_ENOUGH} different queries or more." if n < _ENOUGH else ""
        summary = f"The checks found no {further}fault or change in {searches}{notices}.{few}"
    return Findings(summary, n, sampled, found)
