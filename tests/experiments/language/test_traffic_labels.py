"""From production traffic to a scored run: `queries`, `evaluate`, `judge --save-qrels`, `evaluate --qrels`."""

import json
import re
import stat
from pathlib import Path

import pytest

import ranktrace as rt
from ranktrace._export.wire import encode_request
from ranktrace_collector import open_store
from ranktrace_evaluation import InputError, compare, evaluate, explain, export_queries, report, save_baseline, snapshot
from ranktrace_evaluation.datasets import load_dataset, read_queries
from ranktrace_evaluation.identifiers import stored_query_id
from ranktrace_evaluation.query_sample import query_id
from ranktrace_experiments import judge
from ranktrace_integrations.language_models import LanguageModel
from ranktrace_replay import replay
from tests.dashboard.pipelines import recording
from tests.evaluation.commands import cli, cli_json
from tests.loopback import completion

CORPUS = [{"id": id, "text": f"{id} says {grade}"} for id, grade in zip("abc", "021", strict=True)]
TEXTS = ["socks", "=1+1", 'a "tent",\nfor two\u2028', "größe 42", *(f"item {n}" for n in range(20))]


@rt.operator("retrieve")
def find(query, k=3):
    return list("abc")[:k]


@rt.pipeline
def search(query):
    return find(query)


def serve(texts, service="shop", version=None, **redaction):
    with recording(service, **redaction) as traces:
        for text in texts:
            search(text)
    with open_store(None, create=True) as store:
        labelled = [trace._replace(labels={"version": version}) if version else trace for trace in traces]
        store.ingest(encode_request(labelled, service))


def texts_in(file):
    return [query.text for query in read_queries(file)]


def rows_in(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


@pytest.fixture
def model(server):
    server.answer = lambda request: completion(re.search(r"says (\w+)", request.prompt)[1])
    return LanguageModel("vllm:judge", base_url=server.url, api_key_env="TEST_KEY", retries=0)


def test_distinct_queries_are_written_as_they_were_asked_and_the_rest_are_counted():
    serve([*TEXTS, "socks", "socks", "mail ann@example.com", " \n"])
    evaluate(search, dataset=[{"id": "1", "text": "of a run", "relevant_doc_ids": ["a"]}])
    result = cli_json("queries", "all.jsonl")
    assert [result[key] for key in ("n", "distinct", "searches", "redacted", "without_text")] == [24, 24, 28, 1, 1]
    assert sorted(texts_in("all.jsonl")) == sorted(TEXTS)
    assert {row["text"]: row["searches"] for row in rows_in("all.jsonl") if row["searches"] > 1} == {"socks": 3}
    assert stat.S_IMODE(Path("all.jsonl").stat().st_mode) == 0o600


def test_a_sample_is_fixed_by_its_seed_and_ids_by_their_texts():
    serve(TEXTS)
    for name, options in {"a": {"limit": 5}, "b": {"limit": 9}, "c": {"limit": 5, "seed": 1}}.items():
        export_queries(f"{name}.jsonl", **options)
    assert rows_in("a.jsonl") == rows_in("b.jsonl")[:5] and set(texts_in("a.jsonl")) != set(texts_in("c.jsonl"))
    ids = [query_id(str(n)) for n in range(5_000)]
    assert len(set(ids)) == len(ids) and list(map(stored_query_id, ids)) == ids


def test_searches_are_selected():
    serve(["old"], version="1")
    serve(["new"], version="2")
    serve(["help"], service="support")
    for number, (flags, expected) in enumerate(
        [
            (["--version", "2"], ["new"]),
            (["--service", "support"], ["help"]),
            (["--pipeline", "search", "--since", "1h"], ["help", "new", "old"]),
        ]
    ):
        cli("queries", f"{number}.jsonl", *flags)
        assert sorted(texts_in(f"{number}.jsonl")) == expected
    for words in (["x.jsonl", "--until", "1h"], ["x.jsonl", "--version", "3"], ["x.csv"], ["0.jsonl"]):
        cli("queries", *words, code=2)
    assert texts_in("0.jsonl") == ["new"] and not Path("x.jsonl").exists()


def test_dropped_queries_are_counted_as_redacted():
    serve(["socks"], drop_query=True)
    with pytest.raises(InputError, match="1 search whose query redaction"):
        export_queries("none.jsonl")


def test_from_traffic_to_a_run_that_is_marked_as_a_judged_one_is(server, model):
    serve(TEXTS)
    cli("queries", "queries.jsonl", "--limit", "6")
    Path("corpus.jsonl").write_text("".join(json.dumps(each) + "\n" for each in CORPUS))
    unlabelled = evaluate(search, queries="queries.jsonl", include_unjudged=True)
    assert not any("passed over" in text or "metadata" in text for text in unlabelled.warnings)
    connection = ["--model", model.name, "--base-url", server.url, "--api-key-env", "TEST_KEY"]
    judged = cli_json("judge", unlabelled.run, "--corpus", "corpus.jsonl", *connection, "--save-qrels", "qrels.jsonl")
    assert [row["model_labelled_by"] for row in rows_in("qrels.jsonl")] == ["vllm:judge"] * 18
    copy, dataset = judged["runs"][0], {"queries": "queries.jsonl", "qrels": "qrels.jsonl"}

    result = evaluate(search, **dataset, metrics=copy["metrics"])
    assert result.metrics == pytest.approx(copy["metrics"]) and 0 < result.metrics["ndcg@10"] < 1
    stored = report(result.run)
    for shown in (result, stored.evaluation):
        assert shown.model_labelled_by == "vllm:judge" and sum("model-labelled" in w for w in shown.warnings) == 1
    assert "model-labelled" in stored.manifest.tags
    assert stored.manifest.label_hash == report(copy["run"]).manifest.label_hash
    assert "Model-labelled" in explain(result.run, rows_in("queries.jsonl")[0]["id"]).notes[0]
    assert "model-labelled" in " ".join(replay(result.run, set={"find.k": 2}, live=True).assumes)
    with open_store(None) as store:
        assert not any(row.judgments for row in store.run_queries(result.run))

    save_baseline(result.run, "main.baseline")
    for baseline in (copy["run"], "main.baseline"):
        verdict = compare(baseline, result.run)
        assert verdict.verdict != "BLOCK" and any("model-labelled" in text for text in verdict.warnings)
    unmarked = [{key: row[key] for key in ("query_id", "doc_id", "grade")} for row in rows_in("qrels.jsonl")]
    people = evaluate(search, queries="queries.jsonl", qrels=unmarked)
    assert people.model_labelled_by is None and compare(people.run, result.run).verdict == "BLOCK"
    with pytest.raises(InputError, match="model-labelled already"):
        judge(result.run, model, corpus=CORPUS)

    Path("run.trec").write_text(f"{rows_in('queries.jsonl')[0]['id']} Q0 b 1 1.0 x\n")
    assert evaluate(trec_run="run.trec", qrels="qrels.jsonl", store=False).model_labelled_by == "vllm:judge"
    snapshot(CORPUS).pin("qrels.jsonl", "pinned.jsonl")
    assert {row["model_labelled_by"] for row in rows_in("pinned.jsonl")} == {"vllm:judge"}


@pytest.mark.parametrize("only_unjudged", [False, True])
def test_peoples_judgments_and_the_models_stay_apart(model, only_unjudged):
    queries = [{"id": "q", "text": "socks"}]
    run = evaluate(search, queries=queries, qrels=[{"query_id": "q", "doc_id": "a", "grade": 1}]).run
    for _ in range(2):  # The file that it wrote may be replaced.
        judge(run, model, corpus=CORPUS, only_unjudged=only_unjudged, save_qrels="out.jsonl")
    result = evaluate(search, queries=queries, qrels="out.jsonl")
    with open_store(None) as store:
        [row] = store.run_queries(result.run)
    expected = ({"a": 1}, {"b": 1, "c": 1}) if only_unjudged else ({}, {"a": 0, "b": 2, "c": 1})
    assert (row.judgments, row.details["model_grades"]) == expected
    assert report(result.run).manifest.model_labels.only_unjudged is only_unjudged


@pytest.mark.parametrize("content", ['{"query_id": "q", "doc_id": "a", "grade": 1}', '{"id": "a", "text": "t"}'])
def test_no_other_file_is_replaced_and_no_call_is_made(server, model, content):
    run = evaluate(search, queries=[{"id": "q", "text": "socks"}], include_unjudged=True).run
    Path("mine.jsonl").write_text(content)
    for file in ("mine.jsonl", "labels.tsv", "missing/labels.jsonl"):
        with pytest.raises(InputError, match=file):
            judge(run, model, corpus=CORPUS, save_qrels=file)
    assert Path("mine.jsonl").read_text() == content and not server.seen


@pytest.mark.parametrize("order", [1, -1])
def test_a_grade_that_people_gave_too_is_theirs(order):
    row = {"query_id": "q", "doc_id": "a", "grade": 1}
    rows = [row, row | {"model_labelled_by": "m"}, row | {"doc_id": "b", "model_labelled_by": "m"}]
    assert load_dataset(qrels=rows[::order]).model_labels("q") == {"b": "m"}


def test_a_mark_is_read_from_a_table_and_never_dropped_beside_a_list():
    Path("qrels.csv").write_text("query_id,doc_id,grade,model_labelled_by\nq,a,1,\nq,b,2,m\n")
    assert load_dataset(qrels="qrels.csv").model_labels("q") == {"b": "m"}
    with pytest.raises(InputError, match="model_labelled_by"):
        load_dataset([{"id": "q", "text": "t", "relevant_doc_ids": ["a"], "model_labelled_by": "m"}])
