"""Whether two runs of one search did the same."""

from __future__ import annotations

from collections.abc import Mapping

from ranktrace import rules
from ranktrace.internal import PIPELINE, Call, Input, Ranking, Trace
from ranktrace_replay.generators import closing_generate
from ranktrace_replay.known_scores import ContradictionError, KnownScores, close, observed


def alike(a: Ranking | None, b: Ranking | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.ids == b.ids and (
        a.scores == b.scores or bool(a.scores and b.scores and all(map(close, a.scores, b.scores)))
    )


def closing_name(trace: Trace) -> str | None:
    return call.name if (call := closing_generate(trace)) else None


def up_to_answer(trace: Trace, closing: str | None) -> dict[str, Call]:
    """A live search may stop at its generator, whose text is no part of the ranking."""
    calls: dict[str, Call] = {}
    for call in trace.calls:
        if call.name == closing or "answer" in call.wiring.flags:
            inside = {call.position}
            for other in reversed(trace.calls[: call.position]):
                if other.wiring.parent in inside:
                    inside.add(other.position)
                    del calls[other.name]
            break
        calls[call.name] = call
    return calls


def drift(recorded: Trace, live: Trace, stopped_early: str | None = None) -> str | None:
    """The first call at which two runs of one search differ, in order or in scores beyond the tolerance.

    A fusion that puts ties in any order may do so, and what follows from that is no drift either. If the live
    search was stopped at a call before its ranking was made, only the calls before that one are compared.
    """
    old, new = (up_to_answer(trace, stopped_early or closing_name(recorded)) for trace in (recorded, live))
    reordered: set[int] = set()
    for name in {**old, **new}:
        a, b = old.get(name), new.get(name)
        if a is None and b is not None and _is_newly_seen(b, old, live):
            continue
        if a is None or b is None:
            return name
        # A text that may quote a document is not recorded.
        if alike(a.output, b.output) and (a.text == b.text or a.text is None):
            continue
        if not _differs_by_ties(a, b, reordered, recorded, live):
            return name
        reordered.add(a.position)
    if stopped_early or alike(recorded.ranking, live.ranking):
        return None
    result = recorded.root.wiring.result if recorded.root else None
    by_ties = recorded.ranking and live.ranking and result and _comes_from(result, reordered)
    return None if by_ties else recorded.pipeline


def _is_newly_seen(call: Call, recorded: Mapping[str, Call], live: Trace) -> bool:
    """Whether it is a step within an engine's request whose lanes the record does not have."""
    request = recorded.get(live.calls[call.wiring.parent].name) if call.wiring.parent != PIPELINE else None
    return request is not None and request.hides_lanes


def _comes_from(edge: Input, calls: set[int]) -> bool:
    """A list that untraced code made may come from any call."""
    return bool(calls.intersection(edge.sources) if edge.sources else calls)


def _rule(call: Call) -> rules.Rule | None:
    try:
        return rules.recorded(call)
    except ValueError:
        return None


def _ties_at_random(request: Call, trace: Trace) -> bool:
    steps = (_rule(call) for call in trace.calls if call.wiring.parent == request.position)
    return any(isinstance(rule, rules.FusionRule) and rule.ties == "any" for rule in steps)


def _same_scores(a: Ranking | None, b: Ranking | None) -> bool:
    """At each rank, and for each candidate that is in both."""
    if not (a and b and a.scores and b.scores) or len(a.ids) != len(b.ids):
        return False
    old, new = (dict(zip(each.ids, each.scores or (), strict=True)) for each in (a, b))
    return all(map(close, a.scores, b.scores)) and all(close(old[id], new[id]) for id in old.keys() & new.keys())


def _differs_by_ties(old: Call, new: Call, reordered: set[int], recorded: Trace, live: Trace) -> bool:
    """Whether an order of ties explains why the calls' results differ. `reordered` are the earlier ones that do."""
    if (old.output is None) != (new.output is None) or len(old.received) != len(new.received):
        return False
    if old.hides_lanes and _ties_at_random(new, live) and _same_scores(old.output, new.output):
        return True
    moved = [edge for edge, a, b in zip(old.wiring.inputs, old.received, new.received, strict=False) if not alike(a, b)]
    if not all(_comes_from(edge, reordered) for edge in moved):
        return False
    if (rule := _rule(old)) != _rule(new):
        return False
    if rule is not None and rule.computable and old.output is not None and new.output is not None:
        if not (moved or (isinstance(rule, rules.FusionRule) and rule.ties == "any")):
            return False
        try:
            rule.among(live.parents).check(rules.lanes_of(new), new.output)
        except ValueError:
            return False
        return True
    if moved and rule is not None and rule.per_candidate:
        try:
            KnownScores.of(rule, old).add(*observed(new, rule))
        except ContradictionError:
            return False
    inside = {at for at in reordered if recorded.calls[at].wiring.parent == old.position}
    encloses = old.wiring.result is not None and _comes_from(old.wiring.result, inside)
    return bool(moved) or encloses or any(reordered.intersection(each.sources) for each in old.wiring.arguments)
