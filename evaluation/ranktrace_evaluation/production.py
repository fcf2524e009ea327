"""One pipeline's live traffic over a period, and the judgments that people give its searches."""

from __future__ import annotations

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

import numpy as np

from ranktrace.internal import Feedback, InputError, Trace, encode_request
from ranktrace_collector import Selection, ServiceHealth, Store, TraceSummary, queries, time_ms
from ranktrace_collector.queries import CallTotals, Kept, Period, PipelineTraffic, SampledCall, Show, Volume
from ranktrace_evaluation.diagnosis.documents import PAGE
from ranktrace_evaluation.findings.model import Finding
from ranktrace_evaluation.formats import counted, duration, joined
from ranktrace_evaluation.statistics import share_interval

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
    "redaction_failures": "redaction failures",
    "outside_trace": "calls outside a search",
    "lanes_mismatched": "hybrid requests whose lanes did not give their answer",
}


@dataclass(frozen=True)
class CallFigures:
    """The calls of one operator in one step, or in the whole period. A name of None is the pipeline.

    The fields before `sampled` count every call. The rest come from the sample.
    """

    start_ms: int | None
    name: str | None
    kind: str
    position: float
    calls: int
    failed: int
    incomplete: int
    empty: int
    short: int | None
    """Calls that returned some candidates, but fewer than `usual_length`."""
    usual_length: int | None
    """Over the whole period. None if it has none."""
    received: int
    dropped: int
    """Both over the calls whose output is known in full."""
    sampled: int
    untraced: int
    """Calls that received or returned a list that no operator gave."""
    latency_ms: Mapping[str, float]
    delivered: int
    """Distinct delivered documents that this retriever returned. For the pipeline, all of them."""
    alone: int
    """Those that no other retriever returned."""
    intervals: Mapping[str, tuple[float, float]]
    """At 95%, for the whole period, unless the sample is every search. `untraced` is a share of the calls, `delivered`
    and `alone` are shares of the pipeline's `delivered`, and the percentiles are in milliseconds."""


@dataclass(frozen=True)
class Production:
    summary: str
    period: Period
    whole: Volume
    steps: tuple[Volume, ...]
    sampled: int
    """The searches whose lists were read. All of them, if this equals `whole.searches`."""
    calls: tuple[CallFigures, ...]
    health: ServiceHealth | None

    @property
    def root(self) -> CallFigures | None:
        return next((each for each in self.calls if each.start_ms is None and each.name is None), None)

    @property
    def operators(self) -> list[CallFigures]:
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


def production(store: Store, period: Period, kept: Kept, findings: Sequence[Finding] = ()) -> Production:
    """`kept` starts empty. Given again, it spares reading what has not changed since."""
    whole, steps = queries.volumes(store, period)
    totals: dict[str | None, list[CallTotals]] = defaultdict(list)
    for each in (every := queries.call_totals(store, period, steps, kept)):
        totals[each.name].append(each)
    sample: dict[tuple[int | None, str | None], list[SampledCall]] = defaultdict(list)
    for call in queries.sampled_calls(store, period, every, kept):
        for start in (None, period.step_of(time_ms(call.trace))):
            sample[start, call.name].append(call)
    roots, calls = sample[None, None], []
    for name, own in totals.items():
        usual = usual_length(_lengths(own))
        intervals = _intervals(sample[None, name], roots) if len(roots) < whole.searches else {}
        calls.append(replace(_figures(None, own, usual, sample[None, name]), intervals=intervals))
        calls += [_figures(each.start_ms, [each], usual, sample[each.start_ms, name]) for each in own]
    calls.sort(key=lambda each: (-1 if each.start_ms is None else each.start_ms, each.position, each.name or ""))
    health = next((each for each in store.health() if each.service == period.pipeline.service), None)
    result = Production("", period, whole, tuple(steps), len(roots), tuple(calls), health)
    return replace(result, summary=_summary(result, findings))


def _lengths(totals: Sequence[CallTotals]) -> Counter[int]:
    lengths: Counter[int] = Counter()
    for each in totals:
        for length, calls in each.lengths:
            lengths[length] += calls
    return lengths


def usual_length(lengths: Mapping[int, int]) -> int | None:
    """The length that an operator fills when it can, from how often it returned each.

    That is the longest which a tenth of its non-empty lists have, if longer ones are at most a quarter as common. The
    lengths of a filter's lists tail off, and so have none.
    """
    lists = sum(calls for length, calls in lengths.items() if length)
    longer = 0
    for length in sorted(filter(None, lengths), reverse=True):
        if 10 * lengths[length] >= lists:
            return length if 4 * longer <= lengths[length] else None
        longer += lengths[length]
    return None


def _figures(
    start_ms: int | None, totals: Sequence[CallTotals], usual: int | None, sample: Sequence[SampledCall]
) -> CallFigures:
    lengths, calls = _lengths(totals), sum(each.calls for each in totals)
    return CallFigures(
        start_ms=start_ms,
        name=totals[0].name,
        kind=totals[0].kind,
        position=sum(each.positions for each in totals) / calls,
        calls=calls,
        failed=sum(each.failed for each in totals),
        incomplete=sum(each.incomplete for each in totals),
        empty=lengths[0],
        short=usual and sum(count for length, count in lengths.items() if 0 < length < usual),
        usual_length=usual,
        received=sum(each.received for each in totals),
        dropped=sum(each.dropped for each in totals),
        sampled=len(sample),
        untraced=sum(each.untraced for each in sample),
        latency_ms=queries.percentiles([each.milliseconds for each in sample]),
        delivered=sum(each.delivered for each in sample),
        alone=sum(each.alone for each in sample),
        intervals={},
    )


def _intervals(calls: Sequence[SampledCall], roots: Sequence[SampledCall]) -> dict[str, tuple[float, float]]:
    if not calls:
        return {}
    found = {"untraced": share_interval(sum(each.untraced for each in calls) / len(calls), len(calls))}
    times = [each.milliseconds for each in calls]
    for name, share in queries.PERCENTILES.items():
        low, high = np.quantile(times, share_interval(share, len(calls))).tolist()
        found[name] = low, high
    if delivered := sum(each.delivered for each in roots):
        # A search's documents are not independent, so each search counts once, or less if their numbers differ.
        searches = delivered**2 / sum(each.delivered**2 for each in roots)
        found["delivered"] = share_interval(sum(each.delivered for each in calls) / delivered, searches)
        found["alone"] = share_interval(sum(each.alone for each in calls) / delivered, searches)
    return found


def _summary(result: Production, findings: Sequence[Finding]) -> str:
    whole, root, name = result.whole, result.root, result.period.pipeline.name
    if not whole.latency_ms:
        return f"No search of {name} in this period has arrived whole."
    counts = {"failed": whole.failed, "came back empty": root.empty if root else 0}
    kinds = Counter(each.severity for each in findings if each.severity != "notice" and not each.accepted)
    # Beside a fault, "none failed" would read as "all is well".
    parts = [f"{f'{n:,}' if n else 'none'} {what}" for what, n in counts.items() if n or not kinds]
    parts += [f"it has {joined([counted(n, kind) for kind, n in kinds.items()])}"] if kinds else []
    searches = counted(whole.searches, "search", "searches")
    within = duration(whole.latency_ms["p95"])
    return f"The pipeline {name} ran {searches}, 95% of them within {within}; {joined(parts)}."


def sdk_losses(health: ServiceHealth | None) -> dict[str, int]:
    """The counts that should be zero, and are not. A failed attempt to send is left out, since it is tried again."""
    return {words: health.counts[name] for name, words in _LOSSES.items() if health and health.counts.get(name)}


def find_searches(
    store: Store, period: Period, show: Show, words: str = "", page: int = 1, most: int = PAGE
) -> list[TraceSummary]:
    return summaries_of(store, queries.find_searches(store, period, show, words.strip(), most, (page - 1) * most))


def summaries_of(store: Store, ids: Sequence[str]) -> list[TraceSummary]:
    """Of production searches, in the order given."""
    found = {each.id: each for each in store.summaries(Selection(production=True, ids=tuple(ids)), len(ids))[1]}
    return [found[id] for id in ids if id in found]


def drop_rate(calls: CallFigures) -> float | None:
    """A retriever or a rewrite may read a list, but drops nothing from it."""
    may_drop = calls.kind in ("fuse", "filter", "rerank", "select") and calls.received
    return calls.dropped / calls.received if may_drop else None


def add_judgment(store: Store, trace: Trace, document: str, grade: float) -> None:
    """As `rt.feedback` does, so that both are one record."""
    _check_not_of_run(trace)
    _send(store, trace, [Feedback(secrets.token_hex(16), trace.id, document, "judgment", grade, time.time_ns())])


def undo_judgment(store: Store, trace: Trace, document: str) -> None:
    """Take back the latest, with any repeats of it, so that the grade before it stands again."""
    _check_not_of_run(trace)
    given = [(grade, undo) for judged, grade, undo in queries.judgments_of(store, trace.id) if judged == document]
    if not given:
        raise InputError(f"This search has no judgment of {document!r} to undo.")
    latest = takewhile(lambda each: each[0] == given[-1][0], reversed(given))
    _send(store, trace, [Feedback(undo, trace.id, document, "undo", 0.0, time.time_ns()) for _, undo in latest])


def _check_not_of_run(trace: Trace) -> None:
    if trace.run is not None:
        raise InputError(
            "This trace belongs to a run, whose judgments are fixed. Change its dataset, and evaluate again."
        )


def _send(store: Store, trace: Trace, notes: Sequence[Feedback]) -> None:
    if (receipt := store.ingest(encode_request(notes, trace.service))).rejected:
        raise InputError(f"The store refused the change: {receipt.reason}. If it is an older collector, upgrade it.")


@dataclass
class DocumentJudgments:
    """What people said of one document, for a search and for the service's other searches with the same query."""

    grade: float | None = None
    """For this search."""
    elsewhere: queries.Judgment | None = None
    """The latest for any of the others."""
    overruled: bool = False
    """Whether that is later than this search's and differs, so that an export has it instead."""
    last_relevant: float | None = None
    """The latest grade above zero, of this search if it has one. To call the document relevant again is to give it."""


def judgments_for(store: Store, trace: Trace) -> defaultdict[str, DocumentJudgments]:
    """By document. A run's trace has none."""
    found: defaultdict[str, DocumentJudgments] = defaultdict(DocumentJudgments)
    if trace.run is not None:
        return found
    # Two redacted queries that read alike may have been different ones.
    same = queries.judgments(store, trace.service, None, trace.query) if trace.query and trace.query_intact else []
    for each in same:
        if each.trace != trace.id:
            found[each.document].elsewhere = each
            if each.grade > 0:
                found[each.document].last_relevant = each.grade
    latest = {each.document: each.grade for each in same}
    for document, grade, _ in queries.judgments_of(store, trace.id):
        known = found[document]
        known.grade, known.overruled = grade, latest.get(document, grade) != grade
        if grade > 0:
            known.last_relevant = grade
    return found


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
