"""Rerank, then pack as many chunks as fit the prompt."""

from dataclasses import dataclass, replace

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, complete, vector_search

encoder = CrossEncoder()


@dataclass(frozen=True)
class Chunk:
    chunk_id: str
    content: str
    score: float


@rt.operator("retrieve")
def retrieve(question: str, n_results: int = 20) -> list[Chunk]:
    return [Chunk(chunk["id"], chunk["text"], score) for chunk, score in vector_search(question, n_results)]


@rt.operator("rerank")
def rerank(question: str, chunks: list[Chunk]) -> list[Chunk]:
    scores = encoder.predict([(question, chunk.content) for chunk in chunks])
    rescored = (replace(chunk, score=float(score)) for chunk, score in zip(chunks, scores, strict=True))
    return sorted(rescored, key=lambda chunk: chunk.score, reverse=True)


@rt.operator("select")
def fit_to_budget(chunks: list[Chunk], max_tokens: int = 250) -> list[Chunk]:
    packed, used = [], 0
    for chunk in chunks:
        tokens = len(chunk.content.split())
        if used + tokens > max_tokens:
            break
        packed.append(chunk)
        used += tokens
    return packed


@rt.operator("generate")
def ask(question: str, chunks: list[Chunk]) -> str:
    return complete("\n---\n".join(chunk.content for chunk in chunks) + f"\nQ: {question}")


@rt.pipeline
def search(question: str):
    context = fit_to_budget(rerank(question, retrieve(question)))
    return {"answer": ask(question, context), "sources": context}
