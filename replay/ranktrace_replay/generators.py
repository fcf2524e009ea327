"""The `generate` call that closes a search, and what the record shows of the ranking at that point."""

from __future__ import annotations

from ranktrace.internal import PIPELINE, TEXT_KINDS, TEXTS, Call, Ranking, Trace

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
    return "answer" in closing[0].wiring.flags or returns_last_list(trace) or from_prompt


def lists_before_answer(trace: Trace) -> dict[str, Ranking | None]:
    """Empty if no generator closes the search, or no list came before it."""
    last, closing = _closing(trace)
    if not closing or not (last or closing[0].received):
        return {}
    given = closing[0].received
    return {GIVEN: given[0] if len(given) == 1 else None, LAST: last.output if last else None}
