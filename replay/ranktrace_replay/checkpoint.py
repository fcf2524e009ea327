"""Saving a live replay's answers as it goes, with what it learned, so that it can be resumed after a kill."""

from __future__ import annotations

import time
from typing import Any

from ranktrace._errors import InputError
from ranktrace._lineage import Ranking
from ranktrace_collector.store import Result
from ranktrace_evaluation.fingerprint import Fingerprint, is_on_record
from ranktrace_replay.facts import Assumption
from ranktrace_replay.live import Observation
from ranktrace_replay.offline import Answer
from ranktrace_replay.rows import known_ids
from ranktrace_replay.subject import Subject, opened

_SAVE_EVERY_SECONDS = 5.0
_SAVE_EVERY_SEARCHES = 200


class Checkpoint:
    def __init__(self, subject: Subject, kind: str, fingerprint: Fingerprint, restart: bool) -> None:
        self._subject, self.kind, self._fingerprint = subject, kind, fingerprint
        self._pending: dict[str, Observation] = {}
        self._saved_at = time.monotonic()
        with opened(subject.db) as store:
            if restart:
                store.delete_results(subject.scope, kind)
            parts = store.results(subject.scope, kind)
        # Of answers from another machine, nothing says what code gave them.
        parts = [part for part in parts if is_on_record(part.key.partition(":")[0])]
        self.resumed = [part.key.partition(":")[0] for part in parts]
        """The fingerprints that the earlier answers were made under."""
        if cause := fingerprint.changes_since(self.resumed):
            raise InputError(
                f"an interrupted replay of this cannot be resumed, as {cause}. Put that back, or pass --restart."
            )
        self._earlier = {key: seen for part in parts for key, seen in part.body.items()}

    def earlier(self, case: str) -> Observation | None:
        if (saved := self._earlier.get(case)) is None:
            return None
        answers = [
            Answer(label, None if ids is None else Ranking(ids), reason, {Assumption(*a) for a in assumes}, sizes)
            for label, ids, reason, assumes, sizes in saved["answers"]
        ]
        return Observation(answers, saved["baseline"], saved["drift"])

    def add(self, case: str, seen: Observation) -> None:
        self._pending[case] = seen
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS or len(self._pending) >= _SAVE_EVERY_SEARCHES:
            self.close()

    def close(self) -> None:
        if self._pending:
            body = {case: _plain(seen) for case, seen in self._pending.items()}
            lessons = [lesson for seen in self._pending.values() for lesson in seen.lessons]
            key = f"{self._fingerprint.cite()}:{next(iter(body))}"
            self._subject.keep([Result(self._subject.scope, self.kind, key, body)], lessons)
        self._pending, self._saved_at = {}, time.monotonic()


def _plain(seen: Observation) -> dict[str, Any]:
    answers = [(a.label, known_ids(a.outcome), a.reason, sorted(a.assumes), a.sizes) for a in seen.answers]
    return {"answers": answers, "baseline": seen.baseline, "drift": seen.drift}
