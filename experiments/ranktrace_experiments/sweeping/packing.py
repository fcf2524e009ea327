"""Pipelines of stages, with their documents, in a form that Ray's workers can build."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from ranktrace._errors import InputError
from ranktrace._files import make_folder
from ranktrace_evaluation.calling.portable import Loaded, Portable
from ranktrace_evaluation.datasets import Document
from ranktrace_evaluation.digests import digest
from ranktrace_experiments.stages.cache import Cache, default_folder
from ranktrace_experiments.stages.context import Context, Corpus
from ranktrace_experiments.stages.registry import STAGES
from ranktrace_experiments.sweeping.pipelines import Pipeline, build, nodes

T = TypeVar("T")


def holds_objects(pipeline: Pipeline) -> bool:
    """Whether a stage was given in Python, and so cannot be written down."""
    stages = [node.stage for _, node in nodes(pipeline.chain)]
    return any(type(stage) not in STAGES or any(callable(value) for _, value in stage) for stage in stages)


def check_portable(pipelines: Sequence[Pipeline]) -> None:
    if held := next(filter(holds_objects, pipelines), None):
        raise InputError(
            f"{held.label} has a stage that is a Python object, which is not sent to Ray, where the state it depends "
            "on could differ. Name it as `factory: MODULE:CALLABLE`."
        )


def pack(pipelines: Sequence[Pipeline], corpus: Corpus, folder: Path, *, indexes: bool, results: bool) -> Portable:
    """`indexes` and `results` say what each node keeps in its own cache."""
    documents = list(corpus.documents.values()) if corpus.given else None
    return Portable.loaded_by(_Packed(pipelines, documents, indexes, results), folder)


@dataclass(frozen=True)
class _Packed:
    pipelines: Sequence[Pipeline]
    documents: Sequence[Document] | None
    indexes: bool
    results: bool

    def __call__(self, folder: Path) -> Loaded:
        cache = _NodeCache(default_folder() if self.indexes else None, results=self.results)
        documents = self.documents
        context = Context(Corpus(None if documents is None else lambda: documents), cache, folder)
        for node in {repr(node): node for each in self.pipelines for _, node in nodes(each.chain)}.values():
            try:
                node.stage.check(context)
            except InputError as error:
                raise InputError(f"stage {node.name}: {error}") from None

        def reused() -> int:
            if context.fatal:
                raise context.fatal[0]
            return cache.reused

        return Loaded([build(pipeline, context) for pipeline in self.pipelines], reused)


class _NodeCache(Cache):
    """Shared by the workers of one node."""

    def call(self, key: object, compute: Callable[[], T], *, lasting: bool = True) -> T:
        # A time that was taken beside other workers must not be carried into a sweep that runs alone, nor the reverse.
        return super().call(["ray", key], compute, lasting=lasting)

    def index(self, key: object, write: Callable[[Path], Any], read: Callable[[Path], T]) -> T:
        with contextlib.ExitStack() as stack:
            # One worker builds it while the others wait. Without a lock each does, which is only slower.
            with contextlib.suppress(OSError):
                make_folder(self._folder)
                stack.enter_context(FileLock(self._folder / "locks" / digest(key)))
            return super().index(key, write, read)
