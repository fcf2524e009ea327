"""Everything that is wrong with a dataset, in one pass."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ranktrace.internal import InputError
from ranktrace_evaluation.datasets.columns import ColumnNames, Columns, GradeWords
from ranktrace_evaluation.datasets.corpus import (
    aliases_from_pattern,
    corpus_source,
    field_names,
    judged_key,
    named_corpus,
    placed_documents,
    plain_key,
)
from ranktrace_evaluation.datasets.fields import CORPUS, QRELS, QUERIES, Layout
from ranktrace_evaluation.datasets.load import locate
from ranktrace_evaluation.datasets.model import Problem, Query, Severity, Source, examples, passed_over, shown
from ranktrace_evaluation.datasets.passages import PassageIndex
from ranktrace_evaluation.datasets.qrels import QrelsReader
from ranktrace_evaluation.datasets.records import name_of, path_of
from ranktrace_evaluation.identifiers import any_hashed, hashes_of

LISTED_PER_KIND = 1000


@dataclass(frozen=True, slots=True)
class Validation:
    valid: bool
    """True when there are no errors; there may be warnings."""
    error_count: int
    """How many problems are errors."""
    warning_count: int
    """How many problems are warnings."""
    queries: int | None
    """How many queries there are. None if they were not given or could not be read, as for the next three."""
    judged_queries: int | None
    """How many queries have judgments."""
    judgments: int | None
    """How many pairs of a query and a document are judged."""
    documents: int | None
    """How many documents the corpus has."""
    counts: dict[str, int]
    """How many problems there are of each kind."""
    problems: tuple[Problem, ...]
    """The first 1,000 problems of each kind."""


class _Findings:
    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.kinds: Counter[str] = Counter()
        self.severities: Counter[str] = Counter()

    def add(self, problem: Problem) -> None:
        if problem.kind == "empty_query":
            # Loading can go on without it, but no run can answer it.
            problem = dataclasses.replace(problem, severity="error")
        self.kinds[problem.kind] += 1
        self.severities[problem.severity] += 1
        if self.kinds[problem.kind] <= LISTED_PER_KIND:
            self.problems.append(problem)

    @contextlib.contextmanager
    def part(self, source: Source, layout: Layout, size: Callable[[], int | None]) -> Iterator[None]:
        """A file that cannot be read must not hide the problems of the others."""
        errors = self.severities["error"]
        try:
            yield
        except InputError as error:
            self.add(Problem("unreadable", str(error)))
        if not size() and errors == self.severities["error"]:
            cause = f"is empty: it holds no {layout.name}. Fill it in, or name another file"
            self.add(Problem("empty", f"{name_of(source, layout)} {cause}."))


def validate_dataset(
    dataset: Source | None = None,
    *,
    queries: Source | None = None,
    qrels: Source | None = None,
    corpus: Source | None = None,
    split: str = "test",
    match_on: str | Sequence[str] | None = None,
    match_pattern: str | None = None,
    columns: ColumnNames | None = None,
    grades: GradeWords | None = None,
) -> Validation:
    """Check a dataset, named as for `load_dataset`. Judgments match a corpus field or an id pattern if one is given."""
    parts = locate(dataset, queries, qrels, corpus, split, Columns(columns, grades))
    if parts.queries is None and parts.qrels is None and parts.corpus is None:
        raise InputError("there is nothing to validate. Pass --dataset, or any of --queries, --qrels and --corpus.")
    match_on = field_names(match_on)
    if match_pattern is not None:
        if match_on is not None:
            raise InputError("judgments match on a field or on an id pattern, not both. Leave one out.")
        aliases_from_pattern((), match_pattern)
    findings = _Findings()
    labels = QrelsReader(findings.add, keep_places=True, layout=parts.columns.qrels, split=parts.split)
    found: dict[str, Query] | None = None
    documents: int | None = None
    if parts.queries is not None:
        with findings.part(parts.queries, QUERIES, lambda: len(found or ())):
            found = parts.gather_queries(labels)
    if parts.qrels is not None:
        with findings.part(parts.qrels, QRELS, lambda: labels.records):
            labels.read(parts.qrels)
    if not findings.severities["error"]:
        parts.columns.check_found()
        parts.keep_split(found or {}, labels)
    if not labels.grades and (parts.qrels is not None or found is not None) and not findings.severities["error"]:
        if parts.qrels is None and dataset is not None and parts.queries is dataset and path_of(dataset):
            # Almost any mapping or pair of columns reads as ids and texts.
            cause = "is neither a dataset, which has judgments, nor a sweep's config, with `stages` and `pipelines`"
            message = f"{dataset} {cause}. Check queries alone with --queries, or add --column."
            if any(query.metadata for query in (found or {}).values()):
                message += f" As a dataset: {parts.no_judgments(found or {})}"
            findings.add(Problem("no_judgments", message))
        else:
            findings.add(
                Problem("no_judgments", parts.no_judgments(found or {}), "warning" if parts.qrels is None else "error")
            )
    _check_queries(found, labels)
    if parts.corpus is not None:
        with findings.part(parts.corpus, CORPUS, lambda: documents):
            named = named_corpus(corpus_source(parts.corpus), columns)
            documents = _check_corpus(named, labels, match_on, match_pattern, found or {})
    labelled = bool(labels.grades)
    return Validation(
        valid=not findings.severities["error"],
        error_count=findings.severities["error"],
        warning_count=findings.severities["warning"],
        queries=None if found is None else len(found),
        judged_queries=len(labels.grades) if labelled else None,
        judgments=sum(map(len, labels.grades.values())) if labelled else None,
        documents=documents,
        counts=dict(findings.kinds),
        problems=tuple(findings.problems),
    )


def _check_queries(found: dict[str, Query] | None, labels: QrelsReader) -> None:
    for query, grades in labels.grades.items():
        where = labels.places[query, next(iter(grades))]
        if found is not None and query not in found:
            cause = f"query {shown(query)} is judged, but is not among the queries. Add it, or remove its judgments"
            labels.report(Problem("unknown_query", f"{where}: {cause}."))
        if max(grades.values()) <= 0:
            cause = f"query {shown(query)} has no relevant document, so it always scores 0. Judge one, or remove it"
            labels.report(Problem("nothing_relevant", f"{where}: {cause}.", "warning"))
        for document in sorted(id for id in labels.excluded.get(query, ()) if grades.get(id, 0) > 0):
            cause = f"document {shown(document)} is relevant to query {shown(query)}, and excluded, so always missed"
            labels.report(Problem("excluded_relevant", f"{labels.places[query, document]}: {cause}.", "warning"))
        for document, evidence in labels.evidence.get(query, {}).items():
            if evidence.status == "pending":
                cause = f"the judgment of {shown(document)} for query {shown(query)} is scored, but awaits review"
                labels.report(Problem("pending_review", f"{labels.places[query, document]}: {cause}.", "warning"))


def _check_corpus(
    corpus: Source, labels: QrelsReader, match_on: str | None, match_pattern: str | None, queries: dict[str, Query]
) -> int:
    passages = {id: text for query in queries.values() for id, text in query.relevant_passages.items()}
    index = PassageIndex(passages)
    judged = {document for _, document in labels.places}
    spelled = {plain_key(id, match_on): id for id in judged}
    seen: set[str] = set()
    whole: set[str] = set()
    hashes: dict[str, set[str]] = {}
    samples: dict[str, None] = {}
    remarked, hashed = False, any_hashed(judged)
    for record, document in placed_documents(corpus, labels.report):
        if document.id in seen:
            cause = f"the document id {shown(document.id)} is repeated. Rename or remove one"
            labels.report(record.problem("duplicate_document", cause))
        seen.add(document.id)
        if not (document.text.strip() or document.title.strip() or document.recorded_hash):
            cause = f"document {shown(document.id)} has no title and no text. Fill in `text`, or remove it"
            labels.report(record.problem("empty_document", cause, warning=True))
        elif "text" not in record.fields and record.rest and not (document.recorded_hash or remarked):
            remarked = True
            option = CORPUS.example(["text"], record.rest)
            cause = f"only the title is read as text. If one of {examples(record.rest, 6)} holds it, add `{option}`"
            labels.report(passed_over(record.where, cause))
        key = judged_key(document, match_on, match_pattern)
        forms = judged & {key, spelled.get(key, key), *(hashes_of(key) if hashed else ())}
        if passages:
            # A snapshot has no text, and may hold any of them.
            forms.update(passages if document.recorded_hash else index.overlapped(document.text or document.title))
        for form in forms:
            hashes.setdefault(form, set()).add(document.content_hash)
        if key == document.id:
            whole.update(forms)
        if not forms and len(samples) < 3:
            samples[key] = None
    if judged and samples and not hashes and not passages:
        cause = (
            f"no judged document is in the corpus: its ids look like {examples(samples)}, and the judged ids like "
            f"{examples(sorted(judged))}. If the corpus holds chunks, pass --match-on or --match-pattern."
        )
        labels.report(Problem("no_document_matches", cause))
    for (query, key), where in labels.places.items():
        evidence = labels.evidence.get(query, {}).get(key)
        subject = f"{where}: document {shown(key)}, judged for query {shown(query)},"
        if key not in hashes:
            remedy = "Add it, or remove the judgment"
            # A missing document that is not relevant changes no score.
            severity: Severity = "error" if labels.grades[query][key] > 0 else "warning"
            labels.report(Problem("unknown_document", f"{subject} is not in the corpus. {remedy}.", severity))
        # The hash of a whole document cannot be told from its chunks.
        elif evidence and evidence.hash and evidence.hash not in hashes[key] and (key in seen or key in whole):
            labels.report(Problem("edited_evidence", f"{subject} has been edited since. Judge it again."))
    return len(seen)
