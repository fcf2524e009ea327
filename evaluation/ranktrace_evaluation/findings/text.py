"""Findings in words, for the terminal and for Markdown alike."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Sequence

from ranktrace_evaluation.findings.model import Finding, Findings
from ranktrace_evaluation.formats import listing, percent
from ranktrace_evaluation.sections import Section


def listed(findings: Sequence[Finding]) -> list[str]:
    """Those that are not accepted."""
    return [f"{each.severity}: {each.summary}" for each in findings if not each.accepted]


def brief(findings: Sequence[Finding], command: str) -> Section:
    """For a result whose warnings have the faults in full."""
    names = [f"{each.severity} {each.acceptance.name}" for each in findings if not each.accepted]
    return Section(sentences=[f"Findings: {listing(names, 5)}. See {command}."] if names else [])


def fault_warnings(findings: Sequence[Finding]) -> list[str]:
    return [each.summary for each in findings if each.severity == "fault" and not each.accepted]


def sections(result: Findings, command: Callable[..., str]) -> Iterator[Section]:
    """`command` makes a command line of words."""
    yield Section(sentences=[result.summary])
    several = len({(each.service, each.pipeline) for each in result.findings}) > 1
    for each in result.findings:
        where = f" in {each.service}/{each.pipeline}" * several
        limits = f"95% interval: {' to '.join(map(percent, each.interval))} of searches." if each.interval else ""
        example = f"See one: {command('explain', '--trace', each.traces[0])}" if each.traces else ""
        title = f"{each.severity.upper()} {each.acceptance.name}{where}{', accepted' * each.accepted}"
        yield Section(title, items=[text for text in (each.summary, limits, example) if text])
    if result.faults:
        yield Section(
            sentences=[f"If that is by design, add --accept {shlex.quote(result.faults[0].acceptance.name)}."]
        )
