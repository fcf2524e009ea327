"""Where the marks of each chart go: lines, the frontier and the operator graph. The templates draw them."""

from __future__ import annotations

import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

from ranktrace.internal import TEXT_KINDS
from ranktrace_dashboard.names import shortened
from ranktrace_dashboard.render import render
from ranktrace_evaluation.diagnosis.graph import RESULT
from ranktrace_evaluation.formats import amount, counted, queries
from ranktrace_evaluation.reports.rows import OperatorSummary
from ranktrace_evaluation.reports.run_summary import Link, RunSummary
from ranktrace_experiments.tradeoffs.results import DatasetTradeoffs, SweptPipeline, Tradeoffs

_LONGEST_NAME = 40
_LETTER = 6.6
"""A guess at the width of a character, in pixels."""
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]")

_Rectangle = tuple[float, float, float, float]


@dataclass(frozen=True)
class Axis:
    """Called with a value, it gives a pixel: `low` is at `start`, and `high` at `end`."""

    low: float
    high: float
    start: float
    end: float
    ticks: Mapping[float, str]

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.start + (self.end - self.start) * share, 1)


def _round_levels(most: float, whole: bool = False) -> list[float]:
    """About four round steps from zero, which reach `most`."""
    most = most or 1
    power = 10 ** math.floor(math.log10(most / 4))
    step = next(power * times for times in (1, 2, 2.5, 5, 10) if 4 * power * times >= most * (1 - 1e-9))
    step = math.ceil(step) if whole else step
    return [n * step for n in range(math.ceil(most / step - 1e-9) + 1)]


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float | None]]
    """A value of None breaks the line."""
    style: str = ""
    """A class of the style sheet. By default each series has a colour and a dash pattern of its own."""


@dataclass(frozen=True)
class LineChart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]


def lines(
    title: str,
    series: Sequence[Series],
    ticks: Mapping[float, str],
    label: Callable[[float], str],
    *,
    top: float | None = None,
    whole: bool = False,
) -> LineChart | None:
    """Values run from zero to `top`, or to a round number above the largest. None if there is nothing to draw."""
    series = [each for each in series if any(y is not None for _, y in each.points)]
    if not series:
        return None
    xs = [*ticks, *(x for each in series for x, _ in each.points)]
    levels = _round_levels(top or max(y or 0 for each in series for _, y in each.points), whole)
    y = Axis(0, levels[-1], 182, 8, {level: label(level) for level in levels})
    left = 16 + _LETTER * max(3, *map(len, y.ticks.values()))
    return LineChart(title, Axis(min(xs), max(xs), left, 520, ticks), y, series)


@dataclass(frozen=True)
class Caption:
    """A pipeline's name, beside its point."""

    pipeline: SweptPipeline
    text: str
    x: float
    y: float
    anchor: str


@dataclass(frozen=True)
class FrontierChart:
    x: Axis
    """Of the logarithm of p95 latency."""
    y: Axis
    points: Sequence[tuple[SweptPipeline, float, float]]
    """The choice first, then by standing."""
    captions: Sequence[Caption]
    staircase: str
    """The path of the best quality to be had at each latency."""
    budget: tuple[float, float, str] | None
    """Where the latency budget is, and the start and text of its caption. None if it is beyond the chart."""


def frontier(result: Tradeoffs, part: DatasetTradeoffs, width: int, height: int) -> FrontierChart | None:
    """Quality against latency. None if no pipeline was timed."""
    times = {each.label: math.log10(each.latency_ms["p95"]) for each in part.pipelines if each.latency_ms}
    if not times:
        return None
    timed = [each for each in part.pipelines if each.label in times]
    timed.sort(key=lambda each: (each.label != part.choice, each.standing != "frontier", each.standing == "dominated"))
    x = _log_axis(min(times.values()), max(times.values()), 44, width - 4)
    y = _metric_axis(min(each.interval[0] for each in timed), max(each.interval[1] for each in timed), height - 44, 10)
    points = [(each, x(times[each.label]), y(each.metrics[result.metric])) for each in timed]
    taken: list[_Rectangle] = [(across - 7, down - 7, across + 7, down + 7) for _, across, down in points]
    budget = None
    if (limit := result.latency_budget_ms) and (edge := max(x(math.log10(limit)), x.start)) < x.end:
        text = f"over {limit:,.10g} ms"
        budget = edge, min(edge + 6, x.end - _LETTER * len(text)), text
        taken.append((budget[1], y.start - 20, budget[1] + _LETTER * len(text), y.start))
    captions = list(_captions(points, taken, (x.start, y.end - 8, x.end, y.start)))
    return FrontierChart(x, y, points, captions, _staircase([point[1:] for point in points], x.end), budget)


def frontier_svg(result: Tradeoffs) -> str:
    """An SVG file, with one panel for each dataset."""
    panels = [(part, frontier(result, part, 690, 350)) for part in result.datasets]
    return _NOT_XML.sub("\N{REPLACEMENT CHARACTER}", render("frontier.svg", result=result, panels=panels)) + "\n"


def _log_axis(least: float, most: float, start: float, end: float) -> Axis:
    spare, room = max(0.08 * (most - least), 0.2), (end - start) // 75
    low, high = least - spare, most + spare
    powers = range(math.floor(low), math.ceil(high) + 1)
    for multiples in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        values = [m * 10.0**power for power in powers for m in multiples if low <= math.log10(m) + power <= high]
        if len(values) <= room:
            break
    shown = values[:: math.ceil(len(values) / room) or 1]
    return Axis(low, high, start, end, {math.log10(value): f"{value:,.10g}" for value in shown})


def _metric_axis(low: float, high: float, start: float, end: float) -> Axis:
    step = _round_levels(high - low)[1]
    levels = [n * step for n in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
    digits = 2 if math.isclose(step, round(step, 2)) else 3
    return Axis(levels[0], levels[-1], start, end, {level: f"{level:.{digits}f}" for level in levels})


def _captions(
    points: Sequence[tuple[SweptPipeline, float, float]], taken: list[_Rectangle], plot: _Rectangle
) -> Iterator[Caption]:
    """Each name goes in the first free place beside its point. With none free, it is left to the tooltip."""
    names = shortened((each.label for each, _, _ in points), _LONGEST_NAME)
    for each, across, down in points:
        text = names[each.label]
        text += f" (cost {amount(each.cost_per_1000)})" if each.cost_per_1000 else ""
        length = _LETTER * len(text)
        # Away from a close neighbour, so that the name is not taken for the neighbour's.
        crowded_above = any(abs(x - across) < 24 and 0 < down - y < 24 for _, x, y in points)
        offsets = (3, -7, 17) if crowded_above else (-18, 5, -7, -32)
        for offset, left in product(offsets, (across + 11, across - 11 - length)):
            top, right, bottom = down + offset, left + length, down + offset + 14
            inside = left >= plot[0] and top >= plot[1] and right <= plot[2] and bottom <= plot[3]
            if inside and not any(left < o[2] and o[0] < right and top < o[3] and o[1] < bottom for o in taken):
                taken.append((left, top, right, bottom))
                yield Caption(each, text, *((left, top, "start") if left > across else (right, top, "end")))
                break


def _staircase(places: Sequence[tuple[float, float]], right: float) -> str:
    (across, best), *rest = sorted(places)
    steps = f"M{across:g} {best:g}"
    for across, down in rest:
        if down < best:
            steps, best = f"{steps}H{across:g}V{down:g}", down
    return f"{steps}H{right:g}"


WIDTH = 136
_HEAD, _LINE, _LINE_LETTERS = 50, 15, 20
_GAP, _ROW_GAP, _PASSING, _MARGIN, _WIDEST = 52, 22, 18, 6, 26

Point = tuple[float, float]


def columns(names: Sequence[str], links: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Each node goes just before the first that it feeds, so that parallel lanes share a column.

    `names` are in the order they finish. A link against that order, which a graph that varies can have, is passed over.
    """
    order = {name: place for place, name in enumerate(names)}
    forward = [(a, b) for a, b in links if a in order and b in order and order[a] < order[b]]
    column = dict.fromkeys(names, 0)
    for source, target in sorted(forward, key=lambda link: order[link[1]]):
        column[target] = max(column[target], column[source] + 1)
    for name in reversed(names):
        if fed := [column[target] for source, target in forward if source == name]:
            column[name] = min(fed) - 1
    return column


@dataclass(frozen=True)
class Box:
    name: str
    kind: str
    x: float
    y: float
    height: float
    lost: int
    lines: Sequence[tuple[str, str]]
    """Under its name: each a class of the style sheet, and a text."""
    tooltip: str


@dataclass(frozen=True)
class Ribbon:
    link: Link
    path: str
    width: float
    label: Point


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    boxes: tuple[Box, ...]
    ribbons: tuple[Ribbon, ...]


def _operator_lines(operator: OperatorSummary, counts: Counter[str]) -> list[tuple[str, str]]:
    """With these, what the edges bring to a box adds up to what they take from it."""
    what = textwrap.wrap(operator.did or operator.kind, _LINE_LETTERS, max_lines=5, placeholder="...")
    # Their evidence is stale, or their search failed later.
    others = counts["dropped"] - counts["elsewhere"] - operator.lost
    facts = [
        ("kind", "found {:,}", counts["found"] - counts["recovered"]),
        ("good", "↺ recovered {:,}", counts["recovered"]),
        ("kind", "{:,} came twice", counts["repeated"]),
        ("bad", "✕ lost {:,}", operator.lost),
        ("kind", "{:,} in another lane", counts["elsewhere"]),
        ("kind", "also dropped {:,}", others),
        ("kind", "{:,} not passed on" if operator.failed else "{:,} unaccounted for", counts["untold"]),
    ]
    said = [(style, text.format(n)) for style, text, n in facts if n]
    if operator.failed:
        said.append(("bad", f"failed in {queries(operator.failed)}"))
    elif operator.kind == "retrieve" and not said and not counts["entered"]:
        said.append(("kind", "found 0"))
    elif operator.kind not in TEXT_KINDS and not (operator.lost or others or counts["untold"]):
        if operator.unknown:
            said.append(("kind", "losses unknown"))
        elif counts["entered"] or not said:
            said.append(("kind", "lost none"))
    return [*(("kind", line) for line in what), *said]


def _result_lines(run: RunSummary) -> list[tuple[str, str]]:
    evaluation, counts = run.evaluation, run.counts[RESULT]
    facts = [
        ("kind", "{:,} came twice", counts["repeated"]),
        ("bad", f"✕ {{:,}} below rank {evaluation.k}", evaluation.below_k),
        ("kind", "{:,} not credited", counts["entered"] - run.delivered - evaluation.below_k),
    ]
    said = [(style, text.format(n)) for style, text, n in facts if n > 0]
    return [("kind", "delivered"), *said, ("good", f"✓ {run.delivered:,} of {evaluation.relevant:,}")]


def _tooltip(operator: OperatorSummary, counts: Counter[str]) -> str:
    flow = f"{counted(counts['entered'], 'relevant document')} came in, and {counts['returned']:,} went out"
    if counts["dropped"]:
        flow += f"; it dropped {counts['dropped']:,}, and was the last to drop {operator.lost:,}"
    return f"{operator.name}{f' {operator.did}' if operator.did else ''}: {flow}"


def operator_graph(run: RunSummary) -> Drawing:
    operators = {operator.name: operator for operator in run.evaluation.operators}
    names = [*operators, RESULT]
    column = columns(names, [(link.source, link.target) for link in run.links])
    column[RESULT] = max((column[name] + 1 for name in operators), default=0)
    links = [link for link in run.links if link.source in column and link.target in column]
    # An edge that skips columns takes a place in each, so that it runs beside their boxes and not under them.
    routes: dict[Link, list[Hashable]] = {
        link: [link.source, *((link, c) for c in range(column[link.source] + 1, column[link.target])), link.target]
        for link in links
    }
    stacks: dict[int, list[Hashable]] = defaultdict(list)
    for name in names:
        stacks[column[name]].append(name)
    for link, route in routes.items():
        for offset, stop in enumerate(route[1:-1], 1):
            stacks[column[link.source] + offset].append(stop)
    said = {name: _operator_lines(each, run.counts[name]) for name, each in operators.items()}
    said[RESULT] = _result_lines(run)
    heights: dict[Hashable, float] = {name: _HEAD + _LINE * max(1, len(each) - 1) + 6 for name, each in said.items()}
    middles, height = _middles(stacks, heights, [pair for route in routes.values() for pair in pairwise(route)])

    def port(link: Link, name: str, *, leaving: bool) -> float:
        return middles[name] + _port(link, routes, middles, leaving=leaving) * (heights[name] - 10)

    def left(place: int) -> float:
        return _MARGIN + place * (WIDTH + _GAP)

    ribbons = []
    for link, route in routes.items():
        start = column[link.source]
        points = [(left(start) + WIDTH, port(link, link.source, leaving=True))]
        for offset, stop in enumerate(route[1:-1], 1):
            points += [(left(start + offset), middles[stop]), (left(start + offset) + WIDTH, middles[stop])]
        points.append((left(column[link.target]), port(link, link.target, leaving=False)))
        width = max(1.5, _WIDEST * (link.relevant or 0) / max(1, run.evaluation.relevant))
        a, b = points[1:3] if len(route) > 2 else points[:2]
        ribbons.append(Ribbon(link, _path(points), round(width, 1), ((a[0] + b[0]) / 2, (a[1] + b[1]) / 2)))
    kinds = {name: (each.kind, each.lost, _tooltip(each, run.counts[name])) for name, each in operators.items()}
    kinds[RESULT] = "result", 0, f"The first {run.evaluation.k} of the final ranking"
    boxes = (
        Box(name, kind, left(column[name]), middles[name] - heights[name] / 2, heights[name], lost, said[name], tooltip)
        for name, (kind, lost, tooltip) in kinds.items()
    )
    return Drawing(left(column[RESULT]) + WIDTH + _MARGIN, height, tuple(boxes), tuple(ribbons))


def _middles(
    stacks: dict[int, list[Hashable]], heights: Mapping[Hashable, float], hops: list[tuple[Hashable, Hashable]]
) -> tuple[dict[Hashable, float], float]:
    """Each column is centred, and ordered by where its members' sources are."""

    def size(member: Hashable) -> float:
        return heights.get(member, _PASSING) + _ROW_GAP

    height = max(sum(map(size, stack)) for stack in stacks.values()) - _ROW_GAP + 2 * _MARGIN
    middles: dict[Hashable, float] = {}

    def pull(member: Hashable) -> tuple[float, bool]:
        sources = [middles[a] for a, b in hops if b == member and a in middles]
        return sum(sources) / len(sources) if sources else height, isinstance(member, str)

    for place in sorted(stacks):
        y = (height - sum(map(size, stacks[place]))) / 2
        for member in sorted(stacks[place], key=pull):
            middles[member] = y + size(member) / 2
            y += size(member)
    return middles, height


def _port(link: Link, routes: dict[Link, list[Hashable]], middles: dict[Hashable, float], *, leaving: bool) -> float:
    """Edges that share a side of a box fan out along it. This is a share of its height, from its middle."""
    end, neighbour = (0, 1) if leaving else (-1, -2)
    sharing = [other for other, route in routes.items() if route[end] == routes[link][end]]
    sharing.sort(key=lambda other: middles[routes[other][neighbour]])
    return (sharing.index(link) - (len(sharing) - 1) / 2) / len(sharing)


def _path(points: list[Point]) -> str:
    curves = (f"C{(a + c) / 2:g} {b:.1f} {(a + c) / 2:g} {d:.1f} {c:g} {d:.1f}" for (a, b), (c, d) in pairwise(points))
    return f"M{points[0][0]:g} {points[0][1]:.1f}" + "".join(curves)
