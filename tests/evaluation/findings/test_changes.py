"""Changes are planted in pipelines over real scores. `seed` is an argument so that a test can be tried on many."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

import ranktrace as rt
from benchmarks.planted import pipelines as p
from benchmarks.planted.bugs import failing, half_stale, keeping, narrow_band
from benchmarks.planted.corpora import best_first, corpus, fraction, perturbed, scores
from benchmarks.planted.healthy import STYLES, of_tenant
from benchmarks.planted.traffic import Request, record
from ranktrace_evaluation.findings.changes import changes, changes_between
from ranktrace_evaluation.findings.model import PipelineSample, SampledSearch, iso_time
from ranktrace_evaluation.findings.query_mix import LENGTH, QueryMix
from ranktrace_evaluation.findings.two_sample import rank_tail
from tests.support import labelled

STALE = p.HYBRID.but(dense=half_stale("dense"))
SHALLOW = p.HYBRID.but(dense=lambda query, k=5: p.dense(query, k))
STRICT = p.FILTERED.but(allowed=keeping(0.3))


@pytest.fixture
def seed():
    for name in ("hotpotqa-scores", "scifact-scores", "scifact"):
        labelled(name)
    return 0


def distinct(seed, n=200, name="hotpotqa"):
    return random.Random(seed).sample(list(corpus(name)), n)


def repeating(seed, n, among=300):
    return random.Random(seed).choices(distinct(seed, among), k=n)


def traffic(seed, queries, pipeline, version=lambda at: None):
    """`pipeline` and `version` are functions of a search's place."""
    return record([Request(pipeline(at), query, version(at)) for at, query in enumerate(queries)], random.Random(seed))


def switched(seed, queries, before, after, at=None):
    start = len(queries) // 2 if at is None else at
    return traffic(seed, queries, lambda place: before if place < start else after)


def run(seed, queries, pipeline):
    return edited(traffic(seed, queries, lambda _: pipeline), lambda _, trace: trace._replace(query_id=trace.query))


def edited(sample, edit):
    return replace(sample, searches=[SampledSearch(edit(at, each.trace)) for at, each in enumerate(sample.searches)])


def without_queries(sample):
    return edited(sample, lambda _, trace: trace._replace(query=None, query_intact=False))


def slowed(sample, factor):
    """`factor` is a function of a search's place and an operator."""

    def edit(at, trace):
        times = [int((call.end_ns - call.start_ns) * factor(at, call.operator)) for call in trace.calls]
        calls = tuple(call._replace(end_ns=call.start_ns + ns) for call, ns in zip(trace.calls, times, strict=True))
        return trace._replace(calls=calls, root=trace.root._replace(end_ns=trace.root.start_ns + sum(times)))

    return edited(sample, edit)


def named(findings):
    return [(each.operator, each.check) for each in findings if each.severity == "change"]


def blamed(findings):
    return [operator for operator, _ in named(findings)]


def place(sample, finding):
    return [iso_time(each.time_ms) for each in sample.searches].index(finding.since)


def half_from_an_older_model(query, k=20):
    """The older vectors are as far from the query as unrelated ones, give or take."""
    hits = scores(query)["dense"]
    old = {id: hits[-1][1] + 0.1 * fraction(query, id) for id, _ in hits if fraction(id, "embedded") < 0.5}
    return best_first((id, old.get(id, score)) for id, score in hits)[:k]


def jittery(query, k=20):
    return perturbed(scores(query)["dense"], str(p.chance.random()), 0.03)[:k]


@pytest.mark.parametrize("name", ["hotpotqa", "scifact"])
@pytest.mark.parametrize("lane", ["bm25", "dense"])
@pytest.mark.parametrize("among", [None, 300, 15])
def test_a_half_stale_index_is_put_on_its_lane(seed, name, lane, among):
    queries = distinct(seed, among or 200, name)
    queries = random.Random(seed).choices(queries, k=200) if among else queries
    sample = switched(seed, queries, p.FUSED, p.FUSED.but(**{lane: half_stale(lane)}))
    found = changes(sample)
    assert blamed(found) == [lane]
    assert abs(place(sample, found[0]) - 100) <= 30


@pytest.mark.parametrize("distances", [False, True])
def test_a_half_stale_index_is_found_from_twenty_searches(seed, distances):
    def hybrid(lane):
        return p.FUSED.but(dense=lambda query: [(id, 1 - score if distances else score) for id, score in lane(query)])

    sound, stale = hybrid(p.dense), hybrid(half_stale("dense"))
    samples = [switched(each, distinct(each, 100), sound, stale, 80) for each in range(seed, seed + 10)]
    assert [blamed(changes(sample)) for sample in samples] == [["dense"]] * 10


@pytest.mark.parametrize(("m", "n"), [(10, 90), (20, 80), (30, 30)])
def test_the_tail_of_a_rank_sum_is_near_the_exact_one_and_errs_upwards(m, n):
    counts = np.zeros((m + 1, m * (m + n) + 1))
    counts[0, 0] = 1
    for rank in range(1, m + n + 1):
        counts[1:, rank:] += counts[:-1, :-rank].copy()
    exact = 2 * np.cumsum(counts[m]) / counts[m].sum()
    mean, deviation = m * (m + n + 1) / 2, math.sqrt(m * n * (m + n + 1) / 12)
    for z in (2, 3, 3.5, 4):
        total = round(mean - z * deviation)
        assert 0.99 <= rank_tail((total - mean) / deviation, m, n) / exact[total] < 2.5


def test_vectors_of_which_half_are_from_an_older_model(seed):
    sample = switched(seed, distinct(seed), p.HYBRID, p.HYBRID.but(dense=half_from_an_older_model))
    assert blamed(changes(sample)) == ["dense"]


def test_a_half_stale_index_with_no_scores(seed):
    sound = STYLES["no scores"]
    stale = sound.but(dense=lambda query, k=20: [id for id, _ in half_stale("dense")(query, k)])
    assert blamed(changes(switched(seed, distinct(seed), sound, stale))) == ["dense"]


def test_a_half_stale_index_of_the_only_lane(seed):
    stale = p.ONE_LANE.but(dense=half_stale("dense"))
    assert blamed(changes(switched(seed, distinct(seed, 300, "scifact"), p.ONE_LANE, stale))) == ["dense"]


@pytest.mark.parametrize("queries", [distinct, lambda seed: repeating(seed, 200, 60)])
def test_a_half_stale_index_with_no_queries_recorded(seed, queries):
    assert blamed(changes(without_queries(switched(seed, queries(seed), p.HYBRID, STALE)))) == ["dense"]


def test_a_change_is_dated_and_names_the_argument(seed):
    sample = switched(seed, distinct(seed), p.HYBRID, SHALLOW, 130)
    [found] = changes(sample)
    assert (found.operator, found.check, found.version) == ("dense", "length_changed", None)
    assert (place(sample, found), found.searches, found.share) == (130, 70, pytest.approx(0.35))
    assert set(found.traces) <= {each.trace.id for each in sample.searches[130:]}
    assert "k went from 20 to 5" in found.summary


def test_the_share_is_of_what_the_sample_stands_for(seed):
    sample = switched(seed, distinct(seed), p.HYBRID, SHALLOW)
    weighted = [SampledSearch(each.trace, 9 if at < 100 else 1) for at, each in enumerate(sample.searches)]
    [found] = changes(replace(sample, n=1000, searches=weighted))
    assert (found.searches, found.share) == (100, pytest.approx(0.1))


def test_a_recent_change(seed):
    sample = switched(seed, repeating(seed, 400), p.HYBRID, SHALLOW, 392)
    [found] = changes(sample)
    assert (found.operator, place(sample, found)) == ("dense", 392)


@pytest.mark.parametrize(("broken", "slack"), [(SHALLOW, 0), (STALE, 25)])
def test_a_change_that_ended_is_one_finding(seed, broken, slack):
    sample = traffic(seed, distinct(seed, 300), lambda at: broken if 100 <= at < 190 else p.HYBRID)
    [found] = changes(sample)
    assert found.operator == "dense"
    assert abs(place(sample, found) - 100) <= slack
    assert "until" in found.summary


@pytest.mark.parametrize("broken", [SHALLOW, p.HYBRID.but(dense=narrow_band)])
def test_a_change_in_a_fifth_of_the_searches(seed, broken):
    struck = random.Random(seed).sample(range(150, 300), 30)
    sample = traffic(seed, distinct(seed, 300), lambda at: broken if at in struck else p.HYBRID)
    assert blamed(changes(sample)) == ["dense"]


def test_a_half_stale_replica_shows_in_repeated_queries(seed):
    chance = random.Random(seed)
    sample = traffic(seed, repeating(seed, 600), lambda at: STALE if at >= 300 and chance.random() < 0.25 else p.HYBRID)
    assert blamed(changes(sample)) == ["dense"]


def test_two_changes_are_two_findings_though_the_later_is_upstream(seed):
    stages = p.FILTERED, STRICT, STRICT.but(dense=narrow_band)
    sample = traffic(seed, distinct(seed, 300), lambda at: stages[at // 100])
    found = {each.operator: place(sample, each) for each in changes(sample)}
    assert found == {"allowed": pytest.approx(100, abs=3), "dense": pytest.approx(200, abs=3)}


def test_a_rewrite_is_upstream_of_its_lanes(seed):
    wordy = p.REWRITTEN.but(rewrite=lambda query: f"Here is a better query for the search engine: {query}")
    assert blamed(changes(switched(seed, distinct(seed), p.REWRITTEN, wordy))) == ["rewrite"]


@pytest.mark.parametrize(("before", "after"), [(p.HYBRID, p.FUSED), (p.FUSED, p.HYBRID)])
def test_an_operator_that_comes_or_goes(seed, before, after):
    assert named(changes(switched(seed, distinct(seed), before, after))) == [("rerank", "calls_changed")]


def test_a_lane_that_is_no_longer_called(seed):
    alone = p.FUSED.but(lambda op, query: op.top(op.fusion(op.bm25(query))))
    assert named(changes(switched(seed, distinct(seed), p.FUSED, alone))) == [("dense", "calls_changed")]


def test_a_fusion_with_other_weights(seed):
    leaning = p.BLENDED.but(fusion=lambda first, second: p.blend(first, second, 0.9))
    assert blamed(changes(switched(seed, distinct(seed), p.BLENDED, leaning))) == ["fusion"]


def test_an_operator_that_is_called_several_times(seed):
    shallow = p.MULTI_QUERY.but(dense=lambda query, k=5: p.dense(query, k))
    assert named(changes(switched(seed, distinct(seed), p.MULTI_QUERY, shallow))) == [("dense", "length_changed")]


def test_a_nested_operator_is_named_and_not_the_one_around_it(seed):
    def nested(inner):
        lane = rt.operator("retrieve", name="inner")(inner)
        return p.ONE_LANE.but(dense=lambda query: lane(query))

    sample = switched(seed, distinct(seed), nested(p.dense), nested(narrow_band))
    assert blamed(changes(sample)) == ["inner"]


def test_scores_that_turn_to_nan(seed):
    broken = p.FUSED.but(dense=lambda query, k=20: [(id, math.nan) for id, _ in p.dense(query, k)])
    assert named(changes(switched(seed, distinct(seed), p.FUSED, broken))) == [("dense", "scores_changed")]


def test_errors_among_a_few_popular_queries(seed):
    flaky = p.GUARDED.but(rerank=failing(p.rerank, TimeoutError("timed out"), 0.4))
    sample = switched(seed, repeating(seed, 300, 8), p.GUARDED, flaky)
    assert named(changes(sample)) == [("rerank", "errors_changed")]


def test_a_canary_is_named_even_if_it_served_the_first_search(seed):
    canary = {0, *random.Random(seed).sample(range(300), 60)}
    sample = traffic(
        seed,
        distinct(seed, 300),
        lambda at: STALE if at in canary else p.HYBRID,
        lambda at: "a" if at in canary else "b",
    )
    [found] = changes(sample)
    assert (found.operator, found.revision, found.version) == ("dense", "version", "a")


def test_the_revision_that_brought_a_change_among_several(seed):
    sample = switched(seed, distinct(seed, 300), p.HYBRID, SHALLOW, 180)
    sample = edited(sample, lambda at, trace: trace._replace(labels={"version": "7", "index": f"i{at // 60}"}))
    [found] = changes(sample)
    assert (found.revision, found.version, place(sample, found)) == ("index", "i3", 180)


@pytest.mark.parametrize("version", [lambda at: str(at // 150), lambda at: str(at % 2)])
@pytest.mark.parametrize("start", [70, 220])
def test_a_version_is_not_blamed_for_a_change_at_another_time(seed, version, start):
    sample = traffic(seed, distinct(seed, 300), lambda at: SHALLOW if at >= start else p.HYBRID, version)
    [found] = changes(sample)
    assert (found.operator, found.version, place(sample, found)) == ("dense", None, start)


def test_a_version_that_mends_a_change_is_its_end(seed):
    sample = traffic(
        seed, distinct(seed, 300), lambda at: SHALLOW if 150 <= at < 200 else p.HYBRID, lambda at: "12"[at >= 200]
    )
    [found] = changes(sample)
    assert (found.operator, found.version, place(sample, found), found.searches) == ("dense", None, 150, 50)
    assert "until" in found.summary


@pytest.mark.parametrize("again", [False, True])
def test_a_later_version_that_undoes_a_change_ends_it(seed, again):
    queries = distinct(seed, 60) * (3 + again)
    sample = traffic(seed, queries, lambda at: SHALLOW if at // 60 % 2 else p.HYBRID, lambda at: str(at // 60 + 1))
    found = {each.version: each.summary for each in changes(sample)}
    assert found.keys() == ({"2", "4"} if again else {"2"})
    assert "went back to how it was, with version 3" in found["2"] and "until" not in found.get("4", "")


def test_a_version_that_was_rolled_back(seed):
    bad = range(100, 160)
    sample = traffic(
        seed, distinct(seed, 300), lambda at: SHALLOW if at in bad else p.HYBRID, lambda at: "2" if at in bad else "1"
    )
    [found] = changes(sample)
    assert (found.version, found.searches) == ("2", 60)
    assert "until" in found.summary


@pytest.mark.parametrize(
    "pipeline", [p.HYBRID, p.SIMILAR, STYLES["routing"], STYLES["keyword lane that is often empty"]]
)
@pytest.mark.parametrize("hide", [lambda sample: sample, without_queries])
@pytest.mark.parametrize("version", [lambda at: None, lambda at: str(at // 100)])
def test_longer_queries_are_no_change(seed, pipeline, hide, version):
    by_length = sorted(corpus("hotpotqa"), key=len)
    queries = [query for part in (by_length[:110], by_length[-110:]) for query in random.Random(seed).sample(part, 100)]
    assert not named(changes(hide(traffic(seed, queries, lambda _: pipeline, version))))


@pytest.mark.parametrize("hide", [lambda sample: sample, without_queries])
@pytest.mark.parametrize("share", [1, 0.25])
def test_another_topic_is_no_change(seed, hide, share):
    chance, other = random.Random(seed), distinct(seed, 300, "scifact")
    queries = [other[at] if at >= 150 and chance.random() < share else q for at, q in enumerate(distinct(seed, 300))]
    assert not named(changes(hide(traffic(seed, queries, lambda _: p.FUSED))))


def test_another_tenant_is_no_change(seed):
    def serving(tenant):
        return p.ONE_LANE.but(top=lambda hits: of_tenant(hits, tenant))

    sample = switched(seed, repeating(seed, 200, 50), serving("staff"), serving("guest"))
    assert blamed(changes(sample)) == ["top"]
    told = edited(sample, lambda at, trace: trace._replace(labels={"metadata": {"tenant": at // 100, "request": at}}))
    assert [(each.severity, each.check) for each in changes(told)] == [("notice", "queries_changed")]


def test_a_change_is_found_while_the_queries_change_if_some_repeat(seed):
    by_length = sorted(corpus("hotpotqa"), key=len)
    sides = [random.Random(seed).sample(part, len(part)) * 2 for part in (by_length[:100], by_length[70:170])]
    assert blamed(changes(switched(seed, sides[0] + sides[1], p.HYBRID, STALE))) == ["dense"]


def test_a_jump_is_found_while_the_queries_drift(seed):
    chance = random.Random(seed)
    queries = sorted(corpus("hotpotqa"), key=lambda query: len(query) + chance.gauss(0, 130))
    short = p.HYBRID.but(dense=lambda query, k=20: p.dense(query, 8))
    assert named(changes(switched(seed, queries, p.HYBRID, short))) == [("dense", "length_changed")]


def test_slightly_longer_queries_do_not_hide_a_change_that_length_cannot_explain(seed):
    chance = random.Random(seed)
    queries = sorted(distinct(seed, 100), key=lambda query: len(query) + chance.gauss(0, 70))
    sample = switched(seed, queries, p.FILTERED, STRICT)
    assert QueryMix(sample.searches).difference(np.arange(50), np.arange(50, 100)) == LENGTH
    assert named(changes(sample)) == [("allowed", "drop_rate_changed")]


def test_a_new_host_is_not_another_tenant(seed):
    sample = switched(seed, distinct(seed), p.HYBRID, STALE)
    moved = edited(sample, lambda at, trace: trace._replace(labels={"metadata": {"pod_name": f"api-{at // 100}"}}))
    assert blamed(changes(moved)) == ["dense"]


def test_a_new_revision_for_every_search(seed):
    sample = switched(seed, distinct(seed), p.HYBRID, SHALLOW)
    [found] = changes(edited(sample, lambda at, trace: trace._replace(labels={"corpus": str(at)})))
    assert (found.operator, found.revision, found.version) == ("dense", "corpus", "100")


def test_a_burst_of_one_query_is_no_change(seed):
    queries = distinct(seed)
    odd = min(queries, key=lambda query: scores(query)["dense"][0][1])
    assert not changes(traffic(seed, [*queries[:150], *[odd] * 300, *queries[150:]], lambda _: p.HYBRID))


@pytest.mark.parametrize("queries", [lambda seed: repeating(seed, 300, 80), lambda seed: distinct(seed, 100) * 2])
def test_an_approximate_index_is_no_change(seed, queries):
    pipeline = p.HYBRID.but(dense=jittery)
    assert not named(changes(traffic(seed, queries(seed), lambda _: pipeline)))


def test_a_cache_that_fills_up_is_no_change(seed):
    def cached(op, query):
        if query not in p.memory:
            p.memory[query] = op.dense(query)
        return op.top(op.fusion(op.bm25(query), p.memory[query]))

    pipeline = p.FUSED.but(cached)
    assert not named(changes(traffic(seed, repeating(seed, 400, 150), lambda _: pipeline)))


def test_a_slower_operator(seed):
    sample = traffic(seed, distinct(seed), lambda _: p.HYBRID)
    found = changes(slowed(sample, lambda at, name: 4 if at >= 120 and name == "rerank" else 1))
    assert named(found) == [("rerank", "latency_changed")]


@pytest.mark.parametrize(
    "factor",
    [
        pytest.param(lambda at, name: 6 if at < 30 and name == "rerank" else 1, id="warm-up"),
        pytest.param(lambda at, name: 6 if 100 <= at < 125 and name == "rerank" else 1, id="a pause"),
        pytest.param(lambda at, name: 5 if at >= 100 else 1, id="a busy machine"),
        pytest.param(lambda at, name: 20 if at >= 100 and name == "top" else 1, id="microseconds"),
    ],
)
@pytest.mark.parametrize("version", [lambda at: None, lambda at: str(at // 100)])
def test_noise_in_latency_is_no_change(seed, factor, version):
    assert not named(changes(slowed(traffic(seed, distinct(seed), lambda _: p.HYBRID, version), factor)))


def test_lists_that_are_cut_or_unreadable_and_missing_spans_are_no_change(seed):
    def damage(at, trace):
        first, *rest = trace.calls
        cut = first.output._replace(ids=first.output.ids[:3], scores=first.output.scores[:3], omitted=17)
        return [
            trace._replace(calls=(first._replace(output=cut), *rest)),
            trace._replace(calls=(first._replace(output=None), *rest)),
            trace._replace(calls=tuple(rest)),
            trace._replace(root=None),
        ][at % 4]

    sample = traffic(seed, distinct(seed), lambda _: p.HYBRID)
    assert not named(changes(edited(sample, lambda at, trace: damage(at, trace) if at >= 100 else trace)))


@pytest.mark.parametrize("n", [0, 1, 9, 10, 11])
def test_a_few_searches_give_nothing(seed, n):
    sample = run(seed, distinct(seed, n), p.HYBRID)
    assert changes(sample) == changes_between(sample, sample) == []
    assert changes_between(PipelineSample("search", "search", 0, []), sample) == []


@pytest.mark.parametrize(
    ("after", "operator"),
    [
        (STALE, "dense"),
        (SHALLOW, "dense"),
        (p.FUSED, "rerank"),
        (p.HYBRID.but(rerank=lambda query, hits: perturbed(p.rerank(query, hits), query, 0.5)), "rerank"),
        (p.HYBRID.but(top=lambda hits, k=3: hits[:k]), "top"),
    ],
)
def test_two_runs_of_the_same_queries(seed, after, operator):
    queries = distinct(seed, 25)
    second = run(seed + 1, queries[::-1], after)
    [found] = changes_between(without_queries(run(seed, queries, p.HYBRID)), without_queries(second))
    assert (found.severity, found.operator) == ("change", operator)
    assert set(found.traces) <= {each.trace.id for each in second.searches}


@pytest.mark.parametrize(
    "pipeline",
    [
        p.HYBRID,
        p.HYBRID.but(dense=jittery),
        p.REWRITTEN.but(rewrite=lambda query: p.chance.choice(["Put simply: ", "In other words: "]) + query),
    ],
)
def test_two_runs_of_the_same_pipeline(seed, pipeline):
    queries = distinct(seed, 100)
    assert not named(changes_between(run(seed, queries, pipeline), run(seed + 1, queries, pipeline)))


def test_a_change_in_an_operator_that_few_searches_call_is_only_of_those_searches(seed):
    def pipeline(at):
        return p.FUSED if at % 4 else p.FILTERED if at < 100 else STRICT

    sample = traffic(seed, distinct(seed), pipeline, lambda at: "12"[at >= 100])
    [finding] = [each for each in changes(sample) if each.operator == "allowed"]
    assert 20 <= finding.searches <= 25
    assert finding.share == pytest.approx(finding.searches / 200, abs=0.01)
