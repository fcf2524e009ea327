"""What a released version stored opens whole. If one of these fails, write a migration: the samples never change."""

import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import duckdb
import pytest

from ranktrace_collector import open_store, reach
from ranktrace_collector.store.schema import FORMAT, tables_at
from tests.collector.samples import put, rows, search, stored
from tests.stored import app
from tests.stored.reading import HERE, answers, as_then, asked, expected, opened

RELEASED = sorted(HERE.glob("format-*"))
pytestmark = pytest.mark.parametrize("samples", RELEASED, ids=lambda path: path.name)


def test_this_version_s_format_has_samples(samples):
    assert HERE / f"format-{FORMAT}" in RELEASED


def layout(db):
    """Each table's columns in any order, and each view's query."""
    with duckdb.connect(db, read_only=True) as connection:
        columns = "SELECT table_name, column_name, data_type FROM duckdb_columns() WHERE NOT internal"
        views = "SELECT view_name, sql FROM duckdb_views() WHERE NOT internal"
        # DuckDB brackets a stored query by the file's storage version, so each is parsed and written again.
        rewritten = "SELECT json_deserialize_sql(json_serialize_sql(?))"
        queries = {name: sql.partition(" AS ")[2] for name, sql in connection.sql(views).fetchall()}
        queries = {name: connection.execute(rewritten, [query]).fetchall() for name, query in queries.items()}
        return set(connection.sql(columns).fetchall()), queries


def test_the_migrations_lead_from_a_released_file_to_a_new_one(samples):
    db, remedy = opened(samples, "file"), "a change to the schema needs a new entry in MIGRATIONS"
    then = tables_at(int(samples.name.removeprefix("format-")))
    released = {(table, column) for table, column, _ in layout(db)[0] if table in then}
    assert released == {(table, column) for table in then for column in then[table].names}, remedy
    with open_store(db), open_store("new.duckdb", create=True):
        pass
    assert layout(db) == layout("new.duckdb"), remedy


@pytest.mark.parametrize(("kind", "read_only"), [("file", False), ("file", True), ("segments", False)])
def test_stored_lists_have_their_true_lengths(samples, kind, read_only):
    with reach(opened(samples, kind), create=False, read_only=read_only) as store:
        assert_true_lengths(store)


def assert_true_lengths(store):
    lists = [call.output for trace in stored(store) for call in (*trace.calls, trace.root)]
    lengths = Counter(None if each is None or each.unfinished else len(each.ids) + each.omitted for each in lists)
    assert len(lengths) > 1 and dict(rows(store, "SELECT length, count(*) FROM spans GROUP BY 1")) == lengths


def test_a_store_takes_more(samples):
    for kind in ("file", "segments"):
        with open_store(opened(samples, kind)) as store:
            put(store, trace := search())
            assert stored(store, ids=(trace.id,)) == [trace]


@pytest.mark.parametrize("kind", ["file", "segments"])
def test_a_store_gives_all_that_it_did(samples, kind):
    then, db = expected(samples, kind), opened(samples, kind)
    assert as_then(answers(db), then) == then
    assert then["replayed"] and all(each["ranking"] for each in then["replayed"])
    if kind == "segments":
        assert asked("compact", "--grace", "0s", "--db", db)["merged"] > 0
    assert asked("backup", "copy.duckdb", "--db", db)["runs"] == 3
    assert as_then(answers("copy.duckdb"), then) == then


@pytest.mark.parametrize("kind", ["file", "segments"])
def test_a_store_takes_in_a_spool(samples, kind):
    db = opened(samples, kind)
    before = asked("traces", "--db", db)["total"]
    shutil.copytree(samples / "spool", f"{db}.spool")
    listed = asked("traces", "--limit", 1000, "--db", db)
    assert (listed["total"], list(Path(f"{db}.spool").iterdir())) == (before + 2, [])
    for query, returned in expected(samples, "spool").items():
        (trace,) = [each for each in listed["traces"] if each["query"] == query]
        operators = asked("explain", "--trace", trace["id"], "--db", db)["operators"]
        assert trace["complete"]
        assert [[hit["id"], hit["score"]] for hit in operators[-1]["output"]] == returned


def test_a_baseline_compares_with_a_new_run(samples):
    db = opened(samples, "file")
    shutil.copytree(samples / "data", "data")
    run = asked("evaluate", f"{app.__file__}:search", "--dataset", "data", "--db", db)["run"]
    for baseline in (samples / "main.baseline", "main"):
        compared = asked("compare", baseline, run, "--db", db)
        (check, *_) = compared["checks"]
        assert (check["n"], check["ties"]) == (len(app.QUERIES),) * 2
        assert [each for each in compared["changes"] if each["what"].startswith("fusion")] == []


def test_a_stored_search_keeps_its_answer_beside_a_new_one(samples):
    db = opened(samples, "file")
    question = ("replay", "--service", "shop", "--set", "fusion.k=2", "--db", db)
    [before] = asked(*question)["queries"]
    shutil.copy(app.__file__, "app.py")
    program = f"import app, ranktrace; ranktrace.configure('shop', db='{db}', version='7'); app.search('new')"
    subprocess.run([sys.executable, "-c", program], check=True)
    after = [(each["label"], each["ranking"]) for each in asked(*question)["queries"]]
    after.remove((before["label"], before["ranking"]))
    assert before["ranking"] and [label for label, _ in after] == ["exact"]
