"""What a change means for all the searches that are wired alike. It is worked out once, and holds no list."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ranktrace.internal import PIPELINE, Call, Output
from ranktrace_replay.change import Change
from ranktrace_replay.dataflow import Dataflow, Slot, mask
from ranktrace_replay.facts import Assumption, Facts

_REMEMBERED_CALLS = 20_000


class Plan:
    """Calls go by their positions."""

    def __init__(self, calls: Sequence[Call], dataflow: Dataflow, change: Change, facts: Facts) -> None:
        self.removed = {call.position for call in calls if change.removes(call.name)}
        self.settings: dict[int, dict[str, Any]] = {
            call.position: found for call in calls if change.settings and (found := change.sets(call.name))
        }
        targets = self.removed | self.settings.keys()
        self.around = enclosing(calls, targets)
        """The calls that have a target inside them."""
        self.starts = targets | self.around
        """The calls that the change reaches whatever they are given."""
        ruled = [call for call in calls if targets and call.kind == "fuse" and call.wiring.rule is not None]
        self.fusions = [call.position for call in ruled if call.operator not in facts.distrust]
        self.obstacles = [call.position for call in calls if self._may_refuse(call, facts)]
        """Those that may stand in the way of an answer, though the final ranking does not come from them."""
        self.answer = next((call.position for call in calls if "answer" in call.wiring.flags), None)
        self.writers = mask(call.position for call in calls if call.operator in facts.writers)
        self.remaining_writers = self.writers & ~mask(self.removed)
        self.outputs: dict[Slot, int] = {
            slot: dataflow.positions[flow.operator]
            for slot, feed in dataflow.feeds.items()
            if feed.certain and not feed.may_cut and isinstance(flow := feed.options[0], Output)
            if facts.profile.glue(slot, feed) is None and slot not in facts.profile.rescored
            if Assumption("copy", slot[0], str(slot[1])) not in facts.withdrawn
        }
        """The slots that get just the output of an earlier call, as nearly all do."""

    def _may_refuse(self, call: Call, facts: Facts) -> bool:
        return (
            (call.position in self.removed and isinstance(facts.removals[call.operator], str))
            or bool(facts.operators[call.operator].encloses)
            or call.kind == "route"
            or "unfinished" in call.wiring.flags
        )


def plan_of(calls: Sequence[Call], dataflow: Dataflow, change: Change, facts: Facts) -> Plan:
    key = (dataflow, change.without, change.settings)
    if (found := facts.plans.get(key)) is None:
        if len(facts.plans) * len(calls) >= _REMEMBERED_CALLS:
            facts.plans.clear()
        found = facts.plans[key] = Plan(calls, dataflow, change, facts)
    return found


def enclosing(calls: Sequence[Call], positions: Iterable[int]) -> set[int]:
    """The calls that those ran inside, at any depth."""
    found = {PIPELINE}
    for position in positions:
        while (position := calls[position].wiring.parent) not in found:
            found.add(position)
    return found - {PIPELINE}
