"""One pipeline's live traffic over a period."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel, Field

from ranktrace_collector import queries
from ranktrace_collector.queries import EMPTY_AMONG, CallSample, Period, PipelineTraffic, Show, Volume
from ranktrace_collector.store.interface import Selection, ServiceHealth, Store, TraceSummary
from ranktrace_dashboard import charts
from ranktrace_dashboard.render import duration, moment, percent
from ranktrace_dashboard.run_summary import PAGE
from ranktrace_dashboard.stores import NamedStore, NotFound, RequestStores
from ranktrace_evaluation.diagnosis.explain import counted
from ranktrace_evaluation.runs import listing

_SECOND, _MINUTE, _HOUR, _DAY = 1_000, 60_000, 3_600_000, 86_400_000
WINDOWS = {"1h": _HOUR, "24h": _DAY, "7d": 7 * _DAY, "30d": 30 * _DAY, "all": None}
_STEPS = {
    **{n: f"{n} ms" for n in (10, 50, 200)},
    **{n * _SECOND: counted(n, "second") for n in (1, 5, 15)},
    **{n * _MINUTE: counted(n, "minute") for n in (1, 2, 5, 15, 30)},
    **{n * _HOUR: counted(n, "hour") for n in (1, 3, 6, 12)},
    **{n * _DAY: counted(n, "day") for n in (1, 7, 30, 365, 400_000)},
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


class TrafficFilter(BaseModel):
    db: str | None = Field(None, description="The store's name, if there are several. By default the first.")
    service: str | None = None
    pipeline: str | None = Field(None, description="By default, the busiest.")
    window: Literal["1h", "24h", "7d", "30d", "all"] = Field("24h", description="It ends at the newest search.")


class SearchFilter(TrafficFilter):
    show: Show = Field("newest", description=f"`empty` looks through the newest {EMPTY_AMONG:,} searches.")
    q: str = Field("", description="Text in the query, in any case.")
    page: int = Field(1, ge=1, le=200)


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


def period_of(known: Sequence[PipelineTraffic], scope: TrafficFilter) -> Period:
    for each in known:
        if scope.service in (None, each.service) and scope.pipeline in (None, each.name):
            until = each.last_ms + 1
            length = WINDOWS[scope.window] if each.future < each.searches else None
            since = max(each.first_ms, until - (length or until))
            return Period(each, since, until, next(s for s in _STEPS if (until - since) / s < _MOST_STEPS))
    names = listing([f"{each.service}/{each.name}" for each in known])
    raise NotFound("No production search matches. " + (f"The pipelines: {names}." if known else "None has arrived."))


def production(visit: RequestStores, source: NamedStore, period: Period) -> Production:
    store = visit.store(source)
    kept = visit.library.samples.get((source.name, period.pipeline.condition, period.step_ms), dict)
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


def troubles(health: ServiceHealth | None) -> dict[str, int]:
    """The counts that should be zero, and are not."""
    return {words: health.counts[name] for name, words in _LOSSES.items() if health and health.counts.get(name)}


def searches(
    store: Store, period: Period, show: Show, words: str = "", page: int = 1, most: int = PAGE
) -> list[TraceSummary]:
    ids = queries.find_searches(store, period, show, words.strip(), most, (page - 1) * most)
    found = {each.id: each for each in store.summaries(Selection(production=True, ids=tuple(ids)), most)[1]}
    return [found[id] for id in ids if id in found]


def production_charts(result: Production) -> dict[str, charts.LineChart | None]:
    period = result.period
    times = range(period.since_ms // period.step_ms * period.step_ms, period.until_ms, period.step_ms)
    ticks = _ticks(times)
    volumes = {step.start_ms: step for step in result.steps}
    calls = {(each.start_ms, each.name): each for each in result.calls}

    def counts(name: str, value: Callable[[Volume], float], style: str = "") -> charts.Series:
        return charts.Series(name, [(t, value(volumes[t]) if t in volumes else 0) for t in times], style)

    def latency(name: str) -> charts.Series:
        known = {t: step.latency_ms[name] for t, step in volumes.items() if step.latency_ms}
        return charts.Series(name, [(t, known.get(t)) for t in times])

    def shares(label: str, name: str | None, part: str, of: str, among: str | None) -> charts.Series:
        def share(time: int) -> float | None:
            whole = getattr(calls.get((time, among)), of, 0)
            return getattr(calls.get((time, name)), part, 0) / whole if whole else None

        return charts.Series(label, [(t, share(t)) for t in times])

    volume = [counts("searches", lambda step: step.searches)]
    volume += [counts("failed", lambda step: step.failed, "bad")] if result.whole.failed else []
    drops = [shares(str(o.name), o.name, "dropped", "received", o.name) for o in result.operators if drop_rate(o)]
    lanes = [
        shares(str(o.name), o.name, "delivered", "delivered", None) for o in result.operators if o.kind == "retrieve"
    ]
    empty = [shares("empty", None, "empty", "calls", None)]
    percentiles = list(map(latency, queries.PERCENTILES))
    share = "{:.3g}%".format
    return {
        "volume": charts.lines("Searches", volume, ticks, "{:,.0f}".format, whole=True),
        "latency": charts.lines("Latency in milliseconds", percentiles, ticks, "{:,g}".format),
        "drops": charts.lines("Drop rate by operator", drops, ticks, lambda y: share(100 * y), top=1),
        "lanes": charts.lines("Each lane's share of what was delivered", lanes, ticks, lambda y: share(100 * y), top=1),
        "empty": charts.lines("Empty results", empty, ticks, lambda y: share(100 * y))
        if result.root and result.root.empty
        else None,
    }


def drop_rate(calls: CallSample) -> float | None:
    """A retriever or a rewrite may read a list, but does not answer for it."""
    answers = calls.kind in ("fuse", "filter", "rerank", "select") and calls.received
    return calls.dropped / calls.received if answers else None


def _ticks(times: range) -> Mapping[float, str]:
    form = "%d %b" if times.step >= _DAY else "%d %b %Hh" if times.step > _HOUR else "%H:%M"
    form = "%H:%M:%S" if times.step < _MINUTE else form
    shown = times[:: -(-len(times) // 5)]
    return {t: moment(t, form) + (f".{t % 1000:03d}" if times.step < _SECOND else "") for t in shown}
