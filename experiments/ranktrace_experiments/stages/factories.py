"""Stages made by the user's own code."""

from __future__ import annotations

import hashlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, field_serializer
from pydantic.json_schema import SkipJsonSchema

from ranktrace._errors import InputError
from ranktrace._objects import listed
from ranktrace._spec import name_of
from ranktrace_evaluation.digests import digest
from ranktrace_evaluation.importing import import_callable
from ranktrace_experiments.stages.base import Generator, Hit, Keeps, Reranker, Retriever, Rewriter, Search, Stage
from ranktrace_experiments.stages.context import Context

_loaded: dict[Path, tuple[bytes, str]] = {}
"""By file: what it held when it was imported, and its module's name."""


class _Factory(Stage):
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
    def keeps(self) -> Keeps:
        return "always" if self.cache else "sweep"

    def check(self, context: Context) -> None:
        super().check(context)
        if isinstance(self.factory, str):
            _source(self.factory, context.folder)
        elif self.cache:
            raise InputError("a function cannot be told from its next version. Name it as text, or leave out `cache`.")

    def identity(self, context: Context) -> object:
        if not isinstance(self.factory, str):
            return [super().identity(context), id(self.factory)]
        code = hashlib.sha256(_source(self.factory, context.folder).read_bytes()).hexdigest()
        documents = context.corpus.documents.values() if self.cache and context.corpus.given else ()
        return [super().identity(context), code, digest([repr(document.metadata) for document in documents])]

    def made(self, context: Context) -> Any:
        make = _imported(self.factory, context.folder) if isinstance(self.factory, str) else self.factory
        options: dict[str, Any] = dict(self.options)
        if "corpus" in inspect.signature(make).parameters:
            options["corpus"] = list(context.corpus.documents.values())
        return make(**options)

    def load(self, context: Context) -> Callable[..., Any]:
        made: Callable[..., Any] = self.made(context)
        if not callable(made) or inspect.iscoroutinefunction(made):
            found = "an async function" if callable(made) else f"a {type(made).__name__}"
            raise InputError(
                f"{self._named(self.factory).rpartition(':')[2]} returned {found}. A factory returns a plain function."
            )
        return made


class _OverDocuments(_Factory):
    def load(self, context: Context) -> Callable[..., Any]:
        made = super().load(context)
        return lambda query, ids: made(query, [context.corpus.document(id) for id in ids])


class RetrieverFactory(_Factory, Retriever):
    """Your own retriever. The factory returns `search(query, k)`, which gives candidates."""

    type: Literal["factory"] = "factory"

    def load(self, context: Context) -> Search:
        made = super().load(context)

        def search(query: str, k: int) -> Iterable[Hit]:
            ranking = listed(made(query, k))[1]
            return zip(ranking.ids, ranking.scores or [None] * len(ranking.ids), strict=True)

        return search


class RerankerFactory(_OverDocuments, Reranker):
    """Your own reranker. The factory returns `score(query, documents)`, which scores each on its own."""

    type: Literal["factory_rerank"] = "factory_rerank"


class RewriterFactory(_Factory, Rewriter):
    """Your own rewriter. The factory returns `rewrite(query)`, which gives text."""

    type: Literal["factory_rewrite"] = "factory_rewrite"


class GeneratorFactory(_OverDocuments, Generator):
    """Your own generator. The factory returns `generate(query, documents)`, which gives text."""

    type: Literal["factory_generate"] = "factory_generate"


def _imported(spec: str, folder: Path) -> Callable[..., Any]:
    """Afresh if its file has been edited, or a notebook would cache the old code's results under the new code's key."""
    path = _source(spec, folder).resolve()
    code, (earlier, module) = path.read_bytes(), _loaded.get(path, (None, ""))
    if earlier not in (None, code):
        sys.modules.pop(module, None)
    make = import_callable(spec, folder)
    if (own := inspect.getmodule(make)) and Path(getattr(own, "__file__", None) or "").resolve() == path:
        _loaded[path] = code, own.__name__
    return make


def _source(spec: str, folder: Path) -> Path:
    """The file that defines it. It is found without being imported, which might load a model."""
    location, _, attribute = spec.rpartition(":")
    if not location or not attribute:
        raise InputError(f"{spec!r} does not name a callable. Write MODULE:CALLABLE or path/to/file.py:callable.")
    path = folder / location
    if not location.endswith(".py") and all(map(str.isidentifier, location.split("."))):
        first, *rest = location.split(".")
        find = importlib.machinery.PathFinder.find_spec
        found = find(first, [str(folder)]) or importlib.util.find_spec(first)
        for part in rest:
            found = found and find(part, list(found.submodule_search_locations or ()))
        path = Path(found.origin) if found and found.origin else folder / f"{location}.py"
    if not path.is_file():
        raise InputError(f"there is no {location} in {folder} or installed. Check the name.")
    return path
