"""A corpus by content hash: recording it, comparing two, and checking judgments against one.

A snapshot is a JSONL corpus whose documents have a `content_hash` in place of their text, so it can stand wherever a
corpus is only hashed.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ranktrace.internal import Displayable, InputError
from ranktrace_evaluation.datasets import ColumnNames, Evidence, GradeWords, Source, load_dataset, read_corpus
from ranktrace_evaluation.datasets.corpus import corpus_source
from ranktrace_evaluation.datasets.model import shown
from ranktrace_evaluation.datasets.records import path_of
from ranktrace_evaluation.files import save
from ranktrace_evaluation.runs import Stale


class CorpusHash:
    """A sum of the documents' hashes, so that neither their order matters nor need they be kept."""

    def __init__(self) -> None:
        self._total = 0

    def add(self, id: str, content: str) -> None:
        self._total += int.from_bytes(hashlib.sha256(f"{content} {id}".encode("utf-8", "surrogatepass")).digest())

    def __str__(self) -> str:
        return f"{self._total % 2**256:064x}"


@dataclass(frozen=True)
class Changes(Displayable):
    added: tuple[str, ...]
    """The ids of new documents."""
    deleted: tuple[str, ...]
    """The ids of documents that are gone."""
    edited: tuple[str, ...]
    """The ids of documents whose content changed."""
    moved: Mapping[str, str]
    """Old id to new, for content that is unchanged under another id. These are in neither `added` nor `deleted`."""


@dataclass(frozen=True)
class Review(Displayable):
    """How a set of judgments stands against a snapshot."""

    judgments: int
    """How many judgments there are, not counting rejected ones."""
    unpinned: int
    """How many of those have no `evidence_hash`, and so cannot be checked."""
    pending: int
    """How many of them await review."""
    stale: tuple[Stale, ...]
    """Those whose document has been edited or deleted since."""


@dataclass(frozen=True)
class Snapshot(Displayable):
    documents: Mapping[str, str]
    """Each id's content hash."""
    hash: str
    """The `corpus_hash` of a run over this corpus."""

    def save(self, path: str | os.PathLike[str]) -> None:
        save(path, (_line(id=id, content_hash=self.documents[id]) for id in sorted(self.documents)))

    def changes_since(self, earlier: Snapshot) -> Changes:
        old, new = earlier.documents, self.documents
        arrivals: dict[str, list[str]] = {}
        for id in sorted(new.keys() - old.keys(), reverse=True):
            arrivals.setdefault(new[id], []).append(id)
        gone = sorted(old.keys() - new.keys())
        moved = {id: arrivals[old[id]].pop() for id in gone if arrivals.get(old[id])}
        return Changes(
            added=tuple(sorted(id for ids in arrivals.values() for id in ids)),
            deleted=tuple(id for id in gone if id not in moved),
            edited=tuple(sorted(id for id in old.keys() & new.keys() if old[id] != new[id])),
            moved=moved,
        )

    def review(self, qrels: Source, *, columns: ColumnNames | None = None, grades: GradeWords | None = None) -> Review:
        judged = [each for each in _judgments(qrels, columns, grades) if each[3].status != "rejected"]
        return Review(
            judgments=len(judged),
            unpinned=sum(evidence.hash is None for *_, evidence in judged),
            pending=sum(evidence.status == "pending" for *_, evidence in judged),
            stale=tuple(
                Stale(query, id, "edited" if id in self.documents else "deleted")
                for query, id, _, evidence in judged
                if evidence.hash and evidence.hash != self.documents.get(id)
            ),
        )

    def pin(
        self,
        qrels: Source,
        path: str | os.PathLike[str],
        *,
        columns: ColumnNames | None = None,
        grades: GradeWords | None = None,
    ) -> None:
        """Write the judgments as JSONL, each with its document's hash. A hash that is there already stays."""
        if (own := path_of(qrels)) is not None and own.resolve() == Path(path).expanduser().resolve():
            raise InputError(f"writing {path} would lose its other fields. Give --pin a new file.")
        lines = [
            _line(
                query_id=query,
                doc_id=id,
                grade=grade,
                evidence_hash=evidence.hash or self.documents.get(id),
                review_status=evidence.status,
                model_labelled_by=evidence.model,
            )
            for query, id, grade, evidence in _judgments(qrels, columns, grades)
        ]
        save(path, lines)


def snapshot(corpus: Source, *, columns: ColumnNames | None = None) -> Snapshot:
    """Hash a corpus file, a folder of text and Markdown files, records in memory, or a saved snapshot."""
    documents: dict[str, str] = {}
    total = CorpusHash()
    for document in read_corpus(corpus_source(corpus), columns=columns):
        if document.id in documents:
            raise InputError(f"the document id {shown(document.id)} is used twice. `ranktrace validate` shows where.")
        documents[document.id] = document.content_hash
        total.add(document.id, documents[document.id])
    if not documents:
        raise InputError(f"there are no documents in {path_of(corpus) or 'the corpus given'}.")
    return Snapshot(documents, str(total))


def _judgments(
    qrels: Source, columns: ColumnNames | None, words: GradeWords | None
) -> Iterator[tuple[str, str, float, Evidence]]:
    """A rejected judgment is not scored, so its grade is not kept."""
    dataset = load_dataset(qrels=qrels, columns=columns, grades=words)
    for query in {**dataset.judgments, **dataset.evidence}:
        grades, evidence = dataset.judgments.get(query, {}), dataset.evidence.get(query, {})
        for id in {**grades, **evidence}:
            yield query, id, grades.get(id, 0.0), evidence.get(id, Evidence())


def _line(**fields: object) -> str:
    return json.dumps({name: value for name, value in fields.items() if value is not None}) + "\n"
