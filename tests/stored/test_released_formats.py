"""What a released version stored opens whole. If one of these fails, write a migration: the samples never change."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from ranktrace_collector.store.schema import FORMAT
from tests.stored import app
from tests.stored.reading import HERE, answers, asked

RELEASED = sorted(HERE.glob("format-*"))
pytestmark = pytest.mark.parametrize("samples", RELEASED, ids=lambda path: path.name)


def expected(samples, kind):
    return json.loads(gzip.decompress((samples / "expected.json.gz").read_bytes()))[kind]


def opened(samples, kind):
    if kind == "segments":
        return shutil.copytree(samples / "segments", "segments")
    Path("traces.duckdb").write_bytes(gzip.decompress((samples / "traces.duckdb.gz").read_bytes()))
    return "traces.duckdb"


def as_then(now, then):
    """Without the keys that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_then(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_then, now, then))
    return pytest.approx(now, rel=1e-9) if isinstance(now, float) else now


def test_this_version_s_format_has_samples(samples):
    assert HERE / f"format-{FORMAT}" in RELEASED


@pytest.mark.parametrize("kind", ["file", "segments"])
def test_a_store_gives_all_that_it_did(samples, kind):
    then, db = expected(samples, kind), opened(samples, kind)
    assert as_then(answers(db), then) == then
    assert {each["label"] for each in then["replayed"]} == {"exact"}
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
        (check, *_) = asked("compare", baseline, run, "--db", db)["checks"]
        assert (check["n"], check["ties"]) == (len(app.QUERIES),) * 2
