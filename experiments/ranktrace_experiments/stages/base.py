"""A stage is a frozen config that builds an ordinary traced operator.

To add one, subclass the class for its kind; docs/development.md has the steps.

| class       | `load` returns                        | `build` gives the operator            |
|-------------|---------------------------------------|---------------------------------------|
| `Retriever` | `search(query, k)` -> `(id, score)`s  | `retrieve(query, k=self.k)`           |
| `Reranker`  | `score(query, ids)` -> one score each | `rt.ops.rescore`: `rerank(query, hits)` |
| `Rewriter`  | `rewrite(query)` -> text              | `rewrite(query)`                      |
| `Generator` | `generate(query, ids)` -> text        | `generate(query, hits)`               |

Texts come from `context.corpus.text(id)`. `load` is called at the first result that is not in the cache, and its time
is in no latency. Whatever it raises stops the sweep, as does an `InputError` from a call (a refused key, say); any
other error fails that one query. `check` refuses what can be known beforehand, and loads nothing. Override `build` for
anything that these four do not fit.

`keeps` says how long results may be reused. A stage that caches for itself, such as a language model's replies with
their token counts, says "never" and calls `context.cache.call(key, compute)`: any other cache would pass a hit off as
latency. `context.once` shares a model among stages, and `context.cache.index` keeps an index.

Fields reach the store and the user's state folder. Take the name of an environment variable, never a key.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field

import ranktrace as rt
from ranktrace.internal import MAX_CANDIDATES, InputError, require_extra
from ranktrace_evaluation.datasets import Document, Source, read_corpus
from ranktrace_evaluation.files import digest
from ranktrace_experiments.stages.cache import StageCache, untimed

T = TypeVar("T")
Fields = Literal["title_and_text", "text", "title"]
Progress = Callable[[str, int, int], None]
"""Called with what is being done, how much of it is done, and the total."""
_NO_CORPUS = "it reads the documents, and the dataset has no corpus. Add `corpus:` to the dataset."


class Corpus:
    """Documents, or their chunks. They are read when first needed, so a remote retriever needs none."""

    def __init__(self, read: Callable[[], Iterable[Document]] | None) -> None:
        self._read = read

    @classmethod
    def of(cls, source: Source | None) -> Corpus:
        return cls(None if source is None else lambda: read_corpus(source))

    @property
    def given(self) -> bool:
        return self._read is not None

    @functools.cached_property
    def documents(self) -> dict[str, Document]:
        if self._read is None:
            raise InputError(_NO_CORPUS)
        documents: dict[str, Document] = {}
        for document in self._read():
            if documents.setdefault(document.id, document) is not document:
                raise InputError(f"the corpus has two documents with the id {document.id!r}. Give each its own.")
        if not any(document.text or document.title for document in documents.values()):
            raise InputError("the corpus has no text. Give one with a `text` field.")
        return documents

    @functools.cached_property
    def ids(self) -> list[str]:
        return list(self.documents)

    @functools.cached_property
    def hash(self) -> str | None:
        """Of the contents and of their order, which an index's rows follow."""
        if not self.given:
            return None
        # Not `content_hash`, which cannot tell a title from the first paragraph of a text.
        return _hashed((each.id, each.title, each.text) for each in self.documents.values())

    @functools.cached_property
    def metadata_hash(self) -> str | None:
        return _hashed(repr(each.metadata) for each in self.documents.values()) if self.given else None

    def document(self, id: str) -> Document:
        if (document := self.documents.get(id)) is None:
            raise LookupError(f"candidate {id!r} is not in the corpus, so it has no text")
        return document

    def text(self, id: str, fields: Fields = "title_and_text") -> str:
        document = self.document(id)
        if fields == "title_and_text":
            return " ".join(filter(None, (document.title, document.text)))
        return document.text if fields == "text" else document.title

    def texts(self, fields: Fields = "title_and_text") -> list[str]:
        """In the order of `ids`."""
        return [self.text(id, fields) for id in self.ids]


def _hashed(values: Iterable[object]) -> str:
    total = hashlib.sha256()
    for value in values:
        total.update(json.dumps(value).encode())
    return total.hexdigest()


@dataclass(frozen=True)
class StageContext:
    corpus: Corpus
    """After a `chunk` stage, the chunks."""
    cache: StageCache = field(default_factory=StageCache)
    folder: Path = field(default_factory=Path.cwd)
    """What the config's relative paths and modules start from."""
    progress: Progress = lambda what, done, total: None
    loaded: dict[str, object] = field(default_factory=dict)
    fatal: list[InputError] = field(default_factory=list)
    """Failures that every later query would meet too. A sweep stops at the first."""

    def once(self, key: object, load: Callable[[], T]) -> T:
        """A model, an index or a client that stages share, by any JSON `key`. Loading is in no latency."""
        name = digest(key)
        if name not in self.loaded:
            with untimed():
                self.loaded[name] = load()
        return cast(T, self.loaded[name])


Kind = Literal["chunk", "rewrite", "retrieve", "fuse", "rerank", "select", "generate"]
Keeps = Literal["always", "sweep", "never"]
"""On disk, for a function of the config, the corpus and the input; otherwise within one sweep; or not at all."""
Hit = tuple[str, float | None]
Search = Callable[[str, int], Iterable[Hit]]
Score = Callable[[str, list[str]], Iterable[float]]
Rewrite = Callable[[str], str]
Generate = Callable[[str, list[str]], str]
Operator = Callable[..., Any]
Count = Annotated[int, Field(ge=1, le=MAX_CANDIDATES, strict=True)]
Price = Annotated[float, Field(ge=0)]


class Stage(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    type: str
    kind: ClassVar[Kind]
    needs: ClassVar[Mapping[str, str]] = {}
    """The modules that `load` imports, each with the extra that installs it."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """Distributions whose version can change its results."""
    reads_corpus: ClassVar[bool] = False
    call_arguments: ClassVar[tuple[str, ...]] = ()
    """The fields that each call is given. What `load` returns must not depend on them."""
    keeps: ClassVar[Keeps] = "sweep"

    def check(self, context: StageContext) -> None:
        """Raise `InputError` if it cannot be built."""
        for module, extra in self.needs.items():
            require_extra(extra, module)
        if self.reads_corpus and not context.corpus.given:
            raise InputError(_NO_CORPUS)

    def parameters(self) -> dict[str, Any]:
        """Its fields but `type`, as JSON."""
        return self.model_dump(mode="json", exclude={"type"})

    def identity(self, context: StageContext) -> object:
        """All that its results depend on, apart from the arguments of a call."""
        unused = {"cost", "cost_per_candidate", *self.call_arguments}
        fields = {name: value for name, value in self.parameters().items() if name not in unused}
        return [self.type, fields, context.corpus.hash, [version_of(library) for library in self.libraries]]

    def load(self, context: StageContext) -> Callable[..., Any]:
        raise NotImplementedError

    def build(self, name: str, context: StageContext) -> Operator:
        raise NotImplementedError

    def prepared(self, name: str, context: StageContext, plain: Callable[[Any], Any]) -> Operator:
        """What `load` returns, loaded when first needed and behind the cache. `plain` turns its results into JSON."""
        identity = self.identity(context)

        def compute(*arguments: Any) -> Any:
            try:
                with untimed():
                    loaded = context.once(identity, lambda: self.load(context))
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                raise InputError(f"it could not be loaded: {type(error).__name__}: {error}") from error
            return plain(loaded(*arguments))

        def call(*arguments: Any) -> Any:
            try:
                if self.keeps == "never":
                    return compute(*arguments)
                key = [identity, arguments]
                return context.cache.call(key, lambda: compute(*arguments), lasting=self.keeps == "always")
            except InputError as error:
                context.fatal.append(InputError(f"stage {name}: {error}"))
                raise

        return call


class Retriever(Stage):
    kind: ClassVar[Kind] = "retrieve"
    call_arguments: ClassVar[tuple[str, ...]] = ("k",)
    k: Count = Field(default=100, description="How many candidates it returns.")
    cost: Price = Field(default=0.0, description="The price of a call.")

    @property
    def exact(self) -> bool:
        """Its result at a smaller `k` is always the start of its result at a larger one."""
        return False

    def build(self, name: str, context: StageContext) -> Operator:
        search = self.prepared(name, context, plain_hits)

        @rt.operator("retrieve", name=name, rule=rt.rules.Prefix() if self.exact else None, cost=self.cost)
        def retrieve(query: str, k: int = self.k) -> list[Hit]:
            return [(id, score) for id, score in search(query, k)[:k]]

        return retrieve


class Reranker(Stage):
    """It scores each candidate on its own."""

    kind: ClassVar[Kind] = "rerank"
    call_arguments: ClassVar[tuple[str, ...]] = ("k", "depth")
    reads_corpus: ClassVar[bool] = True
    depth: Count | None = Field(default=None, description="It is given only the first this many candidates.")
    k: Count | None = Field(default=None, description="How many candidates it returns. By default, all that it scored.")
    cost: Price = Field(default=0.0, description="The price of a call.")
    cost_per_candidate: Price = Field(default=0.0, description="The price of each candidate that it is given.")

    def build(self, name: str, context: StageContext) -> Operator:
        score = self.prepared(name, context, _plain_scores)
        rerank = rt.ops.rescore(
            lambda query, hits: score(query, _ids(hits)),
            self.k,
            name=name,
            cost=self.cost,
            cost_per_candidate=self.cost_per_candidate,
        )
        if self.depth is None:
            return rerank
        cut = rt.ops.top_k(self.depth, name=f"{name}_depth")
        return lambda query, hits: rerank(query, cut(hits))


class Rewriter(Stage):
    kind: ClassVar[Kind] = "rewrite"
    retrieval_only: ClassVar[bool] = False
    """What it writes is no question, so rerankers and generators get the text from before it."""
    cost: Price = Field(default=0.0, description="The price of a call.")

    def build(self, name: str, context: StageContext) -> Operator:
        rewritten = self.prepared(name, context, _plain_text)

        @rt.operator("rewrite", name=name, cost=self.cost)
        def rewrite(query: str) -> str:
            return str(rewritten(query))

        return rewrite


class Generator(Stage):
    """It ends a pipeline. The candidates that it is given are the ranking that is scored."""

    kind: ClassVar[Kind] = "generate"
    reads_corpus: ClassVar[bool] = True
    cost: Price = Field(default=0.0, description="The price of a call.")

    def build(self, name: str, context: StageContext) -> Operator:
        answer = self.prepared(name, context, _plain_text)

        @rt.operator("generate", name=name, inputs=["hits"], cost=self.cost)
        def generate(query: str, hits: Sequence[Hit]) -> str:
            return str(answer(query, _ids(hits)))

        return generate


@functools.cache
def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _ids(hits: Iterable[Hit]) -> list[str]:
    return [id for id, _ in hits]


def _plain_text(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"the stage returned a {type(text).__name__}, and must return text")
    return text


def _plain_scores(scores: Iterable[float]) -> list[float]:
    plain = [float(each) for each in scores]
    if any(map(math.isnan, plain)):
        raise ValueError("the stage gave a score of NaN, which has no place in an order")
    return plain


def plain_hits(hits: Iterable[Hit]) -> list[Hit]:
    return [(str(id), None if score is None else float(score)) for id, score in hits]
