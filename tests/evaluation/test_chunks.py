"""Judgments name documents, and the pipeline returns chunks."""

from dataclasses import replace
from pathlib import Path

import pytest

import ranktrace as rt
from ranktrace import _settings
from ranktrace._redaction import Redactor
from ranktrace_collector import open_store
from ranktrace_collector.backup import back_up
from ranktrace_evaluation import compare, evaluate, explain, save_baseline
from ranktrace_evaluation.chunks import with_all_keys
from ranktrace_evaluation.diagnosis.explain import explanation
from ranktrace_evaluation.gate.baseline import read_baseline
from ranktrace_evaluation.runs import find_run, load_run

GOLD = [{"id": "q", "text": "x", "relevant_doc_ids": ["faq"]}]


def returning(*ids, field="parent_id"):
    hits = [{"id": id, field: id.partition("#")[0]} for id in ids]
    find = rt.operator("retrieve", name="find")(lambda query: hits)
    return lambda query: find(query)


def stored(run, db=None):
    with open_store(db) as store:
        return load_run(store, run)


def fate(run, doc):
    [found] = explain(run, "q", doc=doc).documents
    return found.cause, found.rank


def test_chunks_earn_their_parent_s_grade_once_in_a_run_its_baseline_and_its_backup():
    ids = "manual#1", "faq#0", "faq#1"
    result = evaluate(returning(*ids), dataset=GOLD, corpus=[{"id": id, "text": id} for id in ids])
    assert (result.metrics["mrr@10"], result.metrics["precision@10"], result.warnings) == (0.5, 0.1, ())
    save_baseline(result.run, "main.baseline")
    with open_store(None) as store:
        back_up(store, "copy.duckdb")
    for run in (stored(result.run, "copy.duckdb"), read_baseline(Path("main.baseline"))):
        [query] = run.queries
        assert (run.manifest["chunks"], query.judgments.key("faq#1")) == ("by_parent", "faq")
        assert query.trace.parents == {"manual#1": "manual", "faq#0": "faq", "faq#1": "faq"}


def test_a_run_whose_ids_are_judged_keeps_its_scores_and_is_not_compared_with_one_by_parent():
    mixed = evaluate(returning("faq#reply", "faq"), dataset=GOLD)
    assert (mixed.metrics["mrr@10"], stored(mixed.run).manifest["chunks"]) == (0.5, "by_id")
    assert "--match-on" in mixed.warnings[0]
    whole, chunked = (evaluate(returning(id), dataset=GOLD).run for id in ("faq", "faq#0"))
    assert any("scored differently" in each for each in compare(chunked, mixed.run).reasons)
    assert not any("scored differently" in each for each in compare(whole, chunked).reasons)


def test_judged_chunks_are_not_taken_for_their_parents():
    dataset = [{"id": "q", "text": "x", "relevant_doc_ids": ["faq#1"]}]
    result = evaluate(returning("faq#0", "faq#1"), dataset=dataset)
    assert (result.metrics["mrr@10"], result.warnings, fate(result.run, "faq")) == (0.5, (), ("delivered", 1))


CORPUS = [{"id": id, "text": id, "book": id[:-2]} for id in ("faq#0", "manual#1", "manual#2")]
WAYS = {
    "parents": ("parent_id", {}),
    "pattern": ("other", {"match_pattern": "(.*)#"}),
    "field": ("book", {"match_on": "book"}),
    "corpus": ("other", {"match_on": "book", "corpus": CORPUS}),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_unjudged_document_is_followed_by_its_id_or_its_hash(way, monkeypatch):
    (field, options), keyed = WAYS[way], Redactor(rt.Redaction(id_key="key"))
    with monkeypatch.context() as patch:
        patch.setattr(_settings, "settings", _settings.Settings(redactor=keyed))
        run = evaluate(returning("faq#0", "manual#1", "manual#2", field=field), dataset=GOLD, **options).run
    assert fate(run, keyed.hashed("manual")) == ("delivered", 2)
    [keyless] = explain(run, "q", doc="manual").documents
    assert keyless.cause == "unknown" and "RANKTRACE_ID_KEY" in keyless.account
    monkeypatch.setenv("RANKTRACE_ID_KEY", "key")
    assert [fate(run, doc) for doc in ("manual", "manual#2")] == [("delivered", 2), ("delivered", 3)]


@pytest.mark.parametrize(("way", "cause"), [("pattern", "delivered"), ("field", "unknown")])
def test_a_run_that_kept_only_the_keys_of_judged_documents(way, cause):
    field, options = WAYS[way]
    run = evaluate(returning("faq#0", "manual#1", field=field), dataset=GOLD, **options).run
    with open_store(None) as store:
        record, [query] = find_run(store, run), load_run(store, run).queries
    query = with_all_keys(replace(query, judgments=replace(query.judgments, aliases={"faq#0": "faq"})), record)
    assert explanation(query, record, doc="manual").documents[0].cause == cause
