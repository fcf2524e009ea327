"""Making the application's real code run with a change: the interceptor of a live replay."""

from __future__ import annotations

import asyncio
import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from inspect import isasyncgen
from typing import Any

from ranktrace import ops, rules
from ranktrace.internal import ActiveCall, Held, Received, Spec, Stop, given_query, is_lazy, shapes
from ranktrace_replay.change import Change, divide_settings
from ranktrace_replay.live.memo import Memo, ReturnKind, Undo, as_return_kind, declared_return_kind, return_kind_of
from ranktrace_replay.pipeline_profile import ROOT, WITHOUT_IDS, Assumption, Facts, Removal


@dataclass
class QueryState:
    """What the variants of one query share."""

    facts: Facts
    stop_at: str | None
    """The `generate` call at which a search ends, unless answers were asked for."""
    memo: Memo = field(default_factory=Memo)
    scores: dict[Hashable, dict[str, float]] = field(default_factory=dict)
    return_kinds: dict[str, ReturnKind] = field(default_factory=dict)
    mutates_inputs: set[str] = field(default_factory=set)
    """Operators whose changes to their inputs may reach another operator, which a rule in their place would not do."""
    work: Counter[str] = field(default_factory=Counter)


class ReplayInterceptor:
    """Applies a change to one search. With `reuse` off, every operator really runs."""

    def __init__(self, state: QueryState, change: Change, *, reuse: bool = True) -> None:
        self._state, self._change, self._reuse = state, change, reuse
        self._thread = threading.current_thread()
        self._counts: Counter[str] = Counter()
        self._undo: dict[str, Undo] = {}
        """A block still runs when it is removed or changed, and may alter its inputs in place."""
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

    def _refuse(self, reason: str) -> Stop:
        self.refusal = self.refusal or reason
        return Stop()

    def _settings(self, spec: Spec, name: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """New arguments, and new rule parameters that no argument can carry."""
        settings = self._change.sets(name)
        if not settings:
            return {}, {}
        return divide_settings(settings, {*given, *spec.positional, *spec.defaults}, spec.rule)

    def arguments(self, spec: Spec, bound: Mapping[str, Any]) -> Mapping[str, Any]:
        self._counts[spec.name] += 1
        name = spec.name if self._counts[spec.name] == 1 else f"{spec.name}#{self._counts[spec.name]}"
        return self._settings(spec, name, bound)[0]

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
        limit = rules.arguments_of(spec.rule).get("limit", "") if spec.rule else ""
        self.contexts[call.name] = state.memo.context(call, [limit])
        for value in call.arguments.values():
            if type(value) is str and value in self._withheld:
                raise self._refuse(ignored_output(self._withheld[value]))
        removed = self._change.removes(call.name)
        if call.name == state.stop_at:
            if removed and isinstance(refusal := state.facts.removals[spec.name], str):
                raise self._refuse(refusal)
            if self._can_stop():
                return self._stopping(call, function)
        if "side_effects" in spec.flags and (function is None or not (removed or spec.bypass)):
            raise self._refuse(f"{call.name} has side effects, so it is not run again; give it a bypass= function")
        arguments, fixed = self._settings(spec, call.name, call.arguments)
        if function is None:
            if removed or arguments or fixed:
                if any(is_lazy(received.value) for received in call.lists):
                    raise self._refuse(f"{call.name} is a block that uses up an iterator; give it a list")
                self.unfinished.add(call.name)
                self._undo[call.name] = Undo([received.value for received in call.lists])
            return None

        def run(*args: Any, **kwargs: Any) -> Any:
            return_kind = state.return_kinds.get(spec.name) or declared_return_kind(function)
            if spec.bypass is not None and (removed or "side_effects" in spec.flags):
                return as_return_kind(spec.bypass(*args, **kwargs), return_kind)
            if removed or fixed:
                if any(isasyncgen(received.value) for received in call.lists):
                    return as_return_kind(self._stand_in_later(call, fixed), return_kind)
                return as_return_kind(self._stand_in(call, call.lists, fixed), return_kind)
            if self._may_reuse(call):
                value, remembered = state.memo.run(call, lambda: function(*args, **kwargs), return_kind)
            else:
                value, remembered = function(*args, **kwargs), False
            state.work["calls_saved" if remembered else "calls"] += 1
            state.return_kinds[spec.name] = return_kind_of(value)
            self._watch(call, value)
            return value

        return run

    def _watch(self, call: ActiveCall, value: Any) -> None:
        noticed = any(name != ROOT for name, _ in self._state.facts.profile.rescored)
        for given in call.lists if call.spec.rule else ():
            if value is given.value or (noticed and shapes.read(given.value, given.reader) != given.snapshot):
                self._state.mutates_inputs.add(call.spec.name)

    def _may_reuse(self, call: ActiveCall) -> bool:
        facts = self._state.facts
        record = facts.operators.get(call.spec.name)
        # What an operator reads or runs besides its arguments may be just what the change altered.
        self_contained = record is not None and not record.encloses and "undeclared" not in call.spec.flags
        return self._reuse and self_contained and Assumption("pure", call.name) not in facts.withdrawn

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

    def block_output(self, call: ActiveCall, value: Any) -> Any:
        if (undo := self._undo.get(call.name)) is None:
            return value
        self.unfinished.discard(call.name)
        own = shapes.read(value, call.spec.reader) if call.lists_out else None
        self._watch(call, value)
        undo()
        arguments, fixed = self._settings(call.spec, call.name, call.arguments)
        if call.spec.rule is not None and arguments.keys() - call.spec.rule_arguments:
            raise self._refuse(f"{call.name} is a block, so it cannot be given other arguments; make it a function")
        replacement = self._stand_in(call, call.lists, fixed)
        if not call.lists_out and replacement != value:
            self._withheld[value] = call.name
        elif call.lists_out and shapes.read(replacement, call.spec.reader) != own:
            self.replaced.append(call.name)
        return replacement

    async def _stand_in_later(self, call: ActiveCall, fixed: dict[str, Any]) -> Any:
        lists = []
        for received in call.lists:
            items = [item async for item in received.value] if isasyncgen(received.value) else received.value
            lists.append(Received(received.name, items, None, received.reader))
        return self._stand_in(call, lists, fixed)

    def _stand_in(self, call: ActiveCall, lists: list[Received], fixed: dict[str, Any]) -> Any:
        if not self._change.removes(call.name):
            return self._by_rule(call, lists, fixed)
        facts = self._state.facts
        removal = facts.misfits.get(call.spec.name) or facts.removals[call.spec.name]
        if isinstance(removal, str):
            raise self._refuse(removal)
        if removal is Removal.QUERY:
            if (query := given_query(call)) is None:
                raise self._refuse(f"{call.name} was given no text that could stand in for its own; give it a bypass=")
            return query
        as_map = any(shape.startswith("map:") for shape in facts.operators[call.spec.name].shapes_out)
        if removal is Removal.NOTHING:
            return {} if as_map else []
        try:
            read = [ops.listed(received.value, received.reader) for received in lists]
        except (TypeError, ValueError) as error:
            raise self._refuse(f"the inputs of {call.name} cannot stand in for it: {error}") from None
        items = [item for lane, _ in read for item in lane]
        places = rules.first_occurrences([key for _, ranking in read for key in ranking.ids])
        # What comes out now has the shape of what went in.
        call.spec = dataclasses.replace(call.spec, reader=next((r.reader for r in lists if r.reader), None))
        return dict(items[place] for place in places) if as_map else [items[place] for place in places]

    def _by_rule(self, call: ActiveCall, lists: list[Received], fixed: dict[str, Any]) -> Any:
        """The code cannot be given the new value, so its checked rule runs in its place."""
        spec, facts = call.spec, self._state.facts
        record = facts.operators[spec.name]
        usable = spec.rule is not None and spec.rule.computable and spec.name not in facts.distrust
        fits = record.shapes_in <= record.shapes_out | {"list:"} and not any(received.reader for received in lists)
        fits = fits and WITHOUT_IDS.isdisjoint(record.shapes_out)
        # A fusion may follow its rule and yet hand on the scores that its candidates came with.
        scores_alike = record.scores_follow or record.rescores or record.shapes_out <= {"list:", "list:id"}
        if spec.rule is None or not (usable and fits and scores_alike) or spec.name in self._state.mutates_inputs:
            raise self._refuse(f"the code of {call.name} cannot be given that value; make it an argument of a function")
        values = {**spec.defaults, **{n: v.value if type(v) is Held else v for n, v in call.arguments.items()}}
        rule = rules.resolve(spec.rule, values)
        self.by_rule.add(spec.name)
        return ops.apply(dataclasses.replace(rule, **fixed), [received.value for received in lists], call)

    def known_scores(self, call: ActiveCall) -> dict[str, float] | None:
        state = self._state
        if not self._reuse or call.spec.name in state.facts.distrust:
            return None
        known = state.scores.setdefault((call.name, self.contexts[call.name]), {})
        snapshot = call.lists[0].snapshot if call.lists else None
        state.work["scores_saved"] += sum(key in known for key in snapshot[0].ids) if snapshot else 0
        return known


def ignored_output(block: str) -> str:
    return f"the search did not go on with what {block}'s output() returned; write `hits = step.output(...)`"
