"""A damaged segment is set aside and named, and everything else goes on."""

import contextlib
import random
import shutil
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ranktrace._errors import InputError
from ranktrace._lineage import Ranking
from ranktrace_collector import open_store
from ranktrace_collector.backup import back_up
from ranktrace_collector.segments import files, objects
from ranktrace_collector.segments.store import open_segments
from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access
from ranktrace_collector.store.interface import Deletion, Retention, RunQuery, RunRecord, Unavailable
from ranktrace_collector.store.schema import TABLES
from ranktrace_evaluation.runs import load_run
from tests.collector.samples import put, rows, search, stored
from tests.collector.segments.test_segments import (
    HOUR_NS,
    Killed,
    before_change,
    content,
    kill,
    mixed,
    pass_time,
    segments,
)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    """One bit of a score, which DuckDB would read as another number."""
    group = pq.ParquetFile(path).metadata.row_group(0)
    chunk = next(c for c in map(group.column, range(group.num_columns)) if c.path_in_schema.startswith("output.scores"))
    data = bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size // 2] ^= 1
    path.write_bytes(data)


HARMS = {
    "truncated": truncate,
    "empty": lambda path: path.write_bytes(b""),
    "flipped": flip,
    "other columns": lambda path: pq.write_table(pa.table({"trace": [1]}), path),
}


@pytest.fixture
def two(folder):
    """A trace whose segment is to be harmed, that segment, and a sound trace."""
    generator = random.Random(0)
    lane = Ranking([f"d{n}" for n in range(300)], [generator.random() for _ in range(300)])
    with open_store(folder, create=True) as store:
        put(store, lost := search(1000, lane, service="news"), kept := search(5000))
    return lost, segments(folder)[0], kept


def publish(store, run, created):
    put(store, trace := search(created, run=run))
    store.add_run(RunRecord(run, "base", created), [RunQuery("q", trace.id, {"b": 1}, {})])


@pytest.mark.parametrize("small", [files._SMALL, 0])
@pytest.mark.parametrize("harm", HARMS)
def test_it_is_kept_and_named_until_it_is_restored(folder, two, caplog, monkeypatch, harm, small):
    monkeypatch.setattr(files, "_SMALL", small)
    lost, path, kept = two
    sound = path.read_bytes()
    HARMS[harm](path)
    harmed = path.read_bytes()
    for _ in range(2):
        caplog.clear()
        with open_store(folder) as store:
            assert stored(store) == [kept]
            assert path.name in caplog.text
    assert Path(f"{path}.damaged").read_bytes() == harmed
    path.write_bytes(sound)
    with open_store(folder) as store:
        assert (stored(store), store.damage()) == ([lost, kept], [])


@pytest.mark.parametrize("work", ["compact", "backup", "sql"])
def test_any_work_may_be_the_first_to_meet_it(folder, two, db, monkeypatch, work):
    monkeypatch.setattr(files, "_SMALL", 0)
    flip(two[1])
    with open_store(folder) as store:
        if work == "compact":
            assert store.compact(0).segments == 1
        elif work == "backup":
            assert back_up(store, db)["traces"] == 1
        else:
            assert rows(store, "SELECT count(DISTINCT trace), max(score) FROM candidates") == [(1, 3.0)]


def test_a_footer_that_only_duckdb_refuses(folder, two):
    """It miscounts a column's values, which pyarrow passes over."""
    _, path, kept = two
    data = bytearray(path.read_bytes())
    # In Thrift: the column's name, its codec, and its 5 values.
    data[data.index(b"\x05trace\x15\x0c\x16\x0a") + 9] = 0x0C
    path.write_bytes(data)
    with open_store(folder) as store:
        assert (stored(store), len(store.damage())) == ([kept], 1)


def test_every_table_s_segments(folder, tmp_path):
    with open_store(folder, create=True) as store:
        mixed(store, time.time_ns() // 10**6)
        expected = content(store, ["searches"])
    kinds = ("notes", "reports", "learned", "results")
    for path in (path for kind in kinds for path in segments(folder, kind)):
        truncate(path)
    with open_store(folder) as store:
        assert content(store, ["searches"]) == expected
        assert not any(content(store, kinds).values())
    for path in segments(folder):
        truncate(path)
    with open_store(folder) as store:
        assert store.compact(0).segments == back_up(store, tmp_path / "copy.duckdb")["traces"] == 0
        assert {each.table for each in store.damage()} == set(TABLES)


def test_a_read_only_reader_changes_nothing_and_its_clients_are_told(folder, two, caplog):
    truncate(two[1])
    with serving(folder, Access(read_only=True), port=0) as running, open_store(running.url) as store:
        assert stored(store) == [two[2]]
        caplog.clear()
    assert two[1].name in caplog.text
    assert two[1].exists()


@pytest.mark.parametrize("fault", ["refused", "short", "garbled once"])
def test_a_failure_on_the_way_is_not_damage(folder, two, monkeypatch, fault):
    lost, path, kept = two
    real, seen = objects.Objects.open, []

    def open_badly(self, name):
        if not name.endswith(path.name) or (fault == "garbled once" and seen):
            return real(self, name)
        seen.append(name)
        with self.failing(name):
            if fault == "refused":
                raise OSError("connection reset")
        return pa.BufferReader(path.read_bytes()[:99] if fault == "short" else bytes(path.stat().st_size))

    with open_store(folder) as store:
        with monkeypatch.context() as patch, contextlib.suppress(Unavailable):
            patch.setattr(objects.Objects, "open", open_badly)
            assert stored(store) == [lost, kept]
        assert (stored(store), store.damage(), bool(seen)) == ([lost, kept], [], True)


@pytest.mark.parametrize("kind", ["run_spans", "run_queries"])
def test_a_run_that_lacks_a_segment_is_neither_scored_nor_copied(folder, db, kind):
    with open_store(folder, create=True) as store:
        publish(store, "a", 1)
        publish(store, "b", 2)
    truncate(segments(folder, f"{kind}/b")[0])
    with open_store(folder) as store:
        with pytest.raises(InputError, match="damaged"):
            load_run(store, "base")
        assert load_run(store, "a").queries[0].error is None
        assert back_up(store, db) == {"traces": 1, "runs": 1}


def test_a_name_does_not_fall_back_to_an_older_run(folder):
    with open_store(folder, create=True) as store:
        publish(store, "a", 1)
        (first,) = segments(folder, "runs")
        publish(store, "b", 2)
    truncate(next(path for path in segments(folder, "runs") if path != first))
    with open_store(folder) as store:
        with pytest.raises(InputError, match="damaged"):
            load_run(store, "base")
        assert (load_run(store, "a").id, store.prune(Retention()).traces) == ("a", 0)


def test_a_damaged_log_neither_doubles_nor_revives(folder, two):
    lost, _, kept = two
    with open_store(folder) as store:
        store.delete(Deletion((lost.id,)))
        put(store, kept)
        store.compact()
        expected = content(store, ["spans"])
    for path in Path(folder, "log").iterdir():
        truncate(path)
    with open_store(folder) as store:
        assert content(store, ["spans"]) == expected
        assert store.compact(0).segments == 1


def test_a_damaged_removal_whose_rows_remain_stops_reads(folder, two):
    with open_store(folder) as store, pytest.raises(Killed), before_change(2, kill):
        store.delete(Deletion((two[0].id,)))
    truncate(path := next(Path(folder, "log").glob("*.removed.parquet")))
    for read_only in (True, False, False):
        with open_segments(folder, read_only=read_only) as store, pytest.raises(InputError, match=path.name):
            stored(store)


def test_deletion_says_what_it_could_not_search_and_a_restored_copy_revives_nothing(folder, tmp_path, monkeypatch):
    with open_store(folder, create=True) as store:
        put(store, gone := search(1), other := search(2))
        sound = shutil.copy(path := segments(folder)[0], tmp_path)
        put(store, gone, apart := search(9000, service="news"))
    truncate(path)
    with open_store(folder) as store:
        assert store.delete(Deletion((apart.id,))).traces == 1
        with pytest.raises(InputError, match=path.name):
            store.delete(Deletion((gone.id,)))
        pass_time(monkeypatch, 2 * HOUR_NS)
        store.compact(0)
        shutil.copy(sound, path)
        assert stored(store) == [other]


def test_a_column_that_no_migration_adds_is_not_damage(folder, two):
    _, path, _ = two
    pq.write_table(pq.read_table(path).drop_columns("query"), path)
    with pytest.raises(Unavailable, match="lacks the column query"), open_store(folder) as store:
        stored(store)
    assert path.exists()
