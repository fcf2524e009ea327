"""Each check on a small pipeline that has its fault, and on designs that leave a like record. No data is needed."""

import random
import re
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest

import ranktrace as rt
from ranktrace import _settings
from ranktrace_evaluation.findings.extent import extent
from ranktrace_evaluation.findings.faults import CHECKS, faults, seen_faults
from ranktrace_evaluation.findings.model import CallCounts, PipelineSample, SampledSearch, iso_time
from tests.support import ROOT

START_MS = 1_760_000_000_000
KINDS = {
    **dict.fromkeys(("bm25", "dense"), "retrieve"),
    "fusion": "fuse",
    "keep": "filter",
    "rerank": "rerank",
    "top": "select",
    "rewrite": "rewrite",
    "parents": "expand",
}


def best(hits):
    return sorted(hits, key=lambda hit: -hit[1])


def judged(query, by):
    """Sixty documents, which every ranker sees through its own noise."""
    truth, noise = random.Random(query), random.Random(query + by)
    return best((f"d{id}", truth.expovariate(1) + noise.gauss(0, 0.4) + 2) for id in truth.sample(range(9_000), 60))


def bm25(query, k=20):
    return [(id, 5 * score) for id, score in judged(query, "bm25")[:k]]


def dense(query, k=20):
    return [(id, score / 10) for id, score in judged(query, "dense")[:k]]


def fusion(*lanes):
    totals = {}
    for lane in lanes:
        for rank, (id, _) in enumerate(lane):
            totals[id] = totals.get(id, 0) + 1 / (60 + rank)
    return best(totals.items())


def scored(query, hits):
    scores = dict(judged(query, "rerank"))
    return [(id, scores.get(id, 0.1 * random.Random(id).random())) for id, _ in hits]


def hybrid(op, query):
    return op.top(op.rerank(query, op.keep(op.fusion(op.bm25(query), op.dense(query)))))


def fused(op, query):
    return op.top(op.fusion(op.bm25(query), op.dense(query)))


def filtered(op, query):
    return op.top(op.keep(op.dense(query)))


def rewritten(op, query):
    return op.top(op.dense(op.rewrite(query)))


SOUND = {
    "bm25": bm25,
    "dense": dense,
    "fusion": fusion,
    "keep": lambda hits: [hit for hit in hits if random.Random(hit[0].strip("#0")).random() < 0.8],
    "rerank": lambda query, hits: best(scored(query, hits)),
    "top": lambda hits, k=8: hits[:k],
    "rewrite": lambda query: f"{query} please",
    "parents": lambda hits: list(hits),
}


def sample(glue=hybrid, *, n=60, when=lambda at: True, labels=lambda at: None, ask="q{}".format, **changed):
    def pipeline(functions):
        op = SimpleNamespace(**{name: rt.operator(KINDS[name], name=name)(each) for name, each in functions.items()})
        return rt.pipeline(lambda query: glue(op, query), name="search")

    traces, sound, other = [], pipeline(SOUND), pipeline(SOUND | changed)
    with mock.patch.object(_settings, "settings", _settings.Settings("shop", traces.append)):
        for at in range(n):
            with suppress(TimeoutError):
                (other if when(at) else sound)(ask(at))
    stamped = (
        trace._replace(id=f"{START_MS + 1000 * at:012x}{at:020x}", labels=labels(at)) for at, trace in enumerate(traces)
    )
    return PipelineSample("shop", "search", n, list(map(SampledSearch, stamped)))


def found(sample, severity="fault"):
    return [(each.check, each.operator) for each in faults(sample) if each.severity == severity]


def times_out(*arguments):
    raise TimeoutError("no reply in 2 s")


def guarded(op, query):
    hits = op.dense(query)
    with suppress(TimeoutError):
        hits = op.rerank(query, hits)
    return op.top(hits)


def ignoring(name):
    def glue(op, query):
        hits = op.dense(query)
        op.rerank(query, hits) if name == "rerank" else op.rewrite(query)
        return op.top(hits if name == "rerank" else op.bm25(query))

    return glue


def carrying_over():
    earlier = []
    return lambda hits, k=8: (earlier.extend(hits[:k]), earlier[-2 * k :])[1]


def added(first, second):
    return best({id: dict(first).get(id, 0) + dict(second).get(id, 0) for id, _ in first + second}.items())


def distances(query, k=20):
    return [(id, 1 - score) for id, score in dense(query, k)]


def overwriting(*lanes):
    return best({id: 1 / (60 + rank) for lane in lanes for rank, (id, _) in enumerate(lane)}.items())


def lagging():
    asked = ["nothing yet"]
    return lambda query: (asked.append(query), asked[-2])[1]


def sentence(at):
    return " ".join(random.Random(at).sample([f"{a}{b}e" for a in "bdfgklm" for b in ("ab", "ik", "om", "ul")], 5))


def misspelt(at):
    return (
        sentence(at) if at % 7 else "".join(random.Random(at).sample("abcdefghijklmnop  ", 18)) + " qrs tuv"[: at % 9]
    )


def two_hops(op, query):
    first = op.bm25(query, 5)
    return first + op.keep(op.dense(query), {id for id, _ in first})[:5]


def retrying(op, query):
    try:
        return op.top(op.dense(query, attempt=0))
    except TimeoutError:
        return op.top(op.dense(query, attempt=1))


def cached(op, query):
    try:
        return op.bm25(query)
    except KeyError:
        return op.top(op.dense(query))


def grading(op, query):
    return op.keep(op.rerank(query, op.dense(query)))


def unless_clear(query, hits):
    return hits if hits[0][1] > 1.2 * hits[1][1] else best(scored(query, hits))


FAULTS = [
    ("fails", "dense", hybrid, {"dense": times_out}),
    ("fails_behind_a_fallback", "rerank", guarded, {"rerank": times_out}),
    ("rewrite_is_not_a_query", "rewrite", rewritten, {"rewrite": lambda query: ""}),
    ("rewrite_is_not_a_query", "rewrite", rewritten, {"rewrite": lambda query: f"<think>Hm.</think> {query}"}),
    ("rewrite_is_constant", "rewrite", rewritten, {"rewrite": lambda query: "rate limit reached"}),
    ("fusion_overwrites_scores", "fusion", fused, {"fusion": overwriting}),
    ("cut_drops_the_best", "rerank", hybrid, {"rerank": lambda query, hits: best(scored(query, hits[8:]))}),
    ("lane_is_empty", "dense", hybrid, {"dense": lambda query: []}),
    ("scores_are_nan", "dense", fused, {"dense": lambda query: [(id, float("nan")) for id, _ in dense(query)]}),
    ("scores_all_equal", "rerank", hybrid, {"rerank": lambda query, hits: [(id, 0.0) for id, _ in hits]}),
    ("padding_as_hits", "dense", filtered, {"dense": lambda query: distances(query, 5) + [("-1", 3.41e38)] * 15}),
    (
        "index_has_duplicates",
        "dense",
        filtered,
        {"dense": lambda query: [(id + copy, score) for id, score in dense(query, 10) for copy in "ab"]},
    ),
    ("same_results_for_other_queries", "dense", fused, {"dense": lambda query: dense("")}),
    ("lanes_share_no_ids", "dense", hybrid, {"dense": lambda query: [(f"{id}#0", s) for id, s in dense(query)]}),
    ("lanes_share_no_ids", "dense", fused, {"dense": lambda query: [(f"kb/{id}", s) for id, s in dense(query)]}),
    ("lanes_are_identical", "dense", fused, {"dense": bm25}),
    ("not_in_score_order", "rerank", hybrid, {"rerank": scored}),
    ("not_in_score_order", "dense", filtered, {"dense": lambda query: sorted(dense(query))}),
    ("fusion_reverses_a_lane", "fusion", fused, {"fusion": lambda a, b: fusion(a, b[::-1]), "top": lambda h: h[:20]}),
    ("worst_first", "rerank", hybrid, {"rerank": lambda query, hits: best(scored(query, hits))[::-1]}),
    ("worst_first", "dense", hybrid, {"dense": lambda query: dense(query)[::-1]}),
    ("reranker_keeps_order", "rerank", hybrid, {"rerank": lambda query, hits: hits}),
    ("order_is_lost", "keep", filtered, {"keep": lambda hits: sorted(hits)}),
    ("scores_on_different_scales", "fusion", fused, {"fusion": added}),
    ("fusion_ignores_a_lane", "fusion", fused, {"fusion": lambda first, second: fusion(second)}),
    ("threshold_keeps_the_worst", "keep", filtered, {"keep": lambda hits: [hit for hit in hits if hit[1] < 0.42]}),
    ("threshold_is_ignored", "keep", filtered, {"keep": lambda hits, min_score=0.4: hits}),
    ("cut_drops_the_best", "top", hybrid, {"top": lambda hits, k=8: hits[1 : k + 1]}),
    ("starves_the_results", "keep", hybrid, {"keep": lambda hits: []}),
    ("lookup_loses_hits", "parents", lambda op, query: op.parents(op.dense(query)), {"parents": lambda hits: []}),
    ("repeated_documents", "fusion", hybrid, {"fusion": lambda first, second: first + second}),
    ("depth_is_ignored", "dense", hybrid, {"dense": lambda query, k=20: dense(query, 12)}),
]


@pytest.mark.parametrize("share", [1, 5], ids=["in all", "in a fifth"])
@pytest.mark.parametrize(("check", "operator", "glue", "changed"), FAULTS, ids=[each[0] for each in FAULTS])
def test_a_fault_is_put_on_its_operator_and_no_other(check, operator, glue, changed, share):
    assert found(sample(glue, n=40 if share == 1 else 100, when=lambda at: at % share == 0, **changed)) == [
        (check, operator)
    ]


def is_short(query):
    """For two queries in three, and unrelated to any other choice of searches."""
    return random.Random(f"{query} short").random() < 2 / 3


def mostly_short(*steps, lanes=("dense",), k=2):
    def glue(op, query):
        hits = [getattr(op, lane)(query, k if is_short(query) else 20) for lane in lanes]
        for step in steps:
            hits = [op.rerank(query, *hits) if step == "rerank" else getattr(op, step)(*hits)]
        return hits[0]

    return glue


def mostly_alike(op, query):
    """Lanes that return all of the sixty documents have none of their own."""
    k = 60 if is_short(query) else 20
    return op.fusion(op.bm25(query, k), op.dense(query, k))[:25]


def min_max(*lanes):
    totals = {}
    for lane in lanes:
        low, high = sorted((lane[0][1], lane[-1][1]))
        for id, score in lane:
            totals[id] = totals.get(id, 0) + (score - low) / (high - low)
    return best(totals.items())


def blended_distances(first, second):
    return min_max(first, [(id, 1 - score) for id, score in second])


BOTH = ("bm25", "dense")
HARD_TO_SHOW = [
    ("fusion_reverses_a_lane", mostly_alike, {"fusion": blended_distances}),
    ("fusion_overwrites_scores", mostly_short("fusion", lanes=BOTH, k=4), {"fusion": overwriting}),
    ("fusion_ignores_a_lane", mostly_short("fusion", lanes=BOTH), {"fusion": lambda first, second: fusion(second)}),
    ("lanes_are_identical", mostly_short("fusion", lanes=BOTH), {"dense": bm25}),
    ("reranker_keeps_order", mostly_short("rerank"), {"rerank": lambda query, hits: hits}),
    ("not_in_score_order", mostly_short("rerank"), {"rerank": scored}),
    ("worst_first", mostly_short("rerank"), {"rerank": lambda query, hits: best(scored(query, hits))[::-1]}),
    ("scores_all_equal", mostly_short("rerank"), {"rerank": lambda query, hits: [(id, 0.0) for id, _ in hits]}),
    ("order_is_lost", mostly_short("keep", k=4), {"keep": lambda hits: sorted(hits)}),
    ("cut_drops_the_best", mostly_short("top"), {"top": lambda hits, k=8: hits[1 : k + 1]}),
]


@pytest.mark.parametrize("broken", [90, 45], ids=["in all", "in one version"])
@pytest.mark.parametrize(("check", "glue", "changed"), HARD_TO_SHOW, ids=[each[0] for each in HARD_TO_SHOW])
def test_a_fault_is_as_widespread_as_it_is_though_few_searches_can_prove_it(check, glue, changed, broken):
    def is_broken(at):
        return broken == 90 or at % 2 == 1

    searches = sample(glue, n=90, when=is_broken, labels=lambda at: {"version": is_broken(at)}, **changed)
    [finding] = [each for each in faults(searches) if each.check == check]
    assert 0.9 * broken <= finding.searches <= broken
    assert finding.share == pytest.approx(finding.searches / 90, abs=0.01)
    assert ("estimated" in finding.summary) == (finding.interval is not None)
    assert finding.interval is None or finding.interval[0] <= broken / 90 <= finding.interval[1]


@pytest.mark.parametrize("every", [1, 3])
def test_a_reversed_lane_is_seen_in_just_the_searches_that_have_it_though_the_lanes_found_the_same(every):
    searches = sample(mostly_alike, when=lambda at: at % every == 0, fusion=blended_distances)
    [fault] = [each for each in seen_faults(searches) if each.finding.check == "fusion_reverses_a_lane"]
    assert [fault.is_in(each.trace.id) for each in searches.searches] == [at % every == 0 for at in range(60)]
    assert (fault.finding.searches, fault.finding.interval) == (60 // every, None)


def test_a_reversed_threshold_counts_the_lists_that_it_emptied():
    [finding] = faults(sample(mostly_short("keep"), keep=lambda hits: [hit for hit in hits if hit[1] < 0.36]))
    assert (finding.check, finding.searches) == ("threshold_keeps_the_worst", 60)


def test_lanes_that_only_found_different_documents_do_not_count_as_naming_them_differently():
    def glue(op, query):
        return op.fusion(op.bm25(query), op.dense(f"other {query}" if int(query[1:]) % 4 == 1 else query))

    searches = sample(glue, when=lambda at: at % 4 == 0, dense=lambda q: [(f"{id}#0", s) for id, s in dense(q)])
    [finding] = faults(searches)
    assert finding.check == "lanes_share_no_ids"
    assert finding.interval[0] < finding.share < 0.5


def test_the_failures_of_each_call_of_an_operator_are_added_up():
    def glue(op, query):
        hits = op.bm25(query)
        for turn in range(2):
            with suppress(TimeoutError):
                hits = op.fusion(hits, op.dense(query, turn))
        return hits

    searches = sample(glue, dense=lambda query, turn: times_out() if int(query[1:]) % 4 == turn else dense(query))
    assert [each.searches for each in faults(searches) if each.check == "fails_behind_a_fallback"] == [30]


@pytest.mark.parametrize(
    ("check", "operator", "glue", "changed"),
    [
        ("order_is_unused", "rerank", ignoring("rerank"), {}),
        ("rewrite_has_no_effect", "rewrite", ignoring("rewrite"), {}),
        ("output_is_unused", "dense", ignoring("rewrite"), {}),
        ("query_is_constant", "rerank", lambda op, query: op.top(op.rerank("query", op.dense(query))), {}),
        ("rewrite_has_no_effect", "rewrite", ignoring("rewrite"), {"rewrite": lambda query: [query, f"how {query}"]}),
        (
            "fusion_ignores_a_lane",
            "fusion",
            lambda op, query: op.rerank(query, op.fusion(op.bm25(query), op.dense(query))[:20]),
            {"fusion": lambda first, second: first + [hit for hit in second if hit[0] not in dict(first)]},
        ),
        ("results_carried_over", "top", hybrid, {"top": carrying_over()}),
        ("filter_is_bypassed", "keep", lambda op, q: op.fusion(op.bm25(q), op.keep(op.dense(q))), {}),
    ],
)
def test_a_fault_in_the_code_between_operators(check, operator, glue, changed):
    assert (check, operator) in found(sample(glue, **changed))


@pytest.mark.parametrize(
    ("check", "rewrite"), [("rewrite_of_another_query", lagging()), ("rewrite_is_not_a_query", lambda query: query[0])]
)
def test_a_bad_rewrite_is_blamed_and_not_what_follows_it(check, rewrite):
    def glue(op, query):
        return op.top(op.rerank(query, op.dense(op.rewrite(query))))

    assert found(sample(glue, ask=lambda at: f"about t{at} and u{at}", rewrite=rewrite)) == [(check, "rewrite")]


def test_a_cut_that_skips_another_number_each_time_gives_their_range():
    searches = sample(top=lambda hits: hits[-8:])
    skipped = [len(each.trace.calls[-2].output.ids) - 8 for each in searches.searches]
    [finding] = [each for each in faults(searches) if each.severity == "fault"]
    assert f"skipped the best {min(skipped)} to {max(skipped)} candidates" in finding.summary


def test_a_reranker_that_only_scores_is_faulty_unless_its_caller_sorts():
    def glue(sort):
        def search(op, query):
            hits = op.dense(query)
            pairs = list(zip(op.rerank(query, hits), hits, strict=True))
            return op.top([hit for _, hit in (sorted(pairs, reverse=True) if sort else pairs)])

        return search

    bare = {"rerank": lambda query, hits: [score for _, score in scored(query, hits)]}
    assert found(sample(glue(True), **bare)) == []
    assert {operator for _, operator in found(sample(glue(False), **bare))} == {"rerank"}


@pytest.mark.parametrize(
    ("glue", "changed"),
    [
        (hybrid, {}),
        (hybrid, {"dense": distances}),
        (filtered, {"dense": distances, "keep": lambda hits: [hit for hit in hits if hit[1] < 0.6]}),
        (hybrid, {"rerank": lambda query, hits: best(scored(query, hits[:12])) + hits[12:]}),
        (hybrid, {"top": lambda hits: hits[:8][::-1]}),
        (fused, {"fusion": lambda a, b: list(dict(hit for pair in zip(a, b, strict=True) for hit in pair).items())}),
        (rewritten, {}),
        (two_hops, {"keep": lambda hits, seen: [hit for hit in hits if hit[0] not in seen]}),
        (filtered, {"keep": lambda hits, min_score=0.6: hits if hits[0][1] >= min_score else []}),
        (hybrid, {"bm25": lambda query, n=3: bm25(query)}),
        (hybrid, {"top": lambda hits, range_min=5: hits[range_min:12]}),
        (filtered, {"keep": lambda hits, max_similarity=0.42: [hit for hit in hits if hit[1] < max_similarity]}),
        (hybrid, {"rerank": lambda query, hits: best(scored(query, hits))[::-1], "top": lambda hits: hits[:-9:-1]}),
        (cached, {"bm25": lambda query: {f"q{at}": dense(query, 8) for at in range(0, 60, 3)}[query]}),
    ],
)
def test_a_healthy_pipeline_has_no_fault(glue, changed):
    assert found(sample(glue, **changed)) == []


@pytest.mark.parametrize(
    ("check", "glue", "changed"),
    [
        ("lanes_share_no_ids", fused, {"dense": lambda query: dense(f"tickets {query}")}),
        ("reranker_has_no_choice", lambda op, query: op.rerank(query, op.dense(query, 8)), {}),
        ("filter_drops_nothing", filtered, {"keep": lambda hits: hits}),
        ("starves_the_results", filtered, {"keep": lambda hits: [hit for hit in hits if hit[1] > 0.65]}),
        (
            "order_is_lost",
            lambda op, query: op.keep(op.dense(query, 8)),
            {
                "dense": lambda query, k: [(f"{id}#1", score) for id, score in dense(query, k)],
                "keep": lambda hits: sorted(hits),
            },
        ),
        ("cut_drops_the_best", filtered, {"keep": lambda hits: hits[5:]}),
        ("not_in_score_order", grading, {"rerank": scored, "keep": lambda hits: [hit for hit in hits if hit[1] > 3]}),
        ("reranker_keeps_order", lambda op, query: op.top(op.rerank(query, op.dense(query))), {"rerank": unless_clear}),
        ("hub_documents", filtered, {"dense": lambda query: [("terms", 2.0), *dense(query)]}),
        (
            "threshold_is_ignored",
            filtered,
            {"keep": lambda hits, threshold=0.5: [hit for at, hit in enumerate(hits) if hit[1] > threshold or at < 4]},
        ),
        (
            "fails_behind_a_fallback",
            retrying,
            {"dense": lambda query, attempt: dense(query) if attempt or int(query[1:]) % 4 else times_out()},
        ),
        (
            "fusion_ignores_a_lane",
            fused,
            {
                "bm25": lambda query: [hit for hit in bm25(query, 8) if hit[1] > 19],
                "fusion": lambda first, second: (first + [hit for hit in second if hit[0] not in dict(first)])[:8],
            },
        ),
        (
            "lanes_are_identical",
            lambda op, query: op.top(op.fusion(*map(op.bm25, (query, f"{query}?", f"{query} how")))),
            {"bm25": lambda query: bm25(query.rstrip("?"))},
        ),
    ],
)
def test_what_may_be_a_design_is_only_a_notice(check, glue, changed):
    searches = sample(glue, **changed)
    assert found(searches) == []
    assert check in dict(found(searches, "notice"))


def test_a_lane_that_is_empty_for_one_kind_of_query_is_only_a_notice():
    words = {word for at in range(100) for word in sentence(at).split()}
    searches = sample(fused, n=100, ask=misspelt, bm25=lambda query: bm25(query) if words & {*query.split()} else [])
    [finding] = faults(searches)
    assert (finding.check, finding.severity, finding.searches) == ("lane_is_empty", "notice", 15)
    at_random = sample(fused, n=100, ask=sentence, when=lambda at: at % 7 == 0, bm25=lambda query: [])
    assert found(at_random) == [("lane_is_empty", "bm25")]


def hyphenated(at):
    return sentence(at).replace(" ", "-", at % 7 == 0)


def chokes(query):
    return [] if "-" in query else bm25(query)


def two_versions(at):
    return {"version": "1" if at < 70 else "2"}


@pytest.mark.parametrize("labels", [two_versions, lambda at: None])
@pytest.mark.parametrize("queries", [70, 140])
@pytest.mark.parametrize("short", [False, True])
def test_a_lane_that_stops_answering_one_kind_of_query_is_a_change(labels, queries, short):
    def glue(op, query):
        return op.top(op.fusion(op.bm25(query, k=2 if short and query[0] in "bd" else 20), op.dense(query)))

    def lane(query, k):
        return chokes(query)[:k]

    searches = sample(
        glue, n=140, ask=lambda at: hyphenated(at % queries), when=lambda at: at >= 70, labels=labels, bm25=lane
    )
    [finding] = [each for each in faults(searches) if each.check == "lane_is_empty"]
    assert (finding.severity, finding.operator, finding.searches) == ("change", "bm25", 10)
    assert finding.version == (labels(70) or {}).get("version")


@pytest.mark.parametrize("ask", [hyphenated, lambda at: sentence(at) if at < 70 else hyphenated(at)])
def test_a_kind_of_query_that_a_lane_never_answered_is_no_change(ask):
    searches = sample(fused, n=140, ask=ask, labels=two_versions, bm25=chokes)
    assert [(each.check, each.severity) for each in faults(searches)] == [("lane_is_empty", "notice")]


def test_a_keyword_lane_that_knows_one_word_of_many_queries_is_not_taken_for_a_cache():
    def faults_of(lane):
        searches = sample(lambda op, query: op.bm25(query), n=100, ask=lambda at: f"c{at % 6} x{at} y{at}", bm25=lane)
        return dict(found(searches))

    def by_first_word(query):
        return [(id, 9.5 - at // 3) for at, (id, _) in enumerate(bm25(query.split()[0]))]

    assert "same_results_for_other_queries" not in faults_of(by_first_word)
    assert "same_results_for_other_queries" in faults_of(lambda query: dense(query[:2]))


def test_a_reranker_that_gives_up_on_long_queries_has_a_fault():
    searches = sample(
        ask=lambda at: sentence(at) * (1 if at % 4 else 5),
        rerank=lambda query, hits: hits if len(query) > 100 else best(scored(query, hits)),
    )
    [finding] = [each for each in faults(searches) if each.severity == "fault"]
    assert (finding.check, finding.searches) == ("reranker_keeps_order", 15)
    assert "when the query was long" in finding.summary


def test_a_list_that_stays_the_same_while_someone_types_is_no_fault():
    def typed(at):
        return sentence(at // 10)[: 5 + at % 10]

    assert found(sample(filtered, n=100, ask=typed, dense=lambda query: dense(query[: query.rindex(" ")]))) == []


def test_what_an_argument_asked_for_is_only_a_notice():
    def glue(op, query):
        return op.top(op.rerank(query, op.dense(query), enabled=int(query[1:]) % 4 > 0))

    searches = sample(glue, rerank=lambda query, hits, enabled: best(scored(query, hits)) if enabled else hits)
    [finding] = faults(searches)
    assert (finding.check, finding.severity, finding.searches) == ("reranker_keeps_order", "notice", 15)
    assert "enabled=False" in finding.summary


def test_an_argument_is_seen_though_some_of_its_lists_are_too_short_to_show_anything():
    def glue(op, query):
        at = int(query[1:])
        return op.rerank(query, op.dense(query, 20 if at % 5 else 2), sort="price" if at % 4 == 0 else "relevance")

    searches = sample(glue, rerank=lambda query, hits, sort: sorted(hits) if sort == "price" else hits)
    assert found(searches) == []
    assert any("sort='relevance'" in each.summary for each in faults(searches))


def test_a_fault_says_when_it_began_and_with_which_revision():
    def labels(at):
        return {"version": "1" if at < 20 else "2", "index": "old" if at < 45 else "new"}

    [always] = faults(sample(labels=labels, rerank=scored))
    assert (always.since, always.version) == (None, None)
    [late] = faults(sample(when=lambda at: at >= 45, labels=labels, rerank=scored))
    assert (late.since, late.revision, late.version) == (iso_time(START_MS + 45_000), "index", "new")
    assert (late.searches, late.share) == (15, 0.25)
    [midway] = faults(sample(when=lambda at: at >= 30, labels=lambda at: {"version": "1"}, rerank=scored))
    assert (midway.since, midway.version) == (iso_time(START_MS + 30_000), None)


def test_a_fault_of_one_rare_version_is_found():
    searches = sample(n=300, when=lambda at: at % 30 == 7, labels=lambda at: {"version": at % 30 == 7}, rerank=scored)
    assert [(each.severity, each.version) for each in faults(searches)] == [("fault", "True")]


def test_one_timeout_is_a_notice_even_where_the_sample_missed_it():
    assert found(sample(guarded, when=lambda at: at == 7, rerank=times_out), "notice") == [
        ("fails_behind_a_fallback", "rerank")
    ]
    searches = [SampledSearch(each.trace, 1000) for each in sample(guarded).searches]
    counts = {"rerank": CallCounts(60_000, 2, 2, START_MS, ("a" * 32,))}
    [finding] = faults(PipelineSample("shop", "search", 60_000, searches, counts))
    assert (finding.severity, finding.searches, finding.traces) == ("notice", 2, ("a" * 32,))


def test_failures_are_the_store_s_count_and_not_the_sample_s():
    searches = [SampledSearch(each.trace, 10) for each in sample(when=lambda at: at < 6, dense=times_out).searches]
    [finding] = faults(PipelineSample("shop", "search", 600, searches, {"dense": CallCounts(600, 48, 0)}))
    assert (finding.check, finding.searches, finding.share, finding.interval) == ("fails", 48, 0.08, None)


def test_a_fault_that_came_with_a_version_and_ended_within_it():
    searches = sample(
        n=200, when=lambda at: 80 <= at < 130, labels=lambda at: {"version": "12"[at >= 80]}, rerank=scored
    )
    [finding] = faults(searches)
    assert finding.version == "2"
    assert "until" in finding.summary


def test_a_share_from_a_sample_follows_the_weights_and_has_an_interval():
    searches = sample(n=100, when=lambda at: at >= 50, rerank=lambda query, hits: hits).searches
    weighted = [SampledSearch(each.trace, 9 if at < 50 else 1) for at, each in enumerate(searches)]
    [finding] = faults(PipelineSample("shop", "search", 500, weighted))
    assert finding.share == pytest.approx(0.1)
    assert finding.interval[0] < 0.1 < finding.interval[1] < 0.25


def test_every_check_has_a_section_in_the_manual():
    headings = re.findall(r"^### `(\w+)`", (ROOT / "docs/diagnose.md").read_text(), re.M)
    assert sorted(headings) == sorted(check.name for check in CHECKS)


def test_the_interval_of_an_estimate_allows_for_chance_among_the_unclear_searches():
    """Ten searches that each have a fault with a chance of a half hold three to seven of them nine times in ten."""
    searches = sample(mostly_short("rerank"), n=90).searches
    found = extent(searches, seen=searches[:80:2], clear=searches[1:80:2], unclear=searches[80:])
    share, low, high = found.shares(90)
    assert low < (40 + 3) / 90 < share < (40 + 7) / 90 < high
