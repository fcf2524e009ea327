"""A typo in a form keeps the page and what was typed, and marks the field."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.pipelines import MARKUP
from tests.experiments.swept import four_pipelines


def marked(page, typed, said):
    """The field."""
    expect(wrong := page.locator('[aria-invalid="true"]')).to_have_value(typed)
    expect(page.get_by_text(said)).to_be_in_viewport()
    assert page.locator("#injected, img").count() == 0
    page.complaints[:] = [each for each in page.complaints if "the server responded with a status of 40" not in each]
    return wrong


@pytest.mark.parametrize(
    ("path", "field", "typo", "said", "mended"),
    [
        ("/compare?baseline=demo&candidate=demo-widened", "May fall by", "2%", "For 2%, write 0.02", "0.03"),
        ("/runs/demo?reference=0.5", "A reference line", "90%", "is not a recall", "0.9"),
        ("/what-if?run=demo&set=top.k%3D5", "merge.k", MARKUP, "Cannot set merge.k", "5"),
    ],
)
def test_a_typo_is_marked_and_can_be_mended_in_place(page, demo, path, field, typo, said, mended):
    page.goto(f"{demo.base_url}{path}")
    cards, others = page.locator(".card h2").all_inner_texts(), page.locator("main input:not([aria-invalid])")
    page.get_by_label(field, exact=True).fill(typo)
    values = [each.input_value() for each in others.all()]
    page.keyboard.press("Enter")
    wrong = marked(page, typo, said)
    assert page.locator(".card h2").all_inner_texts() == cards
    assert [each.input_value() for each in others.all()] == [each for each in values if each != typo]
    wrong.fill(mended)
    with page.expect_navigation() as navigation:
        page.keyboard.press("Enter")
    assert navigation.value.status == 200 and mended in page.url


def test_each_of_several_typos_is_marked_and_the_api_only_refuses(demo):
    asked = {"baseline": "demo", "candidate": "demo-widened", "metric": "recal@10", "margin": "2"}
    page = demo.get("/compare", params=asked)
    assert page.status_code == 400 and 'value="recal@10" aria-invalid' in page.text
    assert 'value="2" aria-invalid' in page.text
    assert "unknown metric" in demo.get("/api/v1/compare", params=asked).json()["message"]
    page = demo.get("/what-if", params={"run": "demo", "metric": "ndgc", "callable": "app.search"})
    assert 'value="ndgc" aria-invalid' in page.text and 'value="app.search" aria-invalid' in page.text


def test_where_there_is_no_page_without_the_value_the_refusal_has_the_form(page, demo):
    page.goto(f"{demo.base_url}/document?run=demo&id=nowhere")
    known = demo.tour["example"]["documents"][0]["id"]
    marked(page, "nowhere", "No operator of demo returned").fill(known)
    page.keyboard.press("Enter")
    expect(page.locator(".query")).to_have_text(known)


def test_a_sweep_s_limit_is_marked_in_place(page, serve, tmp_path):
    four_pipelines(db := tmp_path / "traces.duckdb")
    page.goto(f"{serve(db).base_url}/sweeps/four", wait_until="networkidle")
    page.get_by_role("spinbutton", name="Latency budget").fill("0")
    page.keyboard.press("Enter")
    marked(page, "0", "cannot be met").fill("2000")
    page.keyboard.press("Enter")
    expect(page.locator('[aria-invalid="true"]')).to_have_count(0)
