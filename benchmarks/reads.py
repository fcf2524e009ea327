"""One document among a million searches, and overviews on segments beside a file. docs/benchmarks.md."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import peers, stores
from benchmarks.ingest import DROPS, MILLION, show
from benchmarks.summary import record
from ranktrace_collector import Selection, Store, open_store, queries
from ranktrace_collector.connection import reach
from ranktrace_evaluation.diagnosis.documents import document_in_production

DOCUMENT = "doc-0000042"
TURNS = 2
SEARCHES, REPEATS = 100_000, 21

_ASK = """
import importlib, json, sys, time
from benchmarks.stores import standard_store

with importlib.import_module(sys.argv[1]).reach(standard_store(), create=False, read_only=True) as store:
    started = time.process_time()
    [answer] = [row for batch in store.sql(sys.argv[2]) for row in batch.to_pylist()]
    print(json.dumps([time.process_time() - started, answer]))
"""
"""Each version reads a store of its own format, which its own benchmarks build."""

OVERVIEWS: dict[str, Callable[[Store], object]] = {
    "the count and the newest 20": lambda store: store.summaries(Selection(), 20),
    "drops per operator": lambda store: list(store.sql(DROPS)),
    "searches per pipeline": queries.pipelines,
    "failures per operator": lambda store: queries.failures(store, Selection(), 3),
}


def one_document() -> None:
    def ask(python: Path | str, folder: Path, module: str, rows: str) -> tuple[float, dict]:
        command = [python, "-c", _ASK, f"ranktrace_collector.{module}", f"SELECT count(*) AS found FROM {rows}"]
        return json.loads(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)

    release = peers.release_python(), peers.release_folder(), "opening", f"candidates WHERE document = '{DOCUMENT}'"
    today = sys.executable, Path(__file__).parent.parent, "connection", f"candidates_of('{DOCUMENT}')"
    turns = [(ask(*release), ask(*today)) for _ in range(TURNS)]
    assert all(before[1] == after[1] and after[1]["found"] for before, after in turns)
    before, after = (min(seconds for seconds, _ in own) for own in zip(*turns, strict=True))
    with reach(stores.standard_store(MILLION), create=False, read_only=True) as store:
        started = time.process_time()
        history = document_in_production(store, DOCUMENT, 1)
        page = time.process_time() - started
    assert history
    record(
        "One document among a million searches",
        f"{before / after:.1f}x faster in SQL ({after:.1f} s of CPU against {before:.1f}); "
        f"the page looks at all in {page:.1f} s, and finds {history.appearances.total}",
    )


def overviews() -> None:
    ratios = []
    with open_store(stores.standard_store(SEARCHES)) as file, open_store(stores.standard_segments(SEARCHES)) as folder:
        for what, ask in OVERVIEWS.items():
            turns = [(_cost(ask, file), _cost(ask, folder)) for _ in range(1 + REPEATS)]
            (wall, cpu), (own_wall, own_cpu) = (
                map(statistics.median, zip(*own, strict=True)) for own in zip(*turns[1:], strict=True)
            )
            show(
                what,
                f"file {wall:.0f} ms, segments {own_wall:.0f} ms: {own_wall / wall:.1f}x, and {own_cpu / cpu:.1f}x the "
                f"CPU; the first time {turns[0][0][0]:.0f} and {turns[0][1][0]:.0f} ms",
            )
            ratios.append(f"{what} {own_wall / wall:.1f}x")
    record("Overviews on segments ÷ on a file", "; ".join(ratios))


def _cost(ask: Callable[[Store], object], store: Store) -> tuple[float, float]:
    """Milliseconds on the clock, and of CPU."""
    wall, cpu = time.perf_counter(), time.process_time()
    ask(store)
    return (time.perf_counter() - wall) * 1e3, (time.process_time() - cpu) * 1e3


def main() -> None:
    one_document()
    overviews()
