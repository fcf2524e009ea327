"""What a change does to the candidates themselves, of which the record has only ids and scores."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property

from ranktrace.internal import Call, Ranking, Traits
from ranktrace_evaluation.chunks import same_chunks
from ranktrace_replay.dataflow import Dataflow
from ranktrace_replay.facts import Facts
from ranktrace_replay.offline.plan import Plan
from ranktrace_replay.partial_ranking import Value

_STRANGER = "\n"
"""No id has one."""


class _Everyone:
    def __contains__(self, id: object) -> bool:
        return True


_EVERYONE = _Everyone()


class CandidateObjects:
    def __init__(self, calls: Sequence[Call], dataflow: Dataflow, facts: Facts, plan: Plan) -> None:
        self._calls, self._dataflow, self._facts, self._plan = calls, dataflow, facts, plan
        self._sharing = 0
        """The mask of the calls whose outputs may now share objects that they did not share when recorded."""
        self.are_altered = False
        """Whether any field but the score may now differ."""
        self._rewritten: dict[Container[int], int] = {}
        """Fields that are no longer written as they were, each with the first call that did."""
        self._swapped: set[str] = set()
        """The ids that may now come from another lane."""
        self.unread: list[Call] = []
        """Removed calls of which nobody knows whether they wrote any field."""

    # Scores that are overwritten in place.

    def expose(self, changed: Call) -> None:
        """Objects from its inputs now go where they did not, and an operator there may overwrite their scores."""
        self._sharing |= self._dataflow.kin[changed.position]

    def overwritten(self, source: int, reader: int, touched: int, *, seen: bool = False) -> bool:
        """Whether the calls between the two may now leave other scores on the source's candidates.

        `touched` is the mask of those that the change reaches. With `seen`, the record shows that one does write there.
        """
        if not 0 <= source < reader - 1:
            return False
        between, plan = (1 << reader) - (2 << source), self._plan
        if touched & between & (between if seen else plan.writers & self._dataflow.kin[source]):
            return True
        return bool(self._sharing >> source & 1 and self._sharing & between & plan.remaining_writers)

    # Other fields.

    def note_rewrite(self, call: Call) -> None:
        """It is removed, or has a setting that nothing explains."""
        traits = self._facts.traits[call.operator]
        if (
            call.kind == "expand"
            and call.output
            and same_chunks((call.received[0] or Ranking([])).ids, call.output.ids)
        ):
            self._rewrite(call, _EVERYONE)  # It does nothing to the list, so it fills it in.
        elif traits and traits.writes:
            self._rewrite(call, traits.writes)
        if call.kind != "fuse" and (traits is None or "opaque" in traits.marks):
            self.unread.append(call)

    def _rewrite(self, call: Call, fields: Container[int]) -> None:
        self._rewritten[fields] = min(call.position, self._rewritten.get(fields, call.position))
        self.are_altered = True

    def note_output(self, call: Call, new: Value) -> None:
        if self._facts.profile.differing and call.output and call.kind in ("retrieve", "fuse"):
            if call.kind == "retrieve":
                gone = set(call.output.ids).difference(new.ids if isinstance(new, Ranking) else ())
                self._swapped |= gone & self._in_several_lanes
            elif call.position in self._plan.removed or self._plan.settings.get(call.position, {}).get("rule"):
                self._swapped |= self._in_several_lanes
            self.are_altered |= bool(self._swapped)

    @cached_property
    def _in_several_lanes(self) -> set[str]:
        lanes = (set(call.output.ids) for call in self._calls if call.kind == "retrieve" and call.output)
        return {id for id, count in Counter(id for lane in lanes for id in lane).items() if count > 1}

    def strangers(self, reader: int, traits: Sequence[Traits | None]) -> Container[str]:
        """The ids under which code with these traits may now meet other contents than it did."""
        if not self.are_altered:
            return ()
        is_opaque = any(each is None or "opaque" in each.marks for each in traits)
        reads = {field for each in traits if each for field in each.reads}
        for fields, position in self._rewritten.items():
            if position < reader and (is_opaque or fields is _EVERYONE or any(f in fields for f in reads)):
                return _EVERYONE
        return self._swapped if is_opaque or reads & self._facts.profile.differing else ()


def as_strangers(value: Value, ids: Container[str]) -> Value:
    """Under ids for which nothing is recorded, until `as_themselves`."""
    return _renamed(value, [id + _STRANGER * (id in ids) for id in value.ids])


def as_themselves(value: Value) -> Value:
    return _renamed(value, [id.removesuffix(_STRANGER) for id in value.ids])


def _renamed(value: Value, ids: list[str]) -> Value:
    return value._replace(ids=ids) if isinstance(value, Ranking) else replace(value, ids=ids, tight=False, history=None)
