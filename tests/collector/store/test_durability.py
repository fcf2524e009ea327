"""200 means durable: a real `ranktrace serve`, killed or denied disk while it ingests."""

import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest

from ranktrace._export.wire import encode_request
from ranktrace._lineage import Ranking
from ranktrace_collector import connection, open_store
from ranktrace_collector.store import remote
from ranktrace_collector.store.interface import Retention, Unavailable
from tests.collector.samples import search, served, stored
from tests.support import require


def kill_while_ingesting(db, after):
    """The traces that were acknowledged, and those whose answer never came."""
    acknowledged, unanswered, enough = [], [], threading.Event()

    def send_until_dead():
        try:
            while True:
                post(traces := [search() for _ in range(10)]).raise_for_status()
                acknowledged.extend(traces)
                if len(acknowledged) >= after:
                    enough.set()
        except httpx.TransportError:
            unanswered.extend(traces)

    with served(db) as (process, post), ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(send_until_dead) for _ in range(4)]
        reached = enough.wait(60)
        process.kill()
        for sender in senders:
            sender.result()
    assert reached
    return acknowledged, unanswered


def test_sigkill_during_ingest_loses_nothing_acknowledged(db):
    acknowledged, unanswered = [], []
    for after in (50, 300):
        more, lost = kill_while_ingesting(db, after)
        acknowledged += more
        unanswered += lost
    with open_store(db) as store:
        found = {trace.id: trace for trace in stored(store)}
        assert [found.get(trace.id) for trace in acknowledged] == acknowledged
        assert all(trace.complete for trace in found.values())
        store.ingest(encode_request(unanswered))
        assert stored(store) == sorted(acknowledged + unanswered)


def test_a_write_that_fails_gets_503_and_the_collector_recovers(db):
    require(hasattr(resource, "prlimit"), "this system cannot limit another process's file size")
    generator = random.Random(0)
    first, bulky, last = search(1), search(2, Ranking([generator.randbytes(20).hex() for _ in range(9000)])), search(3)
    with served(db) as (process, post):
        assert post([first]).status_code == 200
        unlimited = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, unlimited[1]))
        for _ in range(2):
            answer = post([bulky])
            assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, unlimited)
        assert post([bulky]).status_code == post([last]).status_code == 200
    with open_store(db) as store:
        assert stored(store) == [first, bulky, last]


def test_a_checkpoint_that_fails_loses_nothing_and_heals(db):
    require(hasattr(resource, "prlimit"), "this system cannot limit another process's file size")
    first, last = search(1), search(2)
    with served(db) as (process, post):
        assert post([first]).status_code == 200
        unlimited = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, unlimited[1]))
        with open_store(db) as store, mock.patch.object(remote, "BUSY_SECONDS", 0):
            with pytest.raises(Unavailable, match="checkpoint"):
                store.prune(Retention())
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, unlimited)
            assert post([last]).status_code == 200
            assert stored(store) == [first, last]


def test_sigterm_stops_cleanly(db):
    with served(db) as (process, post):
        assert post([search()]).status_code == 200
        process.terminate()
        assert process.wait(60) == 0
    assert not connection.owner_file(db).exists()
    assert not db.with_suffix(".duckdb.wal").exists()
