"""A TREC run's rankings as the answers to judged queries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ranktrace.internal import MAX_CANDIDATES, Ranking, current_settings, ranking_trace
from ranktrace_evaluation.datasets.trec_run import TrecRanking, TrecRun
from ranktrace_evaluation.identifiers import HASHED, any_hashed, redacted, stored_query_id
from ranktrace_evaluation.metrics import Metric
from ranktrace_evaluation.reports.rows import ScoredQuery
from ranktrace_evaluation.reports.summary import RunTotals
from ranktrace_evaluation.reports.warnings import RunWarnings
from ranktrace_evaluation.runner.cases import Case
from ranktrace_evaluation.runs import JudgedQuery

_ABSENT = "the run file has no results for it"


def trec_answers(
    rankings: Mapping[str, TrecRanking], cases: Iterable[Case], name: str, run: str
) -> Iterator[JudgedQuery]:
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
        kept = current_settings().redactor.ids(ids[:MAX_CANDIDATES])
        output = Ranking(kept, list(scores[:MAX_CANDIDATES]), len(ids) - len(kept))
        # Making the trace took time, but the search's own is not known.
        root = trace.root and trace.root._replace(output=output, end_ns=trace.root.start_ns)
        yield case.answered(trace._replace(root=root))


def score_unstored(
    rankings: TrecRun, cases: Sequence[Case], metrics: Sequence[Metric]
) -> tuple[RunTotals, RunWarnings]:
    """The metrics alone, without the traces that take most of a stored run's time."""
    totals, warnings = RunTotals(metrics), RunWarnings()
    matched, hashed, redactor = False, rankings.has_prefix(HASHED), current_settings().redactor
    for case in cases:
        query, judgments = case.query, case.judgments
        present = query.id in rankings
        ids = rankings.ids(query.id) if present else []
        if hashed or any_hashed((*judgments.grades, *judgments.ignored)):
            ids, judgments = redactor.ids(ids), redacted(judgments, redactor)
        scored = JudgedQuery(query.id, None, judgments) if present else case.answered(None, _ABSENT)
        totals.add_result(ScoredQuery(scored, metrics, ranking=ids))
        if present and matched:
            unremarkable = not case.not_in_corpus and max(judgments.grades.values()) > 0
            warnings.add(scored if unremarkable else case.answered(None))
            warnings.compare(query.id, judgments, ids)
        else:
            # Until one id has matched, a warning may have to show returned ids, redacted as a trace's are.
            warnings.add(next(trec_answers(rankings, [case], "run", "")))
            matched = matched or not judgments.grades.keys().isdisjoint(map(judgments.key, ids))
    return totals, warnings
