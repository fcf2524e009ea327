"""A column is added as docs/development.md says, to a copy of the source. That version then meets the samples."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

import ranktrace_collector
from ranktrace.internal import InputError
from ranktrace_collector import Selection, open_store
from ranktrace_collector.backup import back_up
from ranktrace_collector.server import Access, serving
from ranktrace_collector.store.schema import FORMAT, TABLES
from tests.collector.samples import put, search
from tests.stored.reading import HERE, as_then, expected, opened

SAMPLES = HERE / "format-1"
OLD, NEW = "it's old", "new"
# The column is not the table's last, as it will be in an upgraded file.
EDITS = {
    "column": ("schema.py", '        "wiring": pa.string(),\n', '        "age": pa.string(),\n'),
    "view": ("schema.py", "first.query_id, first.otel_trace_id", ", first.age"),
    "writer": ("arrow.py", 'for trace in columns["trace"]]\n', f'    columns["age"] = [{NEW!r}] * len(spans)\n'),
    "migration": ("schema.py", "    1: [],\n", f'    {FORMAT + 1}: [AddColumn("spans", "age", {OLD!r})],\n'),
}
"""Each is a file, a place in it, and what is added there."""
# Segments make these from their staged spans, so the writer of whoever does that fills the column.
IMPORTED = ("imported", "not yet joined", "staged")
PRELUDE = f"""
import json, os, signal, sys
from ranktrace_collector import Deletion, Selection, open_store, reach
from ranktrace_collector.backup import back_up, export
from ranktrace_collector.store import database
from tests.collector.samples import put, rows, search, stored

def tell(*values):
    print(json.dumps(values), flush=True)

def ages(store):
    return dict(rows(store, "SELECT age, count(*) FROM searches WHERE query NOT IN {IMPORTED} GROUP BY age"))

def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)
"""


class Version:
    def __init__(self, folder, edits):
        package = shutil.copytree(Path(ranktrace_collector.__file__).parent, folder / "ranktrace_collector")
        for name, after, addition in edits.values():
            text = (path := package / "store" / name).read_text()
            assert text.count(after) == 1
            path.write_text(text.replace(after, after + addition))
        self._paths = os.pathsep.join(map(str, (folder, HERE.parents[1])))

    def start(self, code):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": self._paths}, **pipes)

    def run(self, code, status=0):
        """The arguments of each call of `tell`."""
        with self.start(code) as process:
            told = [json.loads(line) for line in process.stdout]
        assert process.returncode == status
        return told


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return Version(tmp_path_factory.mktemp("newer"), EDITS)


def searches(kind):
    view = expected(SAMPLES, kind)["searches"]
    return sum(row[view["columns"].index("query")] not in IMPORTED for row in view["rows"])


def contents(db):
    """Its format, the values of the new column, and all else, as DuckDB itself finds them."""
    with duckdb.connect(db, read_only=True) as connection:
        tables = {name: connection.sql(f"FROM {name}").to_arrow_table() for name in TABLES}
        [(version,)] = connection.sql("FROM ranktrace").fetchall()
    ages = set(tables["spans"]["age"].to_pylist()) if "age" in tables["spans"].column_names else None
    return version, ages, {name: rows.to_pylist() for name, rows in without_age(tables).items()}


def without_age(tables):
    return {name: rows.select([each for each in rows.column_names if each != "age"]) for name, rows in tables.items()}


def files(*roots):
    return {path: path.read_bytes() for root in map(Path, roots) for path in (root, *root.rglob("*")) if path.is_file()}


def current(kind):
    """The sample, in this version's format."""
    with open_store(db := opened(SAMPLES, kind)):
        return db


@pytest.mark.parametrize("kind", ["file", "segments"])
def test_a_new_column_is_in_the_store_its_collector_its_backups_and_its_exports(newer, kind):
    db = opened(SAMPLES, kind)
    [answers], *counts = newer.run(f"""
        from pathlib import Path
        from ranktrace_collector.server import Access, serving
        from tests.stored.reading import answers

        tell(answers({db!r}))
        with serving({db!r}, Access(), port=0) as running, open_store(running.url) as remote:
            put(remote, trace := search())
            assert stored(remote, ids=(trace.id,)) == [trace]
            tell(ages(remote))
            back_up(remote, "copy.duckdb"), back_up(remote, "copy/"), export(remote, Path("export"))
        for place in ({db!r}, "copy.duckdb", "copy/"):
            with open_store(place) as store:
                tell(ages(store))
        """)
    then = expected(SAMPLES, kind)
    assert as_then(answers, then) == then
    assert counts == [[{OLD: searches(kind), NEW: 1}]] * 4
    exported = pq.read_table("export/searches.parquet").to_pylist()
    assert sorted(row["age"] for row in exported if row["query"] not in IMPORTED) == [OLD] * searches(kind) + [NEW]


def test_old_and_new_segments_are_read_deleted_from_and_compacted_together(newer):
    db = current("segments")
    with open_store(db) as store:
        put(store, split := search(), doomed := search())
    before = files(db)
    [[read]] = newer.run(f"with open_store({db!r}) as store: tell(ages(store))")
    assert (read, files(db)) == ({OLD: searches("segments") + 2}, before)
    told = newer.run(f"""
        from ranktrace_collector.segments import files

        with open_store({db!r}) as store:
            [split] = stored(store, ids=({split.id!r},))
            put(store, split, search())
            assert stored(store, ids=(split.id,)) == [split]
            tell(sum(ages(store).values()))
            files._SMALL = 0
            tell(store.delete(Deletion(({doomed.id!r},))).traces, sum(ages(store).values()))
            store.compact(0)
            assert stored(store, ids=(split.id,)) == [split]
            tell(sum(ages(store).values()), sorted(ages(store)), store.damage())
        """)
    n = searches("segments") + 2
    assert told == [[n + 1], [1, n], [n, [OLD, NEW], []]]
    kept = [pq.read_table(path)["trace"].to_pylist() for path in Path(db).glob("spans/*/*/*.parquet")]
    assert [sum(each.count(trace.id) for each in kept) for trace in (split, doomed)] == [5, 0]


KILL_AT_STATEMENT = """
    statements = list(database.upgrade({version}))
    database.upgrade = lambda version: (each or die() for each in [*statements[:{count}], None])
    open_store({db!r}).__enter__()
"""


@pytest.mark.parametrize("count", [0, 1, 3, 100], ids=["begun", "column", "views", "all"])
def test_a_kill_before_the_commit_leaves_the_old_format(newer, count):
    before = contents(db := current("file"))
    newer.run(KILL_AT_STATEMENT.format(version=FORMAT, count=count, db=db), -signal.SIGKILL)
    assert contents(db) == before
    assert newer.run(f"with open_store({db!r}) as store: tell(ages(store))") == [[{OLD: searches("file")}]]
    assert contents(db) == (FORMAT + 1, {OLD}, before[2])


def test_a_kill_in_or_after_the_commit_leaves_either_format_whole(newer):
    before = contents(db := current("file"))
    newer.run(f"database.confine = die; open_store({db!r}).__enter__()", -signal.SIGKILL)
    log = (wal := Path(f"{db}.wal")).read_bytes()
    assert wal.stat().st_mode == Path(db).stat().st_mode
    for length in range(0, len(log), len(log) // 7):
        wal.write_bytes(log[:length])
        assert contents(db) == before
    wal.write_bytes(log)
    assert newer.run(f"with open_store({db!r}) as store: tell(ages(store))") == [[{OLD: searches("file")}]]
    assert contents(db) == (FORMAT + 1, {OLD}, before[2])


def test_commits_that_an_older_version_left_in_its_log_are_upgraded(newer):
    db = current("file")
    with open_store(db) as store:
        put(store, search())
        for suffix in ("", ".wal"):
            shutil.copy(db + suffix, f"crashed{suffix}")
    assert newer.run("with open_store('crashed') as store: tell(ages(store))") == [[{OLD: searches("file") + 1}]]


def test_processes_that_open_an_old_file_at_once_upgrade_it_once(newer):
    db = opened(SAMPLES, "file")
    code = f"tell(); input()\nwith open_store({db!r}) as store: put(store, search()); tell(ages(store))"
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(newer.start(code)) for _ in range(3)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.write("\n")
            process.stdin.flush()
        told = [json.loads(process.stdout.readline())[0] for process in processes]
    assert sorted(told, key=lambda ages: ages[NEW]) == [{OLD: searches("file"), NEW: n} for n in (1, 2, 3)]


# Root may write to any file, so the second stands in for a read-only disk.
@pytest.mark.parametrize("opening", ["reach(db, create=False, read_only=True)", "frozen() or open_store(db)"])
def test_a_file_that_is_only_read_shows_the_new_column_and_stays_as_it_is(newer, opening):
    before = files(db := opened(SAMPLES, "file"))
    told = newer.run(f"""
        db, frozen = {db!r}, lambda: setattr(os, "access", lambda path, mode: mode != os.W_OK)
        with {opening} as store:
            store.check()
            tell(ages(store), len(stored(store)), back_up(store, "copy.duckdb")["traces"])
        """)
    n = searches("file")
    assert told == [[{OLD: n}, n + 1, n + 1]]
    assert files(db, f"{db}.wal") == before
    assert contents("copy.duckdb")[:2] == (FORMAT + 1, {OLD})


@pytest.mark.parametrize(("kind", "status"), [("file", 0), ("file", -signal.SIGKILL), ("segments", 0)])
def test_a_newer_store_is_refused_and_left_as_it_is(newer, kind, status):
    db = opened(SAMPLES, kind)
    newer.run(f"with open_store({db!r}) as store: put(store, search()); {'die()' if status else ''}", status)
    shutil.copytree(SAMPLES / "spool", f"{db}.spool")
    before = files(db, f"{db}.wal", f"{db}.spool")
    with pytest.raises(InputError, match=f"has format {FORMAT + 1}.*upgrade ranktrace"), open_store(db):
        pass
    assert files(db, f"{db}.wal", f"{db}.spool") == before


def test_a_process_that_had_the_segments_open_refuses_newer_ones_and_sets_none_aside(newer):
    with open_store(db := opened(SAMPLES, "segments")) as store:
        newer.run(f"with open_store({db!r}) as store: put(store, search())")
        before = files(db)
        for use in (lambda: store.summaries(Selection(), 1), store.compact, lambda: put(store, search())):
            with pytest.raises(InputError, match="upgrade ranktrace"):
                use()
    assert files(db) == before


def test_a_backup_of_an_older_collector_has_the_default(newer):
    with serving(current("file"), Access(), port=0) as running:
        newer.run(f"with open_store({running.url!r}) as remote: back_up(remote, 'copy/'); back_up(remote, 'copy.db')")
    told = newer.run("for db in ('copy/', 'copy.db'):\n  with open_store(db) as store: tell(ages(store))")
    assert told == [[{OLD: searches("file")}]] * 2


def test_a_newer_collector_is_read_but_not_copied_without_its_column(newer):
    code = f"""
        from ranktrace_collector.server import Access, serving

        with serving({opened(SAMPLES, "file")!r}, Access(), port=0) as running:
            tell(running.url), sys.stdin.read()
        """
    with newer.start(code) as process, open_store(*json.loads(process.stdout.readline())) as remote:
        assert sum(map(len, remote.traces(Selection()))) == searches("file") + 1
        with pytest.raises(InputError, match="upgrade ranktrace"):
            back_up(remote, "copy/")


@pytest.mark.parametrize("forgotten", ["migration", "writer"])
def test_a_column_without_its_migration_or_its_writer_is_found(tmp_path, forgotten):
    version = Version(tmp_path / "source", {name: each for name, each in EDITS.items() if name != forgotten})
    failures = version.run("""
        from tests.stored import test_released_formats as tests

        for check in (tests.test_the_migrations_lead_from_a_released_file_to_a_new_one, tests.test_a_store_takes_more):
            try:
                check(tests.RELEASED[0])
            except (AssertionError, KeyError) as error:
                tell(check.__name__)
                break
        """)
    assert ["migrations" in name for (name,) in failures] == [forgotten == "migration"]
