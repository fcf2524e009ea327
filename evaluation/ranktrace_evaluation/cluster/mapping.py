"""One Ray Data job: a pool of actors, each of which sets a task up once and then answers partitions.

Ray places the actors, hands out the partitions, and gives those of a dead worker to a new one. Messages are pickles,
as Ray's own are.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import socket
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from ranktrace._errors import InputError
from ranktrace._version import __version__
from ranktrace_evaluation import provenance
from ranktrace_evaluation.cluster.settings import CPUS, FORWARDED, Settings

T = TypeVar("T")
P = TypeVar("P", contravariant=True)
R = TypeVar("R", covariant=True)

RETRIES = 2
"""Of a partition whose worker died. Ray would try one that crashes its process for ever."""
_PER_WORKER = 8
"""Partitions, so that a slow one does not leave the other workers idle for long."""
_STARTING_SECONDS = 300


class Task(Protocol[P, R]):
    def open(self, stack: contextlib.ExitStack, folder: Path) -> Callable[[P], R]:
        """Called once in each worker. `folder` is where the project's code is there."""


class Site(NamedTuple):
    """Where a worker finds the project."""

    folder: Path
    """As the driver knows it."""
    working: Path | None
    """The driver's working folder, unless Ray has sent one."""
    within: Path | None
    """If it has: the project's place in it."""


@dataclass
class Cluster:
    size: int
    needs: Mapping[str, float]
    settings: Settings
    site: Site
    workers: int = 0
    """The most that answered in any one job. A worker that Ray restarted is still one."""

    def __post_init__(self) -> None:
        self.machines: dict[str, Mapping[str, str]] = {}
        """Of the workers that have answered in the latest job."""

    def split(self, items: Sequence[T], most: int) -> list[Sequence[T]]:
        step = max(1, min(most, math.ceil(len(items) / (self.size * _PER_WORKER))))
        return [items[start : start + step] for start in range(0, len(items), step)]

    def map(self, task: Task[P, R], partitions: Iterable[P]) -> Generator[R, None, None]:
        """Each partition's result, once and in order. Closing it ends the workers."""
        import ray

        # One at a time, so that what does not fit in memory is spilled by Ray.
        references = [ray.put(pickle.dumps(partition)) for partition in partitions]
        setup = ray.put(pickle.dumps((task, self.site, dict(self.settings.variables))))
        self.machines, waiting, due = {}, {}, 0
        with contextlib.closing(self._replies(setup, references)) as replies:
            for reply in replies:
                if reply["refusal"]:
                    raise InputError(reply["refusal"])
                self.machines[reply["worker"]] = dict(reply["machine"])
                self.workers = max(self.workers, len(self.machines))
                waiting[reply["number"]] = reply["result"]
                while due in waiting:
                    yield pickle.loads(waiting.pop(due))
                    due += 1
        if due < len(references):
            raise InputError(f"Ray answered only {due} of {len(references)} partitions. See its logs, and try again.")

    def _replies(self, setup: Any, references: list[Any]) -> Generator[dict[str, Any], None, None]:
        import pyarrow as pa
        import ray

        if not references:
            return
        numbers = ray.data.from_blocks([pa.table({"number": [number]}) for number in range(len(references))])
        context = numbers.context
        context.enable_progress_bars, context.max_errored_blocks = False, 0
        # Building an index may take hours.
        context.wait_for_min_actors_s, context.execution_no_progress_timeout_s = _STARTING_SECONDS, -1
        answered = numbers.map_batches(
            _actor(),
            fn_constructor_args=(__version__, setup, references),
            batch_format="pyarrow",
            # With one call at a time, this keeps users' code in the main thread, where signal handlers work.
            compute=ray.data.ActorPoolStrategy(size=min(self.size, len(references)), enable_true_multi_threading=True),
            num_cpus=self.needs["CPU"],
            num_gpus=self.needs["GPU"],
        )
        try:
            for batch in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from map(pickle.loads, batch["reply"].to_pylist())
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise InputError(f"Ray could not finish: {gist(error)}. See its logs, and try again.") from None


def gist(error: BaseException) -> str:
    return (str(error).strip().partition("\n")[0] or type(error).__name__).rstrip(".")


def _actor() -> type:
    class Ranktrace:
        """Defined here so that it is sent whole, and can tell of a node that lacks this version of this package."""

        def __init__(self, version: str, setup: Any, references: list[Any]) -> None:
            import importlib

            self.references = references
            try:
                found = importlib.import_module("ranktrace._version").__version__
            except ImportError:
                found = None
            self.refusal = f"Ray's node {socket.gethostname()} has {f'ranktrace {found}' if found else 'no ranktrace'}"
            self.refusal += f'. Run there: pip install "ranktrace[ray]=={version}"'
            here = importlib.import_module("ranktrace_evaluation.cluster.mapping") if found == version else None
            self.worker = here and here.Worker(setup)

        def __call__(self, batch: Any) -> Any:
            import pyarrow as pa

            replies = [
                self.worker.answer(number, self.references[number]) if self.worker else {"refusal": self.refusal}
                for number in batch["number"].to_pylist()
            ]
            return pa.table({"reply": pa.array(map(pickle.dumps, replies), pa.large_binary())})

    return Ranktrace


class Worker:
    """The task is set up at the first partition, so that a failure to load is an answer, and Ray does not retry it."""

    def __init__(self, setup: Any) -> None:
        import ray

        self._task, self._site, variables = pickle.loads(ray.get(setup))
        self._id = ray.get_runtime_context().get_actor_id()
        self._restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._stack = contextlib.ExitStack()
        self._run: Callable[[Any], Any] | None = None
        self._refusal: str | None = None
        os.environ.update(variables)
        site = self._site
        if site.working is not None and site.working.is_dir():
            os.chdir(site.working)
        self._folder = site.folder if site.within is None else Path.cwd() / site.within

    def answer(self, number: int, reference: Any) -> dict[str, Any]:
        import ray

        if self._refusal is None:
            try:
                self._count(number)
                self._run = self._run or self._task.open(self._stack, self._folder)
                result = pickle.dumps(self._run(pickle.loads(ray.get(reference))))
                machine = provenance.machine()
                return {"refusal": None, "number": number, "result": result, "worker": self._id, "machine": machine}
            except InputError as error:
                said = str(error).replace(str(self._folder), str(self._site.folder)).rstrip(".")
                self._refusal = f"on Ray's node {socket.gethostname()}: {said}."
                if self._site.within is not None and not isinstance(error, _CrashError):
                    self._refusal += (
                        f" A node gets no hidden or ignored files, and only the variables that {FORWARDED} lists."
                    )
        return {"refusal": self._refusal}

    def _count(self, number: int) -> None:
        """Tries are noted in the cluster's own store, which outlives this process."""
        from ray.experimental.internal_kv import _internal_kv_put as was_there

        keys = (f"ranktrace:{self._id}:{number}:{retry}" for retry in range(RETRIES))
        if self._restarted and all(was_there(key, "", overwrite=False) for key in keys):
            raise _CrashError(
                f"a worker keeps dying over the same searches. If memory runs out, raise {CPUS} to have fewer workers. "
                "With `evaluate --timeout`, a crash fails only its own query"
            )


class _CrashError(InputError):
    pass
