"""Whether two runs of one search did the same."""

from __future__ import annotations

from ranktrace.internal import PIPELINE, TEXT_KINDS, TEXTS, Call, Ranking, Trace
from ranktrace_replay.known_scores import close


def alike(a: Ranking | None, b: Ranking | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.ids == b.ids and (
        a.scores == b.scores or bool(a.scores and b.scores and all(map(close, a.scores, b.scores)))
    )


def closing_generate(trace: Trace) -> str | None:
    """The call at which a search may stop, since its ranking is settled by then."""
    if answer := next((call for call in trace.calls if "answer" in call.wiring.flags), None):
        return answer.name
    own = [call for call in trace.calls if call.wiring.parent == PIPELINE]
    last = max((call.position for call in own if call.kind not in TEXT_KINDS and call.error is None), default=None)
    if last is None or trace.root is None or (result := trace.root.wiring.result) is None:
        return None
    closing = [call.name for call in own if call.position > last and call.kind == "generate"]
    # The ranking is the last list, or was read from the one prompt. Any other was made after the answer.
    settled = (result.match == "same" and last in result.sources) or (result.shape == TEXTS and len(closing) == 1)
    return closing[0] if closing and settled else None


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


def drift(recorded: Trace, live: Trace) -> str | None:
    """The first call at which two runs of one search differ, in order or in scores beyond the tolerance."""
    old, new = (up_to_answer(trace, closing_generate(recorded)) for trace in (recorded, live))
    for name in {**old, **new}:
        a, b = old.get(name), new.get(name)
        if a is None or b is None or not alike(a.output, b.output):
            return name
        # A text that may quote a document is not recorded.
        if a.text != b.text and a.text is not None:
            return name
    return None if alike(recorded.ranking, live.ranking) else recorded.pipeline
