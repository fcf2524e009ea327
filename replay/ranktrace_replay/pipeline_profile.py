"""What all the selected traces of a pipeline show together, and so what replay may rely on.

One trace cannot tell a constant from a value computed from results, a copy from a cut that did not bite, or a fixed
graph from a branch. Many can. Memory depends on the pipeline's shape, not on the number of traces.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from ranktrace.internal import PIPELINE, POSITIONS, SCORES, TEXT_KINDS, TEXTS, Argument, Call, Input, Trace
from ranktrace.rules import Rule, from_json, has_new_scores, joined, lanes_of, recorded
from ranktrace_collector import Learned
from ranktrace_replay.rule_table import ContradictionError, KnownScores, check

ENOUGH = 10
"""Different searches that must agree before an argument counts as constant."""
ROOT = ""
"""The pipeline's name among its calls."""
RESULT = -1
"""The slot of the list that a call returns from the operators inside it."""
_REMEMBERED_SHAPES = 512
WITHOUT_IDS = frozenset({POSITIONS, SCORES, TEXTS})
"""The shapes of lists that are recorded under the ids of another."""

Slot = tuple[str, int]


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
    graphs: dict[frozenset[str], dict[Slot, frozenset[str]]] = field(default_factory=dict)
    """For each set of calls that a search made: the calls that could feed each slot in every such search."""
    signatures: dict[tuple[frozenset[str], str], tuple[object, ...]] = field(default_factory=dict)
    irregular: set[str] = field(default_factory=set)
    """Calls whose number of lists, or names of arguments, vary between searches that made the same calls."""
    untraced: set[Slot] = field(default_factory=set)
    copied: set[Slot] = field(default_factory=set)
    rescored: set[Slot] = field(default_factory=set)
    longest: dict[Slot, int] = field(default_factory=lambda: defaultdict(int))
    arguments: dict[tuple[str, str], ArgumentRecord] = field(default_factory=dict)
    before: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The calls that had finished when a call started, in any search."""
    parents: dict[str, str] = field(default_factory=dict)
    _shapes: dict[tuple[object, ...], int] = field(default_factory=dict, compare=False)

    def add(self, trace: Trace, learned: Sequence[Learned] = ()) -> None:
        root = trace.root
        if root is None or not trace.whole:
            return
        calls = trace.calls
        if len(self.searches) < ENOUGH:
            self.searches.add(trace.query_id or trace.query or trace.id)
        # Most searches are wired exactly like an earlier one, and then have nothing new to say about the wiring.
        shape = (root.wiring.result, root.error is None, *[(call.name, call.wiring) for call in calls])
        times = self._shapes.get(shape, 0)
        if times < ENOUGH:
            if len(self._shapes) >= _REMEMBERED_SHAPES:
                self._shapes.clear()
            self._shapes[shape] = times + 1
            self._add_wiring(root, calls)
        longest = self.longest
        for call in (*calls, root):
            name = ROOT if call is root else call.name
            for slot, ranking in enumerate(call.received):
                if ranking is not None and len(ranking.ids) > longest[name, slot]:
                    longest[name, slot] = len(ranking.ids)
            if call.wiring.result and call.output is not None and len(call.output.ids) > longest[name, RESULT]:
                longest[name, RESULT] = len(call.output.ids)
            if call is not root and (call.wiring.rule or call.kind == "expand") and call.complete:
                self._add_lists(call, trace, learned)

    def _add_wiring(self, root: Call, calls: Sequence[Call]) -> None:
        names = [call.name for call in calls]
        graph = frozenset(names)
        self.calls.update(names)
        for call in calls:
            self._add_operator(call)
        for call in (*calls, root):
            name = ROOT if call is root else call.name
            wiring = call.wiring
            self.before[name].update(names[: call.position if wiring.result and call is not root else wiring.after])
            if call is not root:
                parent = self.parents[name] = ROOT if wiring.parent == PIPELINE else names[wiring.parent]
                if parent:
                    self.operators[calls[wiring.parent].operator].encloses.add(call.operator)
                for argument in wiring.arguments:
                    self._add_argument(name, argument, names)
            # A search that raised stopped early; that is no other graph.
            feeds = self.graphs.setdefault(graph, {}) if root.error is None else {}
            for slot, edge in edges(call):
                self._add_edge((name, slot), edge, feeds, names)
                for source in edge.sources:
                    readers = self.operators[calls[source].operator].readers
                    readers.add((ROOT if call is root else call.operator, edge.match))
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

    def _add_edge(self, slot: Slot, edge: Input, feeds: dict[Slot, frozenset[str]], names: list[str]) -> None:
        sources = frozenset(names[source] for source in edge.sources)
        feeds[slot] = feeds.get(slot, sources) & sources
        if not sources:
            self.untraced.add(slot)
        elif edge.match in ("copy", "rescored"):
            self.copied.add(slot)
            if edge.match == "rescored":
                self.rescored.add(slot)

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
            record.scores_follow &= check(rule, call)
            if learned and rule.per_candidate:
                KnownScores.of(rule, call, learned)
            is_scorer = rule.per_candidate == "score"
            if (is_scorer or rule.is_fusion) and not record.rescores and call.output and call.output.ids:
                record.scored, record.rescores = is_scorer, has_new_scores(joined(lanes_of(call)), call.output)
        except ValueError as error:
            record.distrust = f"it fails its check on {_search_name(trace)}: {error}"
        except ContradictionError:
            record.distrust = f"live replays of {_search_name(trace)} treated one candidate in two ways"


def edges(call: Call) -> Iterable[tuple[int, Input]]:
    yield from enumerate(call.wiring.inputs)
    if call.wiring.result is not None:
        yield RESULT, call.wiring.result


def _search_name(trace: Trace) -> str:
    return f"trace {trace.id}" if trace.query_id is None else f"query {trace.query_id}"


class Assumption(NamedTuple):
    """Something that no record can prove."""

    kind: str
    """`rule`, `argument`, `copy`, `branch`, `pure` or `outcome`; for a live replay, `reuse` or `stand_in`."""
    name: str = ""
    """Of the operator or call."""
    detail: str = ""
    """The argument, or the slot."""


class Removal(enum.Enum):
    """What a removed operator returns. Both engines go by this."""

    NOTHING = enum.auto()
    QUERY = enum.auto()
    INPUTS = enum.auto()
    BYPASS = enum.auto()


class Facts:
    """What a profile lets replay rely on, less the assumptions that live runs have withdrawn."""

    def __init__(self, profile: PipelineProfile, withdrawn: Mapping[Assumption, str] | None = None) -> None:
        self.profile = profile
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
        self.assumed: dict[str, list[Assumption]] = {}
        self._settle_arguments()
        self.deciders: dict[str, dict[str, str]] = {}
        """By enclosing call: the calls whose results may decide what else runs, each with one call that they may."""
        self._settle_branches()
        self._unfed = profile.untraced | _chosen_slots(profile)
        # Any code may make an empty list, so one that happens to equal an empty output shows nothing.
        self._unfed.update(slot for slot in profile.copied if not profile.longest[slot])
        self._unfed.update((name, int(slot)) for kind, name, slot in withdrawn if kind == "copy")
        self.writers = {name for name, record in profile.operators.items() if record.lanes and not record.passes_on}
        """Operators that may give their candidates new scores."""
        self.misfits: dict[str, str] = {}
        """By operator: why its callers could not use a plain list of what its removal leaves."""
        self.removals = {name: self._removal(name, record) for name, record in profile.operators.items()}

    def _settle_arguments(self) -> None:
        profile = self.profile
        for (call, name), record in profile.arguments.items():
            assumption = Assumption("argument", call, name)
            remedy = "compute it in a traced operator, or pass it to the pipeline"
            if assumption in self.withdrawn:
                self.hidden[call] = f"its argument `{name}` {self.withdrawn[assumption]}"
            elif record.always_default:
                continue
            elif record.sources:
                # A number that equals the pipeline's own may do so by chance.
                if record.first.value is not None or not record.first.faithful:
                    self.assumed.setdefault(call, []).append(assumption)
            elif record.varies:
                self.hidden[call] = f"its argument `{name}` comes from untraced code and varies; {remedy}"
            elif min(record.agreeing, len(profile.searches)) < ENOUGH:
                self.hidden[call] = (
                    f"its argument `{name}` comes from untraced code, and fewer than {ENOUGH} searches cannot show "
                    "that it is constant; record more, or make it the argument's default"
                )
            else:
                self.assumed.setdefault(call, []).append(assumption)
        for call in profile.calls:
            flags = self.operators[call.partition("#")[0]].flags
            if reason := self.withdrawn.get(Assumption("pure", call)):
                self.hidden[call] = f"it {reason}"
            elif call in profile.irregular:
                self.hidden[call] = "the lists or arguments that it is given differ in number from search to search"
            elif "undeclared" in flags and "step" in flags:
                self.hidden[call] = (
                    "it is a block that declares nothing it reads; give it query=, inputs= or arguments="
                )
            elif "undeclared" in flags:
                self.hidden[call] = "it is defined inside the search, and can read its results; define it outside"

    def _settle_branches(self) -> None:
        profile = self.profile
        always = frozenset.intersection(*profile.graphs) if profile.graphs else frozenset()
        for call in sorted(frozenset().union(*profile.graphs) - always):
            deciders = self.deciders.setdefault(profile.parents[call], {})
            for earlier in profile.before[call]:
                deciders.setdefault(earlier, f"whether {call} runs, which differs from search to search")
        for assumption, reason in self.withdrawn.items():
            if assumption.kind == "branch":
                self.deciders.setdefault(ROOT, {})[assumption.name] = f"which operators run: it {reason}"

    def feeds(self, graph: frozenset[str], slot: Slot) -> frozenset[str]:
        """The calls that may be the source of a slot. None at all if untraced code decides what goes in."""
        return frozenset() if slot in self._unfed else self.profile.graphs[graph].get(slot, frozenset())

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
        return self.operators[operator].rule

    def protected(self, name: str) -> bool:
        """Whether the operator, or one inside it, is marked `required`."""
        pending, seen = [name], set()
        while pending:
            seen.add(current := pending.pop())
            if "required" in self.operators[current].flags:
                return True
            pending += self.operators[current].encloses - seen
        return False


def _chosen_slots(profile: PipelineProfile) -> set[Slot]:
    """Slots that got one list in some searches and another in others, though both were there to be had in each."""
    graphs: dict[Slot, dict[frozenset[str], list[frozenset[str]]]] = {}
    for graph, feeds in profile.graphs.items():
        for slot, sources in feeds.items():
            graphs.setdefault(slot, {}).setdefault(sources, []).append(graph)
    return {
        slot
        for slot, by_sources in graphs.items()
        for a, b in combinations(filter(None, by_sources), 2)
        if a.isdisjoint(b) and any(map(b.issubset, by_sources[a])) and any(map(a.issubset, by_sources[b]))
    }


def _items(shapes: Iterable[str]) -> set[str]:
    return {shape.partition(":")[2] for shape in shapes} - {""}


def _stands_in(given: set[str], returned: set[str]) -> bool:
    containers = {shape.partition(":")[0] for shape in given | returned}
    return containers in ({"list"}, {"map"}) and (not _items(returned) or _items(given) <= _items(returned))
