"""Saving a live replay's answers as it goes, with what it learned, so that it can be resumed after a kill."""

from __future__ import annotations

import time
from typing import Any

from ranktrace._lineage import Ranking
from ranktrace_collector.store import Result
from ranktrace_replay.facts import Assumption
from ranktrace_replay.live import Observation
from ranktrace_replay.offline import Answer
from ranktrace_replay.rows import known_ids
from ranktrace_replay.subject import Subject, opened

_SAVE_EVERY_SECONDS = 5.0
_SAVE_EVERY_SEARCHES = 200


class Checkpoint:
    def __init__(self, subject: Subject, kind: str, restart: bool) -> None:
        self._subject, self.kind = subject, kind
        self._pending: dict[str, Observation] = {}
        self._saved_at = time.monotonic()
        with opened(subject.db) as store:
            if restart:
                store.delete_results(subject.scope, kind)
            self._earlier = {
                key: seen for part in store.results(subject.scope, kind) for key, seen in part.body.items()
            }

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
            self._subject.keep([Result(self._subject.scope, self.kind, next(iter(body)), body)], lessons)
        self._pending, self._saved_at = {}, time.monotonic()


def _plain(seen: Observation) -> dict[str, Any]:
    answers = [(a.label, known_ids(a.outcome), a.reason, sorted(a.assumes), a.sizes) for a in seen.answers]
    return {"answers": answers, "baseline": seen.baseline, "drift": seen.drift}
