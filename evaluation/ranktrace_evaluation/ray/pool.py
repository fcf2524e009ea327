"""Answering queries on Ray. Each worker opens an ordinary `CallerPool`, so what it sends back is already redacted."""

from __future__ import annotations

import contextlib
import functools
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

from ranktrace.internal import InputError
from ranktrace_evaluation.callables import CallableRef
from ranktrace_evaluation.ray.cluster import Cluster
from ranktrace_evaluation.runner.attempts import Attempt, CallOptions, answers
from ranktrace_evaluation.runner.cases import Case
from ranktrace_evaluation.runner.pool import CallerPool, adopted, is_url, open_pool, portable_settings
from ranktrace_evaluation.runner.target import Profile, Target, target_name
from ranktrace_evaluation.runs import JudgedQuery

_MOST_QUERIES = 64
"""In a partition, for each call that may be in flight."""
_Partition = Sequence[tuple[int, Case, bool]]
"""Each case with its place, and whether the first target has answered it already."""


class Loaded(NamedTuple):
    targets: Sequence[str | Callable[..., Any]]
    reused: Callable[[], int] = int
    """How many calls a cache has answered so far. Raises `InputError` after a failure that every query would meet."""


@dataclass(frozen=True)
class ShippedCode:
    load: Callable[[Path], Loaded]
    """Given the project's folder on the worker."""
    folder: Path
    settings: bytes

    @classmethod
    def loaded_by(cls, load: Callable[[Path], Loaded], folder: Path) -> ShippedCode:
        if (settings := portable_settings()) is None:
            raise InputError(
                "Ray's workers must redact as this process does, and cannot import its Redaction(function=...). "
                "Define that function at the top of a module."
            )
        return cls(load, folder, settings)

    @classmethod
    def of(cls, target: str | Callable[..., Any], folder: Path) -> ShippedCode:
        if not isinstance(target, str):
            raise InputError(
                "a function object is not sent to Ray, where the state it depends on could differ. Name it as "
                "'MODULE:CALLABLE'."
            )
        if not is_url(target):
            ref = CallableRef.parse(target)
            if ref.is_recipe:
                packed: ShippedCode = ref._replace(name="pack_recipe").resolve(folder)(ref.name)
                return packed
            if Path(ref.location).is_relative_to(folder):
                target = str(ref._replace(location=str(Path(ref.location).relative_to(folder))))
        return cls.loaded_by(functools.partial(_named, target), folder)


def _named(target: str, folder: Path) -> Loaded:
    return Loaded([target])


class _PartitionAnswers(NamedTuple):
    """One target's answers to one partition."""

    profile: Profile
    address: str | None
    answers: dict[int, JudgedQuery]
    strays: list[str]
    reused: int


class RayPool:
    """Answers the same cases for one target, or for several that are then evaluated one after another.

    One job serves them all, and a worker puts its queries to each target in turn. So it loads a model once, and runs
    once what the targets share. The answers of later targets wait in a temporary file.

    Within its `with` block, give it to `evaluate` as `ray`, once for each target and in their order.
    """

    def __init__(self, cluster: Cluster, code: ShippedCode) -> None:
        self.cluster, self._code = cluster, code
        self.reused = 0
        """Calls that a cache answered, for the targets so far."""
        self._stack = contextlib.ExitStack()
        self._position = -1
        self._first: Iterator[_PartitionAnswers] = iter(())
        self._offsets: dict[int, list[int]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def callers_for(
        self, target: str | Callable[..., Any], calls: CallOptions, cases: Sequence[Case], done: Collection[int]
    ) -> CallerPool:
        """For the next target. Its one caller must be given the cases in order, less those at the places `done`."""
        self._position += 1
        if self._position:
            parts = self._later()
        else:
            parts = self._first = self._started(calls, cases, done)
        first, strays = next(parts), list[str]()

        def each() -> Iterator[JudgedQuery]:
            for part in chain([first], parts):
                strays.extend(part.strays)
                self.reused += part.reused
                yield from (answer for place, answer in part.answers.items() if place not in done)

        found, profile, loaded = each(), first.profile, None
        if not isinstance(target, str):
            loaded = Target.load(target)
        elif not is_url(target):
            profile = replace(profile, name=target_name(target), spec=target, folder=Path.cwd())
        return CallerPool(profile, [lambda case: Attempt(next(found))], [strays], loaded, first.address)

    def _started(self, calls: CallOptions, cases: Sequence[Case], done: Collection[int]) -> Iterator[_PartitionAnswers]:
        listed = [(place, case, place in done) for place, case in enumerate(cases)]
        partitions = self.cluster.split(listed, _MOST_QUERIES * calls.execution.concurrency)
        results = self._stack.enter_context(
            contextlib.closing(self.cluster.map(_EvaluationTask(self._code, calls), partitions))
        )
        self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        for first, *later in results:
            for position, part in enumerate(later, 1):
                self._offsets[position].append(self._file.tell())
                self._file.write(part)
            yield pickle.loads(first)

    def _later(self) -> Iterator[_PartitionAnswers]:
        for _ in self._first:
            pass
        for offset in self._offsets.pop(self._position):
            self._file.seek(offset)
            yield pickle.load(self._file)


@dataclass(frozen=True)
class _EvaluationTask:
    code: ShippedCode
    calls: CallOptions

    def open(self, stack: contextlib.ExitStack, folder: Path) -> Callable[[_Partition], list[bytes]]:
        retries = self.calls.execution.retries
        with adopted(self.code.settings):
            loaded = self.code.load(folder)
            pools = [stack.enter_context(open_pool(target, self.calls)) for target in loaded.targets]

        def answer(pool: CallerPool, cases: Mapping[int, Case]) -> bytes:
            for names in pool.strays:
                names.clear()
            before = loaded.reused()
            found = answers([*cases.values()], pool.callers, retries, {}, lambda *_: loaded.reused())
            by_place = dict(zip(cases, found, strict=True))
            strays = [name for names in pool.strays for name in names]
            return pickle.dumps(
                _PartitionAnswers(pool.profile, pool.address, by_place, strays, loaded.reused() - before)
            )

        return lambda partition: [
            answer(pool, {place: case for place, case, answered in partition if position or not answered})
            for position, pool in enumerate(pools)
        ]
