"""Who owns the file, and the spool."""

import contextlib
import json
import os
import threading

import duckdb
import pytest

from ranktrace._errors import InputError
from ranktrace._export.spool import DEFAULT_DB
from ranktrace._lineage import Ranking
from ranktrace_collector import connection as _connection
from ranktrace_collector import open_store
from ranktrace_collector.server import app
from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access
from ranktrace_collector.store import file
from ranktrace_collector.store.interface import Retention
from tests.collector.samples import put, rows, search, spool, stored
from tests.support import eventually


def contents(db, **options):
    with open_store(db, **options) as store:
        return stored(store)


def test_no_store_is_an_error_that_creates_nothing(tmp_path):
    with pytest.raises(InputError, match=r"no store at .*traces.duckdb.*ranktrace demo"):
        contents(None)
    with pytest.raises(InputError, match="there is no store"):
        contents(tmp_path)
    with pytest.raises(InputError, match="takes a path, s3://"):
        contents("ftp://127.0.0.1")
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_not_our_store_is_left_as_it_is(tmp_path):
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n" * 1000)
    with duckdb.connect(tmp_path / "theirs.duckdb") as connection:
        connection.execute("CREATE TABLE spans AS SELECT 1")
    for path in (tmp_path / "notes.csv", tmp_path / "theirs.duckdb"):
        before = path.read_bytes()
        with pytest.raises(InputError, match="is not a ranktrace store"):
            contents(path, create=True)
        assert path.read_bytes() == before


def test_a_newer_or_damaged_store_says_so(db):
    contents(db, create=True)
    with duckdb.connect(db) as connection:
        connection.execute("UPDATE ranktrace SET format = 99")
    with pytest.raises(InputError, match=r"has format 99.*upgrade"):
        contents(db)
    db.write_bytes(db.read_bytes()[:20_000])
    with pytest.raises(InputError, match="restore a backup"):
        contents(db)


def test_a_file_of_a_newer_duckdb_names_that_version(db):
    contents(db, create=True)
    later = bytearray(db.read_bytes())
    later[12:20], later[52:84] = (900).to_bytes(8, "little"), b"v31.4.1".ljust(32, b"\0")
    db.write_bytes(later)
    with pytest.raises(InputError, match=r"needs DuckDB 31\.4") as refusal:
        contents(db)
    assert "damaged" not in str(refusal.value) and db.read_bytes() == later


def test_the_spool_is_taken_in_once_even_if_a_file_outlives_its_commit():
    path = spool(DEFAULT_DB, trace := search())
    body = path.read_bytes()
    (unfinished := path.with_suffix(".part")).write_bytes(body[:10])
    assert contents(None) == [trace]
    assert list(path.parent.iterdir()) == [unfinished]
    path.write_bytes(body)
    assert contents(None) == [trace]


def test_a_bad_spool_file_is_set_aside_and_the_rest_go_in(db, caplog):
    cut = spool(db, search())
    cut.write_bytes(damaged := cut.read_bytes()[:-9])
    partly = spool(db, search(1, Ranking(["one\ntwo"])))
    spool(db, good := search())
    first, second = contents(db)
    assert (first.whole, second) == (False, good)
    assert sorted(path.name for path in cut.parent.iterdir()) == [f"{path.name}.rejected" for path in (cut, partly)]
    assert cut.with_suffix(".otlp.rejected").read_bytes() == damaged
    assert caplog.text.count("set aside") == 2


def test_with_a_full_disk_the_store_opens_and_the_spool_waits(db, monkeypatch, caplog):
    spool(db, trace := search())
    with monkeypatch.context() as patch:
        patch.setattr(file, "RESERVE", 1 << 62)
        assert contents(db) == []
    assert "not in the store yet" in caplog.text
    assert contents(db) == [trace]


def test_a_second_command_waits_for_a_bounded_time(db, monkeypatch):
    with contextlib.ExitStack() as holder:
        put(holder.enter_context(open_store(db, create=True)), trace := search())
        with monkeypatch.context() as patch, pytest.raises(InputError, match="another ranktrace command has held"):
            patch.setattr(_connection, "WAIT_SECONDS", 0.1)
            contents(db)
        threading.Timer(0.2, holder.close).start()
        assert contents(db) == [trace]


def test_a_served_file_is_reached_through_its_collector_with_the_spool_taken_in(db, serve):
    running = serve()
    assert _connection.owner_file(db).stat().st_mode & 0o077 == 0
    spool(db, first := search(1))
    assert contents(db) == [first]
    spool(db, second := search(2))
    eventually(lambda: stored(running.collector.store) == [first, second], 30)
    with pytest.raises(InputError, match="already serves"):
        serve()


def test_an_address_left_by_a_dead_collector_leads_to_no_other_store(db, serve, tmp_path):
    put((running := serve()).collector.store, search())
    contents(other := tmp_path / "other.duckdb", create=True)
    stale = json.dumps({"url": running.url, "key": "old"})
    _connection.owner_file(other).write_text(stale)
    with open_store(other) as store:
        assert stored(store) == []
        _connection.owner_file(other).write_text(stale)
        with pytest.raises(InputError, match="does not hold that store"):
            contents(other)


def test_a_collector_that_has_stopped_is_a_clear_error(db):
    with contextlib.ExitStack() as outliving:
        with serving(db, Access(), port=0) as running:
            store = outliving.enter_context(open_store(running.url))
            with pytest.raises(InputError, match="is it a ranktrace collector"):
                contents(f"{running.url}/v1/traces")
        with pytest.raises(InputError, match="is `ranktrace serve` running"):
            stored(store)
    assert not _connection.owner_file(db).exists()


def test_a_collector_applies_retention(db, serve):
    with open_store(db, create=True) as store:
        put(store, search(1), recent := search())
    running = serve(retention=Retention(max_age_ms=3_600_000))
    eventually(lambda: running.collector.pruned == 1, 30)
    assert contents(db) == [recent]


def test_a_collector_stops_a_query_that_runs_too_long(serve, monkeypatch):
    monkeypatch.setattr(app, "SQL_SECONDS", 0.3)
    with open_store(serve().url) as store:
        with pytest.raises(InputError, match=r"gives a query 0\.3 s"):
            rows(store, "SELECT sum(hash(range)) FROM range(100000000000)")
        assert rows(store, "SELECT 1") == [(1,)]


@pytest.mark.parametrize(("length", "groups"), [(10, 1), (10_000, 4)])
def test_row_groups_are_merged_unless_their_lists_are_long(db, length, groups):
    lane = Ranking([f"doc-{n}" for n in range(length)], [float(n) for n in range(length)])
    for _ in range(4):
        with open_store(db, create=True) as store:
            put(store, search(lane=lane))
            store.prune(Retention())
    with duckdb.connect(db) as connection:
        (found,) = connection.execute(
            "SELECT count(DISTINCT row_group_id) FROM pragma_storage_info('spans')"
        ).fetchone()
    assert found == groups


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
@pytest.mark.parametrize("create", [False, True])
def test_a_pipe_is_refused_and_not_waited_on(create):
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="pipe or a device"), open_store("pipe", create=create):
        pass
    assert os.listdir() == ["pipe"]
