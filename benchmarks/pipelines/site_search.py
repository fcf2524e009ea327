"""Site search: title and body matches, at most two chunks of a page, and one page of results."""

from collections import Counter

import ranktrace as rt
from benchmarks.pipelines.library import TITLE_INDEX, keyword_search


@rt.operator("retrieve")
def match_title(q, size=20):
    return [{"id": c["id"], "doc_id": c["doc_id"], "score": s} for c, s in keyword_search(q, size, TITLE_INDEX)]


@rt.operator("retrieve")
def match_body(q, size=40):
    return [{"id": c["id"], "doc_id": c["doc_id"], "score": s} for c, s in keyword_search(q, size)]


@rt.operator("fuse")
def merge(title_hits, body_hits, title_boost=2.0):
    merged = {hit["id"]: dict(hit) for hit in body_hits}
    for hit in title_hits:
        entry = merged.setdefault(hit["id"], {**hit, "score": 0.0})
        entry["score"] += title_boost * hit["score"]
    return sorted(merged.values(), key=lambda hit: (-hit["score"], hit["id"]))


@rt.operator("filter")
def collapse(hits, per_page=2):
    shown, kept = Counter(), []
    for hit in hits:
        if shown[hit["doc_id"]] < per_page:
            shown[hit["doc_id"]] += 1
            kept.append(hit)
    return kept


@rt.pipeline
def search(q, page=1, page_size=10):
    hits = collapse(merge(match_title(q), match_body(q)))
    start = (page - 1) * page_size
    return {"total": len(hits), "page": page, "hits": hits[start : start + page_size]}
