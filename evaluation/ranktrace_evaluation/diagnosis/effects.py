"""What an untraced step did to its lists, in one search or in all of a run's, as data and in words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from ranktrace import rules
from ranktrace.internal import Ranking
from ranktrace_evaluation.diagnosis.graph import (
    Graph,
    Node,
    by_score,
    in_terms_of,
    is_subsequence,
    known_scores,
    marks,
    shared_run,
)
from ranktrace_evaluation.formats import joined

Order = Literal["same", "falling", "rising", "other"]
"""That of its input, that of its input's scores, or neither."""
_ORDERS: tuple[Order, ...] = ("same", "falling", "rising")


@dataclass(frozen=True)
class Range:
    """A count that may vary between searches."""

    least: int = 0
    most: int = 0

    @classmethod
    def of(cls, n: int) -> Range:
        return cls(n, n)

    def __or__(self, other: Range) -> Range:
        return Range(min(self.least, other.least), max(self.most, other.most))

    def __str__(self) -> str:
        if self.least == self.most:
            return f"{self.most:,}"
        return f"{self.least:,} to {self.most:,}" if self.least else f"up to {self.most:,}"


@dataclass(frozen=True)
class Slice:
    """Neighbouring candidates of one list."""

    start: Range
    """The rank of the first."""
    size: Range
    whole: bool

    def __or__(self, other: Slice) -> Slice:
        return Slice(self.start | other.start, self.size | other.size, self.whole and other.whole)

    def of(self, source: str) -> str:
        if self.whole:
            return source
        return (
            f"the first {self.size} of {source}"
            if self.start.most == 1
            else f"{self.size} of {source} from rank {self.start}"
        )


@dataclass(frozen=True)
class Effect:
    sources: tuple[str, ...]
    joins: bool = False
    known: bool = False
    """Whether its lists are known in full and can be matched. If not, nothing below is."""
    mapped: bool = False
    """It put documents in the place of their chunks."""
    orders: frozenset[Order] = frozenset()
    """Every order that its output is in. Several may fit one search, and more searches rule some out."""
    cuts: frozenset[Order] = frozenset()
    """The orders in which what it kept comes before all that it dropped."""
    given: Range = Range()
    kept: Range = Range()
    dropped: Range = Range()
    added: Range = Range()
    deduped: bool = False
    repeats: bool = False
    """Its output has an id twice, so it is no code that removes repeats."""
    slices: Mapping[str, Slice] | None = None
    """By source, if its output is one slice of each, end to end."""

    @property
    def order(self) -> Order:
        """The simplest that fits."""
        return next((order for fitting in (self.cuts, self.orders) for order in _ORDERS if order in fitting), "other")

    @property
    def by_score(self) -> bool:
        return not self.orders.isdisjoint(("falling", "rising"))

    def merged(self, other: Effect) -> Effect:
        """What is true of the step in both searches."""
        sources, joins = tuple(dict.fromkeys(self.sources + other.sources)), self.joins or other.joins
        if not (self.known and other.known):
            return Effect(sources, joins)
        slices = None
        if self.slices and other.slices:
            both = {
                source: each | other.slices[source] for source, each in self.slices.items() if source in other.slices
            }
            slices = {**self.slices, **other.slices, **both}
        return Effect(
            sources,
            joins,
            known=True,
            mapped=self.mapped or other.mapped,
            orders=self.orders & other.orders,
            cuts=self.cuts & other.cuts,
            given=self.given | other.given,
            kept=self.kept | other.kept,
            dropped=self.dropped | other.dropped,
            added=self.added | other.added,
            deduped=self.deduped or other.deduped,
            repeats=self.repeats or other.repeats,
            slices=slices,
        )

    @property
    def sentence(self) -> str:
        """Such as `sorted rerank by score and kept the first 5`."""
        if not self.sources:
            return "made a list that no operator returned"
        lists = joined(self.sources) if self.joins else " or ".join(self.sources)
        if not self.known:
            return f"used {lists} in a way that the trace does not show"
        # One search cannot tell `a + b[:1]` from `(a + b)[:5]`. A slice that varies shows the second.
        varies = any(not each.whole and each.size.least < each.size.most for each in (self.slices or {}).values())
        if (
            self.joins
            and self.slices
            and not self.mapped
            and not (varies and self.dropped.most and "same" in self.cuts)
        ):
            return f"joined {joined([each.of(source) for source, each in self.slices.items()])}"
        # Each action as it reads first, when it names the lists, and as it reads later.
        actions = [(f"joined {lists}", "")] if self.joins else []
        if self.mapped:
            actions.append((f"mapped the chunks of {lists} to their documents", "mapped chunks to their documents"))
        elif self.deduped and not self.repeats:
            actions.append((f"removed repeats from {lists}", "removed repeats"))
        if self.order == "other":
            actions.append((f"reordered {lists}", "reordered them"))
        elif self.order != "same":
            key = "score" if self.order == "falling" else "rising score"
            actions.append((f"sorted {lists} by {key}", f"sorted by {key}"))
        if self.dropped.most and not self.kept.most:
            actions.append((f"passed on nothing of {lists}", "passed on nothing"))
        elif self.dropped.most and self.cuts:
            first = f"the first {self.kept}" if self.kept.least else f"at most the first {self.kept.most:,}"
            actions.append((f"kept {first} of {lists}", f"kept {first}"))
        elif self.dropped.most and self.slices and not actions:
            actions.append(("kept " + " or ".join(each.of(source) for source, each in self.slices.items()), ""))
        elif self.dropped.most:
            share = f"dropped {self.dropped} of the {self.given}"
            actions.append((f"{share} from {lists}", share))
        if self.added.most:
            actions.append((f"added {self.added} to {lists}", f"added {self.added}"))
        parts = [later if place else first for place, (first, later) in enumerate(actions)] or [f"passed on {lists}"]
        if self.joins and len(parts) == 2:
            return ", and ".join(parts)
        return joined(parts)


def effect_of(node: Node, graph: Graph) -> Effect | None:
    """None for a call."""
    if node.call:
        return None
    # A list that only tops up another shows in what was added.
    edges = [edge for edge in node.inputs if edge.carried] or node.inputs
    sources = {edge.source for edge in edges}
    effect = Effect(tuple(each.label for each in graph.nodes if each.name in sources), len(sources) > 1)
    if node.output is None or not node.complete or not edges:
        return effect
    made, given = set(node.output.ids), [edge.ranking for edge in edges if edge.ranking]
    lists = [in_terms_of(ranking, made, graph.parents) for ranking in given]
    pool = _concatenated(lists, node.output.ids)
    held = set(pool.ids)
    kept = [id for id in node.output.ids if id in held]
    distinct = len(kept) == len(set(kept))
    orders, cuts = _orders(kept, pool, distinct=distinct)
    labels = [graph.node(edge.source).label for edge in edges if edge.ranking]
    return replace(
        effect,
        known=True,
        mapped=lists != given,
        orders=orders,
        cuts=cuts,
        deduped=distinct and pool.ids[: len(kept)] != kept and sum(id in made for id in pool.ids) > len(kept),
        given=Range.of(len(held)),
        kept=Range.of(len(kept)),
        dropped=Range.of(len(held - made)),
        added=Range.of(len(made - held)),
        repeats=not distinct,
        slices=_slices(node.output, dict(zip(labels, lists, strict=True))),
    )


def _slices(output: Ranking, lists: Mapping[str, Ranking]) -> dict[str, Slice] | None:
    rest, *marked = marks(output, list(lists.values()))
    waiting, found = dict(zip(lists, marked, strict=True)), {}
    while rest and waiting:
        runs = {label: shared_run(rest, each) for label, each in waiting.items()}
        label = max(waiting, key=lambda label: (runs[label], waiting[label][:1] == rest[:1]))
        if not (size := runs[label]):
            return None
        source = waiting.pop(label)
        found[label] = Slice(Range.of(source.index(rest[0]) + 1), Range.of(size), size == len(source))
        rest = rest[size:]
    return None if rest or waiting else found


def _concatenated(lists: list[Ranking], made: list[str]) -> Ranking:
    """In the order in which their first candidates come in the list that was made of them."""
    places = {id: place for place, id in reversed(list(enumerate(made)))}

    def place(ranking: Ranking) -> tuple[int, bool]:
        first = next((places[id] for id in ranking.ids if id in places), len(made))
        return first, ranking.ids[: len(made) - first] != made[first : first + len(ranking.ids)]

    return rules.joined(sorted(lists, key=place))


def _orders(kept: list[str], pool: Ranking, *, distinct: bool) -> tuple[frozenset[Order], frozenset[Order]]:
    """The orders of `pool` that `kept` follows, and those of them whose start it is."""
    orders: set[Order] = set()
    cuts: set[Order] = set()
    if is_subsequence(kept, pool.ids):
        orders.add("same")
        if kept in (pool.ids[: len(kept)], list(dict.fromkeys(pool.ids))[: len(kept)]):
            cuts.add("same")
    for order in _ORDERS[1:] if known_scores(pool) else ():
        whole = by_score(pool, rising=order == "rising")
        if distinct:
            whole = rules.picked(whole, rules.first_occurrences(whole.ids))
        # By scores and not by ids, as the code may break ties in its own way.
        scores, of = known_scores(whole), dict(zip(whole.ids, known_scores(whole), strict=True))
        own = [of[id] for id in kept]
        if whole.ids[: len(kept)] == kept or own == scores[: len(own)]:
            cuts.add(order)
        if order in cuts or all(a >= b if order == "falling" else a <= b for a, b in pairwise(own)):
            orders.add(order)
    return frozenset(orders), frozenset(cuts)
