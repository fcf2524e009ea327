"""The judged queries of a run that is about to be made, and a TREC run's answers to them, before redaction."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ranktrace.internal import InputError, Trace, current_settings, is_passage, ranking_trace
from ranktrace_evaluation.chunks import with_keys, with_passages
from ranktrace_evaluation.datasets import Dataset, Query, aliases_from_field, document_ages, read_corpus
from ranktrace_evaluation.datasets.corpus import judged_key, plain_key
from ranktrace_evaluation.datasets.passages import PassageIndex
from ranktrace_evaluation.datasets.trec_run import TrecRanking, TrecRun
from ranktrace_evaluation.files import digest
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.identifiers import HASHED, any_hashed, originals, redacted, stored_query_id
from ranktrace_evaluation.metrics import Judgments, Metric
from ranktrace_evaluation.reports.rows import ScoredQuery
from ranktrace_evaluation.reports.summary import RunTotals
from ranktrace_evaluation.reports.warnings import RunWarnings
from ranktrace_evaluation.runs import JudgedQuery, Options
from ranktrace_evaluation.snapshots import CorpusHash


@dataclass(frozen=True)
class Case:
    query: Query
    judgments: Judgments
    not_in_corpus: tuple[str, ...] = ()
    stale: Mapping[str, str] = field(default_factory=dict)
    model_labelled: frozenset[str] = frozenset()

    def answered(self, trace: Trace | None, error: str | None = None) -> JudgedQuery:
        # Read now, not earlier: an application may configure its redaction on import, or in its first search.
        redactor = current_settings().redactor
        return JudgedQuery(
            stored_query_id(self.query.id),
            trace,
            redacted(self.judgments, redactor),
            redactor.metadata(_without_quotes(self.query)),
            error,
            tuple(map(redactor.identifier, self.not_in_corpus)),
            {redactor.identifier(id): change for id, change in self.stale.items()},
            model_labelled=frozenset(map(redactor.identifier, self.model_labelled)),
        )

    def keyed(self, keys: Mapping[str, str], *, unjudged: bool = True) -> Case:
        return replace(self, judgments=with_keys(self.judgments, keys, unjudged=unjudged))


def _without_quotes(query: Query) -> Mapping[str, Any]:
    """Its metadata. Beside passages stand answers that were written from them, and those are not stored."""
    if not query.relevant_passages:
        return query.metadata
    index = PassageIndex(query.relevant_passages)

    def quotes(value: Any) -> bool:
        if isinstance(value, Mapping | list):
            return any(map(quotes, value.values() if isinstance(value, Mapping) else value))
        return isinstance(value, str) and (is_passage(value) or bool(index.overlapped(value)))

    return {name: value for name, value in query.metadata.items() if not quotes(value)}


@dataclass(frozen=True)
class Workload:
    cases: list[Case]
    corpus_hash: str | None
    unverified: int
    """Pinned judgments that could not be checked."""
    keys: Mapping[str, str]
    """By id, the key that a field of the corpus gives each document. A candidate may not carry that field."""
    readable: frozenset[str] = frozenset()
    """If any label is a passage, the ids that the corpus has a text for."""


def approved(dataset: Dataset) -> Dataset:
    """Without the judgments that await review."""
    judgments = {}
    for query, grades in dataset.judgments.items():
        evidence = dataset.evidence.get(query, {})
        kept = {id: grade for id, grade in grades.items() if id not in evidence or evidence[id].status != "pending"}
        if kept:
            judgments[query] = kept
    queries = tuple(query for query in dataset.queries if query.id in judgments)
    if not judgments or (dataset.queries and not queries):
        raise InputError("every judgment awaits review. Approve some, or leave out --approved-only.")
    return replace(
        dataset,
        queries=queries,
        judgments=judgments,
        unjudged=dataset.unjudged + len(dataset.queries) - len(queries),
        missing=tuple(query for query in dataset.missing if query in judgments),
    )


def exclusions(dataset: Dataset) -> str | None:
    """For `Options.excluded_ids`. It is of the whole dataset, so a limit does not change it."""
    ids = {query: sorted(ids) for query, ids in dataset.excluded.items()}
    return f"{counted(sum(map(len, ids.values())), 'id')} #{digest(ids)[:12]}" if ids else None


def workload(dataset: Dataset, options: Options, limit: int | None = None, *, temporal: bool = False) -> Workload:
    """The dataset's queries; where it has only judgments, as for a TREC run, one without text for each."""
    spelled = {id: key for id in _labelled(dataset) if (key := plain_key(id, options.match_on)) != id}
    dataset = _with_corpus_ids(_renamed(dataset, spelled), options)
    queries = (dataset.queries or tuple(Query(id, "") for id in dataset.judgments))[:limit]
    wanted = {key for query in queries for key in dataset.judgments[query.id]}
    excluded = {
        query.id: dataset.excluded.get(query.id, frozenset()).union([query.id] if options.exclude_query_id else ())
        for query in queries
    }
    wanted.update(*excluded.values())
    passages = {id: text for query in queries for id, text in query.relevant_passages.items()}
    if passages and (options.match_on or options.match_pattern):
        raise InputError(
            "these labels are passages, which are matched by text. Leave out --match-on and --match-pattern."
        )
    scan = None if dataset.corpus_source is None else _CorpusScan(dataset, wanted, options, passages)
    ages = _ages(dataset, scan.keys if scan else {}, needed=temporal)
    cases, unverified = [], 0
    for query in queries:
        grades = dataset.judgments[query.id]
        ignored = excluded[query.id]
        judgments = Judgments(
            grades, ignored=ignored, ages=ages.get(query.id, {}), by_text=bool(query.relevant_passages)
        )
        case = Case(query, judgments, model_labelled=frozenset(dataset.model_labels(query.id)))
        pins = {id: each.hash for id, each in dataset.evidence.get(query.id, {}).items() if each.hash and id in grades}
        states = {id: scan.state(id, pin) if scan else "unverified" for id, pin in pins.items()}
        unverified += sum(state == "unverified" for state in states.values())
        if scan and query.relevant_passages:
            lacking = tuple(id for id in grades if id not in scan.holders and scan.readable)
            case = replace(case, judgments=with_passages(judgments, scan.holding(grades)), not_in_corpus=lacking)
        elif scan:
            case = replace(
                case.keyed(scan.keys_about([*grades, *ignored])),
                not_in_corpus=tuple(id for id, grade in grades.items() if grade > 0 and id not in scan.contents),
                stale={id: state for id, state in states.items() if state in ("deleted", "edited")},
            )
        cases.append(case)
    if scan is None:
        return Workload(cases, None, unverified, {})
    return Workload(cases, scan.hash, unverified, scan.keys if options.match_on else {}, frozenset(scan.readable))


def _with_corpus_ids(dataset: Dataset, options: Options) -> Dataset:
    """Judgments that came from a store may have hashed ids. The corpus has the plain ones."""
    if dataset.corpus_source is None:
        return dataset
    ids = (
        id
        for document in read_corpus(dataset.corpus_source)
        for id in (document.id, judged_key(document, options.match_on, options.match_pattern))
    )
    return _renamed(dataset, originals(_labelled(dataset), ids))


def _labelled(dataset: Dataset) -> Iterator[str]:
    return (id for each in (*dataset.judgments.values(), *dataset.excluded.values()) for id in each)


def _renamed(dataset: Dataset, plain: Mapping[str, str]) -> Dataset:
    if not plain:
        return dataset

    def renamed(by_query: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
        return {query: {plain.get(id, id): value for id, value in each.items()} for query, each in by_query.items()}

    excluded = {query: frozenset(plain.get(id, id) for id in each) for query, each in dataset.excluded.items()}
    return replace(dataset, judgments=renamed(dataset.judgments), evidence=renamed(dataset.evidence), excluded=excluded)


def _ages(dataset: Dataset, keys: Mapping[str, str], *, needed: bool) -> dict[str, dict[str, float]]:
    """Kept whenever they can be read, so that temporal recall can be asked for later."""
    if not needed and not any("time_anchor" in query.metadata for query in dataset.queries):
        return {}
    with contextlib.nullcontext() if needed else contextlib.suppress(InputError):
        return document_ages(dataset, keys)
    return {}


class _CorpusScan:
    """One pass over a corpus, which keeps only what is about the `wanted` keys, and the keys that a field gives."""

    def __init__(self, dataset: Dataset, wanted: set[str], options: Options, passages: Mapping[str, str]) -> None:
        assert dataset.corpus_source is not None
        self.keys: dict[str, str] = {}
        self.contents: dict[str, dict[str, str]] = {}
        """By key, the id and content hash of each document that is judged under it."""
        self.holders: dict[str, list[str]] = {}
        """By passage, the documents that overlap it."""
        self.readable: set[str] = set()
        total, matched, index = CorpusHash(), False, PassageIndex(passages)
        for document in read_corpus(dataset.corpus_source):
            id, key = document.id, judged_key(document, options.match_on, options.match_pattern)
            matched |= key != id
            content = document.content_hash
            total.add(id, content)
            if passages and document.recorded_hash is None:
                self.readable.add(id)
                for passage in index.overlapped(document.text or document.title):
                    self.holders.setdefault(passage, []).append(id)
            if key in wanted:
                self.contents.setdefault(key, {})[id] = content
            if key != id and (options.match_on or key in wanted or id in wanted):
                self.keys[id] = key
        if options.match_on and not matched:
            aliases_from_field(dataset.corpus_source, options.match_on)  # Raises if no document has the field.
        self.hash = str(total)

    def keys_about(self, judged: list[str]) -> dict[str, str]:
        ids = (id for key in judged for id in (key, *self.contents.get(key, ())))
        return {id: self.keys[id] for id in ids if id in self.keys}

    def holding(self, passages: Iterable[str]) -> dict[str, list[str]]:
        """By document, those of these passages that it overlaps."""
        found: dict[str, list[str]] = {}
        for passage in passages:
            for id in self.holders.get(passage, ()):
                found.setdefault(id, []).append(passage)
        return found

    def state(self, key: str, pin: str) -> str:
        if key not in self.contents:
            return "deleted"
        if pin in self.contents[key].values():
            return "current"
        # The hash of a whole document cannot be told from its chunks.
        return "edited" if key in self.contents[key] else "unverified"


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
        query_id = stored_query_id(query.id)
        yield case.answered(ranking_trace(name, ids, scores, run=run, query_id=query_id, query=query.text or None))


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
