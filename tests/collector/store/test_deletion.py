"""When `delete` returns the bytes are gone, and wherever it is killed, running it again finishes the job."""

import contextlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

from ranktrace._errors import InputError
from ranktrace._export.wire import encode_request
from ranktrace._lineage import Feedback, Ranking
from ranktrace_collector import open_store
from ranktrace_collector.store import database
from ranktrace_collector.store.interface import Deletion, Learned, Result, Retention, RunQuery, RunRecord, Selection
from tests.collector.ingest.test_imported_traces import Application
from tests.collector.samples import DAY_MS, put, search, spool, stored
from tests.collector.segments.test_segments import Killed, before_change, kill
from tests.support import cli


@pytest.fixture(params=["file", "folder"])
def place(request, db, folder):
    return db if request.param == "file" else folder


def holders(root, word="ERASE"):
    """The files that hold the word, as it is or compressed."""

    def content(path):
        return (
            repr(pq.ParquetFile(path).read().to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()
        )

    return [path.name for path in Path(root).rglob("*") if path.is_file() and word.encode() in content(path)]


def doomed(**fields):
    return search(lane=Ranking(["ERASE-doc"]), query="ERASE-query", **fields)


@pytest.mark.parametrize("kind", ["file", "served", "folder"])
@pytest.mark.parametrize("selector", ["trace", "doc", "run"])
def test_no_byte_is_left(db, folder, serve, tmp_path, kind, selector):
    gone, kept = doomed(run="r" if selector == "run" else None), search()
    with open_store(serve().url if kind == "served" else db if kind == "file" else folder, create=True) as store:
        put(store, gone, kept, Feedback("1", gone.id, "ERASE-doc", "click", 1.0, 1))
        store.add_learned([Learned(gone.id, "top", ["ERASE-doc"], [], None)])
        store.put_result(Result("s", "replay", "old", {"trace": gone.id, "ranking": ["ERASE-doc"]}))
        store.put_result(result := Result("s", "replay", "old", {}))
        store.put_result(Result("s", "replay", "k", {"trace": gone.id, "ranking": ["ERASE-doc"]}))
        if selector == "run":
            store.add_run(RunRecord("r", "ERASE-run", 1), [RunQuery("q", gone.id, {"ERASE-doc": 1}, {})])
        if selector == "doc":
            store.ingest(Application().retrieve("ERASE-doc", query="ERASE-theirs").body())
        store.compact() if kind == "folder" else store.prune(Retention())
        put(store, Feedback("2", gone.id, "ERASE-doc", "click", 1.0, 2))
        assert holders(tmp_path)
        chosen = {"trace": {"traces": (gone.id,)}, "doc": {"documents": ("ERASE-doc",)}, "run": {"runs": ("r",)}}
        store.delete(Deletion(**chosen[selector]))
        assert holders(tmp_path) == []
        put(store, later := search())
        assert (stored(store), store.results("s", "replay")) == (sorted([kept, later]), [result])


def test_what_retention_and_killed_writers_left_goes_too(place, tmp_path):
    with open_store(place, create=True) as store:
        put(store, doomed(ms=1), kept := search())
        store.prune(Retention(max_age_ms=DAY_MS))
    left = Path(f"{place}.tmp/spill") if isinstance(place, Path) else Path(place, ".0123.part")
    left.parent.mkdir(exist_ok=True)
    left.write_text("ERASE-doc")
    with open_store(place) as store:
        assert store.delete(Deletion(documents=("ERASE-doc",))).traces == 0
        assert (holders(tmp_path), stored(store)) == ([], [kept])


@pytest.mark.parametrize("by_document", [False, True])
def test_the_spool_loses_only_what_is_deleted(db, tmp_path, by_document):
    gone, waiting, aside = doomed(), search(1), search(2)
    with open_store(db, create=True) as store:
        folder = spool(db, gone._replace(calls=gone.calls[1:]), waiting).parent
        (folder / "a.otlp.rejected").write_bytes(encode_request([gone, aside]))
        (folder / "cut.otlp.rejected").write_bytes(encode_request([gone])[:-9])
        (folder / "other.otlp.rejected").write_bytes(other := encode_request([search()])[:-9])
        (folder / "empty.part").touch()
        assert store.delete(Deletion(documents=("ERASE-doc",)) if by_document else Deletion((gone.id,))).traces == 1
    assert (holders(tmp_path), (folder / "other.otlp.rejected").read_bytes()) == ([], other)
    (folder / "a.otlp.rejected").rename(folder / "a.otlp")
    with open_store(db) as store:
        assert stored(store) == [waiting, aside]


def chunked(parents, *, named=True):
    documents = {id: {"parent": parent} for id, parent in parents.items()}
    return search(lane=Ranking(list(parents)))._replace(documents=documents if named else None)


def test_a_document_goes_with_every_trace_that_holds_its_chunks(place, tmp_path):
    gone = [
        chunked({"ERASE-é#1": "ERASE-é", "first": "ERASE-é", "7": "ERASE-é"}),
        chunked({"ERASE-é#1": ""}, named=False),
        chunked({"opaque": "ERASE-é"}),
    ]
    kept = [chunked({"first": "other"}), chunked({"7": ""}, named=False)]
    with open_store(place, create=True) as store:
        put(store, *gone, *kept, Feedback("1", kept[0].id, "ERASE-é#1", "click", 1.0, 1))
        store.add_learned([Learned(kept[0].id, "top", ["ERASE-é#1"], [], None)])
        assert store.delete(Deletion(documents=("ERASE-é",))).traces == 3
        assert (holders(tmp_path), stored(store)) == ([], sorted(kept))


def test_a_spooled_chunk_goes_with_its_document(db, tmp_path):
    with open_store(db, create=True) as store:
        put(store, chunked({"ERASE#1": ""}, named=False))
        spool(db, chunked({"ERASE#1": "ERASE"}), chunked({"2": "ERASE"}), kept := chunked({"3": "other"}))
        assert store.delete(Deletion(documents=("ERASE",))).traces == 3
    assert holders(tmp_path) == []
    with open_store(db) as store:
        assert stored(store) == [kept]


def test_a_document_that_a_run_only_ignores_counts_as_judged(db):
    with open_store(db, create=True) as store:
        details = {"ignored": ["é-doc"], "timing_ms": {"rerank": 1}}
        store.add_run(RunRecord("r", "base", 1), [RunQuery("q", None, {}, {}, None, details)])
        assert store.delete(Deletion(documents=("rerank",), with_runs=True)).runs == ()
        assert store.delete(Deletion(documents=("é-doc",), with_runs=True)).runs == ("base",)


def test_a_file_killed_at_any_step_loses_nothing_else(db, tmp_path):
    """What a kill would leave is copied before each change of a name."""
    copies = []

    def copying(change):
        def changing(*arguments, **options):
            copies.append(tmp_path / f"killed-{len(copies)}")
            shutil.copytree(db.parent, copies[-1])
            return change(*arguments, **options)

        return changing

    with open_store(db, create=True) as store, pytest.MonkeyPatch.context() as patch:
        put(store, gone := doomed(), kept := search(1))
        for name in ("touch", "replace", "unlink"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        store.delete(Deletion((gone.id,)))
    states = set()
    for copy in copies:
        with open_store(copy / db.name) as store:
            states.add(len(stored(store)))
            removed = store.delete(Deletion((gone.id,)))
            assert (removed.traces or removed.resumed, stored(store), holders(copy)) == (True, [kept], [])
    assert states == {1, 2}


def test_segments_killed_at_any_step_lose_nothing_else(folder, tmp_path):
    with open_store(folder, create=True) as store:
        put(store, gone := doomed(), kept := search())
        store.compact()
    for moment in range(99):
        with open_store(copy := shutil.copytree(folder, tmp_path / str(moment))) as store:
            with contextlib.suppress(Killed), before_change(moment, kill):
                store.delete(Deletion((gone.id,)))
                break
            removed = store.delete(Deletion((gone.id,)))
            assert (removed.traces or removed.resumed, stored(store), holders(copy)) == (True, [kept], [])
    assert 5 < moment < 98


def test_a_compaction_that_began_earlier_does_not_leave_the_bytes(folder):
    with open_store(folder, create=True) as slow, open_store(folder) as quick:
        put(slow, gone := doomed(), kept := search())
        with before_change(0, lambda: quick.delete(Deletion((gone.id,)))):
            slow.compact()
        assert (holders(folder), stored(slow)) == ([], [kept])


def test_a_long_read_is_not_cut_off_and_the_command_finishes_later(db, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "READERS_SECONDS", 0)
    with open_store(db, create=True) as store:
        put(store, gone := doomed())
        parts = store.dump(["runs", "spans"])
        next(parts)
        with pytest.raises(InputError, match="again"):
            store.delete(Deletion((gone.id,)))
        assert sum(len(batch) for _, batch in parts) == 5
    assert holders(tmp_path)
    cli("delete", "--trace", gone.id, "--db", db)
    assert holders(tmp_path) == []


def test_readers_and_writers_go_on(place):
    done, sent = threading.Event(), []

    def read():
        while not done.is_set():
            assert stored(store, until_ms=2) == [kept]
            assert store.summaries(Selection(until_ms=2), 1)[0] == 1

    def write():
        while not done.wait(0.05):
            sent.append(search())
            put(store, sent[-1])

    with open_store(place, create=True) as store, ThreadPoolExecutor(3) as pool:
        put(store, kept := search(1))
        others = [pool.submit(work) for work in (read, read, write)]
        try:
            for _ in range(3):
                put(store, gone := doomed(ms=2))
                assert store.delete(Deletion((gone.id,))).traces == 1
        finally:
            done.set()
        for each in others:
            each.result()
        assert stored(store) == sorted([kept, *sent])


def test_the_file_keeps_its_permissions_and_a_user_s_own_table(db):
    with open_store(db, create=True) as store:
        put(store, gone := doomed())
    with duckdb.connect(db) as connection:
        connection.execute("CREATE TABLE mine AS SELECT 7")
    db.chmod(0o640)
    with open_store(db) as store:
        store.delete(Deletion((gone.id,)))
    with duckdb.connect(db) as connection:
        assert connection.execute("FROM mine").fetchall() == [(7,)]
    assert os.stat(db).st_mode & 0o777 == 0o640
