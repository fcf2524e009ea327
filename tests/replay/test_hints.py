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
    ("fuse", best, None),
    ("fuse", by_constant, 'RRF(constant=rt.arg("k"))'),
    ("fuse", lambda a, b, seed=99: by_constant(a, b), "RRF(constant=60)"),
    ("fuse", lambda a, b, k=20: by_constant(a, b, k)[:20], 'RRF(constant=rt.arg("k"), limit=20)'),
    ("rerank", lambda a: sorted(((d, s * (1 + int(d[1:]) % 3)) for d, s in a), key=lambda h: -h[1]), "Boost()"),
    ("fuse", rrf, 'RRF(constant=60, limit=rt.arg("k"))'),
    ("fuse", rrf_by_id, 'RRF(constant=10, first_rank=0, ties="id")'),
    ("fuse", blend, 'Weighted(weights=[0.3, 0.7], limit=8, ties="any")'),
    ("fuse", lambda a, b: list(dict.fromkeys(hit[0] for hit in a + b)), "Dedupe()"),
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
    assert result.labels == {"inferred": 20}
    assert [hint.rule for hint in result.hints] == ([f"rule=rt.rules.{line}"] if line else [])
    if line:
        assert replayed(eval(f"rt.rules.{line}")).labels == {"exact": 20}


def test_a_wrong_rule_gets_the_right_one():
    fusion = rt.operator("fuse", name="fusion", rule=rt.rules.RRF(weights=[1, 0], limit=12))(rrf)
    record(lambda query: fusion(one(query), two(query)), 20)
    assert replay("run", without="one").hints[0].rule == 'rule=rt.rules.RRF(constant=60, limit=rt.arg("k"))'


def hints_for(kind, function, n=20):
    step = rt.operator(kind, name="step")(function)
    record(lambda query: step(one(query), two(query)) if kind == "fuse" else step(one(query)), n)
    return [hint.rule for hint in replay("run", set={"one.k": 9}).hints]


def test_a_limit_that_never_bit_is_read_from_the_code():
    assert hints_for("fuse", lambda a, b, top_k=99: by_constant(a, b)[:top_k]) == [
        'rule=rt.rules.RRF(constant=60, limit=rt.arg("top_k"))'
    ]


def within_budget(hits):
    used, kept = 0, []
    for hit in hits:
        if used + noise(hit[0]) <= 2:
            used += noise(hit[0])
            kept.append(hit)
    return kept


def test_a_budget_is_not_offered_as_a_predicate():
    assert hints_for("select", within_budget) == []


def test_nothing_is_offered_that_the_record_cannot_support():
    assert hints_for("fuse", rrf, n=2) == []
    assert hints_for("select", eval("lambda hits: within_budget(list(hits))")) == []
    assert hints_for("rerank", lambda hits: sorted(((d, s * noise(d, s)) for d, s in hits), key=lambda h: -h[1])) == []
