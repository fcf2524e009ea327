"""Searching one query's lanes deeper for a document, and finding the least change that delivers it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, NamedTuple

from ranktrace import rules
from ranktrace.internal import Call
from ranktrace_evaluation.chunks import with_keys, with_passages
from ranktrace_evaluation.datasets import Query
from ranktrace_evaluation.diagnosis.explain import DocumentView, follow_one
from ranktrace_evaluation.diagnosis.graph import Graph, Node
from ranktrace_evaluation.diagnosis.outcomes import left_below
from ranktrace_evaluation.formats import counted, joined
from ranktrace_evaluation.identifiers import every_id, known_ids
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.runs import JudgedQuery, size
from ranktrace_replay.change import Change
from ranktrace_replay.live.engine import Trials
from ranktrace_replay.live.limits import Limit, Settings, change_of, counts, offsets, thresholds, with_pools
from ranktrace_replay.live.verification import LiveSearch

Ending = Literal["found", "depth", "whole_index", "ran_out", "capped", "fixed", "failed"]
_DEPTHS = (100, 1_000, 10_000)
_USUAL_CAPS = (5_000, 2_000, 500, 250, 200, 50, 20)
_UNRELATED = Query("unrelated", "how many moons does a distant planet have")
_REMOVABLE = ("filter", "select", "rerank")
_MOST_OBSTACLES = 16
_LEAST_PADDING = 20
_NO_DEPTH = "no recorded argument sets its depth. Give it one, such as k=10"


@dataclass(frozen=True)
class LaneProbe:
    operator: str
    """The lane's retriever."""
    rank: int | None
    """The document's rank in the lane. None if it is not among the first `searched`."""
    searched: int
    """How many candidates the lane returned at its deepest."""
    ending: Ending
    """Why it was searched no deeper. docs/explain.md#searching-deeper describes each value."""
    sentence: str


@dataclass(frozen=True)
class Remedy:
    flags: tuple[str, ...] | None
    """The change, as flags of `ranktrace replay`. None if nothing that was tried brings the document back."""
    rank: int | None
    """The document's final rank when the code is run with that change. None if `flags` is."""
    delivered: bool
    """Whether that rank is in the top k."""
    kept_out_by: str | None
    """The step that keeps it out of the top k at any depth, if one does. `flags` may remove that step."""
    sentence: str


class _Seen(NamedTuple):
    """One run, with the document followed through it."""

    run: LiveSearch
    graph: Graph
    view: DocumentView

    def call(self, name: str) -> Call | None:
        return next((call for call in self.run.trace.calls if call.name == name), None)

    def rank(self, name: str) -> int | None:
        return self.graph.rank(call.output, self.view.id) if (call := self.call(name)) else None

    def ids(self, name: str) -> list[str]:
        """Without padding: an index such as FAISS fills a list that it cannot complete with one placeholder."""
        output = (call := self.call(name)) and call.output
        if not output or not output.ids:
            return []
        hits = list(zip(output.ids, map(repr, output.scores or output.ids), strict=True))
        padding = sum(1 for _ in takewhile(hits[-1].__eq__, reversed(hits)))
        return list(output.ids[: -padding if padding >= _LEAST_PADDING else None])

    def size(self, name: str) -> int:
        return len(self.ids(name))

    def score(self, name: str) -> float | None:
        """The document's, on leaving a call or else on entering it."""
        for ranking in (call.output, *call.received) if (call := self.call(name)) else ():
            if ranking and ranking.scores and (rank := self.graph.rank(ranking, self.view.id)):
                return ranking.scores[rank - 1]
        return None

    @property
    def final(self) -> int | None:
        return self.view.rank if self.view.cause in ("delivered", "below_k") and not self.run.refusal else None


class _Attempt(NamedTuple):
    settings: Settings
    without: frozenset[str]
    seen: _Seen

    @property
    def cost(self) -> tuple[float, ...]:
        view, final = self.seen.view, self.seen.final
        growth = sum(value - (limit.value or 0) for limit, value in self.settings.items() if type(value) is int)
        missed = 0 if final and view.cause == "delivered" else final or math.inf
        return missed, len(self.without), len(self.settings), growth


class DepthProbe:
    def __init__(self, trials: Trials, judgments: Judgments, doc: str, k: int, depth: int) -> None:
        self._trials, self._judgments, self._doc, self._k, self._depth = trials, judgments, doc, k, depth
        self._runs: dict[tuple[Change, str | None], _Seen] = {}
        self._baseline = self._runs[Change(), None] = self._followed(trials.baseline)
        self._finding: dict[str, Settings] = {}
        """By lane, the settings with which it returned the document."""
        self.ids: set[str] = set(known_ids(trials.baseline.trace, None))
        """Every one that any run had."""

    def _followed(self, run: LiveSearch) -> _Seen:
        trace = run.trace
        judgments = with_keys(self._judgments, run.keys)
        if judgments.by_text:
            judgments = with_passages(judgments, run.passages, self._trials.case.unmatched(every_id(trace)))
        query = JudgedQuery("", trace, judgments, error=trace.root and trace.root.error)
        search, view = follow_one(query, self._doc, self._k)
        return _Seen(run, search.graph, view)

    def _run(self, settings: Settings, without: frozenset[str] = frozenset(), *, through: str | None = None) -> _Seen:
        """With `through`, the search ends once that call has returned, so that no reranker is given a deep list."""
        key = change_of(settings, without), through and self._next_after(through)
        if key not in self._runs:
            self._runs[key] = self._followed(run := self._trials.run(key[0], until=key[1]))
            self.ids.update(known_ids(run.trace, None))
        return self._runs[key]

    def _next_after(self, name: str) -> str | None:
        graph = self._baseline.graph
        takers = (node for node in graph.nodes if node.call and node.carried and node.name != name)
        return next((node.name for node in takers if name in graph.upstream(node) - _inside(node, graph)), None)

    def _rule(self, call: Call) -> rules.Rule | None:
        facts = self._trials.facts
        return facts.rule(call.operator) if call.operator in facts.operators else None

    def lanes(self) -> list[LaneProbe]:
        graph = self._baseline.graph
        finders = [node for node in graph.nodes if node.kind == "retrieve" and node.call and not node.carried]
        names = {node.name for node in finders}
        return [self._lane(node) for node in finders if names.isdisjoint(_inside(node, graph))]

    def _lane(self, node: Node) -> LaneProbe:
        name, base, call = node.name, self._baseline, node.call
        assert call is not None
        had = base.size(name)
        if rank := base.rank(name):
            return LaneProbe(name, rank, had, "found", f"{name} returns it already, at rank {rank:,} of {had:,}.")
        if call.output is None:
            return LaneProbe(name, None, 0, "failed", f"{name} gave no list: {call.error or 'it cannot be read'}.")
        if "remote" in call.wiring.flags:
            return _fixed(name, had, "it runs in another service, which cannot be changed from here")
        # A lane with no depth of its own may be given one by the operator around it.
        outer = base.graph.node(node.parent).call if node.parent else None
        limits = [(limit, each) for each in (call, outer) if each for limit in counts(each, self._rule(each))]
        opened: list[Settings] = [{each: far} for each in thresholds(call, None) for far in each.extremes]
        tried = [self._deepened(name, limit, owner, {}) for limit, owner in limits[:1]]
        for limit, owner in limits[1:]:
            if not any(each.searched > had or each.rank for each in tried):
                tried.append(self._deepened(name, limit, owner, {}))
        best = max(tried, key=_progress, default=_fixed(name, had, _NO_DEPTH))
        for far in opened:
            if best.ending not in ("found", "depth", "whole_index"):
                first, owner = limits[0] if limits else (None, call)
                best = max(best, self._deepened(name, first, owner, far), key=_progress)
        return best

    def _first_page(self, name: str, limit: Limit, owner: Call) -> tuple[Settings, int]:
        """The setting that makes a lane start from its best candidate, and how many it skips without that."""
        page = self._baseline.ids(name)
        for offset in offsets(owner) if page else ():
            now, length = int(offset.value or 0), max(len(page), int(limit.value or 0))
            depth = min(self._depth, (now + 1) * length if "page" in offset.name else now + length)
            for first in range(min(2, now)):  # Pages are counted from 0 or from 1.
                ids = self._run({**with_pools(limit, owner, depth), offset: first}, through=name).ids(name)
                if skipped := next((n for n in range(len(ids)) if ids[n : n + len(page)] == page), 0):
                    return {offset: first}, skipped
        return {}, 0

    def _deepened(self, name: str, limit: Limit | None, owner: Call, opened: Settings) -> LaneProbe:
        """`opened` are thresholds that are set to let everything pass."""
        had = searched = self._baseline.size(name)
        asked = max(had, int(limit.value or 0) if limit else 0)
        deepest = settings = opened
        start, skipped = self._first_page(name, limit, owner) if limit else ({}, 0)
        returns = f"ranks {skipped + 1:,} to {skipped + had:,}" if skipped else f"{had:,}"
        depths = sorted({depth for depth in (*_DEPTHS, self._depth) if asked < depth <= self._depth})
        depths, refused = depths or [asked] * bool(opened), None
        lifted = "".join(f", with no {each.name}" for each in opened)
        while depths:
            depth = depths.pop(0)
            settings = {**(with_pools(limit, owner, depth) if limit else {}), **start, **opened}
            seen = self._run(settings, through=name)
            if rank := seen.rank(name):
                self._finding[name] = settings
                ids, own, end = seen.ids(name), self._baseline.ids(name), ""
                if had > 1 and ids[-had:] == own != ids[:had]:  # It grew at the front, as `argsort(s)[-k:]` does.
                    rank, end = len(ids) + 1 - rank, ", counted from the end, where its best are"
                where = f"{name} has it at rank {rank:,} of {len(ids):,}{end}{lifted}"
                return LaneProbe(name, rank, seen.size(name), "found", f"{where}; it returns only {returns}.")
            call = seen.call(name)
            if seen.run.refusal and (call is None or call.output is None):
                return _fixed(name, searched, seen.run.refusal)
            if call is None or call.output is None or seen.size(name) < searched:
                # Servers refuse a depth beyond their cap, and the lane may hide that behind an empty list.
                why = call.error or "it returned fewer" if call else "it was not called"
                if searched < asked and deepest is not opened:
                    break
                depths = depths if refused else [cap for cap in _USUAL_CAPS if asked < cap < depth]
                refused = f"at a depth of {depth:,} it failed ({why})"
                continue
            # A short list is no reason to stop: a lane that filters its hits may have more further down.
            searched, deepest, asked = seen.size(name), settings, depth
            if refused or limit is None:
                break
        lacks = f"{name} does not have it in its first {searched:,}{lifted}"
        if refused:
            return LaneProbe(name, None, searched, "capped", f"{lacks}; {refused}.")
        if limit is None:
            return _fixed(name, searched, _NO_DEPTH)
        if searched < asked:
            return self._ended(name, searched, limit, deepest, lifted)
        return LaneProbe(name, None, searched, "depth", f"{lacks}; --depth searches further.")

    def _ended(self, name: str, searched: int, limit: Limit, settings: Settings, lifted: str) -> LaneProbe:
        """For a lane that returned fewer than it was asked for.

        Under a cap, or where only matches are returned, another query brings other documents. If it brings the same
        ones, ranked anew, they are all that the lane has.
        """
        own, other = self._run(settings, through=name).call(name), None
        if own and own.output and own.output.unfinished:
            return _fixed(name, searched, "it is a generator, and the code that calls it reads no further")
        for query in (_UNRELATED, *self._trials.other_queries[:1]):
            if other is None and searched > 1:
                run = self._trials.run(change_of(settings), until=self._next_after(name), query=query)
                other = next((call.output for call in run.trace.calls if call.name == name), None)
        if own and own.output and other and other != own.output and set(other.ids) == set(own.output.ids):
            sentence = f"{name} was searched to its end, and none of its {searched:,} documents has that id."
            return LaneProbe(name, None, searched, "whole_index", sentence)
        asked = f"with {limit.name}={settings.get(limit, limit.value):,}{lifted}"
        gave = f"{name} returned only {counted(searched, 'candidate')} {asked}, and it is not among them"
        if searched and (searched == limit.value or searched % 50 == 0 or (other and len(other.ids) == searched)):
            return LaneProbe(name, None, searched, "capped", f"{gave}. Its code, server or cache seems to cap it.")
        causes = "It does not match the query there, is filtered out or is not indexed, unless the lane is capped"
        return LaneProbe(name, None, searched, "ran_out", f"{gave}. {causes}.")

    def remedy(self) -> Remedy | None:
        """After `lanes`. None if no lane has the document."""
        base = self._baseline
        if base.view.cause == "delivered":
            return Remedy((), base.final, True, None, f"The unchanged code delivers it, at rank {base.final}.")
        deeper = [self._least({}, wide, name) for name, wide in self._finding.items()]
        starts: list[Settings] = [{}] * any(base.rank(node.name) for node in base.graph.nodes) + deeper
        if len(deeper) > 1:  # A fusion ranks it higher if several lanes have it.
            starts.append({limit: value for each in deeper for limit, value in each.items()})
        if not starts:
            return None
        if base.run.refusal:
            return Remedy(None, None, False, None, f"No change can be tried: {base.run.refusal}.")
        attempts = sorted(map(self._pushed, starts), key=lambda each: each.cost)
        best = attempts[0]
        if best.cost[0]:
            best = min([best, *filter(None, map(self._not_demoted, attempts))], key=lambda each: each.cost)
        return self._confirmed(self._pruned(best))

    def _pushed(self, settings: Settings, without: frozenset[str] = frozenset()) -> _Attempt:
        """Get the document past one step after another, for as long as that can be done."""
        for _ in range(_MOST_OBSTACLES):
            seen = self._run(settings, without)
            call = seen.call(seen.view.operator or "")
            if seen.run.refusal or call is None or call.name in without or self._is_fixed(call):
                break
            wide = (each for each in self._widenings(call) if self._passes({**settings, **each}, without, call.name))
            if (found := next(wide, None)) is not None:
                settings = self._least(settings, found, call.name, without)
            elif call.kind in _REMOVABLE and not self._run(settings, without | {call.name}).run.refusal:
                without |= {call.name}
            else:
                break
        return _Attempt(settings, without, self._run(settings, without))

    def _is_fixed(self, call: Call) -> bool:
        facts = self._trials.facts
        return "remote" in call.wiring.flags or call.operator not in facts.operators or facts.protected(call.operator)

    def _passes(self, settings: Settings, without: frozenset[str], name: str) -> bool:
        seen = self._run(settings, without, through=name)
        return seen.run.refusal is None and seen.rank(name) is not None

    def _widenings(self, call: Call) -> Iterator[Settings]:
        """Settings that may let everything through a call. A count may be of tokens, and not of candidates."""
        rule, given = self._rule(call), size(call)
        cuts: dict[Limit, float] = {each: max(given, int(each.value or 0) * given) for each in counts(call, rule)}
        yield from ({each: given} for each in cuts if (each.value or 0) < given)
        bounds = [{each: far} for each in thresholds(call, rule) for far in each.extremes]
        yield from bounds
        yield from ({**cuts, **bound} for bound in ({}, *bounds) if cuts)

    def _least(self, settings: Settings, wide: Settings, name: str, without: frozenset[str] = frozenset()) -> Settings:
        """With as little of `wide` added as still brings the document out of a call."""
        found = {**settings, **wide}
        for limit in wide:
            rest = {each: value for each, value in found.items() if each != limit}

            def passes(value: float, rest: Settings = rest, limit: Limit = limit) -> bool:
                return self._passes({**rest, limit: value}, without, name)

            seen, value = self._run(found, without, through=name), found[limit]
            if len(wide) > 1 and limit not in settings and self._passes(rest, without, name):
                found = rest
            elif isinstance(value, int):
                found[limit] = _least_count(passes, int(limit.value or 0), value, seen.rank(name) or value)
            elif (score := seen.score(name)) is not None and math.isfinite(score):
                near = _just_beyond(score, below=value < (limit.value or 0))
                found[limit] = near if passes(near) else value
        return found

    def _not_demoted(self, attempt: _Attempt) -> _Attempt | None:
        """Without the reranker that got the document within the top k, and put it below."""
        view = attempt.seen.view
        call = attempt.seen.call(view.by or "") if view.diagnosis == "demoted" else None
        if call is None or self._is_fixed(call):
            return None
        kept = {limit: value for limit, value in attempt.settings.items() if limit.operator != call.name}
        other = self._pushed(kept, attempt.without | {call.name})
        return None if other.cost[0] else other

    def _pruned(self, attempt: _Attempt) -> _Attempt:
        """A later step of the change may have made an earlier one needless, or larger than it has to be."""
        if attempt.seen.final is None:
            return attempt
        settings, without = dict(attempt.settings), attempt.without
        worst = max(self._k, attempt.seen.final)

        def holds(tried: Settings) -> bool:
            return (self._run(tried, without).final or math.inf) <= worst

        for limit, value in attempt.settings.items():
            rest = {each: own for each, own in settings.items() if each != limit}
            if holds(rest):
                settings = rest
            elif isinstance(value, int):

                def passes(count: float, rest: Settings = rest, limit: Limit = limit) -> bool:
                    return holds({**rest, limit: count})

                settings[limit] = _least_count(passes, int(limit.value or 0), value, value)
        return _Attempt(settings, without, self._run(settings, without))

    def _confirmed(self, attempt: _Attempt) -> Remedy:
        change, view = change_of(attempt.settings, attempt.without), attempt.seen.view
        tried = _sentence_case(str(change)) if change.operators else "With no change"
        if refusal := attempt.seen.run.refusal:
            return Remedy(None, None, False, None, f"{tried}, the search cannot be run: {refusal}.")
        if attempt.seen.final is None:
            return self._kept_out(attempt.seen, tried)
        final = self._followed(self._trials.run(change, fresh=True)).final
        if final is None:
            unsteady = "it came up once, but not when the search was run again; the pipeline's results vary"
            return Remedy(None, None, False, None, f"{tried}, {unsteady}.")
        flags = tuple(change.flags)
        if final > self._k:
            ranker = view.by if view.diagnosis in ("demoted", "cut_by_fusion") else self._last_ranker(attempt.seen)
            low = f"{tried}, it is returned, but only at rank {final:,}: {ranker} ranks it below the top {self._k}"
            return Remedy(flags, final, False, ranker, f"{low}, and keeping more candidates does not help.")
        sentence = f"{tried}, a live run delivers it at rank {final}."
        if not attempt.without:
            return Remedy(flags, final, True, None, sentence)
        removed = sorted(attempt.without)
        verb = "keep" if removed[1:] else "keeps"
        return Remedy(flags, final, True, removed[0], f"{joined(removed)} {verb} it out at any depth. {sentence}")

    def _last_ranker(self, seen: _Seen) -> str | None:
        rankers = (node for node in reversed(seen.graph.nodes) if node.kind in ("rerank", "fuse", "retrieve"))
        deciding = (node.name for node in rankers if not left_below(self._doc, node, seen.graph, self._k))
        return next(filter(seen.rank, deciding), None)

    def _kept_out(self, seen: _Seen, tried: str) -> Remedy:
        view = seen.view
        what = f"{tried}, it {view.account.removeprefix(f'Document {view.id} ')}"
        if view.operator is None:
            return Remedy(None, None, False, None, what)
        node = seen.graph.node(view.operator)
        why = "no setting of it that was tried lets it pass"
        if node.call is None:
            why = "no flag can change that code. Edit it, or make it an operator"
        elif "required" in node.call.wiring.flags:
            why = "it is marked as required, so it was left as it is"
        return Remedy(None, None, False, node.name, f"{what} That step keeps it out at any depth: {why}.")


def _inside(node: Node, graph: Graph) -> set[str]:
    """The calls nested in a node."""
    names = {node.name}
    for other in reversed(graph.nodes):
        if other.parent in names:
            names.add(other.name)
    return names - {node.name}


def _fixed(name: str, searched: int, why: str) -> LaneProbe:
    sentence = f"{name} does not have it in its first {searched:,}, and cannot be searched deeper: {why}."
    return LaneProbe(name, None, searched, "fixed", sentence)


def _progress(probe: LaneProbe) -> tuple[bool, int]:
    return probe.rank is not None, probe.searched


def _least_count(passes: Callable[[int], bool], failing: int, passing: int, guess: int) -> int:
    """By bisection. The guess is usually right, which two runs show."""
    for value in (guess, guess - 1):
        if failing < value < passing:
            failing, passing = (failing, value) if passes(value) else (value, passing)
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if passes(middle) else (middle, passing)
    return passing


def _just_beyond(score: float, *, below: bool) -> float:
    """The nearest number of three digits on one side of a score."""
    places = 2 - math.floor(math.log10(abs(score) or 1))
    near, step = round(score, places), 10.0**-places
    if (near >= score) if below else (near <= score):
        near += -step if below else step
    return float(round(near, places))


def _sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]
