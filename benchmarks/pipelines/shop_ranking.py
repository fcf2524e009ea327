"""Product search: an engine's response, a stock filter, and a bonus for what is popular."""

import math

import ranktrace as rt
from benchmarks.pipelines.library import keyword_search


@rt.operator("retrieve")
def engine_search(query, size=36):
    hits = [{"_id": item["id"], "_score": score, "_source": item} for item, score in keyword_search(query, size)]
    return {"took": 3, "hits": {"total": {"value": len(hits)}, "hits": hits}}


@rt.operator("filter")
def in_stock(products):
    return [product for product in products if product["available"]]


@rt.operator("rerank")
def popularity(products, weight=0.3):
    boosted = [{**p, "score": p["score"] + weight * math.log1p(p["views"])} for p in products]
    return sorted(boosted, key=lambda product: -product["score"])


def to_product(hit):
    source = hit["_source"]
    return {"id": hit["_id"], "score": hit["_score"], "views": source["views"], "available": source["public"]}


@rt.pipeline
def search(query):
    response = engine_search(query)
    products = [to_product(hit) for hit in response["hits"]["hits"]]
    products = popularity(in_stock(products))
    return {"query": query, "results": products[:12]}
