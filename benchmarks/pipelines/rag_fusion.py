"""Several phrasings of the question, one search for each, and rank fusion over them all."""

import ranktrace as rt
from benchmarks.pipelines.library import as_document, complete, paraphrase, vector_search


@rt.operator("rewrite")
def generate_queries(question):
    return [question, *paraphrase(question, 3)]


@rt.operator("retrieve")
def retrieve(query, k=8):
    return [as_document(chunk) for chunk, _ in vector_search(query, k)]


@rt.operator("fuse")
def fuse(results, k=60):
    fused_scores, documents = {}, {}
    for docs in results:
        for rank, doc in enumerate(docs):
            key = doc.metadata["id"]
            documents[key] = doc
            fused_scores[key] = fused_scores.get(key, 0) + 1 / (rank + k)
    return [(documents[key], score) for key, score in sorted(fused_scores.items(), key=lambda x: x[1], reverse=True)]


@rt.operator("generate")
def generate(question, docs):
    return complete("\n".join(doc.page_content for doc in docs) + question)


@rt.pipeline
def search(question):
    results = [retrieve(query) for query in generate_queries(question)]
    top_docs = [doc for doc, _ in fuse(results)[:5]]
    return {"answer": generate(question, top_docs), "sources": top_docs}
