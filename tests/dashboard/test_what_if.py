"""What-if and Compare: the stored results that they show, and failed queries."""

import html
import re
import shlex

import pytest

import ranktrace as rt
from ranktrace_evaluation import evaluate
from ranktrace_replay import attribute, replay, suggest
from ranktrace_replay.live_results import tried_live
from tests.dashboard.test_pages import text
from tests.evaluation.commands import cli
from tests.replay.doubted import first, hide, top
from tests.replay.toy import lane

SEARCH = f"{__name__}:search"
shallow = lane("shallow", lambda query, n: -n, depth=10)
rerank = rt.ops.rescore(lambda query, hits: [hit[0] == "d12" for hit in hits], name="rerank")


@rt.pipeline
def search(query):
    return top(hide(first(query)))


def too_shallow(query):
    return rerank(query, shallow(query))


def queries(relevant="d0", prefix="q", n=20):
    return [{"id": f"{prefix}{n}", "text": f"{prefix}{n}", "relevant_doc_ids": [relevant]} for n in range(n)]


@pytest.fixture
def server(serve, tmp_path):
    return serve(tmp_path / "a store.duckdb")


def what_if(server, **parameters):
    return server.get("/what-if", params=parameters).raise_for_status()


def headline(page):
    return html.unescape(re.search(r"<h1>(.*?)</h1>", page.text)[1])


def commands(page):
    """In a block or in a sentence. A command's bare name is only a mention."""
    return [
        html.unescape(each) for each in re.findall(r"<code>(ranktrace (?:difficulty )?+\S+ [^<]+)</code>", page.text)
    ]


def test_results_under_another_metric_are_shown_and_a_rule_keeps_its_condition(server):
    run = evaluate(SEARCH, dataset=queries(), db=server.db).run
    page = what_if(server, run=run, without="hide")
    assert re.search(r"<li>top: rule=rt.rules.TopK[^<]*<br>\s*Use it only if ", page.text)
    attribute(run, metric="mrr@10", db=server.db)
    suggest(run, metric="mrr@10", db=server.db)
    page = what_if(server, run=run)
    assert "is stored" not in text(page) and text(page).count("This is for mrr@10. For ndcg@10") == 2
    assert "without=hide&amp;metric=mrr%4010" in page.text

    cli(*shlex.split(next(each for each in commands(page) if each.startswith("ranktrace replay")))[1:])
    assert not [each for each in commands(what_if(server, run=run)) if each.startswith("ranktrace replay")]


def test_a_page_lists_the_assumptions_of_one_search_once(server):
    unread = eval("lambda query: top(hide(first(query)))")
    evaluate(unread, dataset=queries("d1"), name="run", db=server.db)
    trace = server.get("/api/v1/runs/run/queries").json()["items"][0]["trace"]
    page = what_if(server, trace=trace, without="hide")
    assert "probably" in headline(page) and headline(page).endswith("if the assumptions below hold.")
    assert text(page).count("keeps the first k") == 1 and "--audit 20" in text(page)


def test_a_confirmed_suggestion_links_to_what_was_measured(server):
    run = evaluate(f"{__name__}:too_shallow", dataset=queries("d12"), db=server.db).run
    [confirmed] = suggest(run, live=True, db=server.db).suggestions
    link = re.search(r'href="([^"]*)".*for quality; confirmed', what_if(server, run=run).text)[1]
    page = server.get(html.unescape(link)).raise_for_status()
    assert f"rises from 0.0000 to {confirmed.effect.after:.4f}" in headline(page) and "10 queries" in headline(page)


def test_a_live_replay_is_scored_again_under_another_metric(server):
    run = evaluate(f"{__name__}:too_shallow", dataset=queries("d12"), db=server.db).run
    replay(run, set={"shallow.k": 15}, live=True, db=server.db)
    asked = {"set": "shallow.k=15", "metric": "precision@5"}
    trace = server.api(f"/runs/{run}/queries")["items"][0]["trace"]
    for page in (what_if(server, run=run, **asked), what_if(server, trace=trace, **asked)):
        assert "precision@5 rises from 0.0000 to 0.2000" in headline(page)
        assert "Stored live replay" in text(page) and not [each for each in commands(page) if "--live" in each]


def test_a_live_replay_that_ended_at_its_generator_is_not_asked_for_again(server):
    write = rt.operator("generate", name="write")(lambda query, hits: "An answer.")

    def search(query):
        hits = hide(first(query))
        return {"answer": write(query, hits), "sources": [hit[0] for hit in hits]}

    run = evaluate(search, dataset=queries("d1"), db=server.db).run
    assert set(replay(run, without="hide", live=True, db=server.db).labels) == {"inferred"}
    page = what_if(server, run=run, without="hide", metric="recall@5", callable="app:search")
    assert "--audit 20 --generate" in text(page)
    assert not [each for each in commands(page) if each.startswith("ranktrace replay") and "--live" in each]
    found = text(page).partition("A stored live replay of the run found:")[2]
    assert "recall@5 probably" in found and "if the final ranking is the list" in found
    [tried] = tried_live(replay(run, without="hide", db=server.db), [attribute(run, live=True, db=server.db)])
    assert "probably" in tried.summary and "if the final ranking is the list" in tried.summary
    refused = what_if(server, run=run, without="write", callable="app:search")
    assert "bypass=" in text(refused) and not [each for each in commands(refused) if "--without write" in each]


def test_new_chunks_are_not_scored_again_as_if_they_were_unjudged(server):
    @rt.operator("retrieve", rule=rt.rules.Prefix())
    def chunks(query, k=2):
        return [{"id": f"c{n}", "parent_id": f"d{n}", "score": -n} for n in range(k)]

    dataset = [{"id": "q", "text": "q", "relevant_doc_ids": ["d0", "d3"]}]
    run = evaluate(lambda query: chunks(query), dataset=dataset, metrics=["recall@10"], db=server.db).run
    assert replay(run, set={"chunks.k": 5}, live=True, db=server.db).delta == 0.5
    page = what_if(server, run=run, set="chunks.k=5", metric="recall@5", callable="app:search")
    assert "stays" not in headline(page) and any("--metric recall@5 --set" in each for each in commands(page))


def test_no_live_replay_is_asked_for_where_it_would_add_nothing(server):
    cut = rt.ops.top_k(5, name="cut")

    @rt.operator("select", rule=rt.rules.TopK(limit=rt.arg("k")))
    def picky(hits, k=5):
        if k > 5 and hits[0][1] == 1:
            raise ValueError("too many")
        return hits[:k]

    run = evaluate(lambda query: rerank(query, cut(shallow(query))), dataset=queries("absent"), db=server.db).run
    page = what_if(server, run=run, without="cut", callable="app:search")
    assert "bounded 20 queries" in text(page) and not [
        each for each in commands(page) if each.startswith("ranktrace replay")
    ]

    odd = lane("odd", lambda query, n: (query == "q1") - n, depth=5)
    run = evaluate(lambda query: picky(odd(query)), dataset=queries("d7"), db=server.db).run
    asked = {"run": run, "set": ["odd.k=9", "picky.k=9"], "callable": "app:search"}
    assert [each for each in commands(what_if(server, **asked)) if each.startswith("ranktrace replay")]
    assert replay(run, set={"odd.k": 9, "picky.k": 9}, live=True, db=server.db).labels["not_replayable"] == 1
    page = what_if(server, **asked)
    assert "picky fails" in text(page) and not [each for each in commands(page) if each.startswith("ranktrace replay")]


def test_the_table_of_operators_accounts_for_failed_queries_and_for_none_in_common(server):
    def failing(query):
        hits = first(query)
        if query in ("q1", "q2"):
            raise TimeoutError
        return hits

    def operators(baseline, candidate):
        page = server.get("/compare", params={"baseline": baseline, "candidate": candidate}).raise_for_status()
        return text(page).partition("Operator by operator")[2].partition("What changed")[0]

    evaluate(lambda query: first(query), dataset=queries(), name="sound", db=server.db)
    evaluate(failing, dataset=queries(), name="failing", db=server.db)
    evaluate(failing, dataset=queries(prefix="other"), name="other", db=server.db)
    assert "Final ranking 2 failed 1.0000 → 0.9000 \N{MINUS SIGN}0.1000" in operators("sound", "failing")
    assert "The baseline failed on 2 queries" in operators("failing", "sound")
    assert "no query in common" in operators("sound", "other")
