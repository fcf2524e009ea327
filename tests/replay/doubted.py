"""A pipeline whose answers without `hide` are made `inferred`, to test what results and pages make of that label."""

from dataclasses import replace

import ranktrace as rt
from ranktrace_replay import cases
from tests.replay.toy import lane

CONDITION = "if `hide` judges each candidate alone, as all 20 searches suggest"
REASON = f"{CONDITION}; test that with --audit 20"

first = lane("first", lambda query, n: -n)
hide, top = rt.ops.keep(lambda hit: hit[0] != "d0", name="hide"), rt.ops.top_k(10, name="top")


def search(query):
    return top(hide(first(query)))


def infer_without_hide(monkeypatch, one_in=1):
    answer = cases.replay_trace

    def doubted(trace, change, *rest):
        found = answer(trace, change, *rest)
        chosen = "hide" in change.without and int(trace.query[1:]) % one_in == 0
        return replace(found, label="inferred", reason=REASON) if chosen else found

    monkeypatch.setattr(cases, "replay_trace", doubted)
