"""The trade-off page."""

import dataclasses
import json

import pytest
from playwright.sync_api import expect

from ranktrace_collector import open_store
from ranktrace_collector.store.interface import Result
from ranktrace_evaluation import evaluate
from ranktrace_experiments.tradeoffs import weigh
from tests.dashboard.conftest import explorer
from tests.dashboard.pipelines import MARKUP
from tests.experiments.asked import literal, planted
from tests.experiments.swept import RERANK, four_pipelines, store_sweep


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    db = tmp_path_factory.mktemp("swept") / "traces.duckdb"
    first, *_, last = runs = four_pipelines(db)
    steps = (*first.steps, dataclasses.replace(RERANK, name=MARKUP))
    odd = (
        dataclasses.replace(first, dataset=MARKUP),
        dataclasses.replace(last, dataset=MARKUP, label=MARKUP, steps=steps),
    )
    store_sweep(db, MARKUP, [*odd, *runs])
    with explorer(db) as client:
        yield client


def plain(result):
    return json.loads(json.dumps(dataclasses.asdict(result)))


def test_the_api_gives_what_the_command_gives(swept):
    assert [(each["name"], each["pipelines"]) for each in swept.api("/sweeps")["sweeps"]] == [(MARKUP, 5), ("four", 4)]
    for limits in ({}, {"latency_budget_ms": 2000, "min_gain": 0.1, "metric": "recall@2"}):
        assert swept.api("/sweeps/four", **limits) == plain(weigh("four", db=swept.db, **limits))
    for rest, status in [
        ("nope", 404),
        ("four?latency_budget_ms=-1", 400),
        ("four?latency_budget_ms=inf", 400),
        ("four?min_gain=lots", 400),
        ("four?metric=vibes", 400),
        ("four?latency_budget_ms=&min_gain=&metric=", 200),
        ("four?latency_budget_ms=1e-300", 200),
    ]:
        assert swept.get(f"/sweeps/{rest}").status_code == swept.get(f"/api/v1/sweeps/{rest}").status_code == status
    assert swept.get("/sweeps/four?dataset=nope").status_code == 404


def test_from_home_to_a_choice_by_keyboard_and_a_link_that_keeps_it(page, swept):
    page.goto(str(swept.base_url))
    page.locator("#sweeps").get_by_role("link", name="four").click()
    verdict, chosen = page.locator("h1"), page.locator("#matrix .chosen a")
    expect(verdict).to_contain_text("With no latency budget, bm25 > rerank scores best")
    expect(page.locator("#matrix .chosen .centre .tag")).to_have_text("+0.2667")

    budget = page.get_by_role("slider", name="Latency budget")
    budget.press("Home")
    expect(verdict).to_contain_text("No pipeline answers within")
    for _ in range(14):
        page.keyboard.press("ArrowRight")
    expect(chosen).to_have_text("dense")
    expect(budget).to_be_focused()

    page.get_by_role("slider", name="Minimum gain").press("End")
    expect(chosen).to_have_text("bm25")
    page.get_by_role("spinbutton", name="Latency budget").fill("20001")
    page.keyboard.press("Enter")
    page.wait_for_url("**latency_budget_ms=20001&min_gain=0.5*")
    expected = weigh("four", latency_budget_ms=20_001, min_gain=0.5, db=swept.db).verdict
    expect(verdict).to_have_text(expected)
    page.reload()
    expect(verdict).to_have_text(expected)
    expect(budget).to_have_attribute("aria-valuetext", "20001")

    page.goto(str(swept.base_url))
    page.locator("#sweeps").get_by_role("link", name=MARKUP).click()
    page.get_by_role("slider", name="Minimum gain").press("ArrowRight")
    page.wait_for_url("**min_gain=0.001*")
    expect(chosen).to_have_text(MARKUP)
    assert page.locator("#injected").count() == 0 and page.evaluate("window.injected") is None
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator("#datasets").get_by_role("link", name="shop").click()
    expect(page.get_by_role("spinbutton", name="Minimum gain")).to_have_value("0.001")


def test_a_limit_applies_behind_a_token_that_the_address_gave(page, serve, tmp_path):
    four_pipelines(db := tmp_path / "traces.duckdb")
    address = serve(db, read_token="for-reading").base_url.copy_with(username="anyone", password="for-reading")
    page.goto(f"{address}/sweeps/four", wait_until="networkidle")
    page.get_by_role("spinbutton", name="Latency budget").fill("2000")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("2,000 ms")


def test_a_sweep_or_a_model_of_a_newer_version_costs_no_other_part_of_a_page(serve, tmp_path):
    evaluate(literal, dataset=planted(3), name="base", db=(db := tmp_path / "traces.duckdb"))
    with open_store(db) as store:
        for scope, kind in (("sweeps", "sweep"), ("difficulty", "model")):
            store.put_result(Result(scope, kind, "key", {"version": 2}))
    client = serve(db)
    for path in ("/", "/runs/base"):
        assert "stored by a newer ranktrace" in client.get(path).raise_for_status().text
