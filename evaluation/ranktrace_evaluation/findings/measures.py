"""What is measured of each operator in each search, so that two sets of searches can be compared."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranktrace.internal import KINDS, TEXT_KINDS, UNAVAILABLE, Ranking
from ranktrace_evaluation import formats
from ranktrace_evaluation.diagnosis.graph import RESULT, UNTRACED, Node, by_score
from ranktrace_evaluation.findings.model import SampledSearch

Rows = NDArray[np.intp]
"""Searches, by their place in a `Table`, oldest first."""
Values = NDArray[np.float64]
TOP = 10
_WEIGHTS = [1 / rank for rank in range(1, TOP + 1)]
_DEPTH = 50
_PIPELINE = "pipeline"
_LISTS = frozenset({*KINDS, UNTRACED, _PIPELINE}) - TEXT_KINDS
_CALLS = frozenset({*KINDS, _PIPELINE})
_LANES = frozenset({"retrieve"})


class Step(NamedTuple):
    """One call of an operator, with what its measures need to know of the rest of the search."""

    node: Node
    output: Ranking | None
    """Best first."""
    lanes: Mapping[str, Sequence[list[str]]]
    """By lane, the ids that each of its calls returned."""
    popularity: Mapping[str, Mapping[str, int]]
    """By lane and document, for how many distinct queries it was returned."""


def calls(step: Step) -> float:
    return 1


def failed(step: Step) -> float | None:
    return step.node.error is not None if step.node.call else None


def empty(step: Step) -> float | None:
    return not step.output.ids if step.output and (step.output.ids or step.output.complete) else None


def length(step: Step) -> float | None:
    output = step.output
    return len(output.ids) + output.omitted if output and not output.unfinished else None


def words(step: Step) -> float | None:
    call = step.node.call
    return len(call.text.split()) if call and call.text is not None else None


def drop_rate(step: Step) -> float | None:
    node, output, lists = step.node, step.output, step.node.carried
    if not output or not output.complete or node.unsure or not all(each and each.complete for each in lists):
        return None
    given = set().union(*[each.ids for each in lists if each])
    return 1 - len(given.intersection(output.ids)) / len(given) if given else None


def _usable(ranking: Ranking | None) -> list[str] | None:
    """Its ids, unless so few were recorded that a measure of its top would tell of the recording."""
    if ranking is None:
        return None
    return ranking.ids if ranking.complete or (len(ranking.ids) >= 2 * TOP and UNAVAILABLE not in ranking.ids) else None


def _score(output: Ranking | None, place: int) -> float | None:
    score = output.scores[place] if output and output.scores else None
    return score if score is not None and abs(score) < 1e100 else None


def scored(step: Step) -> float | None:
    return _score(step.output, 0) is not None if step.output and step.output.ids else None


def first_score(step: Step) -> float | None:
    return _score(step.output, 0)


def last_score(step: Step) -> float | None:
    return _score(step.output, -1) if step.output and step.output.complete else None


def movement(step: Step) -> float | None:
    given = next(iter(step.node.carried), None)
    if not step.output or not _usable(step.output) or not given or not given.complete or len(given.ids) < 2:
        return None
    moves = [abs(given.ids.index(id) - rank) for rank, id in enumerate(step.output.ids[:TOP]) if id in given.ids]
    return sum(moves) / len(moves) / len(given.ids) if moves else None


def overlap(step: Step) -> float | None:
    """The share of the other lanes' best documents that it found too, each weighted by one over its rank.

    Not symmetric: a lane that lost part of its index misses the others' best more than they miss its own.
    """
    name = step.node.operator
    if not step.output or not step.output.ids or name not in step.lanes:
        return None
    others = [ids for lane, lists in step.lanes.items() if lane != name for ids in lists if ids]
    own = set(step.output.ids)
    found = sum([weight for ids in others for id, weight in zip(ids, _WEIGHTS, strict=False) if id in own])
    return found / sum([sum(_WEIGHTS[: len(ids)]) for ids in others]) if others else None


def concentration(step: Step) -> float | None:
    """Rises when a lane draws on fewer documents, which shows even if it is the only lane and has no scores."""
    counts = step.popularity.get(step.node.operator)
    ids = (_usable(step.output) or [])[:_DEPTH]
    return sum([counts.get(id, 1) for id in ids]) / len(ids) - 1 if counts and ids else None


def lane_share(step: Step) -> dict[str, float] | None:
    top = set((_usable(step.output) or [])[:TOP])
    if not top or len(step.lanes) < 2:
        return None
    return {
        lane: len(top.intersection([id for ids in lists for id in ids[:TOP]])) / len(top)
        for lane, lists in step.lanes.items()
    }


def latency(step: Step) -> float | None:
    call = step.node.call
    return call.milliseconds if call and call.error is None and call.end_ns > call.start_ns else None


def _mean(value: float) -> str:
    return f"{value:,.1f}".removesuffix(".0")


@dataclass(frozen=True, eq=False)
class Measure:
    read: Callable[[Step], float | dict[str, float] | None]
    """None where the record cannot tell. A measure that is taken once for each lane gives them all."""
    kinds: frozenset[str]
    check: str
    noun: str
    """Follows `bm25's`."""
    written: Callable[[float], str]
    least: float = 0.0
    """The smallest difference that matters."""
    least_share: float = 0.0
    """The same, as a share of the larger value. Both must be reached."""
    volatile: bool = False
    """Asking the same query again is a new observation."""
    weight: float = 1.0
    """Its part of the allowance for false findings. More goes to what shows a change that nothing else does."""


_SCORERS = _LISTS - {_PIPELINE, UNTRACED, "select", "filter"}
_JOINS = frozenset({"fuse", "rerank", _PIPELINE})
CALLS = Measure(calls, frozenset({*KINDS, UNTRACED}), "calls_changed", "calls per search", _mean, 0.3, 0.2)
ERRORS = Measure(failed, _CALLS, "errors_changed", "failure rate", formats.percent, 0.1, volatile=True, weight=4)
DROP_RATE = Measure(drop_rate, _LISTS - _LANES, "drop_rate_changed", "drop rate", formats.percent, 0.08)
CONCENTRATION = Measure(
    concentration,
    _LANES,
    "coverage_changed",
    "mean number of other queries that get the same document",
    _mean,
    0.1,
    0.2,
)
OVERLAP = Measure(
    overlap, _LANES, "overlap_changed", "recall of the other lanes' best hits", formats.percent, 0.08, weight=8
)
LANE_SHARE = Measure(
    lane_share, _JOINS, "lane_share_changed", f"share of its top {TOP} from {{lane}}'s top {TOP}", formats.percent, 0.08
)
FIRST_SCORE = Measure(first_score, _SCORERS, "scores_changed", "first score", formats.score, 1e-9, 0.03)
LAST_SCORE = Measure(last_score, _SCORERS, "scores_changed", "last score", formats.score, 1e-9, 0.03)
LATENCY = Measure(latency, _CALLS, "latency_changed", "latency", formats.duration, 20, 0.5, volatile=True)
MEASURES = (
    CALLS,
    ERRORS,
    Measure(empty, _LISTS, "empty_changed", "share of empty lists", formats.percent, 0.1),
    Measure(length, _LISTS, "length_changed", "list length", _mean, 0.9, 0.15),
    Measure(words, frozenset({"rewrite"}), "rewrite_changed", "output length in words", _mean, 0.9, 0.15),
    DROP_RATE,
    Measure(scored, _SCORERS, "scores_changed", "share of lists with scores", formats.percent, 0.1),
    Measure(
        movement,
        frozenset({"rerank"}),
        "movement_changed",
        "mean change of rank, as a share of its input,",
        formats.percent,
        0.05,
    ),
    OVERLAP,
    FIRST_SCORE,
    LAST_SCORE,
    CONCENTRATION,
    LANE_SHARE,
    LATENCY,
)
"""Where several of an operator's measures moved, the first is reported, as it tends to explain the later ones."""
DOCUMENTS = Measure(lambda _: None, frozenset(), "results_changed", "results", formats.percent, 0.25)
"""Not a number of one search, but the `distance` between two searches for the same query."""
_BY_KIND = {kind: [each for each in MEASURES if kind in each.kinds] for kind in _LISTS | _CALLS}


class Column(NamedTuple):
    operator: str
    """`RESULT` for the pipeline itself."""
    measure: Measure
    lane: str = ""


class Table:
    """Every measure of every operator, with a row for each search. An operator's calls in one search are averaged."""

    def __init__(self, searches: Sequence[SampledSearch], queries: Rows) -> None:
        self.searches, self.queries = searches, queries
        """Searches for the same thing have the same number."""
        self.kinds: dict[str, str] = {}
        self.outputs: dict[str, dict[int, list[str]]] = defaultdict(dict)
        """By operator and row, the ids or the text that its first call returned."""
        self.nested: dict[str, set[str]] = defaultdict(set)
        """By operator, those that run directly inside it."""
        self._sources: dict[str, set[str]] = defaultdict(set)
        lanes = [_lanes(search) for search in searches]
        self.lanes = list(dict.fromkeys(lane for each in lanes for lane in each))
        popularity = _popularity(lanes, queries)
        cells: dict[tuple[str, Measure, str], list[float]] = defaultdict(list)
        for row, search in enumerate(searches):
            for name, node in self._nodes(search):
                step = Step(
                    node,
                    by_score(node.output) if node.only_scores and node.output else node.output,
                    lanes[row],
                    popularity,
                )
                if (ids := _usable(step.output)) is not None:
                    self.outputs[name].setdefault(row, ids)
                elif node.call and node.call.text is not None and node.kind != "generate":
                    self.outputs[name].setdefault(row, [node.call.text])
                for measure in _BY_KIND.get(node.kind, ()):
                    value = measure.read(step)
                    if isinstance(value, dict):
                        for lane, each in value.items():
                            cells[name, measure, lane] += row, each
                    elif value is not None:
                        cells[name, measure, ""] += row, value
        self.columns = {Column(*key): self._column(key[1], each) for key, each in cells.items()}
        self.upstream = {name: self._ancestors(name) for name in self.kinds}
        """Of two operators that feed each other, as in a loop, the one that is called first is upstream."""
        order = {name: place for place, name in enumerate(self.kinds)}
        loops = [(a, b) for a in order for b in self.upstream[a] if a in self.upstream[b] and order[b] >= order[a]]
        for name, later in loops:
            self.upstream[name].discard(later)

    def _nodes(self, search: SampledSearch) -> list[tuple[str, Node]]:
        """With the pipeline as one more. Notes on the way what each one reads from."""
        graph, root = search.graph, search.trace.root
        names = {node.name: node.operator if node.call else node.label for node in graph.nodes}
        positions = {node.call.position: names[node.name] for node in graph.nodes if node.call}
        for node in graph.nodes:
            name = names[node.name]
            self.kinds.setdefault(name, node.kind)
            sources = self._sources[name]
            sources.update([names[edge.source] for edge in node.inputs if edge.source in names])
            if node.parent in names:
                self._sources[names[node.parent]].add(name)
                self.nested[names[node.parent]].add(name)
            if node.call:
                arguments = node.call.wiring.arguments
                sources.update([positions[at] for each in arguments for at in each.sources if at in positions])
                if node.kind == "retrieve":
                    # A text that was edited on its way, and a route's decision, leave no edge.
                    earlier = (each for each in graph.nodes if each.kind in {"rewrite", "route"} and each.call)
                    edited = not any(each.origin in {"pipeline", "output"} and each.value is None for each in arguments)
                    sources.update(
                        each.operator
                        for each in earlier
                        if each.call
                        and each.call.position < node.call.wiring.after
                        and (edited or each.kind == "route")
                    )
        nodes = [(names[node.name], node) for node in graph.nodes]
        if root:
            self.kinds.setdefault(RESULT, _PIPELINE)
            self._sources[RESULT].update(names.values())
            nodes.append((RESULT, Node(RESULT, _PIPELINE, (), root.output, call=root)))
        return nodes

    def _ancestors(self, name: str) -> set[str]:
        found: set[str] = set()
        waiting = list(self._sources[name])
        while waiting:
            if (source := waiting.pop()) not in found:
                found.add(source)
                waiting += self._sources[source]
        return found

    def _column(self, measure: Measure, cells: list[float]) -> Values:
        rows, n = np.array(cells[::2], dtype=np.intp), len(self.searches)
        counts = np.bincount(rows, minlength=n).astype(np.float64)
        if measure is CALLS:
            traces = (search.trace for search in self.searches)
            finished = [bool(each.whole and each.root and each.root.error is None and each.calls) for each in traces]
            return np.where(finished, counts, math.nan)
        return np.bincount(rows, np.array(cells[1::2], dtype=np.float64), n) / np.where(counts, counts, math.nan)

    def distance(self, operator: str, one: int, other: int) -> float:
        """From 0 to 1, how much of the top of an operator's output differs between two searches."""
        a, b = self.outputs[operator].get(one), self.outputs[operator].get(other)
        if a is None or b is None:
            return math.nan
        if a[:TOP] == b[:TOP]:
            return 0.0
        tops = [(set(a[:depth]), set(b[:depth])) for depth in (3, 5, TOP)]
        return 1 - sum(len(x & y) / max(len(x), len(y)) for x, y in tops) / len(tops)

    def same_input(self, operator: str, one: int, other: int) -> bool:
        outputs = (self.outputs[name] for name in self.upstream[operator] if name in self.outputs)
        return all(each.get(one) == each.get(other) for each in outputs)


def _lanes(search: SampledSearch) -> dict[str, list[list[str]]]:
    """A retriever that calls other retrievers is not a lane itself."""
    finders = [node for node in search.graph.nodes if node.kind == "retrieve"]
    outer = {node.parent for node in finders}
    lanes: dict[str, list[list[str]]] = {}
    for node in finders:
        if node.name not in outer and (ids := _usable(node.output)) is not None:
            lanes.setdefault(node.operator, []).append(ids)
    return lanes


def _popularity(lanes: Sequence[Mapping[str, Sequence[list[str]]]], queries: Rows) -> dict[str, Counter[str]]:
    found: dict[tuple[str, int], set[str]] = defaultdict(set)
    for search, query in zip(lanes, queries.tolist(), strict=True):
        for lane, lists in search.items():
            found[lane, query].update(*[ids[:_DEPTH] for ids in lists])
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (lane, _), ids in found.items():
        counts[lane].update(ids)
    return counts
