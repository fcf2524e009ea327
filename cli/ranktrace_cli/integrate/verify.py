"""`verify`: whether real traces show every planned operator connected, and what replay can do with them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ranktrace.internal import DEFAULT_DB, TEXT_KINDS, InputError, Trace, spool_folder
from ranktrace_cli.integrate import apply, plan_file
from ranktrace_cli.integrate.behaviour import keeps_scores
from ranktrace_cli.integrate.plan_file import Plan, PlannedOperator
from ranktrace_cli.integrate.probe import Probe
from ranktrace_cli.project import Project
from ranktrace_collector import Selection, is_collector, open_store
from ranktrace_evaluation.diagnosis.graph import Graph, Node, build_graph
from ranktrace_evaluation.formats import counted, ended
from ranktrace_replay.change import Change
from ranktrace_replay.hints import hints
from ranktrace_replay.offline.engine import replay_trace
from ranktrace_replay.pipeline_profile import ENOUGH
from ranktrace_replay.results import RuleHint
from ranktrace_replay.source import TraceSource

NEWEST = 200
"""Traces of each pipeline that are looked at."""
_UNREADABLE = (
    "returns no list that can be read, or hits with no `id`. Give it `candidates` in the plan, such as "
    'lambda hit: (hit["sku"], hit["score"]), and apply that.'
)


@dataclass(frozen=True)
class OperatorCheck:
    name: str
    kind: str
    connected: int
    """In how many traces it was connected to the result. See docs/integrations.md#verify-the-result."""
    offline: dict[str, int]
    """How many of those traces get each label in an offline replay without it."""
    offline_reason: str | None
    """The commonest reason why those answers are not exact. None if they have no such reason."""
    live: bool
    """Whether a live replay can remove it."""
    live_reason: str | None
    """Why a live replay cannot remove it. None if it can."""


@dataclass(frozen=True)
class Verification:
    ready: bool
    """Whether there are no `problems`. The command exits with 1 if there are."""
    summary: str
    traces: int
    """How many traces were read."""
    problems: tuple[str, ...]
    """What is wrong, each with its remedy."""
    operators: tuple[OperatorCheck, ...] = ()
    """The result for each planned operator."""
    untraced: tuple[str, ...] = ()
    """Where code between operators changes a list. That does not make the project unready."""
    hints: tuple[RuleHint, ...] = ()
    """Rules that you could add to the plan. They take 10 different queries."""
    notes: tuple[str, ...] = ()
    """Advice that does not affect `ready`."""
    example: str | None = None
    """The id of the newest trace. None if there is none."""
    db: str | None = None
    """The store that holds that trace. None for a collector, whose URL may hold a secret."""


def verify(project: Project, probe: Probe | None = None, db: str | None = None) -> Verification:
    journal = apply.read_journal(project)
    if journal is None:
        raise InputError(f"no plan is applied in {project.root}. Run the `apply` phase first.")
    plan, since = journal.plan, _last_edit(project, journal)
    db = db or _default_store(project)
    if probe:
        # These calls are of the code as it is now, in files that the plan knows and in any other.
        since = time.time_ns() // 10**6
        body = probe.in_fresh_process(probe.record, project)
        if not body:
            return _unready(f"{probe.call} made no trace. Name a function that runs {plan.pipelines[0].function}.")
    elif "://" not in db and not _exists(Path(db)):
        return _unready(_no_trace(plan, db))
    with open_store(db, create=True) as store:
        if probe and (receipt := store.ingest(body)).rejected:
            return _unready(f"The store refused the traces: {receipt.reason}.")
        recent = Selection(service=None if probe else plan.service, since_ms=since)
        ids = {
            summary.id
            for pipeline in plan.pipelines
            for summary in store.summaries(replace(recent, pipeline=pipeline.name), NEWEST)[1]
        }
        if not ids:
            return _unready(_no_trace(plan, db))
        recorded = TraceSource(Selection(ids=tuple(sorted(ids))), store)
        traces = [case.trace for case in recorded.cases() if case.trace]
        result = replace(_check(plan, traces, recorded, [*_amended(project, plan)]), db=None if "://" in db else db)
        # A few searches fit the wrong rule by chance.
        if len({trace.query_id or trace.query or trace.id for trace in traces}) < ENOUGH:
            more = f"With {ENOUGH} different queries, verify also finds rules for offline replay."
            return replace(result, notes=(*result.notes, more))
        return replace(result, hints=hints(recorded.facts.values()))


def _default_store(project: Project) -> str:
    """The application writes where it was started: in its folder, or most likely where this command is given."""
    own, here = project.root / DEFAULT_DB, DEFAULT_DB.resolve()
    return str(here if _exists(here) and not _exists(own) else own)


def _exists(store: Path) -> bool:
    store = store.expanduser()
    return store.exists() or any(spool_folder(store).glob("*"))


def _last_edit(project: Project, journal: apply.Journal) -> int:
    times = [journal.applied_ms]
    for file in {entry.file for entry in journal.plan.entries}:
        path = apply.source_path(project, file)
        if not path.is_file():
            raise InputError(f"{file} is gone. Put it back, or delete {apply.JOURNAL} and plan again.")
        times.append(path.stat().st_mtime_ns // 10**6)
    return max(times)


def _amended(project: Project, applied: Plan) -> Iterator[str]:
    path = project.path(plan_file.FILE)
    if path.exists() and plan_file.read(path) != applied:
        yield f"{plan_file.FILE} has changed since it was applied. Apply it again."


def _no_trace(plan: Plan, db: str) -> str:
    names = " or ".join(pipeline.name for pipeline in plan.pipelines)
    service = f" in the service {plan.service}" if plan.service else ""
    store = "The collector" if is_collector(db) else db
    return (
        f"{store} has no trace of {names}{service} made since the last edit. Restart the application and run some "
        "searches, or give --call MODULE:CALLABLE --query TEXT. If it records elsewhere, give --db."
    )


def _unready(problem: str) -> Verification:
    return Verification(False, "Not ready: no trace was seen.", 0, (problem,))


def _check(plan: Plan, traces: list[Trace], recorded: TraceSource, problems: list[str]) -> Verification:
    sound = [trace for trace in traces if _flaw(trace) is None]
    graphs = [build_graph(trace) for trace in sound]
    for pipeline in plan.pipelines:
        flaws = [_flaw(trace) for trace in traces if trace.pipeline == pipeline.name]
        if all(flaws):
            flaw = flaws[-1] if flaws else "has no trace. Run a search through it, or take it out of the plan."
            problems.append(f"The pipeline {pipeline.name} {flaw}")
    checks = []
    for operator in plan.operators:
        gaps = [[_gap(operator, node, graph) for node in _calls(operator, graph)] for graph in graphs]
        connected = [trace for trace, found in zip(sound, gaps, strict=True) if None in found]
        if sound and not connected:
            never = "never ran in a trace. Try a query that reaches it, or take it out of the plan."
            problems.append(f"{operator.name} {next((found[0] for found in gaps if found), never)}")
        checks.append(_replayability(operator, connected, recorded))
    seen = counted(len(traces), "trace")
    done = sum(bool(check.connected) for check in checks)
    return Verification(
        ready=not problems,
        summary=f"{'Not ready' if problems else 'Ready'}: {done} of {len(checks)} operators are connected, in {seen}.",
        traces=len(traces),
        problems=tuple(problems),
        operators=tuple(checks),
        untraced=tuple(dict.fromkeys(place for graph in graphs for place in _untraced(graph))),
        notes=tuple(_shared_lanes(plan, graphs)),
        example=traces[-1].id,
    )


def _shared_lanes(plan: Plan, graphs: Sequence[Graph]) -> Iterator[str]:
    for operator in plan.operators:
        if operator.kind == "retrieve" and any(len(_calls(operator, graph)) > 1 for graph in graphs):
            yield (
                f"{operator.name} runs several times in a search, and its calls are only numbered: {operator.name}, "
                f"{operator.name}#2. If they are different lanes, give each its own function to measure them apart."
            )


def _flaw(trace: Trace) -> str | None:
    if trace.root is None or not trace.whole:
        return "has only traces with spans missing. Run another search."
    if trace.root.error is not None:
        return f"failed: {ended(trace.root.error)} Run a search that succeeds."
    if trace.ranking is None:
        return _UNREADABLE
    return None if trace.ranking.ids else "returned nothing, which shows no connection. Try a query that has results."


def _calls(operator: PlannedOperator, graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.call and node.call.operator == operator.name]


def _gap(operator: PlannedOperator, node: Node, graph: Graph) -> str | None:
    """Why this call is not connected."""
    if node.kind != operator.kind:
        return f"ran as a {node.kind} operator, not as {operator.kind}. Restart the application."
    if node.error is not None:
        return f"failed: {ended(node.error)} Fix that, and search again."
    if node.kind in TEXT_KINDS:
        return None
    if node.output is None:
        return _UNREADABLE
    if not node.output.ids and not any(edge.ranking and edge.ranking.ids for edge in node.inputs):
        return "saw no candidate, which shows no connection. Try a query for which it has some."
    if node.kind != "retrieve" and not any(_is_fed(edge.source, graph) for edge in node.inputs):
        return "was given no list that an operator returned. Add what feeds it to the plan, or make it a retrieve."
    if node.name not in graph.delivering or not _is_taken(node, graph):
        if renamer := next((each for each in _renamers(graph) if node.name in graph.depends_on(each)), None):
            return (
                f"cannot be followed past {renamer.name}, which returns the same scores under other ids. "
                "Give the hits their documents' ids, or a `parent_id`, from the retrievers on."
            )
        return (
            "returns a list that does not reach the result. Keep ids the same throughout, or take it out of the plan."
        )
    if node.unsure:
        return (
            "has candidates that cannot all be followed, as their ids change or are not their own. "
            "Give the hits their documents' ids, or a `parent_id`, from the retrievers on."
        )
    return None


def _renamers(graph: Graph) -> Iterator[Node]:
    """The calls that give their candidates other ids, as when an index's row numbers are looked up in a database."""
    for node in graph.nodes:
        given = [edge.ranking for edge in node.inputs if edge.ranking]
        if node.call and node.output and any(keeps_scores(each, node.output) for each in given):
            known = {name for each in given for id in each.ids for name in (id, graph.parents.get(id))}
            if known.isdisjoint(node.output.ids):
                yield node


def _untraced(graph: Graph) -> Iterator[str]:
    # The graph takes a renamed list for one that was thrown away, but there is no code there to trace.
    renamed = {f"after {edge.source}" for node in _renamers(graph) for edge in node.inputs}
    return (node.place for node in graph.nodes if node.call is None and node.place not in renamed)


def _is_fed(source: str | None, graph: Graph) -> bool:
    return any(node.name == source and (node.call or node.inputs) for node in graph.nodes)


def _is_taken(node: Node, graph: Graph) -> bool:
    """An untraced step's inputs are inferred, so it counts only if some of these candidates came out of it."""
    ids = set(node.output.ids if node.output else ())
    for other in graph.nodes:
        for edge in filter(None, (*other.inputs, other.result)):
            takes = node.name in (edge.source, *edge.alternatives)
            if takes and (other.call or not ids or (other.output and ids.intersection(other.output.ids))):
                return True
    return graph.result.source is None or node.name in (graph.result.source, *graph.result.alternatives)


def _replayability(operator: PlannedOperator, traces: Sequence[Trace], recorded: TraceSource) -> OperatorCheck:
    answers = [replay_trace(trace, Change.of(operator.name), recorded.facts_of(trace)) for trace in traces]
    reasons = Counter(answer.reason for answer in answers if answer.reason)
    obstacle = _live_obstacle(operator, traces[-1], recorded) if traces else "it is not connected"
    return OperatorCheck(
        name=operator.name,
        kind=str(operator.kind),
        connected=len(traces),
        offline=dict(Counter(str(answer.label) for answer in answers).most_common()),
        offline_reason=reasons.most_common(1)[0][0] if reasons else None,
        live=obstacle is None,
        live_reason=obstacle,
    )


def _live_obstacle(operator: PlannedOperator, trace: Trace, recorded: TraceSource) -> str | None:
    for call in trace.calls:
        flags = call.wiring.flags
        if "side_effects" in flags and "bypass" not in flags and "answer" not in flags:
            return f"{call.operator} has side effects; give it a bypass= function"
    removal = recorded.facts_of(trace).removals[operator.name]
    return removal if isinstance(removal, str) else None
