"""What a stage is built from."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeVar, cast

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets import Document, Source, read_corpus
from ranktrace_evaluation.digests import digest
from ranktrace_experiments.stages import clock
from ranktrace_experiments.stages.cache import Cache

T = TypeVar("T")
Fields = Literal["title_and_text", "text", "title"]
Progress = Callable[[str, int, int], None]
"""Called with what is being done, how much of it is done, and the total."""


class Corpus:
    """Documents, or their chunks. They are read when first needed, so a remote retriever needs none."""

    def __init__(self, read: Callable[[], Iterable[Document]] | None) -> None:
        self._read = read

    @classmethod
    def of(cls, source: Source | None) -> Corpus:
        return cls(None if source is None else lambda: read_corpus(source))

    @property
    def given(self) -> bool:
        return self._read is not None

    @functools.cached_property
    def documents(self) -> dict[str, Document]:
        if self._read is None:
            raise InputError("it reads the documents, and the dataset has no corpus. Add `corpus:` to the dataset.")
        documents: dict[str, Document] = {}
        for document in self._read():
            if documents.setdefault(document.id, document) is not document:
                raise InputError(f"the corpus has two documents with the id {document.id!r}. Give each its own.")
        if not any(document.text or document.title for document in documents.values()):
            raise InputError("the corpus has no text. Give one with a `text` field.")
        return documents

    @functools.cached_property
    def ids(self) -> list[str]:
        return list(self.documents)

    @functools.cached_property
    def hash(self) -> str | None:
        """Of the contents and of their order, which an index's rows follow."""
        if not self.given:
            return None
        # Not `content_hash`, which cannot tell a title from the first paragraph of a text.
        return _hashed((each.id, each.title, each.text) for each in self.documents.values())

    @functools.cached_property
    def metadata_hash(self) -> str | None:
        return _hashed(repr(each.metadata) for each in self.documents.values()) if self.given else None

    def document(self, id: str) -> Document:
        if (document := self.documents.get(id)) is None:
            raise LookupError(f"candidate {id!r} is not in the corpus, so it has no text")
        return document

    def text(self, id: str, fields: Fields = "title_and_text") -> str:
        document = self.document(id)
        if fields == "title_and_text":
            return " ".join(filter(None, (document.title, document.text)))
        return document.text if fields == "text" else document.title

    def texts(self, fields: Fields = "title_and_text") -> list[str]:
        """In the order of `ids`."""
        return [self.text(id, fields) for id in self.ids]


def _hashed(values: Iterable[object]) -> str:
    total = hashlib.sha256()
    for value in values:
        total.update(json.dumps(value).encode())
    return total.hexdigest()


@dataclass(frozen=True)
class Context:
    corpus: Corpus
    """After a `chunk` stage, the chunks."""
    cache: Cache = field(default_factory=Cache)
    folder: Path = field(default_factory=Path.cwd)
    """What the config's relative paths and modules start from."""
    progress: Progress = lambda what, done, total: None
    loaded: dict[str, object] = field(default_factory=dict)
    fatal: list[InputError] = field(default_factory=list)
    """Failures that every later query would meet too. A sweep stops at the first."""

    def over(self, corpus: Corpus) -> Context:
        return replace(self, corpus=corpus)

    def once(self, key: object, load: Callable[[], T]) -> T:
        """A model, an index or a client that stages share, by any JSON `key`. Loading is in no latency."""
        name = digest(key)
        if name not in self.loaded:
            with clock.untimed():
                self.loaded[name] = load()
        return cast(T, self.loaded[name])
