"""Judging production searches: what is stored, what the page shows, and documents' text."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

import ranktrace as rt
from ranktrace.internal import Feedback, InputError
from ranktrace_collector import open_store
from ranktrace_collector.backup import back_up
from ranktrace_dashboard.corpus import CorpusTexts
from tests.collector.samples import put, rows, search
from tests.dashboard import pipelines
from tests.dashboard.pipelines import MARKUP
from tests.dashboard.test_browser import visit
from tests.dashboard.test_pages import text

IDS = [f"doc-{n}" for n in range(10)]


@rt.operator("retrieve")
def shelf(query):
    return [(f"doc-{n}", 30.0 - n) for n in range(30)]


@rt.operator("select")
def top(hits, k=10):
    return hits[:k]


@rt.pipeline
def shop(query):
    return top(shelf(query))


def recorded(db, *queries, **redaction):
    with pipelines.recording("shop", **redaction) as traces:
        for query in queries:
            shop(query)
    with open_store(db, create=True) as store:
        put(store, *traces)
    return [trace.id for trace in traces]


def judge(server, trace, document, grade, **params):
    body = {"document": document, "grade": grade}
    server.post(f"/api/v1/traces/{trace}/judgments", json=body, params=params).raise_for_status()


def stored(db, trace):
    with open_store(db) as store:
        return store.feedback([trace]).get(trace, {})


def button(page, place, name):
    return page.locator("#delivered tbody tr").nth(place).get_by_role("button", name=name, exact=True)


def settled(page):
    expect(page.locator(".judge[aria-busy]")).to_have_count(0)


@pytest.mark.parametrize("kind", ["file", "segments", "collector"])
def test_an_undone_judgment_is_gone_for_every_reader(serve, tmp_path, kind):
    db = f"{tmp_path}/segments/" if kind == "segments" else tmp_path / "live.duckdb"
    [trace] = recorded(db, "shoes")
    server, where = serve(db), {}
    if kind == "collector":
        db = str(server.base_url)
        server = serve(tmp_path / "own.duckdb", db)
        where = {"db": db.removeprefix("http://")}

    def undo(document):
        return server.delete(f"/api/v1/traces/{trace}/judgments", params={"document": document, **where})

    def seen():
        with open_store(db) as store:
            in_sql = rows(store, "SELECT document, grade FROM feedback ORDER BY time")
        exported = [each["relevant_doc_ids"] for each in server.api("/judgments", **where)["queries"]]
        [replayed] = server.api("/replay", trace=trace, set="top.k=5", metric="mrr@10")["queries"]
        return in_sql, exported, replayed["before"]

    for document, grade in [("doc-3", 3), ("doc-3", 0), ("doc-1", 1), ("doc-1", 1)]:
        judge(server, trace, document, grade)
    assert seen()[1:] == ([{"doc-3": 0, "doc-1": 1}], 1 / 2)
    assert [undo("doc-1").status_code, undo("doc-3").status_code] == [204, 204]
    assert seen() == ([("doc-3", 3)], [{"doc-3": 3}], 1 / 4)
    undo("doc-3").raise_for_status()
    assert seen() == ([], [], None)
    assert "no judgment" in undo("doc-3").json()["message"]
    judge(server, trace, "doc-3", 2)
    assert stored(db, trace) == {"doc-3": 2}


def test_an_undo_spares_a_click_and_outlasts_a_resent_judgment_a_backup_and_compaction(tmp_path):
    trace = search()
    judgment = Feedback("j", trace.id, "b", "judgment", 0.0, 9)
    with open_store(tmp_path / "live.duckdb", create=True) as store:
        put(
            store,
            trace,
            Feedback("c", trace.id, "b", "click", 1.0, 5),
            Feedback("undo:j", trace.id, "b", "undo", 0.0, 1),
        )
        put(store, judgment)
        back_up(store, copy := f"{tmp_path}/copy/")
    with open_store(copy) as store:
        put(store, judgment)
        store.compact(0)
        assert store.feedback([trace.id]) == {trace.id: {"b": 1}}
        assert rows(store, "SELECT kind FROM feedback") == [("click",)]


def test_ten_clicks_store_ten_judgments_and_nothing_moves(page, serve, tmp_path):
    [trace] = recorded(db := tmp_path / "live.duckdb", "shoes")
    visit(page, serve(db), f"/traces/{trace}")
    page.wait_for_load_state("networkidle")
    page.evaluate("window.same = true; document.querySelector('#delivered').scrollIntoView()")
    aimed = [button(page, place, "Relevant" if place % 3 else "Not relevant") for place in range(10)]
    boxes = [each.bounding_box() for each in aimed]
    for place, box in enumerate(boxes):
        page.mouse.click(box["x"] + 20, box["y"] + 10)
        if place in (1, 4):
            settled(page)
    settled(page)
    assert stored(db, trace) == {id: float(bool(place % 3)) for place, id in enumerate(IDS)}
    assert [each.bounding_box() for each in aimed] == [pytest.approx(box, abs=1.5) for box in boxes]
    expect(page.locator('#delivered [data-key="r"][aria-pressed="true"]')).to_have_count(6)
    expect(page.locator(".chips a")).to_have_count(6)
    expect(page.locator('.list[data-list="top"] .row.good')).to_have_count(6)
    assert page.evaluate("window.same")


def test_keys_grade_and_undo_and_no_grade_is_lowered(page, serve, tmp_path):
    trace, twin, other = recorded(db := tmp_path / "live.duckdb", "shoes", "shoes", "hats")
    server = serve(db)
    for each in [(trace, "doc-0", 3), (twin, "doc-1", 2), (twin, "doc-20", 1), (other, "doc-2", 3)]:
        judge(server, *each)
    visit(page, server, f"/traces/{trace}")
    page.wait_for_load_state("networkidle")
    expect(page.locator("#delivered .judge small")).to_have_text(["", "Same query: relevant, grade 2.", *[""] * 8])
    expect(page.locator("#same-query td:nth-child(-n+2)")).to_have_text(["doc-1", "rank 2", "doc-20", "not delivered"])
    for place in range(3):
        button(page, place, "Relevant").click()
    settled(page)
    assert stored(db, trace) == {"doc-0": 3, "doc-1": 2, "doc-2": 1}

    page.keyboard.type("uj3rj20uj0")
    settled(page)
    assert stored(db, trace) == {"doc-0": 3, "doc-1": 2, "doc-3": 3, "doc-4": 2, "doc-5": 0}
    expect(button(page, 5, "Not relevant")).to_be_focused()
    expect(button(page, 4, "Grade 2")).to_have_attribute("aria-pressed", "true")

    page.locator("#same-query").get_by_role("link", name="doc-20").click()
    expect(page.locator("#candidate h2")).to_have_text("doc-20")
    page.locator("#candidate").get_by_role("button", name="Grade 2").click()
    expect(page.locator("#candidate header")).to_contain_text("relevant · 2")
    page.keyboard.press("u")
    expect(page.locator("#candidate header")).to_contain_text("unjudged")


def test_a_search_that_is_in_two_stores_is_judged_in_the_one_that_is_shown(page, serve, tmp_path):
    [trace] = recorded(first := tmp_path / "first.duckdb", "shoes")
    with open_store(first) as store:
        back_up(store, str(second := tmp_path / "second.duckdb"))
    visit(page, serve(first, second), "/searches", db=second.name)
    page.get_by_role("link", name="shoes").click()
    expect(page.locator(".crumbs")).to_contain_text(second.name)
    page.wait_for_load_state("networkidle")
    page.locator("#delivered").get_by_role("link", name="doc-4").click()
    expect(page.locator("#candidate h2")).to_have_text("doc-4")
    page.locator("#candidate").get_by_role("button", name="Relevant", exact=True).click()
    settled(page)
    page.get_by_role("link", name="What-if", exact=True).click()
    expect(page.locator(".crumbs")).to_contain_text(second.name)
    assert (stored(first, trace), stored(second, trace)) == ({}, {"doc-4": 1})


def test_back_shows_the_judgment_just_made_and_the_form_completes_the_command(page, serve, tmp_path):
    recorded(db := tmp_path / "live.duckdb", "shoes")
    visit(page, serve(db), "/production", window="7d")
    page.get_by_role("link", name="shoes").click()
    page.wait_for_load_state("networkidle")
    button(page, 0, "Relevant").click()
    expect(button(page, 0, "Relevant")).to_have_attribute("aria-pressed", "true")
    settled(page)
    page.go_back()
    expect(page.locator("#judgments")).to_contain_text("1 judgment on 1 query")
    assert not page.locator("#judgments .command").count()
    page.get_by_label("Your pipeline").fill("my app.py:search")
    page.keyboard.press("Enter")
    expect(page.locator("#judgments .command")).to_contain_text("evaluate 'my app.py:search' --dataset judgments.json")
    expect(page.get_by_label("Period")).to_have_value("7d")


def corpus_of(folder, texts):
    lines = (json.dumps({"_id": id, "text": body}) + "\n" for id, body in texts.items())
    (path := folder / "corpus.jsonl").write_text("".join(lines))
    return path


def test_a_corpus_is_shown_as_text_and_never_stored(serve, tmp_path, monkeypatch):
    corpus = corpus_of(tmp_path, {"doc-0": f"Zebra crossing {MARKUP}", "doc-99": "Never retrieved"})
    [trace] = recorded(db := tmp_path / "store" / "live.duckdb", "shoes")
    [hashed] = recorded(db, "shoes", id_key="a key of sixteen letters or more")
    monkeypatch.setenv("RANKTRACE_ID_KEY", "a key of sixteen letters or more")
    server = serve(db, corpora=[corpus])
    judge(server, trace, "doc-0", 1)
    for path in (f"/traces/{trace}", f"/traces/{hashed}", "/document?id=doc-0", f"/what-if?trace={trace}&set=top.k=5"):
        assert f"Zebra crossing {MARKUP}" in text(shown := server.get(path)) and MARKUP not in shown.text, path
    assert server.api(f"/traces/{trace}/candidate", doc="doc-99")["text"] == "Never retrieved"
    assert not any(b"Zebra" in file.read_bytes() for file in db.parent.rglob("*") if file.is_file())


def test_recorded_text_stands_unless_the_corpus_has_more_of_it(tmp_path):
    corpus = CorpusTexts([corpus_of(tmp_path, {"faq": "Refunds take a week."})])
    assert corpus.text("faq", "Refunds take") == "Refunds take a week."
    assert corpus.text("faq", "Refunds took a day.") == "Refunds took a day."
    assert corpus.text("faq#1", None, parent="faq").endswith(" Refunds take a week.")
    assert corpus.text("other", None) is None
    for unusable in (corpus_of(tmp_path, {"faq": ""}), Path("typo.jsonl")):
        with pytest.raises(InputError, match=unusable.name):
            CorpusTexts([unusable])
