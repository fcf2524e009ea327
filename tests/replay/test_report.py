"""What results make of `inferred` answers."""

import json
import shlex

import pytest

from ranktrace_cli.main import application
from ranktrace_replay import attribute, replay, suggest
from tests.replay.doubted import CONDITION, search, search_mostly_by_rule
from tests.replay.toy import record


@pytest.fixture(params=[search, search_mostly_by_rule], ids=["every query", "one in five"])
def inferred(request):
    return record(request.param, 20).run


def reason(run, without):
    return f"{CONDITION}; test that with `ranktrace replay {run} --without {without} --audit 20`"


def test_a_replay_states_no_inferred_figure_as_a_fact(inferred):
    result = replay(inferred, without="hide")
    assert result.summary == f"Without hide, recall@10 probably rises from 0.0000 to 1.0000 (+1.0000), {CONDITION}."
    assert result.reasons == {reason(inferred, "hide"): result.labels["inferred"]}
    assert "probably" not in replay(inferred, without="top").summary


def test_an_attribution_marks_what_is_inferred(inferred):
    result = attribute(inferred)
    assert result.summary.startswith(f"Of recall@10, hide probably costs 1.0000, {CONDITION}.")
    found = {each.name: (each.label, each.reason) for each in result.operators}
    assert found.pop("declared", ("exact", None)) == ("exact", None)
    assert found == {
        "first": ("inferred", reason(inferred, "first")),
        "hide": ("inferred", reason(inferred, "hide")),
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
    [line] = (line for line in lines if line.startswith("  ranktrace "))
    # A run of a function object has no name to import, but this process still has the function.
    assert "--callable MODULE:CALLABLE" in line
    command = shlex.split(line.partition("--callable")[0])
    application(command[1])([*command[2:], "--json"], standalone_mode=False)
    tested = json.loads(capsys.readouterr().out)
    assert (tested["labels"], tested["delta"]) == ({"observed": 20}, 1.0)
    assert [each.without for each in suggest(inferred, live=True).suggestions] == [("hide",)]
