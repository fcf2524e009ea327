"""Searches recorded and replayed in memory: all that the random-program test knows of ranktrace's insides."""

from ranktrace.internal import Ranking, Session
from ranktrace_collector import Selection
from ranktrace_evaluation.datasets import Query
from ranktrace_evaluation.runner.target import Target
from ranktrace_replay import Code, effects, partial_ranking
from ranktrace_replay.change import Change
from ranktrace_replay.offline.engine import ReplayAnswer
from ranktrace_replay.runner import ReplayOptions, ReplayRunner
from ranktrace_replay.source import TraceSource


class _Batch(list):
    @property
    def ids(self):
        return [trace.id for trace in self]


class MemoryStore:
    """What replay asks of a store. A file would take most of the test's time."""

    def __init__(self, traces, grades=None):
        self._traces, self._grades, self._learned, self._results = traces, grades or {}, [], {}

    def traces(self, selection):
        yield _Batch(trace for trace in self._traces if selection.ids is None or trace.id in selection.ids)

    def feedback(self, ids):
        return self._grades

    def learned(self, ids):
        return [each for each in self._learned if each.trace in ids]

    def add_learned(self, learned):
        self._learned += learned

    def results(self, scope, kind):
        return list(self._results.get((scope, kind), {}).values())

    def put_result(self, result):
        self._results.setdefault((result.scope, result.kind), {})[result.key] = result

    def delete_results(self, scope, kind):
        self._results.pop((scope, kind), None)


class _Rows(list):
    def add(self, row, place):
        self.append(row)

    merge = list.extend


class Recording:
    """An edit is a pair: the operators to remove, and the settings."""

    def __init__(self, search, queries):
        self._code, target = Code(callable=search), Target.load(search)
        with Session() as session:
            self._traces = {query: target.record(session, Query(query, query)) for query in queries}
        self._queries = {trace.id: query for query, trace in self._traces.items()}
        self._source = TraceSource(Selection(), MemoryStore(list(self._traces.values())))
        self.rankings = {query: trace.ranking.ids if trace.ranking else None for query, trace in self._traces.items()}
        self._calls = {call.name for trace in self._traces.values() for call in trace.calls}

    def _runner(self, **options):
        return ReplayRunner(self._source, ReplayOptions(code=self._code, **options))

    def has_operators(self, edit):
        return Change.of(*edit).operators <= self._calls

    def answers(self, edits, *, live=False):
        """By query: an answer for each edit. Then how many searches drifted."""
        runner = self._runner(live=live)
        rows = runner.totals([Change.of(*edit) for edit in edits], lambda row: row, _Rows)
        report = runner.finish()
        return {self._queries[row.case.id]: row.answers for row in rows}, report.drifted if report else 0

    def audit(self, edit, size, query=None):
        """How many searches it could compare."""
        ids = None if query is None else [self._traces[query].id]
        return self._runner(audit=size).audit(Change.of(*edit), size, ids).compared

    def discredited(self):
        """The operators whose rule a live run is said to have contradicted."""
        facts = self._source.facts.values()
        return {assumption[1] for each in facts for assumption in each.withdrawn if assumption[0] == "rule"}


def rests_on(answer, operator):
    return any(operator in assumption for assumption in answer.assumes)


def allows(answer, before, ranking, metrics, judgments):
    """Whether the true ranking is one that a partly known answer leaves open, with every figure within its limits."""
    limits = effects.limits(answer, metrics, judgments)
    values = [metric.score(ranking, judgments) for metric in metrics]
    moved = effects.overlap_limits(before, answer, 3)
    limits += zip(moved[:2], moved[2:], strict=True)
    values += effects.overlap_limits(before, ReplayAnswer("exact", Ranking(ranking)), 3)[:2]
    within = all(low - 1e-9 <= value <= high + 1e-9 for (low, high), value in zip(limits, values, strict=True))
    return within and any(partial_ranking.admits(partial_ranking.as_partial(each), ranking) for each in answer.outcomes)
