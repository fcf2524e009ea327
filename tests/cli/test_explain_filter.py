import ranktrace as rt
from ranktrace_evaluation import evaluate
from tests.support import cli


def test_a_search_without_judgments_shows_what_its_filter_dropped():
    find = rt.operator("retrieve", name="find")(lambda query: ["a", "secret", "b", "draft"])
    allowed = rt.operator("filter", name="allowed")(lambda hits: [id for id in hits if len(id) == 1])
    run = evaluate(lambda query: allowed(find(query)), queries=[{"id": "1", "text": "q"}], include_unjudged=True).run
    assert "a, b; DROPPED secret, draft" in cli("explain", run, "--query", "1").stdout
