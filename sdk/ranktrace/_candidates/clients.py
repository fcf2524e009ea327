"""Where each search client keeps its hits, and what it calls their fields. No client is imported.

A path is names joined by `/`, each a key or an attribute; `*` is every member. A row is matched by what a value holds
and not by its class, so it serves for the client's objects, for its JSON, and for a wrapper of the application's own.
"""

from __future__ import annotations

from typing import NamedTuple

Path = tuple[str, ...]
ALONE = "-"
"""As a mark: the response holds nothing but its hits."""


class Client(NamedTuple):
    """Each field but the name has alternatives, split by spaces. What the usual names cover is left out."""

    name: str
    hits: str = ""
    marks: str = ""
    """For `hits` with a name that much else has: fields of the response, one of which shows that it is one."""
    columns: str = ""
    """In place of `hits`, the parallel lists of ids, scores, texts and metadata."""
    id: str = ""
    file: str = ""
    """Names a hit that has no id of its own, though other hits may be chunks of the same file."""
    score: str = ""
    text: str = ""
    parent: str = ""
    payload: str = ""
    """Holds the stored document's own fields. An `id` or a `score` among them is not the hit's."""


CLIENTS = (
    Client("Algolia", "hits results", id="objectID object_id"),
    Client(
        "Azure AI Search",
        "value",
        "@odata.context",
        score="@search.reranker_score @search.rerankerScore @search.score",
        text="chunk",
    ),
    Client(
        "Bedrock",
        "retrievalResults results",
        id="metadata/x-amz-bedrock-kb-chunk-id",
        score="relevanceScore",
        parent="metadata/x-amz-bedrock-kb-source-uri location/*/uri location/*/url",
    ),
    Client("Chroma", columns="ids distances documents metadatas", marks="included"),
    Client("Chroma's Search", columns="ids scores documents metadatas"),
    Client("Columns of a table", columns="id score text metadata"),
    Client("Cohere, Jina, Voyage", "results", score="relevance_score"),
    Client("Elasticsearch, OpenSearch", "hits/hits responses", score="_score", payload="_source"),
    Client("Haystack", "documents", ALONE),
    Client("Kendra", "ResultItems", file="DocumentId", text="Content DocumentExcerpt/Text"),
    Client("LanceDB", score="_relevance_score _distance _score"),
    Client("LlamaIndex", parent="node/relationships/1/node_id relationships/1/node_id"),
    Client("Marqo", "hits", score="_score"),
    Client("Meilisearch", "hits results", score="_rankingScore"),
    Client("Milvus", id="pk", score="distance", payload="entity"),
    Client("MongoDB Atlas", score="searchScore vectorSearchScore"),
    Client("OpenAI's vector stores", "data", "object", file="file_id", payload="attributes"),
    Client("Pinecone", "matches result/hits", text="fields/chunk_text", payload="fields"),
    Client("Pinecone's and Voyage's rerankers", "data", "usage"),
    Client("Pyserini", text="contents"),
    Client("Qdrant", "points result/points groups/*/hits result/groups/*/hits", payload="payload"),
    Client("Qdrant's older search", "result", "time"),
    Client("Redis", "docs", "duration", score="vector_distance vector_score __vector_score"),
    Client("Solr", "response/docs"),
    Client("pysolr", "docs", "raw_response"),
    Client("turbopuffer", "rows", "billing", score="$dist"),
    Client(
        "Typesense",
        "hits grouped_hits/*/hits results",
        score="hybrid_search_info/rank_fusion_score text_match vector_distance",
    ),
    Client("Upstash", text="data"),
    Client("USearch", columns="keys distances"),
    Client("Vertex AI Search", "results", id="chunk/id", score="chunk/relevance_score", text="chunk/content"),
    Client("Vespa", "root/children json/root/children", score="relevance", payload="fields"),
    Client("Weaviate", "objects", id="uuid", score="rerank_score certainty", payload="properties"),
    Client(
        "Weaviate's GraphQL",
        "data/Get/*",
        id="_additional/id",
        score="_additional/score _additional/distance _additional/certainty",
    ),
)


def paths(column: str) -> tuple[Path, ...]:
    """What all the rows have in one column of the table."""
    found = (tuple(path.split("/")) for client in CLIENTS for path in getattr(client, column).split())
    return tuple(dict.fromkeys(found))
