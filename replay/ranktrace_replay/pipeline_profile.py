"""What all the selected traces of a pipeline show together, and so what replay may rely on.

One trace cannot tell a constant from a value computed from results, a copy from a cut that did not bite, or a fixed
graph from a branch. Many can. Memory depends on the pipeline's shape, not on the number of traces.
"""

from __future__ import annotations

import contextlib
import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace import rules
from ranktrace.internal import PIPELINE, POSITIONS, SCORES, TEXT_KINDS, TEXTS, Argument, Call, Flow, Trace, description
from ranktrace.rules import Predicate, Rule, from_json, has_new_scores, joined, lanes_of, recorded
from ranktrace_collector import Learned
from ranktrace_replay.dataflow import ROOT, Dataflow, Feed, Glue, Lists, Slot, UnknownError, edges, name_of
from ranktrace_replay.inference.candidates import GLUE, could_go_by, reads_of
from ranktrace_replay.inference.explanation import Explanation
from ranktrace_replay.inference.fit import Fit
from ranktrace_replay.rule_table import ContradictionError, KnownScores, check

ENOUGH = 10
"""Different searches that must agree before an argument counts as constant."""
PASSES = 3
"""Searches on which live runs must bear an inference out, in the way that a change relies on it."""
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
    _dataflows: dict[tuple[object, ...], Dataflow] = field(default_factory=dict, compare=False)

    def dataflow(self, trace: Trace) -> Dataflow:
        assert trace.root is not None
        calls = [(c.name, c.wiring[:3], c.wiring.result, c.error is None, c.output is None) for c in trace.calls]
        key = (trace.root.wiring.code, trace.root.wiring.result, *calls)
        if (found := self._dataflows.get(key)) is None:
            if len(self._dataflows) >= _REMEMBERED_SHAPES:
                self._dataflows.clear()
            found = self._dataflows[key] = Dataflow(trace)
        return found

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
            given = call.given
            record.returns_inputs &= given.issubset(call.output.ids)
            record.returns_only_new &= given.isdisjoint(call.output.ids)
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


def _search_name(trace: Trace) -> str:
    return f"trace {trace.id}" if trace.query_id is None else f"query {trace.query_id}"


class Assumption(NamedTuple):
    """Something that no record can prove."""

    kind: str
    """Declared: `rule`. In doubt until tested: `inferred`, `glue`, `branch`, `escape`, `code`, `argument`, `shape`,
    `contents`.
    Only ever withdrawn: `explanation`, `copy`, `pure`, `outcome`. Of a live replay: `reuse`, `stand_in`."""
    name: str = ""
    """Of the operator or call."""
    detail: str = ""
    """The argument, the slot, or the place in the code."""


class Test(NamedTuple):
    """What a live run must bear out before an assumption is relied on."""

    checksum: int
    """Of the code."""
    assumption: Assumption
    way: str
    """How the change moves what the assumption is about, such as `longer` or `scores`."""


class Removal(enum.Enum):
    """What a removed operator returns. Both engines go by this."""

    NOTHING = enum.auto()
    QUERY = enum.auto()
    INPUTS = enum.auto()
    BYPASS = enum.auto()


class Facts:
    """What a profile lets replay rely on, less the assumptions that live runs have withdrawn."""

    def __init__(
        self,
        profile: PipelineProfile,
        withdrawn: Mapping[Assumption, str] | None = None,
        passed: Mapping[Test, frozenset[str]] | None = None,
        run: str | None = None,
    ) -> None:
        """`passed` has the traces on which each test was. `run` is None for production traces."""
        self.profile, self.passed, self.run = profile, passed or {}, run
        self.reasons: dict[object, str] = {}
        self.verdicts: dict[Test, bool] = {}
        """These two keep what was worked out for one search, for the next."""
        self.operators = profile.operators
        self.withdrawn = withdrawn = withdrawn or {}
        self.distrust: dict[str, str] = {}
        """By operator: why its rule is not to be trusted."""
        for name, record in profile.operators.items():
            echoes = (
                "it only ever returns the scores that it was given" if record.scored and not record.rescores else None
            )
            if reason := withdrawn.get(Assumption("rule", name)) or record.distrust or echoes:
                self.distrust[name] = reason
        self.hidden: dict[str, str] = {}
        """Calls that may depend on everything that finished before them, with why and the remedy."""
        self.barred: dict[str, str] = {}
        """Those of them that still may, whatever their code seems to say."""
        self._settle_arguments()
        self.deciders: dict[str, dict[str, str]] = {}
        """By enclosing call: the calls whose results may decide what else runs, each with one call that they may."""
        self._settle_branches()
        self.chosen = {key for key, ways in profile.options.items() if not ways}
        """Slots that got one list in some searches and another in others, though the same calls were made."""
        self._declared: dict[str, Explanation] = {}
        self.writers = {name for name, record in self.operators.items() if record.lanes and self._may_write(name)}
        """Operators that may write new scores on the very candidates that they are given."""
        self.misfits: dict[str, str] = {}
        """By operator: why its callers could not use a plain list of what its removal leaves."""
        self.removals = {name: self._removal(name, record) for name, record in profile.operators.items()}

    def with_findings(self, broken: Mapping[Assumption, str], passed: Mapping[Test, frozenset[str]]) -> Facts:
        return Facts(self.profile, {**self.withdrawn, **broken}, {**self.passed, **passed}, self.run)

    def _may_write(self, operator: str) -> bool:
        traits = self.operators[operator].traits
        if traits is not None and "opaque" not in traits.marks:
            return "in_place" in traits.marks
        return not self._passes_on(operator)

    def _passes_on(self, operator: str) -> bool:
        record, fit = self.operators[operator], self.profile.fits.get(operator)
        if record.rules or fit is None or not (found := fit.explanations):
            return record.passes_on
        return all(each.scores_follow and all(stage.keeps_scores for stage in each.stages) for each in found)

    def _settle_arguments(self) -> None:
        profile = self.profile
        for (call, name), record in profile.arguments.items():
            remedy = "compute it in a traced operator, or pass it to the pipeline"
            if reason := self.withdrawn.get(Assumption("argument", call, name)):
                self.barred[call] = f"its argument `{name}` {reason}"
            elif record.always_default or record.sources:
                continue
            elif record.varies:
                self.hidden[call] = f"its argument `{name}` comes from untraced code and varies; {remedy}"
            elif min(record.agreeing, len(profile.searches)) < ENOUGH:
                self.hidden[call] = (
                    f"its argument `{name}` comes from untraced code, and fewer than {ENOUGH} searches cannot show "
                    "that it is constant; record more, or make it the argument's default"
                )
        for call in profile.calls:
            flags = self.operators[call.partition("#")[0]].flags
            if reason := self.withdrawn.get(Assumption("pure", call)):
                self.barred[call] = f"it {reason}"
            elif "undeclared" in flags and "step" in flags:
                self.barred[call] = (
                    "it is a block that declares nothing it reads; give it query=, inputs= or arguments="
                )
            elif "undeclared" in flags:
                self.barred[call] = "it is defined inside the search, and can read its results; define it outside"
            elif call in profile.irregular:
                self.hidden[call] = "the lists or arguments that it is given differ in number from search to search"
        self.hidden |= self.barred

    def _settle_branches(self) -> None:
        profile = self.profile
        always = frozenset.intersection(*profile.graphs) if profile.graphs else frozenset()
        for call in sorted(frozenset().union(*profile.graphs) - always):
            deciders = self.deciders.setdefault(profile.parents[call], {})
            for earlier in profile.before[call]:
                deciders.setdefault(earlier, f"whether {call} runs, which differs from search to search")

    def declared(self, operator: str, text: str) -> Explanation:
        """Raises ValueError for a rule that this release does not know."""
        if (found := self._declared.get(operator + text)) is None:
            record, rule = self.operators[operator], from_json(text)
            reads = frozenset[str]()
            if isinstance(rule, Predicate):
                reads = reads_of(record.traits, bool(record.thresholds), record.cuts)
                reads |= (
                    {"position"} if record.traits and {"accumulates", "dedupes"} & {*record.traits.marks} else set()
                )
            elif rule.per_candidate and record.traits:
                reads = reads_of(description.Traits(record.traits.marks), False, False)
            found = self._declared[operator + text] = Explanation((rule,), None, None, record.scores_follow, reads)
        return found

    def standing(self, fit: Fit, explanations: Iterable[Explanation]) -> Iterator[Explanation]:
        """Those that no live run has refuted."""
        return (each for each in explanations if Assumption("explanation", fit.name, each.key) not in self.withdrawn)

    def _removal(self, name: str, record: OperatorRecord) -> Removal | str:
        remedy = f"give {name} a bypass= function, and use --live"
        if "bypass" in record.flags:
            return Removal.BYPASS
        if "mixed" in record.flags:
            return f"operators of different kinds are named {name}; give each its own name="
        if record.kind in ("route", "generate"):
            return f"nothing can stand in for a {record.kind} operator; {remedy}"
        if record.kind == "rewrite":
            text = record.shapes_out <= {"text"}
            if not text:
                self.misfits[name] = f"{name} does not return one text, so its query cannot stand in; {remedy}"
            return Removal.QUERY
        containers = {shape.partition(":")[0] for shape in record.shapes_out}
        if record.kind == "expand" and record.lanes and record.returns_only_new and record.returns_inputs:
            return f"{name} was never seen with a candidate, so whether it returns its inputs is unknown; {remedy}"
        if record.kind == "retrieve" or (record.kind == "expand" and record.returns_only_new):
            plain = containers <= {"list"} or containers == {"map"}
            if not plain:
                self.misfits[name] = f"there is no empty form of what {name} returns; {remedy}"
            return Removal.NOTHING
        if record.kind == "expand" and not record.returns_inputs:
            return f"{name} returns some of its inputs and not others, so its removal has no one meaning; {remedy}"
        if not record.lanes:
            return f"{name} was given no list of candidates that could stand in for its output; {remedy}"
        if misfit := self._misfit(name, record, remedy):
            self.misfits[name] = misfit
        return Removal.INPUTS

    def _misfit(self, name: str, record: OperatorRecord, remedy: str) -> str | None:
        if record.shapes_out & {POSITIONS, SCORES}:
            return (
                f"{name} answers with positions or scores, so its inputs cannot stand in for its output; give {name} "
                "a bypass= function that answers in the same form and leaves its input as it is, and use --live"
            )
        if (record.shapes_in | record.shapes_out) & {TEXTS}:
            return f"{name} works on the candidates' texts, so its inputs may not stand in for its output; {remedy}"
        if _stands_in(record.shapes_in, record.shapes_out) or self._shape_is_free(name, set()):
            return None
        given, returned = (
            " or ".join(sorted(_items(s))) or "nothing readable" for s in (record.shapes_in, record.shapes_out)
        )
        return f"{name} takes {given} and returns {returned}, so its inputs cannot stand in for its output; {remedy}"

    def _shape_is_free(self, name: str, seen: set[str]) -> bool:
        """Whether nothing that looks inside a candidate ever gets this operator's output."""
        record = self.operators[name]
        if name in seen or not record.readers or any(not s.startswith("list:") for s in record.shapes_in):
            return False
        for reader, match in record.readers:
            if match != "same":
                return False
            if reader != ROOT:
                cutter = self.operators[reader]
                if not (cutter.always(lambda rule: rule.is_cut) and _stands_in(cutter.shapes_in, cutter.shapes_out)):
                    return False
                if not self._shape_is_free(reader, seen | {name}):
                    return False
        return True

    def rule(self, operator: str) -> Rule | None:
        """Its declared rule, else the likeliest that fits the record. Parameters may stand for its arguments."""
        record, fit = self.operators[operator], self.profile.fits.get(operator)
        if record.rules or fit is None or (found := next(self.standing(fit, fit.explanations), None)) is None:
            return record.rule
        is_one = len(found.stages) == 1 and found.lanes is None and found.head is None
        return found.main if is_one and type(found.main).__name__ in rules.__all__ else None

    def protected(self, name: str) -> bool:
        """Whether the operator, or one inside it, is marked `required`."""
        pending, seen = [name], set()
        while pending:
            seen.add(current := pending.pop())
            if "required" in self.operators[current].flags:
                return True
            pending += self.operators[current].encloses - seen
        return False


def _items(shapes: Iterable[str]) -> set[str]:
    return {shape.partition(":")[2] for shape in shapes} - {""}


def _stands_in(given: set[str], returned: set[str]) -> bool:
    containers = {shape.partition(":")[0] for shape in given | returned}
    return containers in ({"list"}, {"map"}) and (not _items(returned) or _items(given) <= _items(returned))
