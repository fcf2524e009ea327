import asyncio

import pytest
from pymilvus import (
    AnnSearchRequest,
    AsyncMilvusClient,
    DataType,
    Function,
    FunctionType,
    MilvusClient,
    MilvusException,
    RRFRanker,
    WeightedRanker,
)

import ranktrace as rt
from ranktrace import _health
from ranktrace_integrations import milvus
from ranktrace_replay import replay
from tests.integrations.engines.claims import (
    COUNT,
    DIMENSIONS,
    THOROUGH,
    assert_both,
    assert_offline,
    assert_replays,
    claims,
    embed,
    outputs,
    record,
    scifact,
    suggested,
)

DENSE, SPARSE, FUSION, CUT, HYBRID = (f"milvus_{each}" for each in ("vector", "sparse", "fusion", "cut", "hybrid"))
METRICS = {"vector": "COSINE", "dot": "IP", "euclid": "L2"}
FUSIONS = {
    "rrf": (lambda *weights: RRFRanker(), {"constant": 2}, RRFRanker(2)),
    "weighted": (WeightedRanker, {"weights": [0.2, 0.9]}, WeightedRanker(0.2, 0.9)),
    "raw": (
        lambda *weights: WeightedRanker(*weights, norm_score=False),
        {"weights": [1, 0.1]},
        WeightedRanker(1, 0.1, norm_score=False),
    ),
}
"""What makes a ranker of weights, a change of its rule, and the ranker that has that change."""


def filled(client, name, rows, key=DataType.INT64):
    schema, indexes = client.create_schema(), client.prepare_index_params()
    schema.add_field("number", key, is_primary=True, **({"max_length": 20} if key == DataType.VARCHAR else {}))
    schema.add_field("text", DataType.VARCHAR, max_length=2000, enable_analyzer=True)
    schema.add_field("sku", DataType.VARCHAR, max_length=20)
    schema.add_field("open", DataType.BOOL)
    schema.add_field("sparse", DataType.SPARSE_FLOAT_VECTOR)
    schema.add_function(Function("bm25", FunctionType.BM25, ["text"], ["sparse"]))
    indexes.add_index("sparse", "SPARSE_INVERTED_INDEX", metric_type="BM25")
    for field, metric in METRICS.items():
        schema.add_field(field, DataType.FLOAT_VECTOR, dim=DIMENSIONS)
        indexes.add_index(field, "FLAT", metric_type=metric)
    client.create_collection(name, schema=schema, index_params=indexes)
    number = str if key == DataType.VARCHAR else int
    own = [
        {"number": number(row["id"]), "sku": f"s{row['id']}", "text": row["text"], "open": row["open"]} for row in rows
    ]
    client.insert(name, [each | dict.fromkeys(METRICS, row["vector"]) for each, row in zip(own, rows, strict=True)])
    client.flush(name)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return str(tmp_path_factory.mktemp("milvus") / "lite.db")


@pytest.fixture(scope="module")
def client(path):
    from milvus_lite.server_manager import server_manager_instance

    rows = scifact()[2]
    client = MilvusClient(path)
    filled(client, "abstracts", rows)
    filled(client, "named", rows[:100], DataType.VARCHAR)
    yield client
    client.close()
    server_manager_instance.release_server(path)


@pytest.fixture(autouse=True)
def instrumented(monkeypatch):
    monkeypatch.setattr(_health, "strict", True)
    monkeypatch.setattr(_health, "_warned", set())
    milvus.instrument()
    yield
    milvus.uninstrument()


def lanes(*texts, depths=(20, 15), field="vector", **options):
    return [
        AnnSearchRequest([embed(text) for text in texts], field, {}, depths[0], **options),
        AnnSearchRequest(list(texts), "sparse", {}, depths[1], **options),
    ]


def pairs(hits):
    return [(str(hit.id), hit.distance) for hit in hits]


def searching(client, ranker, collection="abstracts", lane_options=None, **options):
    @rt.pipeline
    def search(query):
        return client.hybrid_search(collection, lanes(query, **lane_options or {}), ranker, **options)[0]

    return search


@pytest.mark.parametrize("expr", [None, "open == true"] if THOROUGH else ["open == true"])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_lanes_and_replays_equal_the_engines_own(client, fusion, expr):
    make, change, changed = FUSIONS[fusion]
    ranker = make(0.7, 0.3)

    def really(ranker, limit=10, kept=slice(2), **options):
        requests = [lanes(claim, expr=expr, **options)[kept] for claim in claims(COUNT)]
        return [pairs(client.hybrid_search("abstracts", each, ranker, limit)[0]) for each in requests]

    def alone(data, field, limit):
        return map(pairs, client.search("abstracts", data, expr or "", limit, anns_field=field))

    recorded = list(map(outputs, record(searching(client, ranker, lane_options={"expr": expr}), COUNT)))
    dense = alone(list(map(embed, claims(COUNT))), "vector", 20)
    sparse = [[(id, abs(score)) for id, score in hits] for hits in alone(claims(COUNT), "sparse", 15)]
    for each, *lists in zip(recorded, dense, sparse, really(ranker), strict=True):
        for name, hits in zip((DENSE, SPARSE, CUT), lists, strict=True):
            assert each[name] == [(id, pytest.approx(score, abs=1e-6)) for id, score in hits]
    assert_offline(really(make(0.7), kept=slice(1)), without=SPARSE)
    assert_offline(really(changed), set={f"{FUSION}.{name}": value for name, value in change.items()})
    assert_offline(really(ranker, 14, depths=(6, 15)), set={f"{DENSE}.limit": 6, f"{CUT}.limit": 14})
    method, other = ("cosine+atan:0.5,0.5", WeightedRanker(0.5, 0.5)) if fusion == "rrf" else ("rrf10", RRFRanker(10))
    assert_both(really(other), set={f"{FUSION}.rule": method})


def reranking(**params):
    return Function("ranker", FunctionType.RERANK, [], params=params)


@pytest.mark.parametrize(
    ("collection", "field", "ranker"),
    [
        ("abstracts", "dot", WeightedRanker(0.6, 0.4)),
        ("abstracts", "euclid", WeightedRanker(0.6, 0.4)),
        ("abstracts", "euclid", WeightedRanker(1, 0.1, norm_score=False)),
        ("abstracts", "vector", reranking(reranker="rrf", k=5)),
        ("abstracts", "vector", reranking(reranker="weighted", weights=[0.6, 0.4], norm_score=True)),
        ("named", "vector", RRFRanker()),
    ],
)
def test_other_metrics_rankers_and_keys(client, collection, field, ranker):
    record(searching(client, ranker, collection, {"field": field}), 3)
    requests = [lanes(claim, field=field, depths=(20, 4)) for claim in claims(3)]
    truths = [pairs(client.hybrid_search(collection, each, ranker)[0]) for each in requests]
    assert_offline(truths, set={f"{SPARSE}.limit": 4})


def test_a_deeper_lane_is_replayed_live_and_a_ranker_that_milvus_lacks_only_offline(client):
    record(searching(client, RRFRanker()), 1)
    truth = pairs(client.hybrid_search("abstracts", lanes(*claims(1), depths=(90, 15)), RRFRanker())[0])
    assert_replays([truth], "observed", set={f"{DENSE}.limit": 90}, live=True)
    truth = pairs(client.hybrid_search("abstracts", lanes(*claims(1))[1:], WeightedRanker(0.3))[0])
    assert_replays([truth], "observed", without=DENSE, set={f"{FUSION}.rule": "cosine+atan:0.7,0.3"}, live=True)
    (answer,) = replay("run", set={f"{FUSION}.rule": "zscore"}, live=True).queries
    assert answer.label == "not_replayable" and "Milvus has no such ranker" in answer.reason


def test_the_requests_offset_and_filter_are_not_the_lanes(client):
    options = {"limit": 4, "offset": 3, "filter": "open == true"}
    (trace,) = record(searching(client, RRFRanker(), **options), 1)
    assert outputs(trace)[DENSE] == pairs(
        client.search("abstracts", [embed(*claims(1))], "", 20, anns_field="vector")[0]
    )
    assert outputs(trace)[CUT] == outputs(trace)[FUSION][3:7]
    truth = pairs(client.hybrid_search("abstracts", lanes(*claims(1)), RRFRanker(1), **options)[0])
    assert_replays([truth], "observed", set={f"{FUSION}.constant": 1}, live=True)


def test_each_query_of_a_request_has_its_own_lanes(client):
    def both(query, ranker):
        first, second = client.hybrid_search("abstracts", lanes(query, "cancer cells"), ranker, 5)
        return pairs(first), pairs(second)

    def joined(query, ranker):
        first, second = both(query, ranker)
        return list(dict(first + second).items())

    (trace,) = record(rt.pipeline(name="search")(lambda query: joined(query, RRFRanker())), 1)
    assert (outputs(trace)[CUT], outputs(trace)[f"{CUT}#2"]) == both(*claims(1), RRFRanker())
    assert_replays([joined(*claims(1), RRFRanker(1))], "observed", set={f"{FUSION}.constant": 1}, live=True)


def test_the_async_client_is_recorded_and_changed(client, path):
    @rt.pipeline
    async def search(query):
        async with AsyncMilvusClient(path) as own:
            return (await own.hybrid_search("abstracts", lanes(query), WeightedRanker(0.7, 0.3)))[0]

    def really(*weights):
        return [
            pairs(client.hybrid_search("abstracts", lanes(each), WeightedRanker(*weights))[0]) for each in claims(2)
        ]

    assert [outputs(trace)[CUT] for trace in record(search, 2)] == really(0.7, 0.3)
    assert_replays(really(0.1, 1), "observed", set={f"{FUSION}.weights": [0.1, 1]}, live=True)


def test_id_field_names_the_output_field(client):
    milvus.instrument(id_field="sku")

    @rt.pipeline
    def search(query):
        return [hit["sku"] for hit in client.hybrid_search("abstracts", lanes(query), RRFRanker(), 10, ["sku"])[0]]

    (trace,) = record(search, 1)
    assert [id for id, _ in outputs(trace)[FUSION][:10]] == trace.ranking.ids


def test_production_sends_only_the_applications_request_and_leaves_the_response(client, traces, monkeypatch):
    def run(query):
        return client.hybrid_search("abstracts", lanes(query), WeightedRanker(0.7, 0.3), output_fields=["text"])

    plain = run("cancer")
    for method in ("search", "describe_collection", "list_indexes"):
        monkeypatch.delattr(MilvusClient, method)
    response = rt.pipeline(run)("cancer")
    assert type(response) is type(plain) and list(map(list, response)) == list(map(list, plain))
    assert outputs(traces[0]) == {HYBRID: pairs(plain[0])}


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_share_of_production_searches_has_its_lanes(client, path, traces, asynchronous):
    milvus.instrument(share=1)
    ranker = WeightedRanker(0.7, 0.3)

    async def serve():
        async with AsyncMilvusClient(path) as own:

            @rt.pipeline
            async def search(query):
                return await own.hybrid_search("abstracts", lanes(query), ranker)

            await search("cancer")
            await asyncio.to_thread(rt.flush, 60)

    asyncio.run(serve()) if asynchronous else searching(client, ranker)("cancer")
    rt.flush(60)
    seen = outputs(traces[0])
    assert seen[DENSE] == pairs(client.search("abstracts", [embed("cancer")], "", 20, anns_field="vector")[0])
    assert seen[CUT] == pairs(client.hybrid_search("abstracts", lanes("cancer"), ranker)[0])


@pytest.mark.parametrize("options", [{"group_by_field": "open"}, {"round_decimal": 2}])
def test_a_request_with_another_step_is_left_as_it_was(client, options):
    (trace,) = record(searching(client, RRFRanker(), **options), 1)
    assert not trace.calls
    assert trace.ranking.ids == [id for id, _ in pairs(searching(client, RRFRanker(), **options)(*claims(1)))]


@pytest.mark.parametrize(("collection", "ranker"), [("missing", RRFRanker()), ("abstracts", "rrf")])
def test_the_engines_error_reaches_the_application(client, traces, collection, ranker):
    with pytest.raises(MilvusException):
        searching(client, ranker, collection)("cancer")


@pytest.mark.parametrize("ranker", [RRFRanker(), WeightedRanker(1, 0.1, norm_score=False)], ids=["rrf", "raw"])
def test_the_code_that_suggest_prints_gives_the_predicted_ranking(client, monkeypatch, ranker):
    def pasted(code, claim):
        requests, options = lanes(claim, field="euclid"), {"ranker": ranker}
        if code.startswith("AnnSearchRequest"):
            at = code.endswith(SPARSE)
            own = requests[at].data, requests[at].anns_field, {}
            requests[at] = eval(code.replace("...", "*own"), globals() | {"own": own})
        else:
            options |= eval(f"dict({code.removeprefix('hybrid_search(..., ').removesuffix(')' * ('...' in code))})")
        return pairs(client.hybrid_search("abstracts", requests, **options)[0])

    record(searching(client, ranker, lane_options={"field": "euclid"}), 4)
    codes = {change: code for change, code in suggested(monkeypatch).items() if not change.without}
    deeper = {("milvus_euclid.limit", 20), (f"{SPARSE}.limit", 15)}
    kinds = {
        (code.partition("(")[0], code.endswith(SPARSE)): (change, code)
        for change, code in codes.items()
        if not any(change.values.get(name, 0) > depth for name, depth in deeper)
    }
    assert len(kinds) == 5
    for change, code in kinds.values():
        assert_offline([pasted(code, claim) for claim in claims(4)], set=change.values)


@pytest.mark.parametrize("others", [[], ["cancer cells"]])
def test_a_live_change_is_sent_in_place_of_the_applications_request(client, monkeypatch, others):
    @rt.pipeline
    def search(query):
        response = client.hybrid_search("abstracts", lanes(*others, query), RRFRanker())
        shapes.add((type(response), len(response)))
        return response[-1]

    shapes, sent, handler = set(), [], type(client._get_connection())
    record(search, 1)
    truth = pairs(client.hybrid_search("abstracts", lanes(*claims(1)), RRFRanker(1))[0])
    send = handler.hybrid_search

    def spy(self, name, requests, ranker, *args, **kwargs):
        sent.append(ranker.dict()["params"]["k"])
        return send(self, name, requests, ranker, *args, **kwargs)

    monkeypatch.setattr(handler, "hybrid_search", spy)
    assert_replays([truth], "observed", set={f"{FUSION}.constant": 1}, live=True)
    # Each unchanged run sends one request, and each changed run one for each query.
    assert sent.count(1) == sent.count(60) * (1 + len(others)) and len(shapes) == 1


def test_lanes_of_distances_that_a_replay_leaves_stay_normalised(client):
    def requests(claim):
        return [lanes("cancer", field="euclid")[0], *lanes(claim, field="euclid")]

    ranker = WeightedRanker(0.5, 1, 0.1, norm_score=False)
    record(rt.pipeline(name="search")(lambda query: client.hybrid_search("abstracts", requests(query), ranker)[0]), 1)
    truth = pairs(client.hybrid_search("abstracts", requests(*claims(1))[:2], WeightedRanker(0.5, 1))[0])
    assert_both([truth], without=SPARSE)


def test_an_id_field_that_the_request_does_not_return_is_warned_of(client, traces, caplog):
    milvus.instrument(id_field="sku")
    assert len(searching(client, RRFRanker())("cancer")) == 10
    assert not traces[0].calls and "output_fields" in caplog.text
