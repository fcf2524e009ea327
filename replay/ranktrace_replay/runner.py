"""Answering several changes for every case of a subject, offline or live. Replay, attribute and suggest all use it."""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import os
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

from ranktrace.internal import InputError, Ranking, Session
from ranktrace_collector.connection import located
from ranktrace_collector.store.interface import Result
from ranktrace_evaluation.files import digest
from ranktrace_evaluation.fingerprint import Fingerprint, is_on_record
from ranktrace_evaluation.ray.cluster import RaySettings
from ranktrace_replay.cases import LiveCase, Row, known_ids, offline_row, trial
from ranktrace_replay.change import Change
from ranktrace_replay.live.engine import Code, LiveEngine, Observation, setup
from ranktrace_replay.offline.engine import ReplayAnswer
from ranktrace_replay.pipeline_profile import Assumption
from ranktrace_replay.ray import RayReplay
from ranktrace_replay.results import Audit, Disagreement, LiveReport, withdrawal
from ranktrace_replay.source import TraceSource, opened

_SAVE_EVERY_SECONDS = 5.0
_SAVE_EVERY_SEARCHES = 200


class ReplayCheckpoint:
    def __init__(self, subject: TraceSource, kind: str, fingerprint: Fingerprint, restart: bool) -> None:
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
            ReplayAnswer(label, None if ids is None else Ranking(ids), reason, {Assumption(*a) for a in assumes}, sizes)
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


T = TypeVar("T")
Progress = Callable[[int, int], None]
_CHUNK = 200
_PROGRESS_EVERY = 200


def lot(text: str, purpose: str) -> bytes:
    """A case's place in a fixed shuffle."""
    return hashlib.sha256(f"{purpose}:{text}".encode()).digest()


class ReplayRunner:
    def __init__(
        self,
        subject: TraceSource,
        live: bool,
        code: Code | None,
        progress: Progress | None,
        *,
        audit: bool = False,
        ray: RaySettings | None = None,
    ) -> None:
        self.subject, self.is_live = subject, live
        self._options = code or Code()
        self._progress = progress or (lambda done, total: None)
        self._setup = setup(subject, self._options) if live or audit else None
        self._fingerprint = None
        if self._setup and live:
            store = located(subject.db) if subject.db is None or isinstance(subject.db, str | os.PathLike) else None
            self._fingerprint = Fingerprint(self._setup[0].folder, store)
        with self._fingerprint.watching() if self._fingerprint else contextlib.nullcontext():
            self._target = self._setup[0].load() if self._setup and (audit or not ray) else None
        self._ray = ray and RayReplay(ray, subject)
        self._work: Counter[str] = Counter()
        self._drift: Counter[str] = Counter()
        self._withdrawn: dict[Assumption, str] = {}
        self._checkpoints: list[ReplayCheckpoint] = []

    @property
    def workers(self) -> int | None:
        return self._ray.workers if self._ray else None

    def measured(
        self, changes: Sequence[Change], measure: Callable[[Row], T], ids: Sequence[str] | None = None
    ) -> Generator[T, None, None]:
        """What `measure` makes of each case's answers. On Ray it runs in the workers, and `ids` must be in order."""
        total = self.subject.expected() if ids is None else len(ids)
        every = 1 if self.is_live else max(1, _PROGRESS_EVERY // max(1, len(changes)))
        if self.is_live:
            results = self._live(changes, measure, self.subject.ids() if ids is None else ids)
        elif self._ray:
            results = self._ray.offline(changes, measure, self.subject.ids() if ids is None else ids)
        else:
            results = (measure(offline_row(self.subject, case, changes)) for case in self.subject.cases(ids))
        with contextlib.closing(results):
            for done, result in enumerate(results, 1):
                if not done % every:
                    self._progress(done, total)
                yield result

    @contextlib.contextmanager
    def _laboratory(self) -> Iterator[LiveEngine]:
        assert self._setup is not None and self._target is not None
        with Session() as session:
            yield LiveEngine(session, self._target, self._setup[1], self._options.generate)

    def _live(
        self, changes: Sequence[Change], measure: Callable[[Row], T], ids: Sequence[str]
    ) -> Generator[T, None, None]:
        assert self._setup is not None and self._fingerprint is not None
        target, queries = self._setup
        code = target.given if isinstance(target.given, str) else target.name
        job = digest([code, target.folder, target.k, queries, self._options.generate, [c.flags for c in changes]])
        checkpoint = ReplayCheckpoint(self.subject, f"progress:{job[:32]}", self._fingerprint, self._options.restart)
        self._checkpoints.append(checkpoint)
        if self._ray:
            trials = self._ray.live(changes, measure, ids, *self._setup, self._options.generate, checkpoint.earlier)
        else:
            trials = self._tried(changes, measure, ids, checkpoint)
        with self._fingerprint.watching(), contextlib.closing(trials), contextlib.closing(checkpoint):
            for case, scope, seen, resumed, result in trials:
                if seen.broken:
                    self._withdrawn |= seen.broken
                    self.subject.withdraw(scope, seen.broken)
                if not resumed:
                    checkpoint.add(case, seen)
                self._work.update(seen.work, searches=seen.baseline is not None, resumed=resumed)
                self._drift.update([seen.drift] if seen.drift else [])
                yield result

    def _tried(
        self, changes: Sequence[Change], measure: Callable[[Row], T], ids: Sequence[str], checkpoint: ReplayCheckpoint
    ) -> Generator[LiveCase[T], None, None]:
        with self._laboratory() as laboratory:
            for start in range(0, len(ids), _CHUNK):
                for case in list(self.subject.cases(ids[start : start + _CHUNK])):
                    yield trial(laboratory, self.subject, case, changes, measure, checkpoint.earlier(case.id))

    def finish(self) -> LiveReport | None:
        """What the live runs cost and showed. From here on there is nothing to resume."""
        if self._fingerprint is None:
            return None
        with contextlib.suppress(InputError), opened(self.subject.db) as store:
            for checkpoint in self._checkpoints:
                store.delete_results(self.subject.scope, checkpoint.kind)
        self._fingerprint.remove(id for checkpoint in self._checkpoints for id in checkpoint.resumed)
        work = self._work
        return LiveReport(
            searches=work["searches"],
            resumed=work["resumed"],
            calls=work["calls"],
            calls_saved=work["calls_saved"],
            scores_saved=work["scores_saved"],
            drifted=self._drift.total(),
            drift_at=dict(self._drift.most_common()),
            withdrawn=self.withdrawn(),
        )

    def withdrawn(self) -> tuple[str, ...]:
        return tuple(withdrawal(assumption, how) for assumption, how in self._withdrawn.items())

    def audit(self, change: Change, size: int, ids: Sequence[str] | None) -> Audit:
        """Run a sample live with nothing reused. What that contradicts is withdrawn before any answer is given."""
        # Searches with an offline answer come first: only those can disagree.
        lots = (
            (offline_row(self.subject, case, [change]).answers[0].outcome is None, lot(case.id, "audit"), case.id)
            for case in self.subject.cases(ids)
        )
        sample = [identifier for _, _, identifier in heapq.nsmallest(size, lots)]
        disagreements, unsteady, drifted, compared = [], Counter[str](), 0, 0
        with self._laboratory() as laboratory:
            # All are held against the same facts, so that one finding does not hide the next.
            facts = dict(self.subject.facts)
            for done, case in enumerate(list(self.subject.cases(sample)), 1):
                if case.trace is not None:
                    scope = self.subject.scope_of(case.trace)
                    seen = laboratory.observe(case, [change], facts[scope], audit=True)
                    self._withdrawn |= seen.broken
                    self.subject.withdraw(scope, seen.broken)
                    self.subject.keep([], seen.lessons)
                    drifted += seen.drift is not None
                    unsteady.update([seen.unsteady] if seen.unsteady else [])
                    ran = seen.answers[0].outcome is not None or bool(seen.disputed)
                    compared += ran and seen.drift is None and seen.unsteady is None
                    for claim, blamed in seen.disputed.values():
                        offline, live = known_ids(claim.outcome), known_ids(seen.answers[0].outcome)
                        reason = " ".join(withdrawal(a, seen.broken[a]) for a in blamed)
                        disagreements.append(Disagreement(case.id, claim.label, offline, live, reason))
                self._progress(done, len(sample))
        return Audit(len(sample), compared, tuple(disagreements), drifted, tuple(unsteady), self.withdrawn())
