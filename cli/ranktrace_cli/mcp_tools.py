"""The MCP server's tools. Their docstrings and parameters are what an agent reads."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from cachetools import LRUCache
from pydantic import Field

import ranktrace_evaluation
import ranktrace_replay
from ranktrace.internal import InputError
from ranktrace_cli.integrate.apply import apply, preview, revert
from ranktrace_cli.integrate.plan import plan
from ranktrace_cli.integrate.probe import Probe
from ranktrace_cli.integrate.verify import verify
from ranktrace_cli.project import Project
from ranktrace_cli.units import moment
from ranktrace_collector import Selection, open_store
from ranktrace_collector.queries import check_version
from ranktrace_dashboard.strict_json import plain
from ranktrace_evaluation.reports.tables import run_rows
from ranktrace_evaluation.runner.process import call_in_process

HELD = 32
_ITEMS = 10
_INNER_ITEMS = 5
_OPERATORS = 40
_CHARACTERS = 6_000
_INNER_CHARACTERS = 600


class Pages:
    def __init__(self) -> None:
        self._held: MutableMapping[str, Any] = LRUCache(HELD)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    def first(self, result: Any) -> dict[str, Any]:
        whole = plain(result)
        cuts: dict[str, int] = {}
        page: dict[str, Any] = _shortened(whole, (), cuts, top=1)
        if not cuts:
            return page
        with self._lock:
            name = f"r{next(self._numbers)}"
            self._held[name] = whole
        return page | {"result": name, "more": cuts}

    def more(self, name: str, path: str, offset: int, limit: int) -> dict[str, Any]:
        with self._lock:
            if name not in self._held:
                raise InputError(f"there is no result {name!r}; the last {HELD} are held. Call the tool again.")
            value = self._held[name]
        steps = tuple(path.split("/"))
        try:
            for step in steps:
                value = value[int(step)] if isinstance(value, list) else value[step]
        except (LookupError, TypeError, ValueError):
            value = None
        if not isinstance(value, list | str):
            raise InputError(f"{name} has no list or text at {path!r}. Use a path from its `more`.")
        cuts: dict[str, int] = {}
        end = offset + (_CHARACTERS if isinstance(value, str) else limit)
        items = value[offset:end]
        if isinstance(items, list):
            items = [_shortened(item, (*steps, str(at)), cuts, top=0) for at, item in enumerate(items, offset)]
        page = {"items": items, "total": len(value), "next_offset": end if end < len(value) else None}
        return page | ({"result": name, "more": cuts} if cuts else {})


def _shortened(value: Any, path: tuple[str, ...], cuts: dict[str, int], top: int) -> Any:
    """`top` is the depth of the fields that are the result's own, which get more room than those of its rows."""
    own = len(path) <= top
    if isinstance(value, dict):
        # Null stays: an unknown delta is not a missing one.
        kept = {str(key): item for key, item in value.items() if len(path) < top or item not in ([], {})}
        return {key: _shortened(item, (*path, key), cuts, top) for key, item in kept.items()}
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if isinstance(value, str):
        room = _CHARACTERS if own else _INNER_CHARACTERS
    elif isinstance(value, list):
        room = _OPERATORS if path == ("operators",) else _ITEMS if own else _INNER_ITEMS
    else:
        return value
    if len(value) > room:
        cuts["/".join(path)] = len(value)
    if isinstance(value, str):
        return value[:room].encode(errors="backslashreplace").decode()
    return [_shortened(item, (*path, str(at)), cuts, top) for at, item in enumerate(value[:room])]


RunName = Annotated[str, Field(description="A run's name or id.")]
RunOrTraffic = Annotated[str | None, Field(description="A run's name or id. For production traces, give `service`.")]
Service = Annotated[str | None, Field(description="Use this service's newest 1,000 production traces, not a run.")]
CallableName = Annotated[str, Field(description="MODULE:CALLABLE or path/to/file.py:callable, in the project.")]
SearchCall = Annotated[str | None, Field(description="MODULE:CALLABLE that runs one search from a query's text.")]
Queries = Annotated[list[str] | None, Field(description="Texts for `call`.")]
MetricName = Annotated[str | None, Field(description="Such as ndcg@10 or recall@100. By default, the run's first.")]
Metrics = Annotated[list[str] | None, Field(description="Such as ndcg@10 or recall@100.")]
Without = Annotated[list[str] | None, Field(description="Operators to remove.")]
Settings = Annotated[
    dict[str, Any] | None,
    Field(description='Parameters to change, such as {"fusion.k": 50} or {"fusion.rule": "zscore:0.3,0.7"}.'),
]
Version = Annotated[str | None, Field(description="Of production traces: a version, or a revision such as index=7.")]
When = Annotated[str | None, Field(description="An age, such as 2h or 7d, or an ISO time (UTC by default).")]
Timeout = Annotated[float, Field(gt=0, le=86_400, description="Seconds, for the whole call.")]
LastRank = Annotated[int | None, Field(description="The last rank that counts.")]
File = Annotated[str | None, Field(description="A path in the project.")]

_NEWEST = 1_000
_LONG = 1_800


@dataclass(frozen=True)
class Tools:
    project: Project
    db: str
    pages: Pages = field(default_factory=Pages)

    def more(
        self,
        result: Annotated[str, Field(description="The `result` of an earlier answer.")],
        path: Annotated[str, Field(description="A key of its `more`, such as queries or operators/0/output.")],
        offset: Annotated[int, Field(ge=0, description="Items, or characters of a text, to skip.")] = 0,
        limit: Annotated[int, Field(ge=1, le=100)] = 20,
    ) -> Any:
        """Read on in a list or text that an earlier answer cut short. Nothing is run again."""
        return self.pages.more(result, path, offset, limit)

    def list_runs(self) -> Any:
        """List evaluation runs with their metrics, newest first."""
        rows = run_rows(ranktrace_evaluation.list_runs(db=self.db))
        return {"total": len(rows), "runs": [row | {"created": row["created"].isoformat()} for row in rows]}

    def list_traces(self, service: str | None = None, pipeline: str | None = None, version: Version = None) -> Any:
        """List the newest 1,000 traces. Each is one search."""
        with open_store(self.db) as store:
            total, found = store.summaries(
                chosen := Selection(service=service, pipeline=pipeline, version=version), _NEWEST
            )
            if not total:
                check_version(store, chosen)
        return {"total": total, "traces": found}

    def diagnose(
        self,
        run: Annotated[str | None, Field(description="A run's name or id. Without it, production searches.")] = None,
        service: str | None = None,
        pipeline: str | None = None,
        version: Version = None,
        since: When = None,
        until: When = None,
    ) -> Any:
        """Start here: say which operator is not doing its job (`fault`) or behaves differently than before (`change`).
        It needs no labels. A `notice` may be a design, and an `accepted` finding is. `explain` opens its `traces`."""
        start, end = moment(since, "--since"), moment(until, "--until")
        return ranktrace_evaluation.diagnose(
            run, service=service, pipeline=pipeline, version=version, since=start, until=end, db=self.db
        )

    def report(self, run: RunName, metrics: Metrics = None) -> Any:
        """A run's metrics, those after each operator, why documents were missed, and its queries, worst first."""
        found = ranktrace_evaluation.report(run, metrics=metrics, db=self.db)
        leading = next(iter(found.evaluation.metrics))
        return plain(found.evaluation) | {"queries": sorted(found.queries.to_pylist(), key=lambda row: row[leading])}

    def explain(
        self,
        run: Annotated[str | None, Field(description="A run's name or id, with `query`.")] = None,
        query: Annotated[str | None, Field(description="A query's id.")] = None,
        trace: Annotated[str | None, Field(description="Any trace's id, in place of `run` and `query`.")] = None,
        doc: Annotated[str | None, Field(description="Follow this document, not the relevant ones.")] = None,
        k: LastRank = None,
        corpus: File = None,
    ) -> Any:
        """Show which operator found, dropped or recovered each relevant document of one search. A `margin` says by
        how many places, and how much in score, a document missed the cut; it is null where the record cannot tell.
        If no operator returned `doc`, its `presence` says whether it exists elsewhere, is misspelled or is missing."""
        source = self.project.data(corpus) if corpus else None
        return ranktrace_evaluation.explain(run, query, trace=trace, doc=doc, k=k, corpus=source, db=self.db)

    def explain_live(
        self,
        callable: CallableName,
        doc: Annotated[str, Field(description="The document that does not come up.")],
        run: Annotated[str | None, Field(description="A run's name or id, with `query`.")] = None,
        query: Annotated[str | None, Field(description="A query's id in `run`; or alone, a text to search.")] = None,
        trace: Annotated[str | None, Field(description="Any trace's id, in place of `run` and `query`.")] = None,
        k: LastRank = None,
        corpus: File = None,
        timeout: Timeout = _LONG,
    ) -> Any:
        """As `explain`, but RUNS THE PROJECT'S CODE on one query. `probe` has the document's rank in each lane when
        that is searched deeper, and `remedy` the smallest change found that delivers it, or what keeps it out."""
        options: dict[str, Any] = {"run": run, "query": query, "trace": trace, "doc": doc, "k": k, "db": self.db}
        options["corpus"] = self.project.data(corpus) if corpus else None
        job = functools.partial(_explain_live, self.project, callable, options)
        return call_in_process(job, self.project.root, timeout)

    def compare(
        self,
        baseline: Annotated[str, Field(description="A run's name or id, or a baseline file in the project.")],
        candidate: RunName,
        policy: File = None,
    ) -> Any:
        """Decide whether a run may replace a baseline: PASS, FAIL, HOLD (inconclusive) or BLOCK (missing evidence)."""
        for either in (baseline, candidate):
            self.project.path(either)
        checks = self.project.data(policy) if policy else None
        return ranktrace_evaluation.compare(baseline, candidate, policy=checks, db=self.db)

    def evaluate(
        self,
        callable: CallableName,
        dataset: Annotated[str | None, Field(description="A BEIR folder, or one file, in the project.")] = None,
        queries: File = None,
        qrels: File = None,
        corpus: File = None,
        columns: Annotated[dict[str, str] | None, Field(description='A field\'s column: {"doc_id": "sku"}.')] = None,
        grades: Annotated[dict[str, float | str] | None, Field(description='Worded grades: {"Exact": 2}.')] = None,
        split: Annotated[str, Field(pattern=r"^\w[\w.=*-]*(,\w[\w.=*-]*)*$")] = "test",
        name: Annotated[str | None, Field(description="The run's name.")] = None,
        metrics: Metrics = None,
        limit: Annotated[int | None, Field(description="Only the first so many judged queries.")] = None,
        k: Annotated[int | None, Field(description="Passed as the callable's `k`.")] = None,
        timeout: Timeout = _LONG,
    ) -> Any:
        """RUNS THE PROJECT'S CODE on labelled queries, scores the result and each operator, and stores a run."""
        files = {"dataset": dataset, "queries": queries, "qrels": qrels, "corpus": corpus}
        options: dict[str, Any] = {part: self.project.data(path) for part, path in files.items() if path}
        options |= {"split": split, "name": name, "metrics": metrics, "limit": limit, "k": k, "db": self.db}
        options |= {"columns": columns, "grades": grades}
        job = functools.partial(_evaluate, self.project, callable, options)
        return call_in_process(job, self.project.root, timeout)

    def replay(
        self,
        run: RunOrTraffic = None,
        without: Without = None,
        set: Settings = None,
        metrics: Metrics = None,
        service: Service = None,
        version: Version = None,
    ) -> Any:
        """What the metric would be with operators removed or changed, from the record alone. Each query is labelled
        exact, bounded, inferred (probable, not a fact) or not_replayable; a null delta is unknown, not zero."""
        return self._what_if("replay", run, service, version=version, without=without or (), set=set, metrics=metrics)

    def replay_live(
        self,
        callable: CallableName,
        run: RunOrTraffic = None,
        without: Without = None,
        set: Settings = None,
        metrics: Metrics = None,
        service: Service = None,
        version: Version = None,
        timeout: Timeout = _LONG,
    ) -> Any:
        """As `replay`, but RUNS THE PROJECT'S CODE with the change. Use it where `replay` is not exact.
        If `live.drifted` is above 0, the pipeline has changed since the run: evaluate again."""
        return self._what_if(
            "replay", run, service, callable, timeout, version, without=without or (), set=set, metrics=metrics
        )

    def attribute(self, run: RunOrTraffic = None, metric: MetricName = None, service: Service = None) -> Any:
        """What each operator earns, from the record alone: the effect of removing it, and its Shapley value."""
        return self._what_if("attribute", run, service, metric=metric)

    def attribute_live(
        self,
        callable: CallableName,
        run: RunOrTraffic = None,
        metric: MetricName = None,
        service: Service = None,
        timeout: Timeout = _LONG,
    ) -> Any:
        """As `attribute`, but RUNS THE PROJECT'S CODE, many times for each query."""
        return self._what_if("attribute", run, service, callable, timeout, metric=metric)

    def suggest(self, run: RunOrTraffic = None, metric: MetricName = None, service: Service = None) -> Any:
        """Find in the record one change that raises the metric or saves time, and test it on held-out queries.
        Only `suggestions` are confirmed; confirm one that is `probable` with `replay_live`."""
        return self._what_if("suggest", run, service, metric=metric)

    def suggest_live(
        self,
        callable: CallableName,
        run: RunOrTraffic = None,
        metric: MetricName = None,
        service: Service = None,
        timeout: Timeout = _LONG,
    ) -> Any:
        """As `suggest`, but RUNS THE PROJECT'S CODE, many times for each query."""
        return self._what_if("suggest", run, service, callable, timeout, metric=metric)

    def _what_if(
        self,
        function: str,
        run: str | None,
        service: str | None,
        callable: str | None = None,
        timeout: float = _LONG,
        version: str | None = None,
        **options: Any,
    ) -> Any:
        if (run is None) == (service is None and version is None):
            raise InputError(
                "give either `run` or `service` (or `version`). `list_runs` and `list_traces` show what is stored."
            )
        source = ranktrace_replay.Traffic(service=service, version=version, limit=_NEWEST) if run is None else run
        options["db"] = self.db
        if callable is None:
            result = plain(getattr(ranktrace_replay, function)(source, **options))
        else:
            job = functools.partial(_live, self.project, callable, function, source, options)
            result = call_in_process(job, self.project.root, timeout)
        # Only the first few are shown, so let them be those that may move most.
        result.get("queries", []).sort(key=_movement, reverse=True)
        return result

    def integrate_plan(
        self,
        call: SearchCall = None,
        queries: Queries = None,
        force: Annotated[bool, Field(description="Replace a plan that has been edited.")] = False,
        timeout: Timeout = 300,
    ) -> Any:
        """Find the project's pipeline and operators, and write ranktrace-plan.yaml; returns its diff. Edits no code.
        With `call`, it RUNS THE PROJECT'S CODE and guesses better. Edit that file to settle what is `unresolved`."""
        return plan(self.project, Probe.of(call, queries or (), timeout, self.project), force=force)

    def integrate_diff(self) -> Any:
        """Check ranktrace-plan.yaml as it is now, and show the edits that it makes."""
        return preview(self.project)

    def integrate_apply(self) -> Any:
        """EDITS THE PROJECT'S CODE as ranktrace-plan.yaml says, all or nothing. Apply again after amending it."""
        return apply(self.project)

    def integrate_verify(self, call: SearchCall = None, queries: Queries = None, timeout: Timeout = 300) -> Any:
        """Check on traces made since the edit that every planned operator is connected, and say what replay can do.
        With `call`, it RUNS THE PROJECT'S CODE to make them."""
        return verify(self.project, Probe.of(call, queries or (), timeout, self.project), self.db)

    def integrate_revert(self) -> Any:
        """EDITS THE PROJECT'S CODE back to its bytes before `integrate_apply`. Refuses if it was edited since."""
        return revert(self.project)


def _movement(query: dict[str, Any]) -> float:
    return max((abs(query[end] - query["before"]) for end in ("low", "high") if query[end] is not None), default=0.0)


def _evaluate(project: Project, callable: str, options: dict[str, Any]) -> Any:
    project.check_callable(callable)
    return plain(ranktrace_evaluation.evaluate(callable, **options))


def _explain_live(project: Project, callable: str, options: dict[str, Any]) -> Any:
    project.check_callable(callable)
    return plain(ranktrace_replay.explain_live(code=ranktrace_replay.Code(callable=callable), **options))


def _live(project: Project, callable: str, function: str, source: Any, options: dict[str, Any]) -> Any:
    project.check_callable(callable)
    # Answers saved by an interrupted replay may be of the code as it was before an edit.
    code = ranktrace_replay.Code(callable=callable, restart=True)
    return plain(getattr(ranktrace_replay, function)(source, live=True, code=code, **options))
