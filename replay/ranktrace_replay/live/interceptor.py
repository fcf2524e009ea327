"""Making the application's real code run with a change: the interceptor of a live replay."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from inspect import isasyncgen
from typing import Any, Literal

from ranktrace import rules
from ranktrace.internal import ActiveCall, Received, Spec, Stop, given_query, is_lazy, shapes
from ranktrace_evaluation.chunks import ChunkNames
from ranktrace_replay.change import Change, divide_settings, fusion_rule
from ranktrace_replay.facts import Assumption, Facts
from ranktrace_replay.live.memo import (
    Memo,
    ReturnKind,
    Undo,
    as_return_kind,
    copied,
    declared_return_kind,
    return_kind_of,
    then,
)
from ranktrace_replay.live.reach import Application
from ranktrace_replay.live.result_shape import Given
from ranktrace_replay.live.reuse import Use
from ranktrace_replay.live.stand_in import Sample, StandIn, argument_values, rule_of

Reuse = Literal["all", "check", "none"]
"""A check reuses nothing either, but like any other variant it keeps a retriever's own objects from being altered."""
_OF_THE_ENGINE = ("limit", "ties", "float32")


@dataclass
class QueryState:
    """What the variants of one query share."""

    facts: Facts
    application: Application
    stop_at: str | None
    """The `generate` call at which a search ends, unless answers were asked for."""
    removed: set[str]
    """The operators that any variant removes."""
    off: set[tuple[str, str]]
    """What is not to be reused."""
    memo: Memo = field(default_factory=Memo)
    scores: dict[Hashable, dict[str, float]] = field(default_factory=dict)
    return_kinds: dict[str, ReturnKind] = field(default_factory=dict)
    samples: dict[str, Sample] = field(default_factory=dict)
    stateful: set[str] = field(default_factory=set)
    """Operators that share a variable with the rest of the search, or with the next one."""
    work: Counter[str] = field(default_factory=Counter)
    names: dict[str, ChunkNames | None] = field(default_factory=dict)
    """By the query's text, so that an id stands for one chunk in every variant."""
    no_answers: bool = False
    """End at any `generate` call, whatever the record says of the search's ranking."""
    final: tuple[str, ...] = ()
    """Those of `lists_before_answer` that are taken for the ranking of a search that ended so."""
    partial: bool = False
    """A search that ended so is of use even if its ranking is unknown."""
    presumed: bool = False
    """Only the record vouches for `final`, since the code that makes the ranking comes after the answer."""


class ReplayInterceptor:
    """Applies a change to one search."""

    def __init__(self, state: QueryState, change: Change, reuse: Reuse, *, low_scores: bool = False) -> None:
        """With `low_scores`, any scores that have to be made up are negative and close together."""
        self._state, self._change, self._reuse, self._low_scores = state, change, reuse, low_scores
        self._memo = state.memo if reuse == "all" else Memo()
        self._thread = threading.current_thread()
        self._counts: Counter[str] = Counter()
        self._blocks: dict[str, Callable[[Any], Any]] = {}
        """What each makes of its output. A block still runs when it is removed or changed."""
        self._withheld: dict[str, str] = {}
        """Texts that removed blocks made, and that nothing should now be given."""
        self.refusal: str | None = None
        self.contexts: dict[str, Hashable] = {}
        """Each call's arguments, lists and limit aside."""
        self.replaced: list[str] = []
        """Blocks whose output was replaced by another. The application may have ignored that."""
        self.unfinished: set[str] = set()
        """Blocks that were to be replaced, and never reached their `output()`."""
        self.by_rule: set[str] = set()
        self.by_inference: set[str] = set()
        """Calls in which only an inferred rule says which argument a changed parameter is."""
        self.made_up_scores: set[str] = set()
        self.uses: set[Use] = set()
        self.stopped_at: str | None = None

    def refuse(self, reason: str) -> Stop:
        self.refusal = self.refusal or reason
        return Stop()

    def _settings(self, spec: Spec, name: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """New arguments; and new rule parameters that no argument can carry, with any new `rule`."""
        settings = self._change.sets(name)
        if not settings:
            return {}, {}
        names = {*given, *spec.positional, *spec.defaults}
        method = {"rule": settings.pop("rule")} if spec.kind == "fuse" and "rule" in settings else {}
        arguments, fixed = divide_settings(settings, names, rule_of(spec, self._state.facts))
        if method and "limit" in arguments.keys() - names:
            fixed["limit"] = arguments.pop("limit")
        if spec.rule is None and arguments.keys() - settings.keys():
            self.by_inference.add(name)
        return arguments, fixed | method

    def arguments(self, spec: Spec, bound: Mapping[str, Any]) -> Mapping[str, Any]:
        if spec.in_engine:
            return {}
        self._counts[spec.name] += 1
        name = spec.name if self._counts[spec.name] == 1 else f"{spec.name}#{self._counts[spec.name]}"
        return self._settings(spec, name, bound)[0]

    def revised(self, name: str, rule: rules.Rule) -> rules.Rule | None:
        if self._change.removes(name):
            return None
        settings = self._change.sets(name)
        try:
            if rule.is_fusion and "rule" in settings:
                # However it fuses, the engine breaks ties and rounds as it did.
                kept = {key: value for key, value in rules.parameters(rule).items() if key in _OF_THE_ENGINE}
                rule = replace(fusion_rule(settings.pop("rule")), **kept)
            if unknown := settings.keys() - rules.parameters(rule).keys():
                raise ValueError(f"it has no setting `{min(unknown)}`")
            return replace(rule, **settings)
        except ValueError as error:
            raise self.refuse(f"{name} cannot be changed in that way: {error}") from None

    def _can_stop(self) -> bool:
        """Whether an exception raised here reaches the search, which would wait for ever for a bare thread."""
        thread = threading.current_thread()
        pooled = getattr(getattr(thread, "_target", None), "__module__", None) == "concurrent.futures.thread"
        return thread is self._thread or pooled or asyncio._get_running_loop() is not None

    def function(self, call: ActiveCall, function: Callable[..., Any] | None) -> Any:
        if self._can_stop() or "side_effects" in call.spec.flags:
            return self._replacement(call, function)
        try:
            replacement = self._replacement(call, function)
        except Stop:
            return function
        if function is None:
            return None

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return replacement(*args, **kwargs)
            except Stop:
                return function(*args, **kwargs)

        return run

    def _replacement(self, call: ActiveCall, function: Callable[..., Any] | None) -> Any:
        state, spec = self._state, call.spec
        limit = rules.arguments_of(rule).get("limit", "") if (rule := rule_of(spec, state.facts)) else ""
        self.contexts[call.name] = state.memo.context(call, [limit])
        for value in call.arguments.values():
            if type(value) is str and value in self._withheld:
                raise self.refuse(ignored_output(self._withheld[value]))
        removed = self._change.removes(call.name)
        if call.name == state.stop_at or (state.no_answers and spec.kind == "generate"):
            if removed and spec.kind == "generate" and isinstance(refusal := state.facts.removals[spec.name], str):
                raise self.refuse(refusal)
            if self._can_stop():
                self.stopped_at = self.stopped_at or call.name
                return self._stopping(call, function)
        if spec.in_engine:
            return function
        if "side_effects" in spec.flags and (function is None or not (removed or spec.bypass)):
            raise self.refuse(f"{call.name} has side effects, so it is not run again; give it a bypass= function")
        arguments, fixed = self._settings(spec, call.name, call.arguments)
        if function is None:
            return self._begin_block(call, arguments, fixed)
        if state.application.state_of(spec.name, function, argument_values(call).values()):
            state.stateful.add(spec.name)

        def run(*args: Any, **kwargs: Any) -> Any:
            return_kind = state.return_kinds.get(spec.name) or declared_return_kind(function)
            if spec.bypass is not None and (removed or "side_effects" in spec.flags):
                return as_return_kind(spec.bypass(*args, **kwargs), return_kind)
            if removed or (fixed and any(is_lazy(received.value) for received in call.lists)):
                if any(isasyncgen(received.value) for received in call.lists):
                    return as_return_kind(self._unrun_later(self._stand_in(call, function), fixed), return_kind)
                return as_return_kind(self._unrun(self._stand_in(call, function), call.lists, fixed), return_kind)
            if fixed:
                state.work["calls"] += 1
                by_rule = self._stand_in(call, function).after_running(fixed)
                return then(function(*args, **kwargs), by_rule)
            sample = self._sampler(call)
            if self._may_reuse(call, "calls"):
                value, remembered = self._memo.run(call, lambda: function(*args, **kwargs), return_kind)
            else:
                value, remembered = function(*args, **kwargs), False
            state.work["calls_saved" if remembered else "calls"] += 1
            if remembered:
                self._note_use(call, "calls")
            state.return_kinds[spec.name] = return_kind = return_kind_of(value)
            return then(value, sample) if sample and return_kind in ("value", "coroutine") else value

        return run

    def _may_reuse(self, call: ActiveCall, what: str) -> bool:
        state, name = self._state, call.spec.name
        if self._reuse == "none" or (name, what) in state.off or name in state.stateful:
            return False
        # What an operator reads or runs besides its arguments may be just what the change altered.
        if what == "scores":
            return self._reuse == "all" and name not in state.facts.distrust and "undeclared" not in call.spec.flags
        record = state.facts.operators.get(name)
        self_contained = record is not None and not record.encloses and "undeclared" not in call.spec.flags
        return self_contained and Assumption("pure", call.name) not in state.facts.withdrawn

    def _note_use(self, call: ActiveCall, what: str, how: str = "") -> None:
        if changed := self._change.operators:
            self.uses.add(Use(call.spec.name, what, how, min(changed) if len(changed) == 1 else ""))

    def known_scores(self, call: ActiveCall) -> dict[str, float] | None:
        snapshot = call.lists[0].snapshot if call.lists else None
        ids = set(snapshot[0].ids) if snapshot else set()
        if not (snapshot and len(ids) == len(snapshot[0].ids) and self._may_reuse(call, "scores")):
            return None
        known = self._state.scores.setdefault((call.name, self.contexts[call.name]), {})
        if saved := len(ids & known.keys()):
            self._state.work["scores_saved"] += saved
            self._note_use(call, "scores", "more" if saved < len(ids) else "fewer" if saved < len(known) else "same")
        return known

    def _sampler(self, call: ActiveCall) -> Callable[[Any], Any] | None:
        """For an operator that a variant will remove: notes what it returns, before the application alters that."""
        state = self._state
        has_own_shape = call.spec.name in state.facts.misfits or call.spec.reader or call.asked
        if call.spec.name not in state.removed or call.name in state.samples or not has_own_shape:
            return None
        given = None
        with contextlib.suppress(Exception):
            given = Given.of(call.lists)
            given = given._replace(items=copied(given.items))

        def note(value: Any) -> Any:
            if not is_lazy(value):
                state.samples[call.name] = Sample(call, given, copied(value))
            return value

        return note

    def _stopping(self, call: ActiveCall, function: Callable[..., Any] | None) -> Any:
        """The generator's input is the final ranking, so any that is lazy is read before stopping."""
        taps = [received.value for received in call.lists if received.stream is not None]

        async def stop_later() -> None:
            for tap in taps:
                _ = [item async for item in tap] if isasyncgen(tap) else list(tap)
            raise Stop

        if function is not None and any(isasyncgen(tap) for tap in taps):
            return lambda *args, **kwargs: as_return_kind(stop_later(), declared_return_kind(function))
        for tap in taps:
            list(tap)
        raise Stop

    def _begin_block(self, call: ActiveCall, arguments: dict[str, Any], fixed: dict[str, Any]) -> None:
        removed = self._change.removes(call.name)
        if not (removed or arguments or fixed):
            if sample := self._sampler(call):
                self._blocks[call.name] = sample
            return
        if any(is_lazy(received.value) for received in call.lists):
            raise self.refuse(f"{call.name} is an rt.step block that uses up an iterator; give it a list")
        rule = rule_of(call.spec, self._state.facts)
        if arguments.keys() - (rules.arguments_of(rule).values() if rule else ()):
            raise self.refuse(f"{call.name} is an rt.step block, whose arguments cannot be changed; make it a function")
        self.unfinished.add(call.name)
        stand_in, undo = self._stand_in(call, None), Undo([received.value for received in call.lists])

        def instead(value: Any) -> Any:
            undo()
            return self._unrun(stand_in, call.lists, fixed)

        # A block runs with its old arguments, so its output is no test of the rule with new ones.
        self._blocks[call.name] = instead if removed or arguments else stand_in.after_running(fixed)

    def block_output(self, call: ActiveCall, value: Any) -> Any:
        if (finish := self._blocks.get(call.name)) is None:
            return value
        if not (self._change.removes(call.name) or self._change.sets(call.name)):
            return finish(value)
        self.unfinished.discard(call.name)
        own = shapes.read(value, call.spec.reader) if call.lists_out else None
        replacement = finish(value)
        if not call.lists_out and replacement != value:
            self._withheld.update((text, call.name) for text in ([value] if type(value) is str else value))
            self._withheld.pop(given_query(call) or "", None)
        elif call.lists_out and shapes.read(replacement, call.spec.reader) != own:
            self.replaced.append(call.name)
        return replacement

    def _stand_in(self, call: ActiveCall, function: Callable[..., Any] | None) -> StandIn:
        def made_up_scores(length: int) -> list[float | None]:
            self.made_up_scores.add(call.name)
            return [-1 - rank / 1000 if self._low_scores else length + 1.0 - rank for rank in range(length)]

        if not self._change.removes(call.name):
            self.by_rule.add(call.spec.name)
        return StandIn(call, function, self._state.facts, self._state.application, self.refuse, made_up_scores)

    def _unrun(self, stand_in: StandIn, lists: list[Received], fixed: dict[str, Any]) -> Any:
        call, samples = stand_in.call, self._state.samples
        if self._change.removes(call.name):
            return stand_in.removed(lists, samples.get(call.name) or samples.get(call.spec.name))
        return stand_in.by_declared_rule(lists, fixed)

    async def _unrun_later(self, stand_in: StandIn, fixed: dict[str, Any]) -> Any:
        lists = []
        for received in stand_in.call.lists:
            items = [item async for item in received.value] if isasyncgen(received.value) else received.value
            lists.append(Received(received.name, items, None, received.reader))
        return self._unrun(stand_in, lists, fixed)


def ignored_output(block: str) -> str:
    return f"the search did not go on with what {block}'s output() returned; write `hits = step.output(...)`"
