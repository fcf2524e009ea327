import inspect
from dataclasses import dataclass, fields

import pytest

from ranktrace import rules
from ranktrace.internal import Call, Ranking, Wiring
from ranktrace_replay import rule_table
from ranktrace_replay.partial_ranking import PartialRanking
from ranktrace_replay.rule_table import TABLE, NeedsLiveError, ReplayedCall, RuleRow

HITS = Ranking(["a", "b"], [2.0, 1.0])
CALL = Call(0, "top", "select", Wiring(), (HITS,), HITS)


def subclasses(kind):
    return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}


def test_every_rule_is_exported_and_has_a_row():
    built_in = {k for k in subclasses(rules.Rule) if k.__module__ == rules.__name__ and not inspect.isabstract(k)}
    assert set(TABLE) == built_in
    assert {kind.__name__ for kind in built_in} == set(rules.__all__) - {"Rule"}


@pytest.mark.parametrize("kind", TABLE)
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
        rule_table.output(LastK(2), ReplayedCall(CALL, [HITS], True, ()))


def test_a_rule_of_a_newer_release_is_refused():
    with pytest.raises(ValueError, match="unknown rule"):
        rules.recorded(CALL._replace(wiring=Wiring(rule='{"type":"LastK","limit":2}')))


def test_a_row_with_no_transfer_answers_only_for_known_lists(monkeypatch):
    monkeypatch.setitem(TABLE, rules.TopK, RuleRow(rules.TopK.check, None))
    assert rule_table.output(rules.TopK(1), ReplayedCall(CALL, [HITS], True, ())) == Ranking(["a"], [2.0])
    with pytest.raises(NeedsLiveError):
        rule_table.output(rules.TopK(1), ReplayedCall(CALL, [PartialRanking.of(HITS)], True, ()))
