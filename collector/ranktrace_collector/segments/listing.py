"""Which segments a read needs, as of about one moment."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from ranktrace_collector.reading import EVERY
from ranktrace_collector.rows import storable
from ranktrace_collector.segments.files import Files
from ranktrace_collector.segments.layout import END_MS, HOUR_MS, Segment, hour_start, overlapping, segments_of, slug
from ranktrace_collector.segments.log import Log, read_log, time_in
from ranktrace_collector.segments.objects import Objects, together
from ranktrace_collector.segments.writing import time_of
from ranktrace_collector.staging import NEAR_NS
from ranktrace_collector.store import Selection, Unavailable

_HOURS_LISTED = 32
_CLOCKS_DIFFER_NS = 60 * 10**9
_TIMED = ("spans", "run_spans", "staged", "joined", "notes", "learned")


@dataclass(frozen=True)
class Times:
    """Stretches of one length, by their starts in order."""

    starts: tuple[int, ...]
    length: int

    @classmethod
    def of(cls, selection: Selection) -> Times:
        since, until = selection.since_ms or 0, END_MS if selection.until_ms is None else selection.until_ms
        if selection.ids is None:
            return cls((since,), until - since)
        return cls(tuple(sorted(ms for ms in set(map(time_of, selection.ids)) if since <= ms < until)), 1)

    def widened(self, by_ms: int) -> Times:
        return Times(tuple(start - by_ms for start in self.starts), self.length + 2 * by_ms)

    def meet(self, first_ms: int, last_ms: int) -> bool:
        at = bisect_left(self.starts, first_ms - self.length + 1)
        return at < len(self.starts) and self.starts[at] <= last_ms


@dataclass(frozen=True)
class Listing:
    live: tuple[Segment, ...]
    retired: tuple[Segment, ...]
    log: Log
    taken_ns: int
    within: Selection
    damaged: tuple[Segment, ...]
    """They would be live."""

    def of(self, *kinds: str) -> list[Segment]:
        return [segment for segment in self.live if segment.kind in kinds]

    def without(self, segments: Iterable[Segment]) -> Listing:
        return replace(self, live=tuple(sorted(set(self.live).difference(segments))))


def list_store(files: Files, tables: Collection[str], within: Selection = EVERY) -> Listing:
    """A listing is not one moment, so it goes against the order of writing: whoever sees an object sees all that
    had to be written before it."""
    storable(within.run, within.service)
    for _ in range(10):
        taken_ns = time.time_ns()
        before = read_log(files)
        found = _find(files.objects, tables, within)
        after = read_log(files)
        # Segments retired meanwhile still count, as their successors may have been missed. But they may be gone too.
        if all(time_in(name) > time.time_ns() + _CLOCKS_DIFFER_NS for name in after.retired.keys() - before.retired):
            gone = {name for names in before.retired.values() for name in names}
            retired = tuple(each for each in found if each.original in gone)
            live = tuple(
                each for each in found if each.name == each.original not in gone and each.name not in files.damages
            )
            accounted = gone.union(each.name for each in live)
            damaged = tuple(each for each in found if each.original not in accounted)
            files.damages.note((each for each in damaged if _of_service(each, within)), live)
            return Listing(live, retired, replace(after, retired=before.retired), taken_ns, within, damaged)
    raise Unavailable(f"{files.objects.place} changes faster than it can be listed; give `compact` a longer --grace")


def _of_service(segment: Segment, within: Selection) -> bool:
    return within.service is None or segment.kind != "spans" or segment.folder.endswith(f"/{slug(within.service)}")


def narrowed(files: Files, listing: Listing) -> Listing:
    """Without other services' segments, but for those that a search was also sent to."""
    others = {each for each in listing.live if not _of_service(each, listing.within)}
    # Any of the SDK's searches nearby may show an imported one to be its double.
    if not others or listing.of("staged", "joined"):
        return listing
    for group in overlapping(listing.of("spans")):
        if len(group) > 1 and not others.issuperset(group):
            others.difference_update(files.shared(group)[1])
    return listing.without(others)


def _find(objects: Objects, tables: Collection[str], within: Selection) -> list[Segment]:
    def listed(folders: Iterable[str], times: Times) -> list[Segment]:
        found = [segment for sizes in together(objects.under, folders) for segment in segments_of(sizes)]
        return [each for each in found if each.kind not in _TIMED or times.meet(each.first_ms, each.last_ms)]

    times, run = Times.of(within), "" if within.run is None else f"/{slug(within.run)}"
    near = times.widened(NEAR_NS // 10**6)
    found = listed(["runs"] if "runs" in tables or "run_queries" in tables else [], times)
    staged = listed(["staged", "joined"] if "spans" in tables or "staged" in tables else [], near)
    folders = [table for table in ("notes", "reports", "learned", "results") if table in tables]
    found += listed(folders + [f"run_queries{run}"] * ("run_queries" in tables), times)
    if "spans" in tables:
        if staged and not run:
            # Any of the SDK's searches nearby may show an imported one to be its double.
            within, times = EVERY, near
        folders = [] if run else _hours(objects, times)
        found += listed(folders + [f"run_spans{run}"] * (not within.production), times)
    return sorted({*found, *staged})


def _hours(objects: Objects, times: Times) -> list[str]:
    if times.meet(0, 0) and times.meet(END_MS - 1, END_MS - 1):
        return ["spans"]
    starts = {folder: hour_start(folder.removeprefix("spans/")) for folder in objects.children("spans")}
    wanted = [name for name, start in starts.items() if start is not None and times.meet(start, start + HOUR_MS - 1)]
    return wanted if len(wanted) <= _HOURS_LISTED else ["spans"]
