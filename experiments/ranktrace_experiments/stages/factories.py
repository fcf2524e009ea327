"""Stages made by the user's own code."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, field_serializer
from pydantic.json_schema import SkipJsonSchema

from ranktrace.internal import InputError, name_of, signature_of
from ranktrace.ops import listed
from ranktrace_evaluation.callables import CallableRef
from ranktrace_experiments.stages.base import (
    Generator,
    Hit,
    Keeps,
    Reranker,
    Retriever,
    Rewriter,
    Search,
    Stage,
    StageContext,
)

_loaded: dict[Path, tuple[bytes, bool]] = {}
"""By file: what it held when it was last used, and whether its module is known to have been made from that."""


class FactoryStage(Stage):
    factory: str | SkipJsonSchema[Callable[..., Any]] = Field(
        description="MODULE:CALLABLE or file.py:callable. It gets `options` as keywords, and `corpus` if it names that."
    )
    options: dict[str, JsonValue] = Field(default={}, description="Keywords for the factory.")
    cache: bool = Field(
        default=False, description="Keep its results between sweeps, until its file, its options or the corpus change."
    )

    @field_serializer("factory")
    def _named(self, factory: str | Callable[..., Any]) -> str:
        return factory if isinstance(factory, str) else name_of(factory)

    @property
    def keeps(self) -> Keeps:  # type: ignore[override]
        return "always" if self.cache else "sweep"

    def check(self, context: StageContext) -> None:
        super().check(context)
        if isinstance(self.factory, str):
            source_file(self.factory, context.folder)
        elif self.cache:
            raise InputError("a function cannot be told from its next version. Name it as text, or leave out `cache`.")

    def identity(self, context: StageContext) -> object:
        code = code_hash(self.factory, context.folder) if isinstance(self.factory, str) else id(self.factory)
        return [super().identity(context), code, context.corpus.metadata_hash]

    def made(self, context: StageContext) -> Any:
        make = _imported(self.factory, context.folder, self.cache) if isinstance(self.factory, str) else self.factory
        options: dict[str, Any] = dict(self.options)
        if "corpus" in signature_of(make).parameters:
            options["corpus"] = list(context.corpus.documents.values())
        return make(**options)

    def load(self, context: StageContext) -> Callable[..., Any]:
        made: Callable[..., Any] = self.made(context)
        if not callable(made) or inspect.iscoroutinefunction(made):
            found = "an async function" if callable(made) else f"a {type(made).__name__}"
            name = CallableRef.parse(self.factory).name if isinstance(self.factory, str) else name_of(self.factory)
            raise InputError(f"{name} returned {found}. A factory returns a plain function.")
        return made


class _OverDocuments(FactoryStage):
    def load(self, context: StageContext) -> Callable[..., Any]:
        made = super().load(context)
        return lambda query, ids: made(query, [context.corpus.document(id) for id in ids])


class RetrieverFactory(FactoryStage, Retriever):
    """Your own retriever. The factory returns `search(query, k)`, which gives candidates."""

    type: Literal["factory"] = "factory"

    def load(self, context: StageContext) -> Search:
        made = super().load(context)
        return lambda query, k: hits_in(made(query, k))


class RerankerFactory(_OverDocuments, Reranker):
    """Your own reranker. The factory returns `score(query, documents)`, which scores each on its own."""

    type: Literal["factory_rerank"] = "factory_rerank"


class RewriterFactory(FactoryStage, Rewriter):
    """Your own rewriter. The factory returns `rewrite(query)`, which gives text."""

    type: Literal["factory_rewrite"] = "factory_rewrite"


class GeneratorFactory(_OverDocuments, Generator):
    """Your own generator. The factory returns `generate(query, documents)`, which gives text."""

    type: Literal["factory_generate"] = "factory_generate"


def hits_in(candidates: object) -> list[Hit]:
    ranking = listed(candidates)[1]
    return list(zip(ranking.ids, ranking.scores or [None] * len(ranking.ids), strict=True))


def _imported(spec: str, folder: Path, lasting: bool) -> Callable[..., Any]:
    """Afresh if its file has been edited, or a notebook would cache the old code's results under the new code's key."""
    path = source_file(spec, folder).resolve()
    code = path.read_bytes()
    held = [name for name, module in list(sys.modules.items()) if name != "__main__" and _made_from(module, path)]
    earlier, sure = _loaded.get(path, (code, False))
    if earlier != code or (lasting and not sure):
        while held:
            del sys.modules[held.pop()]
        # Bytecode goes by the source's size and its time in whole seconds.
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(str(path))).unlink()
    ref = CallableRef.parse(spec)
    taken = ref.location in sys.modules and not _made_from(sys.modules[ref.location], path)
    make = (CallableRef(str(path), ref.name) if taken else ref).resolve(folder)
    _loaded[path] = code, sure or not held
    return make


def _made_from(module: object, path: Path) -> bool:
    file = inspect.getattr_static(module, "__file__", None)  # Asking a lazy module would load it.
    return isinstance(file, str) and Path(file).name == path.name and Path(file).resolve() == path


def code_hash(spec: str, folder: Path) -> str:
    return hashlib.sha256(source_file(spec, folder).read_bytes()).hexdigest()


def source_file(spec: str, folder: Path) -> Path:
    """The file that defines it. It is found without being imported, which might load a model."""
    ref = CallableRef.parse(spec)
    if ref.location == "__main__":
        raise InputError("`__main__` cannot be imported. Give `factory` the function itself, or file.py:callable.")
    if not (files := ref.sources(folder, prefer_folder=True)):
        raise InputError(f"there is no {ref.location} in {folder} or installed. Check the name.")
    return files[-1]
