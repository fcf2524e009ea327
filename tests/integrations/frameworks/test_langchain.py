import asyncio

import pytest
from langchain_classic.retrievers import EnsembleRetriever, MergerRetriever, MultiQueryRetriever
from langchain_classic.retrievers.document_compressors import CrossEncoderReranker, EmbeddingsFilter, LLMChainFilter
from langchain_community.document_transformers import LongContextReorder
from langchain_community.retrievers import BM25Retriever
from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import CharacterTextSplitter

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_integrations import langchain
from tests.integrations.frameworks.langchain_app import DOCUMENTS, Embedder, Judge, compressed, dense, keywords
from tests.integrations.frameworks.library import (
    QUERIES,
    QUERY,
    TEXTS,
    allowed,
    answers,
    assert_inferred,
    labels,
    outputs,
    record,
    sources,
)
from tests.sdk.capture_support import calls


@pytest.fixture(autouse=True)
def instrumented():
    langchain.instrument()


def ids(documents):
    return [each.id for each in documents]


def test_documents_without_ids_have_one_hash_in_every_lane_and_every_build(traces):
    def build():
        texts = list(TEXTS.values())[:30]
        store = InMemoryVectorStore.from_texts(texts, Embedder())
        lanes = [BM25Retriever.from_texts(texts, k=20), store.as_retriever(search_kwargs={"k": 20})]
        return compressed(EnsembleRetriever(retrievers=lanes), CrossEncoderReranker(model=Judge()))

    build().invoke(QUERY)
    build().invoke(QUERY)
    first, second = map(outputs, traces)
    assert first == second and all(key.startswith("text:") for hits in first.values() for key, _ in hits)
    assert dict(first["bm25"]).keys() & dict(first["in_memory"]).keys()
    record(build().invoke, 1)
    assert labels("bm25") == {"exact"}


def test_an_ensemble_that_merges_different_ids_has_no_rule(caplog):
    renamed = BM25Retriever.from_documents([Document(each.page_content, id=f"x{each.id}") for each in DOCUMENTS], k=50)
    record(EnsembleRetriever(retrievers=[renamed, dense(50)]).invoke, 1)
    assert "one Document.id" in caplog.text
    assert_inferred("bm25", [ids(dense(50).invoke(QUERY))], "`ensemble` returns some of its input")
    assert answers("bm25", live=True) == [("observed", ids(dense(50).invoke(QUERY)))]


def test_weights_and_the_constant_replay_as_the_rebuilt_ensemble():
    def build(**options):
        return EnsembleRetriever(retrievers=[keywords(30), dense(30)], **options)

    expected = ids(build(weights=[0.2, 0.9], c=5).invoke(QUERY))
    record(build().invoke, 1)
    change = {"ensemble.weights": [0.2, 0.9], "ensemble.c": 5}
    assert answers(set=change) + answers(set=change, live=True) == [("exact", expected), ("observed", expected)]
    assert answers(set={"in_memory.k": 3}) == [("exact", answers(set={"in_memory.k": 3}, live=True)[0][1])]


@pytest.mark.parametrize("awaited", [False, True], ids=["sync", "async"])
def test_lanes_of_every_sort_have_their_own_names(traces, awaited):
    def pinned(query):
        return ["a text of the function's own"]

    lanes = [keywords(3), keywords(3), keywords(3, name="titles"), dense(3).with_config(run_name="vectors")]
    ensemble = EnsembleRetriever(retrievers=[*lanes, RunnableLambda(pinned)])
    asyncio.run(ensemble.ainvoke(QUERY)) if awaited else ensemble.invoke(QUERY)
    assert sources(traces[0]) == {"ensemble": ["bm25", "bm25_2", "titles", "vectors", "pinned"], None: ["ensemble"]}
    assert outputs(traces[0])["pinned"][0][0].startswith("text:")


def test_copies_that_lost_their_ids_are_still_followed(traces):
    class Service(BaseDocumentCompressor):
        def compress_documents(self, docs, question, callbacks=None):
            return [Document(each.page_content, metadata={"relevance_score": 0.5}) for each in docs[::-1]]

    similar = EmbeddingsFilter(embeddings=Embedder(), k=4)
    found = compressed(keywords(8), Service(), similar, LongContextReorder()).invoke(QUERY)
    recorded = outputs(traces[0])
    assert recorded["service"] == [(key, 0.5) for key, _ in recorded["bm25"][::-1]]
    assert [TEXTS[key] for key in traces[0].ranking.ids] == [each.page_content for each in found]
    scores = {each.page_content: each.state["query_similarity_score"] for each in found}
    assert {TEXTS[key]: score for key, score in recorded["embeddings_filter"]} == scores
    assert sources(traces[0])["long_context_reorder"] == ["embeddings_filter"]


def test_a_model_s_filter_replays_offline_as_rebuilt():
    judged = LLMChainFilter(llm_chain=RunnableLambda(lambda asked: allowed(asked["context"])))

    def build(*lanes):
        return compressed(EnsembleRetriever(retrievers=list(lanes)), judged)

    expected = ids(build(dense(15)).invoke(QUERY))
    record(build(keywords(15), dense(15)).invoke, 1)
    assert answers("bm25") == [("exact", expected)] and 0 < len(expected) < 15


def test_a_retriever_s_stop_iteration_reaches_the_application(traces):
    class Lookup(BaseRetriever):
        def _get_relevant_documents(self, query):
            return [next(each for each in DOCUMENTS if each.id == query)]

    with pytest.raises(StopIteration):
        EnsembleRetriever(retrievers=[Lookup()]).invoke("missing")


def test_a_compressor_that_shortens_texts_is_removed_only_live():
    class Shorten(BaseDocumentCompressor):
        def compress_documents(self, documents, query, callbacks=None):
            return [Document(each.page_content[:5], id=each.id) for each in documents]

    reranker = CrossEncoderReranker(model=Judge())
    record(compressed(keywords(20), Shorten(), reranker).invoke, 1)
    assert labels("shorten") == {"not_replayable"}
    assert answers("shorten", live=True) == [("observed", ids(compressed(keywords(20), reranker).invoke(QUERY)))]


def test_a_query_that_finds_nothing_does_not_stop_the_others_replaying():
    class Picky(BaseRetriever):
        def _get_relevant_documents(self, query):
            return [] if query == QUERIES[0] else DOCUMENTS[:5]

    record(compressed(Picky(), CrossEncoderReranker(model=Judge())).invoke, 2)
    assert answers("cross_encoder_reranker") == [("exact", []), ("exact", ["d0", "d1", "d2"])]


def test_multi_query_is_a_rewrite_its_searches_and_their_union(traces):
    retriever = MultiQueryRetriever(retriever=keywords(5), llm_chain=RunnableLambda(lambda _: QUERIES[1:3]))
    found = retriever.invoke(QUERY)
    assert sources(traces[0]) == {"multi_query": ["bm25", "bm25#2"], None: ["multi_query"]}
    assert (calls(traces[0])["multi_query_queries"].text, traces[0].ranking.ids) == (
        "\n".join(QUERIES[1:3]),
        ids(found),
    )
    record(retriever.invoke, 1)
    assert answers("bm25#2") == [("exact", ids(keywords(5).invoke(QUERIES[1])))]
    assert answers("multi_query_queries", live=True) == [("observed", ids(keywords(5).invoke(QUERY)))]


def test_a_merger_s_interleaving_has_no_rule(traces):
    merger = MergerRetriever(retrievers=[keywords(3), dense(3)])
    assert ids(merger.invoke(QUERY)) == traces[0].ranking.ids
    assert sources(traces[0]) == {"merger": ["bm25", "in_memory"], None: ["merger"]}
    assert calls(traces[0])["merger"].wiring.rule is None


def test_a_subclass_with_its_own_code_gets_no_rule(traces):
    class Backwards(EnsembleRetriever):
        def weighted_reciprocal_rank(self, doc_lists):
            return super().weighted_reciprocal_rank(doc_lists)[::-1]

    found = Backwards(retrievers=[keywords(3), dense(3)]).invoke(QUERY)
    fusion = calls(traces[0])["backwards"]
    assert (len(traces[0].calls), fusion.output.ids, fusion.wiring.rule) == (3, ids(found), None)


def test_a_retriever_that_is_built_from_results_is_not_replayed_as_if_it_were_not():
    first = keywords(5)

    def search(query):
        seen = ids(first.invoke(query))
        second = dense(5)
        second.search_kwargs["filter"] = lambda document: document.id not in seen
        return second.invoke(query)

    record(search)
    assert labels("bm25") == {"not_replayable"}


def test_components_called_one_after_another_replay_offline():
    lane, reranker = keywords(8), CrossEncoderReranker(model=Judge())
    expected = [("exact", ids(reranker.compress_documents(lane.invoke(query)[:4], query))) for query in QUERIES]
    record(rt.pipeline(lambda query: reranker.compress_documents(lane.invoke(query), query)))
    assert answers(set={"bm25.k": 4}) == expected


def test_indexing_is_no_search_and_a_chain_s_retrieval_is_one(traces):
    CharacterTextSplitter().transform_documents(DOCUMENTS[:2])
    assert (keywords(2) | RunnableLambda(len)).batch(QUERIES[:2]) == [2, 2]
    assert sorted((trace.pipeline, trace.query) for trace in traces) == sorted(("bm25", each) for each in QUERIES[:2])


def test_labels_may_name_a_field_of_the_metadata():
    documents = [Document(text, metadata={"pmid": key}) for key, text in list(TEXTS.items())[:20]]
    store = InMemoryVectorStore.from_documents(documents, Embedder())
    retriever = EnsembleRetriever(retrievers=[BM25Retriever.from_documents(documents), store.as_retriever()])

    def pmids(query):
        return [each.metadata["pmid"] for each in retriever.invoke(query)]

    qrels = [{"query_id": "q", "doc_id": pmids(QUERY)[1], "score": 1}]
    options = {"queries": [{"id": "q", "text": QUERY}], "qrels": qrels, "metrics": ["mrr"]}
    for result in evaluate(retriever.invoke, match_on="pmid", **options), evaluate(pmids, **options):
        assert result.metrics["mrr"] == 0.5
