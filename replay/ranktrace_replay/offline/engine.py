"""Replaying one trace from its record alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ranktrace import rules
from ranktrace.internal import PIPELINE, SCORES, Call, Input, Ranking, Trace
from ranktrace_collector import Learned
from ranktrace_replay import rule_table
from ranktrace_replay.change import Change, divide_settings, fusion_rule
from ranktrace_replay.partial_ranking import PartialRanking, Value, completions, longest, without_scores
from ranktrace_replay.pipeline_profile import ENOUGH, RESULT, ROOT, Assumption, Facts, Removal, edges, known_rule
from ranktrace_replay.rule_table import NeedsLiveError, ReplayedCall

Label = Literal["exact", "bounded", "inferred", "observed", "not_replayable"]
_LIVE = "use --live"
IMPORTED = (
    "other instrumentation recorded it, and its spans do not show every step or what each depends on; "
    "trace the pipeline with ranktrace"
)
_GENERAL = (Assumption("pure"), Assumption("branch"))


@dataclass(slots=True)
class ReplayAnswer:
    """The final ranking of one search under one change."""

    label: Label
    outcome: Value | None = None
    reason: str | None = None
    assumes: set[Assumption] = field(default_factory=set)
    sizes: dict[str, int] = field(default_factory=dict)
    """How many candidates each call with a changed input gets, at most."""

    @property
    def ids(self) -> list[str] | None:
        return list(self.outcome.ids) if isinstance(self.outcome, Ranking) else None


def refused(reason: str) -> ReplayAnswer:
    return ReplayAnswer("not_replayable", reason=reason)


def unmatched(call: str) -> str:
    return f"the record does not show which of its inputs {call} returned; give it a candidates= function"


class Unknown(NamedTuple):
    reason: str


def replay_trace(trace: Trace, change: Change, facts: Facts, learned: Sequence[Learned] = ()) -> ReplayAnswer:
    root = trace.root
    if trace.imported:
        return refused(IMPORTED)
    if root is None or not trace.whole:
        return refused("some of its spans are missing from the store; record it again")
    if root.error is not None:
        return refused(f"the search failed, and might not with the change; {_LIVE}")
    if root.output is None or not root.output.complete:
        return refused("its final ranking is not recorded in full; see `ranktrace explain`")
    replay = _OfflineReplay(trace, change, facts, learned)
    if replay.graph not in facts.profile.graphs:
        return refused("it arrived while the replay was running; run the replay again")
    outcome = replay.final(root) or root.output
    if isinstance(outcome, Unknown):
        return ReplayAnswer("not_replayable", reason=outcome.reason, sizes=replay.sizes)
    if isinstance(outcome, PartialRanking) and not outcome.tight and len(listed := completions(outcome) or ()) == 1:
        outcome = Ranking(list(*listed))
    replay.assumes.update(_GENERAL)
    if isinstance(outcome, Ranking):
        return ReplayAnswer("exact", outcome, None, replay.assumes, replay.sizes)
    unsure = " and ".join(dict.fromkeys(replay.unsure)) or "the pipeline"
    reason = f"some scores or verdicts that {unsure} would give were never recorded; {_LIVE}"
    return ReplayAnswer("bounded", outcome, reason, replay.assumes, replay.sizes)


class _OfflineReplay:
    def __init__(self, trace: Trace, change: Change, facts: Facts, learned: Sequence[Learned]) -> None:
        self.calls, self.change, self.facts, self.learned = trace.calls, change, facts, learned
        self.graph = frozenset([call.name for call in trace.calls])
        self.new: dict[int, Value | Unknown] = {}
        """The output of each call for which it is, or may be, other than recorded."""
        self.sharing: set[int] = set()
        """The calls whose outputs may now share objects that they did not share when recorded."""
        self.assumes: set[Assumption] = set()
        self.sizes: dict[str, int] = {}
        self.unsure: list[str] = []

    def final(self, root: Call) -> Value | Unknown | None:
        """None if it is as recorded."""
        for name in self.change.operators if self.facts.withdrawn else ():
            if reason := self.facts.withdrawn.get(Assumption("outcome", name)):
                return Unknown(f"an offline answer about {name} {reason}; {_LIVE}")
        if blocked := self._run_within(PIPELINE, ROOT):
            return blocked
        for call in self.calls:
            if self.change.removes(call.name) and isinstance(refusal := self.facts.removals[call.operator], str):
                return Unknown(refusal)
            if call.kind == "route" and isinstance(decision := self.new.get(call.position), Unknown):
                return decision
            if "unfinished" in call.wiring.flags and call.output is None and self.new:
                return Unknown(f"{call.name} had not finished when the search ended; {_LIVE}")
        answer = next((call for call in self.calls if "answer" in call.wiring.flags), None)
        if answer is None:
            return self._incoming(ROOT, RESULT, root.wiring.result, root.output, len(self.calls), len(self.calls))
        inputs = self._inputs(answer)
        if inputs is None or isinstance(inputs, Unknown):
            return inputs
        return inputs[0] if len(inputs) == 1 else rule_table.passed_through(inputs)

    def _run_within(self, parent: int, name: str) -> Unknown | None:
        for call in self.calls:
            if call.wiring.parent == parent and (value := self._output(call)) is not None and value != call.output:
                self.new[call.position] = value
                # A handful of searches cannot show that no operator overwrites a list that another reads later.
                if len(self.facts.profile.searches) < ENOUGH:
                    self._expose(call)
        if deciders := self.facts.deciders.get(name):
            for position in self.new:
                if decided := deciders.get(self.calls[position].name):
                    return Unknown(f"what {self.calls[position].name} returns may decide {decided}; {_LIVE}")
        return None

    def _output(self, call: Call) -> Value | Unknown | None:
        name, wiring = call.name, call.wiring
        if self.change.removes(name):
            return self._removed(call)
        settings = self.change.sets(name) if self.change.settings else None
        inside = bool(self.facts.operators[call.operator].encloses) and self._targets_within(call)
        if not (self.new or settings or inside):
            return None
        if disturbed := self._disturbed(call):
            return disturbed
        inputs = self._inputs(call)
        if isinstance(inputs, Unknown):
            return inputs
        if inputs is None and not settings and not inside:
            return None
        if "unsure" in wiring.flags:
            return Unknown(f"{unmatched(name)}, or {_LIVE}")
        if not call.complete:
            return Unknown(f"{name} failed, or its lists are not recorded in full; {_LIVE}")
        if inputs is not None:
            self.sizes[name] = sum(map(longest, inputs))
        if wiring.result is not None and not settings and (inside or wiring.rule is None):
            blocked = self._run_within(call.position, name)
            return blocked or self._incoming(name, RESULT, wiring.result, call.output, call.position, call.position)
        if inside:
            return Unknown(f"{name} encloses a changed operator, and how it uses that is not recorded; {_LIVE}")
        return self._by_rule(call, inputs, settings or {})

    def _targets_within(self, call: Call) -> bool:
        return any(
            self.change.removes(child.name) or self.change.sets(child.name) or self._targets_within(child)
            for child in self.calls[: call.position]
            if child.wiring.parent == call.position
        )

    def _disturbed(self, call: Call) -> Unknown | None:
        """Whether the change may reach the call other than through its lists."""
        name = call.name
        if (earlier := self._changed_before(call.wiring.after)) is None:
            return None
        if why := self.facts.hidden.get(name):
            return Unknown(f"{name} may depend on {earlier}: {why}, or {_LIVE}")
        for argument in call.wiring.arguments:
            for source in argument.sources:
                if (
                    source in self.new
                    and self.calls[source].name in self.facts.profile.arguments[name, argument.name].sources
                ):
                    cause = self.new[source]
                    if self.change.removes(self.calls[source].name) or not isinstance(cause, Unknown):
                        return Unknown(f"{name} would run with another `{argument.name}`; {_LIVE}")
                    return cause
        self.assumes.update(self.facts.assumed.get(name, ()))
        return None

    def _changed_before(self, after: int) -> str | None:
        first = min(self.new, default=after)
        return self.calls[first].name if first < after else None

    def _removed(self, call: Call) -> Value | Unknown | None:
        removal = self.facts.misfits.get(call.operator) or self.facts.removals[call.operator]
        if isinstance(removal, str):
            return Unknown(removal)
        if removal is Removal.BYPASS:
            return Unknown(f"only a real search shows what bypassing {call.name} does; {_LIVE}")
        if call.error is not None:
            return Unknown(f"{call.name} failed, so the search would go another way without it; {_LIVE}")
        if "unsure" in call.wiring.flags:
            return Unknown(f"{unmatched(call.name)}, or {_LIVE}")
        if removal is Removal.QUERY:
            return self._disturbed(call) if "echo" in call.wiring.flags else Unknown("its query is restored")
        if removal is Removal.NOTHING:
            return Ranking([])
        if call.name in self.facts.profile.irregular and (disturbed := self._disturbed(call)):
            return disturbed
        inputs = self._inputs(call) or self._as_recorded(call, [None] * len(call.received))
        if isinstance(inputs, Unknown):
            return inputs
        self._expose(call)
        return rule_table.passed_through(inputs) if inputs else Unknown(f"{call.name} was given no list; {_LIVE}")

    def _expose(self, changed: Call) -> None:
        """Objects from its inputs now go where they did not, and an operator there may overwrite their scores."""
        sharing = {changed.position}
        for call in reversed(self.calls[: changed.position + 1]):
            if call.position in sharing:
                sharing.update(_sources(call))
        for call in self.calls:
            if not sharing.isdisjoint(_sources(call)):
                sharing.add(call.position)
        self.sharing |= sharing

    def _overwritten(self, source: int, reader: int) -> bool:
        """Whether an operator that ran between the two may now have changed the source's scores in place."""
        return source in self.sharing and any(
            call.position in self.sharing and call.operator in self.facts.writers and not self.change.removes(call.name)
            for call in self.calls[source + 1 : reader]
        )

    def _inputs(self, call: Call) -> list[Value] | Unknown | None:
        """None if all are as recorded."""
        name, after, position = call.name, call.wiring.after, call.position
        values = [
            self._incoming(name, slot, edge, recorded, after, position)
            for slot, (edge, recorded) in enumerate(zip(call.wiring.inputs, call.received, strict=True))
        ]
        return None if values.count(None) == len(values) else self._as_recorded(call, values)

    def _as_recorded(self, call: Call, values: Sequence[Value | Unknown | None]) -> list[Value] | Unknown:
        filled = []
        for value, recorded in zip(values, call.received, strict=True):
            if isinstance(value, Unknown):
                return value
            if value is None and (recorded is None or not recorded.complete):
                return Unknown(f"a list that {call.name} was given is not recorded in full; {_LIVE}")
            filled.append(value or recorded)
        return filled  # type: ignore[return-value]

    def _incoming(
        self, name: str, slot: int, edge: Input | None, recorded: Ranking | None, after: int, position: int
    ) -> Value | Unknown | None:
        """What a slot gets now. None if that is what it got."""
        if (earlier := self._changed_before(after)) is None and not self.sharing:
            return None
        profile, key = self.facts.profile, (name, slot)
        feeds = self.facts.feeds(self.graph, key)
        sources = [source for source in edge.sources if self.calls[source].name in feeds] if edge else []
        where = f"the input of {name}" if slot != RESULT else f"what {name or 'the pipeline'} returns"
        if not sources:
            reason = f"untraced code makes {where}, perhaps from {earlier}; make that an operator, or {_LIVE}"
            return Unknown(reason) if earlier else None
        value = self.new.get(sources[-1])
        if len(sources) > 1 and any(self.new.get(source) != value for source in sources[:-1]):
            either = " or ".join(self.calls[source].name for source in sources)
            return Unknown(f"{where} could be a copy of {either}; pass the list itself, or {_LIVE}")
        if isinstance(value, Unknown):
            return value
        if key in profile.copied:
            self.assumes.add(Assumption("copy", name, str(slot)))
            if value is not None and longest(value) > profile.longest[key]:
                return Unknown(
                    f"{where} is a copy that was never seen to pass more than {profile.longest[key]} candidates, and "
                    f"may be a cut; make that an operator, or {_LIVE}"
                )
        if key in profile.rescored or self._overwritten(sources[-1], position):
            if value is None and recorded is not None and not recorded.complete:
                return Unknown(f"{where} is not recorded in full; {_LIVE}")
            value = value or recorded
            value = value and without_scores(value)
            # Only the order of the final ranking counts.
            if not name and isinstance(value, Ranking) and recorded is not None and value.ids == recorded.ids:
                return None
        return None if value == recorded else value

    def _by_rule(self, call: Call, inputs: list[Value] | None, settings: dict[str, Any]) -> Value | Unknown | None:
        name, wiring, operator = call.name, call.wiring, call.operator
        names = (argument.name for argument in wiring.arguments)
        method = settings.pop("rule", None) if call.kind == "fuse" else None
        arguments, fixed = divide_settings(settings, names, known_rule(wiring.rule)) if settings else ({}, {})
        values = rules.argument_values(wiring.arguments) if settings else {}
        arguments = {key: value for key, value in arguments.items() if key not in values or values[key] != value}
        if inputs is None and not arguments and not fixed and method is None:
            return None
        if wiring.shape == SCORES and call.kind != "filter":
            # No rule describes the scores and the sort together, as the sort is the caller's.
            return Unknown(f"{name} only scores, and other code sorts; build both with rt.ops.rescore, or {_LIVE}")
        if wiring.rule is None:
            what = "a new input" if inputs is not None else f"another `{min(arguments, default='rule')}`"
            if call.kind in ("rewrite", "route", "expand"):  # No rule describes these.
                return Unknown(f"only running {name} shows what it does with {what}; {_LIVE}")
            return Unknown(f"{name} has no rule to tell what it does with {what}; declare one, or {_LIVE}")
        if why := self.facts.distrust.get(operator):
            return Unknown(f"the rule of {name} is not trusted, as {why}; correct it, or {_LIVE}")
        self.assumes.add(Assumption("rule", operator))
        given = inputs or self._as_recorded(call, [None] * len(call.received))
        if isinstance(given, Unknown):
            return given
        try:
            rule = recorded = rules.recorded(call)
            if settings:
                declared = rules.from_json(wiring.rule)
                if foreign := arguments.keys() - rules.arguments_of(declared).values():
                    return Unknown(f"the rule of {name} does not say what `{min(foreign)}` does; {_LIVE}")
                rule = replace(rules.resolve(declared, values | arguments), **fixed)
                if not rule.computable and _apart_from_limit(rule) != _apart_from_limit(recorded):
                    return Unknown(f"the record does not show how {name} scores with that setting; {_LIVE}")
            if method is not None:
                rule = replace(fusion_rule(method), limit=rule.max_length)
            value = rule_table.output(rule, ReplayedCall(call, given, inputs is not None, self.learned))
        except NeedsLiveError as error:
            return Unknown(f"{name} {error}; {_LIVE}")
        except ValueError as error:
            return Unknown(f"the rule of {name} cannot be applied: {error}")
        if isinstance(value, PartialRanking) and not _inherits_doubt(rule, given):
            self.unsure.append(name)
        return value if self.facts.operators[operator].scores_follow else without_scores(value)


def _apart_from_limit(rule: rules.Rule) -> dict[str, Any]:
    return rules.parameters(rule) | {"limit": None}


def _sources(call: Call) -> list[int]:
    return [source for _, edge in edges(call) for source in edge.sources]


def _inherits_doubt(rule: rules.Rule, given: Sequence[Value]) -> bool:
    """Whether its output is partly known only because its one input is."""
    by_position = rule.computable and not (rule.is_fusion or rule.needs_scores)
    return by_position and len(given) == 1 and isinstance(given[0], PartialRanking)
