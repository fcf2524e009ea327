"""The `generate` call that closes a search, and what the record shows of the ranking at that point."""

from __future__ import annotations

from collections.abc import Container, Iterator

from ranktrace.internal import PIPELINE, TEXT_KINDS, TEXTS, Call, Cut, Flow, Output, Ranking, Step, Trace, description

GIVEN, LAST = "given", "last"
"""The list that the closing generator is given, and the last that an operator returned before it."""


def _closing(trace: Trace) -> tuple[Call | None, list[Call]]:
    """The last call to make a list before the answer, and the `generate` calls after it."""
    own = [call for call in trace.calls if call.wiring.parent == PIPELINE]
    own = own[: next((at + 1 for at, call in enumerate(own) if "answer" in call.wiring.flags), None)]
    last = next((call for call in reversed(own) if call.kind not in TEXT_KINDS and call.error is None), None)
    return last, [call for call in own if call.kind == "generate" and (last is None or call.position > last.position)]


def closing_generate(trace: Trace) -> Call | None:
    """The first `generate` call after which no operator ranks."""
    return next(iter(_closing(trace)[1]), None)


def returns_last_list(trace: Trace) -> bool:
    last, result = _closing(trace)[0], trace.root and trace.root.wiring.result
    return bool(last and result and result.match == "same" and last.position in result.sources)


def is_settled(trace: Trace) -> bool:
    """Whether the ranking is known to be made before the closing generator is called."""
    if not (closing := _closing(trace)[1]):
        return False
    result = trace.root and trace.root.wiring.result
    from_prompt = bool(result and result.shape == TEXTS and len(closing) == 1)
    as_recorded = "answer" in closing[0].wiring.flags or returns_last_list(trace)
    return from_prompt or (as_recorded and not other_rankings(trace) and not _chooses_afterwards(trace))


def _body(trace: Trace) -> description.Body | None:
    code = trace.root and trace.root.wiring.code
    found = description.from_json(code) if code else None
    return next((body for body in found.bodies if not body.name), None) if found else None


def _operators(flow: Flow) -> set[str]:
    return {each.operator for each in flow.walk() if isinstance(each, Output)}


def _parts(flow: Flow, whole: Container[Flow] = ()) -> Iterator[Flow]:
    """What a response or a stream is put together from. One that is in `whole` is not taken apart."""
    holds = isinstance(flow, description.OneOf | description.Unless) or (
        isinstance(flow, Step) and flow.traits.keeps_list
    )
    if holds and flow not in whole:
        for part in flow.parts:
            yield from _parts(part, whole)
    elif not isinstance(flow, description.Length):
        yield flow


def _listing(trace: Trace) -> set[str]:
    return {call.operator for call in trace.calls if call.kind not in TEXT_KINDS}


def other_rankings(trace: Trace) -> list[Flow]:
    """The lists that the code returns in place of the one before the answer.

    The record cannot show a cut or a sort that changed nothing in this search. The description of the code does.
    """
    last, closing = _closing(trace)
    if not closing or (body := _body(trace)) is None:
        return []
    before: set[Flow] = {Output(last.operator)} if last and returns_last_list(trace) else set()
    if answer := next((call for call in closing if "answer" in call.wiring.flags), None):
        given = (flow for each in body.callees if each.operator == answer.operator for _, flow in each.given)
        before = {part for flow in given for part in _parts(flow)}
    listing = _listing(trace)
    returned = [part for part in _parts(body.result, before) if _operators(part) & listing]
    if not before.isdisjoint(returned):
        return []
    # An operator's own list that differs from the ranking is an earlier stage's.
    ids = trace.ranking and trace.ranking.ids
    alike = {call.operator for call in trace.calls if call.output and call.output.ids == ids}
    return [part for part in returned if not isinstance(part, Output) or part.operator in alike]


def may_be_cut(trace: Trace, length: int) -> bool:
    """Whether the code has a cut that left the recorded ranking whole, and would shorten one of this length."""
    recorded = len(trace.ranking.ids) if trace.ranking else 0
    flows = [each for flow in other_rankings(trace) for each in flow.walk()] if length > recorded else []
    cuts = [each.stop for each in flows if isinstance(each, Cut)]
    cuts += [cut for each in flows if isinstance(each, Step) for cut in each.traits.cuts]
    return any(type(cut) is int and recorded <= cut < length for cut in cuts)


def _chooses_afterwards(trace: Trace) -> bool:
    """Whether a test may choose what is returned beside the answer, such as the hits or none."""
    if (body := _body(trace)) is None or not isinstance(body.result, description.OneOf):
        return False
    if not (tested := [_operators(branch.source) for branch in body.branches if branch.on != "index"]):
        return False
    writers, listing = {call.operator for call in _closing(trace)[1]}, _listing(trace)
    tests_answer = any(each & writers for each in tested)
    ways = set()
    for option in body.result.sources:
        if isinstance(option, description.Unless) and option.operator in writers:
            continue
        lists = frozenset(part for part in _parts(option) if _operators(part) & listing)
        if lists or option == description.Joined(()) or (tests_answer and not _operators(option)):
            ways.add(lists)
    return len(ways) > 1


def lists_before_answer(trace: Trace) -> dict[str, Ranking | None]:
    """Empty if no generator closes the search, or no list came before it."""
    last, closing = _closing(trace)
    if not closing or not (last or closing[0].received):
        return {}
    given = closing[0].received
    return {GIVEN: given[0] if len(given) == 1 else None, LAST: last.output if last else None}
