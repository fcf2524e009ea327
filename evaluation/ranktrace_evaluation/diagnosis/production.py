"""One pipeline's live traffic over a period, and the judgments that people give its searches."""

from __future__ import annotations

import secrets
import time
from dataclasses import dataclass, replace
from typing import Literal

from ranktrace.internal import Feedback, InputError, Trace, encode_request
from ranktrace_collector import Selection, ServiceHealth, Store, TraceSummary, queries
from ranktrace_collector.queries import CallSample, Period, PipelineTraffic, Sample, Show, Volume
from ranktrace_evaluation.diagnosis.documents import PAGE
from ranktrace_evaluation.formats import counted, duration, percent

Window = Literal["1h", "24h", "7d", "30d", "all"]
SECOND, MINUTE, HOUR, DAY = 1_000, 60_000, 3_600_000, 86_400_000
_WINDOWS = {"1h": HOUR, "24h": DAY, "7d": 7 * DAY, "30d": 30 * DAY, "all": None}
_STEPS = {
    **{n: f"{n} ms" for n in (10, 50, 200)},
    **{n * SECOND: counted(n, "second") for n in (1, 5, 15)},
    **{n * MINUTE: counted(n, "minute") for n in (1, 2, 5, 15, 30)},
    **{n * HOUR: counted(n, "hour") for n in (1, 3, 6, 12)},
    **{n * DAY: counted(n, "day") for n in (1, 7, 30, 365, 400_000)},
}
_MOST_STEPS = 31
_LOSSES = {
    "dropped": "searches dropped",
    "rejected_spans": "spans rejected",
    "feedback_dropped": "feedback dropped",
    "capture_failures": "capture failures",
    "export_failures": "export failures",
    "redaction_failures": "redaction failures",
    "outside_trace": "calls outside a search",
}


@dataclass(frozen=True)
class Production:
    summary: str
    period: Period
    whole: Volume
    steps: tuple[Volume, ...]
    sampled: int
    """The searches that `calls` are over. All of them, if this equals `whole.searches`."""
    calls: tuple[CallSample, ...]
    health: ServiceHealth | None

    @property
    def root(self) -> CallSample | None:
        return next((each for each in self.calls if each.start_ms is None and each.name is None), None)

    @property
    def operators(self) -> list[CallSample]:
        return [each for each in self.calls if each.start_ms is None and each.name is not None]

    @property
    def step_name(self) -> str:
        return _STEPS[self.period.step_ms].removeprefix("1 ")


def period_of(pipeline: PipelineTraffic, window: Window) -> Period:
    """It ends at the newest search."""
    until = pipeline.last_ms + 1
    length = _WINDOWS[window] if pipeline.future < pipeline.searches else None
    since = max(pipeline.first_ms, until - (length or until))
    return Period(pipeline, since, until, next(step for step in _STEPS if (until - since) / step < _MOST_STEPS))


def production(store: Store, period: Period, kept: Sample) -> Production:
    """`kept` starts empty. Given again, it spares reading the steps where no search has arrived since."""
    whole, steps = queries.volumes(store, period)
    calls = tuple(queries.sampled_calls(store, period, steps, kept))
    health = next((each for each in store.health() if each.service == period.pipeline.service), None)
    result = Production("", period, whole, tuple(steps), 0, calls, health)
    result = replace(result, sampled=result.root.calls if result.root else 0)
    return replace(result, summary=_summary(result))


def _summary(result: Production) -> str:
    whole, root, name = result.whole, result.root, result.period.pipeline.name
    if not whole.latency_ms:
        return f"No search of {name} in this period has arrived whole."
    parts = [f"{whole.failed:,} failed" if whole.failed else "none failed"]
    if root and result.sampled >= whole.searches:
        parts.append(f"{root.empty:,} came back empty" if root.empty else "none came back empty")
    elif root:
        parts.append(f"{percent(root.empty / root.calls) if root.empty else 'none'} of a sample came back empty")
    searches = counted(whole.searches, "search", "searches")
    within = duration(whole.latency_ms["p95"])
    return f"The pipeline {name} ran {searches}, 95% of them within {within}; {' and '.join(parts)}."


def sdk_losses(health: ServiceHealth | None) -> dict[str, int]:
    """The counts that should be zero, and are not."""
    return {words: health.counts[name] for name, words in _LOSSES.items() if health and health.counts.get(name)}


def find_searches(
    store: Store, period: Period, show: Show, words: str = "", page: int = 1, most: int = PAGE
) -> list[TraceSummary]:
    ids = queries.find_searches(store, period, show, words.strip(), most, (page - 1) * most)
    found = {each.id: each for each in store.summaries(Selection(production=True, ids=tuple(ids)), most)[1]}
    return [found[id] for id in ids if id in found]


def drop_rate(calls: CallSample) -> float | None:
    """A retriever or a rewrite may read a list, but drops nothing from it."""
    may_drop = calls.kind in ("fuse", "filter", "rerank", "select") and calls.received
    return calls.dropped / calls.received if may_drop else None


def add_judgment(store: Store, trace: Trace, document: str, grade: float) -> None:
    """As `rt.feedback` does, so that both are one record."""
    if trace.run is not None:
        raise InputError(
            "This trace belongs to a run, whose judgments are fixed. Change its dataset, and evaluate again."
        )
    feedback = Feedback(secrets.token_hex(16), trace.id, document, "judgment", grade, time.time_ns())
    if (receipt := store.ingest(encode_request([feedback], trace.service))).rejected:
        raise InputError(f"The store refused the judgment: {receipt.reason}.")


@dataclass(frozen=True)
class JudgedSearch:
    id: str
    """The first trace that was judged with this text."""
    text: str
    relevant_doc_ids: dict[str, float]
    redacted: bool
    """Whether redaction changed the text. The query would then need mending before it is run again."""


@dataclass(frozen=True)
class JudgedSearches:
    queries: list[JudgedSearch]


def judged_searches(store: Store, service: str | None, pipeline: str | None) -> tuple[JudgedSearches, int]:
    """One query for each text, on which the latest judgment stands; and how many searches had no text."""
    found: dict[tuple[str, str], JudgedSearch] = {}
    textless = set()
    for each in queries.judgments(store, service, pipeline):
        if not each.query:
            textless.add(each.trace)
            continue
        # Two redacted queries that read alike may have been different ones.
        key = each.query, "" if each.query_intact else each.trace
        query = found.setdefault(key, JudgedSearch(each.trace, each.query, {}, not each.query_intact))
        query.relevant_doc_ids[each.document] = each.grade
    return JudgedSearches(list(found.values())), len(textless)
