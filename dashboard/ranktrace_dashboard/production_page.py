"""What the production pages are asked for, and their charts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from pydantic import BaseModel, Field

from ranktrace_collector import Selection, Store, queries
from ranktrace_collector.queries import Period, PipelineTraffic, Show, Volume
from ranktrace_dashboard import charts
from ranktrace_dashboard.render import moment
from ranktrace_dashboard.stores import NamedStore, NotFound, RequestStores
from ranktrace_evaluation.formats import listing
from ranktrace_evaluation.production import (
    DAY,
    HOUR,
    MINUTE,
    SECOND,
    Production,
    Window,
    drop_rate,
    period_of,
)

_MENU = 100
"""Versions to choose from. Any other can be given in the address."""
StoreTraffic = tuple[NamedStore, Sequence[PipelineTraffic]]


class TrafficFilter(BaseModel):
    db: str | None = Field(
        None, description="The store's name, if there are several. By default, the first that has the pipeline."
    )
    service: str | None = None
    pipeline: str | None = Field(None, description="By default, the busiest.")
    version: str | None = Field(
        None, description="Or any revision as `KIND=VALUE`, such as `index=7`. By default, all."
    )
    window: Window = Field("24h", description="It ends at the newest search.")

    def _chosen(self, known: Sequence[PipelineTraffic]) -> PipelineTraffic | None:
        return next((p for p in known if self.service in (None, p.service) and self.pipeline in (None, p.name)), None)

    def source(self, stores: RequestStores, served: Iterable[StoreTraffic]) -> StoreTraffic:
        """Unless one is named, the first store that has the pipeline. With all of that store's pipelines."""
        if self.db is None and (found := next((each for each in served if self._chosen(each[1])), None)):
            return found
        if self.db is None and stores.unreachable and (self.service or self.pipeline):
            raise stores.missing("such pipeline")
        return (source := stores.source(self.db)), queries.pipelines(stores.store(source))

    def period(self, store: Store, known: Sequence[PipelineTraffic]) -> Period:
        found = self._chosen(known)
        # The menu sends an empty version for all of them.
        if found and self.version and not (found := self._chosen(queries.pipelines(store, self.version))):
            versions = queries.versions(store, Selection(production=True, service=self.service, pipeline=self.pipeline))
            raise NotFound(queries.unknown_version(self.version, versions))
        if found:
            return period_of(found, self.window)
        names = listing(f"{each.service}/{each.name}" for each in known)
        raise NotFound(
            "No production search matches. " + (f"The pipelines: {names}." if known else "None has arrived.")
        )


class SearchFilter(TrafficFilter):
    show: Show = "newest"
    q: str = Field("", description="Text in the query, in any case.")
    page: int = Field(1, ge=1, le=200)


def traffic(stores: RequestStores) -> Iterator[StoreTraffic]:
    """Of each store that has production searches. A store is opened only when its turn comes."""
    return ((source, known) for source, store in stores.reachable() if (known := queries.pipelines(store)))


def version_menu(store: Store, pipeline: PipelineTraffic) -> list[str]:
    known = queries.versions(store, Selection(production=True, service=pipeline.service, pipeline=pipeline.name))
    return list(dict.fromkeys([*known[:_MENU], *([pipeline.version] if pipeline.version else [])]))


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
    empty = [shares(part, None, part, "calls", None) for part in ("empty", "short") if getattr(result.root, part, 0)]
    percentiles = list(map(latency, queries.PERCENTILES))

    def percent(share: float) -> str:
        return f"{100 * share:.3g}%"

    return {
        "volume": charts.lines("Searches", volume, ticks, "{:,.0f}".format, whole=True),
        "latency": charts.lines("Latency in milliseconds", percentiles, ticks, "{:,g}".format),
        "drops": charts.lines("Drop rate by operator", drops, ticks, percent, top=1),
        "lanes": charts.lines("Each lane's share of what was delivered", lanes, ticks, percent, top=1),
        "empty": charts.lines("Empty and short results", empty, ticks, percent),
    }


def _ticks(times: range) -> Mapping[float, str]:
    form = "%d %b" if times.step >= DAY else "%d %b %Hh" if times.step > HOUR else "%H:%M"
    form = "%H:%M:%S" if times.step < MINUTE else form
    shown = times[:: -(-len(times) // 5)]
    return {t: moment(t, form) + (f".{t % 1000:03d}" if times.step < SECOND else "") for t in shown}
