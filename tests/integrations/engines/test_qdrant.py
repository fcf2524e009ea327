"""Qdrant's hybrid queries, held against the lanes searched alone and against requests that were really changed."""

import asyncio
import sys
from functools import partial
from unittest.mock import Mock

import pytest
from qdrant_client import AsyncQdrantClient, models

import ranktrace as rt
from ranktrace import _health
from ranktrace._session import Session
from ranktrace_evaluation import evaluate
from ranktrace_integrations import _hybrid, qdrant
from ranktrace_replay import replay
from tests.integrations.engines import qdrant_app as app
from tests.integrations.engines.qdrant_app import HALF, prefetches, scifact, vectors
from tests.integrations.frameworks.library import outputs
from tests.sdk.capture_support import calls, traces  # noqa: F401
from tests.support import cli

DBSF = models.FusionQuery(fusion="dbsf")
RRF = models.FusionQuery(fusion="rrf")


def rrf(k=None, weights=None):
    return models.RrfQuery(rrf=models.Rrf(k=k, weights=weights))


FUSIONS = {
    "rrf": (RRF, RRF, {"qdrant_fusion.weights": [3, 1]}, rrf(weights=[3, 1])),
    "weighted": (rrf(10, [1, 2.5]), rrf(10, [2.5]), {"qdrant_fusion.constant": 60}, rrf(60, [1, 2.5])),
    "dbsf": (DBSF, DBSF, {"qdrant_fusion.rule": "qdrant_rrf5"}, rrf(5)),
}
"""Each with its form for the second lane alone, a change to it, and what that makes of it."""


@pytest.fixture(autouse=True)
def instrumented(monkeypatch):
    monkeypatch.setattr(_health, "strict", True)
    qdrant.instrument()
    yield
    qdrant.uninstrument()


@pytest.fixture(scope="module")
def local():
    return app.local_client()


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    client = app.edge_client(tmp_path_factory.mktemp("edge"))
    yield client
    client.close()


def pairs(response):
    return [(str(point.id), point.score) for point in response.points]


def texts(count):
    return list(scifact()[0].values())[:count]


def recorded(search, text):
    with Session() as session:
        return session.record(search, [text], {}, query=text)


def run(search, count):
    queries, relevant, _ = scifact()
    ids = list(queries)[:count]
    qrels = [{"query_id": id, "doc_id": doc, "score": 1} for id in ids for doc in relevant[id]]
    evaluate(search, queries=[{"id": id, "text": queries[id]} for id in ids], qrels=qrels, metrics=["mrr"], name="run")


def assert_replayed(really, limit=10, **change):
    """`really` gives all the candidates of the changed request. Returns how many answers are one ranking."""
    queries, relevant, _ = scifact()
    result = replay("run", **change)
    assert not (result.live and result.live.withdrawn)
    for each in result.queries:
        assert each.label in (("observed",) if change.get("live") else ("exact", "bounded")), each.reason
        truth = pairs(really(queries[each.query_id]))
        rank = next((n for n, (id, _) in enumerate(truth[:limit], 1) if id in relevant[each.query_id]), None)
        if each.label != "observed":
            assert each.low - 1e-9 <= (1 / rank if rank else 0) <= each.high + 1e-9
        if each.ranking is not None:
            scores = list(map(dict(truth).get, dict.fromkeys(each.ranking)))
            assert scores == pytest.approx([score for _, score in truth[:limit]], rel=1e-6)
    return sum(each.low == each.high for each in result.queries)


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize(
    ("engine", "count", "wanted"),
    [("real", 10, None), ("real", 100, HALF), ("local", 2, HALF)],
    ids=["real", "real-filtered", "local-filtered"],
)
def test_lanes_and_what_ifs_on_scifact(request, monkeypatch, engine, count, fusion, wanted):
    client = request.getfixturevalue(engine)
    query, alone, setting, changed = FUSIONS[fusion]

    def ask(text, query=query, limit=40, **depths):
        return client.query_points("docs", query, prefetch=prefetches(text, **depths), query_filter=wanted, limit=limit)

    @rt.pipeline
    def search(text):
        return client.query_points("docs", query, prefetch=prefetches(text), query_filter=wanted).points

    made, record = [], Session.record
    monkeypatch.setattr(Session, "record", lambda *args, **more: made.append(record(*args, **more)) or made[-1])
    run(search, count)
    assert len(made) == count
    for trace in made:
        found = outputs(trace)
        for name, vector in vectors(trace.query).items():
            lane = client.query_points("docs", vector, name, query_filter=wanted, limit=20)
            assert found[f"qdrant_{name}"] == pairs(lane)
        assert dict(found["qdrant_fusion"]) == pytest.approx(dict(pairs(ask(trace.query))), rel=1e-5)
    for really, change in [
        (lambda text: ask(text, alone, dense=0), {"without": "qdrant_dense"}),
        (lambda text: ask(text, words=7), {"set": {"qdrant_words.limit": 7}}),
        (lambda text: ask(text, changed), {"set": setting}),
    ]:
        assert assert_replayed(really, **change) >= count // 2
        if engine == "local":
            assert_replayed(really, live=True, **change)


def plain(client, **arguments):
    @rt.pipeline
    def search(text):
        return client.query_points("docs", **{"query": DBSF, "prefetch": prefetches(text), **arguments}).points

    return search


def test_a_deeper_lane_and_a_longer_answer_are_asked_of_the_engine(real):
    run(plain(real), 5)

    def really(text):
        return real.query_points("docs", DBSF, prefetch=prefetches(text, dense=60), limit=80)

    assert_replayed(really, 30, set={"qdrant_dense.limit": 60, "qdrant_cut.limit": 30}, live=True)


def test_what_qdrant_has_no_request_for_is_refused_live(real):
    run(plain(real), 2)
    for change in ({"without": "qdrant_fusion"}, {"set": {"qdrant_fusion.rule": "minmax"}}):
        assert {each.label for each in replay("run", live=True, **change).queries} == {"not_replayable"}


@pytest.mark.parametrize("arguments", [{"offset": 4}, {"score_threshold": 0.6}, {"query": RRF, "offset": 3}], ids=str)
@pytest.mark.parametrize("engine", ["real", "local"])
def test_pages_and_thresholds(request, engine, arguments):
    for text in texts(5):
        trace = recorded(plain(request.getfixturevalue(engine), **arguments), text)
        assert calls(trace)["qdrant_cut"].output == trace.ranking
        assert ("qdrant_threshold" in calls(trace)) == ("score_threshold" in arguments)


@pytest.mark.parametrize("query", [DBSF, RRF], ids=["dbsf", "rrf"])
def test_a_later_page_is_not_taken_for_the_first(real, query):
    run(plain(real, query=query, offset=2), 5)

    def really(skipped=2, **depths):
        return lambda text: real.query_points(
            "docs", query, prefetch=prefetches(text, **depths), offset=skipped, limit=40
        )

    for live in (False, True):
        assert_replayed(really(dense=0), without="qdrant_dense", live=live)
    if query is DBSF:
        assert assert_replayed(really(), 5, set={"qdrant_cut.limit": 5}) == 5
        assert assert_replayed(really(7), set={"qdrant_cut.offset": 7}) == 5
        assert_replayed(really(7), set={"qdrant_cut.offset": 7}, live=True)


@pytest.mark.parametrize("code", ["read", "one of several paths", "unread"])
def test_a_score_filter_that_never_bit_may_bite_under_another_constant(real, code):
    constant = [2]

    def ask(text):
        fusion = models.RrfQuery(rrf=models.Rrf(k=constant[0]))
        return real.query_points("docs", fusion, prefetch=prefetches(text), limit=5).points

    def good(text):
        return [point for point in ask(text) if point.score > 0.05]

    def paths(text):
        if text.startswith("site:"):
            return [point for point in ask(text) if point.payload["site"]]
        if not text:
            return ask(text)[:5]
        return [point for point in ask(text) if point.score > 0.05]

    unread = eval("lambda text: [point for point in ask(text) if point.score > 0.05]", {"ask": ask})
    run(rt.pipeline({"read": good, "unread": unread}.get(code, paths), name="search"), 10)
    constant[0] = 60
    assert [good(text) for text in texts(10)] == [[]] * 10
    for each in replay("run", set={"qdrant_fusion.constant": 60}).queries:
        assert (each.label, each.low) == ("inferred", 0) and each.ranking in (None, [])


def test_seeing_lanes_that_the_record_lacks_is_no_drift(real, monkeypatch):
    search = plain(real, query=RRF)
    with monkeypatch.context() as patch:
        seen = iter([_hybrid.steps_of])
        patch.setattr(_hybrid, "steps_of", lambda *args: next(seen, Mock(side_effect=ValueError))(*args))
        run(search, 10)
    result = replay("run", without="qdrant_dense", live=True)
    assert {(each.label, each.drift) for each in result.queries} == {("observed", None)}
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[__name__], "prefetches", partial(prefetches, words=1))
        assert any(each.drift for each in replay("run", without="qdrant_dense", live=True).queries)


@pytest.mark.parametrize(("engine", "fused"), [("real", True), ("local", False)])
def test_a_rescoring(request, engine, fused):
    client = request.getfixturevalue(engine)

    def ask(text, limit=10, **depths):
        lanes = prefetches(text, **depths)
        lanes = models.Prefetch(prefetch=lanes, query=DBSF, limit=15, filter=HALF) if fused else lanes
        return client.query_points("docs", vectors(text)["dense"], "dense", prefetch=lanes, limit=limit)

    search = rt.pipeline(name="search")(lambda text: ask(text))
    (text,) = texts(1)
    assert outputs(recorded(search, text))["qdrant_rescore"] == pairs(ask(text, 40))
    run(search, 4)
    assert_replayed(lambda text: ask(text, dense=0), without="qdrant_dense", live=True)
    assert_replayed(lambda text: ask(text, 40), 3, set={"qdrant_cut.limit": 3})
    if fused:
        fusion = lambda text: client.query_points("docs", DBSF, prefetch=prefetches(text), query_filter=HALF)  # noqa: E731
        assert_replayed(fusion, without="qdrant_rescore")
        assert_replayed(fusion, without="qdrant_rescore", live=True)


def test_a_formula_over_the_lanes_scores_is_not_taken_for_a_score_of_each_candidate(local):
    terms = ["$score[0]", models.MultExpression(mult=[3, "$score[1]"])]
    formula = models.FormulaQuery(formula=models.SumExpression(sum=terms), defaults={"$score[0]": 0, "$score[1]": 0})
    run(plain(local, query=formula), 3)
    assert {each.label for each in replay("run", without="qdrant_dense").queries} == {"not_replayable"}
    assert {each.label for each in replay("run", set={"qdrant_cut.limit": 3}).queries} == {"exact"}


def test_inside_an_operator_that_names_points_by_their_payload(local):
    qdrant.instrument(id_field="doc.id")

    @rt.operator("retrieve")
    def find(text):
        response = local.query_points("docs", DBSF, prefetch=prefetches(text))
        return [{"id": point.payload["doc"]["id"], "score": point.score} for point in response.points]

    @rt.pipeline
    def search(text):
        return find(text)

    (text,) = texts(1)
    found = calls(trace := recorded(search, text))
    assert trace.complete and found["qdrant_cut"].output == found["find"].output
    assert found["qdrant_hybrid"].wiring.parent == found["find"].position
    run(search, 4)
    for live in (False, True):
        for each in replay("run", without="qdrant_dense", live=live).queries:
            alone = local.query_points("docs", vectors(scifact()[0][each.query_id])["words"], "words")
            assert each.ranking == [f"d{id}" for id, _ in pairs(alone)], each.reason


def test_the_application_gets_the_engine_s_own_response_or_error(local, traces, monkeypatch):  # noqa: F811
    qdrant.instrument(share=1)
    (text,), sent, send = texts(1), [], local._client.query_points
    monkeypatch.setattr(local._client, "query_points", lambda **given: sent.append(send(**given)) or sent[-1])
    with rt.trace("search", query=text):
        assert local.query_points("docs", RRF, prefetch=prefetches(text)) is sent[0]
        local.query_points("docs", vectors(text)["dense"], "dense")
        with pytest.raises(ValueError, match="missing"):
            local.query_points("missing", RRF, prefetch=prefetches(text))
    rt.flush(60)
    assert sent[0] == local.query_points("docs", RRF, prefetch=prefetches(text))
    names = ["dense", "words", "fusion", "cut", "hybrid", "hybrid#2"]
    assert list(calls(traces[0])) == [f"qdrant_{name}" for name in names]


def test_a_batch_on_the_async_client(local):
    client = AsyncQdrantClient(":memory:")
    asyncio.run(client.create_collection("docs", **app.COLLECTION))
    asyncio.run(client.upsert("docs", app.points()))

    @rt.pipeline
    async def search(text):
        requests = [
            models.QueryRequest(query=RRF, prefetch=prefetches(text, 3, 4)),
            models.QueryRequest(query=vectors(text)["dense"], using="dense"),
            models.QueryRequest(query=DBSF, prefetch=prefetches(text), filter=HALF),
        ]
        return (await client.query_batch_points("docs", requests))[2].points

    def really(text):
        return local.query_points("docs", DBSF, prefetch=prefetches(text, dense=0), query_filter=HALF)

    (text,) = texts(1)
    found = outputs(recorded(search, text))
    assert found["qdrant_words"] == pairs(local.query_points("docs", vectors(text)["words"], "words", limit=4))
    assert len(found["qdrant_dense#2"]) == 20
    run(search, 3)
    assert_replayed(really, without="qdrant_dense#2", live=True)


def test_a_write_in_between_leaves_one_operator_that_says_so(monkeypatch):
    client, (first, second), before = app.local_client(), texts(2), rt.health()["lanes_mismatched"]
    send = client._client.query_points

    def then_delete(**given):
        response = send(**given)
        if given["prefetch"] and given["prefetch"][0].query == vectors(first)["dense"]:
            client.delete("docs", [point.id for point in response.points[:2]])
        return response

    monkeypatch.setattr(client._client, "query_points", then_delete)
    run(plain(client), 2)
    assert rt.health()["lanes_mismatched"] - before == 1
    unseen, seen = replay("run", without="qdrant_dense").queries
    assert (unseen.label, seen.label) == ("not_replayable", "exact") and "were not seen" in unseen.reason
    cut = calls(recorded(plain(client), second))["qdrant_cut"]
    assert "dropped by qdrant_cut" in cli("explain", "run", "--query", seen.query_id, "--doc", min(cut.dropped)).stdout
    said = " ".join(cli("explain", "run", "--query", unseen.query_id, "--doc", "1").stdout.split())
    assert "lanes were not traced" in said and "never retrieved" not in said


def test_a_lane_is_not_recorded_with_a_point_that_the_request_leaves_out(local):
    (text,) = texts(1)
    words = [point.id for point in local.query_points("docs", vectors(text)["words"], "words", limit=40).points]

    def lanes(example):
        prefetch = [models.Prefetch(query=example, using="dense"), *prefetches(text, dense=0)]
        search = lambda text: local.query_points("docs", rrf(60), prefetch=prefetch, limit=1).points  # noqa: E731
        return outputs(recorded(search, text)).get("qdrant_words")

    assert [id for id, _ in lanes(words[39])] == list(map(str, words[:20]))
    assert lanes(words[19]) is None
    assert lanes(models.RecommendQuery(recommend=models.RecommendInput(positive=[words[39], words[19]]))) is None


def test_a_formula_keeps_its_lanes_places_when_one_is_removed(local):
    terms = ["$score[0]", models.NegExpression(neg="$score[1]")]
    query = models.FormulaQuery(formula=models.SumExpression(sum=terms), defaults={"$score[0]": 0, "$score[1]": 0})
    run(plain(local, query=query), 2)
    for each in replay("run", without="qdrant_dense", live=True).queries:
        words = local.query_points("docs", vectors(scifact()[0][each.query_id])["words"], "words", limit=20)
        assert each.ranking == [id for id, _ in pairs(words)][::-1][:10], each.reason
