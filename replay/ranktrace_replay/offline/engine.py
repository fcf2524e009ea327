"""Replaying one trace from its record alone."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ranktrace import rules
from ranktrace.internal import (
    PIPELINE,
    SCORES,
    Call,
    Cut,
    Flow,
    Given,
    Output,
    Ranking,
    Trace,
    build,
    description,
    names_query,
)
from ranktrace_collector import Learned
from ranktrace_replay import rule_table, transfers
from ranktrace_replay.assumptions import SUBSET, code_before, inferred_reason
from ranktrace_replay.change import Change, divide_settings, fusion_rule
from ranktrace_replay.dataflow import (
    RESULT,
    ROOT,
    Dataflow,
    Feed,
    Glue,
    Lists,
    Slot,
    UnknownError,
    each_leaf,
    evaluate,
    is_open,
    leaves,
    sliced,
)
from ranktrace_replay.facts import Assumption, Facts, Removal, Test, Untested
from ranktrace_replay.generators import may_be_cut, other_rankings
from ranktrace_replay.inference.explanation import UNSET, Example, Explanation, Settings
from ranktrace_replay.inference.fit import Fit
from ranktrace_replay.offline import branches
from ranktrace_replay.offline.candidate_objects import CandidateObjects, as_strangers, as_themselves
from ranktrace_replay.offline.doubts import Doubt, Move, is_passed, tests_of, whole_test
from ranktrace_replay.offline.plan import enclosing, plan_of
from ranktrace_replay.partial_ranking import (
    PartialRanking,
    Value,
    completions,
    longest,
    shortest,
    unsure_beyond,
    without_scores,
)
from ranktrace_replay.pipeline_profile import ENOUGH
from ranktrace_replay.transfers import NeedsLiveError

Label = Literal["exact", "bounded", "inferred", "observed", "not_replayable"]
_LIVE = "use --live"
IMPORTED = (
    "other instrumentation recorded it, and its spans do not show every step or what each depends on; "
    "trace the pipeline with ranktrace"
)
_MOST_OUTCOMES = 24


class Inference(NamedTuple):
    """One use of what was inferred, so that a live run can be held against it."""

    fit: Fit
    explanations: Sequence[Explanation]
    example: Example
    settings: Settings
    glue: tuple[Slot, str, Glue] | None
    """For an untraced step: with its slot and its frame."""
    strangers: Container[str] = ()


@dataclass(slots=True)
class ReplayAnswer:
    """The final ranking of one search under one change."""

    label: Label
    outcome: Value | None = None
    reason: str | None = None
    assumes: set[Assumption] = field(default_factory=set)
    sizes: dict[str, int] = field(default_factory=dict)
    """How many candidates each call with a changed input gets, at most."""
    others: Sequence[Value] = ()
    """The outcomes under other explanations that fit as well."""
    tests: Sequence[Test] = ()
    inferences: Sequence[Inference] = ()
    """These two only on request."""
    untested: frozenset[Untested] = frozenset()
    """Those of `assumes` that make it inferred."""

    @property
    def outcomes(self) -> list[Value]:
        return [] if self.outcome is None else [self.outcome, *self.others]

    @property
    def ids(self) -> list[str] | None:
        return list(self.outcome.ids) if isinstance(self.outcome, Ranking) and not self.others else None


def refused(reason: str) -> ReplayAnswer:
    return ReplayAnswer("not_replayable", reason=reason)


def unmatched(call: str) -> str:
    return f"the trace does not show which of its inputs {call} returned; give it a candidates= function"


class Unknown(NamedTuple):
    reason: str


class _RefusedError(Exception):
    """The message is the reason."""


def replay_trace(
    trace: Trace, change: Change, facts: Facts, learned: Sequence[Learned] = (), *, to_test: bool = False
) -> ReplayAnswer:
    root = trace.root
    if trace.imported:
        return refused(IMPORTED)
    if root is None or not trace.whole:
        return refused("some of its spans are missing from the store; record it again")
    if root.error is not None:
        return refused(f"the search failed, and might not with the change; {_LIVE}")
    if root.output is None or not root.output.complete:
        return refused("its final ranking is not recorded in full; see `ranktrace explain`")
    dataflow = facts.profile.dataflow(trace)
    if dataflow.graph not in facts.profile.graphs:
        return refused("it arrived while the replay was running; run the replay again")
    replay = _OfflineReplay(trace, dataflow, change, facts, learned)
    try:
        outcome, *others = replay.outcomes(root, root.output)
    except _RefusedError as error:
        inferences = replay.inferences if to_test else ()
        return ReplayAnswer("not_replayable", reason=str(error), sizes=replay.sizes, inferences=inferences)
    answer = ReplayAnswer("exact", outcome, None, replay.assumes, replay.sizes, others)
    doubted = frozenset([doubt.assumption for doubt in replay.doubts] if replay.doubts else ())
    answer.assumes |= doubted
    if doubted and (facts.passed or to_test):
        found = dataflow.description
        tests = [test for doubt in replay.doubts for test in tests_of(doubt, found.checksum if found else 0)]
        tests = [test for test in dict.fromkeys(tests) if not is_passed(test, facts)]
        doubted = frozenset(
            () if trace.id in facts.passed.get(whole_test(change), ()) else [t.assumption for t in tests]
        )
        answer.tests, answer.inferences = (tests, replay.inferences) if to_test else ((), ())
    if doubted:
        answer.label = "inferred"
        answer.reason, answer.untested = inferred_reason(doubted, change, facts)
    elif (others or not isinstance(outcome, Ranking)) and replay.tied and not (replay.unsure or replay.open):
        answer.label = "bounded"
        answer.reason = f"{' and '.join(dict.fromkeys(replay.tied))} may put tied candidates in any order"
    elif (others or not isinstance(outcome, Ranking)) and not replay.unsure:
        where = " and ".join(dict.fromkeys(replay.open)) or "the pipeline"
        answer.label = "bounded"
        answer.reason = f"the traces do not show what {where} would do with this list, such as where it cuts; {_LIVE}"
    elif others or not isinstance(outcome, Ranking):
        unsure = " and ".join(dict.fromkeys(replay.unsure))
        answer.label = "bounded"
        answer.reason = f"some scores or decisions that {unsure} would give were never recorded; {_LIVE}"
    return answer


class _Frame(NamedTuple):
    """What the change does to a call that encloses others."""

    inputs: Mapping[str, Value] = {}
    arguments: Mapping[str, Any] = {}


_AS_RECORDED = _Frame()


class _OfflineReplay:
    def __init__(self, trace: Trace, dataflow: Dataflow, change: Change, facts: Facts, learned: Sequence[Learned]):
        self.calls, self.change, self.facts, self.learned = trace.calls, change, facts, learned
        self.trace, self.dataflow, self.lists = trace, dataflow, Lists(trace)
        self.plan = plan = plan_of(trace.calls, dataflow, change, facts)
        self.assumes: set[Assumption] = set()
        self.doubts: list[Doubt] = []
        self.inferences: list[Inference] = []
        self.sizes: dict[str, int] = {}
        self.unsure: list[str] = []
        self.open: list[str] = []
        """Where the record leaves open what the code does, and not just a score."""
        self.choices: list[list[int]] = []
        """At each point where explanations disagree: the one that is being followed, and how many there are."""
        self.tied: list[str] = []
        """The fusions whose order of ties is all that is not known of their output."""
        self.reordered = {at for at in plan.fusions if _may_reorder(trace.calls[at])}
        """The changed search would run these fusions again, and the record shows only one of their orders."""
        self.around, self.starts = plan.around, plan.starts
        if self.reordered:
            self.around = self.around | enclosing(self.calls, self.reordered)
            self.starts = self.starts | self.around | self.reordered

    def outcomes(self, root: Call, recorded: Ranking) -> list[Value]:
        """One for each way of choosing among explanations that disagree."""
        found: list[Value] = []
        for _ in range(_MOST_OUTCOMES):
            self.new: dict[int, Value | Unknown] = {}
            """The output of each call for which it is, or may be, other than recorded."""
            self.altered = 0
            """The mask of those."""
            self.touched = 0
            """The mask of the calls that the change reaches, whether or not their outputs differ."""
            self.objects = CandidateObjects(self.calls, self.dataflow, self.facts, self.plan)
            self.unscored: set[str] = set()
            self.frames: dict[str, _Frame] = {}
            self.made: list[tuple[Glue, Ranking, Value]] = []
            self.chosen = 0
            outcome = self._final(root) or recorded
            if (
                isinstance(outcome, PartialRanking)
                and not outcome.tight
                and len(one := completions(outcome) or ()) == 1
            ):
                outcome = Ranking(list(*one))
            if not (found and any(without_scores(outcome) == without_scores(each) for each in found)):
                found.append(outcome)
            del self.choices[self.chosen :]
            while self.choices and self.choices[-1][0] + 1 == self.choices[-1][1]:
                self.choices.pop()
            if not self.choices:
                return found
            self.choices[-1][0] += 1
        raise _RefusedError(
            f"many explanations fit the traces, and disagree under this change; declare rules, or {_LIVE}"
        )

    def _one_of(self, values: Sequence[Value], name: str) -> Value:
        distinct = [value for at, value in enumerate(values) if value not in values[:at]]
        if len(distinct) == 1:
            return distinct[0]
        if self.chosen == len(self.choices):
            self.choices.append([0, len(distinct)])
        self.chosen += 1
        self.open.append(name)
        return distinct[self.choices[self.chosen - 1][0]]

    def _final(self, root: Call) -> Value | None:
        """None if it is as recorded."""
        for name in self.change.operators if self.facts.withdrawn else ():
            if reason := self.facts.withdrawn.get(Assumption("outcome", name)):
                raise _RefusedError(f"an offline answer about {name} {reason}; {_LIVE}")
        self._run_within(PIPELINE)
        for position in self.plan.obstacles:
            call = self.calls[position]
            if position in self.plan.removed and isinstance(refusal := self.facts.removals[call.operator], str):
                raise _RefusedError(refusal)
            if (inside := self.facts.operators[call.operator].encloses) and call.hides_lanes:
                names = [name + call.name.removeprefix(call.operator) for name in inside]
                if any(self.change.removes(name) or self.change.sets(name) for name in names):
                    raise _RefusedError(f"the lanes of {call.name} were not seen in this search; {_LIVE}")
            if call.kind == "route" and isinstance(decision := self.new.get(call.position), Unknown):
                raise _RefusedError(decision.reason)
            if "unfinished" in call.wiring.flags and call.output is None and self.new:
                raise _RefusedError(f"{call.name} had not finished when the search ended; {_LIVE}")
        try:
            if self.plan.answer is None:
                value = self._incoming((ROOT, RESULT), root.output, len(self.calls), len(self.calls))
            elif (inputs := self._inputs(self.calls[self.plan.answer])) is not None:
                value = inputs[0] if len(inputs) == 1 else rule_table.passed_through(inputs)
            else:
                value = None
            if self.plan.answer is not None and self.new:
                self._doubt_answer(self.calls[self.plan.answer], value)
        finally:  # A branch that goes another way is the better reason.
            self._check_code(ROOT)
        self._doubt_contents()
        return value

    def _doubt_answer(self, answer: Call, given: Value | None) -> None:
        """The ranking was the generator's input, though the code may return another list."""
        if not other_rankings(self.trace):
            return
        if given is not None and may_be_cut(self.trace, longest(given)):
            raise _RefusedError(f"the code may cut its ranking after {answer.name}; {_LIVE} --generate")
        moves = self._moves(Output(self.calls[at].name) for at in self.new)
        self.doubts.append(Doubt(Assumption("answer", answer.operator), moves))

    def _run_within(self, parent: int) -> None:
        for position in self.dataflow.within.get(parent, ()):
            if not (self.touched or position in self.starts):
                continue
            call, doubts = self.calls[position], len(self.doubts)
            try:
                value = self._output(call)
            except _RefusedError as error:
                del self.doubts[doubts:]
                self.new[position] = Unknown(str(error))
                self.altered |= 1 << position
                self.touched |= 1 << position
                continue
            if value is not None and not (isinstance(value, Ranking) and value == call.output):
                self.new[position] = value
                self.altered |= 1 << position
                self.objects.note_output(call, value)
                # A handful of searches cannot show that no operator overwrites a list that another reads later.
                if len(self.facts.profile.searches) < ENOUGH:
                    self.objects.expose(call)

    # The code around the calls.

    def _check_code(self, name: str) -> None:
        """Of one frame, once all its calls have been replayed."""
        facts, frame = self.facts, self.dataflow.frames.get(name)
        changed = []
        if frame is None or facts.withdrawn or self.dataflow.vouched:
            within = self.dataflow.within.get(self.dataflow.positions.get(name, PIPELINE), ())
            changed = [self.calls[at] for at in within if at in self.new]
        for call in changed:
            if reason := facts.withdrawn.get(Assumption("branch", call.name)):
                raise _RefusedError(f"what {call.name} returns may decide which operators run: it {reason}; {_LIVE}")
            if frame is None or call.name in self.dataflow.vouched:
                self._check_deciders(name, call.name)
        if frame is None:
            if self.touched:
                self.doubts.append(Doubt(Assumption("code", name), self._moves(Output(c.name) for c in changed)))
            return
        for branch, flows in frame.branches:
            for flow in flows:
                if moved := list(self._changed(leaves(flow), name)):
                    self._check_branch(branch, flow, moved, name)
        for where, escaping in frame.escapes:
            if moves := self._moves(escaping, name):
                self.doubts.append(Doubt(Assumption("escape", name, where), moves))

    def _check_deciders(self, frame: str, call: str) -> None:
        if decided := self.facts.deciders.get(frame, {}).get(call):
            raise _RefusedError(f"what {call} returns may decide {decided}; {_LIVE}")

    def _check_branch(self, branch: description.Branch, flow: Any, moved: Sequence[Any], frame: str) -> None:
        name = getattr(moved[0], "operator", frame)
        call, arguments = self.lists.call(name), self._arguments(frame)
        if branch.on == "index" and not call.wiring.shape.startswith(("list", "tuple", "positions")):
            return  # It takes a part of a response, and no candidate.
        if call.kind == "generate":
            if any(each.output is not None for each in self.calls[call.position + 1 :]):
                self._check_deciders(frame, name)
            if (self.dataflow.peers, (ROOT, RESULT)) in self.facts.chosen:
                raise _RefusedError(f"what {name} writes may decide which list is returned; {_LIVE} --generate")
            self.doubts.append(Doubt(Assumption("branch", name)))
            return
        while (
            isinstance(flow, description.Step)
            and flow.traits.keeps_list
            and len(flow.sources) == 1
            and branch.on != "top_score"
        ):
            flow = flow.sources[0]
        try:
            if any(isinstance(each, description.Step | description.Length | description.State) for each in flow.walk()):
                same = [(old, new) for glue, old, new in self.made if set(leaves(*glue.lanes)) == set(leaves(flow))]
                # The step that made a slot's list may be the one whose result is tested.
                truths = [None, *(branches.holds(branch, old, new, arguments) for old, new in same)]
                truths += [False for _, old, new, _ in self._moves(moved, frame) if old.ids and not longest(new)]
            else:
                truths = [branches.holds(branch, self.lists.value(flow, frame), self._evaluate(flow, frame), arguments)]
        except UnknownError:
            truths = [False]
        if branch.on == "index" and False not in truths:
            return
        if None in truths:  # What was never seen so short is likely to be what the test is for.
            truths += [
                False
                for _, _, new, (least, _) in self._moves(moved, frame)
                if shortest(new) < least and not isinstance(flow, description.Step)
            ]
        if False in truths or any(isinstance(self.new.get(self._position(each)), Unknown) for each in moved):
            raise _RefusedError(
                f"the test of what {name} returns, at {branch.where}, may take the other branch; {_LIVE}"
            )
        if None in truths:
            self._check_deciders(frame, name)
            if any(peers == self.dataflow.peers for peers, _ in self.facts.chosen):
                raise _RefusedError(f"what {name} returns may decide which list is used, at {branch.where}; {_LIVE}")
        assumption = Assumption("branch", name, "" if None in truths else branch.where)
        self.doubts.append(Doubt(assumption, self._moves(moved, frame)))

    def _position(self, leaf: Flow) -> int:
        return self.dataflow.positions.get(getattr(leaf, "operator", ""), PIPELINE)

    def _changed(self, flows: Iterable[Flow], frame: str) -> Iterator[Flow]:
        """Those of these leaves that the change reaches."""
        given = self.frames.get(frame, _AS_RECORDED)

        def reached(leaf: Flow) -> bool:
            if isinstance(leaf, Given):
                return leaf.argument in given.arguments or any(
                    leaf.argument in (n, n.partition("[")[0]) for n in given.inputs
                )
            at = self._position(leaf)
            return at in self.new if isinstance(leaf, Output) else at != PIPELINE and bool(self.touched >> at & 1)

        return filter(reached, flows)

    def _moves(self, flows: Iterable[Flow], frame: str = ROOT) -> list[Move]:
        moves = []
        for leaf in flows:
            if isinstance(leaf, Output) and isinstance(new := self.new.get(at := self._position(leaf)), Value):
                if (old := self.calls[at].output) is not None:
                    moves.append(Move(leaf.operator, old, new, self.facts.profile.lengths[leaf.operator]))
            elif isinstance(leaf, Given) and (given := self.frames.get(frame, _AS_RECORDED).inputs.get(leaf.argument)):
                old = self.lists.leaf(leaf, frame)
                moves.append(Move(leaf.argument, old, given, (len(old.ids),) * 2))
        return moves

    def _arguments(self, frame: str) -> Mapping[str, Any]:
        return {**self.lists.arguments(frame), **self.frames.get(frame, _AS_RECORDED).arguments}

    # Calls.

    def _output(self, call: Call) -> Value | None:
        name, wiring, position = call.name, call.wiring, call.position
        if position in self.plan.removed:
            self.touched |= 1 << position
            return self._removed(call)
        # The lists come first, so that a refusal names the earliest obstacle.
        inputs = self._inputs(call)
        settings, inside = self._passed_arguments(call), position in self.around
        if position in self.plan.settings:
            settings |= self.plan.settings[position]
        if inputs is None and call.received and (position in self.reordered or self._strangers(call)):
            inputs = self._as_recorded(call, [None] * len(call.received))
        if inputs is None and not settings and not inside:
            return None
        self.touched |= 1 << position
        if "unsure" in wiring.flags:
            raise _RefusedError(f"{unmatched(name)}, or {_LIVE}")
        if not call.complete:
            raise _RefusedError(f"{name} failed, or its lists are not recorded in full; {_LIVE}")
        if inputs is not None:
            self.sizes[name] = sum(map(longest, inputs))
        if wiring.result is not None and (inside or wiring.rule is None):
            is_read = name in self.dataflow.frames and not self.dataflow.vouched and "rule" not in settings
            if is_read or not settings:
                return self._enclosing(call, inputs, settings)
        if inside:
            raise _RefusedError(f"{name} calls a changed operator, and how it uses the result is not recorded; {_LIVE}")
        return self._by_rule(call, inputs, settings)

    def _strangers(self, call: Call) -> Container[str]:
        """The ids under which it, or the code that makes its arguments, may meet other contents than it did."""
        if not self.objects.are_altered:
            return ()
        feeds = [self.dataflow.feeds[call.name, slot] for slot in range(len(call.received))]
        traits = [self.facts.traits[call.operator], *(feed.glue.traits for feed in feeds if feed.glue)]
        traits += [step for each in self.dataflow.arguments.get(call.name, {}).values() for step in each.steps]
        return self.objects.strangers(call.position, traits)

    def _explained(
        self,
        explanation: Explanation,
        example: Example,
        inputs: Sequence[Value] | None,
        settings: Settings,
        strangers: Container[str],
    ) -> Value:
        """What the record says of a candidate holds only while it has the contents that it had."""
        if explanation.stages[-1].computable or inputs is None or not strangers:
            return explanation.output(example, inputs, settings, self.learned)
        return as_themselves(explanation.output(example, [as_strangers(each, strangers) for each in inputs], settings))

    def _doubt_contents(self) -> None:
        """A verdict or a score from the record may rest on what a removed operator wrote."""
        if not self.objects.unread:
            return
        last = next((call.position for call in reversed(self.calls) if self._goes_by_contents(call)), PIPELINE)
        for removed in self.objects.unread:
            if removed.name not in self.dataflow.vouched and removed.position < last:
                self.doubts.append(Doubt(Assumption("contents", removed.operator)))

    def _goes_by_contents(self, call: Call) -> bool:
        is_open = bool(call.received) and call.kind != "generate" and call.position not in self.plan.removed
        return is_open and not ((rule := self.facts.rule(call.operator)) and rule.computable)

    def _enclosing(self, call: Call, inputs: Sequence[Value] | None, settings: Mapping[str, Any]) -> Value | None:
        names = (edge.argument for edge in call.wiring.inputs)
        given = {name: new for name, old, new in zip(names, call.received, inputs or (), strict=False) if new != old}
        self.frames[call.name] = _Frame(given, _differing(settings, self.lists.arguments(call.name)))
        self._run_within(call.position)
        try:
            return self._incoming((call.name, RESULT), call.output, call.position, call.position)
        finally:
            self._check_code(call.name)

    def _passed_arguments(self, call: Call) -> dict[str, Any]:
        """The new values of arguments that plain code passes on. Refuses if the change reaches any other way."""
        name, facts = call.name, self.facts
        described = self.dataflow.arguments.get(name)
        if self.altered & ((1 << call.wiring.after) - 1):
            by_record = described is None or name in self.dataflow.vouched
            if why := (facts.hidden if by_record else facts.barred).get(name):
                raise _RefusedError(
                    f"{name} may depend on {self._changed_before(call.wiring.after)}: {why}, or {_LIVE}"
                )
            for argument in call.wiring.arguments if by_record else ():
                known = facts.profile.arguments[name, argument.name].sources
                if moved := [at for at in argument.sources if at in self.new and self.calls[at].name in known]:
                    raise _RefusedError(self._other_argument(call, argument.name, moved[0]))
        passed: dict[str, Any] = {}
        for key, derived in described.items() if described else ():
            frame = facts.profile.parents[name]
            if derived.outputs & self.altered or derived.states & self.touched or frame in self.frames:
                passed |= self._new_argument(call, key.partition("[")[0], derived.flows, frame)
        return passed

    def _new_argument(self, call: Call, name: str, flows: Sequence[Any], frame: str) -> dict[str, Any]:
        """Empty if it is as recorded."""
        if (first := next(self._changed(each_leaf(flows), frame), None)) is None:
            return {}
        recorded = next((each for each in call.wiring.arguments if each.name == name), None)
        value = json.loads(recorded.value) if recorded and recorded.value and recorded.faithful else None
        flow, others, given = flows[0], len(flows) > 1, self.frames.get(frame, _AS_RECORDED).arguments
        if not others and isinstance(flow, Given) and flow.argument in given:
            return {name: given[flow.argument]}
        if not others and isinstance(flow, description.Length):
            try:
                old, new = self.lists.value(flow.source, frame), self._evaluate(flow.source, frame)
                if value == len(old.ids) and shortest(new) == longest(new):
                    return {name: longest(new)}
            except UnknownError:
                pass
        # The texts or the vectors of its candidates, say.
        own = self.dataflow.sources.get(call.position, set())
        is_data = (
            recorded and (value is None or isinstance(value, list)) and not (recorded.sources or names_query(name))
        )
        moved = self._changed(each_leaf(flows), frame)
        if is_data and all(isinstance(each, Output) and self._position(each) in own for each in moved):
            self.doubts.append(Doubt(Assumption("argument", call.name, name), self._moves(leaves(*flows))))
            return {}
        raise _RefusedError(self._other_argument(call, name, self._position(first)))

    def _other_argument(self, call: Call, argument: str, source: int) -> str:
        if isinstance(cause := self.new.get(source), Unknown) and not self.change.removes(self.calls[source].name):
            return cause.reason
        if argument == description.OTHERWISE:
            origin = self.calls[source].name if source != PIPELINE else "a changed argument"
            return f"{call.name} reads state or variables that depend on {origin}; pass it what it needs, or {_LIVE}"
        return f"{call.name} would be called with a different `{argument}`; {_LIVE}"

    def _changed_before(self, after: int) -> str | None:
        first = (self.altered & -self.altered).bit_length() - 1
        return self.calls[first].name if 0 <= first < after else None

    def _removed(self, call: Call) -> Value | None:
        name, operator = call.name, call.operator
        removal = self.facts.removals[operator]
        if isinstance(removal, str):
            raise _RefusedError(removal)
        if removal is Removal.BYPASS:
            raise _RefusedError(f"only a real search shows what bypassing {name} does; {_LIVE}")
        if call.error is not None:
            raise _RefusedError(f"{name} failed, so the search would take a different path without it; {_LIVE}")
        if "unsure" in call.wiring.flags:
            raise _RefusedError(f"{unmatched(name)}, or {_LIVE}")
        if removal is Removal.QUERY:
            if "echo" not in call.wiring.flags or self._passed_arguments(call):
                raise _RefusedError("its query is restored")
            return None
        if removal is Removal.NOTHING:
            return Ranking([])
        if name in self.facts.profile.irregular and name not in self.dataflow.arguments:
            self._passed_arguments(call)
        inputs = self._inputs(call) or self._as_recorded(call, [None] * len(call.received))
        if not inputs:
            raise _RefusedError(f"{name} was given no list of candidates; {_LIVE}")
        self.objects.expose(call)
        self.objects.note_rewrite(call)
        if operator in self.facts.misfits:
            self.doubts.append(Doubt(Assumption("shape", operator)))
        if call.wiring.shape == SCORES and call.kind != "filter":
            self.unscored.add(name)
            return without_scores(inputs[0])
        return rule_table.passed_through(inputs)

    def _by_rule(self, call: Call, inputs: list[Value] | None, settings: dict[str, Any]) -> Value | None:
        name, wiring, operator, facts = call.name, call.wiring, call.operator, self.facts
        example, given = self.lists.example(call), UNSET
        if settings:
            method = fusion_rule(settings.pop("rule")) if call.kind == "fuse" and "rule" in settings else None
            arguments, fixed = divide_settings(settings, (each.name for each in wiring.arguments), facts.rule(operator))
            given = Settings(_differing(arguments, example.arguments), fixed, method)
        if inputs is None and given == UNSET:
            return None
        if wiring.rule is not None and (why := facts.distrust.get(operator)):
            raise _RefusedError(f"the rule of {name} is not trusted, as {why}; correct it, or {_LIVE}")
        try:
            if wiring.rule is not None:
                return self._by_declared(call, example, inputs, given)
            if (fit := facts.profile.fits.get(operator)) is None or not (fit.explanations or fit.subsets):
                what = "a new input" if inputs is not None else f"another `{min(given.arguments, default='rule')}`"
                raise _RefusedError(f"only running {name} shows what it does with {what}; {_LIVE}")
            moves = self._input_moves(call, inputs)
            return self._by_fit(
                Inference(fit, (), example, given, None, self._strangers(call)),
                inputs,
                Assumption("inferred", operator),
                moves,
            )
        except NeedsLiveError as error:
            raise _RefusedError(f"{name} {error}; {_LIVE}") from None
        except ValueError as error:
            raise _RefusedError(f"the rule of {name} cannot be applied: {error}") from None

    def _by_declared(self, call: Call, example: Example, inputs: list[Value] | None, settings: Settings) -> Value:
        assert call.wiring.rule is not None
        operator = call.operator
        declared, traits = self.facts.declared(operator, call.wiring.rule), self.facts.traits[operator]
        if settings.arguments and (foreign := settings.arguments.keys() - declared.arguments):
            raise _RefusedError(f"the rule of {call.name} does not say what `{min(foreign)}` does; {_LIVE}")
        if traits is None or "built_in" not in traits.marks:
            self.assumes.add(build(Assumption, ("rule", operator, "")))
        value = self._explained(declared, example, inputs, settings, self._strangers(call))
        if isinstance(value, PartialRanking) and not _inherits_doubt(declared.main, inputs or ()):
            lanes = rules.lanes_of(call) if inputs is None else inputs
            tied = (
                declared.main.is_fusion and rule_table.known_lanes(settings.fusion or declared.main, lanes) is not None
            )
            (self.tied if tied else self.unsure).append(call.name)
        return value

    def _input_moves(self, call: Call, inputs: Sequence[Value] | None) -> list[Move]:
        feeds = [self.dataflow.feeds[call.name, slot] for slot in range(len(call.received))]
        pairs = enumerate(zip(feeds, rules.lanes_of(call), inputs or (), strict=False))
        return [Move(str(at), old, new, self._lengths(feed, old)) for at, (feed, old, new) in pairs if new != old]

    def _lengths(self, feed: Feed, old: Ranking) -> tuple[int, int]:
        lengths = self.facts.profile.lengths
        return lengths[feed.options[0].operator] if feed.certain else (len(old.ids),) * 2  # type: ignore[attr-defined]

    def _by_fit(
        self, use: Inference, inputs: Sequence[Value] | None, assumption: Assumption, moves: list[Move]
    ) -> Value:
        fit, example, settings, name = use.fit, use.example, use.settings, assumption.name or "the pipeline"
        standing = list(self.facts.standing(fit, fit.explanations))
        moved = {
            at for at, pair in enumerate(zip(example.call.received, inputs or (), strict=False)) if pair[0] != pair[1]
        }
        found = [each for each in standing if _covers(each, fit, settings, moved)]
        given = rules.lanes_of(example.call) if inputs is None else inputs
        found = [variant for each in found for variant in fit.variants(each, given)]
        values = [self._explained(each, example, inputs, settings, use.strangers) for each in found]
        unusual = not all(fit.is_like_the_record(given, value) for value in values)
        is_subset = unusual or not found
        if is_subset and (standing or not fit.explanations):
            found = list(
                self.facts.standing(fit, fit.subset(["?"] if unusual else settings.arguments, ordered=not unusual))
            )
            values = [each.output(example, inputs, settings) for each in found]
            if use.glue is None and settings.arguments:
                self.objects.note_rewrite(example.call)
        if not found or (is_subset and settings.parameters):
            refuted = [
                how for (kind, of, _), how in self.facts.withdrawn.items() if (kind, of) == ("explanation", fit.name)
            ]
            subject = name if use.glue is None else code_before(*use.glue[0])
            how = (
                f"what was inferred about {subject} {refuted[0]}"
                if refuted
                else f"only running {subject} shows what it would do"
            )
            raise _RefusedError(f"{how}; {_LIVE}")
        if fit.may_cut and not is_subset and fit.kind != "retrieve":
            pairs = ((fit.within_record(each, v), each) for v, each in zip(values, found, strict=True))
            values = [
                v if each.stages[-1].max_length is not None else unsure_beyond(v, fit.longest) for v, each in pairs
            ]
        self.inferences += [] if use.strangers else [use._replace(explanations=found)]
        assumption = assumption._replace(detail=SUBSET) if is_subset and use.glue is None else assumption
        old = {**rules.parameters(found[0].main), **example.arguments}
        new = {**settings.arguments, **settings.parameters, **({"rule": settings.fusion} if settings.fusion else {})}
        self.doubts.append(Doubt(assumption, moves, [(key, old.get(key), value) for key, value in new.items()]))
        if isinstance(values[0], PartialRanking) and not _inherits_doubt(found[0].main, inputs or ()):
            (self.unsure if found[0].main.per_candidate else self.open).append(name)
        return self._one_of(values, name)

    # The lists that calls are given.

    def _inputs(self, call: Call) -> list[Value] | None:
        """None if all are as recorded."""
        values, changed = [], False
        for at, recorded in enumerate(call.received if self.touched else ()):
            values.append(value := self._incoming((call.name, at), recorded, call.wiring.after, call.position))
            changed = changed or value is not None
        return self._as_recorded(call, values) if changed else None

    def _as_recorded(self, call: Call, values: list[Any]) -> list[Value]:
        """Fills in those that are None."""
        for at, value in enumerate(values):
            if value is None:
                value = values[at] = call.received[at]
            if value is None or (isinstance(value, Ranking) and not value.complete):
                raise _RefusedError(f"a list that {call.name} was given is not recorded in full; {_LIVE}")
        return values

    def _incoming(self, slot: Slot, recorded: Ranking | None, after: int, reader: int) -> Value | None:
        """What a slot gets now. None if that is what it got."""
        if not self.touched:
            return None
        source = self.plan.outputs.get(slot)
        if source is None or self.objects.overwritten(source, reader, self.touched):
            value = self._by_feed(slot, after, reader)
        elif isinstance(new := self.new.get(source), Unknown):
            raise _RefusedError(new.reason)
        else:
            value = new
        if isinstance(value, Ranking) and recorded is not None:
            # Only the order of the final ranking counts.
            return None if (value == recorded if slot[0] else value.ids == recorded.ids) else value
        return value

    def _by_feed(self, slot: Slot, after: int, reader: int) -> Value | None:
        feed, profile = self.dataflow.feeds.get(slot), self.facts.profile
        if feed is None or (self.facts.withdrawn and Assumption("copy", slot[0], str(slot[1])) in self.facts.withdrawn):
            if (earlier := self._changed_before(after)) is None:
                return None
            raise _RefusedError(
                f"untraced code makes {_slot_name(slot)}, perhaps from {earlier}; make that an operator, or {_LIVE}"
            )
        try:
            if (glue := profile.glue(slot, feed)) is not None:
                return self._by_glue(slot, feed, glue, reader)
            value = self._by_plain_code(slot, feed, reader)
        except (UnknownError, NeedsLiveError, ValueError) as error:
            raise _RefusedError(
                f"{_slot_name(slot)} {error if not isinstance(error, ValueError) else 'cannot be worked out'}; {_LIVE}"
            ) from None
        return without_scores(value) if value is not None and slot in profile.rescored else value

    def _evaluate(self, flow: Flow, frame: str, reader: int = 0) -> Value:
        def leaf(each: Flow) -> Value:
            at, value = self._position(each), None
            if isinstance(each, Given):
                value = self.frames.get(frame, _AS_RECORDED).inputs.get(each.argument)
            elif isinstance(new := self.new.get(at), Unknown):
                raise _RefusedError(new.reason)
            else:
                value = new
            value = value or self.lists.leaf(each, frame)
            return without_scores(value) if self.objects.overwritten(at, reader, self.touched) else value

        return leaf(flow) if isinstance(flow, Output) else evaluate(flow, leaf, self._arguments(frame))

    def _overwritten(self, flows: Iterable[Flow], reader: int, *, seen: bool = False) -> bool:
        sources = map(self._position, leaves(*flows))
        return any(self.objects.overwritten(source, reader, self.touched, seen=seen) for source in sources)

    def _reaches(self, flows: Sequence[Flow], frame: str, reader: int, *, seen: bool = False) -> bool:
        if any(self._changed(each_leaf(flows), frame)) or self._overwritten(flows, reader, seen=seen):
            return True
        given = self.frames.get(frame, _AS_RECORDED).arguments
        return bool(given) and any(
            isinstance(f, Cut) and {f.start, f.stop} & given.keys() for each in flows for f in each.walk()
        )

    def _by_plain_code(self, slot: Slot, feed: Feed, reader: int) -> Value | None:
        frame, profile, values = feed.frame, self.facts.profile, list[Value]()
        if not self._reaches(feed.options, frame, reader, seen=slot in profile.rescored):
            return None
        options = list(feed.options) if feed.certain else self.lists.options(slot, feed)
        always = profile.options.get((self.dataflow.peers, slot)) if feed.may_cut and options[1:] else None
        for flow in [each for each in options if not always or each in always]:
            if isinstance(flow, Cut) and is_open(flow, self._arguments(frame)):
                old, new = self.lists.value(flow.source, frame), self._evaluate(flow.source, frame, reader)
                length = len(self.lists.slot(slot).ids)  # type: ignore[union-attr]
                values.append(sliced(new, None, length) if length < len(old.ids) else unsure_beyond(new, length))
            elif feed.may_cut and isinstance(flow, Output):
                values.append(unsure_beyond(self._evaluate(flow, frame, reader), profile.lengths[flow.operator][1]))
            else:
                values.append(self._evaluate(flow, frame, reader))
        if not values:
            raise UnknownError("is not made as its code was read to make it")
        return self._one_of(values, slot[0] or "the pipeline")

    def _by_glue(self, slot: Slot, feed: Feed, glue: Glue, reader: int) -> Value | None:
        frame, facts = feed.frame, self.facts
        fit, given = facts.profile.fits.get((slot, glue)), self.frames.get(frame, _AS_RECORDED).arguments
        named = {*glue.traits.cuts, *(bound for bound, _ in glue.traits.thresholds)} if glue.traits else set(given)
        others = list(self._changed(glue.others, frame))
        arguments = {name: value for name, value in given.items() if name in named or Given(name) in others}
        # An answer that is returned beside the hits has no part in them.
        others = [
            each
            for each in others
            if not isinstance(each, Given) and self.calls[self._position(each)].kind != "generate"
        ]
        chosen = glue is feed.recorded and (self.dataflow.peers, slot) in facts.chosen
        earlier = self._changed_before(reader)
        strangers = self.objects.strangers(reader, [glue.traits]) if glue.traits else ()
        if not (arguments or others or strangers or (chosen and earlier) or self._reaches(glue.lanes, frame, reader)):
            return None
        # What it did with scores that were written in place looks like something of the candidates' own.
        learned = [each for each in (fit.explanations if fit else ()) if not each.stages[-1].computable]
        stale = any(
            self._overwritten([glue.lanes[at] for at in each.lanes or range(len(glue.lanes))], reader)
            for each in learned
        )
        if fit is None or others or chosen or stale:
            raise _RefusedError(
                f"untraced code makes {_slot_name(slot)}, perhaps from {earlier}; make that an operator, or {_LIVE}"
            )
        example = self.lists.of_glue(slot, frame, glue)
        inputs = list(self._glue_inputs(fit, glue, example, frame, reader))
        unsorted = any(getattr(each, "operator", None) in self.unscored for each in leaves(*glue.lanes))
        use = Inference(fit, (), example, Settings(arguments, unsorted=unsorted), (slot, frame, glue), strangers)
        moves = self._moves(leaves(*glue.lanes), frame)
        value = self._by_fit(use, inputs, Assumption("glue", slot[0], str(slot[1])), moves)
        self.made.append((glue, example.output, value))
        # This search may have taken a path that goes round the step.
        either = (
            self.lists.options(slot, feed._replace(options=feed.either)) if glue is feed.glue and feed.either else ()
        )
        plain = [each for each in either if not is_open(each, self._arguments(frame))]
        return self._one_of(
            [value, *(self._evaluate(each, frame, reader) for each in plain)], slot[0] or "the pipeline"
        )

    def _glue_inputs(self, fit: Fit, glue: Glue, example: Example, frame: str, reader: int) -> Iterator[Value]:
        """Of code that was not read, any earlier list may be a lane. Those that no explanation uses do not count."""
        found = fit.explanations or fit.subsets
        for at, (lane, old) in enumerate(zip(glue.lanes, rules.lanes_of(example.call), strict=True)):
            used = glue.traits is not None or not found or any(each.lanes is None or at in each.lanes for each in found)
            yield self._evaluate(lane, frame, reader) if used else old


def _may_reorder(call: Call) -> bool:
    try:
        rule = rules.recorded(call)
        if not (isinstance(rule, rules.FusionRule) and rule.leaves_order_open and call.complete):
            return False
        return isinstance(transfers.in_tiers(rule, rules.lanes_of(call)), PartialRanking)
    except ValueError:
        return False


def _covers(explanation: Explanation, fit: Fit, settings: Settings, moved: set[int]) -> bool:
    """Whether it says what the new settings do, and has not taken verdicts from a list that it leaves out."""
    if not explanation.arguments.issuperset(settings.arguments):
        return False
    limits = {rules.arguments_of(stage).get("limit") for stage in explanation.stages if not stage.is_retriever}
    if fit.traits and limits & settings.arguments.keys() & {*fit.traits.numbers}:
        return False  # It also multiplies that limit, say to choose how many to look at.
    left_out = explanation.lanes is not None and not moved.issubset(explanation.lanes) and fit.traits is not None
    return not left_out or (explanation.stages[-1].computable and "filters" not in getattr(fit.traits, "marks", ()))


def _differing(settings: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in recorded or recorded[key] != value}


def _slot_name(slot: Slot) -> str:
    return f"the input of {slot[0]}" if slot[1] != RESULT else f"what {slot[0] or 'the pipeline'} returns"


def _inherits_doubt(rule: rules.Rule, given: Sequence[Value]) -> bool:
    """Whether its output is partly known only because its one input is."""
    by_position = rule.computable and not (rule.is_fusion or rule.needs_scores)
    return by_position and len(given) == 1 and isinstance(given[0], PartialRanking)
