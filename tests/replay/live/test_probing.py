"""The oracle is the index itself, and the pipeline's own code called by hand with the change."""

import asyncio
import functools
import random
from itertools import islice
from pathlib import Path

import pytest

import ranktrace as rt
from ranktrace_cli.mcp_tools import Tools
from ranktrace_cli.project import Project
from ranktrace_collector import Selection, open_store
from ranktrace_collector.queries import learned_revision
from ranktrace_evaluation import InputError, evaluate
from ranktrace_replay import Code, explain_live
from ranktrace_replay.change import parse_settings
from tests.evaluation.commands import cli, cli_json
from tests.sdk.delivery_support import fresh_sdk  # noqa: F401

IDS = [f"doc-{n}" for n in range(337)]


def ranked(query, lane="a"):
    order = random.Random(f"{lane}:{query}").sample(IDS, len(IDS))
    return [(id, 1 - rank / 400) for rank, id in enumerate(order)]


def at(rank, lane="a"):
    return ranked("q", lane)[rank - 1][0]


def probed(pipeline, doc, **options):
    return explain_live(query="q", doc=doc, code=Code(callable=pipeline), **options)


def lanes(result):
    return [(each.operator, each.rank, each.searched, each.ending) for each in result.probe]


def favouring(doc, calls=None):
    @rt.operator("rerank")
    def rerank(query, hits):
        (calls if calls is not None else []).append(len(hits))
        return sorted(((id, 9.0 if id == doc else score) for id, score in hits), key=lambda hit: -hit[1])

    return rerank


@rt.operator("retrieve")
def dense(query, k=10):
    return ranked(query)[:k]


@rt.operator("retrieve")
def bm25(query, k=10):
    return ranked(query, "b")[:k]


@rt.operator("select")
def top(hits, n=5):
    return hits[:n]


def knn(query, k=10, num_candidates=20):
    if num_candidates < k:
        raise ValueError("num_candidates cannot be less than k")
    return ranked(query)[:k]


async def awaited(query, *, topK=10):
    await asyncio.sleep(0)
    return ranked(query)[:topK]


def streamed(query, size=10):
    yield from ranked(query)[:size]


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "settings"),
    [
        (lambda query, n_results=10: ranked(query)[:n_results], (), {}, ["lane.n_results=37"]),
        (lambda query, limit: ranked(query)[:limit], (10,), {}, ["lane.limit=37"]),
        (lambda query, **options: ranked(query)[: options["top_k"]], (), {"top_k": 10}, ["lane.top_k=37"]),
        (lambda query, k=None: ranked(query)[: k or 10], (), {}, ["lane.k=37"]),
        (lambda query, tenant_id=10, wieviele=10: ranked(query)[:wieviele], (), {}, ["lane.wieviele=37"]),
        (lambda query, k=5: ranked(query)[: 2 * k], (), {}, ["lane.k=19"]),
        (lambda query, body: ranked(query)[: body["size"]], ({"size": 10},), {}, ['lane.body={"size":37}']),
        (knn, (), {}, ["lane.k=37", "lane.num_candidates=37"]),
        (knn, (10, 500), {}, ["lane.k=37"]),
        (awaited, (), {}, ["lane.topK=37"]),
        (lambda query, k=10: [hit for hit in ranked(query)[: k // 10] if hit[1] < 0.92], (), {}, ["lane.k=370"]),
        (streamed, (), {}, ["lane.size=37"]),
        (
            lambda query, k=10, score_threshold=0.95: [hit for hit in ranked(query) if hit[1] >= score_threshold][:k],
            (),
            {},
            ["lane.k=37", "lane.score_threshold=0.909"],
        ),
    ],
)
def test_a_depth_is_found_however_it_is_named_and_passed(function, args, kwargs, settings):
    lane, rerank = rt.operator("retrieve", name="lane")(function), favouring(at(37))

    async def later(query):
        return top(rerank(query, await lane(query)))

    def search(query):
        return top(rerank(query, list(lane(query, *args, **kwargs))))

    result = probed(later if function is awaited else search, at(37))
    assert result.probe[0].rank == (4 if settings == ["lane.k=370"] else 37)
    assert result.documents[0].presence.state == "indexed"
    assert (list(result.remedy.flags[1::2]), result.remedy.rank, result.remedy.delivered) == (settings, 1, True)
    assert result.trace is None and not Path(".ranktrace").exists()


def paged(query, page=3, size=10):
    if page < 1:
        raise ValueError("pages start at 1")
    return ranked(query)[(page - 1) * size : page * size]


@pytest.mark.parametrize(
    ("function", "setting"),
    [
        (paged, "lane.page=1"),
        (lambda query, page=1, per_page=10: ranked(query)[page * per_page :][:per_page], "lane.page=0"),
        (lambda query, start=20, rows=10: ranked(query)[start : start + rows], "lane.start=0"),
        (lambda query, from_=5, size=10: ranked(query)[from_:][:size], "lane.from_=0"),
    ],
)
def test_a_later_page_is_searched_from_the_first(function, setting):
    lane = rt.operator("retrieve", name="lane")(function)
    assert probed(lambda query: lane(query), at(137)).probe[0].rank == 137
    result = probed(lambda query: lane(query), at(2))
    assert (result.probe[0].rank, result.remedy.flags, result.remedy.rank) == (2, ("--set", setting), 2)


@pytest.mark.parametrize(
    ("function", "rank"),
    [
        (lambda query, page=1, size=10: paged(query, page, size), 37),
        (lambda query, k=10: ranked(query)[:k][::-1], 37),
        (lambda query, k=10, start=1: [hit for n, hit in enumerate(ranked(query)) if n != 4 or not start][:k], 36),
    ],
)
def test_a_rank_is_counted_from_the_best_that_the_lane_would_give(function, rank):
    lane = rt.operator("retrieve", name="lane")(function)
    assert probed(lambda query: lane(query), at(37)).probe[0].rank == rank


def refusing(query, k=10):
    if k > 250:
        raise ValueError("k is at most 250")
    return ranked(query)[:k]


@pytest.mark.parametrize(
    ("function", "searched", "ending", "state"),
    [
        (lambda query: ranked(query)[:10], 10, "fixed", "unknown"),
        (lambda query, k=10: ranked(query)[:10], 10, "capped", "unknown"),
        (lambda query, k=10: ranked(query)[: min(k, 64)], 64, "capped", "unknown"),
        (refusing, 250, "capped", "unknown"),
        (lambda query, k=10: ranked(query)[:k] if k <= 200 else [], 200, "capped", "unknown"),
        (lambda query, k=10: ranked(query)[: 23 * len(query)][:k], 23, "ran_out", "unknown"),
        (lambda query, k=10: ranked(query)[:k], 337, "whole_index", "not_indexed"),
        (lambda query, k=10: ranked(query)[:k] + [("-1", -3.4e38)] * (k - 337), 337, "whole_index", "not_indexed"),
        (lambda query, k=10, offset=30: ranked(query)[offset:][:k], 337, "whole_index", "not_indexed"),
        (lambda query, k=10: [f"x{n}" for n in range(k)], 10_000, "depth", "unknown"),
    ],
)
def test_searched_is_what_the_lane_returned_and_only_a_whole_index_shows_absence(function, searched, ending, state):
    lane, sizes = rt.operator("retrieve", name="lane")(function), []
    rerank = rt.operator("rerank", name="rerank")(lambda query, hits: sizes.append(len(hits)) or hits[::-1])
    result = probed(lambda query: rerank(query, lane(query)), "handbook")
    assert lanes(result) == [("lane", None, searched, ending)] and result.remedy is None
    assert result.documents[0].presence.state == state and set(sizes) == {10}


def test_a_generator_that_is_not_read_further_is_not_called_capped():
    lane = rt.operator("retrieve", name="lane")(streamed)
    assert lanes(probed(lambda query: list(islice(lane(query), 5)), at(30))) == [("lane", None, 5, "fixed")]


def test_lanes_inside_an_operator_and_in_threads():
    fuse, rerank = rt.ops.rrf(), favouring(at(30))

    @rt.operator("retrieve")
    async def both(query, k=10):
        return fuse(*await asyncio.gather(asyncio.to_thread(dense, query, k), asyncio.to_thread(bm25, query, k)))

    async def search(query):
        return top(rerank(query, await both(query)))

    result = probed(search, at(30))
    assert {each.operator for each in result.probe} == {"dense", "bm25"}
    assert result.remedy.flags == ("--set", "dense.k=30")


def test_an_agent_gets_the_same():
    Path("probed_app.py").write_text(APP)
    result = Tools(Project(Path.cwd()), "store.duckdb").explain_live("probed_app.py:search", "tea-6", query="tea")
    assert (result["probe"][0]["rank"], result["remedy"]["flags"]) == (7, ["--set", "find.limit=7"])


def test_a_typo_of_a_deep_document_is_offered():
    presence = probed(lambda query: dense(query), at(200).upper()).documents[0].presence
    assert (presence.state, presence.near[0].id) == ("misspelled", at(200))


def hybrid(doc, *, dense_k=10, bm25_k=10, limit=12, min_score=0.0145, n=5):
    @rt.operator("fuse")
    def fuse(a, b, k=60, limit=limit):
        scores = {}
        for lane in (a, b):
            for rank, (id, _) in enumerate(lane, 1):
                scores[id] = scores.get(id, 0) + 1 / (k + rank)
        return sorted(scores.items(), key=lambda hit: -hit[1])[:limit]

    @rt.operator("filter")
    def floor(hits, min_score=min_score):
        return [hit for hit in hits if hit[1] >= min_score]

    rerank = favouring(doc)
    return lambda query: top(rerank(query, floor(fuse(dense(query, dense_k), bm25(query, k=bm25_k)))), n)


@pytest.mark.parametrize("rank", [11, 23, 60, 150])
def test_the_change_delivers_and_no_less_of_it_does(rank):
    doc = at(rank)
    result = probed(hybrid(doc), doc)
    other = [id for id, _ in ranked("q", "b")].index(doc) + 1
    assert [(each.operator, each.rank) for each in result.probe] == [("dense", rank), ("bm25", other)]
    names = {"dense.k": "dense_k", "bm25.k": "bm25_k", "fuse.limit": "limit", "floor.min_score": "min_score"}
    values = {names[name]: value for name, value in parse_settings(result.remedy.flags[1::2]).items()}
    assert hybrid(doc, **values)("q")[result.remedy.rank - 1][0] == doc
    for name, value in values.items():
        assert doc not in dict(hybrid(doc, **values | {name: value - 1 if type(value) is int else value * 1.02})("q"))


def test_a_run_is_probed_without_a_trace_left_and_replay_takes_the_flags():
    doc = at(23)
    dataset = [{"id": text, "text": text, "relevant_doc_ids": [doc]} for text in ("q", "r", "s")]
    run = evaluate(hybrid(doc), dataset=dataset).run

    def stored():
        with open_store(None) as store:
            return learned_revision(store), store.summaries(Selection(), 0)[0]

    before = stored()
    result = cli_json("explain", run, "--query", "q", "--doc", doc, "--live")
    assert stored() == before and result["notes"] == []
    assert {key: result["probe"][0][key] for key in ("operator", "rank", "searched")} == {
        "operator": "dense",
        "rank": 23,
        "searched": 100,
    }
    replayed = cli_json("replay", run, "--query", "q", "--live", *result["remedy"]["flags"])
    assert replayed["queries"][0]["ranking"][result["remedy"]["rank"] - 1] == doc
    assert f"ranktrace replay {run} --set" in cli("explain", run, "--query", "q", "--doc", doc, "--live").stdout


@pytest.mark.parametrize("required", [False, True])
def test_a_filter_that_keeps_it_out_is_named_and_a_required_one_is_not_lifted(required):
    acl = rt.operator("filter", name="acl", required=required)(lambda hits: [h for h in hits if h[0] != at(15)])
    rerank = favouring(at(15))
    remedy = probed(lambda query: top(rerank(query, acl(dense(query)))), at(15)).remedy
    assert (remedy.kept_out_by, remedy.delivered) == ("acl", not required)
    assert remedy.flags == (None if required else ("--without", "acl", "--set", "dense.k=15"))


def test_an_untraced_slice_is_named():
    remedy = probed(lambda query: top(dense(query)[:8]), at(15)).remedy
    assert (remedy.flags, remedy.kept_out_by) == (None, "untraced")


def test_a_document_that_only_ranks_low_is_not_called_delivered():
    remedy = probed(lambda query: top(dense(query)), at(40)).remedy
    assert (remedy.flags[1::2], remedy.rank, remedy.delivered) == (("dense.k=40", "top.n=40"), 40, False)
    assert remedy.kept_out_by == "dense"
    assert probed(lambda query: top(dense(query)), at(7)).remedy.flags == ("--set", "top.n=7")
    assert probed(lambda query: top(dense(query)), at(2)).remedy.flags == ()


def test_a_reranker_that_buries_it_is_named():
    bury = rt.operator("rerank", name="bury")(lambda query, hits: hits[::-1])
    remedy = probed(lambda query: top(bury(query, dense(query, 50))), at(3)).remedy
    assert (remedy.flags, remedy.kept_out_by, remedy.rank) == (("--without", "bury"), "bury", 3)


def test_ready_operators_and_a_lane_that_is_called_twice():
    doc = ranked("q again")[29][0]
    fuse, floor, cut = rt.ops.rrf(k=15), rt.ops.threshold(0.015), rt.ops.top_k(5)
    rerank = favouring(doc)
    result = probed(lambda query: cut(rerank(query, floor(fuse(dense(query), dense(f"{query} again"))))), doc)
    first = [id for id, _ in ranked("q")].index(doc) + 1
    assert [(each.operator, each.rank) for each in result.probe] == [("dense", first), ("dense#2", 30)]
    assert result.remedy.delivered and "--without" not in result.remedy.flags


@pytest.mark.usefixtures("fresh_sdk")
@pytest.mark.parametrize("key", [None, "a secret key of some length"])
def test_a_document_is_found_by_its_chunks_and_under_a_hash(key):
    @rt.operator("retrieve")
    def chunks(query, k=10):
        return [{"id": f"c{id}", "parent_id": id, "score": score} for id, score in ranked(query)[:k]]

    rt.configure(redact=rt.Redaction(id_key=key))
    result = probed(lambda query: top(chunks(query), 50), at(12), k=20)
    assert lanes(result) == [("chunks", 12, 100, "found")] and result.remedy.flags == ("--set", "chunks.k=12")
    assert result.documents[0].cause == "never_retrieved"


def test_caches_do_not_hide_the_depth():
    lane = rt.operator("retrieve", name="lane")(lambda query, k=10: ranked(query)[:k])
    rerank = favouring(at(30))
    cached = functools.cache(lambda query: top(rerank(query, lane(query))))
    before = cached("q")
    assert probed(lambda query: cached(query), at(30)).remedy.flags == ("--set", "lane.k=30")
    assert cached("q") == before


@pytest.mark.parametrize("prompt", [False, True])
def test_answers_are_not_generated(prompt):
    called, rerank = [], favouring(at(30))
    answer = rt.operator("generate", name="answer")(lambda query, context: called.append(query) or "text")

    def search(query):
        hits = top(rerank(query, dense(query)))
        return answer(query, " ".join(id for id, _ in hits) if prompt else hits)

    result = probed(search, at(30))
    assert not called and result.probe[0].rank == 30
    assert result.remedy.flags == ("--set", "dense.k=30")


def test_side_effects_are_not_run():
    called = []
    log = rt.operator("select", name="log", side_effects=True)(lambda hits: called.append(hits) or hits)
    result = probed(lambda query: log(dense(query)), at(30))
    assert not called and result.probe[0].rank == 30 and result.remedy.flags is None


APP = """
import ranktrace as rt

@rt.operator("retrieve")
def find(query, limit=3):
    print("searching")
    return [f"{query}-{n}" for n in range(50)][:limit]

@rt.pipeline
def search(query):
    return find(query)
"""


def test_the_command_takes_a_text_or_a_trace():
    Path("probed_app.py").write_text(APP)
    code = ["--callable", "probed_app.py:search", "--doc", "tea-6"]
    assert "--set find.limit=7" in cli("explain", "--query", "tea", *code).stdout
    assert not Path(".ranktrace").exists()
    evaluate("probed_app.py:search", dataset=[{"id": "1", "text": "tea", "relevant_doc_ids": ["tea-0"]}])
    trace = cli_json("traces")["traces"][0]["id"]
    assert cli_json("explain", "--trace", trace, "--live", *code)["probe"][0]["rank"] == 7


@pytest.mark.parametrize("options", [{"query": "q", "doc": "d"}, {"run": "r", "query": "q"}, {"doc": "d", "depth": 0}])
def test_bad_input(options):
    with pytest.raises(InputError, match=r"--callable|--doc|--depth"):
        explain_live(**options)


def answering(answered, sources):
    find = rt.operator("retrieve", name="find")(lambda query, k=5: ranked(query)[:k])

    @rt.operator("generate")
    def write(query, hits):
        answered.append(query)
        return "An answer."

    def search(query):
        hits = find(query)
        return {"answer": write(query, hits), "sources": sources(hits)}

    return evaluate(search, dataset=[{"id": "1", "text": "q", "relevant_doc_ids": [at(8)]}]).run


def ids_of(hits):
    return [id for id, _ in hits]


def test_stopping_before_the_ranking_is_made_is_no_drift():
    answered = []
    result = explain_live(answering(answered, ids_of), "1", doc=at(8))
    [note] = result.notes
    assert ("--generate" in note, answered, result.probe[0].rank) == (True, ["q"], 8)
