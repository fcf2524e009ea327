import inspect
import random
from dataclasses import dataclass, fields

import pytest

from ranktrace import rules
from ranktrace.internal import Call, Ranking, Wiring
from ranktrace_replay import inferred_rules as inferred
from ranktrace_replay import rule_table
from ranktrace_replay.partial_ranking import PartialRanking, admits, filtered
from ranktrace_replay.rule_table import TABLE, RuleRow
from ranktrace_replay.transfers import NeedsLiveError, ReplayedCall

HITS = Ranking(["a", "b"], [2.0, 1.0])
CALL = Call(0, "top", "select", Wiring(), (HITS,), HITS)


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


def test_every_rule_is_exported_and_has_a_row():
    built_in = {k for k in subclasses(rules.Rule) if k.__module__ == rules.__name__ and not inspect.isabstract(k)}
    only_inferred = {k for k in subclasses(rules.Rule) if k.__module__ == inferred.__name__}
    assert set(TABLE) == (built_in | only_inferred) - {rules.ParentRule, inferred.InferredRule}
    assert {kind.__name__ for kind in built_in} == set(rules.__all__) - {"Rule"} | {"ParentRule"}


@pytest.mark.parametrize("kind", [kind for kind in TABLE if kind.__name__ in rules.__all__])
def test_every_parameter_has_a_domain(kind):
    assert {field.name for field in fields(kind)} <= kind.domains.keys()


@pytest.mark.parametrize("kind", TABLE)
def test_a_rule_that_is_not_computable_has_a_transfer(kind):
    assert kind.computable or TABLE[kind].transfer


def test_a_rule_with_no_row_is_not_taken_for_the_one_it_extends():
    @dataclass(frozen=True)
    class LastK(rules.TopK):
        pass

    with pytest.raises(ValueError, match="does not know"):
        rule_table.check(LastK(2), CALL)
    with pytest.raises(ValueError, match="does not know"):
        rule_table.output(LastK(2), ReplayedCall(CALL, [HITS], rules.TopK(2)))


def test_a_rule_of_a_newer_release_is_refused():
    with pytest.raises(ValueError, match="unknown rule"):
        rules.recorded(CALL._replace(wiring=Wiring(rule='{"type":"LastK","limit":2}')))


def test_a_row_with_no_transfer_answers_only_for_known_lists(monkeypatch):
    monkeypatch.setitem(TABLE, rules.TopK, RuleRow(rules.TopK.check, None))
    assert rule_table.output(rules.TopK(1), ReplayedCall(CALL, [HITS], rules.TopK(2))) == Ranking(["a"], [2.0])
    with pytest.raises(NeedsLiveError):
        rule_table.output(rules.TopK(1), ReplayedCall(CALL, [PartialRanking.of(HITS)], rules.TopK(2)))


PARENTS = dict(zip("abcde", "xxxyy", strict=True))
EXAMPLES = [
    *(rules.Page(2, 1), rules.Page(None, 2)),
    *(rules.TopK(2), rules.Dedupe(3), rules.Threshold(0.3), rules.Threshold(maximum=0.6)),
    *(rules.RRF(limit=3), rules.RRF(constant=1, weights=[2, 1]), rules.Weighted(limit=3, normalize="minmax")),
    rules.RRF(constant=2, first_rank=0, weights=[3, 0.5], weighting="rank", ties="any", float32=True, limit=3),
    rules.RRF(constant=1, first_rank=0, weights=[0, 2], weighting="rank"),
    rules.Weighted(normalize="dbsf", ties="any", float32=True, limit=3),
    rules.Weighted(weights=[0.7, 0.3], normalize=["minmax_distance", "atan"], weigh_alone=False, float32=True),
    *(rules.PerParent(1).among(PARENTS), rules.PerParent(2, 2).among(PARENTS), inferred.Parents().among(PARENTS)),
    *(
        inferred.Blend(normalize="minmax"),
        inferred.Latest(2),
        inferred.Borda(limit=3),
        inferred.Scaled(2),
        inferred.Sort(2),
        inferred.Sort(ascending=True),
    ),
]


def disagreements(rule, transfer):
    """Drawn lanes, some of whose candidates may have been filtered out, on which the transfer excludes the truth."""
    draw = random.Random(0)
    for _ in range(200):
        lanes = [Ranking(draw.sample("abcde", 3), [draw.random() for _ in range(3)]) for _ in range(1 + rule.is_fusion)]
        kept = [[draw.random() < 0.8 for _ in lane.ids] for lane in lanes]
        real = [rules.picked(lane, [at for at in range(3) if keep[at]]) for lane, keep in zip(lanes, kept, strict=True)]
        known = [
            filtered(PartialRanking.of(lane), [draw.choice([each, each, None]) for each in keep])
            for lane, keep in zip(lanes, kept, strict=True)
        ]
        truth, answer = rule.apply(real).ids, transfer(rule, ReplayedCall(CALL, known, rules.TopK(2)))
        if not (answer.ids == truth if isinstance(answer, Ranking) else admits(answer, truth)):
            yield lanes


@pytest.mark.parametrize("kind", [kind for kind, row in TABLE.items() if kind.computable and row.transfer])
def test_a_transfer_agrees_with_its_rule(kind):
    examples = [rule for rule in EXAMPLES if type(rule) is kind]
    assert examples, "add this rule to EXAMPLES"
    assert [lanes for rule in examples for lanes in disagreements(rule, TABLE[kind].transfer)] == []


def test_another_rule_s_transfer_does_not():
    @dataclass(frozen=True)
    class Reverse(rules.Rule):
        limit: int | None = None
        computable = True

        def select(self, ranking):
            return range(len(ranking.ids))[::-1]

    assert any(disagreements(Reverse(), TABLE[rules.TopK].transfer))
    assert Reverse().reads_ids and not any(rule.reads_ids for rule in EXAMPLES)
