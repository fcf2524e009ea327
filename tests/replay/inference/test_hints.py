import pytest

import ranktrace as rt
from ranktrace_replay import replay
from tests.replay.toy import lane, noise, ranked, record

one, two = (lane(name, lambda q, n, name=name: noise(name, q, n), depth=15) for name in ("one", "two"))


def summed(shares, k):
    totals = {}
    for document, share in shares:
        totals[document] = totals.get(document, 0) + share
    return ranked(totals, k)


def rrf(a, b, k=12):
    return summed([(hit[0], 1 / (60 + rank)) for hits in (a, b) for rank, hit in enumerate(hits, 1)], k)


def rrf_by_id(a, b):
    fused = summed([(hit[0], w / (10 + rank)) for w, hits in ((1, a), (1, b)) for rank, hit in enumerate(hits)], None)
    return sorted(fused, key=lambda hit: (-hit[1], hit[0]))


def blend(a, b):
    return summed([(hit[0], w * hit[1]) for w, hits in ((0.3, a), (0.7, b)) for hit in hits], 8)


def best(a, b):
    scores = {}
    for document, score in a + b:
        scores[document] = max(score, scores.get(document, score))
    return ranked(scores, None)


def by_constant(a, b, k=60):
    return summed([(hit[0], 1 / (k + rank)) for hits in (a, b) for rank, hit in enumerate(hits, 1)], None)


CASES = [
    ("fuse", best, 'Weighted(combine="max")'),
    ("fuse", by_constant, 'RRF(constant=rt.arg("k"))'),
    ("fuse", lambda a, b, seed=99: by_constant(a, b), "RRF(constant=60)"),
    ("fuse", lambda a, b, k=20: by_constant(a, b, k)[:20], "RRF(constant=20, limit=20)"),
    ("rerank", lambda a, n=4: [(d, s / 2) for d, s in a[:n]], 'Pointwise(limit=rt.arg("n"))'),
    ("fuse", rrf, 'RRF(constant=60, limit=rt.arg("k"))'),
    ("fuse", rrf_by_id, 'RRF(constant=10, first_rank=0, ties="id")'),
    ("fuse", blend, "Weighted(weights=[0.3, 0.7], limit=8)"),
    ("fuse", lambda a, b: list({hit[0]: hit for hit in a + b}.values()), "Dedupe()"),
    ("select", lambda a, n=4: a[:n], 'TopK(limit=rt.arg("n"))'),
    ("filter", lambda a: [hit for hit in a if hit[1] >= 0.8], "Threshold(minimum=0.8)"),
    ("filter", lambda a: [hit for hit in a if hit[0] < "d3"], "Predicate()"),
    ("rerank", lambda a: sorted(((d, noise(d)) for d, _ in a), key=lambda hit: hit[1]), "Pointwise(ascending=True)"),
    ("rerank", lambda a: a[1::2] + a[::2], None),
]


@pytest.mark.parametrize(("kind", "function", "line"), CASES, ids=[str(case[2]) for case in CASES])
def test_the_line_to_paste_names_a_rule_that_then_passes_its_check(kind, function, line):
    def replayed(rule):
        step = rt.operator(kind, name="step", rule=rule)(function)
        record(lambda query: step(one(query), two(query)) if kind == "fuse" else step(one(query)), 20)
        return replay("run", set={"one.k": 9})

    result = replayed(None)
    assert result.labels == {"not_replayable": 20}
    assert [hint.rule for hint in result.hints] == ([f"rule=rt.rules.{line}"] if line else [])
    if line:
        assert replayed(eval(f"rt.rules.{line}")).labels == {"exact": 20}


def test_a_wrong_rule_gets_the_right_one():
    fusion = rt.operator("fuse", name="fusion", rule=rt.rules.RRF(weights=[1, 0], limit=12))(rrf)
    record(lambda query: fusion(one(query), two(query)), 20)
    assert replay("run", without="one").hints[0].rule == 'rule=rt.rules.RRF(constant=60, limit=rt.arg("k"))'


def hints_for(function, other=two, n=2):
    fusion = rt.operator("fuse", name="fusion")(function)
    record(lambda query: fusion(one(query), other(query)), n)
    return replay("run", without="one").hints


def test_what_the_traces_leave_open_is_said():
    (hint,) = hints_for(lambda a, b, top_k=99: by_constant(a, b)[:top_k])
    assert hint.rule == 'rule=rt.rules.RRF(constant=60, limit=rt.arg("top_k"))'
    assert hint.promise.endswith("agrees with the rule's `limit`, which the traces leave open")
    assert hints_for(rrf, n=20)[0].promise == "it does the same with any other input"


def test_a_rank_fusion_of_lanes_that_agree_is_not_taken_for_a_join():
    def fusion(a, b, constant=60):
        return by_constant(a, b, constant)

    twin = lane("twin", lambda q, n: noise("one", q, n), depth=15)
    assert [hint.rule for hint in hints_for(fusion, twin)] == ['rule=rt.rules.RRF(constant=rt.arg("constant"))']
    assert hints_for(lambda a, b: [document for document, _ in fusion(a, b)], twin) == ()
