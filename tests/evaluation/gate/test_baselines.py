import json
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from ranktrace_collector import open_store
from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access
from ranktrace_evaluation import InputError, compare, save_baseline
from ranktrace_evaluation.gate.baseline import read_baseline
from ranktrace_evaluation.runs import load_run
from tests.evaluation.gate.shop import policy, quality, run

VERSION_1 = Path(__file__).with_name("version1.baseline")
"""Saved from `run(8, price=0.001)` by the first release. It must never be regenerated."""

EVERYTHING = policy(
    quality(metric="recall@3"),
    quality(metric="map", operator="fusion"),
    quality(slice={"lang": "de"}),
    {"metric": "cost_per_1000", "max_increase": "0%"},
    fixed_suite=True,
)


def rewritten(edit=lambda index: index, traces=None):
    with zipfile.ZipFile(VERSION_1) as old, zipfile.ZipFile("edited.baseline", "w") as new:
        new.writestr("baseline.json", json.dumps(edit(json.loads(old.read("baseline.json")))))
        new.writestr("traces/000000.otlp", old.read("traces/000000.otlp") if traces is None else traces)
    return Path("edited.baseline")


def test_a_file_holds_all_that_the_store_does_and_compares_alike_elsewhere():
    old = run(120, db="here.duckdb", price=0.001, crashes=[7])
    save_baseline(old, "saved/main", db="here.duckdb")
    with open_store("here.duckdb") as store:
        assert read_baseline(Path("saved/main")) == load_run(store, old)
    new = run(120, db="there.duckdb", price=0.001, hidden=range(0, 120, 4))
    rules = EVERYTHING | {"max_failure_rate": 0.01}
    elsewhere = compare("saved/main", new, policy=rules, db="there.duckdb")
    assert [check.verdict for check in elsewhere.checks] == ["FAIL", "PASS", "FAIL", "PASS"]
    save_baseline(new, "new.baseline", db="there.duckdb")
    at_home = compare(old, "new.baseline", policy=rules, db="here.duckdb")
    assert replace(at_home, baseline=elsewhere.baseline, candidate=elsewhere.candidate) == elsewhere
    assert compare("saved/main", "new.baseline", policy=rules, db="no store").checks == elsewhere.checks


def test_a_version_1_file_still_opens():
    result = compare(VERSION_1, run(8, price=0.001, hidden=[4]), policy=EVERYTHING)
    assert [(check.verdict, check.baseline) for check in result.checks] == [
        ("FAIL", 1),
        ("PASS", pytest.approx((1 / 15 + 1 / 16) / 2)),
        ("FAIL", 1),
        ("PASS", pytest.approx(30)),
    ]
    assert [(loss.operator, loss.documents[0].id) for loss in result.lost] == [("acl", "r4")]


def test_saving_is_repeatable_and_replaces_only_a_baseline():
    id = run(3)
    save_baseline(id, "main.baseline")
    first = Path("main.baseline").read_bytes()
    with serving(Path(".ranktrace/traces.duckdb").resolve(), Access(), port=0) as server:
        save_baseline(id, "main.baseline", db=server.url)
    assert Path("main.baseline").read_bytes() == first
    Path("notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not a baseline"):
        save_baseline(id, "notes.txt")
    with pytest.raises(InputError, match="no run"):
        save_baseline("absent", "main.baseline")
    assert (Path("notes.txt").read_text(), Path("main.baseline").read_bytes()) == ("mine", first)


def test_later_keys_are_passed_over_and_a_later_version_is_refused():
    assert read_baseline(rewritten(lambda index: index | {"signature": "x"})) == read_baseline(VERSION_1)
    with pytest.raises(InputError, match=r"version 2 .* Upgrade ranktrace"):
        read_baseline(rewritten(lambda index: index | {"version": 2}))


@pytest.mark.parametrize(
    "edit",
    [
        lambda index: [],
        lambda index: index | {"queries": "none"},
        lambda index: index | {"queries": index["queries"] * 2},
        lambda index: index | {"traces": ["traces/lost.otlp"]},
    ],
)
def test_a_damaged_index_is_refused(edit):
    with pytest.raises(InputError, match="damaged"):
        read_baseline(rewritten(edit))


def test_a_damaged_absent_or_oversized_file_is_refused(monkeypatch):
    whole = VERSION_1.read_bytes()
    for content in (b"", whole[:-200], whole[:200] + bytes(8) + whole[208:], b"version https://git-lfs"):
        Path("main.baseline").write_bytes(content)
        with pytest.raises(InputError, match="not a baseline, or is damaged"):
            compare("main.baseline", VERSION_1)
    with pytest.raises(InputError, match="damaged"):
        read_baseline(rewritten(traces=b"\xff\xff"))
    with pytest.raises(InputError, match="does not exist"):
        compare("absent.baseline", VERSION_1)
    monkeypatch.setattr("ranktrace_evaluation.gate.baseline.MAX_UNPACKED", VERSION_1.stat().st_size)
    with pytest.raises(InputError, match="the limit for a baseline"):
        read_baseline(VERSION_1)


def test_a_baseline_that_lost_its_traces_blocks():
    assert compare(rewritten(traces=b""), VERSION_1, policy=policy(fixed_suite=True)).verdict == "BLOCK"
