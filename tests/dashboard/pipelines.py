"""Pipelines that are hard to draw: a very large one, one whose record has holes, and one made of markup."""

import contextlib
import random
from unittest import mock

import ranktrace as rt
from ranktrace import _settings
from ranktrace._redaction import Redactor

MARKUP = '</script></title><img src=x onerror="window.injected=1"><b id="injected">&amp;'


@contextlib.contextmanager
def recording(service, **redaction):
    """The traces of the searches made inside, with their documents' text."""
    traces = []
    settings = _settings.Settings(service, traces.append, redactor=Redactor(rt.Redaction(snippets=200, **redaction)))
    with mock.patch.object(_settings, "settings", settings):
        yield traces


def _noise(*seed):
    return random.Random(repr(seed)).random()


def _worth(hit):
    return 1 - int(hit["id"][4:]) / 2500


def _lane(name):
    @rt.operator("retrieve", name=name)
    def lane(query, k=1000):
        rng = random.Random(f"{name} {query}")
        hits = [{"id": f"doc-{n}", "score": 1 - n / 2500 + rng.gauss(0, 0.12)} for n in range(2500)]
        return sorted(hits, key=lambda hit: -hit["score"])[:k]

    return lane


def _reranker(name, k, spread):
    return rt.ops.rescore(lambda q, hits: [_worth(h) + spread * _noise(name, q, h["id"]) for h in hits], k, name=name)


_LANES = [_lane(name) for name in ("bm25", "dense", "splade", "titles")]
_FILTERS = [
    rt.ops.keep(lambda hit, n=n: _noise(n, hit["id"]) > 0.1, name=f"{n}_fresh") for n in ("bm25", "dense", "splade")
]
_fusion, _acl = rt.ops.rrf(1000, name="fusion"), rt.ops.keep(lambda hit: int(hit["id"][4:]) % 7, name="acl")
_light, _heavy = _reranker("light_rerank", 200, 0.2), _reranker("cross_encoder", 50, 0.05)
_dedupe, _floor, _top = rt.ops.dedupe(), rt.ops.threshold(1.0, name="floor"), rt.ops.top_k(10, name="top")


@rt.operator("rewrite")
def spell(query):
    return query.lower()


@rt.pipeline
def large(query):
    """Fifteen operators, with lists of 1,000."""
    text = spell(query)
    *lanes, titles = (lane(text) for lane in _LANES)
    fused = _fusion(*(keep(lane) for keep, lane in zip(_FILTERS, lanes, strict=True)), titles)
    return _top(_floor(_heavy(query, _light(query, _dedupe(_acl(fused))))))


@rt.operator("retrieve")
def keywords(query):
    return [f"kb-{n}" for n in range(1, 15)]


@rt.operator("retrieve")
def vectors(query):
    raise TimeoutError("the index did not answer in 200 ms")


@rt.operator("retrieve")
def recent(query):
    yield from ((f"kb-{n}", float("nan") if n == 22 else None if n == 24 else 1 / n) for n in range(20, 60))


@rt.operator("fuse")
def merge(*lanes):
    return [hit if isinstance(hit, str) else hit[0] for lane in lanes for hit in lane]


@rt.operator("filter")
def visible(hits):
    return [hit for hit in hits if hit not in ("kb-2", "kb-5")]


@rt.operator("expand")
def pinned(hits):
    return ["kb-5", *hits]


@rt.pipeline
def patchy(query):
    """A lane that fails, one with no scores, one that is not read to its end, and cuts in untraced code."""
    if query == "crash":
        return vectors(query)
    if query == "nothing":
        return visible([])
    with contextlib.suppress(TimeoutError):
        vectors(query)
    stream = recent(query)
    some = [next(stream) for _ in range(6)]
    stream.close()
    return pinned(visible(merge(keywords(query)[:8], some)))[:12]


@rt.operator("retrieve", name=f"find{MARKUP}")
def _find(query, note=MARKUP):
    return [{"id": id, "score": 1 / n, "text": MARKUP} for n, id in enumerate(["__proto__", "a/b?c#d", MARKUP], 1)]


@rt.operator("select", name=f"cut{MARKUP}", rule=rt.rules.TopK(limit=rt.arg("k")))
def _cut(hits, k):
    return hits[:k]


@rt.pipeline(name=f"search{MARKUP}")
def markup(query, k=2):
    rt.annotate(metadata={MARKUP: MARKUP})
    return _cut(_find(query), k)
