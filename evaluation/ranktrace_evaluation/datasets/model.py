"""What a dataset is made of, and what can be wrong with one."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from ranktrace.internal import InputError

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
    relevant_passages: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Where its labels are passages, their texts by the id that each is judged under."""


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
    """The content hash that a document had when it was judged, the judgment's review status, and who made it."""

    hash: str | None = None
    status: str | None = None
    """`approved`, `pending` or `rejected`. A rejected judgment is not scored."""
    model: str | None = None
    """The language model that gave the grade. None for people's."""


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
    """Query id, then document id, for the judgments that have a hash, a status or a model."""
    excluded: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The excluded ids of each judged query that has any, whether its own record or its judgments gave them."""
    warnings: tuple[str, ...] = ()
    """What the files hold that was passed over."""

    def model_labels(self, query: str) -> dict[str, str]:
        """The query's judged ids whose grade a language model gave, each with that model."""
        grades = self.judgments.get(query, {})
        return {id: each.model for id, each in self.evidence.get(query, {}).items() if each.model and id in grades}


Severity = Literal["error", "warning"]


@dataclass(frozen=True, slots=True)
class Problem:
    kind: str
    """A stable name, such as `unknown_document`. See docs/datasets.md#check-a-dataset."""
    message: str
    """Where the problem is, and how to fix it."""
    severity: Severity = "error"
    """An error makes the dataset invalid, and a warning does not."""


Report = Callable[[Problem], None]


def refuse(problem: Problem) -> None:
    if problem.severity == "error":
        raise InputError(problem.message)


def passed_over(where: str, cause: str) -> Problem:
    """Something in a file that is not used. A run keeps the message, so it may quote a field's name, but no value."""
    return Problem("passed_over", f"{where}: {cause}.", "warning")


def check_columns(name: str, columns: Iterable[object]) -> None:
    if (twice := repeated(columns)) is not None:
        raise InputError(f"{name}: two columns are named {shown(twice)}. Rename one.")


def repeated(names: Iterable[object]) -> object:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def shown(value: object, most: int = 80) -> str:
    """A user's value as it appears in a message."""
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def examples(values: Iterable[object], limit: int = 3) -> str:
    return ", ".join(map(shown, islice(values, limit)))
