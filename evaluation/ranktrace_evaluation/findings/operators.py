"""Each operator's calls in a sample, with the measures of their lists that checks for faults share."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise
from operator import ge, le
from typing import Any, Literal, NamedTuple

from ranktrace import rules
from ranktrace.internal import TEXT_KINDS, Ranking
from ranktrace_evaluation.diagnosis.cuts import DEPTH_NAMES
from ranktrace_evaluation.diagnosis.graph import UNTRACED, Node, in_terms_of, known_scores
from ranktrace_evaluation.findings.model import SampledSearch, Severity

Direction = Literal["falling", "rising", "flat", "unsorted"]
HEAD = 20
"""Orders are compared this far down, which bounds the work and is where it matters."""
_APART = 3
"""An operator's first calls in a search may each have a job of their own. The later ones are a loop's."""
_NEWEST = 30


class Agreement(NamedTuple):
    """Between two orders of the same candidates."""

    tau: float
    """Kendall's: 1 if they are the same, and -1 if one is the other reversed."""
    z: float
    """In standard deviations of what unrelated orders give."""


def agreement(before: Sequence[str], after: Iterable[str]) -> Agreement | None:
    """What `after` lacks counts as put last. None if too few candidates are in both."""
    places = {id: place for place, id in enumerate(dict.fromkeys(before))}
    taken: list[int] = []
    discordant = pairs = 0
    variance = 0.0
    for id in islice(filter(places.__contains__, dict.fromkeys(after)), HEAD):
        others, above = len(places) - len(taken) - 1, bisect_left(taken, places[id])
        taken.insert(above, places[id])
        discordant += places[id] - above
        pairs += others
        variance += others * (others + 2) / 12
    return Agreement(1 - 2 * discordant / pairs, (pairs / 2 - discordant) / math.sqrt(variance)) if pairs > 2 else None


def direction_of(scores: Sequence[float]) -> Direction:
    if all(map(ge, scores, scores[1:])):
        return "falling" if scores and scores[0] != scores[-1] else "flat"
    if all(map(le, scores, scores[1:])):
        return "rising"
    # An index that orders by an estimate, and reports the exact score, is out of order by a hair.
    slack = (max(scores) - min(scores)) / 50
    steps = [b - a for a, b in pairwise(scores)]
    if math.isfinite(slack) and abs(scores[0] - scores[-1]) > 45 * slack:
        return "falling" if max(steps) < slack else "rising" if min(steps) > -slack else "unsorted"
    return "unsorted"


def words_of(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.casefold()))


class SampledNode:
    """A call, or an untraced step, of one sampled search."""

    def __init__(self, search: SampledSearch, node: Node) -> None:
        self.search, self.node, self.kind = search, node, node.kind
        self.name = node.operator if node.call else node.label
        self.output = node.output or Ranking([])
        self.ids = self.output.ids
        self.lanes: list[tuple[SampledNode | None, Ranking]] = []
        """The lists that it was handed to pass on, and their sources."""
        self.consumers: list[SampledNode] = []
        lists = (node.output, *node.carried)
        self.known = not node.unsure and node.error is None and all(each and each.complete for each in lists)
        """Whether its lists are known in full."""
        self.encloses = bool(node.result and node.result.source)
        """Whether it returned what an operator inside it made, which is then the one to check."""

    @property
    def searches(self) -> bool:
        """Whether it is a lane: it finds candidates, and is given none."""
        return self.kind == "retrieve" and not self.node.carried

    @cached_property
    def query(self) -> str:
        """The same for searches that are no independent evidence."""
        trace = self.search.trace
        return trace.query if trace.query and trace.query_intact else trace.id

    @cached_property
    def scores(self) -> list[float]:
        """Empty unless every candidate has one."""
        return known_scores(self.output)

    @cached_property
    def direction(self) -> Direction:
        return direction_of(self.scores)

    @cached_property
    def new_scores(self) -> list[float]:
        """Those of its scores that the candidates did not come with."""
        if not self.lanes:
            return self.scores
        arrived = {pair for _, lane in self.lanes for pair in zip(lane.ids, lane.scores or (), strict=False)}
        return [pair[1] for pair in zip(self.ids, self.scores, strict=False) if pair not in arrived]

    @property
    def own_scores(self) -> bool:
        """Whether its scores are mostly of its own making."""
        return 2 * len(self.new_scores) >= len(self.scores) > 0

    @cached_property
    def given(self) -> list[str]:
        """Its inputs end to end, named as its output names them."""
        parents = self.search.graph.parents
        made = set(self.ids) if parents else ()
        return [id for _, lane in self.lanes for id in in_terms_of(lane, made, parents).ids]

    @cached_property
    def keeps_order(self) -> bool:
        """Whether it returned the start of its input."""
        return self.ids in (self.given[: len(self.ids)], list(dict.fromkeys(self.given))[: len(self.ids)])

    @cached_property
    def slice_start(self) -> int | None:
        """Where in its one input its candidates begin, if they were next to each other there."""
        kept = set(self.ids) if len(self.lanes) == 1 else set()
        start = next((at for at, id in enumerate(self.given) if id in kept), None)
        return start if start is not None and set(self.given[start : start + len(self.ids)]) == kept else None

    @property
    def keeps_the_end(self) -> bool:
        return len(self.lanes) == 1 and 0 < len(self.ids) < len(self.given) and self.ids == self.given[-len(self.ids) :]

    @cached_property
    def agreement(self) -> Agreement | None:
        """Of its output with its one input. None if it has new ids, as the inputs that it lacks may be among them."""
        followed = len(self.lanes) == 1 and set(self.given).issuperset(self.ids)
        return agreement(self.given, self.ids) if followed else None

    @cached_property
    def arguments(self) -> Mapping[str, Any]:
        """Those whose values are recorded."""
        return rules.argument_values(self.node.call.wiring.arguments) if self.node.call else {}

    @cached_property
    def depths(self) -> list[int]:
        """The values of those that are named like a number of results."""
        return [value for name, value in self.arguments.items() if name in DEPTH_NAMES and type(value) is int]

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """Its arguments, and the pipeline's."""
        root = self.search.trace.root
        return {**(rules.argument_values(root.wiring.arguments) if root else {}), **self.arguments}

    @property
    def final(self) -> list[str] | None:
        """The search's result, if it is known in full."""
        ranking = self.search.trace.ranking
        return ranking.ids if ranking and ranking.complete else None

    @property
    def delivers(self) -> bool:
        return self.node.name in self.search.graph.delivering

    @cached_property
    def upstream(self) -> list[SampledNode]:
        """The nodes whose candidates flow into it, the nearest first."""
        return _reached(self, lambda node: [source for source, _ in node.lanes if source])

    @cached_property
    def downstream(self) -> list[SampledNode]:
        return _reached(self, lambda node: node.consumers)

    @property
    def lane(self) -> SampledNode:
        """The one retriever that its candidates come from; else itself."""
        found = [each for each in self.upstream if each.searches and not each.encloses]
        return found[0] if len(found) == 1 else self


def _reached(start: SampledNode, step: Callable[[SampledNode], list[SampledNode]]) -> list[SampledNode]:
    found, seen = [start], {start}
    for node in found:
        for each in step(node):
            if each not in seen:
                seen.add(each)
                found.append(each)
    return found[1:]


@dataclass
class Operator:
    """An operator or an untraced step, over a sample."""

    name: str
    kind: str
    searches: Sequence[SampledSearch]
    """All of the sample, whether they called it or not."""
    peers: Mapping[SampledSearch, Sequence[SampledNode]]
    """Every node of each search."""
    nodes: list[SampledNode] = field(default_factory=list)

    @cached_property
    def calls(self) -> list[SampledNode]:
        """Those that did its own work, with nothing missing from the record."""
        return [each for each in self.nodes if (each.known or each.kind in TEXT_KINDS) and not each.encloses]

    def always(self, seen: Sequence[SampledNode], among: Sequence[SampledNode], least: int = 5) -> bool:
        """Whether `seen` is nearly all of `among`, and has enough queries to show a habit."""
        return distinct(seen) >= least and distinct(seen) >= 0.97 * distinct(among)

    def often(self, seen: Sequence[SampledNode], among: Sequence[SampledNode], share: float, least: int = 4) -> bool:
        """Whether `seen` is this share of `among`, or most of one version's or of the newest."""
        if distinct(seen) < least:
            return False
        # An untraced step shows only in the searches where it changed a list.
        pool = self.searches if self.kind == UNTRACED else [each.search for each in among]
        if distinct(seen) >= share * (len(pool) if self.kind == UNTRACED else distinct(among)):
            return True
        marked = {each.search for each in seen}
        groups = defaultdict(list, {("", ""): list(pool[-_NEWEST:])})
        for search in pool:
            for revision in search.revisions.items():
                groups[revision].append(search)
        inside = ((len(marked.intersection(group)), len(group)) for group in groups.values())
        return any(count >= 2 * least and count >= max(0.6, share) * size for count, size in inside)


def distinct(nodes: Iterable[SampledNode]) -> int:
    return len({each.query for each in nodes})


def is_a_gate(calls: Iterable[SampledNode]) -> bool:
    """Whether it lets all of a list through or none, as where an answer is withheld if the best score is low."""
    return {len(each.ids) / len(each.given) for each in calls if each.given} == {0, 1}


def commonest(values: Iterable[Any]) -> tuple[Any, int]:
    return next(iter(Counter(values).most_common(1)), (None, 0))


@dataclass(frozen=True)
class Evidence:
    """What a check saw. It reads: OPERATOR `did` in so many searches (`example`): `advice`."""

    severity: Severity
    nodes: Sequence[SampledNode]
    did: str
    advice: str
    """The usual cause, and what to try."""
    example: str = ""
    operator: str | None = None
    """The one to look at, if it is not the one that was checked."""
    clear: Sequence[SampledNode] = ()
    """With `unclear`: the calls that would have shown the fault if they had it. Any in `nodes` do not count."""
    unclear: Sequence[SampledNode] = ()
    """Calls that the fault would harm, but that can neither show it nor rule it out, as where a list is too short."""


def fault_if(certain: bool) -> Severity:
    return "fault" if certain else "notice"


def operators_of(searches: Sequence[SampledSearch]) -> list[Operator]:
    """Upstream ones first."""
    peers = {search: _nodes(search) for search in searches}
    found: dict[tuple[str, str], Operator] = {}
    for nodes in peers.values():
        for each in nodes:
            number = each.node.name.partition("#")[2] if each.node.call else ""
            key = each.name, "more" if number.isdecimal() and int(number) > _APART else number
            if key not in found:
                found[key] = Operator(each.name, each.kind, searches, peers)
            found[key].nodes.append(each)
    return list(found.values())


def _nodes(search: SampledSearch) -> list[SampledNode]:
    nodes = {node.name: SampledNode(search, node) for node in search.graph.nodes}
    for each in nodes.values():
        for edge in [each.node.result] if each.encloses else each.node.inputs:
            if edge and edge.carried and edge.ranking is not None:
                each.lanes.append((source := nodes.get(edge.source or ""), edge.ranking))
                if source:
                    source.consumers.append(each)
    return list(nodes.values())
