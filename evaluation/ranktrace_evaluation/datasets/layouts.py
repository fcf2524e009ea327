"""The names that people give to the fields of queries, judgments and documents."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ranktrace_evaluation.datasets.files import GIB


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    name: str
    sections: tuple[str, ...]
    """The keys under which a JSON or YAML file may keep these records."""
    fields: Mapping[str, tuple[str, ...]]
    """Each field's names, best first. Case, spaces and punctuation do not matter."""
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


@functools.lru_cache(maxsize=256)
def fields_of(layout: Layout, keys: tuple[Any, ...]) -> dict[Any, str]:
    """Which of a record's keys stand for which field."""
    # BEIR's `_id` is written last so that it wins over an `id` beside it.
    by_name = {_bare(str(key)): key for key in sorted(keys, key=lambda key: key == "_id")}
    found = {}
    for field, names in layout.fields.items():
        if present := [name for name in map(_bare, names) if name in by_name]:
            found[by_name[present[0]]] = field
    return found


@functools.lru_cache(maxsize=1024)
def _bare(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


_QUERY_ID = ("query_id", "qid", "question_id", "topic_id")
_RELEVANT = (
    *("relevant_doc_ids", "relevant_docs", "relevant_ids", "relevant_documents", "relevant_doc_id"),
    *("gold_doc_ids", "judgments", "qrels"),
)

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
    },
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
        "remark": ("iteration", "iter", "q0", "notes", "note", "comment"),
    },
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
    required=(("id", "text"), ("id", "title")),
    headerless={2: ("id", "text"), 3: ("id", "title", "text")},
    hint="Name the columns id, title and text",
    max_bytes=64 * GIB,
    max_records=100_000_000,
)
