"""Neither a query nor a wrong clock can make a store grow without bound."""

import time

import pytest

from ranktrace._errors import InputError
from ranktrace._lineage import Feedback
from ranktrace_collector import open_store
from ranktrace_collector.connection import reach
from ranktrace_collector.store.interface import Retention
from tests.collector.samples import DAY_MS, put, rows, search, stored


@pytest.fixture(params=["file", "folder"])
def place(request, db, folder):
    return db if request.param == "file" else folder


def test_a_query_may_spill_only_so_much(place):
    with reach(place, create=True, memory=64 << 20) as store:
        with pytest.raises(InputError, match="128 MiB of temporary files"):
            rows(store, "SELECT md5(range::VARCHAR) AS m FROM range(30000000) ORDER BY m")
        put(store, trace := search())
        assert stored(store) == [trace]


@pytest.mark.parametrize("limit", ["age", "size"])
def test_retention_does_not_wait_for_a_date_in_the_future(place, monkeypatch, limit):
    now = time.time_ns() // 10**6
    ahead, kept = search(now + 365 * DAY_MS), search(now + 1_000)
    with open_store(place, create=True) as store:
        with monkeypatch.context() as patch:
            # As a release that took any date left it.
            patch.setattr(time, "time_ns", lambda: (now + 365 * DAY_MS) * 10**6)
            put(store, ahead, Feedback("1", ahead.id, "a", "click", 1.0, 1))
        put(store, kept)
        size = store.prune(Retention()).used_bytes
        assert len(stored(store)) == 2
        assert store.prune(Retention(DAY_MS) if limit == "age" else Retention(None, size - 1)).traces == 1
        assert (stored(store), store.feedback([ahead.id])) == ([kept], {})
