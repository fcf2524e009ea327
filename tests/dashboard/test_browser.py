"""The explorer as a person uses it, in Chromium."""

import json
import math
import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

import ranktrace as rt
from ranktrace._export.wire import encode_request
from ranktrace_collector import open_store
from ranktrace_dashboard.run_page import run_html
from ranktrace_evaluation import evaluate
from ranktrace_experiments.demo import data, pipeline
from tests.dashboard import pipelines
from tests.dashboard.pipelines import MARKUP
from tests.support import cli


def visit(page, server, path, **parameters):
    response = page.goto(f"{server.base_url}{path}?{urlencode(parameters)}")
    assert response.status == 200
    if page.locator(".flow").count():
        page.wait_for_selector(".flow svg")


def row(page, operator, document):
    return page.locator(f'.list[data-list="{operator}"] .row[data-id="{document}"]')


def ndcg(ranking, relevant):
    def gain(ranks):
        return sum(1 / math.log2(rank + 1) for rank in ranks)

    return gain(rank for rank, id in enumerate(ranking[:10], 1) if id in relevant) / gain(range(1, len(relevant) + 1))


def test_from_the_demo_to_the_worst_query_its_lost_document_and_the_change_that_brings_it_back(page, demo):
    before, lost = demo.tour["before"], demo.tour["loser"]["lost"]
    visit(page, demo, "/")
    expect(page.locator("h1")).to_contain_text("fault rerank")
    expect(page.locator(".finding > p").first).to_have_text(demo.tour["traffic"]["findings"][0]["summary"])
    expect(page.locator(".sub")).to_have_text("This store holds 2 runs and 100 production searches.")
    page.get_by_role("link", name="demo", exact=True).click()
    expect(page.locator("h1")).to_contain_text(f"the largest loss is at merge, which dropped {lost}.")
    expect(page.locator("#metrics dd > b").first).to_have_text(f"{before['metrics']['ndcg@10']:.4f}")
    expect(page.locator(".graph .box.fuse")).to_contain_text(f"lost {lost}")

    worst = page.locator("#worst tbody tr").first
    expect(worst.locator("td.n").first).to_have_text("0.0000")
    query = worst.get_by_role("link").inner_text()
    worst.get_by_role("link").click()
    expect(page.locator("h1")).to_contain_text("dropped by merge")
    relevant = [chip.get_attribute("data-doc") for chip in page.locator(".chips a").all()]
    document = page.locator("#candidate h2").inner_text()
    assert document in relevant

    # The pipeline itself says where the document stood: the narrowest merge that keeps it.
    with pipelines.recording("oracle") as traces:
        for width in range(10, 42):
            pipeline.search(query, k=width)
    merged = [next(call for call in trace.calls if call.name == "merge").output.ids for trace in traces]
    place = merged[-1].index(document) + 1
    expect(row(page, "merge", document)).to_have_text(re.compile(f"^{place}.*✕$"))
    expect(page.locator("#candidate .account")).to_contain_text(f"missed the cut by {place - 10} place")
    assert page.locator("#delivered td.text a").all_inner_texts() == traces[0].ranking.ids

    page.get_by_role("link", name=f"What if merge.k={place}?").click()
    widened = traces[place - 10].ranking.ids
    expect(page.locator("#labels")).to_have_text("exact")
    assert document in widened
    assert page.locator("#ranking td.text a").all_inner_texts() == widened
    after = ndcg(widened, relevant)
    expect(page.locator("#result .tiles b")).to_have_text(["0.0000", f"{after:.4f}", f"+{after:.4f}"])

    page.get_by_label("merge.k").fill("30")
    page.get_by_role("button", name="Replay").click()
    expect(page.locator("h1")).to_contain_text("merge.k=30")
    page.get_by_role("link", name="On the whole run").click()
    expect(page.locator("#labels")).to_contain_text("exact 100 queries")
    expect(page.locator("#result .tiles b").nth(1)).to_have_text(f"{demo.tour['after']['metrics']['ndcg@10']:.4f}")


def test_a_switch_removes_an_operator_and_queries_filter_by_it(page, demo):
    visit(page, demo, "/what-if", run="demo")
    page.locator('[data-operator="merge"]').uncheck()
    page.get_by_role("button", name="Replay").click()
    expect(page.locator("h1")).to_contain_text(f"{demo.tour['live']['delta']:+.4f}")

    page.get_by_role("link", name="Queries", exact=True).click()
    page.get_by_label("Lost by").select_option("access")
    expect(page.locator("h1")).to_contain_text("access dropped a relevant document")
    summaries = page.locator(".queries small").all_inner_texts()
    assert summaries and all("dropped by access" in summary for summary in summaries)


def test_the_keyboard_alone_finds_and_follows_a_candidate(page, odd):
    visit(page, odd, f"/traces/{odd.traces['holes']}")
    page.keyboard.press("/")
    page.keyboard.type("kb-2\n")
    expect(page.locator("h1")).to_contain_text("Document kb-2 was dropped by visible")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    expect(page.locator(".flow")).to_be_focused()
    for key in ("ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(".tip > b")).to_have_text("kb-3")
    page.keyboard.press("Enter")
    expect(page.locator("#candidate h2")).to_have_text("kb-3")
    page.reload()
    expect(page.locator("h1")).to_have_text("Document kb-3 was delivered at rank 3.")


def test_holes_in_the_record_are_drawn_as_such(page, odd):
    visit(page, odd, f"/traces/{odd.traces['holes']}", doc="kb-5")
    expect(page.locator(".list.failed")).to_contain_text("TimeoutError")
    expect(page.locator('.list[data-list="recent"]')).to_contain_text("not recorded in full")
    expect(page.locator('.list[data-list="merge"]')).to_contain_text("no scores")
    expect(page.locator(".list.untraced").last).to_contain_text("cut 1")
    expect(row(page, "visible", "kb-5")).to_contain_text("✕")
    expect(page.locator(".steps .recovered")).to_contain_text("pinned")
    visit(page, odd, f"/traces/{odd.traces['crash']}")
    expect(page.locator("h1")).to_contain_text("This search failed")
    visit(page, odd, f"/traces/{odd.traces['nothing']}")
    expect(page.locator("#delivered")).to_contain_text("This search returned nothing.")


def test_a_thousand_candidates_and_fifteen_operators_fit_a_screen_and_any_can_be_followed(page, odd):
    trace = odd.traces["large"]
    lists = {each["name"]: each["output"] for each in odd.api(f"/traces/{trace}")["operators"]}
    assert len(lists) == 15
    deep = lists["bm25"][900]
    visit(page, odd, f"/traces/{trace}")
    page.get_by_label("Find a document by id").fill(deep["id"])
    page.keyboard.press("Enter")
    expect(page.locator(".steps tbody tr").first.locator("td")).to_have_text(
        ["bm25", "901 of 1,000", f"{deep['score']:.4g}"]
    )
    expect(row(page, "bm25", deep["id"])).to_contain_text("901")
    box = page.locator(".flow svg").bounding_box()
    assert box["width"] <= 1440 and box["height"] <= 900
    first = lists["top"][0]["id"]
    row(page, "top", first).hover(force=True)
    expect(page.locator(".tip > b")).to_have_text(first)


def test_judgments_become_a_dataset_that_evaluate_reads(page, serve, tmp_path):
    server = serve(tmp_path / "live.duckdb", ingest_token="for writing")
    with pipelines.recording("wiki") as traces:
        pipeline.search(query := data.unlabelled(1)[0])
    with open_store(server.db) as store:
        store.ingest(encode_request(traces))
    first, second = traces[0].ranking.ids[:2]

    def button(place, name):
        return page.locator("#delivered tbody tr").nth(place).get_by_role("button", name=re.compile(f"{name}$"))

    visit(page, server, "/production")
    page.get_by_role("link", name=query).click()
    page.wait_for_load_state("networkidle")
    button(1, "Relevant").click()
    page.get_by_label("Ingest token").fill("for writing")
    assert "403" in page.complaints.pop()
    page.keyboard.press("Enter")
    expect(button(1, "Relevant")).to_have_attribute("aria-pressed", "true")
    button(0, "Not relevant").click()
    expect(button(0, "Not relevant")).to_have_attribute("aria-pressed", "true")

    visit(page, server, "/production")
    expect(page.locator("#judgments")).to_contain_text("2 judgments on 1 query")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export as a dataset").click()
    download.value.save_as(exported := tmp_path / download.value.suggested_filename)
    [judged] = json.loads(exported.read_text())["queries"]
    assert (judged["text"], judged["relevant_doc_ids"]) == (query, {first: 0, second: 1})
    assert evaluate(pipeline.search, dataset=exported, metrics=["mrr@10"], db=server.db).metrics["mrr@10"] == 0.5


def test_markup_stays_text_in_every_page_and_drawing(page, odd, tmp_path):
    wide, narrow = odd.runs
    [query, *_] = odd.api(f"/runs/{narrow}/queries")["items"]
    production = {"service": f"shop{MARKUP}", "pipeline": f"search{MARKUP}"}

    def check():
        assert MARKUP in page.locator("main").text_content(), page.url
        assert not page.evaluate("window.injected ?? document.querySelector('#injected, img')"), page.url

    for path, parameters in [
        ("/", {}),
        (f"/runs/{narrow}", {"reference": f"{MARKUP}=0.5"}),
        (f"/runs/{narrow}/queries", {"q": MARKUP, "operator": f"cut{MARKUP}"}),
        ("/document", {"run": narrow, "id": MARKUP}),
        ("/what-if", {"trace": query["trace"], "without": f"cut{MARKUP}"}),
        ("/what-if", {"run": narrow, "without": f"cut{MARKUP}"}),
        ("/compare", {"baseline": wide, "candidate": narrow}),
        ("/compare", {"baseline": wide, "candidate": narrow, "query": query["query_id"]}),
        ("/production", production),
        ("/searches", production),
        (f"/traces/{odd.traces[MARKUP]}", {"doc": "a/b?c#d"}),
    ]:
        visit(page, odd, path, **parameters)
        check()
    for document, drawn in [("__proto__", page.locator(".row").first), (MARKUP, page.locator(".row.out"))]:
        drawn.click(force=True)
        expect(page.locator("#candidate h2")).to_have_text(document)
        expect(page.locator(".tip p")).to_have_text(MARKUP)
        check()
    with open_store(odd.db) as store:
        (report := tmp_path / "report.html").write_text(run_html(store, narrow), encoding="utf-8")
    page.goto(report.as_uri())
    check()


def test_the_policy_stops_a_script_that_got_in(page, demo):
    visit(page, demo, "/")
    with page.expect_console_message():
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran=1'}))")
    assert "Content Security Policy" in page.complaints.pop()
    assert page.evaluate("window.ran") is None


def test_a_report_is_one_styled_file_that_loads_nothing(page, demo, tmp_path):
    (report := tmp_path / "demo.html").write_text(cli("report", "demo", "--html", "--db", demo.db).stdout, "utf-8")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    assert requests == [report.as_uri()]
    expect(page.locator("#metrics dd > b").first).to_have_text(f"{demo.tour['before']['metrics']['ndcg@10']:.4f}")
    expect(page.locator("#metrics")).to_have_css("display", "grid")
    expect(page.locator("#recall .chart")).to_be_visible()
    assert page.locator("script, form, a[href]:not([href^='#'])").count() == 0


def test_the_theme_follows_the_system_until_one_is_chosen(page, demo):
    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    page.emulate_media(color_scheme="dark")
    visit(page, demo, "/")
    assert brightness() < 50
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    assert brightness() > 200


@pytest.mark.parametrize("path", ["/", "/production", "/searches", "/compare", "/traces/{}"])
def test_long_names_do_not_push_a_page_past_a_phone_s_edge(page, odd, path):
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, odd, path.format(odd.traces[MARKUP]))
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_chunk_that_gave_way_to_its_document_is_not_drawn_as_dropped(page, serve, tmp_path):
    @rt.operator("retrieve")
    def chunks(query):
        return [{"id": f"{doc}-{n}", "parent_id": doc} for n, doc in enumerate(["faq", "faq", "guide", "news"])]

    def search(query):
        return list(dict.fromkeys(hit["parent_id"] for hit in chunks(query)))[:2]

    db = tmp_path / "traces.duckdb"
    run = evaluate(search, dataset=[{"id": "q", "text": "x", "relevant_doc_ids": ["guide"]}], db=db).run
    server = serve(db)
    visit(page, server, f"/traces/{server.api(f'/runs/{run}/queries')['items'][0]['trace']}")
    assert [each.get_attribute("data-id") for each in page.locator(".list.untraced .row.out").all()] == ["news-3"]
    expect(page.locator(".lines path.marked")).to_have_count(1)
    expect(page.locator("#delivered td.found")).to_have_text(["chunks #1", "chunks #3"])
