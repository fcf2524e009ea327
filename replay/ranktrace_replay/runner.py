"""Answering several changes for every case of a source, offline or live. Replay, attribute and suggest all use it."""

from __future__ import annotations

import contextlib
import hashlib
import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from ranktrace.internal import InputError, Session
from ranktrace_collector import located, shared
from ranktrace_evaluation.files import digest
from ranktrace_evaluation.fingerprint import Fingerprint
from ranktrace_evaluation.ray.cluster import RaySettings
from ranktrace_replay.assumptions import withdrawal
from ranktrace_replay.cases import CaseAnswers, LiveCase, ReplayJob
from ranktrace_replay.change import Change
from ranktrace_replay.facts import PASSES, Assumption, Test
from ranktrace_replay.live.checkpoint import ReplayCheckpoint
from ranktrace_replay.live.engine import Code, LiveEngine, setup
from ranktrace_replay.live.reach import Application
from ranktrace_replay.live.reuse import ReusePlan, first_checks, further_checks
from ranktrace_replay.live.verification import Findings
from ranktrace_replay.offline.doubts import extremity
from ranktrace_replay.offline.engine import replay_trace
from ranktrace_replay.passes import Pass, S, Share
from ranktrace_replay.ray import RayReplay
from ranktrace_replay.results import Audit, Disagreement, LiveReport
from ranktrace_replay.source import Db, ReplayCase, TraceSource, Traffic, opened

T = TypeVar("T")
Progress = Callable[[int, int], None]
_CHUNK = 200


def stable_hash(text: str, purpose: str) -> bytes:
    """A case's place in a fixed shuffle."""
    return hashlib.sha256(f"{purpose}:{text}".encode()).digest()


@dataclass(frozen=True)
class ReplayOptions:
    """How changes are answered. By default: offline, in this process."""

    live: bool = False
    code: Code | None = None
    progress: Progress | None = None
    ray: RaySettings | None = None
    audit: int = 0

    @cached_property
    def workers(self) -> RayReplay | None:
        return RayReplay(self.ray) if self.ray else None

    @contextlib.contextmanager
    def reading(self, source: str | Traffic, db: Db, *, settle: bool = True) -> Iterator[TraceSource]:
        """Without `settle`, the profiling that is still `due` may be left to `ReplayRunner.first_totals`."""
        with contextlib.ExitStack() as stack:
            store = stack.enter_context(opened(db))
            traces = TraceSource(source, store, listed=self.live, settle=self.live)
            traces.location = db if isinstance(db, str | os.PathLike) else None
            # Opening a store is slow, but one is not held while users' code runs, nor a file while Ray does.
            if self.live or self.audit or (self.ray and not shared(traces.location)):
                traces.release(db)
                stack.close()
            elif self.ray:
                traces.release(store)
            if self.workers:
                stack.callback(self.workers.close)
            if settle or self.audit:
                self.settle(traces)
            yield traces

    def settle(self, traces: TraceSource) -> None:
        while traces.due:
            self.make(Pass(traces))

    def make(self, step: Pass[S], ids: Sequence[str] | None = None) -> S | None:
        """The totals of its job, if they stand."""
        traces, progress = step.traces, self.progress if step.job else None
        total = 0 if not progress else traces.expected() if ids is None else len(ids)

        def show(done: int) -> None:
            if progress:
                progress(done, max(done, total))

        def shown(shares: Iterable[Share[S]]) -> Iterator[Share[S]]:
            done = 0
            for share in shares:
                show(done := done + share.size)
                yield share

        if self.workers is None:
            return step.conclude([step.over(enumerate(traces.cases(ids)), show)])
        with contextlib.closing(self.workers.offline(step, ids)) as shares:
            return step.conclude(shown(shares))


class ReplayRunner:
    def __init__(self, traces: TraceSource, options: ReplayOptions) -> None:
        live, audit, ray = options.live, options.audit, options.ray
        self.traces, self._is_live, self._options = traces, live, options
        self._code = options.code or Code()
        self._progress = options.progress or (lambda done, total: None)
        self._setup = setup(traces, self._code) if live or audit else None
        self._fingerprint = None
        if self._setup and live:
            store = located(traces.db) if traces.db is None or isinstance(traces.db, str | os.PathLike) else None
            self._fingerprint = Fingerprint(self._setup[0].folder, store)
        with self._fingerprint.watching() if self._fingerprint else contextlib.nullcontext():
            self._target = self._setup[0].load() if self._setup and (audit or not ray) else None
        self._ray = options.workers
        self._work: Counter[str] = Counter()
        self._drift: Counter[str] = Counter()
        self._withdrawn: dict[Assumption, tuple[str, str]] = {}
        """Each with the scope of its pipeline, and how it was disproved."""
        self._off: frozenset[tuple[str, str]] = frozenset()
        self._checkpoints: list[ReplayCheckpoint] = []

    @property
    def workers(self) -> int | None:
        return self._ray.workers if self._ray else None

    def first_totals(
        self, changes: Sequence[Change], measure: Callable[[CaseAnswers], Any], totals: Callable[[], S]
    ) -> S | None:
        """Profile all the cases, and meanwhile answer them by what the first showed. None if that did not hold."""
        return self._options.make(Pass(self.traces, ReplayJob(self.traces, changes, measure), totals))

    def totals(
        self,
        changes: Sequence[Change],
        measure: Callable[[CaseAnswers], Any],
        totals: Callable[[], S],
        ids: Sequence[str] | None = None,
    ) -> S:
        """What `measure` makes of each case's answers, added up. Offline, each partition adds up its own.

        On Ray, `ids` must be in order.
        """
        job = ReplayJob(self.traces, changes, measure)
        if self._is_live:
            whole = totals()
            for place, result in enumerate(self._live(job, self.traces.ids() if ids is None else ids)):
                whole.add(result, place)
            return whole
        found = self._options.make(Pass(self.traces, job, totals), ids)
        assert found is not None
        return found

    @contextlib.contextmanager
    def _engine(self) -> Iterator[LiveEngine]:
        assert self._setup is not None and self._target is not None
        with Session() as session:
            yield LiveEngine(session, self._target, self._setup[1], self._code.generate)

    def _live(self, job: ReplayJob[T], ids: Sequence[str]) -> list[T]:
        """No answer is given, and nothing is learned, until the reuse that it rests on has passed its checks."""
        assert self._setup is not None and self._fingerprint is not None
        target, queries = self._setup
        code = target.given if isinstance(target.given, str) else [target.name, Application(target.given).code_hash()]
        key = digest([code, target.folder, target.k, queries, self._code.generate, [c.flags for c in job.changes]])
        checkpoint = ReplayCheckpoint(self.traces, f"progress:{key[:32]}", self._fingerprint, self._code.restart)
        self._checkpoints.append(checkpoint)
        done: dict[str, LiveCase[T]] = {}
        waiting, checks, order = list(ids), first_checks(ids), dict[str, None]()
        with self._fingerprint.watching(), contextlib.closing(checkpoint):
            while waiting:
                plan = ReusePlan(self._off, checks)
                with contextlib.closing(self._round(job, waiting, checkpoint, plan)) as live_cases:
                    for each in live_cases:
                        done[each.case], order[each.case] = each, None
                        if not each.resumed:
                            checkpoint.add(each.case, each.seen)
                        self._work.update(each.seen.work)
                        self._progress(len(done), len(ids))
                        self._off |= each.seen.off
                        if self._off != plan.off:
                            break
                    else:
                        ids = [id for id in ids if id in done]  # A trace may have been deleted meanwhile.
                uses = {id: each.seen.uses for id, each in done.items()}
                again = {id for id in done if any(use.subject in self._off for use in uses[id])}
                if not again and len(done) == len(ids):
                    again = set(further_checks(uses, {id: each.seen.checked for id, each in done.items()}))
                    checks = checks | dict.fromkeys(again)
                for id in again:
                    del done[id]
                    checkpoint.forget(id)
                waiting = [id for id in ids if id not in done]
        cases = [done[id] for id in order if id in done]
        self._take((each.scope, each.seen.findings) for each in cases)
        for each in cases:
            self._work.update(searches=each.seen.baseline is not None, resumed=each.resumed)
            self._drift.update([each.seen.drift] if each.seen.drift else [])
        self.traces.keep([], [learned for each in cases for learned in each.seen.findings.learned])
        return [each.result for each in cases]

    def _take(self, shown: Iterable[tuple[str, Findings]]) -> None:
        """What live runs showed, each with the scope of its pipeline."""
        totals = defaultdict[str, Findings](Findings)
        for scope, findings in shown:
            totals[scope].broken |= findings.broken
            for test, traces in findings.passed.items():
                totals[scope].passed.setdefault(test, set()).update(traces)
        for scope, findings in totals.items():
            if findings.broken or findings.passed:
                self._withdrawn |= {assumption: (scope, how) for assumption, how in findings.broken.items()}
                self.traces.learn(scope, findings.broken, findings.passed)

    def _round(
        self, job: ReplayJob[T], ids: Sequence[str], checkpoint: ReplayCheckpoint, plan: ReusePlan
    ) -> Generator[LiveCase[T], None, None]:
        assert self._setup is not None
        if self._ray:
            yield from self._ray.live(job, ids, *self._setup, self._code.generate, checkpoint.earlier, plan)
            return
        with self._engine() as engine:
            for start in range(0, len(ids), _CHUNK):
                for case in list(self.traces.cases(ids[start : start + _CHUNK])):
                    yield job.live(engine, case, checkpoint.earlier(case.id), plan)

    def finish(self) -> LiveReport | None:
        """What the live runs cost and showed. From here on there is nothing to resume."""
        if self._fingerprint is None:
            return None
        with contextlib.suppress(InputError), opened(self.traces.db) as store:
            for checkpoint in self._checkpoints:
                store.delete_results(self.traces.scope, checkpoint.kind)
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
            withdrawn=self._withdrawals(),
            not_reused=tuple(sorted({operator for operator, _ in self._off})),
        )

    def _withdrawals(self) -> tuple[str, ...]:
        said = (withdrawal(each, how, self.traces.facts[scope]) for each, (scope, how) in self._withdrawn.items())
        return tuple(dict.fromkeys(said))

    def _audit_sample(self, change: Change, size: int, ids: Sequence[str] | None) -> list[str]:
        """First the searches that put each inference to the test. Then others that have an offline answer."""
        testing, counts = defaultdict[Test, list[tuple[float, bytes, str]]](list), Counter[Test]()

        def place(case: ReplayCase) -> tuple[bool, bytes, str]:
            trace, key = case.trace, stable_hash(case.id, "audit")
            answer = trace and replay_trace(trace, change, self.traces.facts_of(trace), case.learned, to_test=True)
            for test in answer.tests if answer else ():
                kind, extreme = extremity(test)
                counts[kind] += 1
                testing[kind] = sorted([*testing[kind], (-extreme, key, case.id)])[: PASSES if kind is test else 1]
            return not answer or answer.outcome is None, key, case.id

        rest = [id for *_, id in heapq.nsmallest(size, map(place, self.traces.cases(ids)))]
        first = [id for test, _ in counts.most_common() for *_, id in testing[test]]
        return list(dict.fromkeys([*first, *rest]))[:size]

    def audit(self, change: Change, size: int, ids: Sequence[str] | None) -> Audit:
        """Run a sample live with nothing reused. What that contradicts is withdrawn before any answer is given."""
        sample = self._audit_sample(change, size, ids)
        disagreements, unsteady, drifted, compared = [], Counter[str](), 0, 0
        with self._engine() as engine:
            # All are held against the same facts, so that one finding does not hide the next.
            facts = dict(self.traces.facts)
            for done, case in enumerate(list(self.traces.cases(sample)), 1):
                if case.trace is not None:
                    scope = self.traces.scope_of(case.trace)
                    seen = engine.observe(case, [change], facts[scope], audit=True)
                    self._take([(scope, seen.findings)])
                    self.traces.keep([], seen.findings.learned)
                    drifted += seen.drift is not None
                    unsteady.update([seen.unsteady] if seen.unsteady else [])
                    ran = seen.answers[0].outcome is not None or bool(seen.findings.disputed)
                    compared += ran and seen.drift is None and seen.unsteady is None
                    for claim, blamed in seen.findings.disputed.values():
                        offline, live = claim.ids, seen.answers[0].ids
                        reason = " ".join(
                            withdrawal(a, seen.findings.broken[a], self.traces.facts[scope]) for a in blamed
                        )
                        disagreements.append(Disagreement(case.id, claim.label, offline, live, reason))
                self._progress(done, len(sample))
        return Audit(len(sample), compared, tuple(disagreements), drifted, tuple(unsteady), self._withdrawals())
