"""Documents with metadata and no scores: a weighted ensemble, a compressor, and a stuffed prompt."""

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, as_document, complete, keyword_search, vector_search

model = CrossEncoder()


@rt.operator("retrieve")
def bm25_retriever(query, k=10):
    return [as_document(chunk) for chunk, _ in keyword_search(query, k)]


@rt.operator("retrieve")
def vector_retriever(query, k=10):
    return [as_document(chunk) for chunk, _ in vector_search(query, k)]


@rt.operator("fuse")
def ensemble(doc_lists, weights, c=60):
    score, by_content = {}, {}
    for docs, weight in zip(doc_lists, weights, strict=True):
        for rank, doc in enumerate(docs, start=1):
            by_content.setdefault(doc.page_content, doc)
            score[doc.page_content] = score.get(doc.page_content, 0) + weight / (rank + c)
    return sorted(by_content.values(), key=lambda doc: score[doc.page_content], reverse=True)


@rt.operator("rerank")
def compress_documents(documents, query, top_n=4):
    scores = model.predict([(query, doc.page_content) for doc in documents])
    ranked = sorted(zip(documents, scores, strict=True), key=lambda pair: pair[1], reverse=True)
    return [doc for doc, _ in ranked[:top_n]]


@rt.operator("generate")
def answer(question, docs):
    context = "\n\n".join(doc.page_content for doc in docs)
    return complete(f"Context:\n{context}\n\nQuestion: {question}")


@rt.pipeline
def search(question):
    docs = ensemble([bm25_retriever(question), vector_retriever(question)], weights=[0.4, 0.6])
    docs = compress_documents(docs, question)
    return {"answer": answer(question, docs), "source_documents": docs}
