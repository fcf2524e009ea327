import threading
import time

from ranktrace_evaluation.retries import Retries


def test_waits_double_up_to_a_limit_and_a_service_may_ask_for_longer(monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    retries = Retries(8)
    assert [retries.again(asked) for asked in (0, 0, 2, 600, -1, 0, 0, 0, 0)] == [True] * 8 + [False]
    assert (waits, retries.made) == ([0.1, 0.2, 2, 30, 1.6, 3.2, 5, 5], 8)


def test_stopping_ends_the_wait_and_the_retries():
    (stopped := threading.Event()).set()
    retries = Retries(3, stopped)
    assert (retries.again(30), retries.made) == (False, 0)
