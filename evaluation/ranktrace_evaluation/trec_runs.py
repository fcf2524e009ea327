"""Answering judged queries from a TREC run file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ranktrace import _runtime
from ranktrace._lineage import MAX_CANDIDATES
from ranktrace._lineage import Ranking as Recorded
from ranktrace._session import ranking_trace
from ranktrace_evaluation.cases import Case
from ranktrace_evaluation.cautions import Cautions
from ranktrace_evaluation.datasets import Ranking
from ranktrace_evaluation.datasets.trec_run import TrecRun
from ranktrace_evaluation.explanation import cutoff
from ranktrace_evaluation.identifiers import HASHED, any_hashed, redacted, stored_query_id
from ranktrace_evaluation.metrics import Metric, score_all
from ranktrace_evaluation.runs import JudgedQuery
from ranktrace_evaluation.statistics import interval
from ranktrace_evaluation.summary import Evaluation, Failure

_ABSENT = "the run file has no results for it"


def trec_answers(rankings: Mapping[str, Ranking], cases: Iterable[Case], name: str, run: str) -> Iterator[JudgedQuery]:
    """A judged query that the file lacks has failed."""
    for case in cases:
        query = case.query
        if query.id not in rankings:
            yield case.answered(None, _ABSENT)
            continue
        ids, scores = rankings[query.id]
        # Capture reads an application's objects one by one. These are columns already, so it is shown only the first.
        trace = ranking_trace(
            name, ids[:1], scores[:1], run=run, query_id=stored_query_id(query.id), query=query.text or None
        )
        kept = _runtime.settings.redactor.ids(ids[:MAX_CANDIDATES])
        output = Recorded(kept, list(scores[:MAX_CANDIDATES]), len(ids) - len(kept))
        # Making the trace took time, but the search's own is not known.
        root = trace.root and trace.root._replace(output=output, end_ns=trace.root.start_ns)
        yield case.answered(trace._replace(root=root))


def score_unstored(
    rankings: TrecRun, cases: Sequence[Case], metrics: Sequence[Metric], name: str, unjudged: int, warnings: list[str]
) -> Evaluation:
    """The metrics alone, without the traces that take most of a stored run's time. The result's `run` is empty."""
    rows, failures, cautions = [], [], Cautions()
    matched, hashed, redactor = False, rankings.has_prefix(HASHED), _runtime.settings.redactor
    for case in cases:
        query, judgments = case.query, case.judgments
        present = query.id in rankings
        ids = rankings.ids(query.id) if present else []
        if hashed or any_hashed((*judgments.grades, *judgments.ignored)):
            ids, judgments = redactor.ids(ids), redacted(judgments, redactor)
        rows.append(score_all(metrics, ids, judgments))
        if not present:
            failures.append(Failure(stored_query_id(query.id), _ABSENT))
        if present and matched:
            unremarkable = not case.not_in_corpus and max(judgments.grades.values()) > 0
            cautions.add(JudgedQuery(query.id, None, judgments) if unremarkable else case.answered(None))
            cautions.compare(query.id, judgments, ids)
        else:
            # Until one id has matched, a warning may have to show returned ids, redacted as a trace's are.
            cautions.add(next(trec_answers(rankings, [case], name, "")))
            matched = matched or not judgments.grades.keys().isdisjoint(map(judgments.key, ids))
    columns = dict(zip(map(str, metrics), zip(*rows, strict=True), strict=True))
    return Evaluation(
        run="",
        name=name,
        n=len(rows),
        failed=len(failures),
        unjudged=unjudged,
        metrics={metric: math.fsum(values) / len(values) for metric, values in columns.items()},
        intervals={metric: interval(values, low=0.0, high=1.0) for metric, values in columns.items()},
        operators=(),
        latency_ms={},
        k=cutoff(metrics),
        relevant=sum(grade > 0 for case in cases for grade in case.judgments.grades.values()),
        misses=(),
        failures=tuple(failures),
        warnings=(*cautions, *warnings),
    )
