"""What a reader must know before trusting a run's scores."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from ranktrace_evaluation.formats import counted, listing, some_queries
from ranktrace_evaluation.identifiers import every_id, stored_query_id
from ranktrace_evaluation.metrics import Judgments
from ranktrace_evaluation.runs import JudgedQuery

_SAMPLE = 3
# The last is how aiohttp says it.
_OTHER_LOOP = re.compile("Event loop is closed|(bound|attached) to a different (event )?loop|be used inside a task")
ON_THIS_LOOP = (
    "In a notebook or other async code, use `await ranktrace_evaluation.on_this_loop(evaluate, search, ...)`."
)
_SEPARATOR = re.compile(r"[\s,;|:=]")


class RunWarnings:
    """Takes queries one at a time. Iterating gives the warnings, the most serious first."""

    def __init__(self) -> None:
        self._queries = 0
        self._errors: dict[str, str] = {}
        self._incomplete: list[str] = []
        self._no_relevant: list[str] = []
        self._not_in_corpus: dict[str, None] = {}
        self._returned: dict[str, None] = {}
        self._judged: dict[str, None] = {}
        self._matched = self._any_returned = False
        self._by_text = self._overlapped = False
        self._unread_results: list[str] = []
        self._unread: list[str] = []
        self._stale: list[str] = []
        self._index_incomplete = self._other_loop = False
        self._joined: list[tuple[str, set[str]]] = []
        self._separators: set[str] = set()

    def add(self, query: JudgedQuery) -> None:
        self._queries += 1
        if query.error is not None:
            self._errors[query.id] = query.error
        elif query.trace and not query.trace.complete:
            self._incomplete.append(query.id)
        errors = query.error, *(call.error for call in (query.trace.calls if query.trace else ()))
        self._other_loop |= any(map(_OTHER_LOOP.search, filter(None, errors)))
        if query.judgments.grades and not query.relevant:
            self._no_relevant.append(query.id)
        self._not_in_corpus.update(dict.fromkeys(id for id in query.not_in_corpus if id not in query.stale))
        if query.stale:
            self._stale.append(query.id)
        self._index_incomplete |= query.index_incomplete
        self._any_returned |= bool(query.ids)
        self.compare(query.id, query.judgments, query.ids)
        if query.judgments.by_text:
            self._add_passages(query)
        elif not self._matched:
            self._returned.update(dict.fromkeys(map(query.judgments.key, query.ids)))
            self._judged.update(dict.fromkeys(query.judgments.grades))
            # A judged id that an operator found and a later one dropped shows that the kinds of id agree.
            found = [id for call in (query.trace.calls if query.trace else ()) if call.output for id in call.output.ids]
            self._matched = any(query.judgments.key(id) in self._judged for id in (*query.ids, *found)) or any(
                key in self._returned for key in query.judgments.grades
            )

    def _add_passages(self, query: JudgedQuery) -> None:
        aliases, unread = query.judgments.aliases, query.judgments.unread
        self._by_text |= bool(query.ids)
        self._overlapped = self._overlapped or not aliases.keys().isdisjoint(every_id(query.trace))
        if unread:
            (self._unread if unread.isdisjoint(query.ids) else self._unread_results).append(query.id)

    def _about_passages(self) -> Iterator[str]:
        remedy = "Return each with its `text`, or pass a --corpus that has it."
        if self._by_text and not self._overlapped:
            yield "no candidate overlaps any labelled passage. Check that both come from the same documents."
        if self._unread_results:
            yield (
                f"in {some_queries(self._unread_results)} some results have no text to match with the passages, so "
                f"the scores may be too low. {remedy}"
            )
        if self._unread:
            yield (
                f"in {some_queries(self._unread)} some operators' candidates have no text to match with the passages, "
                f"so those operators have no scores. {remedy}"
            )

    def compare(self, query: str, judgments: Judgments, returned: Sequence[str]) -> None:
        """Look for a label such as `d1 d9` or `d1:2`, which is read as one id, where `d1` was returned."""
        if labels := list(filter(_SEPARATOR.search, (*judgments.grades, *judgments.ignored))):
            keys = {*returned, *map(judgments.key, returned)}
            self._separators.update(_SEPARATOR.findall("".join(keys)))
            for label in labels:
                # What follows a colon is a grade, or an id after its prefix.
                if not keys.isdisjoint(_SEPARATOR.split(re.sub(r"[:=][^\s,;|:=]*(?=[\s,;|]|$)", "", label))):
                    self._joined.append((query, set(_SEPARATOR.findall(label))))

    def __iter__(self) -> Iterator[str]:
        if self._errors and len(self._errors) == self._queries:
            yield f"EVERY QUERY FAILED, so the metrics say nothing about the pipeline. {commonest_cause(self._errors)}"
        elif self._errors:
            yield f"{some_queries(list(self._errors))} failed and scored zero. {commonest_cause(self._errors)}"
        if self._other_loop:
            yield f"a client of the pipeline is bound to another event loop. {ON_THIS_LOOP}"
        if self._returned and self._judged and not self._matched:
            returned, judged = (", ".join(map(repr, islice(ids, _SAMPLE))) for ids in (self._returned, self._judged))
            yield (
                f"no returned id occurs in the judgments. Returned ids look like {returned}; judged ids look like "
                f"{judged}. Check that both use the same kind of id, or see --match-on and --match-pattern."
            )
        yield from self._about_passages()
        if joined := dict.fromkeys(stored_query_id(id) for id, marks in self._joined if marks - self._separators):
            yield (
                f"in {some_queries(list(joined))} a judged or excluded id matches nothing, though a part of it "
                'was returned. Write several ids as a|b or as a list, and grades as {"a": 2}.'
            )
        if not self._any_returned and len(self._errors) < self._queries:
            yield "no query returned any document."
        if self._not_in_corpus:
            yield (
                f"the corpus lacks {counted(len(self._not_in_corpus), 'relevant document')}, which no pipeline can "
                f"then return: {listing(self._not_in_corpus, _SAMPLE)}."
            )
        if self._stale:
            yield (
                f"for {some_queries(self._stale)}, a document was deleted or edited after it was judged. Review those "
                "judgments: `ranktrace snapshot` lists them, given the corpus and, with --qrels, the judgments."
            )
        if self._index_incomplete:
            yield "the index is declared incomplete, so a missed document may simply not be indexed yet."
        if self._no_relevant:
            yield f"{some_queries(self._no_relevant)} had judgments but no relevant document, and scored zero."
        if self._incomplete:
            yield (
                f"in {some_queries(self._incomplete)} an operator failed, or a list was not recorded in full. "
                "`ranktrace explain` shows where."
            )


def commonest_cause(errors: Mapping[str, str]) -> str:
    """From the error of each query that failed."""
    error, times = Counter(errors.values()).most_common(1)[0]
    return f"The cause: {error}" if times == len(errors) else f"The commonest cause ({times:,}): {error}"
