"""Ids as the store has them. Traces are redacted as they are recorded, so whatever is matched to them must be too."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from ranktrace.internal import Call, Ranking, Redactor, Trace, current_settings
from ranktrace_evaluation.metrics import Judgments

_KEYLESS = Redactor()
HASHED, _BY_TEXT = "hash:", "text:"


def stored_query_id(query_id: str) -> str:
    """Hashed only if it looks like a text or a secret, and with no key, so that any process can find it again."""
    return _KEYLESS.identifier(query_id)


def redacted(judgments: Judgments, redactor: Redactor) -> Judgments:
    safe = redactor.identifier
    return Judgments(
        {safe(key): grade for key, grade in judgments.grades.items()},
        {safe(id): safe(key) for id, key in judgments.aliases.items()},
        frozenset(map(safe, judgments.ignored)),
        {safe(key): age for key, age in judgments.ages.items()},
    )


def any_hashed(ids: Iterable[str]) -> bool:
    return any(id.startswith(HASHED) for id in ids)


def hashes_of(id: str) -> set[str]:
    """What a store may have in its place."""
    return {_KEYLESS.hashed(id), current_settings().redactor.hashed(id)} - {id}


def originals(hashed: Iterable[str], ids: Iterable[str]) -> dict[str, str]:
    """For those of `hashed` that are the hash of one of `ids`, that id. If none is a hash, `ids` is not read."""
    if not (wanted := {id for id in hashed if id.startswith(HASHED)}):
        return {}
    return {form: id for id in ids for form in hashes_of(id) & wanted}


def named_as_recorded(live: Trace, recorded: Trace | None, judgments: Judgments | None) -> Trace:
    """A search that was run again, with the plain ids of its record where today's redaction hashes more of them."""
    judged = [*judgments.grades, *judgments.aliases, *judgments.ignored] if judgments else []
    if not (plain := originals(every_id(live), chain(judged, every_id(recorded)))):
        return live

    def ranking(given: Ranking | None) -> Ranking | None:
        return given and given._replace(ids=[plain.get(id, id) for id in given.ids])

    def call(given: Call) -> Call:
        received = tuple(map(ranking, given.received))
        return given._replace(received=received, output=ranking(given.output), cut=ranking(given.cut))

    return live._replace(root=live.root and call(live.root), calls=tuple(map(call, live.calls)))


def every_id(trace: Trace | None) -> Iterator[str]:
    for call in filter(None, (trace.root, *trace.calls) if trace else ()):
        for ranking in filter(None, (*call.received, call.output, call.cut)):
            yield from ranking.ids


def stored_id(document: str, known: Collection[str]) -> tuple[str, str | None]:
    """A document's id among the `known` ids of a trace; and, if there is no telling whether it is there, why."""
    plain = originals([document], known).values()
    for form in (document, _KEYLESS.hashed(document), current_settings().redactor.hashed(document), *plain):
        if form in known:
            return form, None
    if known and not document.startswith(HASHED) and all(id.startswith(HASHED) for id in known):
        return document, (
            f"Document {document} cannot be followed by that id: this trace's ids are hashed, and none matches it "
            "without a key. Give its `hash:` id, or call explain() from Python with the same Redaction configured."
        )
    if known and not document.startswith(_BY_TEXT) and all(id.startswith(_BY_TEXT) for id in known):
        return document, (
            f"Document {document} cannot be followed by that id: this trace's documents came without ids, "
            "and are named by a hash of their text. Give its `text:` id."
        )
    return document, None
