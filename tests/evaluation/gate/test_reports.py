from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from ranktrace_evaluation import InputError, compare
from ranktrace_evaluation.gate.report import build_verdict, comparison_junit, comparison_markdown, parse_fail_on
from tests.evaluation.gate.shop import policy, quality, run

AWKWARD = ["<b>x</b> | *a* _b_ `c` [d](e) ~~f~~ &amp; \\", "# title", "1. one", "- item", "> quote", "---", "a_b_c"]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """One check of each verdict."""
    db = tmp_path_factory.mktemp("reports") / "traces.duckdb"
    checks = quality(), quality(max_regression=0.9), quality(max_regression=0.5), quality(slice={"lang": "fr"})
    return compare(run(db=db), run(db=db, hidden=range(20)), policy=policy(*checks), db=db)


def inline_texts(markdown):
    tokens = [token for token in MarkdownIt().enable(["table", "strikethrough"]).parse(markdown) if token.children]
    assert {child.type for token in tokens for child in token.children} == {"text"}
    return ["".join(child.content for child in token.children) for token in tokens]


def test_markdown_has_the_verdict_the_figures_and_the_cause(result):
    texts = inline_texts(comparison_markdown(result))
    assert {"Retrieval gate: BLOCK", "-0.5000", "0/20/20", "20 dropped by acl", result.reasons[0]} <= set(texts)


@pytest.mark.parametrize("text", AWKWARD)
def test_users_text_stays_text_in_markdown(result, text):
    shown = replace(result, reasons=(text,), warnings=(text,), queries=(replace(result.queries[0], query=text),))
    assert inline_texts(comparison_markdown(shown)).count(text) == 3


def test_markdown_mentions_nobody_and_links_nothing(result):
    written = comparison_markdown(replace(result, warnings=("@team\n\n#12 https://a.test www.a.test me@a.test",)))
    [line] = [text for text in inline_texts(written) if "team" in text]
    assert line.replace("\u200b", "") == "@team #12 https://a.test www.a.test me@a.test"
    assert not any(linked in line for linked in ("@team", "#12", "://", "www.", "@a"))


@pytest.mark.parametrize(
    ("fail_on", "outcomes", "build"),
    [
        (None, ["failure", "system-out", "failure", "error"], "BLOCK"),
        (["FAIL", "hold"], ["failure", "system-out", "failure", "skipped"], "FAIL"),
        ("hold", ["skipped", "system-out", "failure", "skipped"], "HOLD"),
        ("none", ["skipped", "system-out", "skipped", "skipped"], "PASS"),
    ],
)
def test_junit_fails_exactly_when_the_build_does(result, fail_on, outcomes, build):
    failing = parse_fail_on(fail_on)
    [suite] = ElementTree.fromstring(comparison_junit(result, failing))
    assert [case[0].tag for case in suite.iter("testcase")] == ["system-out", *outcomes]
    counts = [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == [5, *map(outcomes.count, ("failure", "error", "skipped"))]
    assert build_verdict(result, failing) == build


def test_users_text_stays_text_in_junit(result):
    written = comparison_junit(replace(result, blocks=('<a b="c">&]]>\x00\x1b\ud800 é',)), {"BLOCK"})
    message = ElementTree.fromstring(written.encode()).find(".//error").get("message")
    assert message == 'BLOCK: <a b="c">&]]>\\x00\\x1b\\ud800 é'


@pytest.mark.parametrize("given", ["", "pass", "fial", "none,fail", []])
def test_a_slip_in_fail_on_is_refused(given):
    with pytest.raises(InputError, match="cannot fail on"):
        parse_fail_on(given)
