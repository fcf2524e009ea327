"""What a dataset is made of."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Source = str | os.PathLike[str] | Iterable[Any]
"""A file, or records in memory."""


@dataclass(frozen=True, slots=True)
class Query:
    id: str
    text: str
    metadata: Mapping[str, Any] = field(default_factory=dict)
    filters: Mapping[str, Any] = field(default_factory=dict)
    excluded_ids: tuple[str, ...] = ()
    """Documents that leave its ranking before it is scored."""


@dataclass(frozen=True, slots=True)
class Document:
    id: str
    title: str = ""
    text: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def recorded_hash(self) -> str | None:
        """What a snapshot keeps in place of the text."""
        recorded = None if self.text or self.title else self.metadata.get("content_hash")
        return recorded if isinstance(recorded, str) else None

    @property
    def content_hash(self) -> str:
        """What a judgment pins: the SHA-256 of the text, after the title and an empty line if there is a title."""
        if self.recorded_hash is not None:
            return self.recorded_hash
        content = f"{self.title}\n\n{self.text}" if self.title else self.text
        return hashlib.sha256(content.encode("utf-8", "surrogatepass")).hexdigest()


@dataclass(frozen=True, slots=True)
class Evidence:
    """The content hash that a document had when it was judged, and the judgment's review status."""

    hash: str | None = None
    status: str | None = None
    """`approved`, `pending` or `rejected`. A rejected judgment is not scored."""


@dataclass(frozen=True, slots=True)
class Dataset:
    queries: tuple[Query, ...]
    """The judged queries, in the order of their file."""
    judgments: Mapping[str, Mapping[str, float]]
    """Query id, then document id, to grade."""
    unjudged: int = 0
    """How many queries were left out for having no judgments, in this split or any other."""
    missing: tuple[str, ...] = ()
    """Judged query ids that have no text."""
    corpus: Path | None = None
    corpus_source: Source | None = None
    """What `read_corpus` takes: the `corpus` path, or the records that were given in its place."""
    evidence: Mapping[str, Mapping[str, Evidence]] = field(default_factory=dict)
    """Query id, then document id, for the judgments that have a hash or a status."""
    excluded: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The excluded ids of each judged query that has any, whether its own record or its judgments gave them."""
    warnings: tuple[str, ...] = ()
    """What the files hold that was passed over."""
