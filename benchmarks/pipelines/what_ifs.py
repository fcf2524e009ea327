"""What is asked of each pipeline. None of it needs a new retrieval.

`-name` removes an operator, and `name.argument=value` sets an argument to a JSON value.
"""

from types import SimpleNamespace

WHAT_IFS = {
    "alpha_blend": """-sparse_search -dense_search sparse_search.k=10 dense_search.k=15 combine.alpha=0.3
        combine.alpha=0.9 combine.top_k=5 combine.top_k=20""",
    "async_service": """-fulltext -semantic -visible -rerank fulltext.limit=10 semantic.limit=10 rrf.k=10
        rerank.top_n=3 rerank.top_n=15""",
    "cascade": """-fast_rerank -slow_rerank sparse.hits=20 fast_rerank.keep=8 fast_rerank.keep=30 slow_rerank.keep=3
        slow_rerank.keep=10""",
    "collection_distances": """-close_enough -long_enough nearest.n_results=5 close_enough.max_distance=0.35
        close_enough.max_distance=0.6""",
    "components": """-keyword_retriever -embedding_retriever -ranker keyword_retriever.top_k=5
        embedding_retriever.top_k=5 ranker.top_k=3 ranker.top_k=10""",
    "context_window": """-rerank -fit_to_budget retrieve.n_results=10 fit_to_budget.max_tokens=120
        fit_to_budget.max_tokens=400""",
    "corrective_graph": "-grade_documents -web_search web_search.max_results=1",
    "data_frames": "-since -neural bm25.num_results=15",
    "diverse_context": "-drop_forum_posts -mmr fetch.fetch_k=10 mmr.k=3 mmr.k=8",
    "ensemble_documents": """-bm25_retriever -vector_retriever -compress_documents bm25_retriever.k=4
        vector_retriever.k=4 ensemble.weights=[0.7,0.3] ensemble.c=10 compress_documents.top_n=2
        compress_documents.top_n=8""",
    "federated": "-manuals -community -check_access manuals.k=4 community.k=3",
    "flat_index": "-cross_encode knn.k=20 cross_encode.k=5 cross_encode.k=20",
    "hosted_reranker": "-rerank query_index.top_k=10 rerank.top_n=3 rerank.top_n=10",
    "hypothetical_answer": """-dense -sparse -rerank -shortlist dense.k=5 sparse.k=5 shortlist.top_k=3
        shortlist.top_k=10 shortlist.min_score=0.8""",
    "keyword_fallback": "-embeddings -keywords -rerank embeddings.limit=6 keywords.limit=2",
    "llm_judge": """-by_meaning -by_words -llm_rerank by_meaning.k=5 by_words.k=5 fuse.k=5 llm_rerank.top_n=3
        llm_rerank.top_n=10""",
    "nested_retriever": """-keyword -vector -rerank -best_at_the_ends keyword.k=5 vector.k=5 hybrid.k=8
        blend.keyword_weight=0.7 rerank.top_n=4 rerank.top_n=10""",
    "news_recency": "-in_language -favour_recent -first find_articles.limit=15 first.n=5 first.n=20",
    "node_postprocessors": """-cutoff -language -rerank vector.similarity_top_k=8 cutoff.cutoff=0.65 rerank.top_n=3
        rerank.top_n=10""",
    "notebook_scores": "-score_passages first_stage.depth=15",
    "rag_fusion": "-retrieve#2 retrieve.k=4 fuse.k=1 fuse.k=20",
    "retrieve_and_rerank": "-rerank semantic_search.top_k=10 semantic_search.top_k=20",
    "rrf_of_ids": "-bm25 -dense bm25.n=10 dense.n=10 reciprocal_rank_fusion.k=10 reciprocal_rank_fusion.k=100",
    "shop_ranking": "-in_stock -popularity engine_search.size=18",
    "site_search": """-match_title -match_body -collapse match_title.size=8 match_body.size=15 merge.title_boost=0.5
        collapse.per_page=1 collapse.per_page=3""",
    "sql_rows": """-text_rows -vector_rows text_rows.limit=10 vector_rows.limit=10 fuse_rows.rrf_k=10
        fuse_rows.text_weight=2 fuse_rows.match_count=5 fuse_rows.match_count=20""",
    "standardized_runs": """-sparse_run -dense_run -truncate sparse_run.depth=20 dense_run.depth=20
        interpolate.weights=[0.3,0.7] truncate.k=5 truncate.k=20""",
    "support_bot": "-only_public -best lookup.k=4 best.n=2 best.n=8",
    "three_lanes": """-lexical -semantic -titles lexical.depth=10 semantic.depth=10 weighted_rrf.rrf_k=60
        weighted_rrf.weights=[1,1,1] weighted_rrf.limit=5 weighted_rrf.limit=20""",
    "union_then_rerank": "-keyword -vector -rerank keyword.top_k=5 vector.top_k=5",
}

REMOVED = {
    ("alpha_blend", "sparse_search"): lambda self, query, k: {},
    ("alpha_blend", "dense_search"): lambda self, query, k: {},
    ("components", "keyword_retriever"): lambda self, query: {"documents": []},
    ("components", "embedding_retriever"): lambda self, query: {"documents": []},
    ("components", "ranker"): lambda self, query, documents: {"documents": documents},
    ("hosted_reranker", "rerank"): lambda query, texts: [SimpleNamespace(index=at) for at in range(len(texts))],
    ("notebook_scores", "score_passages"): lambda query, passages: [-at for at in range(len(passages))],
    ("standardized_runs", "sparse_run"): lambda query: {},
    ("standardized_runs", "dense_run"): lambda query: {},
}
"""What a removed operator does, where that is not to return `[]` (a lane) or the list that it was given."""

ENCLOSING = {("nested_retriever", "hybrid")}
"""Retrievers that only call other lanes, so that nothing they return is newly retrieved."""
