"""A sweep's pipeline in a form from which a live replay or a Ray worker builds it again.

A pipeline is named by a digest of its recipe, and `ranktrace_experiments` gives it as an attribute, so `evaluate` notes
it like any callable. That name is stored, and does not depend on where this module lies.
Recipes are kept in the user's own state folder: a store never decides what is imported.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from ranktrace.internal import InputError, make_folder
from ranktrace_evaluation.callables import RECIPE
from ranktrace_evaluation.datasets import Document
from ranktrace_evaluation.datasets.corpus import corpus_source
from ranktrace_evaluation.files import digest, save_bytes, state_folder
from ranktrace_evaluation.ray.pool import Loaded, ShippedCode
from ranktrace_experiments.stages import STAGES
from ranktrace_experiments.stages.base import Corpus, StageContext
from ranktrace_experiments.stages.cache import StageCache, default_folder
from ranktrace_experiments.sweeps.config import stage_from
from ranktrace_experiments.sweeps.pipeline import NamedStage, Pipeline, build, build_checked, chain_of, nested, nodes

T = TypeVar("T")
_Traced = Callable[[str], Any]
_running: dict[str, _Traced] = {}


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


def pack(pipelines: Sequence[Pipeline], corpus: Corpus, folder: Path, *, indexes: bool, results: bool) -> ShippedCode:
    """`indexes` and `results` say what each node keeps in its own cache."""
    documents = list(corpus.documents.values()) if corpus.given else None
    return ShippedCode.loaded_by(_Packed(pipelines, documents, indexes, results), folder)


@dataclass(frozen=True)
class _Packed:
    pipelines: Sequence[Pipeline]
    documents: Sequence[Document] | None
    indexes: bool
    results: bool

    def __call__(self, folder: Path) -> Loaded:
        cache = _NodeCache(default_folder() if self.indexes else None, results=self.results)
        documents = self.documents
        context = StageContext(Corpus(None if documents is None else lambda: documents), cache, folder)

        def reused() -> int:
            if context.fatal:
                raise context.fatal[0]
            return cache.reused

        return Loaded(build_checked(self.pipelines, context), reused)


class _NodeCache(StageCache):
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


@contextlib.contextmanager
def target(pipeline: Pipeline, context: StageContext, corpus: Path | None, *, cached: bool) -> Iterator[str | _Traced]:
    """What to give `evaluate`: a name that outlasts this process, unless the pipeline holds Python objects."""
    search = build(pipeline, context)
    if holds_objects(pipeline) or (context.corpus.given and corpus is None):
        yield search
        return
    recipe = {
        "version": 1,
        "label": pipeline.label,
        "chain": nested(pipeline.chain, lambda node: {"name": node.name, "stage": node.stage.model_dump(mode="json")}),
        "corpus": corpus and str(corpus),
        "folder": str(context.folder),
        "cached": cached,
    }
    name = f"pipeline_{digest(recipe)[:24]}"
    # Where the home folder is read-only the sweep still runs, and `evaluate` warns about live replays.
    with contextlib.suppress(OSError):
        save_bytes(_path(name), json.dumps(recipe).encode())
    _running[name] = search
    try:
        yield f"ranktrace_experiments:{name}"
    finally:
        del _running[name]


def build_recipe(name: str) -> _Traced:
    if name in _running:
        return _running[name]
    pipeline, corpus, folder, cached = _read(name)
    # A live replay is of the real code, so only indexes come from the cache.
    context = StageContext(corpus, StageCache(default_folder() if cached else None, results=False), folder)
    return build_checked([pipeline], context)[0]


def pack_recipe(name: str) -> ShippedCode:
    """For a live replay on Ray."""
    pipeline, corpus, folder, cached = _read(name)
    return pack([pipeline], corpus, folder, indexes=cached, results=False)


def _read(name: str) -> tuple[Pipeline, Corpus, Path, bool]:
    if not RECIPE.fullmatch(name) or not _path(name).is_file():
        raise InputError("this run's pipeline is no longer on record here. Run its sweep again, or give --callable.")
    recipe = json.loads(_path(name).read_bytes())
    chain = chain_of(recipe["chain"], lambda node: NamedStage(node["name"], stage_from(node["stage"], node["name"])))
    corpus = Corpus.of(recipe["corpus"] and corpus_source(recipe["corpus"]))
    return Pipeline(recipe["label"], chain), corpus, Path(recipe["folder"]), recipe["cached"]


def _path(name: str) -> Path:
    return state_folder() / "pipelines" / f"{name}.json"
