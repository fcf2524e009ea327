"""The answers of a live replay so far, kept in the store so that an interrupted one can be resumed."""

from __future__ import annotations

import time
from typing import Any

from ranktrace.internal import InputError, Ranking
from ranktrace_collector import Learned, Result
from ranktrace_evaluation.fingerprint import Fingerprint, is_on_record
from ranktrace_replay.facts import Assumption, Test, Untested
from ranktrace_replay.live.engine import Observation
from ranktrace_replay.live.reuse import Use
from ranktrace_replay.offline.engine import ReplayAnswer
from ranktrace_replay.source import TraceSource, opened

_SAVE_EVERY_SECONDS = 5.0
_SAVE_EVERY_SEARCHES = 200


class ReplayCheckpoint:
    def __init__(self, traces: TraceSource, kind: str, fingerprint: Fingerprint, restart: bool) -> None:
        self._traces, self.kind, self._fingerprint = traces, kind, fingerprint
        self._pending: dict[str, Observation] = {}
        self._saved_at = time.monotonic()
        with opened(traces.db) as store:
            if restart:
                store.delete_results(traces.scope, kind)
            parts = store.results(traces.scope, kind)
        # Of answers from another machine, nothing says what code gave them.
        parts = [part for part in parts if is_on_record(part.key.partition(":")[0])]
        self.resumed = [part.key.partition(":")[0] for part in parts]
        """The fingerprints that the earlier answers were made under."""
        if cause := fingerprint.changes_since(self.resumed):
            raise InputError(
                f"an interrupted replay of this cannot be resumed, as {cause}. Undo that change, or pass --restart."
            )
        self._earlier = {key: seen for part in parts for key, seen in part.body.items()}

    def earlier(self, case: str) -> Observation | None:
        if (saved := self._earlier.get(case)) is None:
            return None
        answers = [
            ReplayAnswer(label, None if ids is None else Ranking(ids), reason, {Assumption(*a) for a in assumes}, sizes)
            for label, ids, reason, assumes, sizes in saved["answers"]
        ]
        for answer, untested in zip(answers, saved.get("untested", ()), strict=False):
            answer.untested = frozenset(Untested(Assumption(*each), *words) for each, *words in untested)
        seen = Observation(answers, saved["baseline"], saved["drift"], saved["keys"], saved.get("passages", {}))
        seen.uses, seen.checked = ({Use(*use) for use in saved[name]} for name in ("uses", "checked"))
        seen.off = set(map(tuple, saved["off"]))
        seen.findings.learned = [Learned(*each) for each in saved["learned"]]
        seen.findings.broken = {Assumption(*assumption): how for assumption, how in saved["broken"]}
        for (checksum, assumption, way), traces in saved.get("passed", ()):
            seen.findings.passed[Test(checksum, Assumption(*assumption), way)] = set(traces)
        return seen

    def forget(self, case: str) -> None:
        """It is to be run again."""
        self._earlier.pop(case, None)

    def add(self, case: str, seen: Observation) -> None:
        self._pending[case] = seen
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS or len(self._pending) >= _SAVE_EVERY_SEARCHES:
            self.close()

    def close(self) -> None:
        if self._pending:
            body: dict[str, dict[str, Any]] = {}
            for case, seen in self._pending.items():
                answers = [(a.label, a.ids, a.reason, sorted(a.assumes), a.sizes) for a in seen.answers]
                body[case] = {"answers": answers, "baseline": seen.baseline, "drift": seen.drift, "keys": seen.keys}
                body[case] |= {"uses": sorted(seen.uses), "checked": sorted(seen.checked), "off": sorted(seen.off)}
                body[case] |= {"learned": seen.findings.learned, "broken": list(seen.findings.broken.items())}
                body[case]["untested"] = [sorted(answer.untested) for answer in seen.answers]
                body[case]["passages"] = seen.passages
                body[case]["passed"] = [(test, sorted(traces)) for test, traces in seen.findings.passed.items()]
            key = f"{self._fingerprint.cite()}:{time.time_ns()}"
            self._traces.keep([Result(self._traces.scope, self.kind, key, body)])
        self._pending, self._saved_at = {}, time.monotonic()
