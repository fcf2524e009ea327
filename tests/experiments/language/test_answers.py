import json
from pathlib import Path

import pytest

import ranktrace as rt
from ranktrace_evaluation import InputError, evaluate
from ranktrace_evaluation.metrics import ANSWER_METRICS
from ranktrace_experiments import Answer, score_answers
from ranktrace_experiments.answers import BUILT_IN, exact_match, token_f1
from tests.evaluation.commands import cli, cli_json
from tests.loopback import completion

CORPUS = [{"id": "a", "title": "Paris", "text": "It is the capital."}]


def answered(*pairs, **options):
    """A run whose queries get these answers, and have these references."""
    find = rt.operator("retrieve", name="find")(lambda query: ["a"])

    @rt.operator("generate")
    def write(query, hits):
        if isinstance(answer := pairs[int(query)][0], Exception):
            raise answer
        return answer

    queries = [{"id": f"q{at}", "text": str(at), "answer": pair[1]} for at, pair in enumerate(pairs)]
    Path("data.json").write_text(json.dumps({"queries": queries, "corpus": CORPUS}))
    return evaluate(lambda query: write(query, find(query)), dataset="data.json", include_unjudged=True, **options).run


@pytest.mark.parametrize(
    ("text", "references", "f1", "exact"),
    [
        ("The Eiffel Tower!", ["eiffel tower"], 1, 1),
        ("in Paris, France", ["Lyon", "Paris"], 0.5, 0),
        ("go go go", ["go stop"], 0.4, 0),
        ("", ["Paris"], 0, 0),
        ("A", ["the"], 0, 0),
        ("東京です", ["東京"], 2 / 3, 0),
    ],
)
def test_token_overlap(text, references, f1, exact):
    answer = Answer("q", "query", text, tuple(references))
    assert (token_f1(answer), exact_match(answer)) == (pytest.approx(f1), exact)


def test_an_answer_that_the_trace_does_not_hold_as_it_was_is_unscored_and_a_failure_is_zero():
    mail = "ada@example.com"
    pairs = [("Paris", "Paris"), (ValueError(), "x"), (mail, mail), ("word " * 900, "word"), ({"text": "x"}, "x")]
    [run] = score_answers(answered(*pairs, ("Paris", None), ("Paris", mail), ("1999", 1999)), "token_f1").runs
    result = run.metrics["token_f1"]
    assert [query.scores["token_f1"] for query in run.queries] == [1, 0, None, None, None, None, None, 1]
    assert (result.n, result.mean, result.bounds) == (3, pytest.approx(2 / 3), (2 / 8, 7 / 8))
    assert [reason[:24] for reason in result.unscored] == [
        "the query has no referen",
        "redaction changed the an",
        "the answer was cut to 4,",
        "the generator returned a",
    ]
    assert (run.failed, run.input_tokens, run.cost_per_1000, result.model_labelled_by) == (1, None, None, None)


def test_judged_metrics_see_what_they_need_and_are_shown_as_model_labelled(server):
    def grade(request):
        if "<answer>Lyon" in request.prompt:
            return completion("I cannot tell.")
        return completion("0" if "<reference>" in request.prompt else "2" if "<document>" in request.prompt else "1")

    server.answer = grade
    run = answered(("Paris", "Rome"), ("Lyon", "Rome"))
    command = ("answers", run, "--dataset", "data.json", "--model", "vllm:judge", "--base-url", server.url)
    result = cli_json(*command)
    metrics = result["runs"][0]["metrics"]
    assert {name: (each["mean"], each["n"], each["model_labelled_by"]) for name, each in metrics.items()} == {
        "token_f1": (0, 2, None),
        "exact_match": (0, 2, None),
        "faithfulness": (1, 1, "vllm:judge"),
        "answer_relevancy": (0.5, 1, "vllm:judge"),
        "correctness": (0, 1, "vllm:judge"),
    }
    assert any(
        r.prompt.startswith("<document>Paris\nIt is the capital.</document>\n\n<answer>Paris") for r in server.seen
    )
    assert (result["usage"]["input_tokens"], tuple(BUILT_IN)) == (600, ANSWER_METRICS)
    shown = cli(*command)
    assert "model-labelled by" in shown.stdout and "all from the cache" in shown.stdout
    assert "3 replies held no clear grade" in shown.stderr


def test_a_user_s_function_is_a_metric():
    run = answered(("Paris", None), ("It is Lyon", None))
    Path("own_metrics.py").write_text("def quotes(answer):\n    return answer.text in answer.context[0]\n")
    result = cli_json("answers", run, "--metric", "own_metrics.py:quotes", "--dataset", "data.json")
    assert result["runs"][0]["metrics"]["quotes"]["mean"] == 0.5
    [skipped] = score_answers(run, lambda answer: None).runs[0].metrics.values()
    assert (skipped.mean, skipped.bounds) == (None, (0, 1))
    for function, words in ((lambda answer: 5, "gave 5 for query q0"), (lambda answer: 1 / 0, "ZeroDivisionError")):
        with pytest.raises(InputError, match=words):
            score_answers(run, function)


def test_what_cannot_be_scored_is_a_clear_error(server):
    labelled = [{"text": "socks", "relevant_doc_ids": ["a"]}]
    bare, run = evaluate(lambda query: ["a"], dataset=labelled).run, answered(("Paris", None))
    model = ("--model", "vllm:judge", "--base-url", server.url)
    for arguments, words in (
        ((bare, "--metric", "faithfulness", *model), "its pipeline returns a ranking"),
        ((run, "--metric", "faithfulness"), "Name one with --model"),
        ((run, "--metric", "faithfulness", *model), "pass the --corpus"),
        ((run,), "no reference answer"),
        ((run, "--metric", "bleu"), "unknown answer metric"),
    ):
        assert words in cli("answers", *arguments, code=2).stderr
    with pytest.raises(InputError, match="scores a generated answer, not a ranking"):
        evaluate(lambda query: ["a"], dataset=labelled, metrics=["faithfulness"])
    assert not server.seen
