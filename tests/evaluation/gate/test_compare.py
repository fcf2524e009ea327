import hashlib
from dataclasses import replace
from pathlib import Path

import pytest

import ranktrace as rt
from benchmarks import gate_simulation
from ranktrace import _settings
from ranktrace._redaction import Redactor
from ranktrace_collector import open_store
from ranktrace_evaluation import InputError, compare, evaluate, save_baseline
from ranktrace_evaluation.gate.comparison import compare_runs
from ranktrace_evaluation.gate.policy import load_policy
from ranktrace_evaluation.gate.significance import mean_evidence
from ranktrace_evaluation.runs import load_run
from tests.evaluation.gate.shop import pipeline, policy, quality, queries, run

FIXED = policy(fixed_suite=True)


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "traces.duckdb"


@pytest.fixture(scope="module")
def made(db):
    """Gives a run in memory, evaluating each variant once."""
    runs = {}

    def make(n=40, **faults):
        if (key := repr((n, faults))) not in runs:
            id = run(n, db=db, **faults)
            with open_store(db) as store:
                runs[key] = load_run(store, id)
        return runs[key]

    return make


def gate(old, new, rules=None):
    return compare_runs(old, replace(new, id="another") if new.id == old.id else new, load_policy(rules))


def noted(made_run, **manifest):
    return replace(made_run, manifest={**made_run.manifest, **manifest})


def timed(made_run, milliseconds):
    def slowed(query, time):
        root = query.trace.root
        return replace(query, trace=query.trace._replace(root=root._replace(end_ns=root.start_ns + int(time * 1e6))))

    return replace(made_run, queries=[slowed(*both) for both in zip(made_run.queries, milliseconds, strict=True)])


def test_unchanged_queries_hold_until_there_are_as_many_as_it_said(made):
    few = gate(made(10), made(10))
    [check] = few.checks
    assert (few.verdict, check.n, check.delta, check.ties, check.queries_to_settle) == ("HOLD", 10, 0, 10, 149)
    assert "about 149" in few.summary
    enough = gate(made(149), made(149))
    assert (enough.verdict, enough.reasons, enough.warnings, enough.lost) == ("PASS", (), (), ())


def test_the_simulation_decides_as_the_gate_does(made):
    good, bad, seen = made(149), made(149, hidden=range(149)), set()
    for lost in range(10):
        mixed = replace(bad, queries=[*bad.queries[:lost], *good.queries[lost:]])
        simulated = gate_simulation.verdict(mean_evidence([-1] * lost + [0] * (149 - lost), gate_simulation.MARGIN))
        assert gate(good, mixed).verdict == simulated
        seen.add(simulated)
    assert seen == {"PASS", "HOLD", "FAIL"}


def test_a_fixed_suite_is_judged_on_what_was_observed(made):
    assert gate(made(10), made(10), FIXED).verdict == "PASS"
    old, new = made(), made(hidden=[3])
    assert gate(old, new).verdict == "HOLD"
    failed = gate(old, new, FIXED)
    assert (failed.verdict, failed.checks[0].interval, failed.checks[0].p_beyond) == ("FAIL", None, None)
    assert gate(old, new, policy(quality(max_regression=0.025), fixed_suite=True)).verdict == "PASS"


def test_too_few_queries_cannot_pass_but_can_fail(made):
    rules = policy(fixed_suite=True, min_queries=50)
    held = gate(made(), made(), rules)
    assert (held.verdict, held.checks[0].queries_to_settle) == ("HOLD", 50)
    assert gate(made(), made(dead=True), rules).verdict == "FAIL"


@pytest.mark.parametrize(
    ("fault", "count", "operator", "origin", "reason"),
    [
        ({"hidden": range(20)}, 20, "acl", "acl", "dropped by acl"),
        ({"width": 12}, 40, "fusion", "fusion", "dropped by fusion"),
        ({"demoted": range(25)}, 25, "top", "rerank", "dropped by top, after rerank ranked them lower"),
        ({"depth": 5}, 20, None, "dense", "never retrieved: dense no longer finds them"),
        ({"skip": "dense"}, 20, None, "dense", "never retrieved: dense found them, and no longer runs"),
        ({"skip": "rerank"}, 40, "top", "rerank", "dropped by top, as rerank no longer runs to rank them higher"),
        ({"raises": True}, 20, "dense", "dense", "missed when dense failed"),
    ],
)
def test_a_planted_fault_fails_and_is_named(made, fault, count, operator, origin, reason):
    result = gate(made(), made(**fault))
    [loss] = result.lost
    assert (result.verdict, result.gained) == ("FAIL", 0)
    assert (loss.count, loss.operator, loss.origin, loss.reason) == (count, operator, origin, reason)
    assert (result.checks[0].losses, result.checks[0].delta) == (count, pytest.approx(-count / 40))
    assert origin in result.summary
    repaired = gate(made(**fault), made())
    assert (repaired.verdict, repaired.gained, repaired.lost) == ("PASS", count, ())


def test_a_filter_that_kept_the_document_is_not_blamed_for_the_order_it_was_given():
    def search(order):
        find = rt.operator("retrieve", name="find")(lambda query: ["r0", "x", "hidden", "y"])
        fusion = rt.operator("fuse", name="fusion")(lambda hits: hits[::order])
        acl = rt.operator("filter", name="acl")(lambda hits: [id for id in hits if id != "hidden"])
        top = rt.operator("select", name="top")(lambda hits: hits[:2])
        return lambda query: top(acl(fusion(find(query))))

    old, new = (evaluate(search(order), dataset=queries(1)).run for order in (1, -1))
    [loss] = compare(old, new, policy=FIXED).lost
    assert (loss.origin, loss.reason) == ("fusion", "dropped by top, after fusion ranked them lower")


def test_a_fall_within_the_top_is_traced_to_the_first_operator_that_scores_lower():
    old, new = (
        evaluate(rt.operator("rerank", name="order")(lambda query, ids=ids: ids), dataset=queries(1)).run
        for ids in (["r0", "x"], ["x", "r0"])
    )
    summary = compare(old, new, policy=FIXED).summary
    assert summary.endswith("no relevant document left the top 10, and order is the first operator to score lower.")


def test_it_shows_what_changed_and_each_querys_traces(made):
    old, new = made(), made(width=12, skip="rerank")
    result = gate(old, new)
    changes = {change.what: (change.baseline, change.candidate) for change in result.changes}
    assert changes == {
        "fusion.k": ("30", "12"),
        "operator rerank": ("rerank of acl", None),
        "top's inputs": ("rerank", "acl"),
    }
    operators = {operator.name: operator for operator in result.operators}
    assert list(operators) == ["lexical", "dense", "fusion", "acl", "rerank", "top"]
    assert (operators["fusion"].recall, operators["rerank"].value) == ((1, 0), (1, None))
    first = result.queries[0]
    assert (first.query, first.baseline, first.candidate) == ("item 0", {"ndcg@10": 1}, {"ndcg@10": 0})
    assert (first.baseline_trace, first.candidate_trace) == (old.queries[0].trace.id, new.queries[0].trace.id)


def test_checks_on_an_operator_a_slice_and_listed_queries(made):
    rules = policy(
        quality(metric="recall@20", operator="fusion"),
        quality(metric="recall@3", slice={"lang": "de"}),
        quality(slice={"lang": ["en", "fr"]}),
        {"metric": "mrr", "queries": ["q1", "q2"]},
        {"metric": "mrr", "queries": ["q1", "q4"], "max_regression": 0.6},
        fixed_suite=True,
    )
    result = gate(made(), made(hidden=range(0, 40, 4)), rules)
    assert [(check.verdict, check.n) for check in result.checks] == [
        ("PASS", 40),
        ("FAIL", 10),
        ("PASS", 30),
        ("PASS", 2),
        ("FAIL", 2),
    ]
    assert "q4 (1.0000 to 0.0000)" in result.reasons[1]
    assert (result.metric, result.k) == ("recall@3", 3)


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        (quality(slice={"lang": "fr"}), "lang is one of de, en"),
        (quality(slice={"language": "de"}), "The keys are lang"),
        (quality(operator="bm25"), "the baseline never called 'bm25'"),
        (quality(operator="rerank"), "the candidate never called 'rerank'"),
        (quality(operator="lexical", metric="ndcg@5"), "both runs score zero"),
        (quality(queries=["q1", "q99"]), "1 query (q99)"),
        (quality(metric="temporal_recall@10"), "needs the age"),
        ({"metric": "latency_p50", "operator": "rerank", "max": 100}, "never called"),
        ({"metric": "cost_per_1000", "max": 100}, "declares no price"),
    ],
)
def test_a_check_without_evidence_blocks_whatever_the_others_say(made, check, cause):
    rules = policy(quality(metric="recall@20", operator="fusion"), check, fixed_suite=True)
    result = gate(made(), made(skip="rerank"), rules)
    assert [result.verdict, *(check.verdict for check in result.checks)] == ["BLOCK", "PASS", "BLOCK"]
    assert cause in result.reasons[0]


def test_failed_queries_block_unless_allowed_and_never_favour_the_candidate(made):
    good, crashing = made(), made(crashes=[1, 2])
    for runs in ((good, crashing), (crashing, good)):
        blocked = gate(*runs, policy(quality(max_regression=0.5), fixed_suite=True, max_failure_rate=0.04))
        assert (blocked.verdict, blocked.checks[0].verdict) == ("BLOCK", "BLOCK")
        assert "failed on 2 of 40 queries (q1, q2)" in blocked.summary
        assert "TimeoutError: too slow" in blocked.reasons[0]
    assert gate(good, crashing, FIXED).verdict == "BLOCK"
    allowed = policy(fixed_suite=True, max_failure_rate=0.05)
    assert gate(good, crashing, allowed).checks[0].delta == pytest.approx(-0.05)
    # Scored as zeros, the baseline's two failures would cancel the candidate's two losses.
    masked = gate(crashing, made(hidden=[5, 6]), allowed)
    assert (masked.verdict, masked.n, masked.checks[0].wins) == ("FAIL", 38, 0)


def test_different_query_sets_block_unless_expected(made):
    whole, part = made(), made(options={"limit": 10})
    for runs in ((whole, part), (part, whole)):
        blocked = gate(*runs, FIXED)
        assert blocked.verdict == "BLOCK"
        assert "--limit 10" in blocked.summary
        expected = gate(*runs, policy(fixed_suite=True, expect_changed=["queries"]))
        assert (expected.verdict, expected.n) == ("PASS", 10)
        assert "only the 10 in both" in expected.warnings[0]
    both = gate(part, part, FIXED)
    assert (both.verdict, "--limit 10" in both.warnings[0]) == ("PASS", True)
    apart = gate(part, made(dataset=queries(3, first=50)), policy(fixed_suite=True, expect_changed=["queries"]))
    assert (apart.verdict, apart.n) == ("BLOCK", 0)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"relevant_doc_ids": {"r0": 2}}, "different judgments for 1 query (q0)"),
        ({"text": "thing 0"}, "different texts for 1 query (q0)"),
        ({"filters": {"shop": 1}}, "filters"),
        ({"metadata": {"lang": "en"}}, "disagree on whether"),
    ],
)
def test_an_edited_dataset_blocks(made, edit, cause):
    first, *rest = queries(10)
    rules = policy(quality(slice={"lang": "de"}), fixed_suite=True, expect_changed=["queries", "corpus"])
    result = gate(made(10), made(dataset=[first | edit, *rest]), rules)
    assert result.verdict == "BLOCK"
    assert cause in result.summary


def test_the_order_of_queries_does_not_matter(made):
    assert gate(made(10), made(dataset=queries(10)[::-1]), FIXED).verdict == "PASS"


@pytest.mark.parametrize("name", ["corpus", "index", "model"])
def test_an_unexpected_revision_blocks(made, name):
    old, new = (noted(made(10), revisions={name: [revision], "version": [revision]}) for revision in "ab")
    others = [other for other in ("corpus", "index", "model") if other != name]
    blocked = gate(old, new, policy(fixed_suite=True, expect_changed=others))
    assert (blocked.verdict, blocked.summary) == ("BLOCK", f"The {name} is a in the baseline and b in the candidate.")
    assert gate(old, made(10), FIXED).verdict == "BLOCK"
    assert gate(old, new, policy(fixed_suite=True, expect_changed=name)).verdict == "PASS"


def test_an_edited_corpus_blocks_unless_expected(made):
    old, new = (
        made(3, options={"corpus": [{"id": f"r{i}", "text": text} for i in range(3)]}) for text in ("old", "new")
    )
    assert "corpora have different contents" in gate(old, new, FIXED).summary
    assert gate(old, new, policy(fixed_suite=True, expect_changed=["corpus"])).verdict == "PASS"


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ({"stale": [{"query_id": "q1", "doc_id": "r1", "change": "edited"}]}, "r1 was edited"),
        ({"index_incomplete": True}, "declared incomplete"),
        ({"options": {"exclude_query_id": True}}, "scored differently"),
    ],
)
def test_unsound_evidence_on_either_side_blocks(made, manifest, cause):
    sound, unsound = made(10), noted(made(10), **manifest)
    for runs in ((sound, unsound), (unsound, sound)):
        result = gate(*runs, policy(fixed_suite=True, expect_changed=["corpus", "index"]))
        assert (result.verdict, cause in result.summary) == ("BLOCK", True)


def test_ids_that_match_no_judgment_are_no_evidence_however_many_the_queries(made):
    mismatched = made(dataset=[query | {"relevant_doc_ids": ["doc-1"]} for query in queries(150)])
    assert gate(mismatched, mismatched).verdict == "BLOCK"


def test_hashed_ids_compare_with_one_key_and_score_with_two(db, monkeypatch):
    def hashed(key, **faults):
        settings = _settings.settings
        with monkeypatch.context() as patch:
            patch.setattr(_settings, "settings", replace(settings, redactor=Redactor(rt.Redaction(id_key=key))))
            return run(20, db=db, **faults)

    old = hashed("one")
    same = compare(old, hashed("one", hidden=range(15)), db=db)
    assert (same.verdict, same.lost[0].operator, same.lost[0].documents[0].id[:5]) == ("FAIL", "acl", "hash:")
    other = compare(old, hashed("two", hidden=range(15)), db=db)
    assert (other.verdict, other.checks, other.lost) == ("FAIL", same.checks, ())
    assert "hash document ids differently" in other.warnings[0]
    assert "left the top" not in other.summary


def test_a_trec_run_compares_with_a_callable_but_has_no_latency(db, made):
    Path("qrels").write_text("".join(f"q{i} 0 r{i} 1\n" for i in range(10)))
    Path("run").write_text("".join(f"q{i} Q0 r{i} 1 1.0 x\n" for i in range(10)))
    trec = evaluate(trec_run="run", qrels="qrels", db=db).run
    assert compare("run", made(10).id, policy=FIXED, db=db).verdict == "PASS"
    timed_policy = policy({"metric": "latency_p50", "max": 100}, fixed_suite=True)
    assert "no timings" in compare(made(10).id, trec, policy=timed_policy, db=db).summary
    Path("run").write_text("q0 Q0 r0 1 1.0 x\n")
    short = evaluate(trec_run="run", qrels="qrels", db=db).run
    assert compare(trec, short, policy=FIXED, db=db).verdict == "BLOCK"


def test_latency_is_judged_with_its_uncertainty(made):
    def verdict(old, new, **check):
        runs = (timed(made(len(times)), times) for times in (old, new))
        return gate(*runs, policy({"metric": "latency_p95", **check})).checks[0]

    few = verdict([10] * 40, [10] * 40, max=50)
    assert (few.verdict, few.candidate, few.interval, few.queries_to_settle) == ("HOLD", 10, (10, None), 59)
    assert verdict([10] * 149, [10] * 149, max=50).verdict == "PASS"
    assert verdict([10] * 149, [10] * 129 + [60] * 20, max=50).verdict == "FAIL"
    assert verdict([10] * 149, [11] * 149, max_increase="20%").verdict == "PASS"
    slower = verdict([10] * 149, [13] * 149, max_increase="20%")
    assert (slower.verdict, slower.interval) == ("FAIL", pytest.approx((0.3, 0.3)))


def test_latency_gains_nothing_from_failures_or_another_machine(made):
    rules = policy({"metric": "latency_p95", "max": 1e6}, max_failure_rate=0.5)
    assert gate(made(), made(crashes=range(10)), rules).verdict == "FAIL"
    elsewhere = noted(made(), platform={**made().manifest["platform"], "cpus": "999"})
    result = gate(elsewhere, made(), policy({"metric": "latency_p50", "max_increase": "900%"}))
    assert (result.verdict, "cpus 999" in result.summary) == ("BLOCK", True)


def test_cost_comes_from_declared_prices(made):
    cheap, dear = made(price=0.001, width=20), made(price=0.001)
    rules = policy(*({"metric": "cost_per_1000", **limit} for limit in ({"max": 40}, {"max_increase": "10%"})))
    result = gate(cheap, dear, rules)
    assert [check.verdict for check in result.checks] == ["PASS", "FAIL"]
    assert (result.checks[0].baseline, result.checks[0].candidate) == pytest.approx((20, 30))
    assert gate(dear, made(skip="rerank"), rules).verdict == "PASS"
    assert "rerank declared a price" in gate(dear, made(), rules).summary
    assert "the pipeline declared a price" in gate(made(options={"cost_per_query": 0.01}), made(), rules).summary
    assert "baseline declares no price" in gate(made(), dear, rules).summary


def test_warm_up_is_in_no_latency_and_concurrency_must_match(made):
    warmed = timed(made(options={"warmup": 2}), [900, 900, *[10] * 38])
    [check] = gate(made(), warmed, policy({"metric": "latency_p99", "max": 11}, fixed_suite=True)).checks
    assert (check.verdict, check.n) == ("PASS", 38)
    rules = policy({"metric": "latency_p50", "max_increase": "900%"})
    assert "concurrency 1 and 2" in gate(made(), made(options={"concurrency": 2}), rules).summary


def test_edited_evidence_blocks_even_if_the_corpus_was_expected_to_change():
    pinned = [{"query_id": "q0", "doc_id": "r0", "score": 1, "evidence_hash": hashlib.sha256(b"old").hexdigest()}]
    dataset = {"queries": [{"id": "q0", "text": "item 0"}], "qrels": pinned}
    old, new = (evaluate(pipeline(), corpus=[{"id": "r0", "text": text}], **dataset).run for text in ("old", "new"))
    result = compare(old, new, policy=policy(fixed_suite=True, expect_changed=["corpus"]))
    assert (result.verdict, "r0 was edited" in result.summary) == ("BLOCK", True)


def test_chunks_of_other_sizes_compare_by_their_documents():
    old, new = (
        evaluate(lambda query, ids=ids: ids, dataset=queries(1), match_pattern="(.*)#").run
        for ids in (["r0#1", "r0#2"], ["x#7", "r0#9"])
    )
    [check] = compare(old, new, policy=policy({"metric": "mrr", "queries": ["q0"]})).checks
    assert (check.verdict, check.baseline, check.candidate) == ("FAIL", 1, 0.5)


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ({"dead": True}, "dense now returns nothing"),
        ({"raises": True}, "dense now fails on 20 queries"),
    ],
)
def test_a_broken_lane_is_reported_though_the_metric_holds(made, fault, warning):
    lexical_only = queries(40)[::2]
    result = gate(made(dataset=lexical_only), made(dataset=lexical_only, **fault), FIXED)
    assert result.verdict == "PASS"
    assert [warning in each for each in result.warnings] == [True]


def test_a_fallen_slice_and_empty_results_are_reported_though_the_mean_holds(made):
    result = gate(made(demoted=range(1, 40, 4)), made(demoted=range(0, 40, 4)), FIXED)
    assert (result.verdict, result.checks[0].delta) == ("PASS", 0)
    assert result.warnings == ("ndcg@10 fell from 1.0000 to 0.0000 on the 10 queries with lang=de.",)
    old = evaluate(lambda query: ["r0"], dataset=queries(4)).run
    new = evaluate(lambda query: ["r0"] if query < "item 2" else [], dataset=queries(4)).run
    result = compare(old, new, policy=FIXED)
    assert (result.verdict, result.warnings) == ("PASS", ("queries with no result rose from 0 to 2 (newly: q2, q3).",))


def test_a_slice_that_fell_about_as_the_rest_did_is_not_singled_out(made):
    # Six of the ten German queries, and fifteen of the other thirty.
    hidden = [*range(0, 24, 4), *[n for n in range(40) if n % 4][::2]]
    assert [each for each in gate(made(), made(hidden=hidden), FIXED).warnings if "lang=" in each] == []


def test_a_run_compared_with_itself_says_so(db, made):
    assert "both sides are one run" in compare(made(10).id, made(10).id, db=db).warnings[0]
    old, new = run(2), run(2, dead=True)
    with pytest.raises(InputError, match=f"give {old} {new}"):
        compare("search", "search")


def test_an_open_store_gives_the_same_and_reads_no_file(db, made):
    old, new = made().id, made(dead=True).id
    expected = compare(old, new, db=db)
    save_baseline(old, "main.baseline", db=db)
    with open_store(db) as store:
        assert compare_runs(load_run(store, old), load_run(store, new), load_policy(None)) == expected
        with pytest.raises(InputError, match="no run"):
            load_run(store, "main.baseline")


def test_judged_queries_that_neither_run_had_text_for_block():
    given = {"queries": [{"id": "q1", "text": "a"}], "qrels": {"q1": {"a": 1}, "q2": {"b": 1}}}
    old, new = (evaluate(lambda query: [query], **given).run for _ in range(2))
    blocked = compare(old, new, policy=FIXED)
    assert (blocked.verdict, "q2" in blocked.blocks[0]) == ("BLOCK", True)
    assert compare(old, new, policy=FIXED | {"expect_changed": ["queries"]}).verdict == "PASS"


def test_a_run_that_several_versions_answered_blocks():
    def deployed(query):
        rt.annotate(version=query)
        return [query]

    dataset = [{"id": text, "text": text, "relevant_doc_ids": [text]} for text in "ab"]
    old, new = (evaluate(search, dataset=dataset).run for search in (lambda query: [query], deployed))
    assert compare(old, new, policy=FIXED).verdict == "BLOCK"


@pytest.mark.parametrize(("after", "warned"), [("abcdef", False), ("acdefb", True)])
def test_unjudged_results_are_warned_of_only_if_they_displace_judged_ones(tmp_path, after, warned):
    queries = [{"id": str(n), "text": "q", "relevant_doc_ids": ["a", "b"]} for n in range(3)]
    runs = []
    for ids in "ab", after:
        id = evaluate(lambda query, ids=ids: list(ids), dataset=queries, db=tmp_path / "traces.duckdb").run
        with open_store(tmp_path / "traces.duckdb") as store:
            runs.append(load_run(store, id))
    assert any("judged@10" in warning for warning in gate(*runs).warnings) == warned
