"""Real collectors and commands on a real S3 gateway, with each of them killed in turn."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ranktrace._errors import InputError
from ranktrace._lineage import Ranking
from ranktrace_collector import open_store
from ranktrace_collector.backup import back_up
from ranktrace_collector.store.interface import Deletion, Selection
from tests.collector.samples import put, rows, search, served, stored
from tests.collector.segments.test_segments import content, mixed
from tests.support import cli_json, eventually

pytestmark = pytest.mark.isolated


def test_killing_one_of_two_collectors_loses_nothing_acknowledged_and_duplicates_nothing(bucket):
    acknowledged, retried, stop = [], [], threading.Event()

    def balance(turn):
        """As behind a load balancer: the halves of each search go to different collectors, and a failure is retried."""
        while not stop.is_set():
            traces = [search() for _ in range(10)]
            halves = (
                [trace._replace(calls=trace.calls[:2], root=None) for trace in traces],
                [trace._replace(calls=trace.calls[2:]) for trace in traces],
            )
            for half, post in zip(halves, [to_first, to_second][:: 1 if turn % 2 else -1], strict=True):
                try:
                    post(half).raise_for_status()
                except httpx.TransportError:
                    retried.append(to_second(half).raise_for_status())
            # An answer that was lost on its way back.
            to_second(traces[:1]).raise_for_status()
            acknowledged.extend(traces)

    with served(bucket) as (first, to_first), served(bucket) as (second, to_second), ThreadPoolExecutor(8) as pool:
        senders = [pool.submit(balance, turn) for turn in range(8)]
        try:
            eventually(lambda: len(acknowledged) >= 300 or any(each.done() for each in senders), 120)
            first.kill()
            eventually(lambda: len(retried) >= 16 or any(each.done() for each in senders), 120)
        finally:
            stop.set()
        for sender in senders:
            sender.result()
        second.kill()
    with open_store(bucket) as store:
        for _ in range(2):
            assert stored(store) == sorted(acknowledged)
            assert store.summaries(Selection(), 0)[0] == len(acknowledged)
            assert rows(store, "SELECT count(*), count(*) FILTER (complete) FROM searches") == [
                (len(acknowledged),) * 2
            ]
            assert rows(store, "SELECT count(*) FROM operators") == [(4 * len(acknowledged),)]
            store.compact(0)


def test_with_the_bucket_down_ingest_answers_503_and_then_recovers(bucket, gateway):
    with served(bucket) as (_, post):
        post([before := search()]).raise_for_status()
        gateway.stop()
        try:
            refused = post([during := search()])
            health = httpx.get(refused.url.copy_with(path="/healthz"), timeout=60, trust_env=False)
        finally:
            gateway.start()
        assert (refused.status_code, "retry-after" in refused.headers, health.status_code) == (503, True, 503)
        post([during]).raise_for_status()
    with open_store(bucket) as store:
        assert stored(store) == [before, during]


def test_sigkill_during_compaction_changes_no_answer(bucket):
    with open_store(bucket, create=True) as store:
        traces = [search(hour * 3_600_000 + n) for hour in range(30) for n in range(2)]
        put(store, *traces[::2])
        put(store, *traces)
        command = [sys.executable, "-m", "ranktrace_cli", "compact", "--db", bucket, "--grace", "0s", "--every", "1s"]
        with subprocess.Popen(command) as process:
            try:
                eventually(lambda: any("merged" in name for name in store._reader.objects.under("spans")), 120)
            finally:
                process.kill()
        assert stored(store) == traces
        assert store.compact(0).segments == 30
        assert stored(store) == traces


def test_data_moves_both_ways_and_commands_read_it(bucket, db, tmp_path):
    """As in docs/collector.md."""
    with open_store(db, create=True) as file:
        mixed(file, time.time_ns() // 10**6)
        expected = content(file)
    assert cli_json("backup", bucket, "--db", db) == {"path": bucket, "traces": 10, "runs": 1}
    assert cli_json("traces", "--db", bucket) == cli_json("traces", "--db", db)
    with open_store(bucket) as store:
        back_up(store, tmp_path / "back.duckdb")
        with open_store(tmp_path / "back.duckdb") as back:
            assert content(store) == content(back) == expected
        assert rows(store, "SELECT count(*) FROM ranktrace") == [(1,)]
        with store._reader.cursor() as cursor:
            assert not cursor.execute("FROM duckdb_functions() WHERE function_name ILIKE '%s3%'").fetchall()


def test_deletion_takes_the_bytes_and_damage_is_set_aside(bucket):
    with open_store(bucket, create=True) as store:
        put(store, search(1, Ranking(["secret"])), kept := search(2), search(3, service="news"))
        store.compact()
        store.delete(Deletion(documents=("secret",)))
        objects = store._reader.objects
        news, shop = sorted(objects.under("spans"))
        assert "secret" not in repr(pq.read_table(pa.BufferReader(objects.get(shop))).to_pylist())
        objects.put(news, cut := objects.get(news)[:500])
    with open_store(bucket) as store:
        assert stored(store) == [kept]
    assert sorted(objects.under("spans")) == [f"{news}.damaged", shop]
    assert objects.get(f"{news}.damaged") == cut


def test_mistakes_are_named(bucket, monkeypatch):
    def refusal(place, **options):
        with pytest.raises(InputError) as refused, open_store(place, **options):
            pass
        return str(refused.value)

    assert "there is no store at" in refusal(bucket)
    assert "holds other things" in refusal("s3://traces", create=True)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    assert "ACCESS_DENIED" in (message := refusal(bucket, create=True))
    assert "mistyped" not in message
