"""The pages over HTTP: refusals, several stores, and what live replays leave behind."""

import html
import re
import subprocess
import sys

import pytest

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_replay import attribute, replay, suggest
from tests.dashboard.pipelines import MARKUP
from tests.replay import doubted, recorded_scores
from tests.replay.toy import lane, noise
from tests.support import labelled

BROWSER = {"Accept": "text/html"}


def text(response):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


@pytest.mark.parametrize(
    ("path", "status", "help"),
    [
        ("/runs/dem", 404, "The runs, newest first: demo-widened, demo"),
        ("/traces/abc", 404, "An id is 32 hex digits"),
        (f"/traces/{'f' * 32}", 404, "may have been pruned"),
        ("/document?run=demo&id=nowhere", 404, "No operator of demo returned"),
        ("/compare?baseline=demo&candidate=demo&query=q0000", 404, "Its queries: q1"),
        ("/production?service=other", 404, "The pipelines: demo-wiki/wiki_search"),
        ("/production?db=other", 404, "The stores: traces.duckdb"),
        ("/nowhere", 404, "There is nothing at /nowhere"),
        ("/runs/demo/queries?page=0", 400, "page is not valid"),
        ("/runs/demo?reference=90", 400, "from 0 to 1"),
        ("/what-if", 400, "either a run or a trace"),
        ("/what-if?run=demo&without=mrege", 400, "merge"),
        ("/what-if?run=demo&set=merge.k=-3", 400, "merge"),
        ("/what-if?run=demo&metric=ndgc", 400, "ndgc"),
    ],
)
def test_a_wrong_address_gets_a_page_that_helps(demo, path, status, help):
    response = demo.get(path, headers=BROWSER)
    assert response.status_code == status
    said = re.search(r'role="alert">.*', response.text)
    assert help in (re.sub("</?code>", "", said[0]) if said else text(response).replace("'", ""))
    assert "default-src 'none'" in response.headers["content-security-policy"]


def test_a_refusal_repeats_markup_as_text(demo):
    response = demo.get("/document", params={"id": MARKUP}, headers=BROWSER)
    assert response.status_code == 404 and "<img" not in response.text and "&lt;img" in response.text


def test_every_kind_of_link_leads_to_a_page(demo, odd):
    for server in (demo, odd):
        seen, waiting = set(), ["/"]
        while waiting:
            response = server.get(address := waiting.pop(), headers=BROWSER, follow_redirects=True)
            assert response.status_code == 200, address
            assert "unsafe" not in response.headers["content-security-policy"]
            for link in map(html.unescape, re.findall(r'<a [^>]*href="(/(?!openapi)[^"]*)"', response.text)):
                kind = re.sub(r"/[0-9a-f]{12,}|(?<!pipeline)=[^&]*", "", link)
                if kind not in seen:
                    seen.add(kind)
                    waiting.append(link)
        assert {"/runs", "/runs/queries", "/traces", "/what-if?trace", "/compare?baseline&candidate"} <= seen


def test_a_what_if_on_one_live_search_says_how_its_top_changes(demo):
    trace = next(
        each["id"]
        for each in demo.api("/searches")["traces"]
        if len(demo.api(f"/traces/{each['id']}")["ranking"]) == 10
    )
    for change, sentence in [
        ("top.k=7", "the top 10 probably gains 0 documents and loses 3, if top keeps the first k"),
        ("top.k=12", "the top 10 probably stays as it is, if top keeps the first k"),
        ("bm25.k=100", "what this search would return is unknown."),
    ]:
        assert f"With {change}, {sentence}" in text(demo.get("/what-if", params={"trace": trace, "set": change}))


def test_a_what_if_on_a_run_without_labels_says_how_its_top_changes(serve, tmp_path):
    server, first, top = serve(tmp_path / "raw.duckdb"), lane("first", noise), rt.ops.top_k(10, name="top")
    run = evaluate(lambda q: top(first(q)), dataset=[{"id": "q", "text": "a"}], include_unjudged=True, db=server.db).run
    shown = text(server.get("/what-if", params={"run": run, "set": "top.k=5"}).raise_for_status())
    assert "50.0% of the top 10 stays" in shown and "0.0000" not in shown


def test_the_search_box_goes_straight_to_a_run_or_a_trace(demo):
    trace, run = demo.tour["example"]["trace"], demo.tour["before"]["run"]
    found = [demo.get("/find", params={"q": q}).headers["location"] for q in ("demo", f" {trace.upper()}")]
    assert found == [f"/runs/{run}", f"/traces/{trace}"]


def test_the_lines_on_an_empty_home_page_send_a_first_trace(serve, tmp_path):
    server = serve(tmp_path / "new.duckdb")
    lines = html.unescape(re.search(r"<code>(import ranktrace.*?)</code>", server.get("/").text, re.S)[1])
    subprocess.run([sys.executable, "-c", lines], check=True, timeout=120)
    assert "0 runs and 1 production search" in text(server.get("/"))
    assert "my first trace" in text(server.get("/production"))


def test_real_data_shows_the_command_for_a_live_replay_and_then_its_result(serve, tmp_path):
    server = serve(tmp_path / "real.duckdb")
    search = f"{recorded_scores.__name__}:search"
    run = evaluate(search, dataset=labelled("hotpotqa-scores"), limit=12, db=server.db).run
    recorded_scores.scored.clear()
    asked = {"run": run, "without": "dense"}
    before = text(server.get("/what-if", params=asked))
    assert "bounded" in before and f"ranktrace replay {run} --without dense --live --db {server.db}" in before
    assert not recorded_scores.scored, "the server ran the pipeline's code"

    live = replay(run, without="dense", live=True, db=server.db)
    attribution = attribute(run, db=server.db)
    after = text(server.get("/what-if", params=asked))
    assert "--without dense --live" not in after and f"After {live.effects[0].low:.4f}" in after
    assert attribution.summary in after


def test_a_read_token_guards_the_pages_and_the_api(serve, tmp_path):
    server = serve(tmp_path / "guarded.duckdb", read_token="for reading")
    assert [server.get(path).status_code for path in ("/", "/api/v1/runs")] == [401, 401]
    assert server.get("/", auth=("anyone", "for reading")).status_code == 200


def test_a_delivered_document_shows_its_rank_in_each_lane_that_found_it(demo):
    trace = demo.api(f"/runs/{demo.api('/runs')['runs'][0]['run']}/queries")["items"][0]["trace"]
    explained = demo.api(f"/traces/{trace}")
    lanes = [each for each in explained["operators"] if each["kind"] == "retrieve"]
    expected = [
        (lane["label"], str(found["rank"]))
        for delivered in explained["ranking"]
        for lane in lanes
        for found in lane["output"]
        if found["id"] == delivered["id"]
    ]
    table = demo.get(f"/traces/{trace}").text.partition('id="delivered"')[2].partition("</table>")[0]
    assert re.findall(r"<span>(\w+) <b>#(\d+)</b></span>", table) == expected != []


def test_a_rewrite_stands_under_the_query(serve, tmp_path):
    server, first = serve(tmp_path / "rewrite.duckdb"), lane("first", noise)
    spell = rt.operator("rewrite", name="spell")(lambda query: "colour <b>")
    queries = [{"id": "q", "text": "color", "relevant_doc_ids": ["d1"]}]
    run = evaluate(lambda query: first(spell(query)), dataset=queries, db=server.db).run
    page = server.get(f"/traces/{server.api(f'/runs/{run}/queries')['items'][0]['trace']}")
    assert "color spell wrote colour <b>" in text(page) and text(page).count("spell wrote") == 1


def test_a_drifted_result_is_marked_and_is_never_the_headline(serve, tmp_path):
    server, moved = serve(tmp_path / "drift.duckdb"), set()
    first, top = lane("first", lambda query, n: (query in moved) - n), rt.ops.top_k(10, name="top")
    rerank = rt.ops.rescore(lambda query, hits: [hit[0] == "d12" for hit in hits], name="rerank")
    queries = [{"id": f"q{n}", "text": f"q{n}", "relevant_doc_ids": ["d12"]} for n in range(20)]
    run = evaluate(lambda query: rerank(query, top(first(query))), dataset=queries, db=server.db).run

    def shown():
        page = server.get("/what-if", params={"run": run, "without": "top", "callable": "app:search"})
        return re.search(r"<h1>(.*?)</h1>", page.raise_for_status().text)[1], text(page)

    bounded, _ = shown()
    moved.update(query["text"] for query in queries)
    drifted = replay(run, without="top", live=True, db=server.db)
    suggest(run, live=True, db=server.db)
    headline, page = shown()
    assert headline == bounded and drifted.summary in page and "--without top --live" in page
    assert "so no change is confirmed" in page and "; confirmed" not in page and "observed" not in page

    moved.clear()
    steady = suggest(run, live=True, db=server.db)
    moved.add("q1")
    suggest(run, live=True, db=server.db)
    assert "; confirmed" in shown()[1] and server.api(f"/runs/{run}/suggestions")["summary"] == steady.summary


def test_the_what_if_page_takes_another_method_of_fusion(demo):
    run = demo.tour["before"]["run"]
    assert re.search(r'data-parameter="merge.rule"[^>]*placeholder="rrf', demo.get(f"/what-if?run={run}").text)
    page = demo.get("/what-if", params={"run": run, "set": "merge.rule=zscore:1,2,1"}).raise_for_status()
    assert "With merge.rule=zscore:1,2,1, ndcg@10 " in text(page) and 'value="zscore:1,2,1"' in page.text
    refused = demo.get("/what-if", params={"run": run, "set": "merge.rule=zscore:1,2"})
    assert refused.status_code == 400 and "It fuses 3 lanes" in text(refused)


def test_an_inferred_answer_is_shown_as_probable_until_a_live_one_is_stored(serve, tmp_path):
    server = serve(tmp_path / "inferred.duckdb")
    queries = [{"id": f"q{n}", "text": f"q{n}", "relevant_doc_ids": ["d0"]} for n in range(20)]
    run = evaluate(f"{doubted.__name__}:search", dataset=queries, db=server.db).run
    attribute(run, db=server.db)
    suggest(run, db=server.db)

    def shown():
        page = server.get("/what-if", params={"run": run, "without": "hide"}).raise_for_status()
        return re.search(r"<h1>(.*?)</h1>", page.text)[1], text(page)

    headline, page = shown()
    assert "probably rises" in headline and "After, probably" in page
    assert "; probable" in page and "; confirmed" not in page
    assert f"ranktrace attribute {run} --live" in page and f"ranktrace replay {run} --without hide --live" in page
    live = replay(run, without="hide", live=True, db=server.db)
    assert shown()[0] == live.summary and "probably" not in live.summary
