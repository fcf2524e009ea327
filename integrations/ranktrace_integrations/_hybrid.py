"""Recording one hybrid request as the operators that its engine ran, and changing it for a live replay."""

from __future__ import annotations

import asyncio
import contextvars
import importlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ranktrace.internal import (
    HYBRID_ARGUMENT,
    STOCK_COMPONENT,
    ActiveCall,
    Interceptor,
    Reader,
    Spec,
    capture_failed,
    contents,
    context,
    count,
    current_call,
    held,
    require_extra,
    start_aside,
    traced_operator,
    warn_once,
)
from ranktrace.rules import Page, Pointwise, Prefix, Threshold, TopK
from ranktrace_integrations._patching import Hooks, finish, set_within
from ranktrace_integrations._plan import CUT, FUSION, RESCORE, THRESHOLD, EngineStep, Hit, Lane, Plan, steps_of
from ranktrace_integrations._plan import Rescoring as Rescoring

__all__ = ["EngineIntegration", "Hit", "HybridRequest", "Lane", "Plan", "Rescoring", "UnsupportedError", "recording"]

_in_request: contextvars.ContextVar[bool] = contextvars.ContextVar("ranktrace_in_request", default=False)
_previous: dict[tuple[str, str], Any] = {}
"""`Spec.previous` for all requests, whose specs last for one call."""
_tasks: dict[asyncio.Task[None], Callable[[], None]] = {}
"""An event loop keeps no task alive. Each has what must be done when it ends."""


class UnsupportedError(ValueError):
    """The engine has no request that makes this change, or its lanes cannot be recorded. The message says why."""


class HybridRequest(ABC):
    """One request of the application's. For a client that is not async, none of the coroutines suspends."""

    engine: str
    plan: Plan
    client: Any = None
    """What the application called."""
    methods: Sequence[str] = ()
    """Where it calls a query that it has built up: the names of the methods that send one, and return its hits."""
    asynchronous: bool = False
    sees_lanes: bool = False
    """`search_lane` only hands back what `send` saw, so the lanes are recorded in every search."""
    fusion_arguments: Mapping[str, Any] = {}
    """Recorded with the fusion, for `suggest`."""

    @abstractmethod
    async def send(self, changed: Plan | None) -> Any:
        """The engine's response to the application's own request, or in a live replay to a changed one."""

    @abstractmethod
    def hits(self, response: Any) -> list[Hit]:
        """It must leave the response as it is."""

    @abstractmethod
    async def search_lane(self, lane: Lane) -> list[Hit]:
        """Alone, and at its own limit. In production this runs after the search has ended, perhaps in a thread."""

    def detach(self) -> None:  # noqa: B027
        """The lanes will be searched beside the application: copy what it may change, or raise `UnsupportedError`."""

    async def prepare(self) -> None:  # noqa: B027
        """Complete the plan with what must be asked of the engine. It runs only if the lanes are to be seen."""

    async def rescore(self, plan: Plan) -> list[Hit]:
        """All the candidates of the plan's rescoring, in its order."""
        raise NotImplementedError


class EngineIntegration(Hooks):
    share = 0.0

    def begin(self, module: str, share: float = 0.0) -> None:
        check_share(share)
        require_extra(self.extra, module)
        importlib.import_module(module)  # A broken installation is an error, not an unknown version.
        self.share, self.installed = share, True

    async def run(self, request: HybridRequest) -> Any:
        """Returns the engine's own response."""
        if current_call() is None:
            return await request.send(None)
        return await as_operator(request, self.share, lambda record: record())


def check_share(share: float) -> None:
    if not isinstance(share, int | float) or not 0 <= share <= 1:
        raise ValueError(f"share is a number from 0 to 1, not {share!r}")


def recording() -> bool:
    """Whether a request that is made now belongs to a search, and is not one of ranktrace's own."""
    return current_call() is not None and not _in_request.get()


def as_operator(
    request: HybridRequest, share: float, run: Callable[[Callable[[], Coroutine[Any, Any, Any]]], Any]
) -> Any:
    """Call `run` as the request's operator, with what sends and records it. Returns a coroutine if `run` does."""
    called: Sequence[int | str] = request.methods if request.client is None else [id(request.client)]
    if (outer := current_call()) is not None:
        outer.search.components = {**dict.fromkeys(called, True), **(outer.search.components or {})}
    reader = _Candidates(request)
    spec = Spec("retrieve", f"{request.engine}_hybrid", reader, inputs=(), previous=_previous, origin=STOCK_COMPONENT)

    async def record(given: Mapping[str, Any]) -> Any:
        if (call := current_call()) is None or call is outer:  # The search has too many calls for one more.
            return await request.send(None)
        if (interceptor := call.search.interceptor) is not None and given != {"request": request}:
            raise interceptor.refuse(f"{call.name} has no settings; set those of the operators inside it")
        with set_within(_in_request, True):
            return await _Recording(request, call, reader).run(share)

    def body(**given: Any) -> Any:
        return run(lambda: record(given))

    traced = traced_operator(spec, body)
    spec.defaults = {HYBRID_ARGUMENT: request.engine}
    # As an object that differs from search to search, replay takes it to depend on earlier results.
    return traced(request=request)


class _Seen(NamedTuple):
    steps: list[EngineStep]
    nanoseconds: Mapping[str, int]
    """By step, how long it took to search again."""


class _Recording:
    def __init__(self, request: HybridRequest, call: ActiveCall, reader: _Candidates) -> None:
        self._request, self._call, self._search, self._reader = request, call, call.search, reader
        self._number = int(call.name.partition("#")[2] or 1)

    async def run(self, share: float) -> Any:
        request, search, interceptor = self._request, self._search, self._search.interceptor
        if interceptor is not None:
            await request.prepare()
        if interceptor is not None and (changed := self._changed(interceptor)) != request.plan:
            try:
                response = await self._send(changed)
            except UnsupportedError as error:
                raise interceptor.refuse(f"{error}; replay offline") from None
            if (seen := await self._look(changed, _plain(request.hits(response)))) is None:
                raise interceptor.refuse(f"{request.engine} did not answer the changed request as its lanes say")
            self._record(seen, response, self._reader)
            return response
        response = await self._send(None)
        try:
            if search.evaluating or request.sees_lanes:
                if seen := await self._look(None, _plain(request.hits(response))):
                    self._record(seen, response, self._reader)
            # The end of a search's id is random, and the same for all its requests.
            elif search.sampled and search.deliver is None and int(search.id[-8:], 16) < share * 16**8:
                self._look_later(_plain(request.hits(response)))
        except UnsupportedError as error:
            self._unsupported(error)
        except Exception as error:
            capture_failed(error)
        return response

    async def _send(self, changed: Plan | None) -> Any:
        """Only this counts in the latency, where the search goes on to wait for its lanes."""
        start = time.perf_counter_ns()
        response = await self._request.send(changed)
        if self._search.evaluating and not self._request.sees_lanes:
            self._search.lengths[self._call] = time.perf_counter_ns() - start
        return response

    def _unsupported(self, error: UnsupportedError) -> None:
        problem = f"ranktrace records a request to {self._request.engine} as one operator"
        warn_once(("unsupported lanes", self._request.engine), f"{problem}, as {error}.")

    def _changed(self, interceptor: Interceptor) -> Plan:
        plan, engine = self._request.plan, self._request.engine

        def revised(name: str, rule: Any) -> Any:
            return interceptor.revised(f"{engine}_{name}" + (f"#{self._number}" if self._number > 1 else ""), rule)

        lanes = []
        for name, lane in zip(plan.lane_names, plan.lanes, strict=True):
            if (depth := revised(name, Prefix(lane.limit))) is not None and depth.limit is None:
                raise interceptor.refuse(f"{engine}_{name} must have a limit")
            lanes.append(replace(lane, limit=depth.limit if depth else 0))
        if (fusion := revised(FUSION, plan.fusion)) is None:
            raise interceptor.refuse(f"{engine} cannot be asked for its lanes with no fusion; replay offline")
        if len(getattr(fusion, "weights", None) or lanes) != len(lanes):
            raise interceptor.refuse(f"{engine}_{FUSION} takes {len(lanes)} weights, one for each lane")
        if fusion.max_length is not None and plan.rescoring is None:
            raise interceptor.refuse(f"{engine}_{FUSION} has no limit of its own; set {engine}_{CUT}.limit")
        rescore, threshold = revised(RESCORE, Pointwise()), revised(THRESHOLD, Threshold(plan.min_score))
        if rescore not in (None, Pointwise()) or (threshold and threshold != Threshold(threshold.minimum)):
            raise interceptor.refuse(f"a request to {engine} has no such setting; replay offline")
        cut = revised(CUT, Page(plan.limit, plan.offset) if plan.offset else TopK(plan.limit))
        limit = sum(lane.limit for lane in lanes) if cut is None or cut.limit is None else cut.limit
        min_score = threshold and threshold.minimum
        return Plan(tuple(lanes), fusion, limit, getattr(cut, "offset", 0), min_score, rescore and plan.rescoring)

    async def _look(self, changed: Plan | None, answer: Sequence[Hit]) -> _Seen | None:
        """None if the lanes do not give the answer."""
        request, lanes, rescored, times = self._request, [], None, {}
        # Operators that the application's own way of searching a lane may call are no part of the search.
        token = (unrecorded := context.Unsampled()).enter()
        try:
            if self._search.interceptor is None:
                await request.prepare()
            plan = changed or request.plan
            for name, lane in zip(plan.lane_names, plan.lanes, strict=True):
                start = time.perf_counter_ns()
                lanes.append(_plain(await request.search_lane(lane)) if lane.limit else [])
                times[name] = time.perf_counter_ns() - start
            if plan.rescoring is not None:
                rescored = _plain(await request.rescore(plan))
        except UnsupportedError as error:
            self._unsupported(error)
            return None
        finally:
            unrecorded.leave(token)
        try:
            steps = steps_of(plan, lanes, rescored, answer)
        except ValueError:
            count("lanes_mismatched")
            problem = f"The lanes of a request to {request.engine} do not give its answer"
            warn_once(("lanes", request.engine), f"{problem}, so ranktrace records it as one operator.")
            return None
        # As anywhere else, an operator that a live replay removes is recorded as handing on its input.
        if request.plan.rescoring is not None and rescored is None:
            steps.insert(len(lanes) + 1, EngineStep(RESCORE, "rerank", None, {}, steps[len(lanes)].output))
        if request.plan.min_score is not None and plan.min_score is None:
            steps.insert(-1, EngineStep(THRESHOLD, "filter", None, {}, steps[-2].output))
        return _Seen(steps, times)

    def _record(self, seen: _Seen, response: Any, reader: Reader | None) -> None:
        """Within the current call. The last operator returns the response itself."""
        if (within := current_call()) is None:
            return
        engine, lists = self._request.engine, list[Any]()
        for step in seen.steps:
            last = step is seen.steps[-1]
            spec = Spec(step.kind, f"{engine}_{step.name}", reader if last else None, step.rule, inputs=["lists"])
            spec.origin, spec.in_engine = STOCK_COMPONENT, True
            output = response if last else self._reader.of(step.output)
            traced = traced_operator(spec, _returning(output, seen.nanoseconds.get(step.name, 0)))
            spec.defaults = {"engine": engine, **step.settings}
            spec.defaults |= self._request.fusion_arguments if step.kind == "fuse" else {}
            # It has its request's number, also if the lanes of an earlier request were not seen.
            within.search.counters[spec.name] = itertools.count(self._number)
            lists = [*lists, traced()] if step.kind == "retrieve" else [traced(*lists)]

    def _look_later(self, answer: Sequence[Hit]) -> None:
        """The caller goes on at once. Its trace is held until the lanes are known."""
        for stranded in [task for task in list(_tasks) if task.get_loop().is_closed()]:
            _ended(stranded)
        if (inside := held.reserve()) is None:
            return
        settings, traces = self._search.settings, list[Any]()

        async def look() -> None:
            try:
                with set_within(_in_request, True):
                    seen = await self._look(None, answer)
                if seen is not None:
                    token = (root := start_aside(settings, traces.append)).enter()
                    self._record(seen, candidates := self._reader.of(answer), None)
                    root.leave(token)
                    root.returned(candidates)
            except Exception as error:
                capture_failed(error)

        def settle() -> None:
            inside.set_result(traces[0] if traces else None)

        def in_thread() -> None:
            try:
                finish(look())
            finally:
                settle()

        def as_task() -> None:
            _tasks[task := asyncio.get_running_loop().create_task(look())] = settle
            task.add_done_callback(_ended)

        try:
            self._request.detach()
            if self._request.asynchronous:
                contextvars.Context().run(as_task)  # Outside the search, and outside the application's own spans.
            else:
                held.in_background("ranktrace-lanes", in_thread)
        except Exception:
            settle()
            raise
        self._search.insides += ((self._call, inside),)


def _ended(task: asyncio.Task[None]) -> None:
    if settle := _tasks.pop(task, None):
        settle()


def _returning(output: Any, nanoseconds: int) -> Callable[..., Any]:
    def operator(*lists: Any, **settings: Any) -> Any:
        if (call := current_call()) is not None and call.spec.in_engine:
            call.start_ns -= nanoseconds
        return output

    return operator


def _plain(hits: Sequence[Hit]) -> list[Hit]:
    return [Hit(str(id), None if score is None else float(score), source) for id, score, source in hits]


class _Candidates:
    """Gives one request's hits a shape that leaves no doubt about id and score. Each document is read once."""

    def __init__(self, request: HybridRequest) -> None:
        self._request = request
        self._documents: dict[str, dict[str, Any]] = {}

    def __call__(self, response: Any) -> list[Any]:
        return self.of(_plain(self._request.hits(response)))

    def of(self, hits: Sequence[Hit]) -> list[Any]:
        return [self._document(hit) if hit.score is None else (self._document(hit), hit.score) for hit in hits]

    def _document(self, hit: Hit) -> dict[str, Any]:
        if hit.id not in self._documents:
            text, metadata = contents(hit.source) if hit.source is not None else (None, None)
            fields = hit.source if metadata is None and isinstance(hit.source, Mapping) else metadata
            self._documents[hit.id] = {"id": hit.id, "text": text, "metadata": fields or {}}
        return self._documents[hit.id]
