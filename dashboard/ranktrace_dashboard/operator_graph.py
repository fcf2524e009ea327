"""The geometry of a run's operator graph, whose edges are as wide as the relevant documents that they carry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ranktrace_evaluation.diagnosis.graph import RESULT
from ranktrace_evaluation.reports.run_summary import Link, RunSummary

WIDTH, HEIGHT = 124, 76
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
    lost: int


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
    middles, height = _middles(stacks, [pair for route in routes.values() for pair in pairwise(route)])

    def left(place: int) -> float:
        return _MARGIN + place * (WIDTH + _GAP)

    ribbons = []
    for link, route in routes.items():
        start = column[link.source]
        points = [(left(start) + WIDTH, middles[link.source] + _port(link, routes, middles, leaving=True))]
        for offset, stop in enumerate(route[1:-1], 1):
            points += [(left(start + offset), middles[stop]), (left(start + offset) + WIDTH, middles[stop])]
        points.append((left(column[link.target]), middles[link.target] + _port(link, routes, middles, leaving=False)))
        width = max(1.5, _WIDEST * (link.relevant or 0) / max(1, run.evaluation.relevant))
        a, b = points[1:3] if len(route) > 2 else points[:2]
        ribbons.append(Ribbon(link, _path(points), round(width, 1), ((a[0] + b[0]) / 2, (a[1] + b[1]) / 2)))
    kinds = {name: (each.kind, each.lost) for name, each in operators.items()} | {RESULT: ("result", 0)}
    boxes = (
        Box(name, kind, left(column[name]), middles[name] - HEIGHT / 2, lost) for name, (kind, lost) in kinds.items()
    )
    return Drawing(left(column[RESULT]) + WIDTH + _MARGIN, height, tuple(boxes), tuple(ribbons))


def _middles(
    stacks: dict[int, list[Hashable]], hops: list[tuple[Hashable, Hashable]]
) -> tuple[dict[Hashable, float], float]:
    """Each column is centred, and ordered by where its members' sources are."""

    def size(member: Hashable) -> int:
        return (HEIGHT if isinstance(member, str) else _PASSING) + _ROW_GAP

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
    """Edges that share a side of a box fan out along it."""
    end, neighbour = (0, 1) if leaving else (-1, -2)
    sharing = [other for other, route in routes.items() if route[end] == routes[link][end]]
    sharing.sort(key=lambda other: middles[routes[other][neighbour]])
    return (sharing.index(link) - (len(sharing) - 1) / 2) * (HEIGHT - 10) / len(sharing)


def _path(points: list[Point]) -> str:
    curves = (f"C{(a + c) / 2:g} {b:.1f} {(a + c) / 2:g} {d:.1f} {c:g} {d:.1f}" for (a, b), (c, d) in pairwise(points))
    return f"M{points[0][0]:g} {points[0][1]:.1f}" + "".join(curves)
