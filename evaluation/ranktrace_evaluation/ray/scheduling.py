"""Handing partitions to Ray actors, and those of one that died to the others and to its successor.

Ray Data could do this, but takes each process seconds to import, and polls.
"""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

RETRIES = 2
"""Of a partition whose worker died, and of a worker's start."""
_STARTING_SECONDS = 300

log = logging.getLogger("ranktrace")


class CrashError(Exception):
    """One partition has killed too many workers."""


class _Call(NamedTuple):
    reference: Any
    number: int | None
    """Of its partition. None for the call that shows that the worker has started."""


class _Worker:
    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.calls = deque([_Call(actor.ready.remote(), None)])
        """Those that it has yet to answer. It takes them in this order."""

    def wants_more(self, spare: bool) -> bool:
        """With partitions to spare, it holds a second, so as not to idle while its answer is read."""
        return not self.calls or (spare and len(self.calls) == 1 and self.calls[0].number is not None)


def cause_of(error: BaseException) -> str:
    """Ray puts what an actor's constructor raised after a traceback."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if "creation task" in lines[0] else 0].rstrip(".")


def answers(start: Callable[[], Any], size: int, partitions: Sequence[Any]) -> Generator[dict[str, Any], None, None]:
    """Each partition's answer once, as it comes, with its `number` and its `worker`'s. Closing it ends the workers.

    `start` makes an actor that has the methods `ready` and `answer`.
    """
    import ray

    due, deaths = deque(range(len(partitions))), Counter[int | None]()
    workers = [_Worker(start()) for _ in range(min(size, len(partitions)))]

    def hand_out() -> None:
        for spare in (False, True):
            for worker in workers:
                if due and worker.wants_more(spare and len(due) > len(workers)):
                    worker.calls.append(_Call(worker.actor.answer.remote(partitions[due[0]]), due.popleft()))

    try:
        # Else the first to start could take all of a short job.
        starts = [worker.calls[0].reference for worker in workers]
        if starts and not ray.wait(starts, num_returns=len(starts), timeout=_STARTING_SECONDS)[0]:
            raise ray.exceptions.GetTimeoutError(f"no worker started in {_STARTING_SECONDS} seconds")
        while due or any(call.number is not None for worker in workers for call in worker.calls):
            awaited = {worker.calls[0].reference: place for place, worker in enumerate(workers) if worker.calls}
            [reference], _ = ray.wait(list(awaited))
            calls = workers[place := awaited[reference]].calls
            number, answer = calls.popleft().number, None
            try:
                answer = ray.get(reference)
            except ray.exceptions.RayTaskError:
                raise
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                deaths[number] += 1
                if number is None and deaths[number] > RETRIES * len(workers):
                    raise
                if number is None:
                    log.warning("a Ray worker failed to start, and is started again: %s", cause_of(error))
                elif deaths[number] > RETRIES:
                    raise CrashError from None
                lost = (number, *(call.number for call in calls))
                due.extendleft(reversed([each for each in lost if each is not None]))
                ray.kill(workers[place].actor)
                workers[place] = _Worker(start())
            hand_out()
            if answer is not None:
                yield answer | {"number": number, "worker": place}
    finally:
        # One that is idle ends in good order, once nothing refers to it.
        for worker in workers:
            if worker.calls:
                ray.kill(worker.actor)
        workers.clear()
