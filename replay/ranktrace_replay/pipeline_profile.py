"""What all the selected traces of a pipeline show together.

One trace cannot tell a constant from a value computed from results, a copy from a cut that did not bite, or a fixed
graph from a branch. Many can. Memory depends on the pipeline's shape, not on the number of traces.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ranktrace.internal import PIPELINE, POSITIONS, SCORES, TEXT_KINDS, TEXTS, Argument, Call, Flow, Trace, description
from ranktrace.rules import Predicate, Rule, from_json, has_new_scores, joined, lanes_of, recorded
from ranktrace_collector import Learned
from ranktrace_evaluation.chunks import same_chunks
from ranktrace_replay.dataflow import ROOT, Dataflow, Dataflows, Feed, Glue, Lists, Slot, UnknownError, edges, name_of
from ranktrace_replay.inference.candidates import GLUE, could_go_by
from ranktrace_replay.inference.fit import Fit
from ranktrace_replay.known_scores import ContradictionError, KnownScores
from ranktrace_replay.rule_table import check

ENOUGH = 10
"""Different searches that must agree before an argument counts as constant."""
_REMEMBERED_SHAPES, _MOST_FITS = 512, 512
WITHOUT_IDS = frozenset({POSITIONS, SCORES, TEXTS})
"""The shapes of lists that are recorded under the ids of another."""
Graph = frozenset[str]
"""The calls that a search made."""


def known_rule(text: str | None) -> Rule | None:
    """None also for a rule that this release does not know."""
    try:
        return from_json(text) if text else None
    except ValueError:
        return None


@dataclass(slots=True)
class OperatorRecord:
    kind: str
    flags: set[str] = field(default_factory=set)
    rules: set[str] = field(default_factory=set)
    arguments: dict[str, str | None] = field(default_factory=dict)
    """The first value seen of each, as JSON."""
    lanes: int = 0
    shapes_in: set[str] = field(default_factory=set)
    shapes_out: set[str] = field(default_factory=set)
    readers: set[tuple[str, str]] = field(default_factory=set)
    """The operators that its output went to, and how it matched."""
    encloses: set[str] = field(default_factory=set)
    distrust: str | None = None
    """Why its rule is not to be trusted."""
    scores_follow: bool = True
    rescores: bool = False
    """Some call returned a score that did not come in."""
    scored: bool = False
    returns_inputs: bool = True
    returns_only_new: bool = True
    traits: description.Traits | None = None
    thresholds: set[int] = field(default_factory=lambda: {1, -1})
    cuts: bool = True
    """For a predicate: the signs of the thresholds that would give all its verdicts, and whether cuts would."""

    @property
    def rule(self) -> Rule | None:
        """One of those that it declared."""
        return known_rule(min(self.rules, default=None))

    def always(self, trait: Callable[[Rule], bool]) -> bool:
        """Whether it has rules, all of them with the trait, and they give its scores."""
        declared = [known_rule(text) for text in self.rules]
        return bool(declared) and all(rule and trait(rule) for rule in declared) and self.scores_follow

    @property
    def passes_on(self) -> bool:
        """Whether it returns its candidates with the scores that they came with, or returns none."""
        return self.kind in TEXT_KINDS or (self.always(lambda rule: rule.keeps_scores) and not self.distrust)


@dataclass(slots=True)
class ArgumentRecord:
    first: Argument
    sources: set[str]
    """The calls, ROOT among them, that could be its source in every trace."""
    always_default: bool = True
    varies: bool = False
    agreeing: int = 0


@dataclass(slots=True)
class PipelineProfile:
    """What the traces of one pipeline have shown so far."""

    operators: dict[str, OperatorRecord] = field(default_factory=dict)
    calls: set[str] = field(default_factory=set)
    searches: set[str] = field(default_factory=set)
    """Up to ENOUGH different ones."""
    graphs: set[Graph] = field(default_factory=set)
    signatures: dict[tuple[Graph, str], tuple[object, ...]] = field(default_factory=dict)
    irregular: set[str] = field(default_factory=set)
    """Calls whose number of lists, or names of arguments, vary between searches that made the same calls."""
    options: dict[tuple[Graph, Slot], frozenset[Flow | Glue]] = field(default_factory=dict)
    """The ways of making a list that explain it in every search with those calls."""
    misread: set[Slot] = field(default_factory=set)
    """Where some search does not bear the description out."""
    rescored: set[Slot] = field(default_factory=set)
    differing: set[int] = field(default_factory=set)
    """The fields in which lanes give one id different contents."""
    fits: dict[str | tuple[Slot, Glue], Fit] = field(default_factory=dict)
    """Of the operators that have no rule to go by, and of the untraced steps."""
    lengths: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The shortest and the longest output of each call."""
    arguments: dict[tuple[str, str], ArgumentRecord] = field(default_factory=dict)
    before: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The calls that had finished when a call started, in any search."""
    parents: dict[str, str] = field(default_factory=dict)
    size: int = field(default=0, compare=False)
    _stale: bool = False
    _shapes: dict[tuple[object, ...], int] = field(default_factory=dict, compare=False)
    _dataflows: Dataflows = field(default_factory=Dataflows, compare=False)

    def dataflow(self, trace: Trace) -> Dataflow:
        return self._dataflows.of(trace)

    def add(self, trace: Trace, learned: Sequence[Learned] = ()) -> None:
        root = trace.root
        if root is None or not trace.whole:
            return
        calls, dataflow, lengths = trace.calls, self.dataflow(trace), self.lengths
        self.size += 1
        if len(self.searches) < ENOUGH:
            self.searches.add(trace.query_id or trace.query or trace.id)
        # Most searches are wired exactly like an earlier one, and then have nothing new to say about the wiring.
        shape = (root.wiring.code, root.wiring.result, root.error is None, *[(c.name, c.wiring) for c in calls])
        times = self._shapes.get(shape, 0)
        if times < ENOUGH:
            if len(self._shapes) >= _REMEMBERED_SHAPES:
                self._shapes.clear()
            self._shapes[shape] = times + 1
            self._add_wiring(root, calls, dataflow)
        for call in calls:
            if call.output is not None:
                length, known = len(call.output.ids), lengths.get(call.name)
                if known is None or not known[0] <= length <= known[1]:
                    lengths[call.name] = (min(length, *known), max(length, *known)) if known else (length, length)
            if (call.wiring.rule or call.kind == "expand") and call.complete:
                self._add_lists(call, trace, learned)
        self.fit(trace, dataflow, first=times < ENOUGH)

    def fit(self, trace: Trace, dataflow: Dataflow | None = None, *, first: bool = True) -> None:
        """Hold the description, and all that is inferred, against a search."""
        if trace.root is None or not trace.whole or trace.imported:
            return
        dataflow, lists = dataflow or self.dataflow(trace), None
        for call in trace.calls:
            record = self.operators[call.operator]
            wanted = (
                (call.wiring.rule is None or record.distrust) and call.kind not in TEXT_KINDS and not record.encloses
            )
            wanted = wanted and not _is_formula(call, trace)
            if wanted and (call.received or call.kind == "retrieve") and call.complete:
                name, lists = call.operator, lists or Lists(trace)
                (self.fits.get(name) or self._new_fit(name, name, call.kind, record.traits)).add(lists.example(call))
        # A search that raised stopped early, so what it did is no other way of making a list.
        for slot, feed in dataflow.feeds.items() if trace.root.error is None else ():
            if first or not feed.certain or slot in self.misread:
                with contextlib.suppress(UnknownError):
                    self._add_feed(slot, feed, dataflow, lists := lists or Lists(trace))

    def _new_fit(self, key: str | tuple[Slot, Glue], name: str, kind: str, traits: description.Traits | None) -> Fit:
        fit = Fit(name, kind, traits)
        if len(self.fits) < _MOST_FITS:
            self.fits[key] = fit
        return fit

    def glue(self, slot: Slot, feed: Feed) -> Glue | None:
        """None if plain code makes the list."""
        return feed.recorded if slot in self.misread or not (feed.options or feed.glue) else feed.glue

    def _add_feed(self, slot: Slot, feed: Feed, dataflow: Dataflow, lists: Lists) -> None:
        ways: Sequence[Flow | Glue]
        if (glue := self.glue(slot, feed)) is None:
            ways = feed.options if feed.certain else lists.options(slot, feed)
            got, exact = (
                lists.slot(slot),
                not feed.certain and ways and not isinstance(ways[0], description.Independent),
            )
            if (
                exact
                and got
                and (got.scores or [None] * len(got.ids)) != lists.scores(ways[0], feed.frame)[: len(got.ids)]
            ):
                self.rescored.add(slot)
        else:
            example = lists.of_glue(slot, feed.frame, glue)
            known = {id for lane in lanes_of(example.call) for id in lane.ids}
            strange = glue is feed.glue and any(id in lists.ids for id in example.output.ids if id not in known)
            ways = [] if strange else [glue]
            if ways and glue.lanes:
                fit = self.fits.get((slot, glue)) or self._new_fit((slot, glue), example.call.name, GLUE, glue.traits)
                fit.add(example)
        if not ways:
            self.misread.add(slot)
            self._stale = True
        elif (key := (dataflow.graph, slot)) not in self.options or not self.options[key].issubset(ways):
            self.options[key] = self.options.get(key, frozenset(ways)).intersection(ways)

    def settle(self) -> bool:
        """Explain what is not yet. False if all the traces must go through `fit` again first."""
        for fit in self.fits.values():
            fit.settle()
        stale = self._stale or any(fit.stale for fit in self.fits.values())
        if self._stale:
            self.options = {key: ways for key, ways in self.options.items() if key[1] not in self.misread}
        self._stale = False
        for fit in self.fits.values():
            fit.stale = False
        return not stale

    def _add_wiring(self, root: Call, calls: Sequence[Call], dataflow: Dataflow) -> None:
        names, graph = [call.name for call in calls], dataflow.graph
        self.calls.update(names)
        self.differing.update(dataflow.description.differing if dataflow.description else ())
        if root.error is None:
            self.graphs.add(graph)
        for call in calls:
            self._add_operator(call)
            if traits := dataflow.traits.get(call.operator):
                record = self.operators[call.operator]
                record.traits = traits if record.traits in (None, traits) else traits | record.traits
        for call in (*calls, root):
            name, wiring = name_of(call), call.wiring
            self.before[name].update(names[: call.position if wiring.result and call is not root else wiring.after])
            if call is not root:
                parent = self.parents[name] = ROOT if wiring.parent == PIPELINE else names[wiring.parent]
                if parent:
                    self.operators[calls[wiring.parent].operator].encloses.add(call.operator)
                for argument in wiring.arguments:
                    self._add_argument(name, argument, names)
            for slot, edge in edges(call):
                if edge.match == "rescored":
                    self.rescored.add((name, slot))
                # Plain code does not look inside a candidate.
                feed = dataflow.feeds[name, slot]
                plain = bool(feed.options) and not feed.may_cut
                for source in dataflow.sources_of(feed) if plain else edge.sources:
                    readers = self.operators[calls[source].operator].readers
                    readers.add((ROOT if call is root else call.operator, "same" if plain else edge.match))
                    if call is root:  # The code that writes a prompt looks inside the candidates.
                        later = (other for other in calls[source + 1 :] if other.kind == "generate")
                        readers.update((other.operator, "untraced") for other in later if not other.received)
            signature = (len(wiring.inputs), *sorted(argument.name for argument in wiring.arguments))
            if call is not root and self.signatures.setdefault((graph, name), signature) != signature:
                self.irregular.add(name)

    def _add_operator(self, call: Call) -> None:
        wiring = call.wiring
        record = self.operators.setdefault(call.operator, OperatorRecord(call.kind))
        record.flags.update(wiring.flags)
        record.lanes = max(record.lanes, len(wiring.inputs))
        record.shapes_in.update(edge.shape for edge in wiring.inputs)
        if call.error is None and "unfinished" not in wiring.flags:
            record.shapes_out.add(wiring.shape)
        if wiring.rule is not None:
            record.rules.add(wiring.rule)
        for argument in wiring.arguments:
            record.arguments.setdefault(argument.name, argument.value if argument.faithful else None)
        if record.kind != call.kind:
            record.flags.add("mixed")

    def _add_argument(self, call: str, argument: Argument, names: list[str]) -> None:
        sources = {ROOT if source == PIPELINE else names[source] for source in argument.sources}
        record = self.arguments.setdefault((call, argument.name), ArgumentRecord(argument, sources))
        record.sources &= sources
        record.always_default &= argument.origin == "default"
        if argument.faithful:
            record.varies |= argument.value is None or argument.value != record.first.value
        else:
            record.varies |= record.first.faithful or argument.origin != "elsewhere" or argument.fresh is True
        # A process's first sight of an object shows nothing, unless it is the one that the others are compared with.
        record.agreeing = min(ENOUGH, record.agreeing + (argument.fresh is not None or not record.agreeing))

    def _add_lists(self, call: Call, trace: Trace, learned: Sequence[Learned]) -> None:
        record = self.operators[call.operator]
        if call.output is not None and call.kind == "expand":
            # An input is also returned in a longer form: as its parent, or with more text.
            given, returned, parents = call.given, set(call.output.ids), trace.parents
            kept = {id for id in given if id in returned or parents.get(id) in returned}
            if same_chunks([id for lane in call.received if lane for id in lane.ids], call.output.ids):
                kept = given
            record.returns_inputs &= kept == given
            record.returns_only_new &= not kept
        if call.wiring.rule is None or record.distrust is not None:
            return
        try:
            rule = recorded(call)
            record.scores_follow &= check(rule.among(trace.parents) if trace.documents else rule, call)
            if isinstance(rule, Predicate) and call.output and (record.thresholds or record.cuts):
                signs, cuts = could_go_by(joined(lanes_of(call)), call.output, rule.limit)
                record.thresholds, record.cuts = record.thresholds & signs, record.cuts and cuts
            if learned and rule.per_candidate:
                KnownScores.of(rule, call, learned)
            is_scorer = rule.per_candidate == "score"
            if (is_scorer or rule.is_fusion) and not record.rescores and call.output and call.output.ids:
                record.scored, record.rescores = is_scorer, has_new_scores(joined(lanes_of(call)), call.output)
        except ValueError as error:
            record.distrust = f"it fails its check on {_search_name(trace)}: {error}"
        except ContradictionError:
            record.distrust = f"live replays of {_search_name(trace)} treated one candidate in two ways"
        self._stale |= record.distrust is not None  # The right rule is still to be found.


def _is_formula(call: Call, trace: Trace) -> bool:
    """An engine's rescoring has no rule if it may read the lanes' scores, which its own input does not show."""
    return call.kind == "rerank" and call.wiring.parent != PIPELINE and trace.calls[call.wiring.parent].is_hybrid


def _search_name(trace: Trace) -> str:
    return f"trace {trace.id}" if trace.query_id is None else f"query {trace.query_id}"
