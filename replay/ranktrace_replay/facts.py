"""What a pipeline's profile lets replay rely on, and what live runs have confirmed or withdrawn."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ranktrace import rules
from ranktrace.internal import HYBRID_ARGUMENT, POSITIONS, SCORES, TEXTS, description
from ranktrace.rules import Predicate, Rule, from_json
from ranktrace_replay.dataflow import ROOT
from ranktrace_replay.inference.candidates import reads_of
from ranktrace_replay.inference.explanation import Explanation
from ranktrace_replay.inference.fit import Fit
from ranktrace_replay.pipeline_profile import ENOUGH, OperatorRecord, PipelineProfile

PASSES = 3
"""Searches on which live runs must bear an inference out, in the way that a change relies on it."""


class Assumption(NamedTuple):
    """Something that no record can prove."""

    kind: str
    """Declared: `rule`. In doubt until tested: `inferred`, `glue`, `branch`, `escape`, `code`, `argument`, `shape`,
    `contents`.
    Only ever withdrawn: `explanation`, `copy`, `pure`, `outcome`. Of a live replay: `reuse`, `stand_in`,
    `answer`."""
    name: str = ""
    """Of the operator or call."""
    detail: str = ""
    """The argument, the slot, or the place in the code."""


class Untested(NamedTuple):
    """An assumption that makes an answer `inferred`, in words."""

    assumption: Assumption
    clause: str
    evidence: str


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
        self.reasons: dict[object, tuple[str, frozenset[Untested]]] = {}
        self.verdicts: dict[Test, bool] = {}
        self.plans: dict[object, Any] = {}
        """These three keep what was worked out for one search, for the next."""
        self.operators = profile.operators
        self.traits = {name: record.traits for name, record in profile.operators.items()}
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
                    "it is an rt.step block that does not declare what it reads; give it query=, inputs= or arguments="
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
            # Whether a hybrid request's lanes are seen does not depend on what they find.
            enclosing = self.operators.get(profile.parents[call].partition("#")[0])
            if enclosing is not None and HYBRID_ARGUMENT in enclosing.arguments:
                continue
            deciders = self.deciders.setdefault(profile.parents[call], {})
            for earlier in profile.before[call].difference(deciders):
                deciders[earlier] = f"whether {call} runs, which differs from search to search"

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
            return (
                f"{name} returns some of its inputs and not others, so it is unclear what removing it means; {remedy}"
            )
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
