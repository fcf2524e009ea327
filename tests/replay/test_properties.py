"""Random programs, replayed offline and live, against the same programs really run with the change.

RANKTRACE_REPLAY_CASES sets how many cases to run, at least. A case is one query of one program under one change.
"""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from ranktrace._capture.session import Session
from tests.replay.trial import Trial

CASES = int(os.environ.get("RANKTRACE_REPLAY_CASES", "6000"))
PROGRAMS_A_ROUND = 50
MOST_WRONG = 20
"""A long run goes on past a wrong program, to find the others."""
ONCE_WRONG = [904, 1386, 2016, 2235, 211354571591180, 224361010884815]
RARE = [383]
"""A change sends a search down a branch that another search took."""


def cases(counts, stage):
    return sum(counts[stage, label] for label in ("exact", "bounded", "not_replayable", "observed"))


def test_no_answer_is_wrong_and_most_are_exact():
    counts, tried, wrong = Counter(), set(), {}
    with Session() as session:
        while cases(counts, "first") < CASES:

            @seed(len(tried))
            @settings(
                max_examples=PROGRAMS_A_ROUND,
                database=None,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(st.randoms(use_true_random=True))
            def round_of_programs(rng):
                # Every round opens with the same, simplest example.
                if (number := rng.getrandbits(48)) not in tried:
                    tried.add(number)
                    try:
                        counts.update(Trial(number, session).run())
                    except AssertionError as error:
                        wrong[number] = error
                        print(f"Program {number} is answered wrongly: {error}", flush=True)

            round_of_programs()
            print(f"{cases(counts, 'first')} cases of {len(tried)} programs", flush=True)
            assert len(wrong) < MOST_WRONG
    print(*sorted(counts.items(), key=str), sep="\n")
    assert not wrong
    total = cases(counts, "first")
    assert counts["first", "exact"] >= 0.5 * total
    # Saying that nothing changes is easy.
    assert counts["first", "exact and changed"] >= 0.2 * total
    assert counts["first", "bounded"] >= 0.05 * total
    assert counts["learned", "bounded"] < counts["first", "bounded"]
    assert counts["live", "observed"] >= 0.85 * cases(counts, "live")
    assert counts["first", "beside a belied rule"]
    assert 0 < counts["first", "excused"] <= 0.02 * total


@pytest.mark.parametrize("number", ONCE_WRONG + RARE)
def test_programs_that_are_rare_or_were_once_answered_wrongly(number):
    with Session() as session:
        counts = Trial(number, session).run()
    assert cases(counts, "first")
