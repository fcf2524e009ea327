"""Ids as the store has them. Traces are redacted as they are recorded, so whatever is matched to them must be too."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from ranktrace import Redaction
from ranktrace.internal import Call, Ranking, Redactor, Trace, current_settings
from ranktrace_evaluation.metrics import Judgments

ID_KEY = "RANKTRACE_ID_KEY"
_KEYLESS = Redactor()
HASHED, _BY_TEXT = "hash:", "text:"


def stored_query_id(query_id: str) -> str:
    """Hashed only if it looks like a text or a secret, and with no key, so that any process can find it again."""
    return _KEYLESS.identifier(query_id)


def redacted(judgments: Judgments, redactor: Redactor) -> Judgments:
    safe = redactor.identifier
    return Judgments(
        dict(zip(redactor.ids(list(judgments.grades)), judgments.grades.values(), strict=True)),
        {safe(id): safe(key) for id, key in judgments.aliases.items()},
        frozenset(map(safe, judgments.ignored)),
        {safe(key): age for key, age in judgments.ages.items()},
        judgments.by_text,
        {safe(id): list(map(safe, keys)) for id, keys in judgments.further.items()},
        frozenset(map(safe, judgments.unread)),
    )


def any_hashed(ids: Iterable[str]) -> bool:
    return any(id.startswith(HASHED) for id in ids)


@functools.lru_cache(1)
def _redactor_with(key: str) -> Redactor:
    return Redactor(Redaction(id_key=key))


def _redactors() -> list[Redactor]:
    """Each way of hashing that this process knows."""
    key = os.environ.get(ID_KEY)
    return [_KEYLESS, current_settings().redactor, *([_redactor_with(key)] if key else [])]


def hashes_of(id: str) -> set[str]:
    """What a store may have in its place."""
    return {redactor.hashed(id) for redactor in _redactors()} - {id}


def stored_forms(id: str) -> list[str]:
    """The id as it is, and as redaction may have hashed it."""
    return [id, *sorted(hashes_of(id))]


def originals(hashed: Iterable[str], ids: Iterable[str]) -> dict[str, str]:
    """For those of `hashed` that are the hash of one of `ids`, that id. If none is a hash, `ids` is not read."""
    if not (wanted := {id for id in hashed if id.startswith(HASHED)}):
        return {}
    redactors = _redactors()
    return {form: id for id in ids for each in redactors if (form := each.hashed(id)) != id and form in wanted}


def named_as_recorded(live: Trace, recorded: Trace | None, judgments: Judgments | None) -> Trace:
    """A search that was run again, with the plain ids of its record where today's redaction hashes more of them."""
    if not (plain := originals(chain(every_id(live), live.parents.values()), known_ids(recorded, judgments))):
        return live

    def ranking(given: Ranking | None) -> Ranking | None:
        return given and given._replace(ids=[plain.get(id, id) for id in given.ids])

    def call(given: Call) -> Call:
        received = tuple(map(ranking, given.received))
        return given._replace(received=received, output=ranking(given.output), cut=ranking(given.cut))

    documents = {plain.get(id, id): {"parent": plain.get(parent, parent)} for id, parent in live.parents.items()}
    return live._replace(root=live.root and call(live.root), calls=tuple(map(call, live.calls)), documents=documents)


def known_ids(trace: Trace | None, judgments: Judgments | None) -> Iterator[str]:
    """Every chunk and document that a search or its judgments name."""
    yield from every_id(trace)
    yield from trace.parents.values() if trace else ()
    if judgments:
        yield from chain(judgments.grades, judgments.aliases, judgments.aliases.values(), judgments.ignored)


def every_id(trace: Trace | None) -> Iterator[str]:
    for call in filter(None, (trace.root, *trace.calls) if trace else ()):
        for ranking in filter(None, (*call.received, call.output, call.cut)):
            yield from ranking.ids


def stored_id(document: str, known: Collection[str]) -> str | None:
    """A document's id among the `known` ones, whichever of the two is hashed."""
    return next((id for id in (*stored_forms(document), *originals([document], known).values()) if id in known), None)


def why_unmatched(document: str, trace: Trace | None) -> str | None:
    """For an id that is not in a trace: why its document may be there even so, and the remedy."""
    # Each service has a redaction of its own.
    services: dict[str, list[str]] = defaultdict(list)
    for call in filter(None, (trace.root, *trace.calls) if trace else ()):
        if call.output and call.output.ids:
            services[call.name.partition(":")[0] if "remote" in call.wiring.flags else ""] += call.output.ids

    def all_begin(prefix: str) -> bool:
        return any(all(id.startswith(prefix) for id in ids) for ids in services.values())

    keyed = any(each.redaction.id_key for each in _redactors())
    if document.startswith(HASHED):
        if services and not any(map(any_hashed, services.values())):
            return f"the recorded ids are not hashed. Give its plain id, or set {ID_KEY} to the key of that hash."
    elif all_begin(HASHED) and keyed:
        return (
            "the recorded ids are hashed, and none matches it with the key given. Either no operator returned it, "
            "or they were hashed with another key. Its `hash:` id would settle which."
        )
    elif all_begin(HASHED):
        return (
            "the recorded ids are hashed, and none matches it without a key. Give its `hash:` id, "
            f"or set {ID_KEY} to the key."
        )
    if not document.startswith(_BY_TEXT) and all_begin(_BY_TEXT):
        return "the recorded documents came without ids, and are named by a hash of their text. Give its `text:` id."
    return None
