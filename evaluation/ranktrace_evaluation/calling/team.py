"""A crew on Ray. Each worker opens an ordinary crew of its own, so what it sends back is already redacted."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

from ranktrace_evaluation.calling.answering import Attempt, Terms
from ranktrace_evaluation.calling.crew import Crew, is_url, open_crew
from ranktrace_evaluation.calling.dispatch import answers
from ranktrace_evaluation.calling.portable import Portable
from ranktrace_evaluation.calling.workers import adopted
from ranktrace_evaluation.cases import Case
from ranktrace_evaluation.cluster.mapping import Cluster
from ranktrace_evaluation.manifest import Execution
from ranktrace_evaluation.runs import JudgedQuery
from ranktrace_evaluation.targets import Profile, Target

_MOST_QUERIES = 64
"""In a partition, for each call that may be in flight."""

_Partition = Sequence[tuple[int, Case, bool]]
"""Each case with its place, and whether the first target has answered it already."""

engaged: ContextVar[Team | None] = ContextVar("team", default=None)


class _Share(NamedTuple):
    """One target's answers to one partition."""

    profile: Profile
    address: str | None
    answers: dict[int, JudgedQuery]
    strays: list[str]
    reused: int


@dataclass(frozen=True)
class Calls:
    """How a target is called."""

    terms: Terms
    execution: Execution
    headers: Mapping[str, str]
    fields: Mapping[str, str]


class Team:
    """Answers the same cases for one target, or for several that are then evaluated one after another.

    One job serves them all, and a worker puts its queries to each target in turn. So it loads a model once, and runs
    once what the targets share. The answers of later targets wait in a temporary file.

    Every evaluation that is made within its `with` block is answered by it.
    """

    def __init__(self, cluster: Cluster, code: Portable) -> None:
        self.cluster, self._code = cluster, code
        self.reused = 0
        """Calls that a cache answered, for the targets so far."""
        self._stack = contextlib.ExitStack()
        self._member = -1
        self._first: Iterator[_Share] = iter(())
        self._offsets: dict[int, list[int]] = defaultdict(list)

    def __enter__(self) -> Self:
        self._stack.callback(engaged.reset, engaged.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def crew(
        self, target: str | Callable[..., Any], calls: Calls, cases: Sequence[Case], done: Collection[int]
    ) -> Crew:
        """For the next target. Its one caller must be given the cases in order, less those at the places `done`."""
        self._member += 1
        if self._member:
            shares = self._later()
        else:
            shares = self._first = self._started(calls, cases, done)
        first, strays = next(shares), list[str]()

        def each() -> Iterator[JudgedQuery]:
            for share in chain([first], shares):
                strays.extend(share.strays)
                self.reused += share.reused
                yield from (answer for place, answer in share.answers.items() if place not in done)

        found, profile, loaded = each(), first.profile, None
        if not isinstance(target, str):
            loaded = Target.load(target)
        elif not is_url(target):
            profile = replace(profile, name=target.rpartition(":")[2], spec=target, folder=Path.cwd())
        return Crew(profile, [lambda case: Attempt(next(found))], [strays], loaded, first.address)

    def _started(self, calls: Calls, cases: Sequence[Case], done: Collection[int]) -> Iterator[_Share]:
        listed = [(place, case, place in done) for place, case in enumerate(cases)]
        partitions = self.cluster.split(listed, _MOST_QUERIES * calls.execution.concurrency)
        results = self._stack.enter_context(contextlib.closing(self.cluster.map(_Task(self._code, calls), partitions)))
        self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        for first, *later in results:
            for member, share in enumerate(later, 1):
                self._offsets[member].append(self._file.tell())
                self._file.write(share)
            yield pickle.loads(first)

    def _later(self) -> Iterator[_Share]:
        for _ in self._first:
            pass
        for offset in self._offsets.pop(self._member):
            self._file.seek(offset)
            yield pickle.load(self._file)


@dataclass(frozen=True)
class _Task:
    code: Portable
    calls: Calls

    def open(self, stack: contextlib.ExitStack, folder: Path) -> Callable[[_Partition], list[bytes]]:
        terms, execution = self.calls.terms, self.calls.execution
        with adopted(self.code.settings):
            loaded = self.code.load(folder)
            crews = [
                stack.enter_context(open_crew(target, terms, execution, self.calls.headers, self.calls.fields))
                for target in loaded.targets
            ]

        def share(crew: Crew, cases: Mapping[int, Case]) -> bytes:
            for names in crew.strays:
                names.clear()
            before = loaded.reused()
            found = answers([*cases.values()], crew.callers, execution.retries, {}, lambda *_: loaded.reused())
            by_place = dict(zip(cases, found, strict=True))
            strays = [name for names in crew.strays for name in names]
            return pickle.dumps(_Share(crew.profile, crew.address, by_place, strays, loaded.reused() - before))

        return lambda partition: [
            share(crew, {place: case for place, case, answered in partition if member or not answered})
            for member, crew in enumerate(crews)
        ]
