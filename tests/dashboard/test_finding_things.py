"""Finding a search, a query or a document, and telling long names apart."""

import random
import re
import unicodedata

import pytest
from playwright.sync_api import expect

import ranktrace as rt
from ranktrace._export.wire import encode_request
from ranktrace_collector import open_store
from ranktrace_collector.query_text import QueryText
from ranktrace_dashboard.names import shortened
from ranktrace_evaluation import evaluate
from tests.dashboard import pipelines
from tests.dashboard.conftest import explorer
from tests.dashboard.test_browser import visit
from tests.dashboard.test_pages import text

LANES = [f"retrieve_from_the_product_{which}_index_with_query_expansion" for which in ("titles", "bodies")]
PROMPT = "Answer from the documents alone. " * 9
ASKED = {
    "mail": "refund for ann@example.com please",
    "spaces": "opening  hours\u00a0on\nsunday",
    "accents": unicodedata.normalize("NFD", "Crème BRÛLÉE"),
    "pattern": "100% of EMP-123 (pay_slip)",
    "secret": "EMP-9",
    "near": "1000 of EMP-123 (pay-slip)",
    "cats": f"{PROMPT}cats {PROMPT}",
    "dogs": f"{PROMPT}dogs {PROMPT}",
}
PHONE = {"width": 390, "height": 700}

_titles = rt.operator("retrieve", name=LANES[0])(lambda query: [f"t{n}" for n in range(12)])
_bodies = rt.operator("retrieve", name=LANES[1])(lambda query: [f"b{n}" for n in range(12)])
_fuse = rt.ops.rrf(4, name="fuse")


@rt.pipeline
def shop(query):
    return _fuse(_titles(query), _bodies(query))


@rt.pipeline
def helpdesk(query):
    return rt.operator("retrieve", name="articles")(lambda query: ["article-1"])(query)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Two stores. The second has the other pipeline, and a run."""
    folder = tmp_path_factory.mktemp("finding")
    first, second = folder / "first.duckdb", folder / "second.duckdb"
    ids = {}
    for db, search, asked in [(first, shop, ASKED), (second, helpdesk, {"help": "opening hours today"})]:
        with pipelines.recording("web", patterns=[r"EMP-\d+"]) as traces:
            for query in asked.values():
                search(query)
        with open_store(db, create=True) as store:
            store.ingest(encode_request(traces, "web"))
        ids |= {name: trace.id for name, trace in zip(asked, traces, strict=True)}
    dataset = [
        {"id": "q1", "text": "write to bob@example.com", "relevant_doc_ids": ["t5"], "metadata": {"kind": "mail"}},
        {"id": "q2", "text": "zebras", "relevant_doc_ids": ["unindexed"], "metadata": {"kind": "zoo"}},
    ]
    run = evaluate(shop, dataset=dataset, name="labelled", db=second).run
    with explorer(first, second) as client:
        client.traces, client.run = ids, run
        yield client


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        (ASKED["mail"], ["mail"]),
        ("ann@example.com", ["mail"]),
        ("Opening hours on  Sunday", ["spaces"]),
        ("crème brûlée", ["accents"]),
        (ASKED["accents"], ["accents"]),
        (ASKED["pattern"], ["pattern"]),
        (ASKED["near"], ["near"]),
        ("refund for bob please", []),
        (".* '\\", []),
    ],
)
def test_a_search_is_found_by_the_text_that_was_typed(server, typed, names):
    wanted = [server.traces[name] for name in names]
    assert [each["id"] for each in server.api("/searches", q=typed)["traces"]] == wanted
    assert [
        each["id"] for each in server.api("/searches")["traces"] if QueryText(typed).matches(each["query"])
    ] == wanted


@pytest.mark.parametrize(
    ("asked", "db", "listed", "elsewhere"),
    [
        ({"q": "opening hours"}, "first.duckdb", ["spaces"], ["help"]),
        ({"q": "today"}, "first.duckdb", [], ["help"]),
        ({"q": "opening hours", "pipeline": "helpdesk"}, "second.duckdb", ["help"], ["spaces"]),
        ({"q": "sunday", "show": "failed"}, "first.duckdb", [], ["spaces"]),
    ],
)
def test_the_api_finds_the_searches_that_the_page_does(server, asked, db, listed, elsewhere):
    found = server.api("/searches", **asked)
    others = [each for pipeline in found["elsewhere"] for each in pipeline["newest"]]
    assert (found["db"], len(found["traces"])) == (db, len(listed))
    on_the_page = re.findall(r'href="/traces/(\w+)', server.get("/searches", params=asked).text)
    assert [each["id"] for each in found["traces"] + others] == on_the_page
    assert on_the_page == [server.traces[name] for name in listed + elsewhere]


def test_the_api_takes_a_pipeline_from_the_store_that_has_it(server):
    assert server.api("/production", pipeline="helpdesk")["whole"]["searches"] == 1
    assert server.api("/findings", pipeline="helpdesk")["n"] == 1
    assert server.get("/api/v1/production?pipeline=helpdesk&db=first.duckdb").status_code == 404


def test_the_header_finds_text_in_every_store_and_documents_in_runs(server):
    def found(q, **more):
        return server.get("/find", params={"q": q, **more}).raise_for_status()

    hours = found("opening hours").text
    assert server.traces["spaces"] in hours and server.traces["help"] in hours
    assert f"/runs/{server.run}/queries?q=" in found("write to bob@example.com").text
    assert server.api(f"/runs/{server.run}/queries", q="write to bob@example.com")["total"] == 1
    for document in ("t5", "b3", "unindexed"):
        assert f"/document?id={document}&amp;run={server.run}" in found(document).text
    assert "a candidate in 8 production searches" in text(found("b3", document=True))
    assert "a candidate in 1 production search" in text(found("article-1"))
    assert "No trace, run, sweep, query or document matches" in text(found("a/b"))


def test_a_match_by_redacted_text_is_not_stated_as_a_fact(server):
    assert "may be in 1 production search" in server.get("/find", params={"q": "bob@example.com"}).text
    assert "is in 2 production searches" in server.get("/find", params={"q": "opening hours"}).text


def test_a_production_document_says_which_store_it_counts_and_links_to_the_others(server):
    for path, asked in [("/find", {"q": "b3", "document": True}), ("/document", {"id": "b3"})]:
        shown = server.get(path, params=asked)
        assert "only the searches in first.duckdb" in text(shown)
        assert "/document?id=b3&amp;db=second.duckdb" in shown.text
    assert "only the searches in" not in text(server.get("/document", params={"id": "b3", "run": server.run}))


def test_long_names_and_phones_push_no_button_time_or_description_out_of_sight(page, server):
    def hidden_width(selector):
        return page.locator(selector).evaluate("table => table.scrollWidth - table.parentElement.clientWidth")

    visit(page, server, f"/traces/{server.traces['mail']}")
    for size in ({"width": 1100, "height": 700}, PHONE):
        page.set_viewport_size(size)
        assert hidden_width("table.judging") == hidden_width("table.waterfall") == 0
    visit(page, server, "/api")
    assert hidden_width("table") == 0


def test_names_that_differ_are_never_cut_to_the_same_text():
    rng = random.Random(0)
    for _ in range(300):
        names = {"_".join(rng.choices(["dense", "v1", "v2", "a" * 30], k=rng.randint(1, 6))) for _ in range(12)}
        short = shortened(sorted(names), most := rng.randint(12, 40))
        assert len(set(short.values())) == len(names) and max(map(len, short.values())) <= most
        assert all(short[name] == name for name in names if len(name) <= most)


def test_menus_keep_the_text_wait_for_enter_and_show_what_is_applied_after_back(page, server):
    visit(page, server, "/searches", q="opening hours")
    expect(page.locator(".matches")).to_contain_text("opening hours today")
    page.get_by_label("Pipeline").select_option(index=1)
    expect(page.locator("h1")).to_contain_text("helpdesk that mention “opening hours”")
    page.go_back()
    expect(page.get_by_label("Pipeline").locator("option:checked")).to_contain_text("shop")

    page.get_by_label("Show").focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
        page.keyboard.press(key, delay=100)
    expect(page.locator("h1")).to_contain_text("slowest searches of the pipeline shop")
    page.go_back()
    expect(page.get_by_label("Show")).to_have_value("newest")

    visit(page, server, "/what-if", run=server.run)
    page.locator('[data-operator="fuse"]').uncheck()
    page.get_by_role("button", name="Replay").click()
    page.wait_for_url("**without=fuse*")
    page.go_back()
    expect(page.locator('[data-operator="fuse"]')).to_be_checked()


def test_a_choice_in_a_menu_that_a_key_opened_applies(page, server):
    visit(page, server, "/searches")
    page.get_by_label("Show").focus()
    for key in ("Space", "ArrowDown", "Enter"):
        page.keyboard.press(key, delay=100)
    expect(page.locator("h1")).to_contain_text("slowest searches")


def test_a_filter_that_a_link_set_is_shown_and_can_be_turned_off(page, server):
    visit(page, server, f"/runs/{server.run}/queries", key="kind", value="zoo", operator="fuse")
    expect(page.locator("h1")).to_contain_text(
        "0 of 2 queries match: fuse dropped a relevant document, and kind is zoo"
    )
    page.get_by_label("Only where kind is zoo").click()
    expect(page.locator("h1")).to_have_text("1 of 2 queries matches: fuse dropped a relevant document.")


def test_right_and_left_stay_with_a_document_that_a_parallel_lane_lacks(page, server):
    visit(page, server, f"/traces/{server.traces['mail']}", doc="t1")
    page.locator(".flow").focus()
    places = []
    for key in ("Right", "Right", "Right", "Left"):
        page.keyboard.press(f"Arrow{key}")
        expect(page.locator(".tip > b")).to_have_text("t1")
        places.append(float(page.locator(".hover .here").get_attribute("x")))
    assert places[0] == places[3] < places[1] == places[2]


def test_long_names_can_be_told_apart_and_a_phone_shows_the_panel_and_the_operator(page, server):
    def shown(selector, *words):
        texts = page.locator(selector).all_text_contents()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        return [sum(word in text for text in texts) for word in words]

    page.set_viewport_size(PHONE)
    visit(page, server, f"/traces/{server.traces['mail']}")
    assert shown(".list .name", "titles", "bodies") == shown(".waterfall td", *LANES) == [1, 1]
    page.locator('.row[data-id="t1"]').first.click(force=True)
    expect(page.locator("#candidate h2")).to_have_text("t1")
    expect(page.locator("#candidate .account")).to_be_in_viewport(ratio=1)
    visit(page, server, f"/runs/{server.run}")
    assert shown(".graph .name", "titles", "bodies") == [1, 1]
    visit(page, server, "/searches")
    assert shown(".searches a", "cats", "dogs") == [1, 1]
    visit(page, server, "/document", run=server.run, id="t5")
    assert "fuse ✕" in page.locator("tbody tr").first.inner_text()
