import asyncio

import lancedb
import pyarrow as pa
import pytest
from lancedb.index import FTS
from lancedb.rerankers import LinearCombinationReranker, MRRReranker, Reranker, RRFReranker

import ranktrace as rt
from ranktrace import _health
from ranktrace_integrations import lancedb as integration
from ranktrace_replay import replay
from tests.integrations.engines.claims import (
    COUNT,
    THOROUGH,
    assert_both,
    assert_offline,
    assert_replays,
    claims,
    embed,
    mrr,
    outputs,
    record,
    scifact,
    suggested,
)

VECTOR, FTS_LANE, FUSION, CUT, HYBRID = (f"lancedb_{each}" for each in ("vector", "fts", "fusion", "cut", "hybrid"))
FUSIONS = {
    "rrf": (RRFReranker(), {"constant": 2}, RRFReranker(2)),
    "mrr": (MRRReranker(), {"weights": [0.2, 0.8]}, MRRReranker(0.2, 0.8)),
    "linear": (LinearCombinationReranker(), {"weights": [0.25, 0.75]}, LinearCombinationReranker(0.25)),
}
"""A reranker, a change of its rule, and the reranker that has that change."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("lancedb")
    rows = [row | {"sku": f"s{row['id']}", "year": row["id"] % 3} for row in scifact()[2]]
    lancedb.connect(path).create_table("abstracts", rows).create_index("text", config=FTS())
    return path


@pytest.fixture(scope="module")
def table(folder):
    return lancedb.connect(folder).open_table("abstracts")


@pytest.fixture(autouse=True)
def instrumented(monkeypatch):
    monkeypatch.setattr(_health, "strict", True)
    monkeypatch.setattr(_health, "_warned", set())
    integration.instrument()
    yield
    integration.uninstrument()


def hybrid(table, claim, reranker=None, limit=20, where=None, text=None):
    query = table.search(query_type="hybrid").vector(embed(claim)).text(text or claim).limit(limit)
    query = query.rerank(reranker) if reranker else query
    return query.where(where) if where else query


def pairs(rows, score="_relevance_score"):
    return [(str(row["id"]), row[score]) for row in rows]


def traced(run):
    """Its result, within a pipeline."""
    results = []
    rt.pipeline(name="search")(lambda query: results.append(run(query)))(claims(1)[0])
    return results[0]


@pytest.mark.parametrize("where", [None, "open = true"] if THOROUGH else ["open = true"])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_lanes_and_replays_equal_the_engines_own(table, fusion, where):
    reranker, change, changed = FUSIONS[fusion]

    def alone(query, score):
        return pairs((query.where(where) if where else query).limit(20).to_list(), score)

    def really(reranker, limit=20):
        return [pairs(hybrid(table, claim, reranker, limit, where).to_list()) for claim in claims(COUNT)]

    @rt.pipeline
    def search(query):
        return hybrid(table, query, reranker, 20, where).to_list()

    recorded = list(map(outputs, record(search, COUNT)))
    vector = [alone(table.search(embed(claim)), "_distance") for claim in claims(COUNT)]
    fts = [alone(table.search(claim, query_type="fts"), "_score") for claim in claims(COUNT)]
    assert [(each[VECTOR], each[FTS_LANE], each[CUT]) for each in recorded] == list(
        zip(vector, fts, really(reranker), strict=True)
    )
    assert_offline(vector, without=FTS_LANE)
    assert_offline(fts, without=VECTOR)
    assert_both(really(changed), set={f"{FUSION}.{name}": value for name, value in change.items()})
    linear = "lancedb_linear:0.5,0.5", LinearCombinationReranker(0.5)
    method, other = ("rrf10", RRFReranker(10)) if fusion == "linear" else linear
    assert_offline(really(other), set={f"{FUSION}.rule": method})
    # At another limit, full-text search may order its ties otherwise, so the offline answer is only inferred.
    shallow, truths = {f"{name}.limit": 7 for name in (VECTOR, FTS_LANE, CUT)}, really(reranker, 7)
    tied = [len({score for _, score in hits[:8]}) < len(hits[:8]) for hits in fts]
    assert_replays([None if tie else truth for tie, truth in zip(tied, truths, strict=True)], "inferred", set=shallow)
    if THOROUGH:
        assert_replays(truths, "observed", set=shallow, live=True)


def test_a_deeper_query_is_replayed_live_and_a_reranker_that_lancedb_lacks_only_offline(table):
    record(rt.pipeline(name="search")(lambda query: hybrid(table, query, limit=5).to_list()), 2)
    deeper = {f"{name}.limit": 9 for name in (VECTOR, FTS_LANE, CUT)}
    truths = [pairs(hybrid(table, claim, limit=9).to_list()) for claim in claims(2)]
    assert_replays(truths, "observed", set=deeper, live=True)
    assert_replays([[], []], "observed", without=HYBRID, live=True)
    for each in replay("run", set={f"{FUSION}.weights": [1, 3]}, live=True).queries:
        assert each.label == "not_replayable" and "LanceDB has no such reranker" in each.reason


def test_lanes_that_are_filtered_afterwards_are_not_known_at_another_depth(table):
    def filtered(claim, limit):
        return hybrid(table, claim, limit=limit).where("open = true", prefilter=False).to_list()

    record(rt.pipeline(name="search")(lambda query: filtered(query, 20)), 1)
    change = {f"{name}.limit": 4 for name in (VECTOR, FTS_LANE, CUT)}
    (offline,) = replay("run", set=change).queries
    assert offline.label == "inferred" and VECTOR in offline.reason
    assert_replays([pairs(filtered(*claims(1), 4))], "observed", set=change, live=True)


@pytest.mark.parametrize("ending", ["to_list", "to_pandas", "to_arrow"])
def test_the_response_is_untouched(table, traces, ending):
    def run(query):
        return getattr(hybrid(table, query, RRFReranker(return_score="all")).select(["id", "text"]), ending)()

    assert repr(traced(run)) == repr(run(claims(1)[0]))
    assert list(outputs(traces[0])) == [VECTOR, FTS_LANE, FUSION, CUT, HYBRID]


def test_a_later_page_has_lanes_as_deep_as_its_end(table):
    def page(claim, reranker=None):
        return hybrid(table, claim, reranker, limit=4).offset(6).to_list()

    (trace,) = record(rt.pipeline(name="search")(lambda query: page(query)), 1)
    (claim,) = claims(1)
    assert outputs(trace)[VECTOR] == pairs(table.search(embed(claim)).limit(10).to_list(), "_distance")
    assert outputs(trace)[CUT] == outputs(trace)[FUSION][6:10] == pairs(page(claim))
    assert_replays([pairs(page(claim, RRFReranker(1)))], "observed", set={f"{FUSION}.constant": 1}, live=True)


def test_an_async_query_is_recorded_and_changed(folder, table):
    @rt.pipeline
    async def search(query):
        opened = await (await lancedb.connect_async(folder)).open_table("abstracts")
        return await opened.query().nearest_to(embed(query)).nearest_to_text(query).limit(8).to_list()

    def really(reranker, limit):
        return [pairs(hybrid(table, claim, reranker, limit).to_list()) for claim in claims(2)]

    assert [outputs(trace)[CUT] for trace in record(search, 2)] == really(None, 8)
    change = {f"{FUSION}.constant": 1} | {f"{name}.limit": 12 for name in (VECTOR, FTS_LANE, CUT)}
    assert_replays(really(RRFReranker(1), 12), "observed", set=change, live=True)


def test_an_async_stream_is_left_for_the_application(folder, table, traces):
    @rt.pipeline
    async def search(query):
        opened = await (await lancedb.connect_async(folder)).open_table("abstracts")
        batches = await opened.query().nearest_to_text(query).nearest_to(embed(query)).offset(2).to_batches()
        return [row async for batch in batches for row in batch.to_pylist()]

    (claim,) = claims(1)
    expected = pairs(hybrid(table, claim, limit=10).offset(2).to_list())
    assert pairs(asyncio.run(search(claim))) == outputs(traces[0])[CUT] == expected


@pytest.mark.parametrize(("where", "found"), [(None, 20), ("id < 0", 0)])
def test_lanes_may_be_empty(table, traces, where, found):
    traced(lambda query: hybrid(table, query, LinearCombinationReranker(), where=where, text="zzzz").to_list())
    assert [len(outputs(traces[0])[name]) for name in (VECTOR, FTS_LANE, CUT)] == [found, 0, found]


class Shortest(Reranker):
    def __init__(self, top_n=None):
        super().__init__()
        self.top_n = top_n

    def rerank_hybrid(self, query, vector_results, fts_results):
        rows = self.merge_results(vector_results, fts_results)
        scores = pa.array([1 / len(text) for text in rows["text"].to_pylist()], pa.float32())
        rows = rows.append_column("_relevance_score", scores).sort_by([("_relevance_score", "descending")])
        return rows.slice(0, self.top_n)


@pytest.mark.parametrize("reranker", [Shortest(), LinearCombinationReranker(fill=0.5)], ids=["own", "fill"])
def test_a_reranker_without_a_rule_shows_all_that_it_scored_and_is_replayed_live(table, reranker):
    (trace,) = record(rt.pipeline(name="search")(lambda query: hybrid(table, query, reranker).to_list()), 1)
    seen, (claim,) = outputs(trace), claims(1)
    assert dict(seen["lancedb_rescore"]).keys() == dict(seen[VECTOR] + seen[FTS_LANE]).keys()
    assert seen["lancedb_rescore"][:20] == pairs(hybrid(table, claim, reranker).to_list())
    assert replay("run", without=FTS_LANE).queries[0].label != "exact"
    truth = pairs(hybrid(table, claim, reranker, text="zzzz").to_list())
    assert_replays([truth], "observed", without=FTS_LANE, live=True)


def test_rows_without_an_id_column_are_named_as_the_application_sees_them(table, traces):
    rt.pipeline(name="search")(lambda query: hybrid(table, query).select(["text"]).to_list())(claims(1)[0])
    assert outputs(traces[0])[CUT] == list(zip(traces[0].ranking.ids, traces[0].ranking.scores, strict=True))


def test_id_field_names_the_column(table, traces):
    integration.instrument(id_field="sku")
    rows = traced(lambda query: hybrid(table, query).select(["sku"]).to_list())
    assert outputs(traces[0])[CUT] == [(row["sku"], row["_relevance_score"]) for row in rows]


@pytest.mark.parametrize("id_field", [None, "year"])
def test_rows_that_no_id_tells_apart_leave_the_lanes_unseen(table, traces, caplog, id_field):
    integration.instrument(id_field=id_field)
    assert len(traced(lambda query: hybrid(table, query).select(["year"]).to_list())) == 20
    assert list(outputs(traces[0])) == [HYBRID]
    assert "id_field" in caplog.text


def test_the_engines_error_reaches_the_application(table, traces):
    with pytest.raises(Exception, match="no_such_column") as plain:
        hybrid(table, "cell", where="no_such_column = 1").to_list()
    with pytest.raises(plain.type, match="no_such_column"):
        traced(lambda query: hybrid(table, query, where="no_such_column = 1").to_list())


def test_a_query_within_an_operator_is_replayed_through_what_follows(table):
    @rt.operator("retrieve")
    def find(query):
        return hybrid(table, query).to_pandas()

    @rt.pipeline
    def search(query):
        return find(query)[:5]

    record(search, 2)
    truths = [pairs(table.search(claim, query_type="fts").limit(20).to_list(), "_score")[:5] for claim in claims(2)]
    assert_both(truths, without=VECTOR)


def test_what_a_reranker_leaves_out_is_dropped_by_it_and_no_fusion_is_suggested_in_its_place(table, monkeypatch):
    (trace,) = record(rt.pipeline(name="search")(lambda query: hybrid(table, query, Shortest(3)).to_list()), 1)
    seen = outputs(trace)
    assert dict(seen[FUSION]).keys() == dict(seen[VECTOR] + seen[FTS_LANE]).keys()
    assert seen["lancedb_rescore"] == pairs(hybrid(table, *claims(1), Shortest(3)).to_list())
    record(rt.pipeline(name="search")(lambda query: hybrid(table, query, Shortest(3)).to_list()), 4)
    assert {name for change in suggested(monkeypatch) for name in change.operators} == {VECTOR, FTS_LANE}


def test_the_code_that_suggest_prints_gives_the_predicted_ranking(table, monkeypatch):
    def query(claim):
        return hybrid(table, claim, limit=10).rerank(MRRReranker(0.1, 0.9), normalize="rank")

    def pasted(code, claim):
        names = {"table": table, "text": claim, "vector": embed(claim), "query": query(claim)}
        rows = eval(f"query{code}" if code.startswith(".") else code, globals() | names).limit(10).to_list()
        return [(str(row["id"]), None) for row in rows]

    record(rt.pipeline(name="search")(lambda text: query(text).to_list()), 4)
    codes = list(suggested(monkeypatch).items())
    assert len(codes) == 16
    for change, code in codes if THOROUGH else codes[:2] + codes[3::6]:
        truths = [pasted(code, claim) for claim in claims(4)]
        asked = {"without": change.without, "set": change.values}
        offline = replay("run", **asked).queries
        assert_replays(truths, "observed", live=True, **asked)
        for answer, truth in zip(offline, truths, strict=True):
            assert answer.low - 1e-9 <= mrr(answer.query_id, truth) <= answer.high + 1e-9
    assert "LinearCombinationReranker" in code


@pytest.mark.parametrize(
    "lacking", [None, "AsyncHybridQuery._execute_batches", "LanceHybridQueryBuilder._combine_hybrid_results"]
)
def test_an_older_version_or_one_that_lacks_a_private_method_is_left_alone(monkeypatch, caplog, lacking):
    integration.uninstrument()
    if lacking:
        monkeypatch.delattr(f"lancedb.query.{lacking}")
    else:
        monkeypatch.setattr(lancedb, "__version__", "0.41.0")
    classes = lancedb.query.LanceHybridQueryBuilder, lancedb.query.AsyncHybridQuery
    before = [dict(vars(each)) for each in classes]
    integration.instrument()
    assert [dict(vars(each)) for each in classes] == before
    assert f"lancedb {lancedb.__version__}" in caplog.text


def test_the_code_around_a_query_is_read(table):
    @rt.pipeline(name="search")
    def plain(query):
        return hybrid(table, query, RRFReranker(2), 5).to_list()

    @rt.pipeline(name="search")
    def filtered(query):
        return [row for row in hybrid(table, query, RRFReranker(2), 5).to_list() if row["_relevance_score"] > 0.05]

    change = {"set": {f"{FUSION}.constant": 60}}
    record(plain, 3)
    assert_replays(
        [pairs(hybrid(table, claim, limit=5).to_list()) for claim in claims(3)], "exact", "bounded", **change
    )
    record(filtered, 3)
    assert_replays([[]] * 3, "inferred", **change)
