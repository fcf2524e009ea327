"""Reading judgments, from their own file or from beside their query."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ranktrace.internal import InputError
from ranktrace_evaluation.datasets import fields as _fields
from ranktrace_evaluation.datasets.fields import QRELS, bare, fields_of
from ranktrace_evaluation.datasets.model import Evidence, Report, Source, examples, passed_over, shown
from ranktrace_evaluation.datasets.records import Record, record_of, records

_STATUSES = {
    **dict.fromkeys(("approved", "accepted", "reviewed", "verified"), "approved"),
    **dict.fromkeys(("pending", "draft", "proposed", "unreviewed", "needs_review"), "pending"),
    "rejected": "rejected",
}
_SHA256 = re.compile(r"(?:sha256:)?([0-9a-f]{64})")
_NOT_GRADES = {"query", "question", "text", "title", "metadata"}
_ITERATION = re.compile(r"[Qq]?[0-9]{1,2}([.,][0-9]+)?")
_GRADES = re.compile(r"(doc|relevance|relevant)?(grade|relevance|rel|label|judgment|rating|score|gain|weight)s?")
_GRADE = re.compile(r"(grade|relevance|relevant|^rel|label|judge?ment|rating|score|gain|weight|star|vote)s?$")
_NONE = Evidence()
_NO_ID = {"n/a", "none", "null", "nan", "-"}
_OF_ONE_JUDGMENT = ("document", "grade", "hash", "status", "model")


@dataclass(slots=True)
class QrelsReader:
    report: Report
    keep_places: bool = False
    grades: dict[str, dict[str, float]] = field(default_factory=dict)
    evidence: dict[str, dict[str, Evidence]] = field(default_factory=dict)
    places: dict[tuple[str, str], str] = field(default_factory=dict)
    excluded: dict[str, set[str]] = field(default_factory=dict)
    records: int = 0
    unread: set[Any] = field(default_factory=set)
    """The names of the fields that have been reported as passed over."""

    def read(self, source: Source) -> None:
        first: Record | None = None
        for record in records(source, QRELS, self.report):
            self.records += 1
            fields = record.fields
            try:
                query = _fields.identifier(fields.get("query"), "query id")
                if "excluded" in fields:
                    self.excluded.setdefault(query, set()).update(excluded_ids(record))
                if "relevant" not in fields:
                    first = first or record
                    _check_row(record, first)
                    self._add(query, record)
                elif not self.add_inline(query, record):
                    self.report(passed_over(record.where, "a query has no judgments here"))
            except InputError:
                raise
            except ValueError as error:
                self.report(record.problem("malformed", error))
            else:
                self._report_unread(record)

    def _report_unread(self, record: Record) -> None:
        if record.rest and (new := [key for key in record.rest if key not in self.unread and not _is_text(key)]):
            self.unread.update(new)
            cause = f"the fields {examples(record.names, 6)} are read, and not {examples(new, 6)}"
            self.report(passed_over(record.where, cause))

    def add_inline(self, query: str, record: Record) -> int:
        """A query's judgments in one field: ids, ids with grades, or records. Returns how many there are."""
        _check_inline(record)
        listed = _fields.listed(record.fields["relevant"], "list of relevant documents", record.in_cells)
        if isinstance(listed, Mapping):
            listed = [
                {**value, "doc_id": key} if isinstance(value, Mapping) else {"doc_id": key, "grade": value}
                for key, value in listed.items()
            ]
        judgments = [record_of(QRELS, record.origin, record.number, _named(item)) for item in listed]
        for judgment in judgments:
            _check_row(judgment, judgments[0])
            self._add(query, judgment)
            self._report_unread(judgment)
        return len(judgments)

    def _add(self, query: str, record: Record) -> None:
        fields = record.fields
        document = _fields.identifier(fields.get("document"), "document id (doc_id)")
        if "grade" not in fields and (others := [key for key in record.rest if not _is_text(key)]):
            raise ValueError(f"there is no grade, unless it is one of {examples(others)}. Name that field `grade`")
        try:
            grade = _fields.grade(fields.get("grade", 1.0))
        except ValueError as error:
            raise ValueError(f"{error}, for document {shown(document)}") from None
        evidence = _evidence(fields) if "hash" in fields or "status" in fields or "model" in fields else _NONE
        if evidence.status != "rejected" and document in self.grades.get(query, ()):
            # A grade that people gave is theirs, though a model gave it too.
            earlier = self.evidence.get(query, {}).get(document, _NONE)
            model = earlier.model if evidence.model else None
            evidence = replace(earlier if replace(evidence, model=None) == _NONE else evidence, model=model)
            self.evidence.get(query, {}).pop(document, None)
        if evidence is not _NONE and evidence != _NONE:
            if evidence.status == "rejected":
                if document not in self.grades.get(query, ()):
                    self.evidence.setdefault(query, {})[document] = evidence
                return
            self.evidence.setdefault(query, {})[document] = evidence
        grades = self.grades.setdefault(query, {})
        if document not in grades:
            grades[document] = grade
            if self.keep_places:
                self.places[query, document] = record.where
            return
        same = grades[document] == grade
        cause = f"document {shown(document)} is judged twice for query {shown(query)}"
        cause += "" if same else f", as {grades[document]:g} and {grade:g}"
        self.report(record.problem("duplicate_judgment", f"{cause}. Keep one", warning=same))


def excluded_ids(record: Record) -> list[str]:
    """BRIGHT writes N/A for none."""
    listed = _fields.listed(record.fields.get("excluded"), "list of excluded ids", record.in_cells)
    if isinstance(listed, Mapping):
        raise ValueError(f"the excluded ids {shown(listed)} are a mapping. Give a list")
    return [id for item in listed if (id := _fields.identifier(item, "excluded id")) != "N/A"]


def _is_text(key: object) -> bool:
    return str(key).lower() in _NOT_GRADES


def _named(item: Any) -> Mapping[Any, Any]:
    """One of a query's inline judgments."""
    if isinstance(item, Mapping):
        if "document" in fields_of(QRELS, tuple(item)).values():
            return item
        return {"doc_id" if key in ("id", "_id") else key: value for key, value in item.items()}
    if isinstance(item, tuple | list) and len(item) == 2 and not isinstance(_fields.plain(item[1]), str):
        return {"doc_id": item[0], "grade": item[1]}
    return {"doc_id": item}


def _check_row(record: Record, first: Record) -> None:
    fields = record.fields
    if ("grade" in fields) != ("grade" in first.fields):
        raise ValueError("some judgments have a grade and some have none. Give each one a grade")
    if record.by_position and "iteration" in fields:
        value = fields["iteration"]
        if value != first.fields.get("iteration") and not _ITERATION.fullmatch(str(value)):
            raise ValueError(f"the second of four columns is TREC's 0, which {shown(value)} is not. Add a header")
    texts = [key for key in record.rest if bare(str(key)) == "query"]
    if texts and any(bare(str(key)) == "id" for key in record.names):
        raise ValueError(f"'id' and {shown(texts[0])} could each be the query's id. Name that one `query_id`")


def _check_inline(record: Record) -> None:
    """Refuse what would change the meaning of a list of ids, were it read."""
    value = record.fields["relevant"]
    if isinstance(value, str) and value.strip().lower() in _NO_ID:
        raise ValueError(f"{shown(value)} may be an id, or mean none. Leave it empty, or write it in a JSON list")
    name = next(key for key, field in record.names.items() if field == "relevant")
    beside = [key for key, field in record.names.items() if field in _OF_ONE_JUDGMENT]
    beside += [key for key, value in record.rest.items() if _are_grades(bare(str(key)), value)]
    beside += [key for key, field in fields_of(QRELS, tuple(record.rest)).items() if field == "model"]
    if bare(str(name)).endswith("id"):
        beside += [key for key, value in record.rest.items() if _is_verdict(bare(str(key)), value)]
    if bare(str(name)) == "relevant":
        beside += [key for key, field in fields_of(QRELS, tuple(record.rest)).items() if field == "document"]
    if beside:
        remedy = 'Write grades with their ids, as {"doc": 2}, or one judgment a row in --qrels; or rename the field'
        raise ValueError(f"{shown(beside[0])} cannot be applied to the ids in {shown(name)}. {remedy}")


def _is_verdict(name: str, value: Any) -> bool:
    """Whether this would be a grade or a review status in a row of judgments."""
    if name.endswith("status"):
        return _STATUSES.get(bare(str(value)).replace("needs", "needs_"), "approved") != "approved"
    try:
        _fields.grade(value)
    except ValueError:
        return not _fields.is_blank(value) and bool(re.search("relevan|judge?ment|grade", name))
    return bool(_GRADE.search(name))


def _are_grades(name: str, value: Any) -> bool:
    """A query may have a `score` or `labels` of its own, but a list of numbers under such a name is grades."""
    if not _GRADES.fullmatch(name):
        return False
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = f"[{','.join(map(str, value.values() if isinstance(value, Mapping) else value))}]"
    if not (re.fullmatch(r"[-0-9.\s,;|\[\]]+", text := str(value)) and re.search("[0-9]", text)):
        return False
    return "rel" in name or bool(re.search(r"[;|\[]|,.*,", text)) or (name.endswith("s") and "," in text)


def _evidence(fields: Mapping[str, Any]) -> Evidence:
    pinned = _fields.text(fields.get("hash"), "evidence hash").strip().lower()
    status = re.sub(r"[ -]", "_", _fields.text(fields.get("status"), "review status").strip().lower())
    digest = _SHA256.fullmatch(pinned)
    if pinned and not digest:
        raise ValueError(f"the evidence hash {shown(pinned)} is not a SHA-256. Give its 64 hexadecimal digits")
    if status and status not in _STATUSES:
        raise ValueError(f"the review status {shown(status)} is unknown. Use approved, pending or rejected")
    model = _fields.text(fields.get("model"), "name of the model").strip()
    return Evidence(digest[1] if digest else None, _STATUSES.get(status), model or None)
