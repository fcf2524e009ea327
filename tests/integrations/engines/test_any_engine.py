"""`hybrid_search` as in docs/engines.md, on one SQL query that fuses pgvector with PostgreSQL's full-text search."""

import asyncio
import threading

import psycopg
import pytest

import ranktrace as rt
from ranktrace_integrations.engines import hybrid_search
from tests.integrations.frameworks.library import QUERIES, QUERY, TEXTS, answers, embed, outputs, record, sources
from tests.postgres import postgres  # noqa: F401
from tests.sdk.capture_support import calls, traces  # noqa: F401

DENSE = """select id, -(embedding <#> %(vector)s::vector) as score from docs order by 2 desc, 1 limit %(dense)s"""
WORDS = """select id, ts_rank(words, asked) as score from docs, websearch_to_tsquery('simple', %(query)s) asked
    where words @@ asked order by 2 desc, 1 limit %(words)s"""
HYBRID = f"""select id, sum(1 / (%(k)s::float + rank)) as score from (
    select id, row_number() over (order by score desc, id) as rank from ({DENSE}) dense union all
    select id, row_number() over (order by score desc, id) from ({WORDS}) words
) lanes group by id order by 2 desc, 1 limit %(limit)s"""
FUSION, FEW = rt.rules.RRF(ties="id"), 10


@pytest.fixture(scope="module")
def db(postgres):  # noqa: F811
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute("create extension vector; create table docs (id text, words tsvector, embedding vector)")
        rows = [(id, text, str(embed(text))) for id, text in TEXTS.items()]
        connection.cursor().executemany("insert into docs values (%s, to_tsvector('simple', %s), %s::vector)", rows)
        yield connection


def values(query, **more):
    return {"query": " or ".join(query.split()), "vector": str(embed(query)), **more}


def asked(db, sql, query, dense=20, words=20, k=60, limit=10):
    return db.execute(sql, values(query, dense=dense, words=words, k=k, limit=limit)).fetchall()


def application(db, share=0.0, fusion=FUSION, before_lane=lambda: None):
    def dense(query, depth):
        before_lane()
        return asked(db, DENSE, query, dense=depth)

    top = rt.ops.top_k(10, name="top")
    other = rt.operator("rewrite", name="tidy")(lambda query: query)

    @rt.pipeline
    def search(query):
        query = other(query)
        hits = hybrid_search(
            "pg",
            lambda depths, rule, limit: asked(db, HYBRID, query, **depths, k=rule.constant, limit=limit),
            lanes={"dense": lambda n: dense(query, n), "words": lambda n: asked(db, WORDS, query, words=n)},
            depth=20,
            fusion=fusion,
            limit=10,
            share=share,
        )
        return top(hits)

    return search


def assert_seen(db, trace):
    found = outputs(trace)
    assert (found["pg_dense"], found["pg_words"]) == (asked(db, DENSE, QUERY), asked(db, WORDS, QUERY))
    assert len(found["pg_dense"]) == len(found["pg_words"]) == 20
    assert found["pg_cut"] == found["pg_hybrid"] == asked(db, HYBRID, QUERY)
    assert [id for id, _ in found["pg_fusion"]] == [id for id, _ in asked(db, HYBRID, QUERY, limit=40)]
    assert trace.complete and [call.position for call in trace.calls] == list(range(len(trace.calls)))


CHANGES = [
    ({"without": ["pg_words"]}, {"words": 0}),
    ({"set": {"pg_dense.limit": 5}}, {"dense": 5}),
    ({"set": {"pg_fusion.constant": 1}}, {"k": 1}),
    ({"set": {"pg_cut.limit": 3}}, {"limit": 3}),
]


def test_a_what_if_is_the_query_really_changed_and_one_that_it_ignores_is_refused(db):
    record(application(db), FEW)
    for change, real in CHANGES:
        truth = [[id for id, _ in asked(db, HYBRID, query, **real)] for query in QUERIES[:FEW]]
        without, settings = change.get("without", ()), change.get("set")
        assert answers(*without, set=settings) == [("exact", ids) for ids in truth]
        assert answers(*without, set=settings, live=True) == [("observed", ids) for ids in truth]
    assert {label for label, _ in answers(set={"pg_fusion.weights": [1, 3]}, live=True)} == {"not_replayable"}


def test_in_production_no_lane_is_searched_unasked(db, traces):  # noqa: F811
    searched = []
    assert application(db, before_lane=lambda: searched.append(1))(QUERY) == asked(db, HYBRID, QUERY)
    rt.flush()
    assert (list(calls(traces[0])), searched) == (["tidy", "pg_hybrid", "top"], [])


def test_the_caller_does_not_wait_for_the_lanes_and_the_trace_does(db, traces):  # noqa: F811
    go = threading.Event()
    assert application(db, 1, before_lane=lambda: go.wait(30))(QUERY) == asked(db, HYBRID, QUERY)
    assert not traces
    go.set()
    rt.flush(60)
    assert_seen(db, traces[0])
    fed = {"pg_fusion": ["pg_dense", "pg_words"], "pg_cut": ["pg_fusion"], "top": ["pg_hybrid"], None: ["top"]}
    assert sources(traces[0]) == fed


def test_a_stuck_engine_gets_few_more_searches_and_loses_no_trace(db, traces):  # noqa: F811
    go, searched = threading.Event(), []
    search = application(db, 1, before_lane=lambda: (searched.append(1), go.wait(30)))
    for query in QUERIES[:FEW]:
        search(query)
    rt.flush(0)
    go.set()
    for thread in threading.enumerate():
        if thread.name == "ranktrace-lanes":
            thread.join()
    assert (len(searched), [calls(trace)["pg_hybrid"].hides_lanes for trace in traces]) == (4, [True] * FEW)


def test_lanes_that_do_not_give_the_answer_leave_one_operator_and_are_counted(db, traces):  # noqa: F811
    before = rt.health()["lanes_mismatched"]
    application(db, 1, fusion=rt.rules.RRF(ties="id", weights=[1, 2]))(QUERY)
    rt.flush(60)
    assert (list(calls(traces[0])), rt.health()["lanes_mismatched"] - before) == (["tidy", "pg_hybrid", "top"], 1)


def test_an_async_request_has_its_lanes_searched_on_the_caller_s_loop(db, postgres, traces):  # noqa: F811
    async def serve():
        async with await psycopg.AsyncConnection.connect(postgres) as connection:

            async def run(sql, **more):
                return await (await connection.execute(sql, values(QUERY, **more))).fetchall()

            async def request(depths, fusion, limit):
                return await run(HYBRID, **depths, k=fusion.constant, limit=limit)

            lanes = {"dense": lambda n: run(DENSE, dense=n), "words": lambda n: run(WORDS, words=n)}
            with rt.trace("search", query=QUERY) as search:
                search.output(
                    await hybrid_search("pg", request, lanes=lanes, depth=20, fusion=FUSION, limit=10, share=1)
                )
            assert not traces
            await asyncio.to_thread(rt.flush, 60)

    asyncio.run(serve())
    assert_seen(db, traces[0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_lanes_left_on_closed_loops_do_not_stop_later_ones_from_being_seen(traces):  # noqa: F811
    async def serve(seconds):
        async def request(depths, fusion, limit):
            return ["a"]

        lanes = dict.fromkeys(["one", "two"], lambda depth: asyncio.sleep(seconds, ["a"]))
        with rt.trace("search", query=QUERY) as search:
            search.output(await hybrid_search("db", request, lanes=lanes, depth=5, fusion=FUSION, limit=5, share=1))
        if not seconds:
            await asyncio.to_thread(rt.flush, 60)

    for seconds in [600] * 5 + [0]:
        loop = asyncio.new_event_loop()
        loop.run_until_complete(serve(seconds))
        loop.close()
    assert [calls(trace)["db_hybrid"].hides_lanes for trace in traces] == [True] * 5 + [False]


@pytest.mark.parametrize(
    "bad",
    [{"share": 2}, {"depth": {"other": 5}}, {"fusion": rt.rules.TopK(5)}, {"fusion": rt.rules.RRF(weights=[1, 2])}],
)
def test_bad_input_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        hybrid_search("pg", print, **{"lanes": {"dense": print}, "depth": 5, "fusion": FUSION, "limit": 5, **bad})
