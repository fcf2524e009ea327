"""A search's times without those of searching a hybrid request's lanes again, which the application never spends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

from ranktrace._capture.search import ActiveCall


def shorten(root: ActiveCall, calls: Sequence[ActiveCall], lengths: Mapping[ActiveCall, int]) -> None:
    """Give some calls these lengths, in nanoseconds, and move up whatever waited for them.

    A call is taken to have waited for all those beside it that had ended when it began. So time is saved only where
    no other call ran for as long.
    """
    children: dict[ActiveCall | None, list[ActiveCall]] = defaultdict(list)
    for call in sorted(calls, key=attrgetter("start_ns")):
        children[call.parent].append(call)

    def place(call: ActiveCall, start: int) -> None:
        ends = [(call.start_ns, start)]  # As they were, and as they are now.

        def moved(moment: int) -> int:
            past = [end for end in ends if end[0] <= moment] or ends[:1]
            return max(new for _, new in past) + moment - max(old for old, _ in past)

        for child in children[call]:
            if call in lengths and child.spec.in_engine:
                # It was searched after the request had ended. Only its length says anything of it.
                end = start + lengths[call]
                child.start_ns, child.end_ns = max(start, end - (child.end_ns - child.start_ns)), end
                continue
            old_end = child.end_ns
            place(child, moved(child.start_ns))
            if old_end:
                ends.append((old_end, child.end_ns))
        if call.end_ns:
            call.end_ns = start + lengths[call] if call in lengths else moved(call.end_ns)
        call.start_ns = start

    place(root, root.start_ns)
