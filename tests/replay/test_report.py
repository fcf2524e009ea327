"""What results make of `inferred` answers."""

import json
import shlex

import pytest

from ranktrace_cli.main import application
from ranktrace_replay import attribute, replay, suggest
from tests.replay.doubted import CONDITION, REASON, infer_without_hide, search
from tests.replay.toy import record


@pytest.fixture(params=[1, 5], ids=["every query", "one in five"])
def inferred(request, monkeypatch):
    infer_without_hide(monkeypatch, one_in=request.param)
    return record(search, 20).run


def test_a_replay_states_no_inferred_figure_as_a_fact(inferred):
    result = replay(inferred, without="hide")
    assert result.summary == f"Without hide, recall@10 probably rises from 0.0000 to 1.0000 (+1.0000), {CONDITION}."
    assert result.reasons == {REASON: result.labels["inferred"]}
    assert "probably" not in replay(inferred, without="top").summary


def test_an_attribution_marks_what_is_inferred_and_names_its_test(inferred):
    result = attribute(inferred)
    assert result.summary.startswith(f"Of recall@10, hide probably costs 1.0000, {CONDITION}.")
    assert "attribute --live" in result.summary
    assert {each.name: (each.label, each.reason) for each in result.operators} == {
        "first": ("exact", None),
        "hide": ("inferred", REASON),
        "top": ("exact", None),
    }
    assert all(each.shapley.inferred for each in result.operators)


def test_suggest_confirms_nothing_that_is_inferred_and_prints_the_command_that_tests_it(inferred, capsys):
    result = suggest(inferred)
    assert result.suggestions == ()
    assert [(each.without, each.label, each.condition) for each in result.probable] == [
        (("hide",), "inferred", CONDITION)
    ]
    assert "probably rises" in result.summary and "`--without hide --live`" in result.summary

    application("suggest")([inferred], standalone_mode=False)
    lines = capsys.readouterr().out.splitlines()
    assert not any(line.startswith("confirmed") for line in lines)
    [command] = (shlex.split(line) for line in lines if line.startswith("  ranktrace "))
    application(command[1])([*command[2:], "--json"], standalone_mode=False)
    tested = json.loads(capsys.readouterr().out)
    assert (tested["labels"], tested["delta"]) == ({"observed": 20}, 1.0)
    assert [each.without for each in suggest(inferred, live=True).suggestions] == [("hide",)]
