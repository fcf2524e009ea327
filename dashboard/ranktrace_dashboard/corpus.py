"""Documents' text for the pages, from the corpora that `serve --corpus` names. It is kept in memory, never stored."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ranktrace.internal import InputError
from ranktrace_dashboard.render import clipped
from ranktrace_evaluation.datasets.corpus import corpus_source, read_corpus
from ranktrace_evaluation.diagnosis.documents import texts
from ranktrace_evaluation.identifiers import HASHED, hashes_of, known_ids
from ranktrace_evaluation.runs import JudgedQuery

_KEPT = 4_000
_EXCERPT = 400


class CorpusTexts:
    def __init__(self, paths: Sequence[Path] = ()) -> None:
        """Of two corpora with the same id, the first gives its text."""
        self.given = bool(paths)
        self._texts: dict[str, str] = {}
        for path in paths:
            found = False
            for document in read_corpus(corpus_source(path)):
                if text := "\n".join(filter(None, (document.title, document.text))):
                    self._texts.setdefault(document.id, clipped(text, _KEPT))
                    found = True
            if not found:
                raise InputError(
                    f"no document in {path} has a title or a text. Give --corpus the documents themselves."
                )

    @cached_property
    def _plain_ids(self) -> dict[str, str]:
        return {hashed: id for id in self._texts for hashed in hashes_of(id)}

    def _find(self, id: str) -> str | None:
        return self._texts.get(self._plain_ids.get(id, id) if id.startswith(HASHED) else id)

    def text(self, id: str, recorded: str | None, parent: str | None = None) -> str | None:
        """What the search recorded stands, unless it is a piece of the corpus's text: the corpus may have changed."""
        own = self._find(id)
        if own and (not recorded or recorded.rstrip("\N{HORIZONTAL ELLIPSIS}") in own):
            return own
        whole = None if parent is None else self._find(parent)
        return recorded or (whole and f"(The document that this is a chunk of) {whole}")

    def excerpts(self, query: JudgedQuery) -> dict[str, str]:
        """By id, the start of the text of each document that a search names."""
        recorded, parents = texts(query.trace), query.trace.parents if query.trace else {}
        found = {
            id: self.text(id, recorded.get(id), query.judgments.aliases.get(id) or parents.get(id))
            for id in {*recorded, *known_ids(query.trace, query.judgments)}
        }
        return {id: clipped(text, _EXCERPT) for id, text in found.items() if text}
