"""News search: relevance times a decay with age."""

import ranktrace as rt
from benchmarks.pipelines.library import keyword_search

THIS_YEAR = 2025


@rt.operator("retrieve")
def find_articles(query, limit=40):
    return [{**article, "score": score} for article, score in keyword_search(query, limit)]


@rt.operator("filter")
def in_language(articles, lang):
    return [article for article in articles if article["lang"] == lang]


@rt.operator("rerank")
def favour_recent(articles, half_life=8):
    for article in articles:
        article["score"] *= 0.5 ** ((THIS_YEAR - article["year"]) / half_life)
    return sorted(articles, key=lambda article: article["score"], reverse=True)


@rt.operator("select")
def first(articles, n=10):
    return articles[:n]


@rt.pipeline
def search(query, lang="en"):
    articles = find_articles(query)
    if lang:
        articles = in_language(articles, lang)
    return first(favour_recent(articles))
