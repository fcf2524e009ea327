"""Random programs, replayed offline and live, against the same programs really run with the change.

RANKTRACE_REPLAY_PROGRAMS sets how many to run, or names their seeds, as in `17,` or `17,240`.
"""

import os
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.replay import programs
from tests.replay.oracle import Oracle
from tests.replay.recording import Recording
from tests.replay.trial import Trial

PROGRAMS = os.environ.get("RANKTRACE_REPLAY_PROGRAMS", "")
FREE_EVERY = 2 if os.environ.get("RANKTRACE_TEST_THOROUGH") == "1" else 8
SEEDS = [seed for seed in range(programs.EVERY_GLUE) if seed % 2 or not seed % FREE_EVERY]
"""Each piece of glue in each place, and some of the free programs."""
MOST_WRONG = 20
"""A run goes on past a wrong program, to find the others."""
LABELS = ("exact", "bounded", "inferred", "observed", "not_replayable")
FLOORS = {
    ("record", "exact"): 0.2,
    # Saying that nothing changes is easy.
    ("record", "exact and changed"): 0.08,
    ("record", "bounded"): 0.01,
    ("record", "inferred"): 0.15,
    ("live", "observed"): 0.8,
}


def test_no_answer_is_wrong_and_enough_are_given(tmp_path):
    named = "," in PROGRAMS
    counts, wrong = Counter(), []
    for seed in map(int, PROGRAMS.strip(",").split(",")) if named else range(int(PROGRAMS)) if PROGRAMS else SEEDS:
        try:
            counts.update(Trial(seed, tmp_path).run())
        except AssertionError as error:
            if named:
                raise
            wrong.append(seed)
            print(error, flush=True)
            if len(wrong) == MOST_WRONG:
                break
    print(*sorted(counts.items(), key=str), sep="\n")
    assert not wrong
    if named:
        return
    cases = {stage: sum(counts[stage, label] for label in LABELS) for stage in ("record", "live", "tested")}
    for (stage, what), floor in FLOORS.items():
        assert counts[stage, what] >= floor * cases[stage], (stage, what)
    assert counts["tested", "exact"] > counts["record", "exact"]
    assert counts["record", "inferred and right"] >= 0.9 * counts["record", "inferred"]
    assert counts["record", "misled"] <= 0.02 * cases["record"]
    assert counts["belied rules"]
    assert 0.3 <= counts["plain programs"] / counts["programs"] <= 0.6


FALLBACK = """import ranktrace as rt
CACHE = {}

@rt.operator("retrieve")
def words(query, k=3):
    return [{"id": key} for key in "abcd"[:k]]

@rt.operator("retrieve")
def vectors(query):
    return [{"id": key} for key in "xyxz"]

@rt.operator("rerank")
def backwards(hits, k=2):
    return hits[::-1][:k]

@rt.pipeline
def search(query):
    if query not in CACHE:
        CACHE[query] = backwards(backwards(words(query) or vectors(query), k=4))
    return CACHE[query]
"""


def test_the_oracle_gives_what_was_worked_out_by_hand():
    operators = {
        "words": programs.Operator("words", "retrieve", "lane", None, {"k": 3}, {}),
        "vectors": programs.Operator("vectors", "retrieve", "lane", None, {}, {}),
        "backwards": programs.Operator("backwards", "rerank", "pointwise", None, {"k": 2}, {}),
    }
    oracle = Oracle(programs.Program(FALLBACK, operators, plain=False, cached=True, queries=[], changes=[]))
    for without, settings, ranking in [
        ([], {}, "ab"),
        (["words"], {}, "xy"),
        (["words", "vectors"], {}, ""),
        (["words", "backwards"], {}, "xyz"),
        (["backwards#2"], {}, "cba"),
        ([], {"backwards.k": 1}, "c"),
        ([], {"words.k": 4, "backwards#2.k": 3}, "abc"),
    ]:
        assert oracle.run("q", without, settings).ranking == list(ranking), (without, settings)


@pytest.mark.parametrize("label", ["exact", "observed", "inferred"])
def test_a_wrong_answer_fails_the_trial_unless_it_is_inferred(label, tmp_path, monkeypatch):
    def nothing_changes(self, edits, *, live=False):
        answers = {
            q: SimpleNamespace(label=label, outcome=ids, ids=ids, assumes=()) for q, ids in self.rankings.items()
        }
        return {query: [answer] * len(edits) for query, answer in answers.items()}, 0

    monkeypatch.setattr(Recording, "answers", nothing_changes)
    trial = Trial(1, tmp_path)
    if label == "inferred":
        assert trial.run()["record", "inferred and wrong"]
    else:
        with pytest.raises(AssertionError, match=r"(?s)Program 1: .* with the change .*def search"):
            trial.run()
