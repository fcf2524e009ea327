"""The names that people give to the fields of queries, judgments and documents."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets.files import GIB


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    name: str
    sections: tuple[str, ...]
    """The keys under which a JSON or YAML file may keep these records."""
    fields: Mapping[str, tuple[str, ...]]
    """Each field's names, best first. Case, spaces and punctuation do not matter."""
    secondary: tuple[str, ...] | None
    """The names that may stand beside a better one for the same field, and then mean something else. None is all."""
    required: tuple[tuple[str, ...], ...]
    """A header has all the fields of one of these groups."""
    headerless: Mapping[int, tuple[str, ...]]
    """The columns of a table with no header, by their number."""
    hint: str
    max_bytes: int
    max_records: int

    def is_header(self, cells: list[str]) -> bool:
        found = fields_of(self, tuple(cells)).values()
        return any(all(name in found for name in group) for group in self.required)

    def too_many(self, name: str) -> InputError:
        return InputError(f"{name} has more than the limit of {self.max_records:,} {self.name}. Use a part of it.")


@functools.lru_cache(maxsize=256)
def fields_of(layout: Layout, keys: tuple[Any, ...]) -> dict[Any, str]:
    """Which of a record's keys stand for which field."""
    # BEIR's `_id` is written last so that it wins over an `id` beside it.
    by_name = {bare(str(key)): key for key in sorted(keys, key=lambda key: key == "_id")}
    found = {}
    for field, names in layout.fields.items():
        if present := [name for name in map(bare, names) if name in by_name]:
            found[by_name[present[0]]] = field
    return found


@functools.lru_cache(maxsize=256)
def rivals_of(layout: Layout, keys: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """Pairs of keys that could each be the same field."""
    if layout.secondary is None:
        return []
    chosen, secondary = fields_of(layout, keys), set(map(bare, layout.secondary))
    names = {key: set(map(bare, layout.fields[field])) - secondary for key, field in chosen.items()}
    return [(key, other) for key in chosen for other in keys if other not in chosen and bare(str(other)) in names[key]]


@functools.lru_cache(maxsize=1024)
def bare(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


_QUERY_ID = ("query_id", "qid", "question_id", "topic_id")
_RELEVANT = (
    *("relevant_doc_ids", "relevant_docs", "relevant_ids", "relevant_documents", "relevant_doc_id"),
    *("gold_doc_ids", "judgments", "qrels"),
)
_EXCLUDED = ("excluded_ids", "excluded_doc_ids")
_MAY_BE_TEXTS = ("query", "doc", "document", "relevant_docs", "relevant_documents")

QUERIES = Layout(
    name="queries",
    sections=("queries", "topics"),
    fields={
        "id": (*_QUERY_ID, "id"),
        "text": ("text", "query", "query_text", "question", "title"),
        "metadata": ("metadata",),
        "filters": ("filters",),
        "time_anchor": ("time_anchor", "temporal_anchor"),
        "relevant": (*_RELEVANT, "relevant"),
        "excluded": _EXCLUDED,
    },
    secondary=("id", "topic_id", "title", "relevant_docs", "relevant_documents"),
    required=(("id", "text"), ("text", "relevant")),
    headerless={2: ("id", "text")},
    hint="Name the columns id and text, or give just those two",
    max_bytes=GIB,
    max_records=2_000_000,
)
QRELS = Layout(
    name="judgments",
    sections=("qrels", "judgments", "relevant_docs"),
    fields={
        "query": (*_QUERY_ID, "topic", "id", "query"),
        "document": ("doc_id", "corpus_id", "document_id", "docno", "pid", "passage_id", "chunk_id", "doc", "document"),
        "grade": ("grade", "relevance", "rel", "label", "judgment", "rating", "score", "relevant", "is_relevant"),
        "relevant": (*_RELEVANT, "doc_ids"),
        "hash": ("evidence_hash", "content_hash", "hash"),
        "status": ("review_status", "status"),
        "excluded": _EXCLUDED,
        "iteration": ("iteration", "iter", "q0"),
        "remark": ("notes", "note", "comment"),
    },
    secondary=(*_MAY_BE_TEXTS, "topic_id", "topic", "id", "relevant", "is_relevant", "note", "comment"),
    required=(("query", "document"), ("query", "relevant")),
    headerless={2: ("query", "document"), 3: ("query", "document", "grade"), 4: ("query", "q0", "document", "grade")},
    hint="Name the columns query_id, doc_id and grade, or use TREC's `query 0 document grade`",
    max_bytes=GIB,
    max_records=10_000_000,
)
RUN = Layout(
    name="results",
    sections=("run", "results"),
    fields={
        "query": (*_QUERY_ID, "topic", "query"),
        # PyTerrier's `docid` is its index's own number, and stands beside the `docno` that is judged.
        "document": ("docno", *QRELS.fields["document"]),
        "score": ("score", "similarity"),
        "rank": ("rank",),
        "remark": ("q0", "iteration", "iter"),
        "tag": ("tag", "run", "run_id", "run_name", "name", "system"),
    },
    secondary=(*_MAY_BE_TEXTS, "topic_id", "topic", "doc_id", "run", "run_id", "run_name", "name", "system"),
    required=(("query", "document", "score"),),
    headerless={6: ("query", "q0", "document", "rank", "score", "tag")},
    hint="Name the columns query_id, doc_id and score, or use TREC's `query Q0 document rank score tag`",
    max_bytes=2 * GIB,
    max_records=50_000_000,
)
CORPUS = Layout(
    name="documents",
    sections=("corpus", "documents"),
    fields={
        "id": ("chunk_id", "id", "doc_id", "corpus_id", "document_id", "docno", "pid", "passage_id"),
        "title": ("title",),
        "text": ("text", "contents", "content", "body", "page_content", "passage"),
        "metadata": ("metadata",),
    },
    secondary=None,
    required=(("id", "text"), ("id", "title")),
    headerless={2: ("id", "text"), 3: ("id", "title", "text")},
    hint="Name the columns id, title and text",
    max_bytes=64 * GIB,
    max_records=100_000_000,
)
