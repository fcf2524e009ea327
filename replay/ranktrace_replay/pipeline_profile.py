"""What all the selected traces of a pipeline show together.

One trace cannot tell a constant from a value computed from results, a copy from a cut that did not bite, or a fixed
graph from a branch. Many can. Memory depends on the pipeline's shape, not on the number of traces.

Each partition of the traces makes a profile of its own, and those merge in any order. Where the first sight of
something counts, its place among all the traces is kept with it. What needs the whole picture, such as whether an
inferred rule fits, is checked against the profile of an earlier pass, until a pass leaves nothing to check.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import and_, or_
from typing import NamedTuple, TypeVar

from ranktrace.internal import PIPELINE, POSITIONS, SCORES, TEXT_KINDS, TEXTS, Argument, Call, Flow, Trace, description
from ranktrace.rules import Predicate, Rule, from_json, has_new_scores, joined, lanes_of, recorded
from ranktrace_collector import Learned
from ranktrace_evaluation.chunks import same_chunks
from ranktrace_replay.dataflow import ROOT, Dataflow, Dataflows, Feed, Glue, Lists, Slot, UnknownError, edges, name_of
from ranktrace_replay.generators import lists_before_answer
from ranktrace_replay.inference.candidates import GLUE, could_go_by
from ranktrace_replay.inference.fit import Fit, Place
from ranktrace_replay.known_scores import ContradictionError, KnownScores
from ranktrace_replay.rule_table import check

ENOUGH = 10
"""Different searches that must agree before an argument counts as constant."""
_REMEMBERED_SHAPES, _MOST_FITS = 512, 512
WITHOUT_IDS = frozenset({POSITIONS, SCORES, TEXTS})
"""The shapes of lists that are recorded under the ids of another."""
Graph = frozenset[str]
"""The calls that a search made."""
FitKey = str | tuple[Slot, Glue]
K = TypeVar("K")
V = TypeVar("V")


def known_rule(text: str | None) -> Rule | None:
    """None also for a rule that this release does not know."""
    try:
        return from_json(text) if text else None
    except ValueError:
        return None


@dataclass(slots=True)
class OperatorRecord:
    kind: str
    place: Place = field(default=(0, 0), compare=False)
    """Of its first call."""
    flags: set[str] = field(default_factory=set)
    rules: set[str] = field(default_factory=set)
    first_arguments: dict[str, tuple[tuple[int, ...], str | None]] = field(default_factory=dict)
    """Where each was first seen, and its value there."""
    lanes: int = 0
    shapes_in: set[str] = field(default_factory=set)
    shapes_out: set[str] = field(default_factory=set)
    readers: set[tuple[str, str]] = field(default_factory=set)
    """The operators that its output went to, and how it matched."""
    encloses: set[str] = field(default_factory=set)
    failure: tuple[Place, str] | None = None
    """The first call that did not follow its rule, and how."""
    scores_follow: bool = True
    rescores: bool = False
    """Some call returned a score that did not come in."""
    scored: bool = False
    returns_inputs: bool = True
    returns_only_new: bool = True
    codes: dict[description.Traits, int] = field(default_factory=dict)
    """What was read of each form of its code, with the place of the first search that ran it."""
    thresholds: set[int] = field(default_factory=lambda: {1, -1})
    cuts: bool = True
    """For a predicate: the signs of the thresholds that would give all its verdicts, and whether cuts would."""

    def merged(self, other: OperatorRecord) -> OperatorRecord:
        place, kind = min((self.place, self.kind), (other.place, other.kind))
        arguments = _merged(self.first_arguments, other.first_arguments, lambda *both: min(both, key=lambda a: a[0]))
        return OperatorRecord(
            kind=kind,
            place=place,
            flags=self.flags | other.flags | ({"mixed"} if self.kind != other.kind else set()),
            rules=self.rules | other.rules,
            first_arguments=dict(sorted(arguments.items(), key=lambda item: item[1][0])),
            lanes=max(self.lanes, other.lanes),
            shapes_in=self.shapes_in | other.shapes_in,
            shapes_out=self.shapes_out | other.shapes_out,
            readers=self.readers | other.readers,
            encloses=self.encloses | other.encloses,
            failure=min(filter(None, (self.failure, other.failure)), default=None),
            scores_follow=self.scores_follow and other.scores_follow,
            rescores=self.rescores or other.rescores,
            scored=self.scored or other.scored,
            returns_inputs=self.returns_inputs and other.returns_inputs,
            returns_only_new=self.returns_only_new and other.returns_only_new,
            codes=dict(sorted(_merged(self.codes, other.codes, min).items(), key=lambda item: item[1])),
            thresholds=self.thresholds & other.thresholds,
            cuts=self.cuts and other.cuts,
        )

    @property
    def arguments(self) -> dict[str, str | None]:
        """The first value seen of each, as JSON."""
        return {name: value for name, (_, value) in self.first_arguments.items()}

    @property
    def distrust(self) -> str | None:
        """Why its rule is not to be trusted."""
        return self.failure[1] if self.failure else None

    @property
    def traits(self) -> description.Traits | None:
        """Of all the forms of its code, the latest first."""
        return reduce(or_, reversed(self.codes)) if self.codes else None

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
    always_default: bool
    varies: bool
    compared: int
    """The calls, up to ENOUGH, in which it could be compared with its value in an earlier one."""
    place: int = field(compare=False)
    """Of the search that had `first`."""

    @classmethod
    def of(cls, argument: Argument, names: Sequence[str], place: int) -> ArgumentRecord:
        sources = {ROOT if source == PIPELINE else names[source] for source in argument.sources}
        varies = argument.value is None if argument.faithful else argument.origin != "elsewhere" or argument.fresh
        return cls(argument, sources, argument.origin == "default", bool(varies), argument.fresh is not None, place)

    def merged(self, other: ArgumentRecord) -> ArgumentRecord:
        one, two, earlier = self.first, other.first, self if self.place <= other.place else other
        differ = one.faithful != two.faithful or (one.faithful and one.value != two.value)
        return ArgumentRecord(
            earlier.first,
            self.sources & other.sources,
            self.always_default and other.always_default,
            self.varies or other.varies or differ,
            min(ENOUGH, self.compared + other.compared),
            earlier.place,
        )

    @property
    def agreeing(self) -> int:
        # A process's first sight of an object shows nothing, unless it is the one that the others are compared with.
        return self.compared + (self.first.fresh is None)


class _Unsettled(NamedTuple):
    """What has to be fitted in every search that is wired in one way."""

    calls: list[tuple[int, str, OperatorRecord]]
    """Each with its position, its operator, and what is assumed of that."""
    feeds: list[tuple[Slot, Feed]]

    @classmethod
    def of(cls, calls: Sequence[Call], dataflow: Dataflow, assumed: PipelineProfile) -> _Unsettled:
        found = []
        for call in calls:
            record = assumed.operators.get(call.operator, _UNSEEN)
            wanted = (call.wiring.rule is None or record.failure) and call.kind not in TEXT_KINDS
            if wanted and not record.encloses and (call.received or call.kind == "retrieve"):
                found.append((call.position, call.operator, record))
        feeds = [(slot, feed) for slot, feed in dataflow.feeds.items() if not feed.certain or slot in assumed.misread]
        return cls(found, feeds)


@dataclass(slots=True)
class PipelineProfile:
    """What some traces of one pipeline show. A trace's place is its number among all that are selected."""

    operators: dict[str, OperatorRecord] = field(default_factory=dict)
    calls: set[str] = field(default_factory=set)
    searches: set[str] = field(default_factory=set, compare=False)
    """Up to ENOUGH different ones."""
    graphs: set[Graph] = field(default_factory=set)
    signatures: dict[tuple[Graph, str], tuple[object, ...]] = field(default_factory=dict)
    irregular: set[str] = field(default_factory=set)
    """Calls whose number of lists, or names of arguments, vary between searches that made the same calls."""
    options: dict[tuple[tuple[Graph, frozenset[str]], Slot], frozenset[Flow | Glue]] = field(default_factory=dict)
    """The ways of making a list that explain it in all the searches with the same `Dataflow.peers`."""
    misread: set[Slot] = field(default_factory=set)
    """Where some search does not bear the description out."""
    rescored: set[Slot] = field(default_factory=set)
    differing: set[int] = field(default_factory=set)
    """The fields in which lanes give one id different contents."""
    fits: dict[FitKey, Fit] = field(default_factory=dict)
    """Of the operators that have no rule to go by, and of the untraced steps."""
    lengths: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The shortest and the longest output of each call."""
    arguments: dict[tuple[str, str], ArgumentRecord] = field(default_factory=dict)
    before: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The calls that had finished when a call started, in any search."""
    parents: dict[str, str] = field(default_factory=dict)
    is_final: dict[str, bool] = field(default_factory=dict)
    """For each of `lists_before_answer`: whether every search that generated an answer had it as its final ranking."""
    size: int = field(default=0, compare=False)
    _shapes: dict[tuple[object, ...], int] = field(default_factory=dict, compare=False)
    _dataflows: Dataflows = field(default_factory=Dataflows, compare=False)
    _usual: tuple[object, ...] = field(default=(), compare=False)
    _unsettled: dict[Dataflow, _Unsettled] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, trace: Trace) -> PipelineProfile:
        """All that one search shows."""
        (profile := cls()).add(trace)
        while True:
            assumed, profile = profile, profile.unfitted()
            profile.fit(trace, 0, assumed)
            if profile.settle(assumed):
                return profile

    def dataflow(self, trace: Trace) -> Dataflow:
        return self._dataflows.of(trace)

    def add(
        self, trace: Trace, learned: Sequence[Learned] = (), place: int = 0, assumed: PipelineProfile | None = None
    ) -> None:
        """Traces come in the order of their places. With `assumed`, this does the work of `fit` too."""
        root = trace.root
        if root is None or not trace.whole:
            return
        calls, dataflow, lengths = trace.calls, self.dataflow(trace), self.lengths
        self.size += 1
        if len(self.searches) < ENOUGH:
            self.searches.add(trace.query_id or trace.query or trace.id)
        # Most searches are wired exactly like an earlier one, and then have nothing new to say about the wiring.
        shape = (dataflow, root.error is None, *[call.wiring for call in calls])
        if shape != self._usual:  # Comparing is far quicker than hashing.
            if (times := self._shapes.get(shape, 0)) >= ENOUGH:
                self._usual = shape
            else:
                if len(self._shapes) >= _REMEMBERED_SHAPES:
                    self._shapes.clear()
                self._shapes[shape] = times + 1
                self._add_wiring(root, calls, dataflow, place)
        for call in calls:
            if (output := call.output) is not None:
                length, known = len(output.ids), lengths.get(call.name)
                if known is None or not known[0] <= length <= known[1]:
                    lengths[call.name] = (min(length, *known), max(length, *known)) if known else (length, length)
            if (call.wiring.rule or call.kind == "expand") and call.complete:
                self._add_lists(call, trace, learned, place)
        if calls and calls[-1].kind in TEXT_KINDS and root.output is not None:
            for which, ranking in lists_before_answer(trace).items():
                same = ranking is not None and ranking.ids == root.output.ids
                self.is_final[which] = self.is_final.get(which, True) and same
        if assumed is not None:
            self.fit(trace, place, assumed, dataflow)

    def fit(self, trace: Trace, place: int, assumed: PipelineProfile, dataflow: Dataflow | None = None) -> None:
        """Hold the description, and all that an earlier pass inferred, against a search."""
        if trace.root is None or not trace.whole or trace.imported:
            return
        dataflow, lists = dataflow or self.dataflow(trace), Lists(trace)
        if first := dataflow not in self._unsettled:
            if len(self._unsettled) >= _REMEMBERED_SHAPES:
                self._unsettled.clear()
            self._unsettled[dataflow] = _Unsettled.of(trace.calls, dataflow, assumed)
        calls, feeds = self._unsettled[dataflow]
        for position, name, record in calls:
            if (call := trace.calls[position]).complete and not _is_formula(call, trace):
                at = (place, position)
                fit = self.fits.get(name) or self._new_fit(name, Fit(name, record.kind, record.traits, place=at))
                fit.add(lists.example(call), at, assumed.fits.get(name))
        # A search that raised stopped early, so what it did is no other way of making a list.
        if trace.root.error is None:
            for slot, feed in dataflow.feeds.items() if first else feeds:
                with contextlib.suppress(UnknownError):
                    self._add_feed(slot, feed, dataflow, lists, place, assumed)

    def _new_fit(self, key: FitKey, fit: Fit) -> Fit:
        self.fits[key] = fit
        self._limit_fits()
        return fit

    def _limit_fits(self) -> None:
        while len(self.fits) > _MOST_FITS:
            del self.fits[max(self.fits, key=_precedence)]

    def merged(self, other: PipelineProfile) -> PipelineProfile:
        """With that of other traces in the same pass. Neither is changed."""
        operators = _merged(self.operators, other.operators, OperatorRecord.merged)
        unlike = {key[1] for key, each in self.signatures.items() if other.signatures.get(key, each) != each}
        both = PipelineProfile(
            operators=dict(sorted(operators.items(), key=lambda item: item[1].place)),
            calls=self.calls | other.calls,
            searches=set(sorted(self.searches | other.searches)[:ENOUGH]),
            graphs=self.graphs | other.graphs,
            signatures=_merged(self.signatures, other.signatures, min),
            irregular=self.irregular | other.irregular | unlike,
            options=_merged(self.options, other.options, and_),
            misread=self.misread | other.misread,
            rescored=self.rescored | other.rescored,
            differing=self.differing | other.differing,
            fits=_merged(self.fits, other.fits, Fit.merged),
            lengths=_merged(self.lengths, other.lengths, lambda a, b: (min(a[0], b[0]), max(a[1], b[1]))),
            arguments=_merged(self.arguments, other.arguments, ArgumentRecord.merged),
            before=defaultdict(set, _merged(self.before, other.before, or_)),
            parents=_merged(self.parents, other.parents, min),
            is_final=_merged(self.is_final, other.is_final, and_),
            size=self.size + other.size,
        )
        both._limit_fits()
        return both

    def unfitted(self) -> PipelineProfile:
        """Without what another pass through `fit` works out anew."""
        return replace(self, options={}, fits={}).merged(PipelineProfile())

    def settle(self, assumed: PipelineProfile) -> bool:
        """Once a pass is merged, explain what is not yet. False if all the traces must go through `fit` again."""
        newly_distrusted = (
            r.failure and not assumed.operators.get(n, _UNSEEN).failure for n, r in self.operators.items()
        )
        settled = self.misread <= assumed.misread and not any(newly_distrusted)
        self.misread, self.rescored = self.misread | assumed.misread, self.rescored | assumed.rescored
        fits, self.fits = self.fits, {}
        for key in sorted(fits, key=lambda key: (fits[key].place, _precedence(key))):
            fit = fits[key]
            if isinstance(key, str):
                # It may have arrived since the operators were listed.
                if (record := self.operators.get(key)) is None or record.encloses:
                    continue
                if (fit.kind, fit.traits) != (record.kind, record.traits):
                    settled = False
                    continue
            settled &= fit.settle(assumed.fits.get(key))
            self.fits[key] = fit
        # In one order, since the first that is in doubt is the one that an answer names.
        self.arguments = dict(sorted(self.arguments.items(), key=self._argument_place))
        return settled

    def _argument_place(self, item: tuple[tuple[str, str], ArgumentRecord]) -> tuple[object, ...]:
        (call, name), record = item
        return record.place, self.operators[call.partition("#")[0]].first_arguments[name][0], call

    def adds_to(self, assumed: PipelineProfile) -> bool:
        """Whether, part of the way through a pass, it has shown something new."""
        return not assumed.merged(self).says_the_same(assumed)

    def says_the_same(self, other: PipelineProfile) -> bool:
        """Whether each production search would get the same answer from both."""

        def counts(profile: PipelineProfile) -> tuple[object, ...]:
            samples = {key: len(fit.sample) for key, fit in profile.fits.items()}
            return min(profile.size, ENOUGH), len(profile.searches), samples

        return self == other and counts(self) == counts(other)

    def glue(self, slot: Slot, feed: Feed) -> Glue | None:
        """None if plain code makes the list."""
        return feed.recorded if slot in self.misread or not (feed.options or feed.glue) else feed.glue

    def _add_feed(
        self, slot: Slot, feed: Feed, dataflow: Dataflow, lists: Lists, place: int, assumed: PipelineProfile
    ) -> None:
        ways: Sequence[Flow | Glue]
        if (glue := assumed.glue(slot, feed)) is None:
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
                of, at = (slot, glue), (place, len(dataflow.graph))
                fit = self.fits.get(of) or self._new_fit(of, Fit(example.call.name, GLUE, glue.traits, place=at))
                fit.add(example, at, assumed.fits.get(of))
        if not ways:
            self.misread.add(slot)
        elif (key := (dataflow.peers, slot)) not in self.options or not self.options[key].issubset(ways):
            self.options[key] = self.options.get(key, frozenset(ways)).intersection(ways)

    def _add_wiring(self, root: Call, calls: Sequence[Call], dataflow: Dataflow, place: int) -> None:
        names, graph = [call.name for call in calls], dataflow.graph
        self.calls.update(names)
        self.differing.update(dataflow.description.differing if dataflow.description else ())
        if root.error is None:
            self.graphs.add(graph)
        for call in calls:
            self._add_operator(call, place)
            if traits := dataflow.traits.get(call.operator):
                self.operators[call.operator].codes.setdefault(traits, place)
        for call in (*calls, root):
            name, wiring = name_of(call), call.wiring
            self.before[name].update(names[: call.position if wiring.result and call is not root else wiring.after])
            if call is not root:
                parent = ROOT if wiring.parent == PIPELINE else names[wiring.parent]
                self.parents[name] = min(parent, self.parents.get(name, parent))
                if parent:
                    self.operators[calls[wiring.parent].operator].encloses.add(call.operator)
                for argument in wiring.arguments:
                    new, old = ArgumentRecord.of(argument, names, place), self.arguments.get((name, argument.name))
                    self.arguments[name, argument.name] = old.merged(new) if old else new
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
            if call is not root and (known := self.signatures.setdefault((graph, name), signature)) != signature:
                self.signatures[graph, name] = min(known, signature)
                self.irregular.add(name)

    def _add_operator(self, call: Call, place: int) -> None:
        wiring = call.wiring
        if (record := self.operators.get(call.operator)) is None:
            record = self.operators[call.operator] = OperatorRecord(call.kind, (place, call.position))
        record.flags.update(wiring.flags)
        record.lanes = max(record.lanes, len(wiring.inputs))
        record.shapes_in.update(edge.shape for edge in wiring.inputs)
        if call.error is None and "unfinished" not in wiring.flags:
            record.shapes_out.add(wiring.shape)
        if wiring.rule is not None:
            record.rules.add(wiring.rule)
        for at, argument in enumerate(wiring.arguments):
            value = argument.value if argument.faithful else None
            record.first_arguments.setdefault(argument.name, ((place, call.position, at), value))
        if record.kind != call.kind:
            record.flags.add("mixed")

    def _add_lists(self, call: Call, trace: Trace, learned: Sequence[Learned], place: int) -> None:
        record = self.operators[call.operator]
        if call.kind == "expand" and call.output is not None:
            # An input is also returned in a longer form: as its parent, or with more text.
            given, returned, parents = call.given, set(call.output.ids), trace.parents
            kept = {id for id in given if id in returned or parents.get(id) in returned}
            if same_chunks([id for lane in call.received if lane for id in lane.ids], call.output.ids):
                kept = given
            record.returns_inputs &= kept == given
            record.returns_only_new &= not kept
        if call.wiring.rule is None:
            return
        try:
            rule = recorded(call)
            record.scores_follow &= check(rule.among(trace.parents) if trace.documents else rule, call)
            if (record.thresholds or record.cuts) and isinstance(rule, Predicate) and call.output:
                signs, cuts = could_go_by(joined(lanes_of(call)), call.output, rule.limit)
                record.thresholds, record.cuts = record.thresholds & signs, record.cuts and cuts
            if learned and rule.per_candidate:
                KnownScores.of(rule, call, learned)
            is_scorer = rule.per_candidate == "score"
            if (is_scorer or rule.is_fusion) and call.output and call.output.ids:
                record.scored |= is_scorer
                record.rescores = record.rescores or has_new_scores(joined(lanes_of(call)), call.output)
            return
        except ValueError as error:
            how = f"it fails its check on {_search_name(trace)}: {error}"
        except ContradictionError:
            how = f"live replays of {_search_name(trace)} gave one candidate two different scores or decisions"
        record.failure = record.failure or ((place, call.position), how)


_UNSEEN = OperatorRecord("")
"""For an operator that the last pass did not meet."""


def _merged(one: Mapping[K, V], other: Mapping[K, V], both: Callable[[V, V], V]) -> dict[K, V]:
    return {**one, **{key: both(one[key], value) if key in one else value for key, value in other.items()}}


@lru_cache(maxsize=2 * _MOST_FITS)
def _precedence(key: FitKey) -> tuple[bool, str]:
    """An order that every partition agrees on, with the operators first."""
    return not isinstance(key, str), repr(key)


def _is_formula(call: Call, trace: Trace) -> bool:
    """An engine's rescoring has no rule if it may read the lanes' scores, which its own input does not show."""
    return call.kind == "rerank" and call.wiring.parent != PIPELINE and trace.calls[call.wiring.parent].is_hybrid


def _search_name(trace: Trace) -> str:
    return f"trace {trace.id}" if trace.query_id is None else f"query {trace.query_id}"
