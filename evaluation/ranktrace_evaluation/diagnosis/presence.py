"""A document that one search never had: whether it exists elsewhere, is in another spelling, or is missing."""

from __future__ import annotations

import heapq
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ranktrace.internal import PARENT_FIELDS, InputError, Trace
from ranktrace_collector import RunRecord, Store
from ranktrace_collector.queries import ids_like
from ranktrace_evaluation.chunks import Matching
from ranktrace_evaluation.datasets import Document, Source, read_corpus
from ranktrace_evaluation.datasets.corpus import corpus_source, judged_key
from ranktrace_evaluation.formats import joined, listing
from ranktrace_evaluation.identifiers import HASHED, hashes_of, known_ids, stored_forms
from ranktrace_evaluation.run_notes import read_note
from ranktrace_evaluation.runs import JudgedQuery
from ranktrace_evaluation.snapshots import CorpusHash

NEWEST = 5_000
"""Searches that are looked through."""
State = Literal["indexed", "in_corpus", "misspelled", "not_in_corpus", "not_indexed", "unknown"]
Difference = Literal["case", "punctuation", "zeros", "chunk", "affix", "typo", "digits"]
_DIFFERENCES: dict[Difference, str] = {
    "case": "with other capitalisation",
    "punctuation": "with other punctuation",
    "zeros": "the same number, written differently",
    "chunk": "with or without a chunk's number",
    "affix": "with or without a prefix or suffix",
    "typo": "a letter or two apart",
    "digits": "a digit apart",
}
"""The likeliest first."""
_OFFERED = 3
_LONGEST = 300
_WORDS = re.compile(r"[^\W\d_]+|\d+")
_DIGITS = re.compile(r"\d")
_CHUNK = re.compile(r"[\W_]+(?:chunk|part|passage|page|c|p)?[\W_]*\d+")


@dataclass(frozen=True)
class NearMatch:
    id: str
    """An id that exists, and resembles the one that was asked for."""
    difference: Difference
    """How the two differ. `zeros` is a number written another way, `chunk` a chunk's number, and `affix` a prefix or
    suffix."""


@dataclass(frozen=True)
class Presence:
    state: State
    """What is known of it. docs/explain.md#why-a-document-does-not-come-up describes each value."""
    sentence: str
    near: tuple[NearMatch, ...] = ()
    """Up to three similar ids, the likeliest first."""
    trace: str | None = None
    """The id of another search that had it. None if none was found."""
    stored_as: str | None = None
    """Its id in that search, which may be hashed. None unless that search is of the same pipeline."""


class Spellings:
    """The few ids nearest to one, out of any number."""

    def __init__(self, wanted: str) -> None:
        self._wanted, self._folded = wanted, _folded(wanted)
        self._words, self._letters = _WORDS.findall(self._folded), set(self._folded)
        self._numbers = _unpadded(self._words)
        self._best: dict[str, tuple[int, int, str, Difference]] = {}

    def add(self, ids: Iterable[str]) -> None:
        for id in ids:
            if id != self._wanted and not id.startswith(HASHED) and (difference := self._difference(_folded(id))):
                self._best[id] = list(_DIFFERENCES).index(difference), abs(len(id) - len(self._wanted)), id, difference
                if len(self._best) > _OFFERED:
                    del self._best[max(self._best.values())[2]]

    @property
    def nearest(self) -> tuple[NearMatch, ...]:
        found = [NearMatch(id, difference) for *_, id, difference in heapq.nsmallest(_OFFERED, self._best.values())]
        # Most numbered ids have such neighbours, which are worth offering only if there is nothing else.
        return tuple([each for each in found if each.difference != "digits"] or found)

    def _difference(self, id: str) -> Difference | None:
        wanted = self._folded
        if id == wanted:
            return "case"
        words = _WORDS.findall(id)
        if words and words == self._words:
            return "punctuation"
        if words and (_unpadded(words) == self._numbers or f"{id}.0" == wanted or f"{wanted}.0" == id):
            return "zeros"
        short, long = (id, wanted) if len(id) < len(wanted) else (wanted, id)
        if short and long.startswith(short) and _CHUNK.fullmatch(long, len(short)):
            return "chunk"
        if self._is_affixed(words):
            return "affix"
        most = 0 if len(long) < 3 else 1 if len(long) < 8 else 2
        if len(long) - len(short) > most or len(long) > _LONGEST or len(self._letters.difference(id)) > most:
            return None
        if _DIGITS.sub("", id) == _DIGITS.sub("", wanted):
            return "digits" if most and _within(id, wanted, 1) else None
        # Two edits that change a number too lead to another document.
        return "typo" if _within(id, wanted, most if _DIGITS.findall(id) == _DIGITS.findall(wanted) else 1) else None

    def _is_affixed(self, words: list[str]) -> bool:
        """Whether one id is the other with words before or after it, as `docs/a.md` is to `a`."""
        short, long = sorted((_unpadded(words), self._numbers), key=len)
        if not short or len(short) == len(long):
            return False
        for start in range(len(long) - len(short) + 1):
            if long[start : start + len(short)] == short:
                rest = long[:start] + long[start + len(short) :]
                # `7` is not `doc-3#7`, nor is `doc` `doc-3`.
                return not any(word.isdigit() for word in rest) or (len(short) > 1 and start > 0)
        return False


def _folded(id: str) -> str:
    return id.lower() if id.isascii() else unicodedata.normalize("NFKC", id).casefold()


def _unpadded(words: list[str]) -> list[str]:
    return [word.lstrip("0") or "0" for word in words]


def _within(one: str, other: str, edits: int) -> bool:
    """An edit adds, removes or replaces a character, or swaps two neighbours."""
    if one == other or not edits or abs(len(one) - len(other)) > edits:
        return one == other
    start = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    one, other = one[start:], other[start:]
    rests = [(one[1:], other[1:]), (one[1:], other), (one, other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return any(_within(a, b, edits - 1) for a, b in rests)


@dataclass(frozen=True)
class Sources:
    """Where to look for a document, besides the search that lacks it."""

    store: Store | None = None
    run: RunRecord | None = None
    corpus: Source | None = None
    run_corpus: bool = False
    """Without `corpus`, read the one that `evaluate` was given on this machine, if it is unchanged."""
    deeper: frozenset[str] = frozenset()
    """What the lanes returned when they were searched deeper."""


@dataclass
class _Scan:
    """One pass over a corpus."""

    spellings: Spellings
    has: bool = False
    related: bool = False
    """It has an id of the search, so the two name documents alike."""
    hash: CorpusHash = field(default_factory=CorpusHash)


def presence_of(
    doc: str, trace: Trace | None, sources: Sources, *, judged_in_corpus: bool | None = None, missed: bool = True
) -> Presence:
    """`judged_in_corpus` is what the run noted of a relevant document, if it was given a corpus.

    Without `missed`, the search may have had the document unseen, or under a hash.
    """
    own, spellings = set(known_ids(trace, None)), Spellings(doc)
    spellings.add(own)
    # An id that exists is no slip, but this search may have had its document under another.
    twins = tuple(each for each in spellings.nearest if each.difference not in ("typo", "digits"))
    also = f" This search had {_listed(twins)}, which may be the same document." if twins else ""
    spellings.add(sources.deeper)
    scan = _scan(doc, own, sources)
    in_corpus = judged_in_corpus if scan is None else scan.has or (False if scan.related or not own else None)

    forms = stored_forms(doc)
    for run in dict.fromkeys([sources.run.id if sources.run else None, None]) if sources.store else ():
        assert sources.store is not None
        seen = ids_like(sources.store, forms, run, NEWEST)
        if found := next((form for form in forms if form in seen), None):
            other, pipeline = seen[found]
            alike = trace is None or pipeline == trace.pipeline
            whose = "another search" if alike else f"a search of {pipeline}"
            lacks = ", though the corpus lacks that id" if in_corpus is False else ""
            sentence = f"It exists: {whose} had it (trace {other}){lacks}.{also}"
            return Presence("indexed", sentence, twins, other, found if alike else None)
        spellings.add(seen)
    if in_corpus:
        rest = ", so it either ranks too low in every lane or was not indexed; `explain --live` searches deeper"
        return Presence("in_corpus", f"The corpus has it{rest if missed else ''}.{also}", twins)

    spellings.add(each.id for each in (scan.spellings.nearest if scan else ()))
    near = spellings.nearest
    lacking = "The corpus lacks that id" if in_corpus is False else "No recent search has that id"
    if near and near[0].difference != "digits":
        return Presence("misspelled", f"{lacking}, and it may be misspelled. Did you mean {_listed(near)}?", near)
    nearest = f" The nearest ids are {joined([each.id for each in near])}." if near[1:] else ""
    nearest = nearest or "".join(f" The nearest id is {each.id}." for each in near)
    if in_corpus is False:
        return Presence("not_in_corpus", f"No lane that indexes this corpus can return it.{nearest}", near)
    how = "`explain --corpus` or `--live` can tell more"
    if scan is not None:
        how = "the corpus lacks it, but has none of this search's ids either"
    return Presence("unknown", f"{lacking}, so whether it is indexed is unknown; {how}.{nearest}", near)


def passage_presence(passage: str, query: JudgedQuery) -> Presence:
    """Its text is not stored, so only the corpus that the run was given can tell."""
    if holders := [id for id in query.judgments.aliases if passage in query.judgments.keys(id)]:
        return Presence("in_corpus", f"The corpus has it, in {listing(holders, 3)}.")
    if passage in query.not_in_corpus:
        return Presence("not_in_corpus", "No document of the run's corpus overlaps it.")
    return Presence("unknown", "Whether any chunk has it is unknown; `evaluate --corpus` or `explain --live` can tell.")


def _listed(near: Iterable[NearMatch]) -> str:
    return " or ".join(f"{each.id} ({_DIFFERENCES[each.difference]})" for each in near)


def _scan(doc: str, own: set[str], sources: Sources) -> _Scan | None:
    run = sources.run
    matching = Matching.of(run) if run else Matching()
    if sources.corpus is not None:
        return _read(sources.corpus, doc, own, matching)
    if run is None or not sources.run_corpus or (noted := read_note(run).get("corpus")) is None:
        return None
    try:
        scan = _read(noted, doc, own, matching)
    except InputError:  # It has been moved or damaged since.
        return None
    return scan if str(scan.hash) == run.manifest.get("corpus_hash") else None


def _read(corpus: Source, doc: str, own: set[str], matching: Matching) -> _Scan:
    scan, hashed = _Scan(Spellings(doc)), any(id.startswith(HASHED) for id in own)
    # The lanes may return chunks of the corpus's documents.
    own = own | {id[: found.start()] for id in own for found in _CHUNK.finditer(id) if found.end() == len(id)}
    for document in read_corpus(corpus_source(corpus)):
        scan.hash.add(document.id, document.content_hash)
        names = set(_names(document, matching))
        scan.spellings.add(() if scan.has else names)
        if doc.startswith(HASHED) or (hashed and not scan.related):
            names.update(*map(hashes_of, list(names)))
        scan.has |= doc in names
        scan.related |= not own.isdisjoint(names)
    return scan


def _names(document: Document, matching: Matching) -> Iterator[str]:
    """Its id, and that of the document which it is a chunk of."""
    yield document.id
    if matching.by_option:
        yield judged_key(document, matching.field, matching.pattern)
    yield from (str(parent) for name in PARENT_FIELDS if type(parent := document.metadata.get(name)) in (str, int))
