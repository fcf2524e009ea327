"""Findings, and the searches that they are drawn from."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal, get_args

from ranktrace.internal import Displayable, Trace
from ranktrace_collector import time_ms
from ranktrace_evaluation.acceptances import Acceptance
from ranktrace_evaluation.diagnosis.graph import Graph, build_graph
from ranktrace_evaluation.runs import REVISIONS

Severity = Literal["fault", "change", "notice"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
EXAMPLES = 3
"""Traces that a finding links to."""


@dataclass(frozen=True)
class Finding:
    check: str
    """The kind of finding, such as `worst_first`. docs/diagnose.md describes each."""
    severity: Severity
    """A `fault` fails the command. A `change` is new behaviour, and a `notice` may be by design."""
    operator: str | None
    """The operator to look at. None if the finding is about the whole pipeline."""
    summary: str
    """One sentence with the evidence, the usual cause and what to try."""
    searches: int
    """How many of the searches that were read have it. An estimate, if some of them could not be checked."""
    share: float
    """The share of all the pipeline's searches that have it, from 0 to 1."""
    traces: tuple[str, ...]
    """The ids of a few searches that show it, for `ranktrace explain --trace`."""
    since: str | None = None
    """When it began, as an ISO time in UTC. None if it was always so."""
    version: str | None = None
    """The version or revision that it began with. None if it is not tied to one."""
    revision: str | None = None
    """Which kind of revision `version` is: `version`, `corpus`, `index` or `model`."""
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `share`. Only a check for faults gives one, where `share` is an estimate."""
    service: str = ""
    pipeline: str = ""
    accepted: bool = False
    """Whether it was marked as by design, with `--accept`."""

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance(self.pipeline, self.check, self.operator)


@dataclass(frozen=True)
class Findings(Displayable):
    summary: str
    n: int
    """How many searches were selected."""
    sampled: int
    """How many of those had their lists read. In a large store that is a sample."""
    findings: tuple[Finding, ...]
    """The most serious first, and the accepted last."""
    workers: int | None = field(default=None, metadata={"optional": True})
    """On Ray, how many took part."""

    @property
    def faults(self) -> tuple[Finding, ...]:
        """Those that fail a build."""
        return tuple(each for each in self.findings if each.severity == "fault" and not each.accepted)


@dataclass(frozen=True, eq=False)
class SampledSearch:
    trace: Trace
    weight: float = 1.0
    """How many searches it stands for."""
    built: Graph | None = None
    """Its graph, where the caller has it."""

    @cached_property
    def graph(self) -> Graph:
        return self.built or build_graph(self.trace)

    @property
    def time_ms(self) -> int:
        return time_ms(self.trace.id)

    @property
    def timed(self) -> bool:
        """Whether its time means anything. The searches of a run are in the order of a file of queries."""
        return self.trace.run is None

    @cached_property
    def revisions(self) -> Mapping[str, str]:
        labels = self.trace.labels or {}
        return {kind: str(labels[kind]) for kind in REVISIONS if labels.get(kind) is not None}


@dataclass(frozen=True)
class CallCounts:
    """One operator's calls in all the searches, sampled or not."""

    calls: int
    failed: int
    """Those that raised."""
    hidden: int
    """The searches in which it raised, and which still returned a result."""
    first_failure_ms: int | None = None
    failures: tuple[str, ...] = ()
    """A few traces in which it raised."""


@dataclass(frozen=True)
class PipelineSample:
    service: str
    pipeline: str
    n: int
    searches: Sequence[SampledSearch]
    """Oldest first. Their weights add up to `n`. The newest, and those of a rare revision, may weigh less."""
    counts: Mapping[str, CallCounts] = field(default_factory=dict)
    """By operator, where `searches` are not all of them."""

    def own(self, finding: Finding) -> Finding:
        return replace(finding, service=self.service, pipeline=self.pipeline)


PipelineKey = tuple[str, str]
"""Its service and its name."""


def owners_in_run(
    busiest_first: Sequence[PipelineKey], traced: Container[PipelineKey]
) -> dict[PipelineKey, PipelineKey]:
    """The pipeline in which to count the searches of each that called no operator.

    A search that fails before it reaches the pipeline is named after the run's target, but is no pipeline of its own.
    """
    owner = next((each for each in busiest_first if each in traced), busiest_first[0])
    return {each: owner for each in busiest_first if each not in traced}


def arranged(found: Iterable[Finding], accepted: Collection[Acceptance]) -> tuple[Finding, ...]:
    """The most serious first, and the accepted last."""
    marked = (replace(each, accepted=each.acceptance in accepted) for each in found)
    return tuple(
        sorted(marked, key=lambda each: (each.accepted, SEVERITIES.index(each.severity), -round(each.share, 1)))
    )


def iso_time(ms: int) -> str:
    return datetime.fromtimestamp(ms / 1000, UTC).isoformat(timespec="milliseconds")


def written_time(ms: int) -> str:
    """As a finding's sentence gives it."""
    return f"{datetime.fromtimestamp(ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"
