"""Dense retrieval from pgvector and Qdrant."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ranktrace.internal import InputError
from ranktrace_evaluation.files import digest
from ranktrace_evaluation.runner.target import import_callable
from ranktrace_experiments.stages.base import Corpus, Hit, Retriever, Search, StageContext
from ranktrace_experiments.stages.factories import _source
from ranktrace_experiments.stages.neural import Dense
from ranktrace_integrations import _vector_stores
from ranktrace_integrations._clients import from_environment, key_in, plain_url

_KEY = "The environment variable that holds the key."
_EMBED_BATCH = 64
_SAMPLED = 4


class _VectorDatabase(Retriever):
    encoder: Dense = Field(
        default_factory=lambda: Dense.model_validate({}), description="A dense stage, whose model makes the vectors."
    )
    embed: str | None = Field(None, description="Or MODULE:CALLABLE, a function from a list of texts to their vectors.")

    @property
    def own(self) -> bool:
        """It indexes the corpus, and does not search something that is there already."""
        raise NotImplementedError

    def check(self, context: StageContext) -> None:
        super().check(context)
        if self.own and not context.corpus.given:
            raise InputError("the dataset has no corpus to index. Add `corpus:`, or name an index that exists.")
        if self.embed:
            _source(self.embed, context.folder)
        else:
            self.encoder.check(context.over(Corpus(list)))

    def own_name(self, context: StageContext, *settings: object) -> str:
        """Another corpus or model gets another name, so nothing stale is searched."""
        code = self.embed and hashlib.sha256(_source(self.embed, context.folder).read_bytes()).hexdigest()
        made_by = [self.embed, code and [code, self._sample(context)]]
        return f"ranktrace_{digest([self.encoder.identity(context), *made_by, settings])[:20]}"

    def _sample(self, context: StageContext) -> object:
        """What `embed` makes of a few documents, as its model may change while its file does not.

        It is coarse, since a service's vectors differ in their last digits from call to call.
        """
        assert self.embed is not None
        texts = [context.corpus.text(id, self.encoder.fields) for id in context.corpus.ids[:_SAMPLED]]
        vectors = self._embedded(texts, context)
        directions = np.cos(np.outer(np.arange(vectors.shape[1]), np.arange(1, 5)))
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        figures = np.hstack([vectors @ directions / np.where(lengths, lengths, 1), np.log1p(lengths)])
        return vectors.shape[1], (figures.round(2) + 0.0).tolist()

    def _embedded(self, texts: list[str], context: StageContext) -> Any:
        assert self.embed is not None
        vectors = np.asarray(import_callable(self.embed, context.folder)(texts), np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts):
            raise InputError(f"{self.embed} must return one vector for each text of the list that it is given.")
        return vectors

    def document_vectors(self, context: StageContext) -> Any:
        if self.embed is None:
            index: Any = self.encoder.opened(context)
            return index.faiss.reconstruct_n(0, index.faiss.ntotal)
        texts = context.corpus.texts(self.encoder.fields)
        blocks = []
        for start in range(0, len(texts), _EMBED_BATCH):
            context.progress(f"indexing with {self.embed}", start, len(texts))
            blocks.append(self._embedded(texts[start : start + _EMBED_BATCH], context))
        return np.concatenate(blocks)

    def searcher(self, context: StageContext, nearest: Callable[[Any, int], Iterable[Hit]]) -> Search:
        if self.embed is not None:
            embed = import_callable(self.embed, context.folder)
            return lambda query, k: nearest(embed([query])[0], k)
        model = self.encoder.loaded(context, "SentenceTransformer")
        options = {
            "prompt": self.encoder.query_prefix or None,
            "normalize_embeddings": True,
            "show_progress_bar": False,
        }
        model.encode("A model's first call is slow.", **options)
        return lambda query, k: nearest(model.encode(query, **options), k)


class PgVector(_VectorDatabase):
    """Nearest embeddings in PostgreSQL."""

    needs: ClassVar[Mapping[str, str]] = {"psycopg": "pgvector"}
    type: Literal["pgvector"] = "pgvector"
    dsn_env: str = Field(description="The environment variable that holds the connection string.")
    table: str | None = Field(None, description="One that exists, and is only read. By default, the corpus gets one.")
    id_column: str = "id"
    vector_column: str = "embedding"
    distance: _vector_stores.Distance = "cosine"
    index: Literal["flat", "hnsw"] = Field("flat", description="For a new table: exact search, or a graph.")
    ef_search: int = Field(100, ge=1, le=1000, description="How widely an HNSW index looks. It is raised to `k`.")

    @property
    def own(self) -> bool:
        return self.table is None

    def check(self, context: StageContext) -> None:
        from_environment(self.dsn_env)
        super().check(context)

    def load(self, context: StageContext) -> Search:
        columns = {"id_column": self.id_column, "vector_column": self.vector_column}
        name = self.table or self.own_name(context, self.index, self.distance, columns)
        table = _vector_stores.PgVectorClient(
            self.dsn_env,
            name,
            distance=self.distance,
            ef_search=self.ef_search,
            **columns,  # type: ignore[arg-type]
        )
        if self.own and not table.exists():
            table.create(context.corpus.ids, self.document_vectors(context), hnsw=self.index == "hnsw")
        search = self.searcher(context, table.search)
        weakref.finalize(search, table.close)
        return search


class Qdrant(_VectorDatabase):
    """Nearest embeddings in Qdrant: on a server, in a local store, or in memory."""

    needs: ClassVar[Mapping[str, str]] = {"qdrant_client": "qdrant"}
    type: Literal["qdrant"] = "qdrant"
    url: str | None = Field(None, description="A server's.")
    path: str | None = Field(None, description="Or the folder of a local store. With neither, it is in memory.")
    api_key_env: str | None = Field(None, description=_KEY)
    collection: str | None = Field(None, description="One that exists, and is only read. By default, a new one.")
    id_field: str | None = Field(None, description="The payload field with the id. By default, the point's own id.")
    vector_name: str | None = Field(None, description="Which of a collection's named vectors.")

    @model_validator(mode="after")
    def _placed(self) -> Self:
        if self.url and self.path:
            raise ValueError("give `url` or `path`, not both")
        if self.collection and not (self.url or self.path):
            raise ValueError("say where the collection is, with `url` or `path`")
        if (self.id_field or self.vector_name) and not self.collection:
            raise ValueError("`id_field` and `vector_name` describe a `collection` that exists, so name it")
        return self

    @property
    def own(self) -> bool:
        return self.collection is None

    def check(self, context: StageContext) -> None:
        if self.url:
            plain_url(self.url)
        if self.api_key_env:
            key_in(self.api_key_env)
        super().check(context)

    def load(self, context: StageContext) -> Search:
        collection = _vector_stores.QdrantStore(
            self.collection or self.own_name(context),
            url=self.url,
            path=self.path and context.folder / self.path,
            api_key_env=self.api_key_env,
            id_field="id" if self.own else self.id_field,
            vector_name=self.vector_name,
        )
        if self.own and collection.count() != len(context.corpus.ids):
            collection.create(context.corpus.ids, self.document_vectors(context))
        search = self.searcher(context, collection.search)
        weakref.finalize(search, collection.close)
        return search
